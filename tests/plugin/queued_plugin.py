"""A plugin that uses all of the Python API: two devices whose streams are threads."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from device_sdk import UnsupportedError
from device_sdk import plugin as sdk


class ThreadEvent(sdk.Event):
    def __init__(self, future):
        self.future = future  # its result is the stream's failure at that point, or None

    def wait(self, timeout):
        if not wait([self.future], timeout).done:
            return False
        if self.future.result():
            raise sdk.QueuedError(*self.future.result())
        return True


class ThreadStream(sdk.Stream):
    def __init__(self):
        self.worker = ThreadPoolExecutor(1)
        self.failure = None
        self.last = self.worker.submit(lambda: None)

    def submit(self, work, correlation_id):
        def run():
            try:
                work()
            except Exception as error:
                self.failure = self.failure or (error, correlation_id)
            return self.failure

        self.last = self.worker.submit(run)

    def record(self):
        return ThreadEvent(self.last)

    def wait(self, timeout):
        if not wait([self.last], timeout).done:
            return False
        failure, self.failure = self.failure, None
        if failure:
            self.last = self.worker.submit(lambda: None)
            self.last.result()
            raise sdk.QueuedError(*failure)
        return True

    def order_after(self, event):
        def inherit():
            failure = event.future.result()
            self.failure = self.failure or failure

        self.submit(inherit, 0)

    def close(self):
        self.worker.shutdown()


def aligned(size):
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size]


def queue_copy(dst, src, on):
    on.stream.submit(lambda: np.copyto(dst, src), on.correlation_id)


class QueuedDevice(sdk.Device[np.ndarray]):
    def create_stream(self):
        return ThreadStream()

    def allocate(self, size):
        return aligned(size)

    def upload(self, dst, offset, src, on):
        queue_copy(dst[offset : offset + len(src)], np.asarray(src), on)

    def download(self, dst, src, offset, on):
        queue_copy(np.asarray(dst), src[offset : offset + len(dst)], on)

    def copy(self, dst, dst_offset, src, src_offset, size, on):
        queue_copy(dst[dst_offset:][:size], src[src_offset:][:size], on)

    def copy_peer(self, dst, dst_offset, peer, src, src_offset, size, on):
        assert isinstance(peer, QueuedDevice)
        self.copy(dst, dst_offset, src, src_offset, size, on)

    def fill(self, dst, offset, value, size, on):
        queue_copy(dst[offset:][:size], np.uint8(value), on)

    def allocate_pinned(self, size):
        return aligned(size).data

    def map(self, memory):
        return memory.data

    def import_memory(self, host):
        return np.asarray(host)

    def statistics(self):
        return 2**31, 2**32


def view(tensor, operand):
    if tensor.is_scalar:
        return np.frombuffer(operand.scalar, tensor.dtype)[0]
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype, operand.memory, operand.offset, strides)


def kernel(op, function):
    """`function(*inputs, **attributes)` computes the result, which passes through the workspace."""

    def prepare(device, call):
        (out,) = call.outputs
        if out.dtype not in (np.float32, np.int32):
            raise UnsupportedError(f"{out.dtype} is not supported")

        def launch(launch):
            inputs = [view(*pair) for pair in zip(call.inputs, launch.inputs, strict=True)]
            scratch = np.ndarray(out.shape, out.dtype, *launch.workspace[:2])

            def work():
                with np.errstate(all="ignore"):
                    scratch[...] = function(*inputs, **call.attributes)
                view(out, launch.outputs[0])[...] = scratch

            launch.stream.submit(work, launch.correlation_id)

        return sdk.Executable(launch, workspace_size=out.size * out.dtype.itemsize)

    accepts = ~(sdk.Accepts.EMPTY | sdk.Accepts.BAD_INDICES)
    return sdk.Kernel(f"dsdk.{op}", prepare, accepts=accepts)


class QueuedPlugin(sdk.Plugin):
    name = "queued"
    version = "1.0"
    device_class = QueuedDevice
    kernels = (
        kernel("copy", lambda x: x),
        kernel("subtract", np.subtract),
        kernel("max", lambda x, axes: x.max(axes, keepdims=True)),
    )

    def discover(self, config):
        info = sdk.DeviceInfo("Threads", alignment=64, max_allocation=2**32)
        return [info, info]


plugin = QueuedPlugin
