import json
import re
import runpy
import sys

import numpy as np
import onnx
import pytest
from support import ROOT, SAMPLED, decoders, models, run

import framework_core as fc

SCRIPT = ROOT / "examples" / "chat.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(SCRIPT)


def test_turns_continue_or_rewind_the_cache_and_end_with_the_context(example, tmp_path):
    onnx.save(decoders.tiny_decoder(layers=1), tmp_path / "model.onnx")
    sizes = {"num_key_value_heads": decoders.GROUPS, "head_size": decoders.DEPTH}
    config = {
        "eos_token_id": 0,
        "context_length": 310,
        "decoder": {"filename": "model.onnx", **sizes},
    }
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": config}))
    model = example["LanguageModel"](tmp_path, None)
    peer = decoders.Decoder(decoders.session(tmp_path / "model.onnx"))
    long = np.random.default_rng(0).integers(0, decoders.VOCABULARY, 305).tolist()
    for prompt in (long[:300], long, [*long[:302], 1, 2], long[:304]):
        expected = peer.greedy(prompt, 310 - len(prompt))[0]
        assert list(model.generate(prompt, example["greedy"])) == expected


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"),
    [
        (9, 1, [0.1, 0.4, 0.2, 0.3]),
        (2, 1, [0, 4 / 7, 0, 3 / 7]),
        (4, 0.8, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_sampling_follows_the_weights(example, top_k, top_p, expected):
    logits = fc.asarray(np.log([[0.1, 0.4, 0.2, 0.3]], dtype=np.float32) / 2)
    sample = example["sampler"](0.5, top_k, top_p)
    fc.random.seed(0)
    shares = np.bincount([sample(logits).item() for _ in range(1500)], minlength=4) / 1500
    np.testing.assert_allclose(shares, expected, 0.2)
    assert sample.trace_count == 1


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["custom_cpu", *["opencl_gpu"] * (not SAMPLED)])
def test_smollm_answers_and_remembers(device):
    command = (sys.executable, SCRIPT, models.smollm("int4"), "--device", device, "--tokens", "12")
    questions = "What is the capital of France?\n\nTell me more.\n"
    done = run(
        *command, "--temperature", "0", input=questions, env={"DEVICE_SDK_FALLBACK": "error"}
    )
    assert re.search("is Paris.*Paris is", done.stdout, re.DOTALL), done.stdout
    assert len(re.findall(r"prompt: \d+ tokens, \d+ a second; decoding: \d+", done.stderr)) == 2


@pytest.mark.heavy
def test_a_folder_without_a_model_is_named(tmp_path):
    assert re.fullmatch(
        r"error: .*genai_config.json'\n", run(sys.executable, SCRIPT, tmp_path, status=1).stderr
    )
