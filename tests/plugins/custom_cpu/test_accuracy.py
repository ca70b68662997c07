"""The plugin's own numerical routines, far more densely than conformance samples them."""

import math

import ml_dtypes
import numpy as np
import pytest

import framework_core as fc
from framework_core import functional
from framework_core.core.tensor import ops

TINY = 2.0**-126


def every_float32(step):
    """Bit patterns at a fixed step, and the range where the functions bend at a finer one."""
    patterns = np.arange(0, 2**32, step, dtype=np.uint64).astype(np.uint32).view(np.float32)
    ends = [0.0, -0.0, np.inf, -np.inf, 88.72283, 88.72284, -103.972, -103.973]
    ranges = np.linspace(-12, 12, 200_001), np.linspace(-105, 90, 100_001), ends
    return np.concatenate([patterns, *(np.asarray(r, np.float32) for r in ranges)])


def libm(function, x):
    return np.fromiter(map(function, x.tolist()), np.float64, x.size)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x):
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def ulps(count, floor=0.0):
    def allowed(x, y):
        exponent = np.frexp(np.maximum(np.abs(y), TINY))[1]
        return count * np.ldexp(1.0, exponent - 24) + floor

    return allowed


def of_the_argument(count):
    return lambda x, y: count * 2.0**-23 * np.maximum(np.abs(x), TINY)


# These bounds are the manual's, and tighter than the catalogue's.
FUNCTIONS = {
    "exp": (fc.exp, np.exp, ulps(1.5)),
    "tanh": (fc.tanh, np.tanh, ulps(3)),
    "erf": (fc.erf, lambda x: libm(math.erf, x), ulps(2)),
    "sigmoid": (functional.sigmoid, sigmoid, ulps(3, TINY)),
    "gelu": (functional.gelu, lambda x: x / 2 * libm(math.erfc, -x / 2**0.5), of_the_argument(3)),
    "gelu_tanh": (functional.gelu_tanh, gelu_tanh, of_the_argument(2)),
    "silu": (ops.silu, lambda x: x * sigmoid(x), of_the_argument(2)),
    "asin": (fc.asin, np.arcsin, ulps(3)),
    "acos": (fc.acos, np.arccos, ulps(2)),
    "atan": (fc.atan, np.arctan, ulps(3)),
}


@pytest.mark.parametrize("step", [8191, pytest.param(251, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vectorised_functions_meet_their_bounds_over_the_whole_range(device, name, step):
    function, reference, allowed = FUNCTIONS[name]
    x = every_float32(step)
    actual = function(fc.asarray(x, device=device)).numpy()
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        expected = reference(wide)
        rounded = expected.astype(np.float32)
        finite = np.isfinite(rounded)
        excess = (np.abs(actual - expected) / allowed(wide, expected))[finite]
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert excess.max() <= 1, f"at {x[finite][excess.argmax()]!r}"


def test_atan2_meets_its_bound_in_every_quadrant_and_on_every_axis(device):
    ends = [0.0, 1e-45, 3e38, np.inf, np.nan]
    sizes = np.float32([*ends, *np.geomspace(1e-30, 1e30, 50), *np.linspace(0.1, 4, 200)])
    y, x = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    actual = fc.atan2(*(fc.asarray(a, device=device) for a in (y, x))).numpy()
    expected = np.arctan2(y.astype(np.float64), x)
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~known)
    np.testing.assert_array_equal(np.signbit(actual[known]), np.signbit(expected[known]))
    assert (np.abs(actual - expected) <= ulps(3)(x, expected))[known].all()


def assert_same_bits_but_for_nan(actual, expected):
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), nan)
    assert actual[~nan].tobytes() == expected[~nan].tobytes()


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_types_convert_exactly_at_every_value_and_every_tie(device, half):
    halves = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = np.append((wide[:-1] + np.diff(wide) / 2), np.float32(65520)).view(np.uint32)
        near = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
        x = np.concatenate([wide, near, every_float32(65521)])
        narrow = x.astype(half)
    assert_same_bits_but_for_nan(
        fc.astype(fc.asarray(halves, device=device), wide.dtype).numpy(), wide
    )
    assert_same_bits_but_for_nan(fc.astype(fc.asarray(x, device=device), half).numpy(), narrow)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 22,), 0), ((1 << 17, 32), 0), ((2, 1 << 21), 1)]
)
def test_long_sums_of_equal_terms_do_not_drift(device, shape, axis):
    x = fc.full(shape, 0.1, dtype=fc.float32, device=device)
    np.testing.assert_allclose(fc.mean(x, axis=axis).numpy(), 0.1, rtol=1e-6)
    last = np.take(fc.cumulative_sum(x, axis=axis).numpy(), -1, axis)
    np.testing.assert_allclose(last, 0.1 * shape[axis], rtol=1e-6)


def test_softmax_counts_many_terms_that_are_each_too_small_to_add(device):
    x = np.full(1 << 20, -17, np.float32)
    x[0] = 0
    largest = functional.softmax(fc.asarray(x, device=device))[0].item()
    assert largest == pytest.approx(1 / (1 + (x.size - 1) * math.exp(-17)), rel=3e-6)


@pytest.mark.parametrize(("m", "k"), [(40, 500), (3, 40_000)])
def test_products_of_equal_terms_do_not_drift(device, m, k):
    a, b = (np.random.default_rng(n).standard_normal((n, 1), np.float32) for n in (m, 64))
    left, right = (fc.asarray(x.repeat(k, 1), device=device) for x in (a, b))
    expected = k * a.astype(np.float64) @ b.T
    np.testing.assert_allclose((left @ right.T).numpy(), expected, rtol=36 * 2.0**-23)
