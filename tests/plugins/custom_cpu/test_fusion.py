"""Elementwise nodes become one launch, whose results are those of their kernels, bit for bit."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.layouts import LAYOUTS, place, whole_numbers

import framework_core as fc
from device_sdk import dtypes
from device_sdk.compiler.planner import Builder
from device_sdk.ops import CATALOGUE
from device_sdk.ops.values import Scalar, Value
from framework_core.core.tensor import Tensor, ops


def eager(name, *operands, out=None, **keywords):
    return getattr(ops, name)(*operands, out=out, **keywords)


def fused(function, *arguments):
    """The results of `function(op, *arguments)` as one program, and its number of launches."""
    device = arguments[0].device
    builder = Builder(device, arguments, captured=True)

    def emit(name, *operands, out=None, **keywords):
        given = [x if isinstance(x, Value | Scalar) else Scalar(type(x), -1, x) for x in operands]
        return builder.emit(CATALOGUE[name], given, keywords, [out] if out else [])[0]

    plan = builder.finish(function(emit, *builder.arguments))
    results = plan.program.replay(device, Tensor, arguments)
    return [results] if isinstance(results, Tensor) else list(results or ()), len(plan.steps)


def chain(op, a, b):
    return [op("subtract", op("multiply", op("exp", op("add", op("multiply", a, b), a)), b), a)]


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1025,), (300_001,), (3, 1, 70_000)])
def test_a_chain_is_one_launch(device, shape):
    a, b = np.random.default_rng(0).random((2, *shape), np.float32)
    (y,), launches = fused(chain, *(fc.asarray(x, device=device) for x in (a, b)))
    assert launches == 1
    np.testing.assert_allclose(y.numpy(), np.exp(a * b + a) * b - a, rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("middle", [None, "relu", "abs"])
@pytest.mark.parametrize("scales", [(0.5, 2, 2), (0.1, 0.3, 0.2), (0.0171, 0.0523, 0.0377)])
def test_a_quantized_sum_is_one_launch_that_rounds_each_step(device, dtype, middle, scales):
    def add(op, a, b, *grids):
        total = op("add", op("dequantize", a, *grids[:2]), op("dequantize", b, *grids[2:4]))
        return [op("quantize", op(middle, total) if middle else total, *grids[4:])]

    a, b = (np.indices((257, 257)).reshape(2, -1) % 256).astype(dtype)
    scales, zeros = np.float32(scales), np.array([30, 101, 77], dtype)
    grids = [x for pair in zip(scales, zeros, strict=True) for x in pair]
    (y,), launches = fused(add, *(fc.asarray(x, device=device) for x in (a, b, *grids)))
    total = (np.float32(a) - 30) * scales[0] + (np.float32(b) - 101) * scales[1]
    total = {None: total, "relu": np.maximum(total, 0), "abs": abs(total)}[middle]
    levels = np.clip(np.rint(total / scales[2]) + 77, np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert launches == 1
    np.testing.assert_array_equal(y.numpy(), levels)


def test_each_node_rounds_to_its_dtype(device):
    def there_and_back(op, x, step):
        return [op("subtract", op("add", x, step), step)]

    x = np.arange(100, dtype=np.float16) / 8
    (y,), launches = fused(there_and_back, fc.asarray(x, device=device), 2048.0)
    assert launches == 1
    np.testing.assert_array_equal(y.numpy(), x + np.float16(2048) - np.float16(2048))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_update_in_place_is_one_launch_that_reads_the_old_values(device, layout):
    def step(op, weight, velocity, gradient, rate):
        new = op("add", op("multiply", velocity, 0.5), gradient, out=velocity)
        op("subtract", weight, op("multiply", new, rate), out=weight)
        return []

    def swap(op, a, b):
        old = op("copy", a)
        op("copy", b, out=a)
        op("copy", old, out=b)
        return []

    w, v, g = (whole_numbers((130, 700), seed=seed) for seed in range(3))
    weight, velocity = place(w, layout, device), place(v, "rows", device)
    assert fused(step, weight, velocity, place(g, layout, device), 0.25)[1] == 1
    assert fused(swap, weight, velocity)[1] == 1
    np.testing.assert_array_equal(weight.numpy(), v / 2 + g)
    np.testing.assert_array_equal(velocity.numpy(), w - (v / 2 + g) / 4)


def test_a_graph_past_the_limits_is_split(device):
    def many_live_values(op, x):
        terms = [x]
        for _ in range(300):
            terms.append(op("add", terms[-1], x))
        total = x
        for number, term in enumerate(terms):
            total = op("add", op("add", total, term), float(number))
        return [total]

    x = whole_numbers((3000,), np.float64)
    (y,), launches = fused(many_live_values, fc.asarray(x, device=device))
    assert 1 < launches < 60
    np.testing.assert_array_equal(y.numpy(), x * (1 + 301 * 302 // 2) + 300 * 301 // 2)


DTYPES = [d for d in (*dtypes.NUMBERS, dtypes.bool_) if d not in dtypes.COMPLEX]
NAMES = ["add", "multiply", "maximum", "less", "where", "cast", "copy", "tanh", "clip", "literal"]
POSITIONS = st.integers(0, 50)
NODES = st.tuples(st.sampled_from(NAMES), POSITIONS, POSITIONS, st.sampled_from(DTYPES))
PARTS = [np.s_[...], np.s_[::-1], np.s_[:1], np.s_[:, :1], np.s_[..., :1], np.s_[0, 0]]


def random_graph(nodes, kept):
    def function(op, *values):
        values = list(values)
        for name, first, second, dtype in nodes:
            a, b = values[-1 - first % len(values)], values[-1 - second % len(values)]
            if name == "cast":  # a negative float has no unsigned value
                y = op("cast", op("maximum", op("cast", a, dtype=dtypes.float32), 0), dtype=dtype)
            elif name == "where":
                y = op("where", op("not_equal", a, 1), a, b)
            elif name == "literal":
                y = op("multiply", a, 0.3)
            else:
                a, b = op("cast", a, dtype=dtype), op("cast", b, dtype=dtype)
                a = op("add", a, 0) if dtype == dtypes.bool_ else a
                y = op(name, *(a, b, 2)[: len(CATALOGUE[name].inputs)])
            values.append(y)
        return values[-min(kept, len(nodes)) :]

    return function


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.sampled_from([(2, 3, 5), (3, 37, 41), (2, 2, 1100), (1, 700, 3)]),
    inputs=st.lists(st.tuples(*map(st.sampled_from, (DTYPES, LAYOUTS, PARTS))), max_size=3),
    nodes=st.lists(NODES, min_size=2, max_size=12),
    kept=st.integers(1, 4),
)
def test_random_graphs_match_the_kernels(device, shape, inputs, nodes, kept):
    arguments = [fc.asarray(whole_numbers(shape) / 3, device=device)]
    for seed, (dtype, layout, part) in enumerate(inputs):
        values = abs(whole_numbers(shape, seed=seed + 1)).astype(dtype)
        arguments.append(place(values, layout, device)[part])
    function = random_graph(nodes, kept)
    results, _ = fused(function, *arguments)
    for actual, expected in zip(results, function(eager, *arguments), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.numpy().tobytes() == expected.numpy().tobytes()
