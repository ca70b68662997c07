"""SmolLM2-135M on custom_cpu, against ONNX Runtime, onnxruntime-genai and PyTorch's CPU.

Name parts to run only those: int4, fp32, memory, example, transformers.
"""

import copy
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import THREADS, Bytes, Timing, race, report
from peers import ROOT, session, support

CONTEXT, PROMPT, TOKENS, ROUNDS = 128, 512, 32, 5
IDS = np.random.default_rng(0).integers(1000, 20000, 2048).tolist()


def model_file(precision):
    return str(support("models").smollm(precision) / "model.onnx")


def decoder(runtime, file):
    if runtime == "custom_cpu":
        import framework_core.onnx

        model = framework_core.onnx.load(file, runtime)
    else:
        model = session(file)
    return support("decoders").Decoder(model)


def decoders(precision):
    return {name: decoder(name, model_file(precision)) for name in ("custom_cpu", "ONNX Runtime")}


def read_bandwidth():
    """The most bytes a second that NumPy reads, on all cores, from far more than any cache."""
    parts = [np.ones(2**27 // THREADS, np.int64) for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as threads:
        timing = race({"": lambda: list(threads.map(np.max, parts))}, rounds=3)[""]
    return 2**30 / min(timing.rounds)


def race_tokens(contenders, rounds=ROUNDS):
    """A contender reads a prompt, and returns a function that then makes TOKENS tokens."""
    timings = {name: Timing([]) for name in contenders}
    for _ in range(rounds):
        for name, begin in contenders.items():
            time.sleep(0.25)
            decode = begin()
            start = time.perf_counter()
            decode()
            timings[name].rounds.append((time.perf_counter() - start) / TOKENS)
    return timings


def through_run(precision):
    def decoding(model):
        def begin():
            tokens, past = model.greedy(IDS[:CONTEXT], 3)
            return lambda: model.greedy(tokens[-1:], TOKENS, past)

        return begin

    models = decoders(precision)
    timings = race_tokens({name: decoding(model) for name, model in models.items()})
    report(f"SmolLM2 {precision}, a token after {CONTEXT}", timings, time_at_most=0.9)
    weights, peak = Path(f"{model_file(precision)}.data").stat().st_size, read_bandwidth()
    rate = weights / timings["custom_cpu"].median
    print(f"    {rate / 1e9:.1f} GB/s of weights, {rate / peak:.0%} of {peak / 1e9:.1f} GB/s")
    prompts = {name: lambda model=model: model([IDS[:PROMPT]]) for name, model in models.items()}
    report(f"SmolLM2 {precision}, a prompt of {PROMPT}", race(prompts, rounds=3), time_at_most=1)


def peak_memory():
    """Of a new process that reads a prompt and decodes."""

    def measured(runtime, file):
        command = [sys.executable, __file__, "--peak", runtime, file]
        return Bytes([int(subprocess.run(command, capture_output=True, check=True).stdout)])

    for precision in ("int4", "fp32"):
        peaks = {x: measured(x, model_file(precision)) for x in ("custom_cpu", "ONNX Runtime")}
        report(f"SmolLM2 {precision}, {TOKENS} tokens after {CONTEXT}", peaks, time_at_most=1.1)


def print_peak(runtime, file):
    decoder(runtime, file).greedy(IDS[:CONTEXT], TOKENS)
    print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024)


def in_the_example():
    import onnxruntime_genai as genai

    folder = Path(model_file("int4")).parent
    example = runpy.run_path(ROOT / "examples" / "chat.py")
    model = example["LanguageModel"](folder, "custom_cpu")
    config = genai.Config(str(folder))
    threads = f'{{"session_options": {{"intra_op_num_threads": {THREADS}}}}}'
    config.overlay(f'{{"model": {{"decoder": {threads}}}}}')
    peer = genai.Model(config)

    def continuing(step):
        step(), step()
        return lambda: [step() for _ in range(TOKENS)]

    def ours(length):
        model.forget()
        return continuing(model.generate(IDS[:length], example["greedy"]).__next__)

    def theirs(length):
        options = genai.GeneratorParams(peer)
        options.set_search_options(max_length=length + 2 * TOKENS, min_length=length + 2 * TOKENS)
        generator = genai.Generator(peer, options)
        generator.append_tokens(IDS[:length])
        return continuing(generator.generate_next_token)

    for length in (CONTEXT, 2048):
        contenders = {"custom_cpu": ours, "onnxruntime-genai": theirs}
        begins = {name: lambda f=f, n=length: f(n) for name, f in contenders.items()}
        timings = race_tokens(begins, rounds=3)
        report(f"SmolLM2 int4 in the example, a token after {length}", timings, time_at_most=1)


def in_transformers():
    import torch
    import transformers

    from framework_core.bridges.torch import register

    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    name, ids = support("models").SMOLLM, torch.tensor([IDS[:16]])
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    moved = copy.deepcopy(peer).to(register("custom_cpu"))

    def generating(model):
        given = ids.to(model.device)
        counts = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
        return lambda: model.generate(given, attention_mask=torch.ones_like(given), **counts).cpu()

    timings = race({"custom_cpu": generating(moved), "PyTorch's CPU": generating(peer)}, rounds=3)
    report(f"SmolLM2 bfloat16, generate of {TOKENS} tokens", timings, time_at_most=1)


PARTS = {
    "int4": lambda: through_run("int4"),
    "fp32": lambda: through_run("fp32"),
    "memory": peak_memory,
    "example": in_the_example,
    "transformers": in_transformers,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        print_peak(*sys.argv[2:])
    else:
        import device_sdk

        with device_sdk.fallback("error"):
            for part in sys.argv[1:] or PARTS:
                PARTS[part]()
