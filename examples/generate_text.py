"""Generates text with distilgpt2 and a KV cache, on any plugin and without host fallback.

python examples/generate_text.py --device opencl_gpu "A chip vendor writes the backend once, and"

The model is traced twice: for the prompt, and for one token. The position is a tensor and the cache
has a fixed length, so that every later token replays the same graph.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import device_sdk
import framework_core as fc
from framework_core import functional, io, nn

MODEL = "distilbert/distilgpt2"


def model_file(model, name):
    """From a folder, or else from the Hugging Face hub."""
    return Path(model) / name if Path(model).is_dir() else Path(hf_hub_download(model, name))


class GPT2(nn.Module):
    """Takes the next tokens and their positions, and gives the likeliest token after them."""

    def __init__(self, model, length, device):
        self.config = json.loads(model_file(model, "config.json").read_text(encoding="utf-8-sig"))
        if length > self.config["n_positions"]:
            sys.exit(f"error: the model takes {self.config['n_positions']} tokens, not {length}")
        stored, _ = io.read(model_file(model, "model.safetensors"))
        self.weights = {
            name.removeprefix("transformer."): fc.asarray(values, device=device)
            for name, values in stored.items()
            if not name.endswith(".attn.bias")  # a causal mask, not a weight
        }
        fc.graph.freeze(*self.weights.values())
        heads = self.config["n_head"]
        shape = (2, heads, length, self.config["n_embd"] // heads)
        layers = range(self.config["n_layer"])
        self.caches = [fc.zeros(shape, dtype=fc.float32, device=device) for _ in layers]

    def affine(self, x, name):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x, name):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, weight, bias, epsilon=self.config["layer_norm_epsilon"])

    def attend(self, x, name, cache, positions, mask):
        count, width = x.shape
        split = fc.reshape(self.affine(x, f"{name}.c_attn"), (count, 3, cache.shape[1], -1))
        split = fc.permute_dims(split, (1, 2, 0, 3))  # query, key or value; head; token; depth
        cache[:, :, positions] = split[1:]
        mixed = functional.attention(split[0], cache[0], cache[1], mask)
        merged = fc.reshape(fc.permute_dims(mixed, (1, 0, 2)), (count, width))
        return self.affine(merged, f"{name}.c_proj")

    def forward(self, tokens, positions):
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][positions]
        slots = fc.arange(self.caches[0].shape[2], device=x.device)
        mask = fc.where(slots <= positions[:, None], fc.zeros_like(x[0, 0]), -math.inf)
        for layer, cache in enumerate(self.caches):
            name = f"h.{layer}"
            x = x + self.attend(
                self.norm(x, f"{name}.ln_1"), f"{name}.attn", cache, positions, mask
            )
            hidden = self.affine(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
            x = x + self.affine(functional.gelu_tanh(hidden), f"{name}.mlp.c_proj")
        logits = self.norm(x[-1:], "ln_f") @ self.weights["wte.weight"].T
        return fc.argmax(logits, axis=-1), positions[-1:] + 1


def generate(step, prompt, count, device):
    """Yields `count` greedy tokens."""
    tokens, positions = fc.asarray(prompt, device=device), fc.arange(len(prompt), device=device)
    for _ in range(count):
        tokens, positions = step(tokens, positions)
        yield tokens.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="A chip vendor writes the backend once, and")
    parser.add_argument("--device")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on the hub, or its folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(model_file(arguments.model, "tokenizer.json")))
    prompt = list(tokenizer.encode(arguments.prompt).ids)
    if not prompt or arguments.tokens < 1:
        parser.error("there must be a prompt, and at least one token to generate")
    try:
        with fc.fallback("error"):
            model = GPT2(arguments.model, len(prompt) + arguments.tokens, arguments.device)
            step, start = fc.to_static(model), time.perf_counter()
            tokens = list(generate(step, prompt, arguments.tokens, arguments.device))
    except device_sdk.Error as error:
        sys.exit(f"error: {error}")
    print(tokenizer.decode(prompt + tokens))
    print(f"tokens: {tokens}", file=sys.stderr)
    print(f"{step.trace_count} traces, {time.perf_counter() - start:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
