"""Intermediate values that would overflow or be rounded, boundaries, and refused values."""

import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models

from device_sdk import OutOfRangeError
from framework_core.onnx import backend, load


def run(kind, inputs, opset=22, outputs=1, **attributes):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    node = onnx.helper.make_node(kind, names, [f"y{i}" for i in range(outputs)], **attributes)
    return backend.run_node(node, [x for x in inputs if x is not None], opset_version=opset)


def half(value, *shape):
    return np.full(shape or np.shape(value), value, np.float16)


HUNDREDS, LABELS = half(100, 2, 64), np.zeros(9000, np.int64)
HALVES = {
    "alpha": ("Gemm", [HUNDREDS, HUNDREDS.T], {"alpha": 1 / 64}, 10000),
    "beta": ("Gemm", [HUNDREDS, HUNDREDS.T, half(1, 2)], {"beta": -639000.0}, 1000),
    "matrix": ("Gemm", [half(256, 2, 1), half(256, 1, 2), half(-65504, 2, 2)], {}, 32),
    "chain": ("Einsum", [half(512, 1), half(512, 1), half(1 / 512, 1)], {"equation": "i,i,i"}, 512),
    "sums": ("Einsum", [half(1024, 64), half(1 / 64, 1)], {"equation": "i,j->"}, 1024),
    "mean": ("Mean", [half(60000, 9)] * 3, {}, 60000),
    "sum": ("Sum", [half(60000, 9), half(60000, 9), half(-60000, 9)], {}, 60000),
    "squares": ("ReduceSumSquare", [half(2**-13, 4096)], {}, 2**-14),
    "variance": ("MeanVarianceNormalization", [half([[[[900, 300]]]])], {}, [[[[1, -1]]]]),
    "likelihood": ("NegativeLogLikelihoodLoss", [half(-10, 9000, 2), LABELS], {}, 10),
    "entropy": ("SoftmaxCrossEntropyLoss", [half([0, 20], 9000, 2), LABELS], {}, 20),
    "elu": ("Elu", [half(-1e-4, 9)], {}, -1e-4),
    "slope": ("LeakyRelu", [half(-1e4, 9)], {"alpha": 1e-8}, -1e-4),
    "layer": (
        "LayerNormalization",
        [half([[[3, 0], [0, 0]]]), half(4e4, 2, 2), half(-4e4, 2, 2)],
        {"axis": 1},
        [[[4e4 * (3**0.5 - 1), -63094], [-63094, -63094]]],
    ),
    "instance": (
        "InstanceNormalization",
        [half([[[3, 0, 0, 0]]]), half(4e4, 1), half(-4e4, 1)],
        {},
        [[[4e4 * (3**0.5 - 1), -63094, -63094, -63094]]],
    ),
    "scatter": ("ScatterElements", [half(0, 1), LABELS, half(1, 9000)], {"reduction": "add"}, 9000),
    "attention": ("Attention", [HUNDREDS[None, None]] * 3, {"opset": 23}, 100),
    "transposed": ("ConvTranspose", [*[half(300, 1, 1, 1)] * 2, half(-6e4, 1)], {}, 30000),
    "pool": ("AveragePool", [half(60000, 1, 1, 4, 4)], {"kernel_shape": [3, 3]}, 60000),
}


@pytest.mark.parametrize("name", HALVES)
def test_float16_is_rounded_only_at_the_end(name):
    kind, inputs, attributes, expected = HALVES[name]
    (result,) = run(kind, inputs, **attributes)
    assert result.dtype == np.float16
    np.testing.assert_allclose(result.astype(float), np.broadcast_to(expected, result.shape), 2e-3)


def test_a_recurrent_state_is_not_rounded_between_steps():
    weights = half(1, 1, 1, 1)
    _, last = run(
        "RNN",
        [half(1, 30, 1, 1), weights, weights, None, None, half(2048, 1, 1, 1)],
        outputs=2,
        hidden_size=1,
        activations=["Relu"],
    )
    assert (last.dtype, last.item()) == (np.float16, 2078)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_an_integer_mean_does_not_overflow(dtype):
    top = int(np.iinfo(dtype).max)
    x = np.array([top, top - 4], dtype)
    assert run("ReduceMean", [x])[0].tolist() == [top - 2]
    scattered = run("ScatterElements", [x, np.array([0]), x[1:]], 29, reduction="mean")
    assert scattered[0].tolist() == [top - 2, top - 4]


