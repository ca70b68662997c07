"""Random operators. A node with a seed has its own sequence, which goes on from run to run."""

import struct
from collections.abc import Callable
from typing import Any

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from device_sdk.host.ops import Check
from framework_core import random
from framework_core.core.tensor import Tensor, op
from framework_core.onnx.context import Call, Lowering, Value, leave_trace, require


def _source(call: Call) -> dict[str, Any]:
    leave_trace()
    if "seed" in call.attributes and not call.state:
        (key,) = struct.unpack("Q", struct.pack("d", call["seed"]))
        call.state.setdefault("generator", random.Generator(key))
    return {"device": call.device, **call.state}


def _drawn(draw: Callable[..., Tensor], affine: Callable[[Call], tuple[float, float]]) -> Lowering:
    def run(call: Call, like: Value | None = None) -> Tensor:
        shape, dtype = (call["shape"], None) if like is None else (like.shape, like.dtype)
        scale, shift = affine(call)
        unit = draw(shape, dtype=call.get("dtype") or dtype, **_source(call))
        y: Tensor = call.cast(call.widened(unit) * scale + shift, unit.dtype)
        return y

    return run


def _bernoulli(call: Call, x: Tensor) -> Any:
    """The standard's function gives 1 with the probability 1 - x, against its own description."""
    chance = call.widened(x)
    hits = random.uniform(x.shape, dtype=chance.dtype, **_source(call)) < chance
    hits = call.checked(hits, (chance >= 0) & (chance <= 1), Check.PROBABILITY)
    return call.cast(hits, call.get("dtype") or x.dtype)


def _dropout(
    call: Call, x: Tensor, ratio: Value | None = None, training: HostArray | None = None
) -> Any:
    require(training is None or training.size == 1, "training_mode must be one value")
    if training is None or not training.item():
        if call.output_count == 1:
            return x
        return x, fc.ones_like(x, dtype=dtypes.bool_ if call.version >= 10 else x.dtype)
    require(ratio is None or ratio.size == 1, "the ratio must be one value")
    probability = 0.5 if ratio is None else float(ratio.item())
    require(0 <= probability < 1, f"the ratio must be at least 0 and below 1, not {probability}")
    kept = random.bernoulli(x.shape, 1 - probability, **_source(call))
    return op.where(kept, call.cast(call.widened(x) / (1 - probability), x.dtype), 0.0), kept


_NORMAL = _drawn(random.normal, lambda call: (call["scale"], call["mean"]))
_UNIFORM = _drawn(random.uniform, lambda call: (call["high"] - call["low"], call["low"]))

LOWERINGS: dict[str, Lowering] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "RandomNormal": _NORMAL,
    "RandomNormalLike": _NORMAL,
    "RandomUniform": _UNIFORM,
    "RandomUniformLike": _UNIFORM,
}
