"""Whole networks against ONNX Runtime, on both reference plugins, with no host fallback."""

import numpy as np
import onnx
import pytest
from support import models, sample

from framework_core.onnx import load

pytestmark = pytest.mark.heavy
DEVICES = ("custom_cpu", "opencl_gpu")


@pytest.mark.parametrize("name", sample(models.LIGHT_NETWORKS, 2))
def test_a_light_network_gives_onnx_runtimes_logits(tmp_path, name):
    path = tmp_path / "model.onnx"
    onnx.save(models.light_network(name), path)
    # Unlike noise, these differ from each other after any amount of pooling.
    rng = np.random.default_rng(1)
    images = [rng.normal(0, 1, (1, 3, 224, 224)), rng.normal(0, 2, (1, 3, 1, 224)).repeat(224, 2)]
    expected = []
    for device in DEVICES:
        model = load(path, device)
        feeds = [dict.fromkeys(model.inputs, image.astype(np.float32)) for image in images]
        expected = expected or [models.onnxruntime_outputs(path, feed)[0] for feed in feeds]
        for feed, logits in zip(feeds, expected, strict=True):
            (actual,) = model.run(feed).values()
            error = np.abs(actual.numpy() - logits).max() / logits.std()
            print(f"{name} on {device}: largest error {error:.1e} of the logits' deviation")
            assert actual.shape == logits.shape
            assert error < 1e-4
    assert (expected[0] - expected[1]).std() > 0.01 * expected[0].std(), "the input must matter"
    path.unlink()


@pytest.mark.parametrize("device", DEVICES)
def test_minilm_matches_onnx_runtime_at_several_shapes(device):
    path, feed = models.minilm()
    model = load(path, device)
    for rows, length in sample([(3, 99), (1, 16), (2, 5), (1, 1)], 2) * 2:
        part = {name: np.ascontiguousarray(ids[:rows, :length]) for name, ids in feed.items()}
        assert len(model.graphs(part)) == 1
        (actual,), (expected,) = model.run(part).values(), models.onnxruntime_outputs(path, part)
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-4)
