"""DEVICE_SDK_VALIDATE names a kernel that breaks its contract under a real program."""

import numpy as np
import pytest
from support import building
from support.faults import FAULTS

import device_sdk as sdk
import framework_core as fc
from device_sdk.compiler import dispatch
from framework_core.core.tensor import ops


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_VALIDATE", "1")
    dispatch.clear_cache()
    yield
    dispatch.clear_cache()


def test_a_sound_plugin_gives_the_same_answers():
    values = np.arange(24, dtype=np.int32).reshape(4, 6) - 1
    x = fc.asarray(values)
    for array in (x, values):
        array[::-1, 1::2] *= array[0, :3] - 3
        array += array
    np.testing.assert_array_equal(x.numpy(), values)
    # Results whose bytes are those of the poison are no alarm.
    assert fc.full(5, -1, dtype=fc.int32).tolist() == [-1] * 5
    assert fc.full(5, 0xA5, dtype=fc.uint8).tolist() == [0xA5] * 5
    np.testing.assert_array_equal(fc.nonzero(x > 4)[1].numpy(), np.nonzero(values > 4)[1])
    assert (x[:, :0] @ x[:0]).tolist() == [[0] * 6] * 4


@pytest.mark.parametrize(
    ("fault", "program", "text"),
    [
        ("partial tile dropped", lambda x: x @ x.T, r"matmul\(.*did not write out\[0, 16\]"),
        ("vector loop overruns", lambda x: x[:, 0] < 0, "less.*past the end of out"),
        ("cast rounds its source in place", lambda x: fc.astype(x, fc.float16), "its input x"),
        ("true stored as all ones", lambda x: x < 0, "neither 0 nor 1"),
        ("output taken as dense", lambda x: ops.relu(x[:, :2], out=x[:, 1::2]), "between the"),
    ],
)
def test_a_broken_contract_is_named(spy, tmp_path, fault, program, text):
    edits = next(each.edits for each in FAULTS if each.name == fault)
    device = spy(building.build_specimen(tmp_path, edits)).create().device()
    values = np.random.default_rng(0).standard_normal((17, 5)).astype(np.float32)
    x = fc.asarray(values, device=device)
    with pytest.raises(sdk.DeviceError, match=f"specimen:0: validation: .*{text}"):
        program(x)
    np.testing.assert_array_equal(x.numpy(), values)
