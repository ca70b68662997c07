"""What the profiler costs when it is on and when it is off, and how much of a run it accounts for.

The cost when off is measured against a host that is compiled without the profiler's hooks. Both
hosts are built here with the same command, and each runs in a process of its own.
"""

import importlib.util
import multiprocessing
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import race, report

PACKAGE = Path(__file__).parents[1] / "device_sdk"
ROUNDS = 21


def minilm():
    from huggingface_hub import hf_hub_download

    import framework_core.onnx

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = framework_core.onnx.load(path, device="custom_cpu")
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return lambda: model.run(feed)["last_hidden_state"].numpy()


def small_adds():
    import framework_core as fc

    x = fc.asarray(np.ones(16, np.float32), device="custom_cpu")

    def run():
        for _ in range(1000):
            x + x
        x.device.synchronize()

    return run


WORK = {"MiniLM 1x128": (minilm, 5), "1,000 adds of 16 floats": (small_adds, 50)}


def coverage(device, size, products=20):
    import framework_core as fc
    from device_sdk.profiler import profile

    x = fc.asarray(np.ones((size, size), np.float32), device=device)
    (x @ x).numpy()
    shares = []
    for _ in range(5):
        with profile(x.device) as p:
            start = time.perf_counter()
            for _ in range(products):
                x @ x
            x.device.synchronize()
            wall = time.perf_counter() - start
        shares.append(sum(e.end - e.start for e in p.events if e.kind == "kernel") / 1e9 / wall)
    low, _, median, _, high = sorted(shares)
    verdict = "met" if abs(median - 1) <= 0.1 else "NOT MET"
    print(f"{products} products of {size}x{size} on {x.device} ({x.device.info.type}):")
    print(f"    kernels sum to {median:.3f} of the wall time ({low:.3f} to {high:.3f}); ", end="")
    print(f"target within 10%: {verdict}", flush=True)


def cost_when_on(name):
    """A turn is one profile, so its start, its calibration and its collection are counted."""
    from device_sdk.profiler import profile

    make, calls = WORK[name]
    work = make()

    def plain():
        for _ in range(calls):
            work()

    def profiled():
        with profile("custom_cpu"):
            plain()

    timings = race({"profiled": profiled, "plain": plain}, rounds=ROUNDS)
    report(f"{name}, {calls} times", timings, time_at_most=1.03 if make is minilm else None)


def build_host(folder, hooks):
    library = folder / f"host{hooks}.so"
    includes = (f"-I{PACKAGE / 'include'}", f"-I{sysconfig.get_path('include')}")
    flags = ("-O3", "-DNDEBUG", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
    sources = sorted((PACKAGE / "native").rglob("*.c"))
    command = ("cc", *flags, f"-DHOST_PROFILER={hooks}", *includes, *sources, "-o", library)
    subprocess.run([*command, "-ldl", "-lm"], check=True)
    return library


class Substitute:
    """Makes `import device_sdk._native` load another build."""

    def __init__(self, library):
        self.library = library

    def find_spec(self, name, *_):
        wanted = name == "device_sdk._native"
        return importlib.util.spec_from_file_location(name, self.library) if wanted else None


def serve(library, pipe):
    sys.meta_path.insert(0, Substitute(library))
    works = {name: make() for name, (make, _) in WORK.items()}
    assert sys.modules["device_sdk._native"].__file__ == str(library)
    while name := pipe.recv():
        for _ in range(WORK[name][1]):
            works[name]()
        pipe.send(None)


def cost_when_off(folder):
    context, pipes = multiprocessing.get_context("spawn"), {}
    for host, hooks in (("profiler off", 1), ("no hooks", 0)):
        pipes[host], theirs = context.Pipe()
        context.Process(target=serve, args=(build_host(folder, hooks), theirs), daemon=True).start()
        theirs.close()
    for name, (_, calls) in WORK.items():
        turns = {host: lambda p=p, n=name: (p.send(n), p.recv()) for host, p in pipes.items()}
        report(f"{name}, {calls} times", race(turns, rounds=ROUNDS))
    for pipe in pipes.values():
        pipe.send(None)
    for process in multiprocessing.active_children():
        process.join()


if __name__ == "__main__":
    coverage("custom_cpu", 1024)
    coverage("opencl_gpu", 512)
    for name in WORK:
        cost_when_on(name)
    with tempfile.TemporaryDirectory() as scratch:
        cost_when_off(Path(scratch))
