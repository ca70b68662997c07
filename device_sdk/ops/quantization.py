"""Between float32 and 8 bits. The integer q stands for (q - zero_point) * scale."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import BYTES, DType, HostArray, Shape
from device_sdk.errors import DTypeError, InvalidArgumentError
from device_sdk.ops import rules
from device_sdk.ops.bounds import Bound
from device_sdk.ops.definition import Maybe, OpDef, Signature, named
from device_sdk.ops.labels import Labels
from device_sdk.ops.sampling import Draw, Sample

_UINT8 = BYTES[1]
_TINY = float(np.finfo(np.float32).tiny)


def check_dtype(operand: Layout, name: str, allowed: tuple[DType, ...]) -> None:
    if operand.dtype not in allowed:
        raise DTypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {operand.dtype}")


def as_float32(operand: Layout, name: str) -> Layout:
    """Half types widen without loss. float64 would not, so it is refused."""
    if operand.dtype not in dtypes.HALVES:
        check_dtype(operand, name, (dtypes.float32,))
    return rules.view(operand, dtypes.float32)


def single(operand: Layout, name: str) -> Layout:
    """An operand of one element, as a 0-d one."""
    if operand.size != 1:
        raise InvalidArgumentError(f"{name} must have one element")
    return Layout(operand.dtype, ())


def per_channel(operand: Layout, name: str, channels: int) -> Layout:
    """An operand of one element, or of one for each channel, as [channels]."""
    if operand.size != 1 and operand.shape != (channels,):
        raise InvalidArgumentError(f"{name} must have one element, or be [{channels}]")
    return views.broadcast_to(single(operand, name) if operand.size == 1 else operand, (channels,))


def _scaled(x: Layout, scale: Layout, zero: Layout | None, axis: int, out: DType) -> Signature:
    given = {"scale": as_float32(scale, "scale"), "zero_point": zero}
    if all(p is None or p.size == 1 for p in given.values()):
        axis, parameters = 0, [p and single(p, name) for name, p in given.items()]
    else:
        axis = views.normalize_axis(axis, len(x.shape))
        parameters = [p and per_channel(p, name, x.shape[axis]) for name, p in given.items()]
    return Signature([x, *parameters], [Layout(out, x.shape)], {"axis": axis})


def _quantize_rule(x: Layout, scale: Layout, zero: Layout | None, *, axis: int = 0) -> Signature:
    if zero is not None:
        check_dtype(zero, "zero_point", BYTES)
    return _scaled(as_float32(x, "x"), scale, zero, axis, zero.dtype if zero else BYTES[0])


def _dequantize_rule(x: Layout, scale: Layout, zero: Layout | None, *, axis: int = 0) -> Signature:
    check_dtype(x, "x", (*BYTES, dtypes.int32))
    if zero is not None:
        if x.dtype == dtypes.int32:
            raise DTypeError("int32 takes no zero_point")
        check_dtype(zero, "zero_point", (x.dtype,))
    return _scaled(x, scale, zero, axis, dtypes.float32)


def _dynamic_rule(x: Layout) -> Signature:
    outputs = [Layout(_UINT8, x.shape), Layout(dtypes.float32, ()), Layout(_UINT8, ())]
    return Signature([as_float32(x, "x")], outputs)


def along(parameter: Any, axis: int, rank: int) -> Any:
    """A 0-d or 1-d parameter, shaped to broadcast against a tensor of `rank` axes."""
    return parameter[(..., *[None] * (rank - 1 - axis))] if parameter.shape else parameter


def saturated(ratio: Any, zero: Any, dtype: DType) -> HostArray:
    """The integers for values that are already divided by their scale."""
    steps, limits = np.where(np.isnan(ratio), 0, np.rint(ratio)), np.iinfo(dtype)
    return np.asarray(np.clip(steps + zero, limits.min, limits.max)).astype(dtype)


def _quantize(x: HostArray, scale: HostArray, zero: Maybe, *, axis: int) -> HostArray:
    # Rounding a quotient first to float64 never changes the float32 that it rounds to.
    ratio = np.asarray(x / along(scale, axis, x.ndim), np.float32)
    if zero is None:
        return saturated(ratio, 0, BYTES[0])
    return saturated(ratio, along(zero, axis, x.ndim), zero.dtype)


def _dequantize(x: HostArray, scale: HostArray, zero: Maybe, *, axis: int) -> Any:
    steps = x.astype(np.float32) - (0 if zero is None else along(zero, axis, x.ndim))
    return steps * along(scale, axis, x.ndim)


def _dynamic(x: HostArray) -> tuple[HostArray, ...]:
    low, high = np.float32(x.min(initial=0)), np.float32(x.max(initial=0))
    step = (high - low) / np.float32(255)
    scale = np.asarray(1 if step < _TINY else step, np.float64)
    zero = _quantize(np.asarray(-low), scale, np.zeros((), _UINT8), axis=0)
    return _quantize(x, scale, zero, axis=0), scale, zero


def _quantize_parts(o: Any, x: Any, scale: Any, zero: Any, *, axis: int) -> Any:
    rank, dtype = len(x.shape), BYTES[0] if zero is None else zero.dtype
    steps = o.round(o.divide(x, along(scale, axis, rank)))
    steps = o.where(o.equal(steps, steps), steps, 0.0)
    if zero is not None:
        steps = o.add(steps, along(o.cast(zero, dtype=dtypes.float32), axis, rank))
    limits = np.iinfo(dtype)
    return o.cast(o.clip(steps, float(limits.min), float(limits.max)), dtype=dtype)


def _dequantize_parts(o: Any, x: Any, scale: Any, zero: Any, *, axis: int) -> Any:
    rank, steps = len(x.shape), o.cast(x, dtype=dtypes.float32)
    if zero is not None:
        steps = o.subtract(steps, along(o.cast(zero, dtype=dtypes.float32), axis, rank))
    return o.multiply(steps, along(scale, axis, rank))


def _dynamic_parts(o: Any, x: Any) -> tuple[Any, ...]:
    if x.layout.size:
        low, high = o.minimum(o.min(x), 0.0), o.maximum(o.max(x), 0.0)
    else:
        low = high = o.copy(0.0, dtype=dtypes.float32)
    step = o.divide(o.subtract(high, low), 255.0)
    scale = o.where(o.less(step, _TINY), 1.0, step)
    zero = o.quantize(o.negative(low), scale, o.copy(0, dtype=_UINT8))
    return o.quantize(x, scale, zero), scale, zero


def draw_bytes(draw: Draw, shape: Shape, dtype: DType) -> HostArray:
    """Integers over the whole range, whose ends are common."""
    limits = np.iinfo(dtype)
    values = draw.rng.integers(limits.min, limits.max, shape, endpoint=True)
    ends = draw.rng.choice((limits.min, limits.max), shape)
    return np.where(draw.rng.random(shape) < 0.1, ends, values).astype(dtype)


def draw_scales(draw: Draw, shape: Shape) -> HostArray:
    return np.asarray(np.exp2(draw.rng.uniform(-9, 1, shape)), np.float32)


def _near_ties(draw: Draw, steps: Any, scale: Any) -> HostArray:
    """Floats of about `steps` times `scale`. Many quotients are ties, or one place from one."""
    shape = np.shape(steps)
    ties = np.asarray((np.floor(steps) + 0.5) * scale, np.float32)
    moved = np.nextafter(ties, draw.rng.choice(np.array([-np.inf, np.inf], np.float32), shape))
    kinds = draw.rng.choice(3, shape, p=(0.3, 0.4, 0.3))
    return np.asarray(np.choose(kinds, [steps * scale, ties, moved]), np.float32)


def _draw_parameters(draw: Draw, dtype: DType) -> tuple[Shape, HostArray, HostArray, int]:
    """A shape, a scale, a zero point and their axis."""
    shape = draw.shape()
    if not shape or draw.in_turn((False, False, True)):
        return shape, draw_scales(draw, ()), draw_bytes(draw, (), dtype), 0
    axis = draw.choice(range(len(shape)))
    if draw.sizes in ("small", "prime"):  # with a twin, so that the extent does not give it away
        twin = draw.choice(range(len(shape) + 1))
        shape, axis = (*shape[:twin], shape[axis], *shape[twin:]), axis + (twin <= axis)
    channels = shape[axis : axis + 1]
    return shape, draw_scales(draw, channels), draw_bytes(draw, channels, dtype), axis


def _quantize_sample(draw: Draw, dtype: DType) -> Sample:
    shape, scale, zero, axis = _draw_parameters(draw, dtype)
    symmetric = dtype == BYTES[0] and draw.choice((False, False, True))
    limits, rank = np.iinfo(dtype), len(shape)
    steps = draw.rng.uniform(limits.min - 20, limits.max + 20, shape)
    steps = steps if symmetric else steps - along(zero, axis, rank)
    x = _near_ties(draw, steps, along(scale, axis, rank))
    if draw.values in ("wide", "special"):
        x = np.where(draw.rng.random(shape) < 0.4, draw.array(shape, dtypes.float32), x)
    return Sample([x, scale, None if symmetric else zero], {"axis": axis})


def _dequantize_sample(draw: Draw, dtype: DType) -> Sample:
    shape, scale, zero, axis = _draw_parameters(draw, dtype)
    if dtype == dtypes.int32:
        return Sample([draw_bytes(draw, shape, dtype), scale, None], {"axis": axis})
    operands = [draw_bytes(draw, shape, dtype), scale, draw.choice((None, zero, zero))]
    return Sample(operands, {"axis": axis})


def _dynamic_sample(draw: Draw, dtype: DType) -> Sample:
    shape = draw.shape()
    if draw.values == "special":
        x = np.asarray(draw.rng.standard_normal(shape), dtype)
        one = (np.arange(x.size) == draw.rng.integers(max(x.size, 1))).reshape(shape)
        nan, infinite = np.where(one, np.nan, x), np.where(one, x * np.inf, x)
        return Sample([np.asarray(draw.in_turn((nan, x * 0, infinite, x * _TINY, nan)), dtype)])
    # The two extremes fix the scale, so that the other values can be put near its ties.
    signs = draw.choice(((-1, 1), (0, 1), (-1, 0)))
    low, high = (draw.rng.uniform(0.1, 8, 2) * signs).astype(np.float32)
    scale = (high - low) / np.float32(255)
    x = _near_ties(draw, draw.rng.uniform(low / scale + 1, high / scale - 1, shape), scale)
    if x.size:
        x.flat[draw.rng.integers(x.size)] = low or high
        x.flat[draw.rng.choice((x.size - 1, int(draw.rng.integers(x.size))))] = high or low
    return Sample(
        [x * np.float32(2.0 ** draw.rng.integers(-90, 90) if draw.values == "wide" else 1)]
    )


def _labels(ranks: Sequence[int], rank: int, axis: int = 0) -> Labels:
    channel = [axis % rank] if rank else []
    return Labels([range(rank), channel, channel], range(rank))


FOR_INFERENCE = (
    "it is for inference; framework_core.quantization trains with a straight-through estimator"
)
_scaling = partial(
    OpDef, inputs=named("x scale zero_point?"), attributes={"axis": "int"}, labels=_labels
)
_PARAMETERS = (
    " scale is float32. It and zero_point are both 0-d, or both have one element for each position "
    "along axis."
)

OPS = (
    _scaling(
        name="quantize",
        doc="round(x / scale) + zero_point for a float32 x, held to the whole range of "
        "zero_point's dtype: [-128, 127] or [0, 255]. Without a zero_point it is int8. The "
        "quotient is the correctly rounded float32 one, which a product with 1 / scale is not, and "
        f"its ties go to even. Infinities saturate, and NaN becomes zero_point.{_PARAMETERS} The "
        "decomposition is exact only where divide is correctly rounded.",
        dtypes=BYTES,
        rule=_quantize_rule,
        reference=_quantize,
        sample=_quantize_sample,
        decomposition=_quantize_parts,
        zero_gradient=True,
    ),
    _scaling(
        name="dequantize",
        doc="x - zero_point, made float32, times scale. zero_point has the dtype of x, and int32 "
        "has none." + _PARAMETERS,
        dtypes=(*BYTES, dtypes.int32),
        rule=_dequantize_rule,
        reference=_dequantize,
        sample=_dequantize_sample,
        bound=Bound(signed_zeros=False),
        decomposition=_dequantize_parts,
        no_gradient=FOR_INFERENCE,
    ),
    OpDef(
        name="dynamic_quantize",
        doc="x as uint8, with the 0-d scale and zero_point that span its values and 0. With low = "
        "min(x, 0) and high = max(x, 0), scale is (high - low) / 255 in float32, or 1 if that is "
        "below the smallest normal number, as for zeros or no elements. zero_point is "
        "quantize(-low, scale, 0), and out is quantize(x, scale, zero_point). So a NaN in x "
        "makes scale NaN, an infinity makes it infinite, and then all the integers are 0.",
        inputs=named("x"),
        outputs=("out", "scale", "zero_point"),
        dtypes=(dtypes.float32,),
        rule=_dynamic_rule,
        reference=_dynamic,
        sample=_dynamic_sample,
        decomposition=_dynamic_parts,
        no_gradient=FOR_INFERENCE,
    ),
)
