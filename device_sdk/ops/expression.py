"""Expressions: the text in which decompositions and fusion patterns are written.

    t = exp(x); divide(t, sum(t, axes=-1, keepdims=True))

The syntax is a small part of Python's. It is parsed into the terms below, and never executed.
"""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from device_sdk.errors import InvalidArgumentError

#: The most characters in an expression, and the most calls within one another.
MAX_LENGTH, MAX_DEPTH = 16_384, 64
_NAMED_NUMBERS = {"inf": math.inf, "pi": math.pi}


@dataclass(frozen=True)
class Name:
    """An operand, or an attribute's value."""

    name: str


@dataclass(frozen=True, eq=False)
class Apply:
    """A call. What `t = ...` names is one object, however often it is used."""

    op: str  # as in the catalogue, or with a plugin's namespace
    operands: tuple["Term", ...]
    attributes: Mapping[str, "Term"]
    depth: int


Term: TypeAlias = Name | Apply | bool | int | float | str | tuple[int, ...] | None


def check_integers(tree: ast.AST) -> None:
    """Python cannot even print the largest integers that it parses."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value >= 2**64:
            raise InvalidArgumentError(f"the integer {hex(node.value):.40} does not fit in 64 bits")


def parse(text: str) -> tuple[Term, ...]:
    """The results: one, or those that the last statement lists with commas."""
    if len(text) > MAX_LENGTH:
        raise InvalidArgumentError(f"an expression has at most {MAX_LENGTH} characters")
    try:
        *steps, last = ast.parse("\n".join(line.strip() for line in text.splitlines())).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = getattr(error, "msg", "it is empty or nested too deeply")
        raise InvalidArgumentError(f"cannot read {text!r:.200}: {reason}") from None
    for statement in (*steps, last):
        check_integers(statement)
    named: dict[str, Term] = {}
    for step in steps:
        match step:
            case ast.Assign([ast.Name(name)], value):
                named[name] = _term(value, named)
            case _:
                raise InvalidArgumentError(f"{ast.unparse(step)!r:.200} is not NAME = EXPRESSION")
    if not isinstance(last, ast.Expr):
        raise InvalidArgumentError(f"{text!r:.200} must end with its result")
    results = last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]
    return tuple(_term(result, named) for result in results)


def _term(node: ast.expr, named: Mapping[str, Term]) -> Term:
    match node:
        case ast.Name(name):
            return named.get(name, _NAMED_NUMBERS.get(name, Name(name)))
        case ast.Constant(bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name() as inner):
            if isinstance(number := _term(inner, named), int | float):
                return -number
        case ast.Tuple(items) | ast.List(items):
            numbers = tuple(n for item in items if type(n := _term(item, named)) is int)
            if len(numbers) == len(items):
                return numbers
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as function, arguments, keywords):
            operands = tuple(_term(argument, named) for argument in arguments)
            attributes = {k.arg: _term(k.value, named) for k in keywords if k.arg}
            if "out" in attributes:
                raise InvalidArgumentError("a call in an expression cannot write to `out`")
            depth = 1 + max((x.depth for x in operands if isinstance(x, Apply)), default=0)
            if depth > MAX_DEPTH:
                raise InvalidArgumentError(f"calls are nested more than {MAX_DEPTH} deep")
            if len(attributes) == len(keywords) and Apply not in map(type, attributes.values()):
                op = ast.unparse(function).removeprefix("dsdk.")
                return Apply(op, operands, attributes, depth)
    raise InvalidArgumentError(
        f"{ast.unparse(node)!r:.200} is not a name, a literal or a call such as add(a, b)"
    )


def walk(*terms: Term) -> Iterator[Term]:
    """The terms and all within them. A call comes once."""
    seen: set[Apply] = set()
    waiting = list(terms)
    while waiting:
        term = waiting.pop()
        if isinstance(term, Apply):
            if term in seen:
                continue
            seen.add(term)
            waiting += [*term.operands, *term.attributes.values()]
        yield term


def evaluate(
    terms: tuple[Term, ...], names: Mapping[str, Any], call: Callable[..., Any]
) -> tuple[Any, ...]:
    """The terms' values, where `call(op, *operands, **attributes)` gives a call's."""
    done: dict[Apply, Any] = {}

    def value(term: Term) -> Any:
        if not isinstance(term, Apply):
            return names[term.name] if isinstance(term, Name) else term
        if term not in done:
            attributes = {key: value(x) for key, x in term.attributes.items()}
            done[term] = call(term.op, *map(value, term.operands), **attributes)
        return done[term]

    return tuple(map(value, terms))


@dataclass(frozen=True)
class Pattern:
    """Where a graph computes `match`, `replacement` may run instead."""

    match: Apply
    replacement: Term
    text: str

    @classmethod
    def parse(cls, match: str, replacement: str) -> "Pattern":
        text = f"{match} -> {replacement}"
        old, new = parse(match), parse(replacement)
        if len(old) != 1 or len(new) != 1 or not isinstance(old[0], Apply):
            raise InvalidArgumentError(f"{text!r:.200}: a pattern replaces the result of one call")
        return cls(old[0], new[0], text)

    @property
    def unbound(self) -> set[str]:
        """The names in the replacement that the match does not give."""
        names = [
            {x.name for x in walk(t) if isinstance(x, Name)} for t in (self.match, self.replacement)
        ]
        return names[1] - names[0]
