import numpy as np
import pytest

import framework_core as fc
from device_sdk import OutOfRangeError
from framework_core.lowering import indexing


def test_the_gradient_of_a_take_adds_halves_up_in_float32():
    """In float16, 2048 + 1 is 2048."""
    g, indices = fc.ones((3000, 1), dtype=fc.float16), fc.zeros(3000, dtype=fc.int64)
    assert indexing.take_grad(g, indices, (2, 1), 0).tolist() == [[3000], [0]]


def test_positions_from_int32_coordinates_do_not_overflow():
    x = fc.broadcast_to(fc.zeros(()), (2**16, 2**16))
    _, positions = indexing.flattened_nd(x, fc.asarray(np.int32([[-1, 5]])))
    assert positions.tolist() == [(2**16 - 1) * 2**16 + 5]


def test_a_bad_coordinate_does_not_land_on_another_element():
    with pytest.raises(OutOfRangeError):
        indexing.gather_nd(fc.zeros((3, 4)), fc.asarray([[0, 4]])).numpy()


def test_a_negative_index_can_be_refused():
    with pytest.raises(OutOfRangeError, match="must not be negative"):
        fc.take(fc.zeros(3), indexing.nonnegative(fc.asarray([0, -1]), 3)).numpy()
