"""What a compiler claims, as terms of one call, and how early each is worth trying."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.graph_probes import ProbeBuilder, Setting
from device_sdk.conformance.harness.graph_terms import Term, parse
from device_sdk.conformance.harness.graph_values import TURNS, Given
from device_sdk.dtypes import DType, Shape
from device_sdk.errors import Error
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import Draw, Sample

X, Y, Z = parse("x, y, z")
#: Every compiler has rules for these ops, so they come first. A cost is a factor on a probe's turn.
_CORE = "add subtract multiply divide negative maximum matmul sum exp log sqrt relu where less copy"
_COMMON = "minimum abs pow max mean tanh sigmoid gelu softmax linear equal floor_divide remainder"
_COSTS = dict.fromkeys(_COMMON.split(), 1.25) | dict.fromkeys(_CORE.split(), 1.0)
_RARE = 1.6
#: Likewise, after the compiler's first dtype. The others cost `_RARE_DTYPE`.
_DTYPES = {dtypes.float32: 1.0, dtypes.int32: 1.3, dtypes.bool_: 1.5, dtypes.float16: 2.0}
_DTYPES |= {dtypes.bfloat16: 2.5, dtypes.int64: 2.5, np.dtype(np.uint8): 2.5}
_RARE_DTYPE = 3.5
#: Square, so that an axis which is mistaken for the other still fits.
_SHAPES = ((23, 23), (32, 32), (128, 128))
_REDUCTIONS = ("sum", "max", "mean", "min", "prod", "any", "all")
_ALONG = ("softmax", "log_softmax", "cumsum", "argmax", "argmin", "sort")
#: The calls that are not elementwise. The first of each op is its usual one.
_OTHERS = (
    "x @ y, linear(x, y), linear(x, Y, ROW), linear(x, Y, None, y), layer_norm(x),"
    "layer_norm(x, ROW, ROW2), layer_norm(x, epsilon=0.25), rms_norm(x, ROW), take(x, j),"
    "take(x, j, axis=1), gather(x, i), gather(x, i, axis=0), scatter_add(x, i, y),"
    + "".join(f"{op}(x, axes={a}, keepdims=True)," for op in _REDUCTIONS for a in (-1, 0, None))
    + "".join(f"{op}(x, axis={axis})," for op in _ALONG for axis in (-1, 0))
)


class Form(NamedTuple):
    """A call that the compiler claims. Its term takes other operands."""

    term: Term
    cost: float
    result: DType
    elementwise: bool

    @property
    def arity(self) -> int:
        return self.term.arity


def _calls(dtype: DType) -> Iterator[Term]:
    for op in CATALOGUE.values():
        if op.elementwise and op.name not in ("cast", "where"):
            yield Term(op.name, (X, Y, Z)[: len(op.inputs)])
    yield from parse(f"where(p, x, y), {_OTHERS}")
    targets = (dtypes.float32, dtypes.float16, dtypes.int32, *dtypes.REAL)
    yield from (cast(X, other) for other in dict.fromkeys(targets) if other != dtype)


def cast(x: Term, dtype: DType) -> Term:
    return Term("cast", (x,), (("dtype", dtype),))


class Vocabulary:
    """The calls that the compiler claims in one dtype."""

    def __init__(self, builder: ProbeBuilder, dtype: DType) -> None:
        self.dtype, self.cost = dtype, _DTYPES.get(dtype, _RARE_DTYPE)
        self.forms: list[Form] = []
        for shape in _SHAPES:
            if all(form.term.name == "copy" for form in self.forms):
                self.shape, self.forms = shape, list(self._claimed(builder, shape))
        self.names = {form.term.name for form in self.forms}
        #: Those whose result has this dtype too.
        self.closed = [form for form in self.forms if form.result == dtype]

    def _claimed(self, builder: ProbeBuilder, shape: Shape) -> Iterator[Form]:
        seen: set[str] = set()
        for call in _calls(self.dtype):
            op, setting = CATALOGUE[call.name], Setting(self.dtype, shape)
            if self.dtype in op.dtypes and (probe := builder.probe((call,), setting)):
                graph, cost = probe.graph, _COSTS.get(op.name, _RARE)
                result = graph.layouts[graph.outputs[0].value].dtype
                if op.name == "cast":
                    cost = _DTYPES.get(result, _RARE_DTYPE) ** 0.6
                elif op.name in seen:
                    cost *= 1.3
                seen.add(op.name)
                yield Form(call, cost, result, op.elementwise)

    def of_arity(self, arity: int, *, closed: bool = True) -> list[Form]:
        return [form for form in (self.closed if closed else self.forms) if form.arity == arity]

    @functools.cached_property
    def _plainest(self) -> list[Term]:
        order = ("negative", "add", "subtract", "multiply", "bitwise_xor", "copy")
        usable = [x for x in self.closed if x.elementwise and x.term.name in order]
        return [x.term for x in sorted(usable, key=lambda x: order.index(x.term.name))]

    def through(self, x: Term, other: int = 0) -> Term:
        """`x` after a node that loses nothing, so that `x` is no output, or the result no input."""
        calls = self._plainest
        return calls[other % len(calls)](x, Term("z9")) if calls else x


#: The compiler's vocabularies, the cheapest first.
Language = dict[DType, Vocabulary]


@functools.lru_cache(maxsize=1)
def language_of(context: Context) -> Language:
    builder = ProbeBuilder(context, [context.seed])
    found = (Vocabulary(builder, dtype) for dtype in dict.fromkeys((*_DTYPES, *dtypes.REAL)))
    language = {v.dtype: v for v in found if v.names - {"copy"}}
    for first in list(language.values())[:1]:
        first.cost = 1.0
    return language


def form_of(sample: Sample) -> Any:
    return [x if x is None else (x.dtype, x.shape) for x in sample.operands], sample.keywords


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def sampled_call(op: OpDef, dtype: DType, entropy: Sequence[int], turn: int) -> Term:
    """One of the op's own samples. On odd turns its operands but the first are constants."""
    draw = Draw([*entropy, turn], ("small", "prime", "prime", "small")[turn % 4], "plain", turn)
    samples = [first := op.sample(draw, dtype)]
    for number in TURNS[1:]:
        again = Draw([*entropy, turn, number], draw.sizes, "plain", turn, draw.choices)
        other = op.sample(again, dtype)
        samples.append(other if form_of(other) == form_of(first) and not turn % 2 else first)
    # A norm's constants would be combined in the half type, which its bound does not allow for.
    leaves, may_fold = [], dtype not in dtypes.HALVES or op.precision == "half"
    for position, column in enumerate(zip(*(x.operands for x in samples), strict=True)):
        given = Given([*map(np.asarray, column)], constant=bool(position and turn % 2 and may_fold))
        leaves.append(Term("None") if column[0] is None else given.term)
    keywords = tuple((key, _frozen(value)) for key, value in first.keywords.items())
    return Term(op.name, tuple(leaves), keywords)


