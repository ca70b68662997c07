"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, a layer at a time. PyTorch would run them a gate at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from framework_core.bridges import recurrent
from framework_core.bridges.torch import tensors
from framework_core.bridges.torch.arguments import composite
from framework_core.bridges.torch.entering import entry
from framework_core.bridges.torch.tracing import untraced
from framework_core.core.tensor import Tensor, op


class _Options(NamedTuple):
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool


class _Pass(NamedTuple):
    """One layer in one direction. Its operands are the input, the state and the five weights."""

    kind: str
    running: Any
    is_reversed: bool

    def _bound(self, operands: Sequence[Any]) -> tuple[recurrent.Layer, Tensor, list[Tensor]]:
        borrowed: list[Any] = [
            y if y is None else tensors.borrow(y) for y in (self.running, *operands)
        ]
        running, x, *rest = borrowed
        weights = recurrent.Weights(*rest[-5:])
        return recurrent.Layer(self.kind, weights, running, self.is_reversed), x, rest[:-5]

    def forward(self, operands: Sequence[Any], *, keeps: bool) -> tuple[list[Any], list[Any]]:
        layer, x, state = self._bound(operands)
        y, last, history = layer.forward(x, state, keeps=keeps)
        return [*map(_adopted, (y, *last))], [*map(_adopted, history)]

    def backward(self, operands: Any, history: Any, gradients: Any, of_x: bool) -> list[Any]:
        layer, x, _ = self._bound(operands)
        g, *g_last = map(tensors.borrow, gradients)
        g_x, g_first, g_weights = layer.backward(
            x, [*map(tensors.borrow, history)], g, g_last, of_x=of_x
        )
        return [*map(_adopted, (g_x, *g_first, *g_weights))]

    def stepwise(self, operands: Sequence[Any]) -> list[Any]:
        """The same results from PyTorch's own ops, which have derivatives of any order."""
        x, *state = (y[None] for y in operands[:-5])
        weights, outputs = [w for w in operands[-5:] if w is not None], {}
        options = operands[-3] is not None, 1, 0.0, False, False, False
        for time in range(x.shape[1])[:: -1 if self.is_reversed else 1]:
            first = state if self.kind == "lstm" else state[0]
            _, *new = composite(f"{self.kind}.input", x[:, time], first, weights, *options)
            outputs[time] = new[0]
            if self.running is not None:
                outputs[time] = new[0].where(self.running[time], 0)
                new = [a.where(self.running[time], b) for a, b in zip(new, state, strict=True)]
            state = new
        return [torch.cat([outputs[time] for time in sorted(outputs)]), *(y[0] for y in state)]


