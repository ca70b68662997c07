"""What an entry of the op catalogue is made of."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import DTypeError, Error, suggestion
from device_sdk.ops.bounds import EXACT, Bound
from device_sdk.ops.labels import Labeler, Labels
from device_sdk.ops.sampling import Draw, Sample

#: What a rule is told of an operand: a tensor's layout, the type of a Python scalar, or None.
Operand: TypeAlias = Layout | type | None
AttributeValue: TypeAlias = int | float | str | Shape
#: What a reference or a bound gets for an optional operand.
Maybe: TypeAlias = HostArray | None


@dataclass(frozen=True)
class Input:
    name: str
    optional: bool = False
    scalar: bool = False  # may be a host scalar
    in_place: bool = False  # the output may be exactly this operand
    indexes: bool = False  # holds positions along the attribute `axis` of the first input


def named(names: str, **flags: str) -> tuple[Input, ...]:
    """Inputs such as `named("x weight bias?", in_place="x")`. A "?" marks an optional one."""
    return tuple(
        Input(name, name != word, **{flag: name in own.split() for flag, own in flags.items()})
        for word in names.split()
        for name in [word.removesuffix("?")]
    )


def as_tuple(results: Any) -> tuple[Any, ...]:
    """What a reference or a decomposition returned: one result comes bare."""
    return results if isinstance(results, tuple) else (results,)


@dataclass(frozen=True)
class Signature:
    """A call as a kernel sees it: promoted, broadcast, and with its attributes normalised.

    Each input is a view of the caller's operand. An operand whose dtype differs from its view's,
    or whose position is in `dense`, is first copied into a dense tensor of that dtype.
    """

    inputs: Sequence[Layout | None]
    outputs: Sequence[Layout]
    attributes: Mapping[str, AttributeValue] = field(default_factory=dict)
    result_shape: Shape | None = None  # the caller's shape of the first output, where it differs
    dense: tuple[int, ...] = ()

    @property
    def result_shapes(self) -> list[Shape]:
        """The outputs' shapes as the caller sees them."""
        shapes = [layout.shape for layout in self.outputs]
        return shapes if self.result_shape is None else [self.result_shape, *shapes[1:]]

    @property
    def indexed_extent(self) -> int:
        """The length of the axis that an index operand points into."""
        source, axis = self.inputs[0], self.attributes["axis"]
        assert source is not None
        assert isinstance(axis, int)
        return source.shape[axis]


def _in_single_precision(signature: Signature, operands: Sequence[Operand]) -> Signature:
    """With float32 wherever only a default or a promotion has led to float64."""
    given = [x.dtype if isinstance(x, Layout) else x for x in operands if x is not None]
    kinds = {np.dtype(x) for x in (*given, *(out.dtype for out in signature.outputs))}
    if len(given) > 1 and kinds.isdisjoint(dtypes.INEXACT):  # int64 is compared with uint64
        return signature

    def single(x: Layout) -> Layout:
        return Layout(dtypes.in_single_precision(x.dtype, given), x.shape, x.strides)

    inputs = [None if x is None else single(x) for x in signature.inputs]
    return replace(signature, inputs=inputs, outputs=[single(x) for x in signature.outputs])


