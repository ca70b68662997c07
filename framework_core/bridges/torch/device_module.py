"""What `torch.<name>` holds, in the manner of `torch.cuda`. Most of it is `torch.accelerator`."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import accelerator

from framework_core.bridges.torch import tensors
from framework_core.bridges.torch.tracing import untraced

_PROCESS = os.getpid()
_initialized = True  # without which checkpointing would not keep the generators' states

Event, Stream = torch.Event, torch.Stream
current_device = accelerator.current_device_index
current_stream, set_stream = accelerator.current_stream, accelerator.set_stream
empty_cache, synchronize = accelerator.empty_cache, accelerator.synchronize
max_memory_allocated = accelerator.max_memory_allocated
mem_get_info = accelerator.get_memory_info
memory_allocated, memory_reserved = accelerator.memory_allocated, accelerator.memory_reserved
memory_stats = accelerator.memory_stats
reset_peak_memory_stats = accelerator.reset_peak_memory_stats
set_device = accelerator.set_device_index


def _index(device: Any) -> int:
    index = device if isinstance(device, int | None) else torch.device(device).index
    return int(current_device() if index is None or index < 0 else index)


def _generator(device: Any = None) -> Any:
    return torch.ops.device_sdk.default_generator(_index(device))


def is_available() -> bool:
    return True


is_initialized = is_available


def _is_in_bad_fork() -> bool:
    return os.getpid() != _PROCESS


def device_count() -> int:
    return tensors.devices.plugin.device_count


def get_device_name(device: Any = None) -> str:
    return tensors.devices[_index(device)].info.name


def get_amp_supported_dtype() -> list[Any]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


@untraced
def fallback_counts(device: Any = None) -> dict[str, int]:
    """How often each op has run elsewhere: ATen's on PyTorch's CPU, the catalogue's on the host."""
    return tensors.devices[_index(device)].fallback_counts()


@contextlib.contextmanager
def device(which: Any) -> Iterator[None]:
    with accelerator.device_index(_index(which)):
        yield


def stream(which: Any) -> Any:
    return contextlib.nullcontext() if which is None else which


@untraced
def manual_seed(seed: int) -> None:
    _generator().manual_seed(seed)


@untraced
def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


@untraced
def initial_seed() -> int:
    return int(_generator().initial_seed())


@untraced
def get_rng_state(device: Any = None) -> Any:
    return _generator(device).get_state()


@untraced
def set_rng_state(new_state: Any, device: Any = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[Any]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[Any]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
