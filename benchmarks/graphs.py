"""Captured graphs on custom_cpu: fusion and replay against eager PyTorch, and compile time."""

import gc
import time

import numpy as np
import torch
from harness import THREADS, race, report

import framework_core as fc
from framework_core import functional


def compare(work, ours, theirs, arrays, *, calls, time_at_most):
    static = fc.to_static(ours)
    tensors, peers = [fc.asarray(x) for x in arrays], [torch.from_numpy(x) for x in arrays]
    np.testing.assert_allclose(static(*tensors).numpy(), theirs(*peers), rtol=1e-4, atol=1e-5)

    def captured():
        static(*tensors)
        fc.synchronize(tensors[0].device)

    timings = race({"custom_cpu": captured, "PyTorch": lambda: theirs(*peers)}, calls=calls)
    report(work, timings, time_at_most=time_at_most)
    return static.graph(*tensors)


def chain(xp):
    return lambda a, b: xp.exp(a * b + a) * b - a


def layers(count):
    """Five ops for each layer, among them some for every kind of pass."""

    def function(x, w, b):
        for layer in range(count // 5):
            x = fc.tanh(functional.relu(x @ w + b) * (1 + layer / count))
        return x

    return function


def compile_seconds(count, tensors):
    gc.collect()
    start = time.perf_counter()
    fc.to_static(layers(count))(*tensors).numpy()
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(THREADS)
    rng = np.random.default_rng(0)
    large = rng.uniform(-1, 1, (2, 1 << 22)).astype(np.float32)
    compare(
        "exp(a*b+a)*b-a on 4M floats", chain(fc), chain(torch), large, calls=5, time_at_most=0.5
    )

    def ours(x, w):
        for _ in range(250):
            x = functional.softmax(fc.cumulative_sum(x @ w, axis=1)) + w
        return x

    def theirs(x, w):
        for _ in range(250):
            x = torch.softmax(torch.cumsum(x @ w, 1), 1) + w
        return x

    small = rng.uniform(-0.5, 0.5, (2, 4, 4)).astype(np.float32)
    graph = compare("1,000 small ops", ours, theirs, small, calls=20, time_at_most=0.2)
    assert sum(op.definition is not None for op in graph) == 1000

    tensors = [fc.asarray(x) for x in (*small, small[0, 0])]
    few, many = (min(compile_seconds(n, tensors) for _ in range(3)) for n in (1000, 10_000))
    print(f"trace, compile and first run: 1,000 nodes {few:.2f} s, 10,000 nodes {many:.2f} s")
    print(f"    {many / few / 10:.2f}x the time for each node")


if __name__ == "__main__":
    with fc.fallback("error"), torch.inference_mode():
        main()