def _adopted(x: Tensor | None) -> Any:
    if x is None:
        return None
    return tensors.adopt(x if x._layout.contiguous and not x._offset else op.copy(x))


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: _Pass, *operands: Any) -> Any:
        results, history = run.forward(operands, keeps=True)
        context.run, context.count = run, len(operands)
        context.save_for_backward(*operands, *history)
        return tuple(results)

    @staticmethod
    @untraced
    def backward(context: Any, *gradients: Any) -> Any:
        saved, needed = context.saved_tensors, context.needs_input_grad[1:]
        operands, history = saved[: context.count], saved[context.count :]
        if not torch.is_grad_enabled() and _are_plain(gradients):
            return None, *entry(context.run.backward)(operands, history, gradients, needed[0])
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            # As views, so that an operand which is given twice gets each share once.
            operands = [x if x is None else x.view_as(x) for x in operands]
            results = context.run.stepwise(operands)
        wanted = [x for x, is_needed in zip(operands, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(results, wanted, gradients, create_graph=is_recorded))
        return None, *(next(found) if is_needed else None for is_needed in needed)


def _are_plain(given: Sequence[Any]) -> bool:
    """Whether they have memory of their own, and nothing of PyTorch's wants to see each op."""
    if torch._C._len_torch_dispatch_stack() or torch.autograd.forward_ad._current_level >= 0:
        return False
    return not torch._C._are_functorch_transforms_active() and all(
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and torch._C._has_storage(x)
        and not x.is_neg()
        for x in given
    )


def _grouped(weights: Sequence[Any], options: _Options) -> list[list[Any]]:
    """Each pass's five weights, with None for those that it lacks."""
    count = len(weights) // (options.layers * (1 + options.is_bidirectional))
    groups = [list(weights[i : i + count]) for i in range(0, len(weights), count)]
    return [[*w[:2], *[None] * (2 - 2 * options.has_biases), *w[2:], None][:5] for w in groups]


def _fit(kind: str, x: Any, batch: int, state: Any, weights: Any, options: _Options) -> bool:
    """Any other call is for PyTorch to serve or to refuse."""
    given, directions = (x, *state, *weights), 1 + options.is_bidirectional
    if not (_are_plain(given) and x.is_floating_point() and x.numel() and options.layers > 0):
        return False
    if len(state) != 1 + (kind == "lstm") or any(y.ndim != 3 or not y.numel() for y in state):
        return False
    width, hidden = state[0].shape[2], state[-1].shape[2]
    rows = recurrent.KINDS[kind][1] * hidden
    rest = [
        (rows, width),
        *[(rows,)] * (2 * options.has_biases),
        *[(width, hidden)] * (width != hidden),
    ]
    inputs = [x.shape[-1]] * directions + [width * directions] * (directions * (options.layers - 1))
    return (
        all(y.shape[:2] == (len(inputs), batch) for y in state)
        and [w.shape for w in weights] == [shape for n in inputs for shape in ((rows, n), *rest)]
        and len({(y.dtype, y.device) for y in given}) == 1
    )


def _network(kind: str, x: Any, running: Any, state: Any, weights: Any, options: _Options) -> Any:
    groups, directions, last = _grouped(weights, options), 1 + options.is_bidirectional, []
    for layer in range(options.layers):
        if layer and options.dropout and options.is_training:
            x = torch.dropout(x, options.dropout, True)
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            run = _Pass(kind, running, i % directions == 1)
            operands = x, *(each[i] for each in state), *groups[i]
            if torch.is_grad_enabled() and any(y is not None and y.requires_grad for y in operands):
                y, *ends = _Differentiable.apply(run, *operands)
            else:
                y, *ends = run.forward(operands, keeps=False)[0]
            outputs.append(y)
            last.append(ends)
        x = torch.cat(outputs, 2) if outputs[1:] else outputs[0]
    return x, *(torch.stack(each) for each in zip(*last, strict=True))


def _padded(kind: str, x: Any, first: Any, weights: Any, *rest: Any) -> Any:
    options, batch_first = _Options(*rest[:5]), rest[5]
    state = first if kind == "lstm" else [first]
    if x.ndim != 3 or not _fit(kind, x, x.shape[not batch_first], state, weights, options):
        return composite(f"{kind}.input", x, first, weights, *rest)
    x = x.transpose(0, 1).contiguous() if batch_first else x
    y, *last = _network(kind, x, None, state, weights, options)
    return y.transpose(0, 1) if batch_first else y, *last


def _packed(kind: str, data: Any, sizes: Any, first: Any, weights: Any, *rest: Any) -> Any:
    """`sizes`, which is on the CPU, says how many of the sequences still run at each time."""
    options, state = _Options(*rest), first if kind == "lstm" else [first]
    fits = (
        data.ndim == 2 and sizes.is_cpu and sizes.ndim == 1 and len(sizes) and _are_plain([sizes])
    )
    if fits and _fit(kind, data, batch := int(sizes[0]), state, weights, options):
        running = torch.arange(batch, device="cpu") < sizes[:, None]
        places = running.flatten().nonzero()[:, 0].to(data.device)
        if len(places) == len(data) == sizes.sum():
            x = data.new_zeros(running.numel(), data.shape[1]).index_copy(0, places, data)
            x, running = x.view(*running.shape, -1), running[..., None].to(data.device)
            y, *last = _network(kind, x, running, state, weights, options)
            return y.flatten(0, 1).index_select(0, places), *last
    return composite(f"{kind}.data", data, sizes, first, weights, *rest)


KERNELS: dict[str, Callable[..., Any]] = {
    f"{kind}.{form}": functools.partial(kernel, kind)
    for kind in recurrent.KINDS
    for form, kernel in (("input", _padded), ("data", _packed))
}
