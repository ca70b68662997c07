"""If, Loop, Scan and SequenceMap.

A branch is traced in line. A loop runs outside any trace, and calls its body's own segments. What
changes between iterations reaches the body as a new tensor, so that it is compiled only once.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray, UnsupportedError, dtypes
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.lowering.padding import padded
from framework_core.onnx.context import Context, Lowering, Value, leave_trace, node_by_node, setting

_TRUE = np.array(True)
#: If more iterations of one run need a new trace, the body's shapes keep changing.
_MAX_TRACED = 8


class _Body:
    """A loop's body, for one run. After too many traces, it runs node by node for good."""

    def __init__(self, ctx: Context) -> None:
        leave_trace()
        self._context, self._traced = ctx, 0

    def __call__(self, *inputs: Value) -> list[Value]:
        ctx = self._context
        graph, before = ctx["body"], ctx["body"].trace_count
        with setting(node_by_node, node_by_node.get() or "node_by_node" in ctx.state):
            results: list[Value] = graph(ctx.outer, *inputs)
        self._traced += graph.trace_count > before
        if self._traced > _MAX_TRACED:
            ctx.state["node_by_node"] = True
        return results


def _if(ctx: Context, condition: HostArray) -> tuple[Value, ...]:
    require(condition.size == 1, "the condition must be one value")
    return tuple(ctx["then_branch" if condition.item() else "else_branch"](ctx.outer))


def _stacked(ctx: Context, steps: Sequence[Sequence[Value]], first: int) -> list[Tensor]:
    """The body's outputs from `first` on, each with a new leading axis for the iterations."""
    if steps:
        return [fc.stack([ctx.tensor(x) for x in column]) for column in zip(*steps, strict=True)]
    results = []
    for spec in ctx["body"].declared[first:]:
        if spec is None:
            raise UnsupportedError(
                "it ran no iteration, and its body declares no type for an output"
            )
        shape = (0, *(n if isinstance(n, int) else 0 for n in spec.shape or ()))
        results.append(fc.zeros(shape, dtype=spec.dtype, device=ctx.device))
    return results


def _loop(ctx: Context, limit: Value | None = None, going: Any = None, *state: Any) -> Any:
    body, carried, steps = _Body(ctx), len(state), []
    for number in itertools.count() if limit is None else range(limit.item()):
        if going is not None and not going.item():
            break
        counter = op.copy(number, dtype=dtypes.int64, device=ctx.device)
        going, *results = body(counter, _TRUE, *map(ctx.uploaded, state))
        state = tuple(results[:carried])
        steps.append(results[carried:])
    return *state, *_stacked(ctx, steps, 1 + carried)


def _oriented(ctx: Context, side: str, count: int) -> list[tuple[int, int]]:
    """The axis and the step of each scanned input or output."""
    axes, backwards = (
        ctx.get(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions")
    )
    require(len(axes) == len(backwards) == count, f"it needs {count} {side} axes and directions")
    return [(axis, -1 if back else 1) for axis, back in zip(axes, backwards, strict=True)]


def _scanned(
    ctx: Context, body: _Body, state: Sequence[Value], sequences: Sequence[Tensor]
) -> tuple[Sequence[Value], list[Tensor]]:
    """The last state, and the other outputs with the iterations on their first axis."""
    require(len(set(map(len, sequences))) == 1, "the scanned inputs differ in length")
    carried, steps = len(state), []
    for items in zip(*sequences, strict=True):
        results = body(*map(ctx.uploaded, state), *map(op.copy, items))
        state = results[:carried]
        steps.append(results[carried:])
    return state, _stacked(ctx, steps, carried)


def _divided(ctx: Context, inputs: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """The state, and the inputs that are scanned."""
    carried = len(inputs) - ctx["num_scan_inputs"]
    require(0 <= carried < len(inputs), "num_scan_inputs does not suit its inputs")
    return [*map(ctx.uploaded, inputs[:carried])], [*map(ctx.tensor, inputs[carried:])]


def _batched_scan(ctx: Context, body: _Body, lengths: Any, *inputs: Value) -> Any:
    """In opset 8, everything has a first axis for a batch. Past a sequence's end, outputs are 0."""
    state, scanned = _divided(ctx, inputs)
    batch, longest = scanned[0].shape[:2]
    fits = all(len(x) == batch for x in state) and all(
        x.shape[:2] == (batch, longest) for x in scanned
    )
    require(fits and batch, "its inputs must agree on a batch that is not empty, and on a length")
    lengths = (longest,) * batch if lengths is None else ctx.ints(lengths)
    require(len(lengths) == batch, "it needs a length for each sequence")
    require(min(lengths) >= 0 and max(lengths) <= longest, f"a length must be from 0 to {longest}")
    steps = [-1 if back else 1 for back in ctx.get("directions", [0] * len(scanned))]
    rows = []
    for i, length in enumerate(lengths):
        sequences = [x[i, :length][::step] for x, step in zip(scanned, steps, strict=True)]
        last, stacks = _scanned(ctx, body, [op.copy(x[i]) for x in state], sequences)
        rows.append([*last, *(padded(y, {0: (0, longest - length)}) for y in stacks)])
    return tuple(_stacked(ctx, rows, 0))


def _scan(ctx: Context, *inputs: Value) -> Any:
    body = _Body(ctx)
    if ctx.version < 9:
        return _batched_scan(ctx, body, *inputs)
    state, scanned = _divided(ctx, inputs)
    sequences = [
        fc.moveaxis(x, axis, 0)[::step]
        for x, (axis, step) in zip(scanned, _oriented(ctx, "input", len(scanned)), strict=True)
    ]
    last, stacks = _scanned(ctx, body, state, sequences)
    pairs = zip(stacks, _oriented(ctx, "output", len(stacks)), strict=True)
    return *last, *(fc.moveaxis(y[::step], 0, axis) for y, (axis, step) in pairs)


def _map(ctx: Context, *inputs: Any) -> Any:
    """An input that is no sequence is the same for every element."""
    require(isinstance(inputs[0], list), "its first input must be a sequence")
    body, count = _Body(ctx), len(inputs[0])
    columns = [x if isinstance(x, list) else [ctx.tensor(x)] * count for x in inputs]
    require(all(len(x) == count for x in columns), "its sequences differ in length")
    rows = [
        body(*(op.copy(x) if x._offset else x for x in row)) for row in zip(*columns, strict=True)
    ]
    return tuple([ctx.tensor(row[i]) for row in rows] for i in range(len(ctx["body"].outputs)))


LOWERINGS: dict[str, Lowering] = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _map}
