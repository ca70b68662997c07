"""A plugin whose one kernel is for the new op. With FORGET_EPSILON set, the kernel is wrong."""

import os

import numpy as np

from device_sdk.plugin import Accepts, Device, DeviceInfo, Executable, Kernel, Plugin

ACCEPTS = Accepts.STRIDES | Accepts.NEGATIVE_STRIDES | Accepts.OFFSETS


class Ram(Device):
    def allocate(self, size):
        return bytearray(size)

    def upload(self, dst, offset, src, on):
        dst[offset : offset + len(src)] = src

    def download(self, dst, src, offset, on):
        dst[:] = memoryview(src)[offset : offset + len(dst)]


def view(tensor, at):
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype, at.memory, at.offset, strides)


def prepare(device, call):
    epsilon = 0 if "FORGET_EPSILON" in os.environ else call.attributes["epsilon"]

    def launch(given):
        pairs = zip((*call.inputs, *call.outputs), (*given.inputs, *given.outputs), strict=True)
        x, gain, out = (view(t, at) for t, at in pairs)
        with np.errstate(all="ignore"):
            out[...] = gain * (x / np.sqrt(np.einsum("...i,...i", x, x)[..., None] + epsilon))

    return Executable(launch)


class Rows(Plugin):
    name = "rows"
    version = "1.0"
    device_class = Ram
    kernels = (Kernel("dsdk.unit_rows", prepare, accepts=ACCEPTS),)

    def discover(self, config):
        return [DeviceInfo("Host memory", max_allocation=2**32)]


plugin = Rows
