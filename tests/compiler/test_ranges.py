"""The range of an op's results holds whatever its reference gives."""

import numpy as np
import pytest

from device_sdk import dtypes
from device_sdk.compiler import ranges
from device_sdk.ops import CATALOGUE
from device_sdk.ops.sampling import VALUES, Draw


def within(rng, x):
    """Other values with the same range, among them its ends and zero."""
    if x.dtype == bool or not x.size or not np.isfinite(x).all():
        return x
    low, high = x.min(), x.max()
    choices = np.array([low, high, max(low, min(high, x.dtype.type(0))), *x.flat[:3]], x.dtype)
    return np.asarray(rng.choice(choices[: rng.integers(1, len(choices) + 1)], x.shape))


@pytest.mark.parametrize("op", CATALOGUE.values(), ids=CATALOGUE)
def test_results_lie_within_their_ranges(op):
    rng = np.random.default_rng(0)
    for dtype in set(op.dtypes) & {dtypes.float32, dtypes.float16, dtypes.int64, dtypes.uint32}:
        for turn, values in enumerate(VALUES * 2):
            operands, keywords = op.sample(Draw([turn], "small", values, turn), dtype)
            signature, inputs = op.lower(
                [x if x is None else np.asarray(x) for x in operands], keywords
            )
            given = [None if x is None else ranges.of_values(x) for x in inputs]
            found = ranges.formula_of(op, signature)(given)
            others = [x if x is None else within(rng, x) for x in inputs]
            for arrays in (
                (inputs, others) if op.kind == "primitive" or op.elementwise else [inputs]
            ):
                results = op.compute(arrays, signature.attributes)
                for claimed, exact, out in zip(found, results, signature.outputs, strict=True):
                    if claimed and exact.size:
                        actual = ranges.of_values(dtypes.convert(exact, out.dtype))
                        assert actual, (dtype, values, given)
                        assert claimed[0] <= actual[0] <= actual[1] <= claimed[1], (dtype, given)
