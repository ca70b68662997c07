"""Terms: small graphs, written as Python expressions such as `relu(x @ Y + ROW)`.

A call names an op or one of `VIEWS`. Equal subterms are one node, unless one is written
`again(...)`. A tuple has several outputs, among which `unused(...)` is computed and dropped.

A leaf is a number, None, or a name from `LEAVES`, which takes its shape and dtype from the operands
beside it. A name in capitals is a constant. Digits tell leaves apart, as in `ROW2`, and a suffix
chooses particular contents, as in `Y_identity`.
"""

import ast
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from device_sdk.dtypes import Shape
from device_sdk.ops.values import Value


class Term(NamedTuple):
    name: str
    operands: tuple["Term", ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def __call__(self, *operands: "Term") -> "Term":
        """The same call, with these in place of its operands x, y and z."""
        given = dict(zip("xyz", operands, strict=False))
        return Term(self.name, tuple([given.get(x.name, x) for x in self.operands]), self.keywords)

    @property
    def arity(self) -> int:
        """How many operands a call of this term replaces."""
        return sum(x.name in ("x", "y", "z") for x in self.operands)

    @property
    def given(self) -> Any:
        """The values of a leaf that brings its own, or None."""
        return self.keywords[0][1] if self.name == "given" else None

    @property
    def is_call(self) -> bool:
        return bool(self.operands or self.keywords) and self.name != "given"

    @property
    def kind(self) -> str:
        """Of a leaf: its entry in `LEAVES`, or "" for a number."""
        kind = self.name.partition("_")[0].rstrip("0123456789").lower()
        return kind if kind in LEAVES else ""


Terms = tuple[Term, ...]
#: Each leaf's shape, given that of the operand beside it.
LEAVES: dict[str, Callable[[Shape], Shape]] = {
    **dict.fromkeys("xyz", lambda like: like),
    **dict.fromkeys("pq", lambda like: like),  # masks
    **dict.fromkeys("st", lambda like: ()),  # host scalars
    "i": lambda like: like,  # indices, as are the next
    "j": lambda like: (5,),
    "row": lambda like: like[-1:],
    "col": lambda like: (*like[:-1], 1)[: len(like)],
    "one": lambda like: (),
    "plane": lambda like: (*like[1:2], 1, 1),
    "channel": lambda like: like[1:2],
    "kernel": lambda like: (*like[1:2], *like[1:2], 3, 3),
    "pointwise": lambda like: (*like[1:2], *like[1:2], 1, 1),
    "halved": lambda like: (*like[1:2], *(n // 2 for n in like[1:2]), 3, 3),  # for two groups
}


def _swapped(x: Value) -> Value:
    rank = len(x.shape)
    return x.permute((*range(rank - 2), rank - 1, rank - 2))


VIEWS: dict[str, Callable[[Value], Value]] = {
    "T": _swapped,
    "rolled": lambda x: x.permute((*range(1, len(x.shape)), 0)),
    "flipped": lambda x: x[::-1],
    "mirrored": lambda x: x[..., ::-1],
    "head": lambda x: x[:-1],
    "tail": lambda x: x[1:],
    "left": lambda x: x[..., :-1],
    "right": lambda x: x[..., 1:],
    "top": lambda x: x[: sum(x.shape[:1]) // 2],
    "evens": lambda x: x[:-1:2],
    "odds": lambda x: x[1::2],
    "corner": lambda x: x[1:, 2::3],
    "first_row": lambda x: x[:1].broadcast_to(x.shape),
    "last_row": lambda x: x[-1:].broadcast_to(x.shape),
    "last_col": lambda x: x[..., -1:].broadcast_to(x.shape),
    "flat": lambda x: x.reshape((-1,)),
    "reshaped": lambda x: x.reshape(x.shape[::-1]),
    "stacked": lambda x: x.broadcast_to((2, *x.shape)),
}
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "bitwise_left_shift",
    ast.RShift: "bitwise_right_shift",
    ast.USub: "negative",
    ast.Invert: "bitwise_invert",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}


def again(term: Term) -> Term:
    return term._replace(keywords=(*term.keywords, ("again", True)))


def _term(node: ast.expr, named: dict[str, Term]) -> Term:
    def call(name: str, *operands: ast.expr) -> Term:
        return Term(name, tuple(_term(x, named) for x in operands))

    match node:
        case ast.Name(name):
            return named.get(name, Term(name))
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name("inf")):
            return Term(ast.unparse(node))
        case ast.NamedExpr(ast.Name(name), value):
            return named.setdefault(name, _term(value, named))
        case ast.UnaryOp(op, x):
            return call(_OPERATORS[type(op)], x)
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            return call(_OPERATORS[type(op)], a, b)
        case ast.Attribute(x, view):
            return call(view, x)
        case ast.Call(ast.Name("again"), [x]):
            return again(_term(x, named))
        case ast.Call(ast.Name(name), operands, keywords):
            given = tuple((str(x.arg), ast.literal_eval(x.value)) for x in keywords)
            return call(name, *operands)._replace(keywords=given)
    raise ValueError(f"{ast.unparse(node)} is no term")


@functools.cache
def parse(text: str) -> Terms:
    """The outputs. `(e := exp(x))` names a subterm."""
    body, named = ast.parse(text, mode="eval").body, dict[str, Term]()
    return tuple(_term(x, named) for x in (body.elts if isinstance(body, ast.Tuple) else [body]))


def term(text: str) -> Term:
    (only,) = parse(text)
    return only


def subterms(terms: Terms) -> list[Term]:
    """Each once, and after its operands."""
    found: dict[Term, None] = {}

    def visit(x: Term) -> None:
        if x not in found:
            for operand in x.operands:
                visit(operand)
            found[x] = None

    for x in terms:
        visit(x)
    return list(found)


def replaced(terms: Terms, old: Term, new: Term) -> Terms:
    """With `new` wherever `old` was."""
    return tuple(
        new if x == old else x._replace(operands=replaced(x.operands, old, new)) for x in terms
    )


def with_each_operand(call: Term, change: Callable[[Term], Iterator[Term]]) -> Iterator[Term]:
    """The call with one operand changed, in every way."""
    for position, operand in enumerate(call.operands):
        for new in change(operand):
            yield call._replace(
                operands=(*call.operands[:position], new, *call.operands[position + 1 :])
            )
