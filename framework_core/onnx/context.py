"""What an operator's implementation works with.

A value is a tensor, or a small NumPy array that is known on the host: a shape, an axis or a
constant. Arithmetic on those stays on the host, so that it is known while a graph is traced.
A few operators also take a `PackedTensor`, a sequence, which is a list, or an empty optional, None.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

import framework_core as fc
from device_sdk.host import (
    CaptureError,
    Device,
    DTypeError,
    HostArray,
    OutOfRangeError,
    Shape,
    dtypes,
)
from device_sdk.host.arguments import one_of
from device_sdk.host.ops import CATALOGUE, Check
from device_sdk.host.symbolic import simplified
from framework_core.core.tensor import Tensor, ops
from framework_core.lowering.checks import guarded
from framework_core.onnx import extents
from framework_core.onnx.packed import PackedTensor

T = TypeVar("T")
Value: TypeAlias = Tensor | HostArray
#: The most elements that a value may have and still stay on the host.
HOST_LIMIT = 64

#: Whether this thread is tracing a segment of a model.
tracing = ContextVar("tracing", default=False)
#: Whether this thread is in a loop that has given up on compiling its body.
node_by_node = ContextVar("node_by_node", default=False)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def fits_on_host(size: int) -> bool:
    return type(simplified(size)) is int and size <= HOST_LIMIT


def _refuse_special(x: Any) -> None:
    if type(x) is list or type(x) is PackedTensor:
        found = x.dtype if isinstance(x, PackedTensor) else "a sequence"
        raise DTypeError(f"it has {found} where it needs a tensor of a plain type")


def leave_trace() -> None:
    """Makes the node run between two segments, and anew in every run."""
    if tracing.get():
        raise CaptureError("this node cannot be traced")


@dataclass(frozen=True)
class Context:
    """One node. Its attributes include the defaults of the operator's schema."""

    device: Device
    version: int  # the opset that last changed the operator
    attributes: Mapping[str, Any]
    output_count: int
    outer: Mapping[int, Value] = field(default_factory=dict)  # what its subgraphs read
    state: dict[str, Any] = field(default_factory=dict)  # kept from run to run

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, *known: str) -> str:
        """A string attribute. It is the first choice in the opsets that lack it."""
        return one_of(self.get(name, known[0]), known, name)

    def ints(self, value: Value | None, attribute: str = "") -> Shape:
        """An input's integers, or none. Older opsets give them as `attribute` instead."""
        if value is None:
            return tuple(self.get(attribute, ()))
        return tuple(np.asarray(value).reshape(-1).tolist())

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        _refuse_special(value)
        if not extents.is_symbolic(value):
            return fc.asarray(value, device=self.device)
        dtype = extents.dtype_of(value)
        items = [ops.copy(n, dtype=dtype, device=self.device) for n in value.flat]
        return fc.reshape(fc.stack(items) if len(items) > 1 else items[0], value.shape)

    def uploaded(self, value: Any) -> Any:
        """A value of any kind, with a tensor in place of a host array."""
        return self.tensor(value) if isinstance(value, np.ndarray) else value

    def tensors(self, values: Sequence[Value | None], count: int) -> list[Any]:
        """`count` inputs on the device, with None for those that are absent."""
        given = [x if x is None else self.tensor(x) for x in values]
        return given + [None] * (count - len(given))

    def op(self, name: str, *operands: Any, **keywords: Any) -> Any:
        """A catalogue op: on the device if any operand is there, else on the host."""
        definition = CATALOGUE[name]
        if not any(isinstance(x, Tensor) for x in operands):
            return definition.evaluate(*operands, **keywords)[0]
        pairs = list(zip(operands, definition.inputs, strict=False))
        # A number takes its dtype from a tensor, so one of the same dtype must be there.
        typed = {x.dtype for x, spec in pairs if isinstance(x, Tensor) and spec.scalar}
        given = list(operands)
        for i, (x, spec) in enumerate(pairs):
            if isinstance(x, np.ndarray):
                is_number = spec.scalar and x.ndim == 0 and x.dtype in typed
                given[i] = x.item() if is_number else self.tensor(x)
        return getattr(ops, name)(*given, **keywords)

    def cast(self, x: Value, dtype: Any) -> Any:
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)

    def widened(self, x: Value) -> Any:
        return self.cast(x, dtypes.float32) if x.dtype in dtypes.HALVES else x

    def checked(self, x: Value, valid: Value, check: Check) -> Any:
        """The values of `x`, which can be read only if all of `valid` is true."""
        if isinstance(valid, Tensor):
            return guarded(self.tensor(x), valid, check) if x.size else x
        if x.size and not np.all(valid):
            raise OutOfRangeError(check.value)
        return x

    def arange(self, length: int, *, axes_after: int = 0) -> Tensor:
        """int64 positions, shaped to broadcast against that many later axes."""
        return fc.arange(length, device=self.device)[(..., *[None] * axes_after)]


def namespace(x: Value) -> Any:
    """The Array API functions for a value."""
    return fc if isinstance(x, Tensor) else np


#: Takes a context and the node's inputs, absent ones as None. Returns a value, or a tuple of them.
Lowering: TypeAlias = Callable[..., Any]


class Operator:
    """A lowering, whose annotations say where it wants each input.

    A `Tensor` is uploaded if need be. A `HostArray` is read back if need be, and the trace is
    specialised on its value. Anything else arrives as it is. `kind` is its name in the standard.
    """

    def __init__(self, lowering: Lowering, kind: str = "", *, takes_any: bool = False) -> None:
        """Without `takes_any`, it refuses sequences and packed tensors."""
        self._lowering, self._kind, self._takes_any = lowering, kind, takes_any
        parameters = list(inspect.signature(lowering).parameters.values())[1:]
        self._tensors, self.known = (
            [i for i, p in enumerate(parameters) if p.annotation in (kind, kind | None)]
            for kind in (Tensor, HostArray)
        )

    def __call__(self, ctx: Context, inputs: Sequence[Any]) -> Sequence[Value]:
        for x in () if self._takes_any else inputs:
            _refuse_special(x)
        if any(map(extents.is_symbolic, inputs)):
            return self._with_extents(ctx, inputs)
        return self._run(ctx, inputs)

    def _with_extents(self, ctx: Context, inputs: Sequence[Any]) -> Sequence[Value]:
        if self._kind in extents.TRANSPARENT:
            return [
                x if isinstance(x, Tensor) else extents.like(x, inputs[0])
                for x in self._run(ctx, inputs)
            ]
        on_device = any(isinstance(x, Tensor) for x in inputs)
        rule = None if on_device else extents.RULES.get(self._kind)
        if rule and (result := rule(ctx.attributes, *inputs)) is not None:
            return [result]
        given = list(inputs)
        for i, x in enumerate(inputs):
            if extents.is_symbolic(x) and i not in self.known:
                given[i] = ctx.tensor(x) if on_device or i in self._tensors else extents.pinned(x)
        return self._run(ctx, given)

    def _run(self, ctx: Context, inputs: Sequence[Any]) -> Sequence[Value]:
        given = list(inputs)
        for positions, move in ((self.known, np.asarray), (self._tensors, ctx.tensor)):
            for i in positions:
                if i < len(given) and given[i] is not None:
                    given[i] = move(given[i])
        results = self._lowering(ctx, *given)
        return results if isinstance(results, tuple) else (results,)
