"""MiniLM with a sequence length that it has never seen on every call, against repeated lengths."""

import time

import numpy as np
from harness import Timing, report
from peers import minilm, session, tokens

import framework_core as fc
import framework_core.onnx

WARM_UP, ROUNDS, CALLS = 10, 9, 12


def main() -> None:
    changing, fixed = (framework_core.onnx.load(minilm(), "custom_cpu") for _ in range(2))
    peer = session(minilm())
    lengths = iter(np.random.default_rng(0).permutation(np.arange(64, 193)).tolist())

    def timed(model, feed):
        start = time.perf_counter()
        result = model.run(feed)["last_hidden_state"].numpy()
        return time.perf_counter() - start, result

    def changing_calls(count):
        feeds = [tokens(1, next(lengths)) for _ in range(count)]
        time.sleep(0.25)
        seconds, results = zip(*(timed(changing, feed) for feed in feeds), strict=True)
        for feed, result in zip(feeds, results, strict=True):
            np.testing.assert_allclose(result, peer.run(None, feed)[0], rtol=0, atol=1e-4)
        return feeds, sum(seconds)

    print(f"the first {WARM_UP} lengths take {changing_calls(WARM_UP)[1]:.2f} s in all")
    timings = {"a new length": Timing([]), "the same lengths, repeated": Timing([])}
    new, repeated = (timing.rounds for timing in timings.values())
    for _ in range(ROUNDS):
        feeds, seconds = changing_calls(CALLS)
        new.append(seconds / CALLS)
        time.sleep(0.25)
        repeated.append(
            sum([timed(fixed, feed)[0] for _ in range(5)][-1] for feed in feeds) / CALLS
        )
    report("MiniLM at 64 to 192 tokens", timings, time_at_most=1.3)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
