import numpy as np
import pytest

import framework_core as fc
from framework_core.lowering.reductions import top_k


@pytest.mark.parametrize(("largest", "expected"), [(False, [2, 1, 0]), (True, [0, 0, 0])])
def test_the_top_one_counts_nan_as_the_largest_value(largest, expected):
    x = np.float32([[np.nan, 2, 1, 1], [np.nan, np.inf, np.nan, np.inf], [np.nan] * 4])
    values, indices = top_k(fc.asarray(x), 1, -1, largest=largest)
    assert indices[:, 0].tolist() == expected
    np.testing.assert_array_equal(values[:, 0].numpy(), np.sort(x)[:, -1 if largest else 0])
