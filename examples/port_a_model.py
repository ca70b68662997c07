"""Takes MiniLM through `coverage` and `run --compare` on a plugin, and times it on custom_cpu.

python examples/port_a_model.py --device acme_npu --folder build/port

This is the last part of `make demo`. Without a network it builds a small model in MiniLM's place.
"""

import argparse
import logging
import shlex
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import framework_core as fc
import framework_core.onnx

MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCE = "A chip vendor writes the backend once, and proves it with one command."
SMALL_MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
encoder (int64[batch, length] input_ids) => (float[batch, length, 64] last_hidden_state) {
    x = Gather(table, input_ids)
    q = MatMul(x, query)
    k = MatMul(x, key)
    kt = Transpose <perm = [0, 2, 1]> (k)
    scores = MatMul(q, kt)
    weights = Softmax(scores)
    mixed = MatMul(weights, x)
    wide = MatMul(mixed, up)
    gated = Gelu(wide)
    narrow = MatMul(gated, down)
    summed = Add(narrow, x)
    last_hidden_state = LayerNormalization(summed, gain)
}"""
SMALL_WEIGHTS = {
    "table": (256, 64),
    "query": (64, 64),
    "key": (64, 64),
    "up": (64, 256),
    "down": (256, 64),
    "gain": (64,),
}


def minilm(folder):
    """The model's path, and the sentence as its inputs."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it reports each retry
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode(SENTENCE).ids])
    path = folder / "minilm.onnx"
    path.symlink_to(Path(hf_hub_download(MINILM, "onnx/model.onnx")).absolute())
    return path, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def small_model(folder):
    """One layer of attention with random weights, whose tokens are the sentence's bytes."""
    model, rng = onnx.parser.parse_model(SMALL_MODEL), np.random.default_rng(0)
    for name, shape in SMALL_WEIGHTS.items():
        values = rng.normal(0, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    path = folder / "small.onnx"
    onnx.save(model, path)
    return path, {"input_ids": np.array([list(SENTENCE.encode())])}


def device_sdk(*arguments):
    words = list(map(str, arguments))
    print(f"\n$ device-sdk {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-P", "-m", "device_sdk", *words]).returncode:
        sys.exit(status)


def time_on_custom_cpu(title, path, inputs):
    model = framework_core.onnx.load(path, "custom_cpu")
    with fc.fallback("error"):
        times = timeit.repeat(
            lambda: model.run(inputs)["last_hidden_state"].numpy(), number=1, repeat=51
        )
    print(
        f"\n{title}, {inputs['input_ids'].size} tokens: {statistics.median(times) * 1000:.2f} ms "
        f"on custom_cpu, {model.device.info.name}.\n"
        f"That is the median of {len(times)} runs, with host fallback off."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", required=True, help="a plugin's name, or its library's path")
    parser.add_argument("--folder", required=True, type=Path, help="a new folder for the files")
    options = parser.parse_args()
    try:
        options.folder.mkdir(parents=True)
    except OSError as error:
        parser.error(f"--folder: {error}")

    try:
        title, (path, inputs) = "MiniLM", minilm(options.folder)
    except Exception as error:  # the hub's errors and its HTTP client's share no other class
        print(f"MiniLM could not be downloaded, which needs a network: {error}")
        print("A small model with random weights is built here, and takes its place.")
        title, (path, inputs) = "The small model", small_model(options.folder)

    arguments = [path, "--device", options.device]
    for name, values in inputs.items():
        np.save(options.folder / f"{name}.npy", values)
        arguments += ["--input", f"{name}={options.folder / name}.npy"]
    device_sdk("coverage", *arguments)
    device_sdk("run", *arguments, "--compare")
    time_on_custom_cpu(title, path, inputs)


if __name__ == "__main__":
    main()
