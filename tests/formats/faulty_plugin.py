"""A simulated device whose reports fill every list: one kernel is wrong, and one declines."""

import runpy
from pathlib import Path

import numpy as np

from device_sdk import UnsupportedError
from device_sdk.plugin import Executable, Kernel, Op

RamPlugin = runpy.run_path(Path(__file__).parents[2] / "examples" / "memory_plugin.py")["plugin"]


def kernel(function):
    def prepare(device, call):
        (x,) = call.inputs
        if x.dtype != np.float32:
            raise UnsupportedError("only float32")

        def launch(launch):
            source, target = (
                np.frombuffer(each.memory, x.dtype, x.size)
                for each in (*launch.inputs, *launch.outputs)
            )
            target[...] = function(source)

        return Executable(launch)

    return prepare


def negative_with_a_flaw(x):
    """Wrong in one element, half way along."""
    return np.where(np.arange(x.size) == x.size // 2, x, -x)


def decline(device, call):
    raise UnsupportedError("not yet")


class FaultyPlugin(RamPlugin):
    ops = (Op("ram.twice", "x -> out", decomposition="add(x, x)"),)
    kernels = (
        Kernel("dsdk.negative", kernel(negative_with_a_flaw)),
        Kernel("dsdk.abs", kernel(np.abs)),
        Kernel("dsdk.floor", decline),
    )


plugin = FaultyPlugin
