"""Applies rules: each replaces a piece of graph, if the device takes what it is replaced by."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from device_sdk.host import (
    Device,
    DeviceError,
    Error,
    InvalidArgumentError,
    Layout,
    patterns,
    programs,
)
from device_sdk.host.patterns import Apply, Pattern
from framework_core.graph.ir import Graph, Operation, Value
from framework_core.graph.passes.editing import sweep
from framework_core.graph.passes.matching import matches, number_of, qualified
from framework_core.graph.passes.simplify import fold

#: The routes by which a plugin runs an op itself.
NATIVE = frozenset(("kernel", "adapted", "graph"))

Build = Callable[..., Any]
#: Whether the device takes an operation of a replacement, given that one's route.
Takes = Callable[[Device, Operation, str], bool]


class Emitter:
    """What a rule builds its replacement with: `o.add(a, b)`. Constants are folded at once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return functools.partial(self, name)

    def __call__(self, name: str, /, *operands: Any, **attributes: Any) -> Value:
        for key, given in attributes.items():
            if isinstance(given, Value):
                attributes[key] = number_of(given)
                if attributes[key] is None:
                    raise InvalidArgumentError(f"{key} is not a constant")
        op = self.graph.add(name, *operands, **attributes)
        return (fold(self.graph, op) or op.results)[0]


@dataclass(frozen=True)
class Rule:
    """`build(emitter, **names)` gives the replacement. It declines with None, or with any Error."""

    match: Apply
    build: Build
    takes: Takes


def natively(device: Device, op: Operation, route: str) -> bool:
    return route in NATIVE


def always(device: Device, op: Operation, route: str) -> bool:
    return True


def rule(
    match: str, replacement: str | Build, *, when: Build | None = None, takes: Takes = natively
) -> Rule:
    """`when(**names)` is a further condition."""
    pattern = Pattern.parse(match, replacement if isinstance(replacement, str) else "None")
    build = of_pattern(pattern).build if isinstance(replacement, str) else replacement
    if when is None:
        return Rule(pattern.match, build, takes)
    return Rule(
        pattern.match, lambda o, **names: build(o, **names) if when(**names) else None, takes
    )


def of_pattern(pattern: Pattern) -> Rule:
    """A plugin's rule. It must run the last op itself, and those before it somehow."""

    def build(o: Emitter, /, **names: Any) -> Any:
        return patterns.evaluate((pattern.replacement,), names, o)[0]

    last = qualified(pattern.replacement.op) if isinstance(pattern.replacement, Apply) else ""
    return Rule(
        pattern.match,
        build,
        lambda _, op, route: route in NATIVE if op.name == last else route != "host",
    )


def _stand_in(position: int, x: Any) -> Any:
    if not isinstance(x, Value):
        return x
    if not isinstance(x.type, Layout):
        return programs.Scalar(x.type, position)
    source, offset = x.source
    return programs.Value(
        x.type, position, offset=offset, constant=bool(source.made_by("graph.constant"))
    )


def _described(x: Any) -> Any:
    if isinstance(x, programs.Value):
        return x.layout, x.alignment, x.constant
    return x.kind if isinstance(x, programs.Scalar) else type(x)


class Router:
    """Asks a device once about each kind of call."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.routes: dict[Any, str] = {}

    def route(self, op: Operation) -> str:
        """How the device would run an operation, were no op forced onto the host."""
        assert op.definition is not None
        operands = [_stand_in(position, x) for position, x in enumerate(op.operands)]
        key = (op.name, tuple(map(_described, operands)), repr(op.attributes))
        if key not in self.routes:
            name = op.definition.name
            self.routes[key] = programs.route(self.device, name, operands, op.attributes)
        return self.routes[key]


class _Rewriter:
    def __init__(self, graph: Graph, rules: Iterable[Rule]) -> None:
        self.graph, self.emitter = graph, Emitter(graph)
        #: By the name of the last op: each rule, and the ops that must make that one's operands.
        self.rules: dict[str, list[tuple[Rule, set[str]]]] = defaultdict(list)
        for each in rules:
            needs = {qualified(x.op) for x in each.match.operands if isinstance(x, Apply)}
            self.rules[qualified(each.match.op)].append((each, needs))
        self.forced = programs.forced_ops()  # which must stay what they are
        self.route = Router(graph.device).route

    def replacement(self, each: Rule, root: Operation, names: dict[str, Any]) -> Value | None:
        graph, start = self.graph, len(self.graph.operations)
        try:
            result = each.build(self.emitter, **names)
        except DeviceError:
            raise
        except Error:
            return None
        if not isinstance(result, Value) or result.type != root.results[0].type:
            return None
        needed, added = {result}, []
        for op in reversed(graph.operations[start:]):
            if needed.intersection(op.results):
                needed.update(op.values)
                added.append(op)
        if any(op.has_side_effects for op in graph.operations[start:]):
            return None
        takes = functools.partial(each.takes, graph.device)
        if each.takes is always or all(takes(op, self.route(op)) for op in added if op.definition):
            return result
        return None

    def visit(self, op: Operation) -> Sequence[Value] | None:
        start = len(self.graph.operations)
        makers = {x.maker.name for x in op.values if x.maker}
        for each, needs in self.rules.get(op.name, ()):
            if not needs <= makers:
                continue
            for match in matches(self.graph.device, each.match, op):
                if any(term.op in self.forced for term in match.operations):
                    break
                if (result := self.replacement(each, op, match.names)) is not None:
                    return [result]
                del self.graph.operations[start:]
        return None


def rewrite(graph: Graph, rules: Iterable[Rule]) -> None:
    """Tries the rules in order on each operation, and again on what replaces it."""
    rewriter = _Rewriter(graph, rules)
    if any(op.name in rewriter.rules for op in graph):
        sweep(graph, rewriter.visit, rewriter.rules.keys())
