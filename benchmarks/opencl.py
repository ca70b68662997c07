"""opencl_gpu against CLBlast, tinygrad and bare pyopencl, all on one OpenCL device.

It needs CLBlast's library (apt install libclblast1), and tinygrad needs clang.
"""

import ctypes
import os
from pathlib import Path

import numpy as np
import pyopencl as cl
from harness import race, report
from peers import minilm, session, tokens

import framework_core as fc
import framework_core.onnx
from framework_core.core.tensor import op

CALLS = 5000
rng = np.random.default_rng(0)


class Bare:
    """pyopencl on the device that opencl_gpu:0 is."""

    def __init__(self, device):
        devices = [d for platform in cl.get_platforms() for d in platform.get_devices()]
        self.device = next(d for d in devices if device.info.name.startswith(d.name.strip()))
        self.context = cl.Context([self.device])
        self.queue = cl.CommandQueue(self.context)
        source = Path(__file__).with_name("bare.cl").read_text()
        self.add = cl.Kernel(cl.Program(self.context, source).build(), "add")

    def buffers(self, *arrays):
        return [cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in arrays]

    def read(self, buffer, like):
        result = np.empty_like(like)
        cl.enqueue_copy(self.queue, result, buffer)
        return result


def clblast_product(bare, a, b):
    sgemm = ctypes.CDLL("libclblast.so.1").CLBlastSgemm
    size, handle, number = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_float
    matrix = [handle, size, size]
    sgemm.argtypes = [
        *[ctypes.c_int] * 3,
        *[size] * 3,
        number,
        *matrix * 2,
        number,
        *matrix,
        handle,
        handle,
    ]
    row_major, as_is, n = 101, 111, len(a)
    buffers, queue = bare.buffers(a, b, a), handle(bare.queue.int_ptr)

    def run():
        left, right, out = ((buffer.int_ptr, 0, n) for buffer in buffers)
        shape = (row_major, as_is, as_is, n, n, n)
        if status := sgemm(*shape, 1, *left, *right, 0, *out, ctypes.byref(queue), None):
            raise RuntimeError(f"CLBlast failed with {status}")
        bare.queue.finish()

    run()
    return run, bare.read(buffers[2], a)


def tinygrad_product(a, b):
    from tinygrad import Device, Tensor, TinyJit

    operands, product = (
        [Tensor(x).realize() for x in (a, b)],
        TinyJit(lambda x, y: (x @ y).realize()),
    )

    def run():
        result = product(*operands)
        Device["CL"].synchronize()
        return result

    run(), run()  # the JIT replays from the third call on
    return run, run().numpy()


def matmul(device, bare):
    a, b = rng.standard_normal((2, 1024, 1024), np.float32)
    x, y = (fc.asarray(matrix, device=device) for matrix in (a, b))
    contenders = {
        "opencl_gpu": (lambda: (x @ y, device.synchronize()), (x @ y).numpy()),
        "CLBlast": clblast_product(bare, a, b),
        "tinygrad": tinygrad_product(a, b),
    }
    expected = a @ b
    for _, result in contenders.values():
        np.testing.assert_allclose(result, expected, atol=1e-3)
    timings = race({name: run for name, (run, _) in contenders.items()})
    report("float32 matmul of 1024", timings, rate_at_least=2)
    rates = (f"{name} {2 * 1024**3 / t.median / 1e9:.0f}" for name, t in timings.items())
    print(f"    GFLOP/s: {', '.join(rates)}")


def whole_model(device):
    from tinygrad import Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    feed, runner = tokens(1, 128), OnnxRunner(minilm())
    model = framework_core.onnx.load(minilm(), device)
    compiled = TinyJit(lambda **inputs: runner(inputs)["last_hidden_state"].realize())
    contenders = {
        "opencl_gpu": lambda: model.run(feed)["last_hidden_state"].numpy(),
        "tinygrad": lambda: compiled(**{k: Tensor(x).realize() for k, x in feed.items()}).numpy(),
    }
    (expected,) = session(minilm()).run(None, feed)
    for run in [*contenders.values()] * 3:  # the JIT replays from the third call on
        np.testing.assert_allclose(run(), expected, rtol=0, atol=1e-4)
    report("MiniLM 1x128", race(contenders), time_at_most=0.5)


def int8(device):
    """Against our own float32. The tests check the model's embeddings."""
    a, b = rng.integers(-128, 128, (2, 1024, 1024), np.int8)
    x, y, p, q = (fc.asarray(m, device=device) for m in (a, b, a.astype("f4"), b.astype("f4")))
    np.testing.assert_array_equal(op.integer_matmul(x, y).numpy(), a.astype("f8") @ b)
    products = {
        "int8": lambda: (op.integer_matmul(x, y), device.synchronize()),
        "float32": lambda: (p @ q, device.synchronize()),
    }
    report("int8 matmul of 1024", race(products))

    feed = tokens(1, 128)
    ours, floats = (fc.onnx.load(minilm(name), device) for name in ("model_quantized", "model"))
    models = {
        "int8": lambda: ours.run(feed)["last_hidden_state"].numpy(),
        "float32": lambda: floats.run(feed)["last_hidden_state"].numpy(),
    }
    report("int8 MiniLM 1x128", race(models))


def adds(device, bare, size, calls):
    """Each contender queues `calls` adds, and then waits."""
    a, b = rng.standard_normal((2, size), np.float32)
    x, y = (fc.asarray(vector, device=device) for vector in (a, b))
    out, left, right = bare.buffers(a, a, b)
    add, queue, items, group = bare.add, bare.queue, (size,), (min(size, 256),)

    def ours():
        for _ in range(calls):
            x + y
        device.synchronize()

    def theirs():
        for _ in range(calls):
            add(queue, items, group, out, left, right)
        queue.finish()

    timings = race({"opencl_gpu": ours, "bare pyopencl": theirs})
    np.testing.assert_array_equal((x + y).numpy(), a + b)
    np.testing.assert_array_equal(bare.read(out, a), a + b)
    for timing in timings.values():
        timing.rounds[:] = [seconds / calls for seconds in timing.rounds]
    return timings


def main() -> None:
    device = fc.get_device("opencl_gpu")
    bare = Bare(device)
    print(f"{device}: {device.info.name}, which is a {device.info.type}")
    report("queued eager add of 16 floats", adds(device, bare, 16, CALLS), time_at_most=3)
    report("add of 2^24 floats", adds(device, bare, 2**24, 5), rate_at_least=0.8)
    int8(device)

    # pyopencl's extension module leads to its own loader, and so to the same runtimes.
    os.environ.update(DEV="CL", OPENCL_PATH=cl._cl.__file__)
    from tinygrad import Device

    assert Device["CL"].device_name == bare.device.name
    matmul(device, bare)
    whole_model(device)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
