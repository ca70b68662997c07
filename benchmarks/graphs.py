"""Captured graphs on custom_cpu: fusion and replay against eager PyTorch."""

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


if __name__ == "__main__":
    with fc.fallback("error"), torch.inference_mode():
        main()
