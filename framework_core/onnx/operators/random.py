"""Random operators. A node with a seed has its own sequence, which goes on from run to run."""

import struct
from collections.abc import Callable
from typing import Any

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from device_sdk.host.ops import Check
from framework_core import random
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import is_probability, require
from framework_core.lowering.random import rescaled
from framework_core.onnx.context import Context, Lowering, Value, leave_trace


def _source(ctx: Context) -> dict[str, Any]:
    leave_trace()
    if "seed" in ctx.attributes and not ctx.state:
        (key,) = struct.unpack("Q", struct.pack("d", ctx["seed"]))
        ctx.state.setdefault("generator", random.Generator(key))
    return {"device": ctx.device, **ctx.state}


def _drawn(
    draw: Callable[..., Tensor], affine: Callable[[Context], tuple[float, float]]
) -> Lowering:
    def run(ctx: Context, like: Value | None = None) -> Tensor:
        shape, dtype = (ctx["shape"], None) if like is None else (like.shape, like.dtype)
        scale, shift = affine(ctx)
        unit = draw(shape, dtype=ctx.get("dtype") or dtype, **_source(ctx))
        y: Tensor = ctx.cast(ctx.widened(unit) * scale + shift, unit.dtype)
        return y

    return run


def _bernoulli(ctx: Context, x: Tensor) -> Any:
    """The standard's function gives 1 with the probability 1 - x, against its own description."""
    chance = ctx.widened(x)
    hits = random.uniform(x.shape, dtype=chance.dtype, **_source(ctx)) < chance
    hits = ctx.checked(hits, is_probability(chance), Check.PROBABILITY)
    return ctx.cast(hits, ctx.get("dtype") or x.dtype)


def _dropout(
    ctx: Context, x: Tensor, ratio: Value | None = None, training: HostArray | None = None
) -> Any:
    require(training is None or training.size == 1, "training_mode must be one value")
    if training is None or not training.item():
        if ctx.output_count == 1:
            return x
        return x, fc.ones_like(x, dtype=dtypes.bool_ if ctx.version >= 10 else x.dtype)
    require(ratio is None or ratio.size == 1, "the ratio must be one value")
    probability = 0.5 if ratio is None else float(ratio.item())
    require(0 <= probability < 1, f"the ratio must be at least 0 and below 1, not {probability}")
    kept = random.bernoulli(x.shape, 1 - probability, **_source(ctx))
    return op.where(kept, rescaled(x, probability), 0.0), kept


_NORMAL = _drawn(random.normal, lambda ctx: (ctx["scale"], ctx["mean"]))
_UNIFORM = _drawn(random.uniform, lambda ctx: (ctx["high"] - ctx["low"], ctx["low"]))

LOWERINGS: dict[str, Lowering] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "RandomNormal": _NORMAL,
    "RandomNormalLike": _NORMAL,
    "RandomUniform": _UNIFORM,
    "RandomUniformLike": _UNIFORM,
}
