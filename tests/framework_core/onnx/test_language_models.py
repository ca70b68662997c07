"""Exported language models: a tiny one on simple devices, and SmolLM2 against ONNX Runtime."""

import functools

import numpy as np
import pytest
from support import ROOT, SAMPLED, decoders, interpreter, models, scaffolds

import device_sdk as sdk
from device_sdk import porting
from device_sdk.host import backends
from device_sdk.ops import PRIMITIVES, nbits
from framework_core.onnx import load
from framework_core.quantization import quantize_weights

TEXT = " ".join((ROOT / "LICENSE").read_text().split())
#: Any rounding of the activations moves the distance from float32. On four texts, ONNX Runtime's
#: own lay up to 2% from that of exact arithmetic on the same weights.
NOISE = 1.03
PLUGINS = ["custom_cpu", "opencl_gpu"]
whole_suite = pytest.mark.skipif(SAMPLED, reason="not in the sample")


def tiny(precision, device):
    proto = decoders.tiny_decoder(precision, layers=1)
    return decoders.Decoder(load(proto, device)), decoders.Decoder(decoders.session(proto))


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_primitives_suffice_and_coverage_ranks_the_ops(open_device, precision):
    ours, theirs = tiny(precision, open_device(kernels=PRIMITIVES))
    with porting.coverage() as report:
        assert ours.greedy([3, 1, 4], 2)[0] == theirs.greedy([3, 1, 4], 2)[0]
    wanted = {"rms_norm", "rotary_embedding", "grouped_attention"}
    packed = {"linear_nbits", "take_nbits", "gated_feed_forward_nbits"}
    wanted |= packed if precision == "int4" else {"gated_feed_forward"}
    assert wanted <= {each.op for each in report.suggestions}


def test_a_compiler_of_fixed_shapes_compiles_nothing_for_a_further_token(open_device):
    compiler = interpreter.Interpreter()
    ours, theirs = tiny("int4", open_device(compiler))
    tokens, past = ours.greedy([3, 1, 4], 3)
    compiled = len(compiler.graphs)
    tokens += ours.greedy(tokens[-1:], 5, past)[0]
    assert (tokens, len(compiler.graphs)) == (theirs.greedy([3, 1, 4], 8)[0], compiled)


def test_a_decomposition_unpacks_a_part_at_a_time_and_keeps_none(open_device, monkeypatch):
    monkeypatch.setattr(nbits, "_UNPACKED", 512)
    device = open_device(kernels=PRIMITIVES)
    ours, theirs = tiny("int4", device)
    loaded = device.memory_stats().allocated
    np.testing.assert_allclose(ours([[3]])[0], theirs([[3]])[0], 0, 1e-4)
    device.synchronize()
    assert device.memory_stats().allocated < loaded + 4096  # one matrix in float32 is 12,800 bytes


def smollm(path, device=None):
    model = load(path, device) if device else decoders.session(path)
    return decoders.Decoder(model)


def exported(precision):
    return models.smollm(precision) / "model.onnx"


@functools.cache
def prompt():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(models.smollm("fp32") / "tokenizer.json"))
    return tokenizer.encode(TEXT).ids[:192]


@functools.cache
def in_onnx_runtime(precision):
    """The prompt's logits, and the greedy tokens that follow it."""
    peer = smollm(exported(precision))
    return peer([prompt()])[0], peer.greedy(prompt(), 8 if SAMPLED else 48)[0]


def distance(logits):
    """From the float32 model's."""
    return np.sqrt(np.mean((logits - in_onnx_runtime("fp32")[0]) ** 2))


@pytest.mark.heavy
@pytest.mark.parametrize("device", PLUGINS[: 1 if SAMPLED else 2])
def test_float32_gives_onnx_runtimes_tokens_from_two_compilations(device):
    ours, (logits, tokens) = smollm(exported("fp32"), device), in_onnx_runtime("fp32")
    assert ours.greedy(prompt(), len(tokens))[0] == tokens
    np.testing.assert_allclose(ours([prompt()])[0], logits, 0, 2e-3)
    assert ours.model._cache.graph._segments[0].compile_count <= 2


@pytest.mark.heavy
@pytest.mark.parametrize("device", PLUGINS[: 1 if SAMPLED else 2])
def test_int4_is_as_near_to_float32_as_in_onnx_runtime(device):
    ours, allowed = smollm(exported("int4"), device), NOISE * distance(in_onnx_runtime("int4")[0])
    assert distance(ours([prompt()])[0]) <= allowed
    logits, past = ours([prompt()[:-32]])
    steps = [logits]
    for token in prompt()[-32:]:
        logits, past = ours([[token]], past)
        steps.append(logits)
    assert distance(np.concatenate(steps, 1)) <= allowed


@pytest.mark.heavy
@whole_suite
@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_both_exports_run_on_a_new_project(tmp_path, precision):
    """It has few kernels, so the host runs the others."""
    library = scaffolds.build(tmp_path, f"acme_{precision}", "npu")
    ours = smollm(exported(precision), backends.open_device(str(library), {}))
    with sdk.fallback("allow"):
        first, past = ours([prompt()[:-1]])
        logits = np.concatenate([first, ours([prompt()[-1:]], past)[0]], 1)
    assert distance(logits) <= NOISE * distance(in_onnx_runtime(precision)[0]) + 1e-3


@pytest.mark.heavy
@whole_suite
def test_our_own_4_bits_are_as_good_as_the_builders(tmp_path):
    quantize_weights(exported("fp32"), path := tmp_path / "model.onnx")
    assert path.stat().st_size < 1.01 * exported("int4").with_suffix(".onnx.data").stat().st_size
    for device in (None, "custom_cpu"):
        assert distance(smollm(path, device)([prompt()])[0]) <= distance(in_onnx_runtime("int4")[0])
