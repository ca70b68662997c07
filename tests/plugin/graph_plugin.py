"""A simulated device with no kernel: a graph compiler, a custom op and a profiler, in NumPy."""

import json
import time

import numpy as np

from device_sdk import UnsupportedError
from device_sdk import plugin as sdk

FUNCTIONS = {
    "dsdk.copy": lambda x: x,
    "dsdk.add": np.add,
    "dsdk.multiply": np.multiply,
    "dsdk.max": lambda x, axes: x.max(axes, keepdims=True),
    "graphs.scaled": lambda x, factor: x * np.float32(factor),
}


class TimedDevice(sdk.Device[np.ndarray]):
    def __init__(self):
        self.capacity, self.records, self.dropped = None, [], 0

    def timed(self, kind, on, work):
        start = self.read_clock()
        work()
        if self.capacity is None:
            return
        if len(self.records) < self.capacity:
            end = self.read_clock()
            self.records.append(sdk.TraceRecord(kind, start, end, correlation_id=on.correlation_id))
        else:
            self.dropped += 1

    def allocate(self, size):
        return np.empty(size, np.uint8)

    def upload(self, dst, offset, src, on):
        self.timed(sdk.TraceKind.COPY, on, lambda: np.copyto(dst[offset:][: len(src)], src))

    def download(self, dst, src, offset, on):
        target = np.asarray(dst)
        self.timed(sdk.TraceKind.COPY, on, lambda: np.copyto(target, src[offset:][: len(dst)]))

    def start_profiling(self, capacity):
        self.capacity, self.records, self.dropped = capacity, [], 0

    def stop_profiling(self):
        self.capacity = None

    def collect_records(self):
        answer = self.records, self.dropped
        self.records, self.dropped = [], 0
        return answer

    def read_clock(self):
        return time.perf_counter_ns() // 4


def view(tensor, memory, offset, scalar=None):
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype, scalar or memory, offset, strides)


class NumPyCompiler(sdk.Compiler):
    """Its binary is the list of the nodes' ops."""

    accepts = sdk.Accepts.STRIDES | sdk.Accepts.OFFSETS

    def claim(self, device, call):
        if call.op not in FUNCTIONS or call.outputs[0].dtype != np.float32:
            raise UnsupportedError("only a few ops of float32 are compiled")
        return 0

    def compile(self, device, graph, compilation):
        binary = json.dumps([node.call.op for node in graph.nodes]).encode()
        compilation.store(binary)
        compilation.progress(1)
        return NumPyCompiler.load(self, device, graph, binary)

    def load(self, device, graph, binary):
        functions = [FUNCTIONS[op] for op in json.loads(binary)]

        def run(given):
            values = [view(t, *x) for t, x in zip(graph.inputs, given.inputs, strict=True)]
            for node, function in zip(graph.nodes, functions, strict=True):
                reads = zip(node.call.inputs, node.inputs, node.offsets, strict=True)
                inputs = [
                    values[i] if t == graph.values[i] and not at else view(t, values[i], at)
                    for t, i, at in reads
                ]
                with np.errstate(all="ignore"):
                    values.append(np.array(function(*inputs, **node.call.attributes), order="C"))
            for tensor, x, value in zip(graph.outputs, given.outputs, graph.results, strict=True):
                view(tensor, *x)[...] = values[value]

        return sdk.Executable(lambda on: device.timed(sdk.TraceKind.KERNEL, on, lambda: run(on)))


class GraphPlugin(sdk.Plugin):
    name = "graphs"
    version = "1.0"
    device_class = TimedDevice
    compiler = NumPyCompiler()
    ops = (
        sdk.Op(
            "graphs.scaled", "x, factor=2.0 -> out", reference=lambda x, factor: x * factor, ulps=2
        ),
    )
    patterns = (sdk.Pattern("add(x, x)", "graphs.scaled(x, factor=2.0)"),)

    def discover(self, config):
        return [sdk.DeviceInfo("NumPy", type=sdk.DeviceType.SIMULATED, max_allocation=2**32)]


plugin = GraphPlugin
