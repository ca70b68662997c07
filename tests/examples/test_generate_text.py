import functools
import json
import re
import sys

import pytest
from support import ROOT, SAMPLED, run

pytestmark = pytest.mark.heavy

MODEL = "distilbert/distilgpt2"
PROMPT = "In a shocking finding, scientists discovered"
COUNT = 12 if SAMPLED else 60


@functools.cache
def greedy_tokens_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=COUNT)
    return tokens[0, prompt["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("device", ["custom_cpu", "opencl_gpu"])
def test_greedy_tokens_equal_those_of_transformers_from_two_traces(device):
    script = ROOT / "examples" / "generate_text.py"
    done = run(sys.executable, script, PROMPT, "--device", device, "--tokens", str(COUNT))
    assert json.loads(re.search(r"tokens: (.*)", done.stderr)[1]) == greedy_tokens_of_transformers()
    assert re.search(r"^2 traces", done.stderr, re.MULTILINE)
    assert done.stdout.startswith(PROMPT)
