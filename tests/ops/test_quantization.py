"""The 8-bit ops' references, against worked values and plain integer loops."""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import interpreter

import device_sdk as sdk
from device_sdk.conformance import cases
from device_sdk.conformance.cases import kernels
from device_sdk.conformance.harness.kernel_tests import KernelTest
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.ops import CATALOGUE, PRIMITIVES
from device_sdk.ops.sampling import Draw
from device_sdk.verify import compare
from device_sdk.verify.compare import NumericProfile

f32, i8, u8 = (lambda x, dtype=dtype: np.array(x, dtype) for dtype in ("f4", "i1", "u1"))


def run(name, *operands, **keywords):
    results = CATALOGUE[name].evaluate(*operands, **keywords)
    return results[0].tolist() if len(results) == 1 else [x.tolist() for x in results]


def test_ties_go_to_even_before_the_zero_point_is_added():
    x = f32([0.5, 1.5, 2.5, -0.5, -1.5, -2.5])
    assert run("quantize", x, f32(1)) == [0, 2, 2, 0, -2, -2]
    assert run("quantize", x, f32(1), u8(3)) == [3, 5, 5, 3, 1, 1]


def test_the_whole_range_is_used_and_nan_becomes_the_zero_point():
    x = f32([-128, -1e30, -np.inf, 127.4, np.inf, np.nan])
    assert run("quantize", x, f32(1)) == [-128, -128, -128, 127, 127, 0]
    assert run("quantize", x, f32(1), u8(200)) == [72, 0, 0, 255, 255, 200]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(-140, 140), st.floats(2.0**-20, 64, width=32), st.integers(-128, 127))
def test_quantize_rounds_the_float32_quotient(steps, scale, zero):
    x = f32((steps + 0.5) * scale)
    quotient = Fraction(float(x / f32(scale)))  # Python rounds a fraction's ties to even
    assert run("quantize", x, f32(scale), i8(zero)) == min(max(round(quotient) + zero, -128), 127)


def test_parameters_go_along_the_axis():
    x, scale, zero = f32([[8, 8], [16, 16]]), f32([1, 4]), i8([0, -1])
    assert run("quantize", x, scale, zero, axis=0) == [[8, 8], [3, 3]]
    assert run("quantize", x, scale, zero, axis=-1) == [[8, 1], [16, 3]]
    assert run("dequantize", i8([[8, 1], [16, 3]]), scale, zero, axis=1) == x.tolist()


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([-51, 0, 459], [[0, 26, 255], 2, 26]),  # both 25.5 and 229.5 are ties
        ([255, 510], [[128, 255], 2, 0]),
        ([-510], [[0], 2, 255]),
        ([0, 0], [[0, 0], 1, 0]),
        ([1e-40], [[0], 1, 0]),
        ([], [[], 1, 0]),
        ([1, -np.inf], [[0, 0], np.inf, 0]),
        ([1, np.nan, np.inf], [[0, 0, 0], np.nan, 0]),
    ],
)
def test_dynamic_quantize(x, expected):
    np.testing.assert_equal(run("dynamic_quantize", f32(x)), expected)


def test_sums_are_exact_past_float32_and_wrap_past_int32():
    for k in (1001, 40_001):
        (row,) = run("integer_matmul", u8([[255] * k]), i8([[-128]] * k), None, i8(127))
        assert row == [(-255 * 255 * k + 2**31) % 2**32 - 2**31]


@pytest.mark.parametrize("seed", range(6))
def test_integer_conv2d_pads_with_the_zero_point(seed):
    op = CATALOGUE["integer_conv2d"]
    (x, w, x_zero, w_zero), keywords = op.sample(Draw([seed], "small", "plain", seed), u8(0).dtype)
    (actual,) = op.evaluate(x, w, x_zero, w_zero, **keywords)
    (top, left, bottom, right), (dy, dx) = keywords["padding"], keywords["dilation"]
    origin = 0 if x_zero is None else int(x_zero)
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=origin)
    zeros = np.broadcast_to(0 if w_zero is None else w_zero, len(w))
    for n, f, row, column in np.ndindex(actual.shape):
        first = f // (len(w) // keywords["groups"]) * w.shape[1]
        y0, x0 = row * keywords["stride"][0], column * keywords["stride"][1]
        under = padded[n, first:, y0::dy, x0::dx][tuple(map(slice, w.shape[1:]))]
        terms = (under.astype(int) - origin) * (w[f].astype(int) - int(zeros[f]))
        assert actual[n, f, row, column] == terms.sum()


