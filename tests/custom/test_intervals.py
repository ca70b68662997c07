"""An op's interval holds its result for every operand within the operands' intervals."""

import numpy as np
import pytest

from device_sdk import dtypes
from device_sdk.custom.intervals import Intervals
from device_sdk.ops import CATALOGUE

CASES = [
    (name, dtype)
    for name, op in CATALOGUE.items()
    for dtype in ("float32", "int8")
    if op.elementwise and np.dtype(dtype) in op.dtypes and name != "where"
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_an_elementwise_op_stays_within_its_interval(name, dtype):
    op, rng, o = CATALOGUE[name], np.random.default_rng(0), Intervals({}, 0, 1)
    keywords = {"dtype": np.dtype("uint8" if dtype == "int8" else bool)} if name == "cast" else {}
    # For each operand, 200 sets of 40 values in ascending order.
    shape, spread = (len(op.inputs), 200, 40), 40 if dtype == "int8" else 2
    values = rng.normal(0, spread, (*shape[:2], 1)) + rng.normal(0, spread / 8, shape)
    values = np.sort(np.clip(values, -128, 127).astype(dtype))
    held = [o.hold(np.dtype(dtype), x[:, 20], x[:, 0], x[:, -1]) for x in values]
    with np.errstate(all="ignore"):
        interval = o.interval_of(getattr(o, name)(*held, **keywords))
    results = dtypes.widen(op.evaluate(*rng.permuted(values, axis=-1), **keywords)[0]).T
    inside = (interval.low <= results) & (results <= interval.high)
    assert np.all(inside | interval.wild | (np.isnan(results) & np.isnan(interval.exact)))


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_the_interval_of_gelu_reaches_its_minimum_and_no_further(name):
    o = Intervals({}, 0, 1)
    x = o.hold(dtypes.float32, *np.array([[-1.5], [-2.0], [-0.1]]))
    assert o.interval_of(getattr(o, name)(x)).low == pytest.approx(-0.17, abs=1e-4)


def test_a_sum_that_may_wrap_may_be_anything():
    o = Intervals({}, 0, 1)
    low, high = np.array([[60, 60], [1, 2]]), np.array([[70, 70], [3, 4]])
    interval = o.interval_of(o.sum(o.hold(np.dtype("int8"), low, low, high), axes=1))
    assert (interval.low.tolist(), interval.high.tolist()) == ([-128, 3], [127, 7])


def test_a_power_of_minus_zero_has_either_sign_if_the_exponent_may_be_odd():
    o = Intervals({}, 0, 1)
    zero = np.array([-0.0])
    exponent = o.hold(dtypes.float32, *np.array([[-1 + 1e-12], [-1 - 1e-7], [-1 + 1e-7]]))
    with np.errstate(all="ignore"):
        interval = o.interval_of(o.pow(o.hold(dtypes.float32, zero, zero, zero), exponent))
    assert interval.wild.all() or interval.low == -np.inf
