"""What causal attention's forward and backward passes add to a fresh process's peak memory.

Four heads of 32, on custom_cpu through stock PyTorch and through `framework_core`, against
PyTorch's CPU. A short call comes first, so that libraries and threads are not counted.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import Bytes, report

LENGTHS = (4096, 16384)
CONTENDERS = ("PyTorch on custom_cpu", "framework_core", "PyTorch's CPU")


def gradient(contender: str, values: np.ndarray) -> np.ndarray:
    if contender == "framework_core":
        import framework_core as fc
        from framework_core import functional

        x = fc.asarray(values, device="custom_cpu")
        x.requires_grad = True
        fc.sum(functional.attention(x, x, x, causal=True)).backward()
        return x.grad.numpy()
    import torch

    from framework_core.bridges.torch import register

    device = "cpu" if contender == "PyTorch's CPU" else register("custom_cpu")
    q = torch.from_numpy(values).to(device).requires_grad_()
    torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
    return q.grad.cpu().numpy()


def peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measure(contender: str, length: int) -> None:
    values = np.random.default_rng(0).standard_normal((1, 4, length, 32), np.float32)
    gradient(contender, values[:, :, :16].copy())
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = peak()
    result = gradient(contender, values)
    print(peak() - before, np.linalg.norm(result))


def main() -> None:
    for length in LENGTHS:
        grown, norms = {}, []
        for contender in CONTENDERS:
            command = [sys.executable, __file__, contender, str(length)]
            size, norm = subprocess.check_output(command).split()
            grown[contender] = Bytes([int(size)])
            norms.append(float(norm))
        np.testing.assert_allclose(norms, norms[-1], rtol=1e-4)
        for ours in CONTENDERS[:-1]:
            report(f"{length:,} tokens", {name: grown[name] for name in (ours, CONTENDERS[-1])})


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        main()
