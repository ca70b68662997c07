"""sort, argsort and top_k across their methods, against Python's own stable sort."""

import math

import numpy as np
import pytest

import framework_core as fc
from framework_core.core.tensor import ops


def lines(length, dtype):
    """One with many ties, one over the whole range, and two that are in order already."""
    rng = np.random.default_rng(length)
    anything = rng.integers(0, 256, length * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    ties = rng.integers(-3, 4, length).astype(dtype)
    if np.dtype(dtype).kind == "f":
        ties[::3] = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0], len(ties[::3]))
    return np.stack([ties, anything, np.sort(anything), np.sort(anything)[::-1]])


def order_of(line, descending=False):
    keys = [(math.isnan(x), 0 if math.isnan(x) else x) for x in line.tolist()]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("length", [11, 200, 2500])
def test_every_method_is_stable_and_puts_nan_last(create_plugin, length, dtype):
    values = lines(length, dtype)
    x = fc.asarray(values.T.copy(), device=create_plugin(threads=3).device(0))
    up, down = (np.array([order_of(line, way) for line in values]) for way in (False, True))
    np.testing.assert_array_equal(ops.argsort(x, axis=0).numpy().T, up)
    assert ops.sort(x, axis=0).numpy().T.tobytes() == np.take_along_axis(values, up, 1).tobytes()
    for k in (1, 9, length // 17, length):
        for largest, order in ((False, up), (True, down)):
            found = ops.top_k(x, k=k, axis=0, largest=largest)
            np.testing.assert_array_equal(found.numpy().T, order[:, :k])
