"""Greedy decoding with distilgpt2 on custom_cpu, against transformers on PyTorch's CPU."""

import runpy

import torch
import transformers
from harness import THREADS, race, report
from peers import ROOT

import framework_core as fc

TOKENS = 48


def main() -> None:
    example = runpy.run_path(ROOT / "examples" / "generate_text.py")
    torch.set_num_threads(THREADS)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    peer = transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"]).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["MODEL"])
    prompt = tokenizer("A chip vendor writes the backend once, and").input_ids
    step = fc.to_static(example["GPT2"](example["MODEL"], len(prompt) + TOKENS, "custom_cpu"))

    def ours():
        return list(example["generate"](step, prompt, TOKENS, "custom_cpu"))

    def theirs():
        ids = peer.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False)
        return ids[0, len(prompt) :].tolist()

    assert ours() == theirs()
    timings = race({"custom_cpu": ours, "transformers": theirs}, rounds=5)
    rate = TOKENS / timings["custom_cpu"].median
    report(f"distilgpt2, {TOKENS} tokens at {rate:.0f} a second", timings, rate_at_least=1.7)


if __name__ == "__main__":
    with fc.fallback("error"), torch.inference_mode():
        main()
