"""Small calls that reach every path of every kernel, each checked against NumPy.

Values are small whole numbers, so that most results are exact in every dtype and in any order.
`python cases.py VARIANT INDEX_BITS DTYPE...` runs them, and prints the kernels that ran.
"""

import dataclasses
import math
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
from device_sdk_opencl_gpu.kernels import steps
from plugins.opencl_gpu.driver import Constant, Driver

from device_sdk import dtypes
from device_sdk.ops import CATALOGUE

rng = np.random.default_rng(0)


def draw(shape, dtype, low=-3, high=4):
    return rng.integers(max(low, 0) if dtype.kind in "ub" else low, high, shape).astype(dtype)


def views(shape, dtype, **limits):
    """Dense, transposed, and reversed with gaps."""
    doubled = draw([2 * n for n in shape], dtype, **limits)
    reversed_with_gaps = doubled[(slice(None, None, -2),) * len(shape)]
    return [draw(shape, dtype, **limits), draw(shape[::-1], dtype, **limits).T, reversed_with_gaps]


def wide(x):
    return x.astype(np.float64) if x.dtype in dtypes.FLOATS else x


def check(driver, op, inputs, expected, dtype, *, exact=True, out=None, **attributes):
    out = np.full(expected.shape, 77).astype(dtype) if out is None else out
    wanted = wide(np.asarray(expected).astype(dtype))
    actual = wide(driver.run(op, inputs, out, **attributes))
    note = f"{op} {attributes} on {[getattr(x, 'strides', None) for x in inputs]}"
    if exact:
        np.testing.assert_array_equal(actual, wanted, note)
    else:
        tolerance = float(dtypes.finfo(dtype).eps) * (2 if dtype.itemsize == 2 else 50)
        np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=note)


def elementwise(driver, dtype):
    op, function = ("bitwise_xor", np.not_equal) if dtype.kind == "b" else ("add", np.add)
    for a, b, out in zip(*(rng.permutation(3) for _ in range(3)), strict=True):
        x, y, z = (views((3, 2, 19), dtype)[i] for i in (a, b, out))
        check(driver, op, [x, y], function(wide(x), wide(y)), dtype, out=z)
    x, column = draw((5, 37), dtype), np.broadcast_to(draw((5, 1), dtype), (5, 37))
    check(driver, "less", [x, column], x < column, dtypes.bool_)
    check(driver, "maximum", [x, dtype.type(1)], np.maximum(x, dtype.type(1)), dtype, out=x)
    if dtype in dtypes.FLOATS:
        check(driver, "exp", [x], np.exp(wide(x)), dtype, exact=False)
    if dtype.kind != "b":
        a, b = draw((70,), dtype, -9, 10), draw((70,), dtype, 1, 4)
        check(driver, "floor_divide", [a, b], wide(a) // wide(b), dtype)
        check(driver, "pow", [b, b], wide(b) ** wide(b), dtype, exact=dtype not in dtypes.FLOATS)


def movement(driver, dtype):
    for x in [*views((2, 35, 18), dtype), draw((2, 33, 35), dtype).swapaxes(1, 2)]:
        check(driver, "copy", [x], x, dtype)
    x = draw((2,) * 9 + (1,) * 7, dtype).transpose(rng.permutation(16))
    check(driver, "copy", [x], x, dtype)
    check(driver, "copy", [dtype.type(1)], np.ones(21), dtype)
    condition, a = draw((4, 21), dtypes.bool_, high=2), views((4, 21), dtype)[2]
    check(driver, "where", [condition, a, dtype.type(1)], np.where(condition, a, True), dtype)
    x = draw((21,), dtype, low=0)
    for target in dtypes.REAL:
        check(driver, "cast", [x], wide(x), target)
    if dtype.kind != "b":
        check(driver, "iota", [], np.arange(37), dtype, length=37)


def random_bits(driver, dtype):
    """The first known-answer vector of the Random123 library, cut short."""
    zero, expected = np.zeros((), np.uint64), np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C])
    check(driver, "random_bits", [zero, zero], expected, dtypes.uint32, length=3)


