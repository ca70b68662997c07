"""Registers the plugin that the first argument names, and joins the job."""

import contextlib
import importlib
import sys

import numpy as np

import device_sdk as sdk
from framework_core.bridges import paddle as bridge

NAME = bridge.register(sys.argv[1])
paddle = importlib.import_module("paddle")
dist = paddle.distributed
dist.init_parallel_env()
RANK, SIZE, PLACE = dist.get_rank(), dist.get_world_size(), paddle.get_device()
DEVICE = sdk.get_device(PLACE)
STEPS = 20


@contextlib.contextmanager
def on_cpu():
    """Where the expected values come from: Paddle's own kernels, in one process."""
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(PLACE)


def equal(actual, expected, message=""):
    assert actual.place.is_custom_place(), actual.place
    np.testing.assert_array_equal(actual.numpy(), expected, message)


def values(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / shape[0] ** 0.5


def assert_follows(losses, expected, group=None):
    """The mean over the ranks of `group`, each of which has had its share of the batch."""
    every = []
    dist.all_gather(every, paddle.to_tensor(np.array(losses, np.float32)), group)
    difference = np.abs(np.mean([x.numpy() for x in every], 0) - expected).max()
    print(f"largest difference in loss: {difference:.1e}")
    assert len(losses) == STEPS
    assert expected[-1] < 0.7 * expected[0], expected
    assert difference < 1e-4, (losses, expected)
