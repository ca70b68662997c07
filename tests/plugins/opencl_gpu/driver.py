"""Runs the plugin's kernels without the host, so that each buffer is exactly as large as its
operand, and Oclgrind sees any access past it."""

import logging
from pathlib import Path

import numpy as np
import pyopencl as cl
from device_sdk_opencl_gpu import OpenCLPlugin
from numpy.lib.array_utils import byte_bounds

from device_sdk.plugin import Call, Config, Graph, Launch, Node, Operand, Submission, Tensor
from device_sdk.runtime.options import cache_dir

ABSENT = Operand(None, 0, None)


class Constant(np.ndarray):
    """An array that the driver places once, and flags as constant."""


class Compilation:
    def __init__(self):
        self.fractions, self.binaries = [], []
        self.progress, self.store = self.fractions.append, self.binaries.append


class LoggingHost:
    def log(self, level, message):
        logging.getLogger(__name__).log(level, message)


class Driver:
    def __init__(self, cache: Path | None = None, **options: str):
        config = Config(options, cache or cache_dir("opencl_gpu"))
        self.plugin = OpenCLPlugin()
        self.plugin.host = LoggingHost()
        self.plugin.discover(config)
        self.device = self.plugin.open(0, config)
        self.stream = self.device.create_stream()
        self.on = Submission(self.stream, 0)
        self._constants = {}

    def prepare(self, op, inputs, out, **attributes):
        """An input is an array with any strides, a NumPy scalar for a host scalar, or None.

        `out` is an array, or a tuple of them.
        """
        outputs = tuple(_tensor(x, x.shape) for x in _several(out))
        tensors = tuple(None if x is None else _tensor(x, outputs[0].shape) for x in inputs)
        call = Call(f"dsdk.{op}", tensors, outputs, attributes)
        (kernel,) = (kernel for kernel in self.plugin.kernels if kernel.op == call.op)
        return kernel.prepare(self.device, call)

    def queue(self, op, inputs, out, stream=None, correlation_id=0, **attributes):
        """Returns the output's operand, or a tuple of them."""
        on = Submission(stream or self.stream, correlation_id)
        executable = self.prepare(op, inputs, out, **attributes)
        targets = [self.place(x, on) for x in _several(out)]
        operands = [targets[0] if x is _several(out)[0] else self.place(x, on) for x in inputs]
        size = executable.workspace_size
        workspace = Operand(self.device.allocate(size), 0, None) if size else ABSENT
        executable.launch(Launch(on.stream, correlation_id, operands, targets, workspace))
        return tuple(targets) if isinstance(out, tuple) else targets[0]

    def run(self, op, inputs, out, **attributes):
        """Overwrites all that `out` spans, gaps included, with what the device then holds."""
        targets = self.queue(op, inputs, _several(out), **attributes)
        for x, target in zip(_several(out), targets, strict=True):
            if x.size:
                self.device.download(_span(x).data, target.memory, 0, self.on)
        assert self.stream.wait(600)
        return out

    def run_graph(self, inputs, nodes, outputs):
        """`nodes` holds (op, values, dtype), and `outputs` maps values to arrays to overwrite."""
        graph = graph_of(inputs, nodes, outputs)
        executable = self.plugin.compiler.compile(self.device, graph, Compilation())
        placed = {id(x): self.place(x, self.on) for x in (*inputs, *outputs.values())}
        operands = ([placed[id(x)] for x in arrays] for arrays in (inputs, outputs.values()))
        executable.launch(Launch(self.stream, 0, *operands, ABSENT))
        for out in outputs.values():
            self.device.download(_span(out).data, placed[id(out)].memory, 0, self.on)
        assert self.stream.wait(600)

    def place(self, x, on):
        if isinstance(x, Constant):
            if id(x) not in self._constants:
                self._constants[id(x)] = x, self.place(np.asarray(x), on)
            return self._constants[id(x)][1]
        if isinstance(x, np.generic):
            return Operand(None, 0, x.tobytes())
        if x is None or x.size == 0:
            return ABSENT
        span = _span(x)
        memory = cl.Buffer(self.device.context, cl.mem_flags.READ_WRITE, span.size)
        self.device.upload(memory, 0, span.copy().data, on)
        return Operand(memory, x.ctypes.data - span.ctypes.data, None)


def graph_of(inputs, nodes, outputs):
    shape = next(iter(outputs.values())).shape
    values, made = [_tensor(x, shape) for x in inputs], []
    for op, operands, dtype in nodes:
        number = len(values)
        values.append(_tensor(outputs.get(number, np.empty(shape, dtype)), shape))
        call = Call(f"dsdk.{op}", tuple(values[i] for i in operands), (values[-1],), {})
        made.append(Node(call, tuple(operands), (number,), (0,) * len(operands)))
    positions = {id(x): i for i, x in enumerate(inputs)}
    return Graph(
        nodes=tuple(made),
        inputs=tuple(values[: len(inputs)]),
        outputs=tuple(values[i] for i in outputs),
        results=tuple(outputs),
        aliases=tuple(positions.get(id(out)) for out in outputs.values()),
        constants=(None,) * len(inputs),
    )


def _several(out):
    return out if isinstance(out, tuple) else (out,)


def _tensor(x, shape):
    if isinstance(x, np.generic):
        return Tensor(x.dtype, shape, (0,) * len(shape), x.itemsize, is_scalar=True)
    strides = tuple(s // x.itemsize for s in x.strides)
    return Tensor(x.dtype, x.shape, strides, x.itemsize, is_constant=isinstance(x, Constant))


def _span(x):
    """The bytes from the view's lowest address to its highest."""
    owner = x
    while owner.base is not None:
        owner = owner.base
    low, high = (bound - owner.ctypes.data for bound in byte_bounds(x))
    return owner.ravel(order="K").view(np.uint8)[low:high]
