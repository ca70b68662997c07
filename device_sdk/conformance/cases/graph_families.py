"""The families of probes. Each function yields all of one family, given what the compiler claims.

They are far more than can be run, so each has a cost, and the cheapest run first. A function's
docstring says what must hold.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from device_sdk import dtypes
from device_sdk.conformance.cases import graph_idioms
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.graph_probes import ProbeBuilder
from device_sdk.conformance.harness.graph_terms import (
    VIEWS,
    Term,
    Terms,
    again,
    parse,
    subterms,
)
from device_sdk.conformance.harness.graph_vocabulary import (
    Form,
    Language,
    Vocabulary,
    X,
    Y,
    Z,
    cast,
    sampled_calls,
    with_other_attributes,
)
from device_sdk.ops import CATALOGUE

IMAGE = (2, 6, 6, 6)  # so that the channels can be mistaken for another axis


class Wish(NamedTuple):
    cost: float
    terms: Terms
    setting: dict[str, Any] = {}  # noqa: RUF012 - fields of a Setting, and never modified


class Scope(NamedTuple):
    """What a family is made from."""

    context: Context
    builder: ProbeBuilder
    language: Language
    v: Vocabulary
    rng: random.Random
    limit: float  # on the cost. Dearer wishes need not be made.

    def cheap(self, *lists: Sequence[Form], cost: float = 1) -> Iterator[tuple[Any, ...]]:
        """The cost and the terms of each choice of a form from every list, within the limit."""
        if not lists:
            yield (cost,)
            return
        for form in lists[0]:
            if cost * form.cost <= self.limit:
                for total, *rest in self.cheap(*lists[1:], cost=cost * form.cost):
                    yield total, form.term, *rest

    def knows(self, terms: Terms) -> bool:
        """Whether the compiler claims all their ops, of those that a vocabulary can have."""
        names = {x.name for x in subterms(terms) if x.operands} - VIEWS.keys()
        logic = self.language.get(dtypes.bool_)
        lacking = names - self.v.names - (logic.names if logic else set())
        return all(name.endswith(("2d", "batch_norm")) for name in lacking)


COPY = Term("copy", (X,))
_SIDES = parse("z, x2, y2")
_FIRST_SIDES = ("row", "col", "one", "s", "ROW", "COL", "ONE", "Z")


def _around(call: Term, inner: Term, sides: Sequence[Term] = _SIDES) -> list[Term]:
    """The call with `inner` as each of its operands in turn."""
    others = sides[: call.arity - 1]
    return [call(*others[:hole], inner, *others[hole:]) for hole in range(call.arity)]


def _pairs(s: Scope, cost: float = 1) -> Iterator[tuple[float, Term, Term]]:
    """A cost, a producer and a consumer. Products and sums are fused most, so they are cheaper."""
    for first in s.v.forms:
        after = s.language.get(first.result)
        own = cost * first.cost * (0.7 if first.term.name in ("matmul", "linear") else 1)
        for total, second in s.cheap(after.forms if after else (), cost=own):
            yield total, first.term, second
        if first.result == dtypes.bool_ and "where" in s.v.names:
            yield own, first.term, Term("where", (X, *_SIDES[1:]))


def pairs(s: Scope) -> Iterator[Wish]:
    """Each op gives the right result to each other, as any of its operands."""
    for cost, first, second in _pairs(s):
        yield from (Wish(cost, (x,)) for x in _around(second, first))


def rewrites(s: Scope) -> Iterator[Wish]:
    """Terms that cancel, factor, distribute or regroup keep their value for all operands."""
    unary, binary, outer = s.v.of_arity(1), s.v.of_arity(2), s.v.of_arity(2, closed=False)
    plain = [x for x in unary if x.elementwise]
    for cost, b in s.cheap(outer, cost=0.5):
        inner = s.v.through(X)
        made = b(X, X), b(inner, inner), b(inner, again(inner)), s.v.through(b(X, X))
        yield from (Wish(cost, (x,)) for x in made)
    for cost, b, a in s.cheap(outer, binary):
        cancelling = b(a(X, Y), X), b(a(X, Y), Y), b(X, a(X, Y)), b(Y, a(X, Y))
        yield from (Wish(cost * 0.9, (x,)) for x in cancelling)
        factoring = b(a(X, Y), a(X, Z)), b(a(Y, X), a(Z, X))
        yield from (Wish(cost, (x,)) for x in factoring)
        yield from (Wish(cost * 1.4, (b(a(X, Y), x),)) for x in (a(Z, X), a(Y, X), a(Z, _SIDES[1])))
    for cost, b, u in s.cheap(outer, unary):
        yield from (Wish(cost, (x,)) for x in (b(u(X), X), b(X, u(X)), b(u(X), u(Y))))
        yield Wish(cost * 1.2, (b(u(X), u(X)),))
    for cost, u, b in s.cheap(unary, binary):
        yield Wish(cost, (u(b(X, X)),))
    # A rule may spare a node that is an output, or an operand that is an input.
    for cost, u, w in s.cheap(plain, plain):
        yield Wish(cost, (s.v.through(u(w(s.v.through(X, 1))), 1),))
    for cost, u, b, w in s.cheap(plain, binary, plain, cost=1.8):
        yield from (Wish(cost, (u(x),)) for x in (b(w(X), Y), b(Y, w(X)), b(w(X), w(Y))))
    for cost, c, b, a in s.cheap(binary, binary, binary, cost=2):
        third = s.rng.choice((X, Y, Z, _SIDES[1]))
        yield Wish(cost, (s.rng.choice(_around(c, s.rng.choice(_around(b, a)), [third])),))
        yield Wish(cost * 1.3, (c(a(X, Y), b(third, Z)),))
    if "where" in s.v.names:
        yield from _choices(s, [x for x in outer if x.result == dtypes.bool_])


def _choices(s: Scope, tests: Sequence[Form]) -> Iterator[Wish]:
    logic = s.language.get(dtypes.bool_)
    for cost, test in s.cheap(tests, cost=0.7):
        for other in (Y, Term("0")):
            for a, b in ((X, other), (other, X)):
                yield Wish(cost, (Term("where", (test(X, other), a, b)),))
    for cost, join, a, b in s.cheap(logic.of_arity(2) if logic else (), tests, tests, cost=0.7):
        yield from (Wish(cost, (join(a(X, Y), x),)) for x in (b(X, Y), b(Y, X)))


_SPECIAL = parse("0, 1, -1, 2, 0.5")
_UNUSUAL = parse(
    "-0.0, -2, -0.5, 3, -3, 4, -4, 8, 0.25, 1.5, 2.5, 7, 255, 0.1, 1.000001, 1e-08, 16777217,"
    "1e-39, 3e+38, inf, -inf, nan, highest, lowest, bits, top_bit"
)
_TWO_NUMBERS = ((2, 0.5), (0.5, 2), (2, 4), (4, 2), (-2, 3), (3, -2), (-1, -2), (-1, 1), (0, 2))
_SPREAD = ({"numbers": "splat"}, {"numbers": "full"})


def identities(s: Scope) -> Iterator[Wish]:
    """Constants are folded with each op's own arithmetic, and none is taken for a special one."""
    through, binary = s.v.through, [x for x in s.v.of_arity(2) if x.elementwise]
    for cost, b in s.cheap([x for x in s.v.of_arity(2, closed=False) if x.elementwise], cost=0.7):
        for k, side in itertools.product((*_SPECIAL, *_UNUSUAL), (0, 1)):
            bare = _around(b, k, [X])[side]
            inner = through(_around(b, k, [through(X, 1)])[side])
            both = s.rng.sample((bare, inner), 2)
            usual = k in _SPECIAL
            for x, spread, factor in zip(both, s.rng.sample(_SPREAD, 2), (1, 2), strict=True):
                yield Wish(cost * (1 if usual else 1.5 * factor), (x,), spread)
            if usual:
                yield Wish(cost * 1.2, (inner,), {"numbers": "nearly"})
                yield Wish(cost * 1.5, (s.rng.choice(both),), {"numbers": "scalar"})
    for cost, b, a in s.cheap(binary, binary):
        for sides in itertools.product((0, 1), repeat=2):
            drawn = s.rng.sample(_TWO_NUMBERS, 6)
            # A quick run may reach only the first pair, and a 0 or a 1 would hide a wrong fold.
            telling = next(pair for pair in drawn if {0, 1}.isdisjoint(pair))
            for rank, numbers in enumerate(dict.fromkeys((telling, *drawn))):
                first, second = (Term(str(k)) for k in numbers)
                x = _around(b, _around(a, X, [first])[sides[0]], [second])[sides[1]]
                # Every compiler folds `(x + B) * C` and its like, with the constants on the right.
                weight = 1 + rank / 3 + sum(sides) / 8 if rank or any(sides) else 0.85
                yield Wish(cost * weight, (x,), s.rng.choice(_SPREAD))
        yield Wish(cost * 1.2, (b(a(X, Term("ROW")), Term(s.rng.choice(("ROW2", "COL")))),))
    for cost, b in s.cheap(s.v.of_arity(2), cost=0.8):  # constants that invite a smaller form
        for contents in ("tiny", "large", "level", "like_rows", "whole", "sparse"):
            x = b(s.rng.choice((X, through(X, 1))), Term(f"Y_{contents}"))
            yield Wish(cost, (x if b.name == "multiply" else s.rng.choice((x, through(x))),))
            yield Wish(cost * 1.3, (through(x),))
    for cost, call in s.cheap(s.v.forms, cost=0.6):
        folded = call(*parse("X, Y, Z"))
        yield from (Wish(cost, (x,)) for x in (folded, through(folded, 1)))
        yield Wish(cost * 2, (call(*parse("X.T, ROW, ONE")),))
        yield Wish(cost * 2, (through(call(through(Term("X")), Term("s"), Term("ONE")), 1),))
        yield Wish(cost * 2.5, (through(call(Term("T", (through(Term("X")),)), Term("Y")), 1),))


