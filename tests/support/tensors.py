"""Compares tensors with NumPy's results."""

import numpy as np

import framework_core as fc
from device_sdk import dtypes


def assert_same(actual, expected, rtol=0.0, atol=0.0):
    """A tensor, or a tuple of them, has NumPy's shape, dtype and values."""
    if isinstance(expected, tuple | list):
        assert isinstance(actual, tuple)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, rtol, atol)
        return
    expected = np.asarray(expected)
    assert isinstance(actual, fc.Tensor)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    got, wanted = dtypes.widen(actual.numpy()), dtypes.widen(expected)
    if expected.dtype in dtypes.INEXACT:
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(got, wanted)


def counting(*shape, dtype="int64"):
    """An array in which every element differs."""
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