def sampled_calls(
    context: Context, builder: ProbeBuilder, dtype: DType, count: int
) -> Iterator[tuple[OpDef, Term]]:
    """Some calls of every claimed op that is not elementwise, custom ops too."""
    for op in (*CATALOGUE.values(), *context.custom_ops.values()):
        if dtype in op.dtypes and not (op.elementwise or op.side_effects or op.counted):
            claimed = False
            for turn in range(count):
                call = sampled_call(op, dtype, [context.seed], turn)
                if builder.claims((call,), dtype, ()):
                    claimed = True
                    yield op, call
                elif turn and not claimed:
                    break


def _other_values(value: Any) -> Iterator[Any]:
    if isinstance(value, str):
        yield from ("none", "relu", "gelu", "gelu_tanh")
    elif isinstance(value, float):
        yield from (value * 3 + 0.5, value * 1.001, value + 1e-4)
    elif isinstance(value, int):
        yield from (value + 1, value - 1)
    elif isinstance(value, tuple):
        yield value[::-1]
        for i, n in enumerate(value):
            yield from ((*value[:i], n + step, *value[i + 1 :]) for step in (1, -1))


def with_other_attributes(op: OpDef, call: Term) -> Iterator[Term]:
    """The calls that differ from a sampled one in one attribute, and give other values."""
    arrays = [x.given and x.given.arrays[0] for x in call.operands]
    keywords = dict(call.keywords)
    expected = op.evaluate(*arrays, **keywords)[0]
    for name, value in op.lower(arrays, keywords)[0].attributes.items():
        for other in _other_values(value) if name in op.keywords else ():
            with contextlib.suppress(Error, IndexError, ValueError):
                result = op.evaluate(*arrays, **(changed := {**keywords, name: other}))[0]
                if result.shape == expected.shape and result.tobytes() != expected.tobytes():
                    yield call._replace(keywords=tuple(changed.items()))
