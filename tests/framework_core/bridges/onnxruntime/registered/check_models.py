"""Real models, against ONNX Runtime's CPU."""

import functools
from collections import Counter

import numpy as np
import onnx
import pytest
from sessions import PLUGINS, bridge, on_cpu, options, placement, whole
from support import ROOT, SAMPLED, models, scaffolds
from support.decoders import Decoder

import device_sdk as sdk
from device_sdk import profiler

#: OpenCL on a CPU takes minutes to build and run the larger ones.
FOR_LARGE_MODELS = PLUGINS[:1] if SAMPLED else PLUGINS


@functools.cache
def minilm(file="model.onnx"):
    path, feed = models.minilm(file)
    return path, feed, on_cpu(path).run(None, feed)[0]


def report(what, actual, expected):
    error = np.abs(actual - expected).max()
    print(f"{what}: the largest error is {error:.1e}, and the deviation {expected.std():.2g}")
    return error


@pytest.mark.parametrize("device", PLUGINS)
def test_minilm(device):
    path, feed, expected = minilm()
    session = whole(path, device)
    assert len(placement(session)[0]) == 1
    assert report(f"MiniLM on {device}", session.run(None, feed)[0], expected) < 1e-4


@pytest.mark.parametrize("device", FOR_LARGE_MODELS)
def test_minilm_in_int8(device):
    """A value that rounds the other way moves all that follow, so the embeddings are compared."""
    path, feed, expected = minilm(models.MINILM_INT8)
    session = whole(path, device)
    with profiler.profile(device) as profile:
        (actual,) = session.run(None, feed)
    a, b = ((x * feed["attention_mask"][..., None]).sum(1) for x in (actual, expected))
    cosine = ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()
    print(f"int8 MiniLM on {device}: the least cosine is {cosine:.4f}")
    assert cosine > 0.998
    assert sum((x.kind, x.name) == ("launch", "quantized_linear") for x in profile.events) == 36


@pytest.mark.parametrize("device", FOR_LARGE_MODELS)
def test_resnet_50(device, tmp_path):
    onnx.save(models.light_network("resnet50"), path := tmp_path / "model.onnx")
    session = whole(path, device)
    image = np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)
    feed = {session.get_inputs()[0].name: image}
    (expected,), (actual,) = on_cpu(path).run(None, feed), session.run(None, feed)
    assert report(f"ResNet-50 on {device}", actual, expected) < 1e-4 * expected.std()


@functools.cache
def smollm():
    """A prompt, and the CPU's logits for it in float32 and in int4."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(models.smollm("int4") / "tokenizer.json"))
    prompt = tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split())).ids[:192]
    exact, peer = (Decoder(on_cpu(models.smollm(x) / "model.onnx")) for x in ("fp32", "int4"))
    return prompt, exact([prompt])[0], peer([prompt])[0]


@pytest.mark.parametrize("device", FOR_LARGE_MODELS)
def test_smollm2_in_int4(device):
    """Both runtimes round the activations, each in its own way. Float32 is the judge."""
    prompt, exact, theirs = smollm()
    ours = Decoder(whole(models.smollm("int4") / "model.onnx", device))
    logits, past = ours([prompt[:-8]])
    steps = [logits]
    for token in prompt[-8:]:
        logits, past = ours([[token]], past)
        steps.append(logits)
    logits = np.concatenate(steps, 1)
    apart, own, peers = (
        np.sqrt(np.mean((a - b) ** 2))
        for a, b in ((logits, theirs), (logits, exact), (theirs, exact))
    )
    same = np.mean(logits.argmax(-1) == theirs.argmax(-1))
    print(f"int4 SmolLM2 on {device}: {apart:.3f} from the CPU, with {same:.1%} of its tokens")
    print(f"    from float32 it is {own:.3f}, and the CPU {peers:.3f}")
    assert own <= 1.03 * peers
    assert apart <= 0.1 * peers
    assert same >= 0.9


@pytest.mark.parametrize("kind", ["npu", "ipu"])
def test_minilm_on_a_new_project(kind, tmp_path):
    path, feed, expected = minilm()
    library = scaffolds.build(tmp_path, f"acme_{kind}", kind)
    with sdk.fallback("allow"):
        session = bridge.session(path, library, options())
        device = sdk.get_device(f"acme_{kind}")
        before = device.fallback_counts()
        assert report(f"MiniLM on a new {kind}", session.run(None, feed)[0], expected) < 1e-4
    ours, theirs = placement(session)
    print(f"    {sum(map(len, ours))} nodes in {len(ours)} partitions, and left: {Counter(theirs)}")
    print(f"    on the host while it ran: {Counter(device.fallback_counts()) - Counter(before)}")
    assert sum(part.count("MatMul") for part in ours) == 48