def indexing(driver, dtype):
    for x, axis in zip(views((7, 19), dtype), (0, 1, 0), strict=True):
        extent = x.shape[axis]
        indices = rng.integers(-extent, extent, x.shape, (np.int32, np.int64)[axis])
        check(
            driver, "gather", [x, indices], np.take_along_axis(x, indices, axis), dtype, axis=axis
        )
        check(
            driver,
            "take",
            [x, indices[0, :5] % 7],
            x.take(indices[0, :5] % 7, axis),
            dtype,
            axis=axis,
        )

        order, updates = np.argsort(rng.random(x.shape), axis), draw(x.shape, dtype)
        expected = x.copy()
        np.put_along_axis(expected, order, updates, axis)
        check(driver, "scatter", [x, order, updates], expected, dtype, axis=axis)
        if dtype.kind == "b":
            continue
        for chosen in (indices, np.broadcast_to(indices[:, :1], x.shape)):
            where = list(np.indices(x.shape))
            where[axis], expected = chosen, wide(x).copy()
            np.add.at(expected, tuple(where), wide(updates))
            check(driver, "scatter_add", [x, chosen, updates], expected, dtype, out=x, axis=axis)


def many_updates(driver, dtype):
    """Enough that the gpu variant sorts them: in two lines, and in one that columns share."""
    count = 4200
    for layout, shape in enumerate([(count, 2), (count, 5)] if dtype.kind != "b" else []):
        x, updates = views((70, shape[1]), dtype)[layout], views(shape, dtype, low=-1, high=2)[0]
        indices = rng.integers(-70, 70, (count, 2 - layout))
        indices[rng.random(indices.shape) < (0.5, 0.99)[layout]] = 0
        indices, expected = np.broadcast_to(indices, shape), wide(x).copy()
        np.add.at(expected, (indices, np.arange(shape[1])), wide(updates))
        check(driver, "scatter_add", [x, indices, updates], expected, dtype, axis=0)


def bad_indices(driver, dtype):
    x, indices = draw((5,), dtype), np.array([0, 5, -6, 2**40, -(2**63)])
    for op in ["gather", "scatter"] + ["scatter_add"] * (dtype.kind != "b"):
        with pytest.raises(Exception, match="out of range for an axis of 5"):
            driver.run(op, [x, indices, x][: 2 if op == "gather" else 3], x.copy(), axis=0)


def long_enough_to_split(driver):
    profile = driver.device.profile
    return 2 * profile.group * {"gpu": 8, "cpu": 2048}[profile.variant] + 5


def reductions(driver, dtype):
    long = long_enough_to_split(driver)
    calls = [(x, axes) for x in views((5, 3, 21), dtype) for axes in [(2,), (0,), (0, 2)]]
    calls += [(draw((long * driver.device.profile.width(4),), dtype, -1, 2), (0,))]
    for x, axes in calls:
        check(driver, "max", [x], wide(x).max(axes, keepdims=True), dtype, axes=axes)
        if dtype.kind != "b":
            check(driver, "sum", [x], wide(x).sum(axes, keepdims=True), dtype, axes=axes)
    for x, axis in [(views((9, 70), dtype)[i], i % 2) for i in range(3)] + [
        (draw((long,), dtype), 0)
    ]:
        check(driver, "argmin", [x], wide(x).argmin(axis, keepdims=True), dtypes.int64, axis=axis)
        if dtype.kind != "b":
            check(driver, "cumsum", [x], wide(x).cumsum(axis), dtype, axis=axis)
    if dtype.kind != "b":
        check(driver, "prod", [draw((3, 0), dtype)], np.ones((3, 1)), dtype, axes=(1,))


