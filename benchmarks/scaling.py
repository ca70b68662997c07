"""Ten times the batch, the tensor or the nodes: what each unit of work then costs."""

import gc
import time
import tracemalloc

import numpy as np
from harness import Bytes, Timing, race, report
from peers import minilm, tokens

import framework_core as fc
import framework_core.onnx
from framework_core import functional

rng = np.random.default_rng(0)


def compare(work, measures):
    """The second has ten times the work of the first."""
    small, large = measures.values()
    tenth = type(large)([value / 10 for value in large.rounds])
    report(work, {"a tenth of the larger": tenth, "the smaller": small}, time_at_most=1)


def device_peak(device, function):
    """What one call takes from the plugin, when the host's cache starts empty."""
    device.synchronize()
    device.empty_cache()
    before = device.memory_stats().reserved
    function()
    return Bytes([device.memory_stats().reserved - before])


def runs(work, device, functions):
    compare(f"{work}, time", race(functions, rounds=5))
    compare(f"{work}, device memory", {k: device_peak(device, f) for k, f in functions.items()})


def batch(device):
    model = framework_core.onnx.load(minilm(), device)
    feeds = {rows: tokens(rows, 128) for rows in (2, 20)}

    def running(feed):
        return lambda: model.run(feed)["last_hidden_state"].numpy()

    functions = {rows: running(feed) for rows, feed in feeds.items()}
    np.testing.assert_allclose(functions[20]()[:2], functions[2](), atol=1e-4)
    runs("MiniLM, a batch of 2 and of 20", device, functions)


def size(device):
    """Both sizes are past the caches, whose help a smaller one would have."""

    def running(rows):
        x = fc.asarray(rng.standard_normal((rows, 1024), np.float32), device=device)
        expected = np.exp(x.numpy() * 0.5).sum(1)
        np.testing.assert_allclose(fc.sum(fc.exp(x * 0.5), axis=1).numpy(), expected, rtol=1e-4)
        return lambda: fc.sum(fc.exp(x * 0.5), axis=1).numpy()

    runs("eager ops, 64 and 640 MiB", device, {rows: running(rows) for rows in (16384, 163840)})


def layers(count, x, w, b):
    """Five ops for each layer, among them some for every kind of pass."""
    for layer in range(count // 5):
        x = fc.tanh(functional.relu(x @ w + b) * (1 + layer / count))
    return x


def nodes(device):
    x, w = (fc.asarray(a, device=device) for a in rng.uniform(-1, 1, (2, 4, 4)).astype(np.float32))

    def seconds(count):
        gc.collect()
        start = time.perf_counter()
        result = fc.to_static(layers)(count, x, w, w[0]).numpy()
        elapsed = time.perf_counter() - start
        np.testing.assert_allclose(result, layers(count, x, w, w[0]).numpy(), atol=1e-5)
        return elapsed

    def peak(count):
        tracemalloc.start()
        seconds(count)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return Bytes([most])

    timings = {count: Timing([]) for count in (1000, 10_000)}
    for _ in range(3):
        for count, timing in timings.items():
            timing.rounds.append(seconds(count))
    work = "tracing, compiling and first running 1,000 and 10,000 nodes"
    compare(f"{work}, time", timings)
    compare(f"{work}, Python's memory", {count: peak(count) for count in timings})


if __name__ == "__main__":
    with fc.fallback("error"):
        for axis in (batch, size, nodes):
            axis(fc.get_device("custom_cpu"))