def fusions(s: Scope) -> Iterator[Wish]:
    """A fused value is still there for its other readers, and a side operand keeps its layout."""
    through = s.v.through
    for cost, first, second in _pairs(s):
        for x in _around(second, first):
            yield Wish(cost * 1.1, (x, first))
            reader = through(first, 1 + (second.name == "add"))
            yield Wish(cost * 1.3, s.rng.choice(((x, reader), (reader, x))))
        if second.arity == 2:
            sides = *map(Term, _FIRST_SIDES), first, X, through(first), through(Z)
            for side in sides:
                for x in _around(second, first, [side]):
                    yield Wish(cost * 1.5, (x,))
    sums = [x for x in s.v.of_arity(2) if x.elementwise]
    heads = [x for x in s.v.closed if not x.elementwise or x.term.name == "multiply"]
    for cost, first, second, third in s.cheap(heads, sums, s.v.closed, cost=2):
        middle = s.rng.choice(_around(second, first, [Term(s.rng.choice(("row", "ROW", "z")))]))
        last = s.rng.choice(_around(third, middle, _SIDES[1:]))
        own = cost * (0.55 if first.name == "matmul" else 1)
        yield Wish(own, (last,))
        yield from (Wish(own * 1.3, (last, x)) for x in (first, middle))