def test_a_layer_scales_adds_activates_and_requantizes_in_that_order():
    factors = u8([[3, 5]]), i8([[1, -4], [2, 1]]), u8(1), i8([0, 1])  # the sums are 10 and -10
    rest = f32(0.5), f32([1, 2]), f32([1, 3]), f32([[-1, 7]])
    assert run("quantized_linear", *factors, *rest) == [[5, 0]]
    assert run("quantized_linear", *factors, *rest, activation="relu") == [[5, 7]]
    assert run("quantized_linear", *factors, *rest, f32(2), u8(1), activation="relu") == [[3, 5]]


@pytest.mark.parametrize(
    ("scale", "total", "accepted"), [(1, 5, [2]), (0.1, 5, [2, 3]), (0.1, 4, [2])]
)
def test_only_an_inexact_tie_may_go_either_way(scale, total, accepted):
    op = CATALOGUE["quantized_linear"]
    scales = f32(scale), f32(1), None, None, f32(2 * scale), i8(0)
    signature, inputs = op.lower([i8([[total]]), i8([[1]]), None, None, *scales], {})
    judged = {
        n: compare.check(op, signature, inputs, [i8([[n]])], NumericProfile()) for n in (2, 3, 4)
    }
    assert [n for n, mismatch in judged.items() if mismatch is None] == accepted


ONE, MATRIX = f32(1), i8([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [
        ("quantize", (np.ones(2), ONE), "x must be float32, not float64"),
        ("quantize", (f32([1, 2]), f32([1, 2, 3])), r"scale must have one element, or be \[2\]"),
        ("quantize", (ONE, ONE, ONE), "zero_point must be int8 or uint8"),
        ("dequantize", (MATRIX, ONE, u8(0)), "zero_point must be int8, not uint8"),
        ("dequantize", (np.ones(2, "i4"), ONE, np.zeros((), "i4")), "int32 takes no zero_point"),
        ("integer_matmul", (MATRIX, f32(MATRIX)), "b must be int8 or uint8"),
        ("integer_matmul", (MATRIX, MATRIX, i8([1, 2])), "a_zero must have one element"),
        ("integer_matmul", (MATRIX, MATRIX[:1]), "inner extents 2 and 1"),
        ("integer_conv2d", (MATRIX, MATRIX), r"x must be \[batch"),
        ("quantized_linear", (MATRIX, MATRIX), "x_scale is missing"),
        ("quantized_linear", (MATRIX, MATRIX, None, None, ONE, ONE, None, None, ONE), "together"),
    ],
)
def test_a_bad_call_is_refused(name, operands, message):
    with pytest.raises(sdk.Error, match=message):
        run(name, *operands)


def verdicts(device, name):
    for case in cases.select([name], quick=True)[:4]:
        context = SimpleNamespace(device=device, case=case, entropy=lambda: [0])
        context.profile = lambda op, dtype: NumericProfile()
        try:
            yield kernels.run(context, KernelTest(kernels.params_of(context), device)).failure
        except CaseUnsupported as declined:
            yield str(declined)


@pytest.mark.parametrize("wrong", ["divide", "round"])
def test_a_divide_within_its_bound_does_not_fail_the_decomposition(open_device, monkeypatch, wrong):
    compute = interpreter.compute

    def inexact(call, inputs):
        if call.op != f"dsdk.{wrong}":
            return compute(call, inputs)
        with np.errstate(all="ignore"):
            return [inputs[0] * (1 / inputs[1]) if wrong == "divide" else np.floor(inputs[0] + 0.5)]

    monkeypatch.setattr(interpreter, "compute", inexact)
    found = list(filter(None, verdicts(open_device(kernels=PRIMITIVES), "quantize")))
    assert found
    assert all(("correctly rounded divide" in str(each)) == (wrong == "divide") for each in found)