@dataclass(frozen=True, kw_only=True)
class OpDef:
    """One op. All that runs, tests, differentiates, optimises or shards it reads this entry.

    `rule` takes the caller's operands and keywords. `reference`, `bound` and `decomposition`
    take the operands and attributes of the resulting signature; the reference gets inexact
    operands in double precision. A decomposition's first argument offers the ops by name;
    its `copy` can write into a part of an earlier result, given as `out`.

    Every trait's default is safe: it costs at most an optimisation. Traits speak of operands,
    ranks and keywords, and never of extents.
    """

    name: str
    doc: str
    kind: Literal["primitive", "composite", "host", "custom"] = "composite"
    version: int = 1
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...] = ("out",)
    attributes: Mapping[str, str] = field(default_factory=dict)  # name to ABI type, in order
    dtypes: tuple[DType, ...] = dtypes.FLOATS
    rule: Callable[..., Signature]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the rule's `**keywords`
    reference: Callable[..., Any]
    sample: Callable[[Draw, DType], Sample]
    bound: Bound = EXACT
    #: `unspecified(the result's dtype, *operands, **attributes)` marks what may have any value.
    unspecified: Callable[..., Any] | None = None
    decomposition: Callable[..., Any] | None = None  # which also gives the gradient, by default

    # Traits.
    side_effects: bool = False  # its calls are never dropped, merged or reordered
    elementwise: bool = False  # an element depends only on the operands' at its position
    commutative: bool = False
    linear: tuple[int, ...] = ()  # it is linear in these operands, taken together
    monotone: bool = False  # no result falls when an element of an operand rises
    turns: tuple[float, ...] | None = None  # if elementwise: it is monotone between these points
    jumps: bool = False  # it has a float result that is not continuous
    combine: str | None = None  # of a reduction: the one that joins the results for its parts
    labels: Labeler | None = None  # along which axes it can be split
    precision: Literal["half", "float32"] | None = None  # in which mixed precision runs it
    zero_gradient: bool = False  # it is constant between its jumps, or takes no floats
    no_gradient: str = ""  # why asking for its gradient is an error

    @property
    def qualified_name(self) -> str:
        return self.name if "." in self.name else f"dsdk.{self.name}"

    @property
    def counted(self) -> bool:
        """Whether the last output holds the true extent of the first."""
        return self.outputs[-1] == "count"

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """What a caller may give by name, with the default, or else `inspect.Parameter.empty`."""
        own = inspect.signature(self.rule).parameters.values()
        return {**self.defaults, **{p.name: p.default for p in own if p.kind is p.KEYWORD_ONLY}}

    def label_axes(
        self, ranks: Sequence[int], rank: int, keywords: Mapping[str, Any]
    ) -> Labels | None:
        """For operands and a result of these ranks. None if the op needs its operands whole."""
        if self.elementwise:
            return Labels([range(rank)] * len(ranks), range(rank))
        return self.labels(ranks, rank, **keywords) if self.labels else None

    def describe(self, operands: Sequence[Operand]) -> str:
        """`add(float32[2,3], int)`."""
        shown = (views.describe(x) if isinstance(x, Layout) else x.__name__ for x in operands if x)
        return f"{self.name}({', '.join(shown)})"

    def signature(
        self, operands: Sequence[Operand], keywords: Mapping[str, Any], has_float64: bool = True
    ) -> Signature:
        """Checks a call. An error names the op and its operands. `has_float64` is the device's."""
        try:
            if len(operands) > len(self.inputs):
                raise DTypeError(f"it takes {len(self.inputs)} operands")
            padded = [*operands, *[None] * (len(self.inputs) - len(operands))]
            for spec, operand in zip(self.inputs, padded, strict=True):
                if operand is None and not spec.optional:
                    raise DTypeError(f"the operand {spec.name} is missing")
                if isinstance(operand, type) and not spec.scalar:
                    raise DTypeError(f"the operand {spec.name} must be a tensor")
            for name in keywords.keys() - self.keywords.keys():
                raise DTypeError(f"it has no attribute {name!r}. {suggestion(name, self.keywords)}")
            signature = self.rule(*padded, **{**self.defaults, **keywords})
            if has_float64 or self.kind == "custom" or keywords.get("dtype") is not None:
                return signature
            return _in_single_precision(signature, operands)
        except Error as error:
            raise type(error)(f"{self.describe(operands)}: {error}") from None
        except TypeError as error:
            raise DTypeError(f"{self.describe(operands)}: {error}") from error

    def compute(
        self, inputs: Sequence[HostArray | None], attributes: Mapping[str, Any]
    ) -> list[HostArray]:
        """The reference's outputs for a kernel's operands, not yet rounded to their dtypes."""
        with np.errstate(all="ignore"):
            wide = (None if x is None else dtypes.widen(x) for x in inputs)
            results = self.reference(*wide, **attributes)
        return [np.asarray(x) for x in as_tuple(results)]

    def lower(
        self, operands: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Signature, list[HostArray | None]]:
        """The signature of a call on NumPy arrays and scalars, and the kernel's operands."""
        described: list[Operand] = [
            Layout(x.dtype, x.shape) if isinstance(x, np.ndarray) else x if x is None else type(x)
            for x in operands
        ]
        signature = self.signature(described, keywords)
        inputs: list[HostArray | None] = [None] * len(self.inputs)
        for position, (operand, view) in enumerate(zip(operands, signature.inputs, strict=False)):
            if view is not None:
                dense = np.ascontiguousarray(dtypes.convert(np.asarray(operand), view.dtype))
                inputs[position] = views.host_view(dense, view, 0)
        return signature, inputs

    def evaluate(self, *operands: Any, **keywords: Any) -> list[HostArray]:
        """What a call returns, computed on the host."""
        signature, inputs = self.lower(operands, keywords)
        wide = self.compute(inputs, signature.attributes)
        outputs = zip(wide, signature.outputs, signature.result_shapes, strict=True)
        return [dtypes.convert(x, out.dtype).reshape(shape) for x, out, shape in outputs]