_LIKE_VIEWS = (
    ("head", "tail"),
    ("left", "right"),
    ("evens", "odds"),
    ("top", "evens"),
    ("first_row", "last_row"),
    ("last_row", "last_col"),
    ("flipped", "mirrored"),
    ("T", "reshaped"),
)
_LIKE_LEAVES = parse(
    "s, t,  one, one2,  row, col,  ONE, ONE2,  ROW_ramp, COL_ramp,  Y, Y.T,  Y, y,  Y, Y_first,"
    "Y, Y_middle,  Y, Y_last,  Y, Y_close,  Y, Y_reordered,  Y, Y_negated,  ONE, ONE_close,"
    "Y_zeros, Y_sparse,  0, -0.0,  2, 2.5,  -1, -2,  1e-08, 1e-09,  3, 3.000001,"
    "16777216, 16777217,  1, 4294967297,  1, 257"
)


def duplicates(s: Scope) -> Iterator[Wish]:
    """Nodes or constants that differ at all are not merged, and nothing needed is dropped."""
    through, inner = s.v.through, s.v.through(X)

    def both(cost: float, a: Term, b: Term) -> Iterator[Wish]:
        ways = s.rng.sample(((a, b), (through(a, 1), through(b, 1))), 2)
        yield from (Wish(cost * k, x) for x, k in zip(ways, (1, 1.3), strict=True))

    for cost, f in s.cheap(s.v.forms, cost=0.7):
        yield from both(cost, f, again(f))
        yield Wish(cost * 1.5, (Term("unused", (through(f),)), through(f, 1)))
        yield Wish(cost * 1.5, (f, Term("unused", (f(through(X), Z),))))
        for other in (f(Y, X), f(X, Z, Y), f(X, Y, _SIDES[1]))[: f.arity * (f.arity > 1)]:
            yield from both(cost, f, other)
        yield from both(cost * 1.6, f(inner), f(Term("T", (inner,))))
        for views in _LIKE_VIEWS:
            yield from both(cost * 2.4, *(f(Term(view, (inner,))) for view in views))
        for a, b in zip(_LIKE_LEAVES[::2], _LIKE_LEAVES[1::2], strict=True) if f.arity == 2 else ():
            yield from both(
                cost * (1.2 if f.name in ("multiply", "matmul") else 2.4), f(X, a), f(X, b)
            )
    yield from (Wish(0.6, parse(text)) for text in graph_idioms.FINE_ATTRIBUTES)
    for views in _LIKE_VIEWS:
        yield from both(0.7, *(through(Term(view, (inner,))) for view in views))
    for cost, a, b in s.cheap(s.v.forms, s.v.forms, cost=0.5):
        if a != b and a.name == b.name:
            yield from both(cost, a, b)
        elif a.name < b.name and a.arity == b.arity:
            yield from both(cost * (1.6 if a.name[:3] == b.name[:3] else 5), a, b)
    for op, call in sampled_calls(s.context, s.builder, s.v.dtype, 4 if s.limit > 0.8 else 0):
        for other in with_other_attributes(op, call):
            yield from both(0.8, call, other)
        for i, spec in enumerate(op.inputs[: len(call.operands)]):
            without = (*call.operands[:i], Term("None"), *call.operands[i + 1 :])
            if spec.optional and without != call.operands:
                yield from both(0.8, call, call._replace(operands=without))


