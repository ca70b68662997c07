"""What a fresh process pays: importing, loading MiniLM up to its first result, and peak memory."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 9


def first_result(contender, path):
    """Both sides' imports are outside the time, and inside the memory."""
    from peers import session, tokens

    feed = tokens(1, 128)
    if contender == "custom_cpu":
        import framework_core.onnx

        start = time.perf_counter()
        with framework_core.fallback("error"):
            result = framework_core.onnx.load(path, contender).run(feed)
            result = result["last_hidden_state"].numpy()
    else:
        import onnxruntime  # noqa: F401

        start = time.perf_counter()
        result = session(path).run(None, feed)[0]
    seconds = time.perf_counter() - start
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]
    print(json.dumps([seconds, int(peak) * 1024, result[0, :, :8].tolist()]))


def child(*arguments):
    done = subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def main() -> None:
    import numpy as np
    from harness import Bytes, Timing, report
    from peers import minilm

    imports = {name: Timing([]) for name in ("framework_core", "numpy")}
    source = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    for turn in range(2 * ROUNDS):
        for name, timing in imports.items():
            seconds = child("-P", "-c", source.format(name))
            timing.rounds.extend([seconds] * (turn > 0))  # the first may write bytecode
    report("import", imports, time_at_most=2)

    names, path = ("custom_cpu", "ONNX Runtime"), minilm()
    times, peaks = {name: Timing([]) for name in names}, {name: Bytes([]) for name in names}
    for _ in range(ROUNDS):
        results = []
        for name in names:
            seconds, peak, result = child(__file__, name, path)
            times[name].rounds.append(seconds)
            peaks[name].rounds.append(peak)
            results.append(result)
        np.testing.assert_allclose(*results, rtol=0, atol=1e-4)
    report("MiniLM 1x128, load to first result", times, time_at_most=2)
    report("MiniLM 1x128, the process's peak", peaks, time_at_most=1.2)


if __name__ == "__main__":
    first_result(*sys.argv[1:]) if sys.argv[1:] else main()
