"""What a rank learns from Paddle's launcher, and what a launcher without the plugin leaves out."""

import contextlib
import os

from device_sdk.host import InvalidArgumentError
from device_sdk.host.backends import Backend
from framework_core.distributed import cores


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise InvalidArgumentError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else default


def rank() -> int:
    return _number("PADDLE_TRAINER_ID", 0)


def world_size() -> int:
    return _number("PADDLE_TRAINERS_NUM", 1)


def _local_rank() -> int:
    return _number("PADDLE_LOCAL_RANK", _number("PADDLE_RANK_IN_NODE", rank()))


def timeout() -> float:
    """Seconds that a rank waits for another. The variable and its default are Paddle's for NCCL."""
    if not (milliseconds := _number("PADDLE_PG_TIMEOUT", 1_800_000)):
        raise InvalidArgumentError("PADDLE_PG_TIMEOUT must be at least 1 millisecond")
    return milliseconds / 1000


def store_address() -> tuple[str, int]:
    """Where rank 0 serves the job's store."""
    endpoint = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
    host, _, port = endpoint.partition(",")[0].rpartition(":")
    return host, int(port)


def own_cores(plugin: Backend) -> contextlib.AbstractContextManager[None]:
    """A plugin that starts in this block sees this rank's share of the launcher's cores."""
    ranks = _number("PADDLE_LOCAL_SIZE", 1)
    if (
        ranks == 1
        or plugin.is_started
        or os.sched_getaffinity(0) != os.sched_getaffinity(os.getppid())
    ):
        return contextlib.nullcontext()
    return cores.sharing(_local_rank(), ranks)


def device_index(plugin: Backend) -> int | None:
    """The first that the plugin's flag lists. Without that, a machine's ranks take them in turn."""
    flag = f"FLAGS_selected_{plugin.name}s"
    selected = os.environ.get(flag, "").partition(",")[0].strip()
    if selected and not selected.isdecimal():
        raise InvalidArgumentError(f"{flag} must list device indices, not {selected!r}")
    if selected:
        return int(selected)
    return _local_rank() % max(plugin.device_count, 1) if world_size() > 1 else None


def choose_backend(plugin: Backend, index: int) -> None:
    """A launcher that has seen no device gives its ranks gloo, which serves only the CPU."""
    if world_size() > 1 and os.environ.get("PADDLE_DISTRI_BACKEND", "auto") in ("auto", "gloo"):
        os.environ.update(PADDLE_DISTRI_BACKEND="xccl", PADDLE_XCCL_BACKEND=plugin.name)
    if world_size() > 1:
        os.environ[f"FLAGS_selected_{plugin.name}s"] = str(index)
