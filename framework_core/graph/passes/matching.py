"""Finds a pattern's expression in a graph."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from device_sdk.host import Device, Error, Layout, dtypes
from device_sdk.host.patterns import Apply, Name, Term
from framework_core.graph import dialects
from framework_core.graph.ir import Operand, Operation, Value, types_of


class Match(NamedTuple):
    names: dict[str, Any]
    operations: dict[Apply, Operation]


@functools.cache
def qualified(name: str) -> str:
    return name if "." in name else f"dsdk.{name}"


def number_of(operand: Any) -> Any:
    """A literal, or the one value of a constant; otherwise None."""
    if not isinstance(operand, Value):
        return operand
    data = operand.data if isinstance(operand.type, Layout) else None
    return data.number() if data else None


def _is_literal(wanted: Any, operand: Operand, op: Operation) -> bool:
    """An integer matches exactly. A float may be rounded, as models round sqrt(2)."""
    number = number_of(operand)
    if isinstance(wanted, str | tuple) or not isinstance(number, int | float):
        return False
    dtype = op.results[0].layout.dtype
    if not isinstance(wanted, float) or wanted.is_integer() or dtype not in dtypes.FLOATS:
        return bool(number == wanted)
    eps = float(dtypes.finfo(dtype).eps)
    return math.isclose(number, wanted, rel_tol=eps if dtype in dtypes.HALVES else 16 * eps)


def _bound(match: Match, name: str, value: Any) -> Iterator[Match]:
    if name not in match.names:
        yield Match({**match.names, name: value}, match.operations)
    elif (earlier := match.names[name]) is value or (
        not isinstance(value, Value) and repr(earlier) == repr(value)
    ):
        yield match


def _operand(
    device: Device, term: Term, x: Operand, op: Operation, match: Match
) -> Iterator[Match]:
    if isinstance(term, Name):
        yield from _bound(match, term.name, x)
    elif isinstance(term, Apply):
        if isinstance(x, Value) and x.maker:
            yield from _operation(device, term, x.maker, match)
    elif x is None if term is None else _is_literal(term, x, op):
        yield match


def _attributes(device: Device, term: Apply, op: Operation, match: Match) -> Match | None:
    """Compares signatures, so that axis=-1 matches axis=2, and a default matches its value."""
    assert op.signature is not None
    given = dict(term.attributes)
    for key, wanted in term.attributes.items():
        if isinstance(wanted, Name):
            given[key] = op.signature.attributes.get(key, op.attributes.get(key))
            if (bound := next(_bound(match, wanted.name, given[key]), None)) is None:
                return None
            match = bound
    if given == op.attributes:
        return match
    try:
        other = dialects.infer(device, op.name, types_of(op.operands), given)
    except Error:
        return None
    return match if other.signature == op.signature else None


def _is_plain(op: Operation) -> bool:
    """Whether the operation has one result, no effect, and converts none of its operands."""
    if op.signature is None or op.has_side_effects or len(op.results) != 1:
        return False
    return all(
        x.type.dtype == seen.dtype
        for x, seen in zip(op.operands, op.signature.inputs, strict=False)
        if isinstance(x, Value) and isinstance(x.type, Layout) and seen
    )


def _operation(device: Device, term: Apply, op: Operation, match: Match) -> Iterator[Match]:
    if term in match.operations:
        if match.operations[term] is op:
            yield match
        return
    if op.name != qualified(term.op) or len(op.operands) > len(term.operands):
        return
    if not (_resembles(term, op) and _is_plain(op)):
        return
    operands = [*op.operands, *[None] * (len(term.operands) - len(op.operands))]
    commutes = op.definition and op.definition.commutative
    for order in (operands, operands[::-1]) if commutes else (operands,):
        found = [Match(match.names, {**match.operations, term: op})]
        for inner, x in zip(term.operands, order, strict=True):
            found = [m for partial in found for m in _operand(device, inner, x, op, partial)]
        yield from filter(None, (_attributes(device, term, op, m) for m in found))


def _resembles(term: Apply, op: Operation) -> bool:
    """A quick look at the names of ops, which rules most patterns out."""
    for inner in term.operands:
        if type(inner) is Apply:
            name = qualified(inner.op)
            for x in op.operands:
                if type(x) is Value and x.maker and x.maker.name == name:
                    break
            else:
                return False
    return True


def matches(device: Device, pattern: Apply, root: Operation) -> Iterator[Match]:
    """The ways in which `root` computes the pattern, with no inner result that others use."""
    for match in _operation(device, pattern, root, Match({}, {})):
        operations = set(match.operations.values())
        inside = Counter(x for op in operations for x in op.values)
        if all(op is root or op.results[0].uses == inside[op.results[0]] for op in operations):
            yield match
