"""Registers the plugin that PADDLE_TEST_PLUGIN names. The checks import paddle through this."""

import importlib
import os

import numpy as np

import device_sdk as sdk
from framework_core.bridges import paddle as bridge

NAME = bridge.register(os.environ["PADDLE_TEST_PLUGIN"])
paddle = importlib.import_module("paddle")
DEVICE = sdk.get_device(NAME)
#: The reference plugins must need no host. A new plugin has only a few kernels.
IS_COMPLETE = os.environ["DEVICE_SDK_FALLBACK"] == "error"
SAMPLED = os.environ.get("TEST_SAMPLE") == "1"


def on(place, function, *arguments):
    paddle.set_device(place)
    try:
        return function(*arguments)
    finally:
        paddle.set_device(NAME)


def paddle_fallbacks():
    return {op: n for op, n in DEVICE.fallback_counts().items() if op.startswith("paddle.")}


def assert_same(ours, theirs, tolerance=1e-4):
    assert len(ours) == len(theirs)
    for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert (a is None) == (b is None), position
        if a is not None:
            assert (a.dtype, a.shape) == (b.dtype, b.shape), position
            np.testing.assert_allclose(a, b, tolerance, tolerance / 10, err_msg=f"at {position}")
