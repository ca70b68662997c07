"""The conformance suite and a real model."""

import numpy as np
import pytest
from support import SAMPLED, models, sample

import framework_core.onnx
from device_sdk import conformance
from device_sdk.profiler import profile

pytestmark = pytest.mark.heavy

#: A sample builds few programs: the runtime's areas, and ops that stress different kernels.
SAMPLE = ["abi", "memory", "streams", "threads", "devices", "gather", "gelu"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("variant", ["gpu"] if SAMPLED else ["cpu", "gpu"])
def test_conformance_finds_no_failure(variant):
    """test_devices.py gives each device's own variant the quick check."""
    ops = SAMPLE if SAMPLED else []
    report = conformance.check("opencl_gpu", ops=ops, options={"variant": variant}).to_json()
    assert report["failed"] == 0, report["failures"]
    assert report["passed"] > (200 if ops else 20_000)


@pytest.mark.parametrize("variant", ["gpu"] if SAMPLED else ["cpu", "gpu"])
def test_minilm_agrees_with_onnx_runtime_without_fallback(open_device, variant):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 37))
    mask = (np.arange(37) < [[37], [20]]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
    model = framework_core.onnx.load(path, device=open_device(variant=variant))
    expected = onnxruntime.InferenceSession(path).run(None, feed)[0]
    np.testing.assert_allclose(model.run(feed)["last_hidden_state"].numpy(), expected, 0, 1e-4)


@pytest.mark.parametrize("variant", ["cpu"] if SAMPLED else ["cpu", "gpu"])
def test_int8_minilm_runs_in_integers_and_embeds_as_its_peers_do(open_device, variant):
    """A batch shares each dynamic scale with its padding, so float32 is compared on sentences."""
    (path, feed), (original, _) = models.minilm(models.MINILM_INT8), models.minilm()
    device = open_device(variant=variant)
    model = framework_core.onnx.load(path, device=device)

    def least_cosine(peer, feed):
        states = (
            model.run(feed)["last_hidden_state"].numpy(),
            *models.onnxruntime_outputs(peer, feed),
        )
        a, b = ((x * feed["attention_mask"][..., None]).sum(1) for x in states)
        return min((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))

    with profile(device) as profiled:
        assert least_cosine(path, feed) >= 0.998
    launches = [event.name for event in profiled.events if event.kind == "launch"]
    assert launches.count("quantized_linear") == 36  # 6 in each of 6 layers
    for row, length in sample(enumerate(feed["attention_mask"].sum(1)), 1):
        alone = {name: ids[row : row + 1, :length] for name, ids in feed.items()}
        assert least_cosine(original, alone) >= 0.98
