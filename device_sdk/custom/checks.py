"""Checks the expressions in a plugin's op table, before any of them runs."""

from collections.abc import Collection, Mapping, Sequence

from device_sdk.custom.decomposition import VIEWS
from device_sdk.errors import InvalidArgumentError, suggestion
from device_sdk.ops.definition import OpDef
from device_sdk.ops.expression import Apply, Name, Term, walk

#: With custom ops expanded: the most calls in a decomposition, and the most within one another.
MAX_CALLS, MAX_DEPTH = 4096, 96


def calls_in(*terms: Term) -> list[Apply]:
    return [term for term in walk(*terms) if isinstance(term, Apply)]


def check_call(call: Apply, ops: Mapping[str, OpDef], *, views: bool) -> None:
    if views and call.op in VIEWS:
        known, least, most = VIEWS[call.op].__kwdefaults__ or {}, 1, 1
    elif call.op in ops:
        op = ops[call.op]
        known, most = op.keywords, len(op.inputs)
        least = max((i + 1 for i, x in enumerate(op.inputs) if not x.optional), default=0)
        if len(op.outputs) > 1:
            raise InvalidArgumentError(f"{call.op} has several outputs, and a call needs one")
    else:
        hint = suggestion(call.op, [*ops, *(VIEWS if views else ())])
        raise InvalidArgumentError(f"there is no op {call.op!r}. {hint}")
    if not least <= len(call.operands) <= most:
        count = most if least == most else f"{least} to {most}"
        raise InvalidArgumentError(f"{call.op} takes {count} operands, not {len(call.operands)}")
    for operand in call.operands:
        if isinstance(operand, str | tuple):
            raise InvalidArgumentError(f"{operand!r} cannot be an operand of {call.op}")
    for name in call.attributes:
        if name not in known:
            hint = suggestion(name, known)
            raise InvalidArgumentError(f"{call.op} has no attribute {name!r}. {hint}")


def check_names(terms: Sequence[Term], tensors: Collection[str], numbers: Collection[str]) -> None:
    for term in walk(*terms):
        if isinstance(term, Name) and term.name not in tensors and term.name not in numbers:
            hint = suggestion(term.name, [*tensors, *numbers])
            raise InvalidArgumentError(f"{term.name} is not in the signature. {hint}")
    for call in calls_in(*terms):
        for key, value in call.attributes.items():
            if isinstance(value, Name) and value.name in tensors:
                raise InvalidArgumentError(f"{key}={value.name} in {call.op} is a tensor")


def expanded_sizes(decompositions: Mapping[str, Sequence[Term]]) -> dict[str, int]:
    """How many calls each decomposition comes to. None may reach itself."""
    measured: dict[str, tuple[int, int]] = {}

    def measure(name: str, path: tuple[str, ...]) -> tuple[int, int]:
        if name in path:
            cycle = " -> ".join((*path[path.index(name) :], name))
            raise InvalidArgumentError(f"{name}: its decomposition is recursive: {cycle}")
        if name not in decompositions:
            return 1, 0
        if name not in measured and len(path) <= MAX_DEPTH:
            calls = calls_in(*decompositions[name])
            inner = [measure(call.op, (*path, name)) for call in calls]
            depth = max((x.depth for x in calls), default=0) + max((d for _, d in inner), default=0)
            measured[name] = max(sum(size for size, _ in inner), 1), depth
        size, depth = measured.get(name, (0, len(path)))
        if size > MAX_CALLS or depth > MAX_DEPTH:
            raise InvalidArgumentError(
                f"{name}: a decomposition expands to at most {MAX_CALLS} calls, {MAX_DEPTH} deep"
            )
        return size, depth

    return {name: measure(name, ())[0] for name in decompositions}