def products(driver, dtype):
    if dtype.kind == "b":
        return
    long = long_enough_to_split(driver) * driver.device.profile.width(4)
    shapes = [(67, 18, 5), (7, 131, 66), (1, 37, 21), (21, 37, 1), (1, long, 1), (5, 0, 6)]
    shapes += [(1, 3, 291)]
    for turn, (m, k, n) in enumerate(shapes):
        a, b = (views(s, dtype, low=-1, high=2)[turn % 3] for s in [(m, k), (k, n)])
        check(driver, "matmul", [a, b], wide(a) @ wide(b), dtype)
    for layout in range(2):  # aligned vectors along either axis, and terms in several shares
        a, b = (draw(s, dtype, -1, 2) for s in [(2, 12, 524), (2, 524, 8)])
        a, b = (x.swapaxes(1, 2).copy().swapaxes(1, 2) if layout else x for x in (a, b))
        larger = dataclasses.replace(driver.device.profile, compute_units=64)
        with mock.patch.object(driver.device, "profile", larger):  # which two tiles cannot fill
            check(driver, "matmul", [a, b], wide(a) @ wide(b), dtype)
    a, b = draw((2, 5, 3), dtype), np.broadcast_to(draw((6, 3), dtype).T, (2, 3, 6))
    check(driver, "matmul", [a, b], wide(a) @ wide(b), dtype, out=views((2, 5, 6), dtype)[2])
    for m, weight in zip((1, 9, 2), views((7, 70), dtype, low=-1, high=2), strict=True):
        a = draw((m, 7), dtype)
        check(driver, "matmul", [a, weight.view(Constant)], wide(a) @ wide(weight), dtype)


def layers(driver, dtype):
    for layout, m in enumerate((1, 7) if dtype in dtypes.FLOATS else ()):
        x, weight, bias = draw((m, 5), dtype), draw((5, 18), dtype), draw((18,), dtype)
        residual = views((m, 18), dtype)[2 - layout]
        y = wide(x) @ wide(weight) + wide(bias)
        expected = y / 2 * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) + wide(residual)
        for given in (weight, weight.view(Constant)):
            inputs = [x, given, bias, residual]
            check(driver, "linear", inputs, expected, dtype, exact=False, activation="gelu")
        second, residual = draw((18, 5), dtype, -1, 2), views((m, 5), dtype)[layout]
        expected = np.maximum(y, 0) @ wide(second) + wide(residual)
        inputs = [x, weight.view(Constant), bias, second, None, residual]
        check(driver, "feed_forward", inputs, expected, dtype, activation="relu")


def attention(driver, dtype):
    """The sizes pass one chunk in each direction, and the mask hides all of the first chunk."""
    sizes = [(18, 19, 3, 5), (1, 135, 18, 19), (2, 131, 2, 3), (1, 3, 130, 131), (5, 2, 130, 131)]
    sizes += [(5, 0, 2, 3), (1, 0, 2, 3), (5, 3, 0, 2), (5, 520, 2, 3), (1, 520, 2, 5)]
    for turn, (q, k, d, e) in enumerate(sizes if dtype in dtypes.FLOATS else ()):
        layout, causal, batch = (2, 0, 1, 0)[turn % 4], turn == 0, (2,) * (turn < 2)
        shapes = [(q, d), (k, d), (k, e), (q, e)]
        query, key, value, residual = (views(batch + s, dtype)[layout] for s in shapes)
        mask = draw((k,), dtype)
        mask[: 129 if k > 129 else 0] = -np.inf
        scores = wide(query) @ wide(key).swapaxes(-1, -2) / 16 + wide(mask)
        powers = np.exp(scores) * (np.tri(q, k) if causal else 1)
        expected = powers / powers.sum(-1, keepdims=True) @ wide(value) + wide(residual)
        inputs = [query, key, value, np.broadcast_to(mask, scores.shape), residual]
        out = views(expected.shape, dtype)[layout]
        keywords = {"scale": 1 / 16, "causal": causal}
        check(driver, "attention", inputs, expected, dtype, exact=False, out=out, **keywords)


