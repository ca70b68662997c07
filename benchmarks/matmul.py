"""float32 matrix products on custom_cpu, against the faster of NumPy and PyTorch."""

import numpy as np
import torch
from harness import race, report

import framework_core as fc

#: The batch, m, k and n; whether the right operand is stored transposed.
CASES = (
    ((), 1024, 1024, 1024, False),
    ((), 1, 1024, 1024, False),
    ((), 1, 1024, 1024, True),
    ((), 16, 1024, 1024, False),
    ((), 1024, 1024, 16, False),
    ((), 1024, 16, 1024, False),
    ((96,), 128, 32, 128, True),
)
FLOPS_PER_TURN = 10**10
MOST_CALLS = 200


def repeating(a, b, calls, wait=lambda: None):
    def run():
        for _ in range(calls):
            a @ b
        wait()

    return run


def compare(batch, m, k, n, transposed) -> None:
    rng = np.random.default_rng(0)
    a = rng.standard_normal((*batch, m, k), np.float32)
    stored = rng.standard_normal((*batch, n, k) if transposed else (*batch, k, n), np.float32)

    def operands(convert):
        return convert(a), convert(stored).mT if transposed else convert(stored)

    ours = operands(lambda x: fc.asarray(x, device="custom_cpu"))
    expected = np.matmul(*operands(np.float64))
    np.testing.assert_allclose(fc.matmul(*ours).numpy(), expected, rtol=0, atol=1e-3)

    flops = 2 * a.size * n
    calls = min(FLOPS_PER_TURN // flops, MOST_CALLS)
    timings = race(
        {
            "custom_cpu": repeating(*ours, calls, ours[0].device.synchronize),
            "NumPy": repeating(*operands(np.asarray), calls),
            "PyTorch": repeating(*operands(torch.tensor), calls),
        }
    )
    for timing in timings.values():
        timing.rounds[:] = [seconds / calls for seconds in timing.rounds]
    work = f"matmul {[*a.shape]} @ {[*stored.shape]}{'.mT' * transposed}"
    rate = flops / timings["custom_cpu"].median / 1e9
    report(f"{work} at {rate:.0f} GFLOP/s", timings, rate_at_least=0.95)


def main() -> None:
    for case in CASES:
        compare(*case)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
