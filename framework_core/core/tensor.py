"""The tensor: a typed, strided view of one device's memory."""

import operator
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from device_sdk.host import (
    Device,
    DType,
    DTypeError,
    HostArray,
    InvalidArgumentError,
    Layout,
    Stream,
    dtypes,
    get_device,
    transfer,
    views,
)
from device_sdk.host.ops import CATALOGUE, bind, bind_operator
from device_sdk.host.symbolic import SymInt
from framework_core.core import hooks
from framework_core.core.variable import Variable

#: The revisions of the Array API standard that the namespace serves, the newest last.
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
DLPACK_HOST = (1, 0)  # kDLCPU, and its one index

_BASIC = frozenset({int, SymInt, slice, types.NoneType, types.EllipsisType})


def _is_basic(key: Any) -> bool:
    return _BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) in _BASIC


class Tensor(Variable):
    """Made by `asarray` and the creation functions. Basic indexing gives views.

    Ops on a tensor are queued on its device's current stream; reading a value waits for them.
    """

    __slots__ = ("__weakref__",)
    __array_ufunc__ = None  # NumPy's operators defer to ours
    __hash__ = None  # type: ignore[assignment]
    _is_sharded = False

    if TYPE_CHECKING:  # the operators are native ops, bound below

        def _operator(self, other: "Tensor | complex", /) -> "Tensor": ...
        def __neg__(self) -> "Tensor": ...

        __add__ = __radd__ = __sub__ = __rsub__ = _operator
        __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _operator
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _operator
        __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _operator
        __and__ = __rand__ = __or__ = __ror__ = _operator
        __xor__ = __rxor__ = __lshift__ = __rlshift__ = _operator
        __rshift__ = __rrshift__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = _operator
        __eq__ = __ne__ = _operator  # type: ignore[assignment]
        __abs__ = __invert__ = __neg__

    # What a sharded tensor does otherwise, so that code built on these keeps it sharded.

    def _blank(self, layout: Layout) -> "Tensor":
        """New memory, into which this tensor and others like it will be written."""
        return Tensor._allocate(self.device, layout)

    def _filled(self, value: "Tensor | complex", dtype: DType) -> "Tensor":
        """A tensor of this shape, in the same place, that holds one value."""
        return op.copy(value, shape=self.shape, dtype=dtype, device=self.device)

    def _whole(self) -> "Tensor":
        """All the values, in this process. No gradient need flow through it."""
        return self

    def __array_namespace__(self, /, *, api_version: str | None = None) -> types.ModuleType:
        if api_version not in (None, *API_VERSIONS):
            known = ", ".join(API_VERSIONS)
            raise InvalidArgumentError(f"api_version must be one of {known}, not {api_version!r}")
        return hooks.namespace

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return hooks.export_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_HOST

    def numpy(self) -> HostArray:
        """A dense copy on the host."""
        values = transfer.read(self)
        return values if self._layout.contiguous else values.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        values = hooks.map_to_host(self) if copy is False else self.numpy()
        return np.asarray(values, dtype, copy=False if copy is False else None)

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self.size != 1:
            raise InvalidArgumentError(f"{views.describe(self._layout)} is not a single value")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def to_device(self, device: str | Device, /, *, stream: Stream | None = None) -> Self:
        """A copy on that device, or the tensor itself if it is already there.

        `stream` is used in place of the current stream of its device.
        """
        if stream is not None:
            if not isinstance(stream, Stream):
                raise DTypeError(f"to_device: {type(stream).__name__} is not a stream")
            with stream:
                return self.to_device(device)
        target = get_device(device)
        return self if target is self.device else self._moved(target)

    @property
    def T(self) -> Self:
        if self.ndim != 2:
            raise InvalidArgumentError(f"T needs a matrix, not {views.describe(self._layout)}")
        return self.mT

    @property
    def mT(self) -> Self:
        if self.ndim < 2:
            raise InvalidArgumentError(f"mT needs matrices, not {views.describe(self._layout)}")
        return self._view(views.permute(self._layout, (*range(self.ndim - 2), -1, -2)))

    def __getitem__(self, key: Any) -> "Tensor":
        if _is_basic(key):
            return self._view(*views.index(self._layout, key))
        picks_rows = type(key) is Tensor and key.dtype.kind in "iu" and key.device is self.device
        if picks_rows and self.shape:
            return op.take(self, key, axis=0)
        result: Tensor = hooks.getitem(self, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        if not (_is_basic(key) and isinstance(value, Tensor | int | float)):
            return hooks.setitem(self, key, value)
        target = self[key]
        if isinstance(value, Tensor):
            if value._relation(target) == 1 and value._tracker is target._tracker:
                return None  # after x[i] += y
            if value.ndim > target.ndim:
                return hooks.setitem(self, key, value)
        ops.copy(value, shape=target.shape, dtype=target.dtype, out=target)

    def __contains__(self, value: "Tensor | complex") -> bool:
        return bool(ops.any(ops.equal(self, value)))

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"{views.describe(self._layout)} is not an integer")
        return operator.index(self.item())

    def __pos__(self) -> Self:
        return self.__copy__()

    def __copy__(self) -> Self:
        result: Self = ops.copy(self)
        return result

    def __deepcopy__(self, memo: Any) -> Self:
        if not self.is_leaf:
            return self.__copy__()
        result = self.detach().__copy__()
        result.requires_grad = True
        return result

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if self._is_fake:
            return f"<traced {views.describe(self._layout)} on {self.device}>"
        return self._text("Tensor(", ")")

    def _text(self, prefix: str, suffix: str) -> str:
        values = np.array2string(self.numpy(), separator=", ", prefix=prefix)
        shape = "" if self.size and "..." not in values else f", shape={self.shape}"
        tracked = ", requires_grad=True" if self.requires_grad else ""
        return (
            f"{prefix}{values}{shape}, dtype={self.dtype}, device='{self.device}'{tracked}{suffix}"
        )


class _TensorOps(Protocol):
    def __getattr__(self, name: str) -> Callable[..., Tensor]: ...


#: The catalogue's ops by name, with tensors as results.
ops: Any = types.SimpleNamespace(**{name: bind(name, Tensor) for name in CATALOGUE})
#: The same, typed for the ops that have one result.
op: _TensorOps = ops

_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_ONE_WAY = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "neg": "negative",
    "abs": "abs",
    "invert": "bitwise_invert",
}

for _method, _op in (_ARITHMETIC | _ONE_WAY).items():
    bind_operator(Tensor, _method, _op, arithmetic=_method in _ARITHMETIC)
