"""Gradients through custom ops: the user's function, else the decomposition's."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from device_sdk.custom import decomposition_of
from device_sdk.host import UnsupportedError, dtypes, views
from device_sdk.host.backends import Backend
from device_sdk.host.interception import RECORDING, intercepting
from device_sdk.host.ops import OpDef
from framework_core.autograd.engine import backward
from framework_core.autograd.graph import Edge, Flow, Gradient, Node
from framework_core.core.custom import custom_op
from framework_core.core.formula import sum_to, widened, zeros
from framework_core.core.saved_tensors import Saved
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import AutogradError, Leaf

#: From the gradients that reached the outputs, by position, the outputs and the operands, to a
#: gradient or None for each operand.
Pullback = Callable[[Mapping[int, Tensor], Sequence[Tensor], Sequence[Any]], Sequence[Any]]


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

    def __init__(self, call: "_CustomCall", position: int, result: Tensor) -> None:
        super().__init__(call.name, result)
        self.call, self.position = call, position

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        return [(Edge(self.call, None), _Shares(self.position, gradient.value))]

    def targets(self) -> Iterable[Node | Leaf]:
        return [self.call]


class _CustomCall(Node):
    """`saved` has the operands and then the outputs, by position."""

    __slots__ = ("edges", "length", "op", "pullback", "saved")

    def __init__(
        self, op: OpDef, pullback: Pullback, edges: dict[int, Edge], first: Tensor,
        tensors: Sequence[Tensor | None],
    ) -> None:  # fmt: skip
        super().__init__(op.name, first)
        self.op, self.pullback, self.edges = op, pullback, edges
        self.length = len(tensors)
        self.saved: Saved[int] | None
        self.saved = Saved({i: x for i, x in enumerate(tensors) if x is not None})

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        assert isinstance(gradient, _Shares)
        if self.saved is None:
            raise AutogradError(
                f"backward has already been through {self.name} and freed what it saved; "
                "pass retain_graph=True to the earlier call"
            )
        names = [*(spec.name for spec in self.op.inputs), *self.op.outputs]
        if changed := self.saved.changed():
            position, x = changed
            raise AutogradError(
                f"the gradient of {self.name} needs {names[position]}, "
                f"{views.describe(x._layout)}, which has since been changed in place. "
                "Change a copy instead."
            )
        tensors: list[Any] = list(map(self.saved.tensors().get, range(self.length)))
        count = len(self.op.inputs)
        if not retain:
            self.saved = None
        partials = self.pullback(gradient.parts, tensors[count:], tensors[:count])
        return [
            (edge, Gradient(self._fitted(names[i], partials[i], tensors[i]), False))
            for i, edge in self.edges.items()
            if partials[i] is not None
        ]

    def targets(self) -> Iterable[Node | Leaf]:
        return [edge.target for edge in self.edges.values()]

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
        fitted: Tensor = partial.detach()
        return fitted if fitted.dtype == operand.dtype else ops.cast(fitted, dtype=operand.dtype)


def _by_function(
    op: OpDef, function: Callable[..., Any], attributes: Mapping[str, Any],
    shares: Mapping[int, Tensor], outputs: Sequence[Tensor], operands: Sequence[Any],
) -> Sequence[Any]:  # fmt: skip
    grads = tuple(
        shares[i] if i in shares else zeros(x.shape, x) if x.dtype in dtypes.FLOATS else None
        for i, x in enumerate(outputs)
    )
    leading = (grads, tuple(outputs)) if len(outputs) > 1 else (grads[0], outputs[0])
    result = function(*leading, *operands, **attributes)
    partials = result if isinstance(result, tuple | list) else (result,)
    if len(partials) != len(operands):
        listed = ", ".join(spec.name for spec in op.inputs)
        raise AutogradError(
            f"the gradient of {op.name} returned {len(partials)} values; it must return a tensor "
            f"or None for each of {listed}"
        )
    return partials


class _Ops:
    """The ops as a decomposition calls them."""

    def __getattr__(self, name: str) -> Any:
        return custom_op(name) if "." in name else getattr(ops, name)


def _by_decomposition(
    op: OpDef, attributes: Mapping[str, Any], wanted: Collection[int],
    shares: Mapping[int, Tensor], outputs: Sequence[Tensor], operands: Sequence[Any],
) -> Sequence[Any]:  # fmt: skip
    """Runs the decomposition after all, and goes back through it."""
    leaves = list(operands)
    for i in wanted:
        x = operands[i]
        leaves[i] = ops.copy(x) if views.may_overlap_itself(x._layout) else x.detach()
        leaves[i].requires_grad = True

    def kernel_views(tensors: Sequence[Any]) -> Any:
        described = [None if x is None else x._layout for x in tensors]
        return zip(tensors, op.signature(described, attributes).inputs, strict=True)

    with intercepting(RECORDING, RECORDING):
        typed = [
            x if x is None or x.dtype == view.dtype else ops.cast(x, dtype=view.dtype)
            for x, view in kernel_views(leaves)
        ]
        inputs = [None if x is None else x._view(view) for x, view in kernel_views(typed)]
        results = decomposition_of(op).results(_Ops(), inputs, attributes)
    for position, share in shares.items():
        if (result := results[position]).requires_grad:
            same = share.dtype == result.dtype
            backward(result, share if same else ops.cast(share, dtype=result.dtype), True)
    return [None if x is None else x.grad for x in leaves]


def record(
    name: str, operands: Sequence[Any], keywords: Mapping[str, Any], edges: dict[int, Edge]
) -> Any:
    """Runs a custom op, and gives its float results their nodes."""
    function = custom_op(name)._gradient
    result = getattr(ops, name)(*operands, **keywords)
    outputs = result if isinstance(result, tuple) else (result,)
    if edges and any(x.dtype in dtypes.COMPLEX for x in outputs):
        raise UnsupportedError(f"{name}: complex results have no gradients; detach() first")
    if not edges or not any(x.dtype in dtypes.FLOATS for x in outputs):
        return result
    op = Backend.of(outputs[0].device).op(name)
    padded = [*operands, *[None] * (len(op.inputs) - len(operands))]
    given = {key: value for key, value in keywords.items() if key != "device"}
    attributes = op.signature([None if x is None else x._layout for x in padded], given).attributes
    pullback: Pullback
    if function is not None:
        pullback, saved = functools.partial(_by_function, op, function, attributes), outputs
    elif op.decomposition is not None and not op.side_effects:
        pullback, saved = functools.partial(_by_decomposition, op, attributes, tuple(edges)), ()
    else:
        reason = "it has side effects" if op.decomposition else "it has no decomposition"
        raise UnsupportedError(
            f"{name} has no gradient: {reason}. Give it one with "
            f"custom_op({name!r}).define_gradient, or detach() its operands."
        )
    call = _CustomCall(op, pullback, edges, outputs[0], [*padded, *saved])
    for position, x in enumerate(outputs):
        if x.dtype in dtypes.FLOATS:
            x._tracker = _Output(call, position, x)
    return result
