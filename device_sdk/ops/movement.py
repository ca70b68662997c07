"""Ops that create, convert and rearrange elements."""

from functools import partial
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.errors import DTypeError
from device_sdk.ops import rules
from device_sdk.ops.bounds import MOVED, Bound, Precision, ulp
from device_sdk.ops.definition import OpDef, Operand, Signature, named
from device_sdk.ops.sampling import Draw, Sample


def _copy_rule(x: Operand, *, shape: Shape | None = None, dtype: Any = None) -> Signature:
    """`shape` broadcasts the source, and `dtype` types a scalar: together they make a fill."""
    dtype = rules.common_dtype([x], dtypes.ALL) if dtype is None else dtypes.as_dtype(dtype)
    source = rules.view(x, dtype, shape)
    return Signature([source], [Layout(dtype, source.shape)])


def _cast_rule(x: Layout, *, dtype: Any) -> Signature:
    return Signature([x], [Layout(dtypes.as_dtype(dtype), x.shape)])


def does_not_fit(x: HostArray, target: DType) -> HostArray:
    """Where a cast's result is unspecified. Processors differ there, and so does NumPy."""
    if x.dtype not in dtypes.INEXACT or target not in dtypes.INTEGERS:
        return np.zeros(x.shape, bool)
    info, wide = np.iinfo(target), dtypes.widen(x).real
    return np.asarray(~((wide > info.min - 1.0) & (wide < info.max + 1.0)))


def _cast_sample(draw: Draw, dtype: DType) -> Sample:
    target = draw.in_turn([other for other in dtypes.ALL if other != dtype])
    x = draw.array(draw.shape(), dtype)
    if dtype in dtypes.INEXACT and target in dtypes.INTEGERS:
        info = np.iinfo(target)
        if draw.values == "stress" and dtype in dtypes.FLOATS:
            x = dtypes.convert(np.asarray(draw.rng.uniform(info.min, info.max, x.shape)), dtype)
        x = np.where(does_not_fit(x, target), np.ones((), dtype), x)
    return Sample([x], {"dtype": target})


def _second_rounding(p: Precision, result: HostArray, *inputs: HostArray, **_: Any) -> Any:
    """Hardware reaches a half type through float32, which rounds twice."""
    if p.storage == p.compute:
        return 0.0
    twice = dtypes.convert(result, dtypes.float32) != result
    half = dtypes.float16 if p.storage < 2.0**-8 else dtypes.bfloat16
    return twice * (ulp(result, half) / 2 + ulp(result, dtypes.float32))


def _iota_rule(*, length: int, dtype: Any) -> Signature:
    dtype = dtypes.as_dtype(dtype)
    if dtype not in dtypes.REAL_NUMBERS:
        raise DTypeError(f"it is not defined for {dtype}")
    length = views.as_int(length, "length")
    return Signature([], [Layout(dtype, (length,))], {"length": length})


def _random_rule(key: Operand, counter: Operand, *, length: int) -> Signature:
    length = views.as_int(length, "length")
    inputs = [rules.view(x, dtypes.uint64, ()) for x in (key, counter)]
    return Signature(inputs, [Layout(dtypes.uint32, (length,))], {"length": length})


def _philox(key: HostArray, counter: HostArray, *, length: int) -> HostArray:
    """Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""
    low = 0xFFFFFFFF
    blocks: Any = counter + np.arange((length + 3) // 4, dtype=np.uint64)
    a, b, c, d = blocks & low, blocks >> 32, blocks * 0, blocks * 0
    key0, key1 = int(key) & low, int(key) >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ key0, second & low, (first >> 32) ^ d ^ key1, first & low
        key0, key1 = (key0 + 0x9E3779B9) & low, (key1 + 0xBB67AE85) & low
    return np.stack([a, b, c, d], axis=1).reshape(-1)[:length]


def _random_sample(draw: Draw, dtype: DType) -> Sample:
    operands = [draw.array((), dtypes.uint64) for _ in range(2)]
    return Sample(operands, {"length": draw.extents(1)[0]})


_ROUNDS = Bound(0, _second_rounding, "correct rounding, or to a half type through float32")
_primitive = partial(OpDef, kind="primitive", dtypes=dtypes.ALL)
_generator = partial(_primitive, attributes={"length": "int"}, zero_gradient=True)

OPS = (
    _primitive(
        name="copy",
        doc="x, element for element. With strides it transposes, slices and broadcasts; with a "
        "scalar it fills. The host adapts other kernels' operands with it.",
        inputs=named("x", scalar="x"),
        rule=_copy_rule,
        reference=lambda x: x,
        sample=lambda draw, dtype: Sample([draw.array(draw.shape(), dtype)]),
        bound=MOVED,
        elementwise=True,
        linear=(0,),
        monotone=True,
    ),
    _primitive(
        name="cast",
        doc="x in the output's dtype, which is another. To bool it is x != 0. Integers wrap. A "
        "float becomes an integer by truncation; if it does not fit, the value is unspecified. "
        "A complex number made real loses its imaginary part.",
        inputs=named("x"),
        rule=_cast_rule,
        reference=lambda x: x,
        sample=_cast_sample,
        bound=_ROUNDS,
        unspecified=lambda dtype, x: does_not_fit(x, dtype),
        elementwise=True,
        turns=(0.0,),
    ),
    _generator(
        name="iota",
        doc="0, 1, ... length - 1, each cast from int64.",
        inputs=(),
        dtypes=dtypes.REAL_NUMBERS,
        rule=_iota_rule,
        reference=lambda length: np.arange(length),
        sample=lambda draw, dtype: Sample([], {"length": draw.extents(1)[0], "dtype": dtype}),
        bound=_ROUNDS,
    ),
    _generator(
        name="random_bits",
        doc="length uint32 values from two 0-d uint64 operands. Element i is word i % 4 of "
        "Philox4x32-10 with the key (low, high word of key) and the counter (low, high word of "
        "counter + i / 4, which wraps at 64 bits, then 0, 0).",
        inputs=named("key counter", scalar="key counter"),
        dtypes=(dtypes.uint32,),
        rule=_random_rule,
        reference=_philox,
        sample=_random_sample,
    ),
)
