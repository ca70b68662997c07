"""Chats with a language model on any device, and prints how fast it reads and writes.

The model is a folder that ONNX Runtime's builder has written. For SmolLM2:

    pip install onnxruntime-genai onnx-ir torch transformers
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -o smollm2 -p int4 -e cpu --extra_options hf_token=false
    python examples/chat.py smollm2 --device custom_cpu
"""

import argparse
import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import device_sdk
import framework_core as fc
import framework_core.onnx
from framework_core import functional, random

#: A long prompt is read in pieces, because the model gives logits for every token of one.
PIECE = 256


def greedy(logits):
    return fc.argmax(logits, axis=-1, keepdims=True)


def sampler(temperature, top_k, top_p):
    """Draws among the `top_k` likeliest tokens, of which it keeps those that reach `top_p`."""

    @fc.to_static
    def sample(logits):
        scores, best = functional.top_k(logits[0], top_k)
        weights = functional.softmax(fc.astype(scores, fc.float32) / temperature)
        reached = fc.cumulative_sum(weights)
        total = fc.sum(fc.where(reached - weights < top_p, weights, 0.0))
        draw = random.uniform((), dtype=fc.float32, device=logits.device) * total
        return best[fc.count_nonzero(reached[:-1] <= draw)][None, None]

    return sample


class LanguageModel:
    """It keeps the KV cache of the tokens so far, so a new turn reads only what is new."""

    def __init__(self, folder, device):
        config = json.loads((folder / "genai_config.json").read_text())["model"]
        decoder = config["decoder"]
        self.model = framework_core.onnx.load(folder / decoder["filename"], device)
        self.ends = set(np.ravel(config["eos_token_id"]).tolist())
        self.limit = config["context_length"]
        self.empty = (1, decoder["num_key_value_heads"], 0, decoder["head_size"])
        self.presents = {
            name: name.replace("past_key_values", "present")
            for name in self.model.inputs
            if name.startswith("past_key_values")
        }
        self.forget()

    def forget(self):
        specs = self.model.inputs
        self.tokens = []
        self.past = {name: np.zeros(self.empty, specs[name].dtype) for name in self.presents}

    def rewind(self, length):
        if length < len(self.tokens):
            self.tokens = self.tokens[:length]
            self.past = {name: x[:, :, :length] for name, x in self.past.items()}

    def read(self, ids):
        """Queues the model on `ids`, [1, count]. Returns the last one's logits and the new past."""
        start = len(self.tokens)
        total = start + ids.shape[1]
        feed = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **self.past}
        if "position_ids" in self.model.inputs:
            feed["position_ids"] = np.arange(start, total)[None]
        outputs = self.model.run(feed)
        return outputs["logits"][:, -1], {name: outputs[x] for name, x in self.presents.items()}

    def generate(self, prompt, choose):
        """Yields the tokens that follow `prompt`, until the context is full."""
        pairs = zip(self.tokens, prompt[:-1], strict=False)
        self.rewind(sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        while piece := prompt[len(self.tokens) :][:PIECE]:
            logits, self.past = self.read(np.array([piece]))
            self.tokens += piece
        chosen = choose(logits)
        while len(self.tokens) < self.limit:
            # The next step is queued first, so the device works while Python waits and prints.
            logits, past = self.read(chosen)
            following, token = choose(logits), chosen.item()
            self.tokens, self.past, chosen = [*self.tokens, token], past, following
            yield token


def answer(model, tokenizer, prompt, choose, count):
    """Prints the text as it comes, and returns it."""
    known, stream, text = list(model.tokens), DecodeStream(skip_special_tokens=True), ""
    new = len(prompt) - sum(a == b for a, b in zip(known, prompt[:-1], strict=False))
    times = [time.perf_counter()]
    for token in itertools.islice(model.generate(prompt, choose), count):
        times.append(time.perf_counter())
        if token in model.ends:
            break
        print(word := stream.step(tokenizer, token) or "", end="", flush=True)
        text += word
    rates = f"prompt: {new} tokens, {new / (times[1] - times[0]):.0f} a second"
    if (later := len(times) - 2) > 0:
        rates += f"; decoding: {later} tokens, {later / (times[-1] - times[1]):.1f} a second"
    print(flush=True)
    print(f"[{rates}]", file=sys.stderr)
    return text


def questions():
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield from filter(None, [line.strip()])


def chat(arguments):
    folder = arguments.model
    model = LanguageModel(folder, arguments.device)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text())
    names = json.loads((folder / "tokenizer_config.json").read_text())
    names = {name: text for name, text in names.items() if name.endswith("_token")}
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    template = jinja.from_string((folder / "chat_template.jinja").read_text())
    random.seed(arguments.seed)
    options = arguments.temperature, arguments.top_k, arguments.top_p
    choose, messages = sampler(*options) if arguments.temperature else greedy, []
    next(model.generate([0, 0], choose))  # which compiles, so that the rates leave that out
    model.forget()
    for question in arguments.questions or questions():
        messages.append({"role": "user", "content": question})
        text = template.render(messages=messages, add_generation_prompt=True, **names)
        prompt = tokenizer.encode(text, add_special_tokens=False).ids
        if len(prompt) >= model.limit:
            sys.exit(f"error: the chat has {len(prompt)} tokens, and the model holds {model.limit}")
        reply = answer(model, tokenizer, prompt, choose, arguments.tokens)
        messages.append({"role": "assistant", "content": reply})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="the folder of an exported model")
    parser.add_argument("questions", nargs="*", help="without any, it reads one from each line")
    parser.add_argument("--device")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    parser.add_argument("--temperature", type=float, default=0.4, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    if not (min(arguments.tokens, arguments.top_k, arguments.top_p) > 0 <= arguments.temperature):
        parser.error("--tokens, --top-k and --top-p must be positive, and --temperature at least 0")
    try:
        chat(arguments)
    except (device_sdk.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
