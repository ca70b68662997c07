"""Gradients of ops that have no rule: by the decomposition, or by a custom op's own function."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from device_sdk.host import UnsupportedError, dtypes, views
from device_sdk.host.backends import Backend
from device_sdk.host.interception import RECORDING, intercepting
from device_sdk.host.ops import OpDef, decompose
from framework_core.autograd.engine import flow_back
from framework_core.autograd.graph import Edge, Edges, Flow, Gradient, Named, Node, SavingNode
from framework_core.core.custom import custom_op
from framework_core.core.formula import sum_to, widened, zeros
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import AutogradError, Leaf
from framework_core.lowering.basics import cast

#: The gradients that reached a call's outputs, by position.
Shares = Mapping[int, Tensor]


def _run(name: str, /, *operands: Any, **keywords: Any) -> Any:
    return (custom_op(name) if "." in name else getattr(ops, name))(*operands, **keywords)


def by_decomposition(
    op: OpDef, operands: Sequence[Any], keywords: Named, shares: Shares, wanted: Collection[int]
) -> dict[int, Tensor]:
    """Runs the decomposition after all, and goes back through it to the operands `wanted`.

    One on which the results do not depend is left out.
    """
    if not (any(x.size for x in shares.values()) and any(operands[i].size for i in wanted)):
        # A decomposition need not work where there is nothing to compute.
        return {i: zeros(operands[i].shape, operands[i]) for i in wanted}
    leaves = list(operands)
    for i in wanted:
        x = operands[i].detach()
        leaves[i] = ops.copy(x) if views.may_overlap_itself(x._layout) else x
        leaves[i].requires_grad = True
    with intercepting(RECORDING, RECORDING):
        results = decompose(op, leaves, keywords, _run)
    tracked = [(results[i], g) for i, g in shares.items() if results[i].requires_grad]
    totals = flow_back([(Edge.of(y, op.name), Gradient(g, False)) for y, g in tracked], False)
    return {i: total.value for i in wanted if (total := totals.get(leaves[i]._tracker))}


class _Shares(Gradient):
    """The gradients of one call's outputs, by position."""

    __slots__ = ("parts",)

    def __init__(self, position: int, value: Tensor) -> None:
        super().__init__(value, False)
        self.parts = {position: value}

    def add(self, other: Gradient) -> None:
        assert isinstance(other, _Shares)
        self.parts.update(other.parts)


class _Output(Node):
    """One output. It is newer than its call, which therefore runs once, with every share."""

    __slots__ = ("call", "position")

    def __init__(self, call: "_OpNode", position: int, result: Tensor) -> None:
        super().__init__(call.name, result)
        self.call, self.position = call, position

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        return [(Edge(self.call, None), _Shares(self.position, gradient.value))]

    def targets(self) -> Iterable[Node | Leaf]:
        return [self.call]


class _OpNode(SavingNode):
    """The operands are saved, and for a custom op's own `function` the outputs too."""

    __slots__ = ("function", "keywords", "op")

    def __init__(
        self, op: OpDef, edges: Edges, arguments: Named, keywords: Named, results: Sequence[Tensor]
    ) -> None:
        self.op, self.keywords = op, keywords
        self.function = _function_of(op)
        if self.function:
            arguments = arguments | dict(zip(op.outputs, results, strict=True))
        saved = {key: x for key, x in arguments.items() if isinstance(x, Tensor)}
        values = {key: x for key, x in arguments.items() if key not in saved}
        super().__init__(op.name, results[0], edges, values, saved)

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        assert isinstance(gradient, _Shares)
        op, values = self.op, self._restore(retain)
        operands = [values.get(spec.name) for spec in op.inputs]
        if self.function:
            found = self._by_function(operands, [values[x] for x in op.outputs], gradient.parts)
        else:
            found = by_decomposition(op, operands, self.keywords, gradient.parts, self.edges)
        return [(self.edges[i], Gradient(x, False)) for i, x in found.items()]

    def _by_function(self, operands: list[Any], outputs: list[Tensor], shares: Shares) -> Shares:
        grads = tuple(
            shares[i] if i in shares else zeros(x.shape, x) if x.dtype in dtypes.FLOATS else None
            for i, x in enumerate(outputs)
        )
        leading = (grads, tuple(outputs)) if len(outputs) > 1 else (grads[0], outputs[0])
        layouts = [None if x is None else x._layout for x in operands]
        attributes = self.op.signature(layouts, self.keywords).attributes
        result = self.function(*leading, *operands, **attributes)
        partials = result if isinstance(result, tuple | list) else (result,)
        names = [spec.name for spec in self.op.inputs]
        if len(partials) != len(operands):
            raise AutogradError(
                f"the gradient of {self.name} returned {len(partials)} values; it must return a "
                f"tensor or None for each of {', '.join(names)}"
            )
        given = [i for i in self.edges if partials[i] is not None]
        return {i: self._fitted(names[i], partials[i], operands[i]) for i in given}

    def _fitted(self, name: str, partial: Any, operand: Tensor) -> Tensor:
        """A gradient in its operand's shape and dtype."""
        what = f"the gradient of {self.name} with respect to {name}"
        if not isinstance(partial, Tensor):
            raise AutogradError(f"{what} must be a tensor or None, not {type(partial).__name__}")
        pairs = zip(operand.shape[::-1], partial.shape[::-1], strict=False)
        fits = partial.ndim >= operand.ndim and all(own in (1, given) for own, given in pairs)
        if not fits or partial.device is not operand.device or partial.dtype not in dtypes.FLOATS:
            given, own = (f"{views.describe(x._layout)} on {x.device}" for x in (partial, operand))
            raise AutogradError(f"{what} is {given}, which does not fit {own}")
        if partial.shape != operand.shape:
            partial = sum_to(widened(partial), operand.shape)
        gradient: Tensor = partial.detach()
        return cast(gradient, operand.dtype)


def _function_of(op: OpDef) -> Any:
    return custom_op(op.name)._gradient if op.kind == "custom" else None


def check(op: OpDef) -> None:
    """Raises unless the op has a gradient without a rule."""
    if not op.no_gradient and (_function_of(op) or (op.decomposition and not op.side_effects)):
        return
    reason = "it has side effects" if op.decomposition else "it has no decomposition"
    advice = f". Give it one with custom_op({op.name!r}).define_gradient, or detach() its operands."
    raise UnsupportedError(
        f"{op.name} has no gradient: {op.no_gradient or reason}{advice * (op.kind == 'custom')}"
    )


def record(name: str, operands: Sequence[Any], keywords: Named, edges: Edges) -> Any:
    """Runs an op, and gives its float results their nodes."""
    result = _run(name, *operands, **keywords)
    if not edges:
        return result
    outputs = result if isinstance(result, tuple) else (result,)
    if any(x.dtype in dtypes.COMPLEX for x in outputs):
        raise UnsupportedError(f"{name}: complex results have no gradients; detach() first")
    op = Backend.of(outputs[0].device).op(name)
    floats = {i: x for i, x in enumerate(outputs) if x.dtype in dtypes.FLOATS}
    if floats or op.no_gradient:
        check(op)
        arguments = {spec.name: x for spec, x in zip(op.inputs, operands, strict=False)}
        given = {key: value for key, value in keywords.items() if key != "device"}
        node = _OpNode(op, edges, arguments, given, outputs)
        for position, x in floats.items():
            x._tracker = _Output(node, position, x)
    return result
