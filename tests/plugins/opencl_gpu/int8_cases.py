"""Small calls that reach every path of the 8-bit kernels, each checked against NumPy.

`python int8_cases.py VARIANT INDEX_BITS` runs them, and prints the kernels that ran.
"""

import sys

import numpy as np
from plugins.opencl_gpu.cases import check, long_enough_to_split, report, rng, views
from plugins.opencl_gpu.driver import Constant

from device_sdk.ops import CATALOGUE

float32, int8, int32, uint8 = map(np.dtype, ("float32", "int8", "int32", "uint8"))

KERNELS = {"quantize", "dequantize", "choose_scale", "integer_product", "integer_depthwise"}
MIXES = [(uint8, int8), (int8, int8), (int8, uint8), (uint8, uint8)]


def whole_range(shape, dtype, layout=0):
    limits = np.iinfo(dtype)
    if not shape:
        return np.array(rng.integers(limits.min, limits.max + 1), dtype)
    return views(shape, dtype, low=limits.min, high=limits.max + 1)[layout]


def quantized(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(np.rint(np.asarray(x, float32) / scale), nan=0)
    return np.clip(steps.astype(np.float64) + zero, limits.min, limits.max).astype(zero.dtype)


def around_ties(shape, scale):
    """Floats whose quotients by `scale` are within two places of a tie."""
    with np.errstate(over="ignore"):
        ties = np.asarray((rng.integers(-140, 140, shape) + 0.5) * scale, float32)
    return (ties.view(int32) + rng.integers(-2, 3, shape, int32) * np.isfinite(ties)).view(float32)


def check_ties(driver):
    """With scales of every size, whose reciprocals may be infinite or subnormal."""
    scale = np.exp2(rng.uniform(-140, 128, 2000)).astype(float32) * rng.choice(
        np.int8([-1, 1]), 2000
    )
    x, zero = around_ties((100, 2000), scale), whole_range((2000,), int8)
    expected = quantized(x, scale, zero)
    check(driver, "quantize", [x, scale, zero], expected, int8, axis=1)


def conversions(driver):
    for layout, dtype in enumerate((int8, uint8, int8)):
        shape = (3, 19)
        extent = [(), (3, 1), (19,)][layout]
        scale, zero = np.asarray(rng.uniform(0.01, 2, extent), float32), whole_range(extent, dtype)
        given, axis = [p.ravel() if extent else p for p in (scale, zero)], layout // 2
        x = views(shape, float32)[layout]
        x[...] = around_ties(shape, scale)
        x[0, :3] = np.nan, np.inf, -np.inf
        out = views(shape, dtype)[2 - layout]
        check(driver, "quantize", [x, *given], quantized(x, scale, zero), dtype, out=out, axis=axis)
        expected = (out.astype(float32) - zero) * scale
        check(driver, "dequantize", [out, *given], expected, float32, axis=axis)
    x, scale = whole_range((21,), int32), np.array(0.3, float32)
    check(driver, "dequantize", [x, scale, None], x.astype(float32) * scale, float32, axis=0)


def check_dynamic(driver, x):
    low, high = x.min(initial=0), x.max(initial=0)
    with np.errstate(all="ignore"):
        scale = (high - low) / np.float32(255)
    scale = np.float32(1) if scale < np.finfo(float32).tiny else scale
    zero = quantized(-low, scale, np.uint8(0))
    outputs = np.full(x.shape, 77, uint8), np.array(77, float32), np.array(77, uint8)
    driver.run("dynamic_quantize", [x], outputs)
    for actual, expected in zip(outputs, (quantized(x, scale, zero), scale, zero), strict=True):
        np.testing.assert_array_equal(actual, expected)


def ranges(driver):
    long = long_enough_to_split(driver) * driver.device.profile.width(4)
    for x in [*views((5, 21), float32), np.zeros((2, 0), float32), np.zeros(long, float32)]:
        x[...] = rng.standard_normal(x.shape)
        check_dynamic(driver, x)


def check_product(driver, name, factors, sums, layout, **attributes):
    """As int32, and then as a layer. Its scales are powers of two, so that it is exact too."""
    out = views(sums.shape, int32)[layout]
    check(driver, f"integer_{name}", factors, sums, int32, out=out, **attributes)
    if name == "matmul" and sums.ndim > 2:
        return
    channels, beside = sums.shape[1], (..., *[None] * (sums.ndim - 2))
    x_scale, out_scale = np.array(2**-6, float32), np.array(16, float32)
    scale = np.exp2(rng.integers(-2, 1, channels)).astype(float32)
    bias, residual = views((channels,), float32)[2], views(sums.shape, float32)[2 - layout]
    y = np.maximum(sums.astype(float32) * x_scale * scale[beside] + bias[beside], 0) + residual
    requantizing = [None, None]
    if layout != 1:
        requantizing = [out_scale, whole_range((), MIXES[layout][0])]
        y = quantized(y, *requantizing)
    inputs = [*factors, x_scale, scale, bias, residual, *requantizing]
    op, out = f"quantized_{name.replace('matmul', 'linear')}", views(y.shape, y.dtype)[layout]
    check(driver, op, inputs, y, y.dtype, out=out, activation="relu", **attributes)


def draw_factors(shapes, channels, turn):
    factors = [whole_range(s, d, turn % 3) for s, d in zip(shapes, MIXES[turn % 4], strict=True)]
    zeros = [whole_range((), factors[0].dtype), whole_range((channels,), factors[1].dtype, 2)]
    return factors + (zeros if turn % 5 < 4 else [None, None])


def check_matmul(driver, m, k, n, turn, *, batch=(), constant=False):
    a, b, a_zero, b_zero = draw_factors([(*batch, m, k), (*batch, k, n)], n, turn)
    sums = (a - np.int64(0 if a_zero is None else a_zero)) @ (
        b.astype(np.int64) - (0 if b_zero is None else b_zero)
    )
    factors = [a, b.view(Constant) if constant else b, a_zero, b_zero]
    check_product(driver, "matmul", factors, sums, turn % 3)


def products(driver):
    shapes = [(67, 18, 5), (5, 7, 67), (1, 37, 21), (2, 531, 3), (5, 0, 6)]
    for turn, shape in enumerate(shapes):
        check_matmul(driver, *shape, turn)
    check_matmul(driver, 3, 5, 17, 0, batch=(2, 2))
    check_matmul(driver, 2, 5, 70, 1, constant=True)


def check_convolution(driver, shape, filters, keywords, turn):
    op, factors = CATALOGUE["integer_conv2d"], draw_factors([shape, filters], filters[0], turn)
    (sums,) = op.evaluate(*factors, **keywords)
    if sums.size:
        attributes = op.lower(factors, keywords)[0].attributes
        check_product(driver, "conv2d", factors, sums, turn % 3, **attributes)


def convolutions(driver):
    examples = [
        ((2, 3, 5, 7), (7, 3, 3, 3), {"padding": 1}),
        ((1, 4, 7, 6), (4, 2, 3, 2), {"stride": (2, 3), "padding": (2, 0, 1, 3), "groups": 2}),
        ((1, 58, 3, 3), (2, 58, 3, 3), {}),  # enough terms to be split into shares
        ((1, 2, 3, 35), (2, 1, 2, 3), {"padding": 1, "groups": 2}),
        ((2, 2, 4, 5), (4, 1, 2, 3), {"stride": (2, 1), "padding": 3, "dilation": 2, "groups": 2}),
    ]
    for turn, example in enumerate(examples):
        check_convolution(driver, *example, turn)


FAMILIES = [conversions, ranges, products, convolutions]

if __name__ == "__main__":
    report(*sys.argv[1:], FAMILIES)
