"""The cost of one small eager op on custom_cpu, against PyTorch's CPU."""

import numpy as np
import torch
from harness import race, report

import framework_core as fc

CALLS = 20_000


def adding(a, b, wait=lambda: None):
    def run():
        for _ in range(CALLS):
            a + b
        wait()

    return run


def main() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, 16), np.float32)
    ours = [fc.asarray(x, device="custom_cpu") for x in (a, b)]
    np.testing.assert_array_equal((ours[0] + ours[1]).numpy(), a + b)
    timings = race(
        {
            "custom_cpu": adding(*ours, ours[0].device.synchronize),
            "PyTorch": adding(torch.tensor(a), torch.tensor(b)),
        }
    )
    for timing in timings.values():
        timing.rounds[:] = [seconds / CALLS for seconds in timing.rounds]
    report("eager add of 16 floats", timings, time_at_most=0.6)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
