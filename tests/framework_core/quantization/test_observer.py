import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from framework_core.quantization.observer import Observer


def observed(values, percentile, pieces=1):
    observer = Observer("x", percentile)
    for piece in np.array_split(values, pieces):
        observer.add(piece)
    return observer.range()


@given(st.integers(0, 999), st.sampled_from([75, 90, 99, 99.9, 100]), st.integers(-25, 25))
def test_a_percentile_is_numpys_to_within_a_bin(seed, percentile, exponent):
    rng = np.random.default_rng(seed)
    values = ((rng.standard_t(3, 2001) + rng.normal()) * 10.0**exponent).astype(np.float32)
    low, high = observed(values, percentile, pieces=1 + seed % 7)
    # The kept values nearest to either end, to within the one that rounding the rank may move.
    ordered, cut = np.sort(values), round(2000 * (100 - percentile) / 100)
    for end, kept in ((-low, -ordered), (high, ordered[::-1])):
        assert max(kept[cut + 1], 0) <= end <= max(kept[cut], 0) * (1 + 2**-7)


def test_min_max_is_exact_and_includes_zero():
    assert observed(np.float32([3, -1.25, 7.5]), None, pieces=4) == (-1.25, 7.5)
    assert observed(np.float32([3, 7.5]), None) == (0, 7.5)
    assert observed(np.float32([-3, -7.5]), 100) == (-7.5, 0)


def test_a_sparse_tensor_is_not_clipped_to_nothing():
    assert observed(np.float32([0] * 999 + [4]), 99) == (0, 4)