def chains(driver, dtype):
    """Five operands in memory, a scalar, three dtypes, and an output that is an input."""
    a, b, c = views((3, 37), dtype)
    row = np.broadcast_to(draw((37,), np.dtype("int8")), a.shape)
    nodes = [
        ("less", (0, 1), dtypes.bool_),
        ("maximum", (1, 3), dtype),
        ("where", (4, 5, 0), dtype),
        ("cast", (6,), dtypes.float32),
        ("cast", (2,), dtypes.float32),
        ("subtract", (7, 8), dtypes.float32),
        ("exp", (9,), dtypes.float32),
        ("copy", (5,), dtype),
    ]
    larger = np.maximum(wide(b), dtype.type(1))
    chosen = np.where(a < b, larger, wide(a))
    powers = np.zeros(a.shape, np.float32)
    driver.run_graph([a, b, row, dtype.type(1)], nodes, {6: a, 10: powers, 11: c})
    np.testing.assert_array_equal(wide(a), chosen)
    np.testing.assert_array_equal(wide(c), larger)
    np.testing.assert_allclose(powers, np.exp(chosen.astype(float) - row), 1e-6)


def normalization(driver, dtype):
    for x in views((6, 37), dtype) if dtype in dtypes.FLOATS else ():
        for axis in (0, 1):
            powers = np.exp(wide(x))
            expected = powers / powers.sum(axis, keepdims=True)
            check(driver, "softmax", [x], expected, dtype, exact=False, axis=axis)
        weight, bias = draw((37,), dtype), draw((37,), dtype)
        centred = wide(x) - wide(x).mean(1, keepdims=True)
        y = centred / np.sqrt(centred.var(1, keepdims=True) + 0.25) * wide(weight) + wide(bias)
        check(driver, "layer_norm", [x, weight, bias], y, dtype, exact=False, out=x, epsilon=0.25)


def as_the_catalogue(driver, name, inputs, layout, **keywords):
    """Checks an op against its reference, and returns the shape of its result."""
    op, dtype = CATALOGUE[name], inputs[0].dtype
    (expected,) = op.evaluate(*inputs, **keywords)
    if expected.size:
        attributes = op.lower(inputs, keywords)[0].attributes
        out, exact = views(expected.shape, dtype)[layout], not name.startswith("avg")
        check(driver, name, inputs, expected, dtype, exact=exact, out=out, **attributes)
    return expected.shape


def near_the_catalogue(driver, name, inputs, layout, out=None, **keywords):
    """The same for an op whose result is rounded."""
    op = CATALOGUE[name]
    (expected,), attributes = (
        op.evaluate(*inputs, **keywords),
        op.lower(inputs, keywords)[0].attributes,
    )
    dtype = next(x.dtype for x in inputs if x is not None and x.dtype in dtypes.FLOATS)
    out = views(expected.shape, dtype)[layout] if out is None else out
    check(driver, name, inputs, expected, dtype, exact=False, out=out, **attributes)


