"""Padding and cropping. The widths are (before, after), by axis, and a negative one crops."""

from collections.abc import Mapping
from typing import Any

from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import iota
from framework_core.lowering.checks import require

Widths = Mapping[int, tuple[int, int]]


def padded(x: Tensor, widths: Widths, value: Any = 0) -> Tensor:
    """With a constant. If nothing is added, the result is a view."""
    axes = [(n, *widths.get(axis, (0, 0))) for axis, n in enumerate(x.shape)]
    shape = tuple(map(sum, axes))
    require(min(shape, default=0) >= 0, f"the pads crop more than the shape {x.shape} holds")
    x = x[tuple(slice(max(-before, 0), max(n + min(after, 0), 0)) for n, before, after in axes)]
    if x.shape == shape:
        return x
    y = op.copy(value, shape=shape, dtype=x.dtype, device=x.device)
    starts = [max(before, 0) for _, before, _ in axes]
    if x.size:
        y[tuple(slice(start, start + n) for start, n in zip(starts, x.shape, strict=True))] = x
    return y


def _sources(positions: Tensor, n: int, mode: str) -> Tensor:
    """The element that each position repeats, on an axis of `n`."""
    if mode == "edge" or n == 1:
        return op.clip(positions, 0, n - 1)
    return positions % n if mode == "wrap" else n - 1 - abs(positions % (2 * n - 2) - (n - 1))


def extended(x: Tensor, widths: Widths, mode: str) -> Tensor:
    """With the tensor's own elements, in the mode "edge", "reflect" or "wrap". It crops first."""
    x = padded(x, {axis: (min(a, 0), min(b, 0)) for axis, (a, b) in widths.items()})
    for axis, width in widths.items():
        if max(width) > 0:
            n, before, after = x.shape[axis], *(max(w, 0) for w in width)
            require(n, f"an empty axis cannot be padded in the mode {mode}")
            x = op.take(x, _sources(iota(before + n + after, x) - before, n, mode), axis=axis)
    return x
