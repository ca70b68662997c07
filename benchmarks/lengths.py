"""MiniLM with a sequence length that it has never seen on every call, against repeated lengths."""

import time

import numpy as np
from harness import Timing, report
from peers import minilm, session, tokens

import framework_core as fc
import framework_core.onnx
from framework_core.onnx.shapes import PATIENCE, REPEATS

ROUNDS, CALLS = 9, 4


def timed(model, feed):
    start = time.perf_counter()
    result = model.run(feed)["last_hidden_state"].numpy()
    return time.perf_counter() - start, result


def compare(work, path, peer=None, **target):
    changing, fixed = (framework_core.onnx.load(path, "custom_cpu") for _ in range(2))
    lengths = iter(np.random.default_rng(0).permutation(np.arange(64, 193)).tolist())
    warm_up = [timed(changing, tokens(1, next(lengths)))[0] for _ in range(PATIENCE + 1)]
    print(f"{work}: the first lengths take", ", ".join(f"{s:.2f} s" for s in warm_up))

    timings = {"a new length": Timing([]), "the same lengths, repeated": Timing([])}
    new, repeated = (timing.rounds for timing in timings.values())
    for _ in range(ROUNDS):
        waking, *feeds = (tokens(1, next(lengths)) for _ in range(1 + CALLS))
        for feed in feeds:  # until each has a program of its own
            for _ in range(REPEATS):
                timed(fixed, feed)
        time.sleep(0.25)
        timed(changing, waking)
        seconds, results = zip(*(timed(changing, feed) for feed in feeds), strict=True)
        new.append(sum(seconds) / CALLS)
        time.sleep(0.25)
        runs = [[timed(fixed, feed) for _ in range(2)][-1] for feed in feeds]
        repeated.append(sum(seconds for seconds, _ in runs) / CALLS)
        for feed, result, (_, own) in zip(feeds, results, runs, strict=True):
            expected = peer.run(None, feed)[0] if peer else own
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)
    report(f"{work} at 64 to 192 tokens", timings, **target)


def main() -> None:
    compare("MiniLM", minilm(), session(minilm()), time_at_most=1.3)
    # ONNX Runtime rounds some activations the other way, so this is held to our own program.
    compare("MiniLM int8", minilm("model_quantized"))


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
