"""The eager entry to the catalogue's ops, and the cache of their programs."""

import enum
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Array, Layout, Op, Program, current_tracer, expire_recorded
from device_sdk.compiler import planner
from device_sdk.compiler.steps import Keywords
from device_sdk.errors import CaptureError, DTypeError, InvalidArgumentError
from device_sdk.runtime.device import Device
from device_sdk.runtime.discovery import get_device
from device_sdk.symbolic.integers import SymInt
from device_sdk.symbolic.reals import SymFloat

#: How many programs are kept, over all ops and devices. The oldest goes first.
CACHE_SIZE = 4096

_programs: dict[bytes, Program] = {}
_order: deque[bytes] = deque()
_numbers: dict[str, int] = {}
_next_number = itertools.count()

#: Counts the times that plans were forgotten, so that captured graphs can follow.
generation = 0


class Mode(enum.IntEnum):
    """How an op is called. Python's operators answer NotImplemented for foreign operands."""

    FUNCTION = 0
    OPERATOR = 1
    REFLECTED = 2
    IN_PLACE = 3


def clear_cache() -> None:
    global generation
    generation += 1
    expire_recorded()
    _order.clear()
    _programs.clear()


def _planner(name: str) -> Callable[..., Program]:
    """What an op calls when the cache has no program for its key."""

    def plan(
        key: bytes, device: Device, operands: Sequence[Any], outs: Sequence[Array], given: Keywords
    ) -> Program:
        keywords = {k: value for k, value in given.items() if k not in ("out", "device")}
        op = device._plugin.op(name)
        program = _programs[key] = planner.plan(op, device, operands, outs, keywords).program
        _order.append(key)
        if len(_order) > CACHE_SIZE:
            _programs.pop(_order.popleft(), None)
        return program

    return plan


def _plain_scalar(value: Any) -> Any:
    """A NumPy scalar, or a subclass of a Python number, as the Python number."""
    if type(value) is SymInt:
        return value if current_tracer() else int(value)
    if isinstance(value, np.generic):
        value = value.item()
    kind = next((k for k in (bool, int, float, complex, str) if isinstance(value, k)), None)
    return kind(value) if kind else value


def _plain_keyword(op: str, name: str, value: Any) -> Any:
    if name == "dtype" and value is not None:
        return dtypes.as_dtype(value)
    if hasattr(value, "_traced_value"):
        raise CaptureError(f"{op}: {name} cannot change from one call of a graph to the next")
    several = isinstance(value, tuple | list)
    items = [_plain_scalar(item) for item in (value if several else [value])]
    whole = all(type(n) is SymInt or (type(n) is int and abs(n) < 2**63) for n in items)
    if several and whole and len(items) <= 32:
        return tuple(items)
    if not several and (whole or isinstance(items[0], bool | float | None)):
        return items[0]
    if not several and isinstance(items[0], str) and len(items[0].encode()) <= 256:
        return items[0]
    raise DTypeError(f"{op}: {name}={value!r:.80} is not a valid value")


def _normalize(op: Op, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Calls the op again with arguments of the few types that its key can hold."""
    name = op.__name__
    plain = [x if type(x) is SymFloat and current_tracer() else _plain_scalar(x) for x in operands]
    for x in plain:
        if hasattr(x, "_traced_value"):
            if current_tracer() is None:
                raise CaptureError(f"{name}: a number from inside a trace has no value outside it")
        elif not isinstance(x, Array | int | float | complex | None):
            if op._mode != Mode.FUNCTION and not isinstance(x, np.ndarray):
                return NotImplemented
            kind = type(x).__name__
            raise DTypeError(f"{name}: {kind} is neither a tensor nor a number; use asarray")
    out, device = keywords.pop("out", None), keywords.pop("device", None)
    outs = () if out is None else out if type(out) is tuple else (out,)
    if not all(isinstance(x, Array) for x in outs):
        raise DTypeError(f"{name}: out must be a tensor")
    found = next((x.device for x in (*plain, *outs) if isinstance(x, Array)), None)
    device = found if found and device is None else get_device(device)
    if found not in (None, device):
        raise InvalidArgumentError(f"{name}: an operand is on {found}, not on {device}")
    keywords = {key: _plain_keyword(name, key, value) for key, value in keywords.items()}
    return op(*plain, **keywords, out=out, device=device)


def make_op(name: str, result_type: type[Array] = Array, mode: Mode = Mode.FUNCTION) -> Op:
    """`op(*operands, out=None, device=None, **keywords)`, whose results are `result_type`."""
    number = _numbers.setdefault(name, next(_next_number))
    return Op(name, number, result_type, mode, _programs, _planner(name), _normalize)


def trim(values: Array, count: Array) -> Any:
    """Waits for an op's `count` output, and cuts its first output to that extent."""
    extent = np.empty((), dtypes.int64)
    count._download(extent)
    return values._view(Layout(values.dtype, (int(extent), *values.shape[1:])))