def test_means_and_products_are_right_at_every_length():
    model = load(models.parsed("(int32[n] x) => (int32 y) { y = ReduceMean<keepdims=0>(x) }"))
    product = load(models.parsed("(float[n] x) => (float y) { y = ReduceProd<keepdims=0>(x) }"))
    for n in (2, 4, 6, 8, 10, 12, 600):
        assert model.run({"x": 2 * 10**9 + 2 * np.arange(n, dtype="i4")})["y"].item() == 2e9 + n - 1
        x = np.float32([1.9 * 2.0**100, 2.0**-100 / 1.9] * (n // 2))
        assert product.run({"x": x})["y"].item() == pytest.approx(1, rel=1e-4)


POSITIONS = {
    "asymmetric": lambda i, s: i / s,
    "half_pixel": lambda i, s: (2 * i + 1 - s) / (2 * s),
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - Fraction(1, 2)),
    "round_prefer_ceil": lambda x: math.floor(x + Fraction(1, 2)),
}


@given(
    st.integers(1, 150),
    st.fractions(Fraction(1, 10), 4, max_denominator=100),
    st.sampled_from(list(POSITIONS)),
    st.sampled_from(list(ROUNDINGS)),
    st.booleans(),
)
def test_nearest_resize_follows_the_formula_exactly(n, scale, position, rounding, by_size):
    m = math.floor(n * scale)
    given = [None, np.array([m])] if by_size else [np.float32([float(scale)])]
    modes = {"coordinate_transformation_mode": position, "nearest_mode": rounding}
    (result,) = run("Resize", [np.arange(n, dtype="f4"), None, *given], **modes)
    assert len(result) == m or (not by_size and len(result) + 1 == n * scale)
    scale, m = Fraction(m, n) if by_size else scale, len(result)
    pixels = (ROUNDINGS[rounding](POSITIONS[position](i, scale)) for i in range(m))
    assert result.tolist() == [min(max(pixel, 0), n - 1) for pixel in pixels]


@pytest.mark.parametrize(
    ("n", "scale", "size"),
    [
        (10, 0.7, 7),  # as PyTorch and ONNX Runtime
        (90, 0.7, 62),  # as PyTorch and ONNX's evaluator
        (90, 2.6, 233),  # as ONNX Runtime and the evaluator
    ],
)
def test_a_scaled_size_on_a_boundary_is_that_of_most_runtimes(n, scale, size):
    assert len(run("Resize", [np.zeros(n, "f4"), None, np.float32([scale])])[0]) == size


def test_upsample_and_a_cropped_edge_are_exact():
    x = np.arange(10, dtype="f4")
    assert run("Upsample", [x, np.float32([1.2])], 9)[0].tolist()[5:8] == [4, 5, 5]
    how = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1.0}
    inputs = [x[:6], np.float32([0.2, 1.2]), None, np.array([6])]
    assert run("Resize", inputs, **how)[0].tolist() == [1, 2, 3, 4, 5, -1]


def test_mean_variance_normalization_does_not_cancel():
    (result,) = run("MeanVarianceNormalization", [np.float32([[[[9999.5, 10000.5]]]])])
    assert result.ravel().tolist() == [-1, 1]


def test_shrink_keeps_a_fractional_bias_for_integers():
    assert run("Shrink", [np.int32([5, -5, 1])], bias=1.5, lambd=1.5)[0].tolist() == [3, -3, 0]


def test_bernoulli_gives_one_with_the_given_probability():
    (result,) = run("Bernoulli", [np.repeat(np.float32([[0], [0.1], [1]]), 4000, 1)], seed=1.0)
    assert result.mean(1).tolist() == [0, pytest.approx(0.1, abs=0.02), 1]


def test_a_uniform_range_may_be_wider_than_float16():
    how = {"dtype": onnx.TensorProto.FLOAT16, "low": -6e4, "high": 6e4, "seed": 1.0}
    (result,) = run("RandomUniform", [], shape=[999], **how)
    assert -6e4 <= result.min() < -5e4 < 5e4 < result.max() <= 6e4


STEPS, ONE = np.ones((3, 1, 1), "f4"), np.ones((1, 1, 1), "f4")
REFUSED = {
    "Div": ([np.int32([4, 5]), np.int32([1, 0])], {}, "divided by zero"),
    "Mod": ([np.uint8([4, 5]), np.uint8(0)], {"fmod": 1}, "divided by zero"),
    "ReverseSequence": ([STEPS, np.int64([-1])], {}, "length"),
    "RNN": ([STEPS, ONE, ONE, None, np.int32([4])], {"hidden_size": 1}, "length"),
    "MaxUnpool": ([ONE, np.int64([[[-1]]])], {"kernel_shape": [2]}, "negative"),
    "TensorScatter": ([STEPS[None], ONE[None], np.int64([-1])], {"opset": 24}, "negative"),
    "Bernoulli": ([np.float32([0.5, 1.5])], {}, "probability"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_value_for_which_there_is_no_result_is_refused(kind):
    inputs, attributes, reason = REFUSED[kind]
    with pytest.raises(OutOfRangeError, match=reason):
        run(kind, [x if x is None else np.asarray(x) for x in inputs], **attributes)


@pytest.mark.parametrize("device", ["custom_cpu", "opencl_gpu"])
def test_a_zero_divisor_is_refused_in_a_model_that_has_run_before(device):
    model = load(models.parsed("(int32[2] x) => (int32[2] y) { y = Div(x, x) }"), device)
    assert model.run({"x": [3, -4]})["y"].tolist() == [1, 1]
    with pytest.raises(OutOfRangeError, match="divided by zero"):
        model.run({"x": [3, 0]})["y"].tolist()