def packed_weights(driver, dtype):
    """One row, a few, low and high tiles, and terms in several shares. Some rows are unaligned."""
    sizes = [(1, 288, 7), (3, 64, 2), (6, 32, 19), (67, 32, 5), (5, 544, 3), (5, 0, 3)]
    for turn, (m, k, n) in enumerate(sizes if dtype in dtypes.FLOATS else ()):
        layout, how = turn % 3, {"bits": 8 if turn in (1, 2) else 4, "group_size": 16 << turn % 2}
        weight = rng.integers(0, 256, (n, k * how["bits"] // 8 + turn % 2), np.uint8)[:, turn % 2 :]
        scales = views((n, k // how["group_size"]), dtype, low=-1, high=2)[layout]
        zero_points = [None, draw(scales.shape, np.dtype("uint8")), draw(scales.shape, dtype)][
            layout
        ]
        x, residual = (views(s, dtype, low=-1, high=2)[layout] for s in [(m, k), (m, n)])
        inputs = [x, weight, scales, zero_points, draw((n,), dtype), residual]
        single = dataclasses.replace(driver.device.profile, compute_units=64 if k > 500 else 1)
        with mock.patch.object(driver.device, "profile", single):
            near_the_catalogue(driver, "linear_nbits", inputs, layout, **how)
        if k:
            inputs = [weight, rng.integers(-n, n, 3), scales, zero_points]
            near_the_catalogue(driver, "take_nbits", inputs, layout, **how)
            inputs[1][1] = n
            with pytest.raises(Exception, match=f"out of range for an axis of {n}"):
                driver.run("take_nbits", inputs, np.zeros((3, k), dtype), axis=0, **how)


def grouped_attention(driver, dtype):
    """Steps and prompts against a cache, whose rows past a length are NaN. One entry is empty."""
    examples = [
        (1, 3, 520, [300, 0], {"causal": True, "window": 200}),
        (1, 5, 9, [12, 4], {"softcap": 2.5}),
        (1, 1, 520, [131], {}),
        (3, 2, 7, [7, 2], {"causal": True, "window": 2}),
        (18, 1, 140, [139], {"causal": True, "window": 130}),
        (5, 2, 6, None, {"causal": True}),
    ]
    for turn, (q, each, k, ends, keywords) in enumerate(examples if dtype in dtypes.FLOATS else ()):
        batch, heads = len(ends or [k]), 2 * each
        query = views((batch, q, heads, 5), dtype)[turn % 3]
        key, value = (draw((k, batch, 2, n), dtype).transpose(1, 2, 0, 3) for n in (5, 6))
        for entry, end in enumerate(ends or ()):
            key[entry, :, end:] = value[entry, :, end:] = np.nan
        mask = draw((batch, heads, q, k), dtype) if turn % 2 else None
        sinks = draw((heads,), dtype) if turn in (1, 2, 4) else None
        inputs = [query, key, value, ends and np.array(ends, np.int32), mask, sinks]
        near_the_catalogue(driver, "grouped_attention", inputs, turn % 3, scale=1 / 8, **keywords)


def decoder_parts(driver, dtype):
    for layout, x in enumerate(views((3, 2, 38), dtype) if dtype in dtypes.FLOATS else ()):
        shape, out = (3, 2, (38, 34, 6)[layout]), x if layout else None
        cos, sin = (np.broadcast_to(draw((3, 1, shape[2]), dtype), shape) for _ in range(2))
        for op, inputs, keywords in [
            ("rotary_embedding", [x, cos, sin], {"interleaved": layout == 1}),
            ("rms_norm", [x, draw((38,), dtype) if layout else None], {"epsilon": 0.25}),
            ("silu", [x], {}),
            ("atan2", [x, draw(x.shape, dtype)], {}),
        ]:
            near_the_catalogue(driver, op, inputs, layout, out, **keywords)


def sorting(driver, dtype):
    """Lines that share a block, and a line of three blocks. Most elements have equals."""
    long = 4 * max(driver.device.profile.group, 32) + 3
    calls = [*zip(views((5, 9), dtype), (0, 1, 1), strict=True), (draw((long, 2), dtype), 0)]
    for turn, (x, axis) in enumerate([*calls, (draw((3, 1), dtype), 1)]):
        if dtype in dtypes.FLOATS:
            for special in (np.nan, -np.nan, np.inf, -np.inf, -0.0):
                x[rng.random(x.shape) < 0.05] = special
        order, out = np.argsort(wide(x), axis, kind="stable"), views(x.shape, dtype)[turn % 3]
        check(driver, "argsort", [x], order, dtypes.int64, axis=axis)
        check(driver, "sort", [x], np.take_along_axis(x, order, axis), dtype, out=out, axis=axis)
        for largest, k in enumerate((x.shape[axis] * 2 // 3 or 1, min(x.shape[axis], 3))):
            how = {"axis": axis, "k": k, "largest": largest}
            (expected,) = CATALOGUE["top_k"].evaluate(x, **how)
            check(driver, "top_k", [x], expected, dtypes.int64, **how)


def convolutions(driver, dtype):
    examples = [
        ((2, 3, 5, 7), (7, 3, 3, 3), {"padding": 1}),
        ((1, 4, 7, 6), (4, 2, 3, 2), {"stride": (2, 3), "padding": (2, 0, 1, 3), "groups": 2}),
        ((1, 2, 6, 7), (3, 2, 2, 2), {"stride": 2, "dilation": (2, 3)}),
        ((1, 58, 3, 3), (2, 58, 3, 3), {}),  # enough terms to be split into shares
        ((2, 2, 4, 35), (4, 1, 2, 3), {"stride": (2, 1), "padding": 3, "dilation": 2, "groups": 2}),
        ((0, 2, 3, 3), (2, 2, 2, 2), {}),
        ((0, 2, 3, 3), (2, 1, 2, 2), {"groups": 2}),
    ]
    for turn, (shape, filters, keywords) in enumerate(examples if dtype in dtypes.FLOATS else ()):
        layout = turn % 3
        x, weight, bias = (views(s, dtype)[layout] for s in (shape, filters, filters[:1]))
        inputs = [x, weight, bias if turn != 2 else None]
        grad = views(as_the_catalogue(driver, "conv2d", inputs, layout, **keywords), dtype)[layout]
        for op, inputs, size in [
            ("conv2d_input_grad", [grad, weight], {"input_size": shape[2:]}),
            ("conv2d_weight_grad", [x, grad], {"kernel_size": filters[2:]}),
        ]:
            as_the_catalogue(driver, op, inputs, layout, **size, **keywords)


def pooling(driver, dtype):
    overlapping = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (2, 1, 1, 0)}
    for layout, x in enumerate(views((2, 2, 5, 35), dtype) if dtype in dtypes.FLOATS else ()):
        window = overlapping if layout else {"kernel_size": 2}
        keywords = {**window, "dilation": max(layout, 1)}
        grad = draw(as_the_catalogue(driver, "max_pool2d", [x], layout, **keywords), dtype)
        as_the_catalogue(driver, "max_pool2d_grad", [x, grad], layout, **keywords)
        keywords = {**window, "count_include_pad": layout == 1}
        grad = draw(as_the_catalogue(driver, "avg_pool2d", [x], layout, **keywords), dtype)
        as_the_catalogue(driver, "avg_pool2d_grad", [grad], layout, input_size=(5, 35), **keywords)


def large_windows(driver, dtype):
    """The gpu variant splits their taps into shares, of which the first lies on padding."""
    if dtype in dtypes.FLOATS:
        x = draw((1, 2, 60, 67), dtype, -1, 2)
        window = {"kernel_size": (65, 66), "stride": 1, "padding": (5, 0, 0, 0)}
        grad = draw(as_the_catalogue(driver, "max_pool2d", [x], 0, **window), dtype)
        as_the_catalogue(driver, "max_pool2d_grad", [x, grad], 0, **window)
        as_the_catalogue(driver, "avg_pool2d", [x], 0, **window)
        inputs = [x, draw((2, 1, 65, 66), dtype, -1, 2), draw((2,), dtype)]
        as_the_catalogue(driver, "conv2d", inputs, 0, padding=(5, 0, 0, 0), groups=2)


FAMILIES = [
    elementwise,
    movement,
    random_bits,
    indexing,
    many_updates,
    bad_indices,
    reductions,
    products,
    layers,
    attention,
    chains,
    normalization,
    packed_weights,
    grouped_attention,
    decoder_parts,
    sorting,
    convolutions,
    pooling,
    large_windows,
]


def report(variant, index_bits, jobs):
    """Calls each job with a driver. Prints the device, and the kernels that ran."""
    launched, launcher = set(), steps.launcher

    def recording(device, call, made):
        launched.update(step.kernel.function_name for step in made)
        return launcher(device, call, made)

    steps.launcher = recording
    driver = Driver(variant=variant, index_bits=index_bits)
    for job in jobs:
        job(driver)
    print(driver.device.found.name)
    print(*sorted(launched))


if __name__ == "__main__":
    chosen = map(np.dtype, sys.argv[3:])
    report(*sys.argv[1:3], [partial(family, dtype=d) for d in chosen for family in FAMILIES])
