"""A vendor's own ops, and the patterns that lead to them."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from device_sdk.dtypes import DType, Shape
from device_sdk.errors import InvalidArgumentError
from device_sdk.plugin._kernels import Call


@dataclass(frozen=True)
class ResultType:
    """An output's type. An extent that is not known yet is -1."""

    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Op:
    """A custom op. It runs by a kernel or a graph, else by `decomposition`, else by `reference`.

    It needs one of those two, by which conformance tests it. Its functions touch no device, and
    any threads may call them at once.

    `reference(*inputs, **attributes)` gets NumPy arrays, with real floats as float64 and
    None for an absent one. It returns an array, or a tuple with one for each output.

    `infer(call, results)` gets the outputs' types as far as the signature gives them, and returns
    them complete. It refuses a call that makes no sense by raising `InvalidArgumentError`.
    """

    name: str  # in the plugin's namespace: "acme_npu.swish"
    signature: str  # "x[..., k], weight[k, n], bias[n]?, beta=1.0 -> out[..., n]"
    _: KW_ONLY
    dtypes: str = "float32"  # those that tensors without one may share: "float32 float16"
    doc: str = ""
    decomposition: str | None = None  # an expression over the signature's names
    reference: Callable[..., Any] | None = None
    infer: Callable[[Call, tuple[ResultType, ...]], Sequence[ResultType]] | None = None
    side_effects: bool = False  # if so, its calls are never dropped, merged or reordered
    ulps: int = 0  # the error that conformance allows beyond the decomposition's own
    version: int = 1

    def __post_init__(self) -> None:
        if "." not in self.name:
            raise InvalidArgumentError(f"name the op in its namespace, as in 'PLUGIN.{self.name}'")
        if self.decomposition is None and self.reference is None:
            raise InvalidArgumentError(f"{self.name} needs a decomposition or a reference")
        for field in ("signature", "dtypes", "doc"):
            if not isinstance(getattr(self, field), str):
                raise InvalidArgumentError(f"the {field} of {self.name} must be one string")


@dataclass(frozen=True)
class Pattern:
    """Where a graph computes `match`, and the device takes `replacement`, that runs instead."""

    match: str  # "multiply(x, sigmoid(x))"
    replacement: str  # "acme_npu.swish(x, beta=1.0)"