def transposes(s: Scope) -> Iterator[Wish]:
    """A transpose, slice, reversal, broadcast or reshape holds wherever it is folded in."""
    through, cube = s.v.through, {"shape": (8, 8, 8)}

    def viewed(view: str, x: Term, way: int) -> Term:
        """Of a node's result, as a copy, or as an input's layout."""
        ways = Term(view, (through(x),)), Term("copy", (Term(view, (x,)),)), Term(view, (x,))
        return ways[way]

    for cost, f in s.cheap(s.v.forms):
        own = cost * (0.45 if f.name in ("matmul", "linear") else 1)
        own *= 1 if CATALOGUE[f.name].elementwise else 0.8
        for view in VIEWS:
            factor, setting = 1 if view == "T" else 1.7, cube if view == "rolled" else {}
            for way in range(3):
                for x in _around(f, viewed(view, X, way)):
                    yield Wish(own * factor * (1 + way / 5), (x,), setting)
            after = Term(view, (f,))
            yield from (Wish(own * factor, (x,), setting) for x in (through(after), COPY(after)))
            yield Wish(own * factor * 1.3, (COPY(after), f), setting)
            if f.arity == 2:
                inner = through(X, 1)
                for x in _around(f, Term(view, (inner,)), [inner]):
                    yield Wish(own * factor, (through(x),), setting)
                for way in range(2):
                    x = f(viewed(view, X, way), viewed(view, Y, way))
                    yield Wish(own * factor * 1.2, (x,), setting)
        for way in range(2):
            yield Wish(own * 1.2, (f(viewed("T", X, way)),), cube)
    for a, b in itertools.product(VIEWS, repeat=2):
        cost = 1.2 if a == b or {a, b} <= {"T", "rolled", "reshaped", "tail"} else 2.2
        twice = COPY(Term(b, (COPY(Term(a, (through(X),))),)))
        yield Wish(cost, (twice,), cube)
        yield Wish(cost * 1.2, (through(twice),))


def casts(s: Scope) -> Iterator[Wish]:
    """Every cast rounds or wraps, even where another follows or arithmetic stands between."""

    def targets(v: Vocabulary | None) -> list[dtypes.DType]:
        return [x.result for x in v.forms if x.term.name == "cast"] if v else []

    for middle in targets(s.v):
        there, once = s.language.get(middle), cast(X, middle)
        for last in targets(there):
            twice = cast(once, last)
            yield Wish((0.7 if last == s.v.dtype else 1.2) / s.v.cost**0.7, (twice,))
            yield Wish(1.6, (s.v.through(cast(cast(s.v.through(X, 1), middle), last)),))
            yield Wish(2.0, (cast(cast(Term("X"), middle), last),))
        for cost, f in s.cheap(there.closed if there else (), cost=there.cost**0.5 if there else 1):
            inside = f(once, cast(Y, middle), cast(Z, middle))
            yield Wish(cost * 1.2, (cast(inside, s.v.dtype),))
            yield Wish(cost * 1.8, (f(once, Term("2"), Term("Z")),))


