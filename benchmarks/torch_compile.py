"""The waits of a first use: the shim's build, and distilgpt2's `generate` under `torch.compile`.

The peer of `generate` is the same call on PyTorch's CPU with the backend "aot_eager", which traces
as the bridge does and then compiles nothing. So the ratio shows what the SDK adds to that tracing.
"""

import os
import subprocess
import sys
import tempfile
import time

from harness import THREADS, Timing, report

TARGET = 15  # seconds


def first_call(plugin: str, cache: str) -> float:
    import torch
    import transformers

    from framework_core.bridges.torch import register

    transformers.logging.disable_progress_bar()
    device = plugin if plugin == "cpu" else register(plugin)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    ids = torch.tensor([[464, 2068, 7586, 21831]], device=device)
    how = {"max_new_tokens": 32, "do_sample": False, "pad_token_id": 50256}
    how |= {"attention_mask": torch.ones_like(ids), "cache_implementation": cache}
    start = time.perf_counter()
    model.forward = torch.compile(model.forward, backend="aot_eager" if plugin == "cpu" else None)
    tokens = model.generate(ids, **how).tolist()
    seconds = time.perf_counter() - start
    del model.forward
    assert tokens == model.generate(ids, **how).tolist()
    return seconds


def shim_build() -> float:
    from framework_core.bridges.torch import native

    with tempfile.TemporaryDirectory() as folder:
        os.environ["DEVICE_SDK_CACHE_DIR"] = sys.prefix = folder  # where no earlier build lies
        start = time.perf_counter()
        native.build()
        return time.perf_counter() - start


def main() -> None:
    for cache in ("dynamic", "static"):
        timings = {}
        for name, plugin in (("custom_cpu", "custom_cpu"), ("PyTorch's CPU, aot_eager", "cpu")):
            printed = subprocess.check_output([sys.executable, __file__, plugin, cache])
            timings[name] = Timing([float(printed)])
        report(f"First compiled generate of 32 tokens, {cache} cache", timings)
        met = "met" if timings["custom_cpu"].median < TARGET else "NOT MET"
        print(f"    target under {TARGET} s: {met}")
    print(f"Building PyTorch's shim on {THREADS} cores: {shim_build():.1f} s")


if __name__ == "__main__":
    print(first_call(*sys.argv[1:])) if sys.argv[1:] else main()
