"""MiniLM with a sequence length that it has never seen on every call, against repeated lengths."""

import mmap
import time
from pathlib import Path

import numpy as np
from harness import Timing, report
from peers import minilm, session, tokens

import framework_core as fc
import framework_core.onnx

ROUNDS, CALLS = 10, 5


def timed(model, feed):
    start = time.perf_counter()
    result = model.run(feed)["last_hidden_state"].numpy()
    return time.perf_counter() - start, result


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def compare(work, path, device, shortest, peer=None):
    model = framework_core.onnx.load(path, device)
    count = ROUNDS * CALLS
    lengths = iter((shortest + np.random.default_rng(0).permutation(count)).tolist())
    waking = tokens(1, shortest + count)
    first = timed(model, waking)[0]
    timings = {"a new length": Timing([]), "the same length again": Timing([])}
    memory, results = [resident_mib()], []
    for _ in range(ROUNDS):
        time.sleep(0.25)
        timed(model, waking)
        feeds = [tokens(1, next(lengths)) for _ in range(CALLS)]
        runs = [[timed(model, feed) for _ in range(2)] for feed in feeds]
        for position, timing in enumerate(timings.values()):
            timing.rounds.append(sum(pair[position][0] for pair in runs) / CALLS)
        results.append((feeds[0], runs[0][0][1]))
        memory.append(resident_mib())
    for feed, result in results if peer else ():
        np.testing.assert_allclose(result, peer.run(None, feed)[0], rtol=0, atol=1e-4)
    report(f"{work} at {shortest} to {shortest + count - 1} tokens", timings, time_at_most=1.1)
    growth = ", ".join(f"{memory[i]:.0f}" for i in (0, ROUNDS // 2, ROUNDS))
    print(f"  first run {first:.2f} s; MiB after 1, {count // 2} and {count} lengths: {growth}")


def main(device: str = "custom_cpu") -> None:
    peer = session(minilm())
    for shortest in (8, 100):
        compare("MiniLM", minilm(), device, shortest, peer)
    compare("MiniLM int8", minilm("model_quantized"), device, 8)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
