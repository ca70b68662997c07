"""Float code around quantised tensors becomes integer kernels, and computes what NumPy does."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import interpreter

import framework_core as fc
from device_sdk import porting
from device_sdk.ops import CATALOGUE, PRIMITIVES
from framework_core.core.tensor import ops
from framework_core.graph import freeze

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (2, 3, 4), np.uint8)
W = RNG.integers(-128, 128, (4, 4), np.int8)
SCALES = RNG.uniform(0.001, 0.004, 4).astype(np.float32)
BIAS, RESIDUAL = (RNG.normal(size=shape).astype(np.float32) for shape in (4, X.shape))
STEP, ZERO = np.float32(0.02), np.uint8(120)
REAL_X, REAL_W = (X - 120.0) * STEP, W * SCALES.astype(float)
Y = REAL_X @ REAL_W


@pytest.fixture
def device(open_device, monkeypatch):
    monkeypatch.setattr("framework_core.graph.passes._dumper", lambda: lambda name, graph: None)
    return open_device(kernels=CATALOGUE)


def constant(x, like):
    tensor = fc.asarray(np.asarray(x), device=like.device)
    freeze(tensor)
    return tensor


def real(q, scale=STEP, zero=ZERO, axis=0):
    zero = None if zero is None else constant(zero, q)
    return ops.dequantize(q, constant(scale, q), zero, axis=axis)


def weight(like, values=W, axis=1):
    return real(constant(values, like), SCALES, None, axis)


def eight_bits(y, scale=STEP, zero=ZERO):
    return ops.quantize(y, constant(scale, y), constant(zero, y))


def rounded(y, scale=STEP, zero=ZERO):
    return np.clip(np.rint(y / scale) + zero, 0, 255)


def graph_of(function, device, expected, x=X):
    static, x = fc.to_static(function), fc.asarray(x, device=device)
    np.testing.assert_allclose(static(x).numpy(), expected, rtol=2e-5, atol=2e-5)
    return [op for op in static.graph(x) if op.definition]


def ops_of(*arguments):
    return " ".join(op.name.removeprefix("dsdk.") for op in graph_of(*arguments))


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


TAILS = {
    "nothing": (lambda y: y, Y),
    "bias": (lambda y: constant(BIAS, y) + y + 2, Y + BIAS + 2),
    "factors": (lambda y: (y + constant(BIAS, y)) * 3 / -8, (Y + BIAS) * 3 / -8),
    "gelu": (lambda y: y * 0.5 * (1 + ops.erf(y / math.sqrt(2))), gelu(Y)),
    "residual": (lambda y: ops.relu(y) + constant(RESIDUAL, y), np.maximum(Y, 0) + RESIDUAL),
    "by row": (lambda y: y + constant(RESIDUAL[..., :1], y), Y + RESIDUAL[..., :1]),
    "reshaped": (lambda y: eight_bits(fc.reshape(y, (4, 6))), rounded(Y).reshape(4, 6)),
    "relu": (lambda y: eight_bits(ops.relu(y)), rounded(np.maximum(Y, 0))),
    "covered relu": (
        lambda y: eight_bits(ops.clip(y + constant(RESIDUAL, y), 0, 6), zero=np.uint8(0)),
        rounded(np.clip(Y + RESIDUAL, 0, 6), zero=0),
    ),
}


@pytest.mark.parametrize("tail", TAILS)
def test_a_product_and_what_follows_it_are_one_kernel(device, tail):
    after, expected = TAILS[tail]
    assert ops_of(lambda x: after(real(x) @ weight(x)), device, expected) == "quantized_linear"


KEPT = {
    "add relu": (
        lambda y: ops.relu(y + constant(RESIDUAL, y)),
        np.maximum(Y + RESIDUAL, 0),
        "relu",
    ),
    "relu multiply": (lambda y: ops.relu(y) * -2, np.maximum(Y, 0) * -2, "multiply"),
    "second use": (lambda y: ops.relu(y) * y, np.maximum(Y, 0) * Y, "relu multiply"),
    "transposed": (lambda y: ops.relu(y.mT), np.maximum(Y, 0).swapaxes(1, 2), "relu"),
    "narrow clip": (
        lambda y: eight_bits(ops.clip(y, 0, 1), zero=np.uint8(0)),
        rounded(np.clip(Y, 0, 1), zero=0),
        "clip quantize",
    ),
}


@pytest.mark.parametrize("tail", KEPT)
def test_what_a_layer_cannot_do_stays_after_it(device, tail):
    after, expected, rest = KEPT[tail]
    names = ops_of(lambda x: after(real(x) @ weight(x)), device, expected)
    assert names == f"quantized_linear {rest}"


def test_a_weight_is_followed_through_a_transpose_and_its_axis_is_checked(device):
    assert ops_of(lambda x: real(x) @ weight(x, W.T, 0).T, device, Y) == "quantized_linear"
    by_row = REAL_X @ (W * SCALES[:, None])
    assert ops_of(lambda x: real(x) @ weight(x, W, 0), device, by_row) == "dequantize matmul"
    by_column = ((X - 120.0) * SCALES) @ REAL_W
    names = ops_of(lambda x: real(x, SCALES, ZERO, 2) @ weight(x), device, by_column)
    assert names == "dequantize matmul"


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.integers(0, 2),
    st.permutations(range(3)),
    st.sampled_from([np.s_[1], np.s_[:, 2], np.s_[..., 3], np.s_[0, ::-1], np.s_[3, :, 1:3], None]),
)
def test_any_view_of_a_weight_keeps_its_scales(device, axis, order, key):
    stored = np.random.default_rng(1).integers(-128, 128, (4, 4, 4), np.int8)

    def view(xp, w):
        w = xp.permute_dims(w, order)
        return xp.reshape(w, (4, 16)) if key is None else w[key]

    scaled = stored * np.moveaxis(SCALES[:, None, None], 0, axis)
    expected = REAL_X @ view(np, scaled)
    graph_of(lambda x: real(x) @ view(fc, weight(x, stored, axis)), device, expected)


def test_a_uint8_weight_around_128_becomes_int8(device):
    shifted, zeros = (W.astype(int) + 128).astype(np.uint8), np.full(4, 128, np.uint8)
    (op,) = graph_of(lambda x: real(x) @ real(constant(shifted, x), SCALES, zeros, 1), device, Y)
    assert (op.operands[1].data.host().tolist(), op.operands[3]) == (W.tolist(), None)


def test_dynamic_scales_reach_the_kernel_as_they_are(device):
    def f(x):
        q, scale, zero = ops.dynamic_quantize(x)
        sums = ops.integer_matmul(q, constant(W, x), zero, constant(np.zeros(4, np.int8), x))
        return fc.astype(sums, fc.float32) * (constant(SCALES, x) * scale) + constant(BIAS, x)

    x = X.astype(np.float32) - 100
    x.flat[:2] = -100, 155  # so that the scale is 1
    first, layer = graph_of(f, device, x @ REAL_W + BIAS, x)
    assert layer.operands[:5] == [
        first.results[0],
        layer.operands[1],
        first.results[2],
        None,
        first.results[1],
    ]


def test_stacks_of_matrices_are_multiplied_as_integers(device):
    expected = REAL_X @ REAL_X.swapaxes(1, 2)
    assert ops_of(lambda x: real(x) @ real(x).mT, device, expected) == "integer_matmul dequantize"


def test_a_convolution_takes_in_its_batch_norm(device):
    images, filters = X.reshape(2, 4, 3, 1), W.reshape(4, 4, 1, 1)
    variance = np.float32([1, 4, 9, 16])

    def f(x):
        y = ops.conv2d(real(x), weight(x, filters, 0), constant(BIAS, x))
        norm = (constant(p, x) for p in (BIAS * 2, variance, -BIAS, BIAS))
        return ops.relu(ops.batch_norm(y, *norm, epsilon=0.0))

    y = np.einsum("nchw,fc->nhwf", (images - 120.0) * STEP, W * SCALES[:, None]) + BIAS
    expected = np.maximum((y - BIAS * 2) / np.sqrt(variance) * -BIAS + BIAS, 0)
    assert ops_of(f, device, np.moveaxis(expected, 3, 1), images) == "quantized_conv2d"


@pytest.mark.parametrize("axis", [0, 1])
def test_an_embedding_table_stays_in_8_bits(device, axis):
    ids = np.array([[3, 0], [-1, 1]])
    expected = (W * np.expand_dims(SCALES, 1 - axis))[ids]
    *_, take, last = graph_of(lambda x: ops.take(weight(x, W, axis), x), device, expected, ids)
    assert (take.operands[0].layout.dtype, last.name) == (fc.int8, "dsdk.dequantize")


def test_a_round_trip_goes_only_on_the_same_grid(device):
    assert ops_of(lambda x: eight_bits(fc.reshape(real(x), -1)), device, X.reshape(-1)) == ""
    assert ops_of(lambda x: eight_bits(real(x).mT), device, X.swapaxes(1, 2)) == "copy"
    names = ops_of(lambda x: eight_bits(real(x), zero=ZERO - 1), device, np.maximum(X, 1) - 1)
    assert names == "dequantize quantize"


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        ((), "dequantize linear"),
        (("integer_matmul",), "integer_matmul dequantize add"),
        (("quantized_linear",), "quantized_linear"),
    ],
)
def test_the_graph_uses_the_integer_kernels_that_a_device_has(open_device, kernels, expected):
    device = open_device(kernels=[*PRIMITIVES, *kernels])
    names = ops_of(lambda x: ops.linear(real(x), weight(x), constant(BIAS, x)), device, Y + BIAS)
    assert names == expected


@pytest.mark.parametrize(("steps", "is_sound"), [(1, True), (2, False)])
def test_compare_follows_a_near_tie_through_a_compiled_graph(
    open_device, monkeypatch, steps, is_sound
):
    compute = interpreter.compute

    def shifted(call, inputs):
        results = compute(call, inputs)
        return [results[0] + steps] if call.op == "dsdk.quantized_linear" else results

    def f(x):  # 5 * 0.1 / 0.2
        product = real(x, np.float32(0.1), None) @ real(
            constant(np.int8([[1]]), x), np.float32(1), None
        )
        return real(eight_bits(product, np.float32(0.2)))

    monkeypatch.setattr(interpreter, "compute", shifted)
    x = fc.asarray(np.int8([[5]]), device=open_device(interpreter.Interpreter()))
    outcome = contextlib.nullcontext() if is_sound else pytest.raises(porting.MismatchError)
    with outcome, porting.compare(folder=None):
        fc.to_static(f)(x)