def idioms(s: Scope) -> Iterator[Wish]:
    """A known pattern is fused rightly, and one that differs in any respect is not taken for it."""
    for texts in (graph_idioms.LAYERS, graph_idioms.IDENTITIES, graph_idioms.IMAGES):
        setting: dict[str, Any] = {"shape": IMAGE} if texts is graph_idioms.IMAGES else {}
        for terms in filter(s.knows, map(parse, texts)):
            if any(not x.operands and not x.kind for x in subterms(terms)):
                spreads = [*_SPREAD, {"numbers": "scalar"}]
            else:
                spreads = [{}]
            yield from (Wish(0.4, terms, setting | spread) for spread in spreads)
            if s.limit > 1 and s.builder.claims(terms, s.v.dtype, setting.get("shape", s.v.shape)):
                for cost, changed in graph_idioms.mutants(terms, s.v.through(X, 1)):
                    yield Wish(cost, changed, setting | s.rng.choice(spreads[:2]))


def neighbours(s: Scope) -> Iterator[Wish]:
    """Every op, with any attributes, is right with elementwise nodes before and after it."""
    plain = [x for x in s.v.forms if x.elementwise]
    seen: Counter[str] = Counter()
    for op, call in sampled_calls(s.context, s.builder, s.v.dtype, 4 if s.limit > 0.8 else 0):
        seen[op.name] += 1
        # The other families have the primitives, and a layer is worth several tries.
        is_layer = op.precision == "half" or op.name.endswith(("2d", "norm"))
        own = (0.9 if is_layer else 1.25) + 0.12 * seen[op.name]
        yield Wish(0.5, (call,))
        if len(op.outputs) > 1:  # the others are then dropped
            yield Wish(0.5, (s.v.through(call),))
        for cost, f in s.cheap(plain, cost=own):
            side = Term(s.rng.choice(("z", "z", *_FIRST_SIDES)))
            after = s.rng.choice(_around(f, call, [side, Z]))
            yield Wish(cost, (after,))
            yield Wish(cost * 1.4, (after, call))
            for i, x in enumerate(call.operands[: 1 + (op.precision == "half")]):
                if x.given and x.given.arrays[0].dtype == s.v.dtype in dtypes.FLOATS:
                    operands = (*call.operands[:i], f(x, side), *call.operands[i + 1 :])
                    yield Wish(cost * 1.3, (call._replace(operands=operands),))


_PLACES: Sequence[dict[str, Any]] = (
    *[{"in_place": True}] * 4,
    *[{"strided": True}] * 3,
    *({"shape": shape} for shape in ((7, 19), (21, 6), (32, 64), (3, 5, 11), (6, 6, 6), (1, 17))),
    *({"shape": shape} for shape in ((17, 1), (1, 1), (2, 3, 1, 4, 5), (2, 3, 8, 8), (37,), ())),
)


def placements(s: Scope) -> Iterator[Wish]:
    """Rewrites and fusions hold in any shape and layout, and where outputs overwrite inputs."""
    texts = (*graph_idioms.LAYERS, *graph_idioms.IDENTITIES)
    for terms in filter(s.knows, map(parse, texts)):
        own = 0.9 if any(x.name == "matmul" for x in subterms(terms)) else 1.3
        for place in _PLACES:
            yield Wish(own * s.rng.uniform(1, 2), terms, place)
    through = s.v.through
    for cost, f in s.cheap(s.v.closed, cost=0.7):
        late = through(X, 1)  # which must still see the input
        moved = Term("T", (COPY,))
        for terms in (
            (f, late),
            (f(through(X)), through(Y)),
            (through(f(moved)),),
            (COPY(f), COPY),
        ):
            yield Wish(cost * s.rng.uniform(1, 2), terms, {"in_place": True})
        yield Wish(cost * 1.5, (f, through(f, 1)), {"strided": True})
    yield from [Wish(0.5, parse("copy(x), copy(y)"), {"in_place": True})] * 4
    for cost, first, second in _pairs(s, 1.3):
        x = s.rng.choice(_around(second, first))
        yield Wish(cost, s.rng.choice(((x,), (x,), (x, first))), s.rng.choice(_PLACES))
