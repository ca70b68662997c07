"""The runtime's built-in functions, on which an element's neighbours must have no effect."""

import functools

import numpy as np
import pytest
from plugins.opencl_gpu.driver import Driver

from device_sdk import dtypes
from device_sdk.ops import CATALOGUE
from device_sdk.verify import compare

driver_for = functools.cache(Driver)

FUNCTIONS = (
    "pow",
    "remainder",
    "floor_divide",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sin",
    "cos",
    "tanh",
    "erf",
    "sigmoid",
    "gelu",
    "gelu_tanh",
    "silu",
    "asin",
    "acos",
    "atan",
    "atan2",
    "divide",
    "sqrt",
    "rsqrt",
    "floor",
    "ceil",
    "trunc",
    "round",
)


def mixture(rng, dtype, count=4099):
    """Special values, any bits, and ordinary numbers, side by side in each vector."""
    info = np.finfo(dtype)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.tiny, info.tiny / 8, info.max, 1e-20]
    bits = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    kinds = [rng.choice(special, count), np.where(np.isnan(bits), 1, bits)]
    kinds += [4 * rng.standard_normal(count), rng.integers(-9, 9, count)]
    return np.choose(rng.integers(0, 4, count), kinds).astype(dtype)


def test_a_short_vector_of_doubles_is_squared():
    a, b = np.array([0.5, 2, 3, 4]), np.full(4, 2.0)
    result = driver_for(variant="cpu").run("pow", [a, b], np.empty(4))
    np.testing.assert_allclose(result, [0.25, 4, 9, 16], 1e-14)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_right_whatever_lies_in_the_other_lanes(name, dtype):
    op, rng = CATALOGUE[name], np.random.default_rng(0)
    inputs = [mixture(rng, dtype) for _ in op.inputs]
    result = driver_for(variant="cpu").run(name, inputs, np.empty_like(inputs[0]))
    signature, _ = op.lower(inputs, {})
    assert compare.check(op, signature, inputs, [result], compare.NumericProfile()) is None


@pytest.mark.parametrize("name", ["remainder", "floor_divide"])
def test_a_tiny_divisor_gives_pythons_result(name):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(-2, 2, 999) * 2.0 ** rng.integers(-140, -122, 999) for _ in "ab")
    if name == "remainder":
        a[::3] *= 2.0**240
    a, b = a.astype(np.float32), b.astype(np.float32)
    result = driver_for(variant="cpu").run(name, [a, b], np.empty_like(a))
    np.testing.assert_array_equal(result, getattr(np, name)(a, b))
