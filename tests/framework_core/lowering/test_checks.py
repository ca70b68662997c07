import pytest

import framework_core as fc
from device_sdk import OutOfRangeError
from device_sdk.host.ops import Check
from framework_core.lowering.checks import guarded


@pytest.mark.parametrize("check", Check)
def test_what_is_made_from_a_bad_value_raises_the_reason(check):
    x = fc.asarray([1.0, -2.0])
    assert guarded(x, x != 0, check).tolist() == [1, -2]
    with pytest.raises(OutOfRangeError, match=check.value):
        (guarded(x, x > 0, check) + 1).numpy()
