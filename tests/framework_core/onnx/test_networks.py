"""Whole networks against ONNX Runtime, on both reference plugins, with no host fallback."""

from functools import partial

import numpy as np
import onnx
import pytest
from support import SAMPLED, models, sample
from support.detector import detector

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


def saved_by_a_session(source, target, level="ORT_ENABLE_EXTENDED"):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(str(source), options)


def saved_by_the_transformers_optimizer(source, target, **options):
    from onnxruntime.transformers import fusion_options, optimizer

    fusions = fusion_options.FusionOptions("bert")
    vars(fusions).update(options)
    fused = optimizer.optimize_model(source, "bert", 12, 384, optimization_options=fusions)
    fused.save_model_to_file(str(target))


def operators_of(path):
    return {node.op_type for node in onnx.load(path).graph.node}


OPTIMIZERS = {
    "transformers": (
        saved_by_the_transformers_optimizer,
        "Attention EmbedLayerNormalization BiasGelu SkipLayerNormalization",
    ),
    "session": (
        partial(saved_by_a_session, level="ORT_ENABLE_ALL"),
        "BiasGelu FusedMatMul LayerNormalization",
    ),
    "approximate": (
        partial(saved_by_the_transformers_optimizer, enable_gelu_approximation=True),
        "FastGelu",
    ),
}


@pytest.mark.parametrize("name", list(OPTIMIZERS)[: 2 if SAMPLED else None])
def test_a_minilm_that_onnx_runtime_has_optimised_matches_it(tmp_path, name):
    (source, feed), path = models.minilm(), tmp_path / "model.onnx"
    save, fused = OPTIMIZERS[name]
    save(source, path)
    assert operators_of(path) >= set(fused.split())
    for device in DEVICES[: 1 if SAMPLED else None]:
        model = load(path, device)
        for rows, length in [(3, 99), (2, 5)]:
            part = {k: ids[:rows, :length].astype(model.inputs[k].dtype) for k, ids in feed.items()}
            assert len(model.graphs(part)) == 1
            (actual,), (expected,) = (
                model.run(part).values(),
                models.onnxruntime_outputs(path, part),
            )
            print(
                f"{name} on {device}: largest error {np.abs(actual.numpy() - expected).max():.1e}"
            )
            np.testing.assert_allclose(actual.numpy(), expected, atol=1e-4)
        assert model._graph.trace_count == 1
    path.unlink()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimized", [False, True])
def test_a_detector_finds_onnx_runtimes_boxes(tmp_path, device, optimized):
    onnx.save(detector(), path := tmp_path / "model.onnx")
    if optimized:
        saved_by_a_session(path, path := tmp_path / "optimized.onnx")
        assert operators_of(path) >= {"FusedConv", "FusedGemm"}
    model, rng = load(path, device), np.random.default_rng(0)
    for height, width in [(96, 128), (64, 48), (160, 160)]:
        feed = {"image": rng.normal(size=(1, 3, height, width)).astype(np.float32)}
        expected = models.onnxruntime_outputs(path, feed)
        assert len(expected[1]) > 10
        assert len(set(expected[1])) > 1
        for actual, wanted in zip(model.run(feed).values(), expected, strict=True):
            np.testing.assert_allclose(actual.numpy(), wanted, 1e-5, 1e-4, strict=True)


def run(proto, device, feed):
    return [x.numpy() for x in load(proto, device).run(feed).values()]


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.skipif(SAMPLED, reason="the files are too large for the sample")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_kokoro_matches_onnx_runtime_stage_by_stage(device, file):
    """Its vocoder takes sines of thousands of radians, and then phases of bins that hold only
    rounding errors. So each of those stages starts from ONNX Runtime's values."""
    from huggingface_hub import hf_hub_download

    proto = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}"))
    graph, vocoder = proto.graph, "/decoder/decoder/generator"
    stages = [
        "/encoder/F0_proj/Conv",
        f"{vocoder}/m_source/l_sin_gen/Resize_1",
        f"{vocoder}/Concat_3",
    ]
    stages = [f"{name}_output_0" for name in stages]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in stages)
    feed = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 4, 0]]),  # the phonemes of "hello."
        "style": np.random.default_rng(0).normal(0, 0.02, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }
    expected = models.onnxruntime_outputs(proto, feed)
    whole, *_ = run(proto, device, feed)
    assert whole.shape == expected[0].shape
    assert np.isfinite(whole).all()
    for node in graph.node:
        node.input[:] = [f"given {name}" if name in stages else name for name in node.input]
    for name, x in zip(stages, expected[1:], strict=True):
        graph.input.append(onnx.helper.make_tensor_value_info(f"given {name}", 1, x.shape))
        feed[f"given {name}"] = x
    actual = run(proto, device, feed)
    for results in (actual, expected):  # magnitudes and phases
        results[3] = results[3][:, :11] * np.exp(1j * results[3][:, 11:])
    waveform, pitch, angles, spectrum = map(relative_error, actual, expected)
    print(f"{file} on {device}: {pitch=:.1e} {angles=:.1e} {spectrum=:.1e} {waveform=:.1e}")
    assert max(angles, spectrum) < 1e-4
    if file == "model.onnx":
        assert max(pitch, waveform) < 1e-4
        return
    # A last bit can tip a rounding to 8 bits, which tips many more in the layers that follow.
    feed[f"given {stages[2]}"] = np.nextafter(feed[f"given {stages[2]}"], np.inf)
    own = relative_error(models.onnxruntime_outputs(proto, feed)[0], expected[0])
    print(f"A last bit changes ONNX Runtime's waveform by {own:.1e}")
    assert pitch < 1e-2
    assert waveform < 3 * own
