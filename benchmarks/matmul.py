"""Matrix products on custom_cpu, against the faster of NumPy and PyTorch."""

import numpy as np
import torch
from harness import race, report

import device_sdk
import framework_core as fc

#: m, k and n.
LARGE = (
    (512, 512, 512),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (1000, 1000, 1000),
    (777, 1023, 1531),
    (2047, 515, 1201),
)
#: The batch, m, k and n; whether the right operand is stored transposed.
THIN = (
    ((), 1, 1024, 1024, False),
    ((), 1, 1024, 1024, True),
    ((), 16, 1024, 1024, False),
    ((), 1024, 1024, 16, False),
    ((), 1024, 16, 1024, False),
    ((96,), 128, 32, 128, True),
)
FLOPS_PER_TURN = 2 * 10**10
MOST_CALLS = 200


def repeating(a, b, calls, wait=lambda: None):
    def run():
        for _ in range(calls):
            a @ b
        wait()

    return run


def compare(batch, m, k, n, transposed, dtype="float32", **target) -> None:
    """NumPy has no bfloat16 products."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((*batch, m, k), np.float32)
    stored = rng.standard_normal((*batch, n, k) if transposed else (*batch, k, n), np.float32)

    def operands(convert):
        return convert(a), convert(stored).mT if transposed else convert(stored)

    ours = operands(lambda x: fc.astype(fc.asarray(x, device="custom_cpu"), getattr(fc, dtype)))
    expected = np.matmul(*(np.float64(x.numpy()) for x in ours))
    rounding = 2**-8 * (dtype == "bfloat16")
    np.testing.assert_allclose(np.float64(fc.matmul(*ours).numpy()), expected, rounding, 1e-3)

    flops = 2 * a.size * n
    calls = min(FLOPS_PER_TURN // flops, MOST_CALLS)
    in_torch = operands(lambda x: torch.tensor(x, dtype=getattr(torch, dtype)))
    contenders = {
        "custom_cpu": repeating(*ours, calls, ours[0].device.synchronize),
        "PyTorch": repeating(*in_torch, calls),
    }
    if dtype == "float32":
        contenders["NumPy"] = repeating(*operands(np.asarray), calls)
    timings = race(contenders)
    for timing in timings.values():
        timing.rounds[:] = [seconds / calls for seconds in timing.rounds]
    work = f"{dtype} matmul {[*a.shape]} @ {[*stored.shape]}{'.mT' * transposed}"
    rate = flops / timings["custom_cpu"].median / 1e9
    report(f"{work} at {rate:.0f} GFLOP/s", timings, **target)


def main() -> None:
    has_bfloat16 = "avx512_bf16" in device_sdk.get_device("custom_cpu").info.name
    for dtype in ["float32", *["bfloat16"] * has_bfloat16]:
        for extents in LARGE:
            compare((), *extents, False, dtype, time_at_most=1.03)
    for case in THIN:
        compare(*case, rate_at_least=0.95)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
