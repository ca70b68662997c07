"""Whole networks, quantised, here and in ONNX Runtime with its default options."""

import numpy as np
import onnx
import pytest
from support import SAMPLED, digits, models, sample
from support.quantizing import distance, normal, products

from framework_core.onnx import load
from framework_core.quantization import quantize_onnx

pytestmark = pytest.mark.heavy

DEVICES = ["custom_cpu"] if SAMPLED else ["custom_cpu", "opencl_gpu"]
#: Model-written, and none of them among `models.SENTENCES`.
TEXTS = (
    "The harbour was empty when the ferry finally came in.",
    "How long should bread rest before it is cut?",
    "Interest rates rose again in March, and house prices fell.",
    "She tuned the violin, closed her eyes and began.",
    "No.",
    "A compiler turns source code into instructions that a processor can run.",
    "Take two tablets a day with water, after meals, for a week.",
    "The visitors lost 3-1 although they had led at half time.",
    "Glaciers carved these valleys about twenty thousand years ago.",
    "Thanks, see you tomorrow!",
    "Tenants must give a month's notice in writing before they leave.",
    "My order arrived late and the box was crushed.",
)


def checked_run(path, source, feed, device="custom_cpu"):
    """Our result, the float model's, and the model. Both runtimes agree to within the noise."""
    onnx.checker.check_model(path, full_check=True)
    (exact,), (theirs,) = (models.onnxruntime_outputs(each, feed) for each in (source, path))
    model = load(path, device)
    (ours,) = (x.numpy() for x in model.run(feed).values())
    apart, noise = distance(ours, theirs), distance(theirs, exact)
    print(f"{device}: {apart:.2g} from ONNX Runtime, whose quantisation noise is {noise:.2g}")
    assert apart <= noise
    return ours, exact, model


@pytest.fixture(scope="module")
def trained():
    return digits.as_onnx(digits.example().train("custom_cpu")[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("percentile", sample([None, 99.99], 1))
def test_the_digits_lose_at_most_one_point(trained, tmp_path, percentile, device):
    (images, _), (held_out, labels) = digits.arrays()
    path, feed = tmp_path / "int8.onnx", {"images": held_out}
    quantize_onnx(trained, {"images": images}, path, percentile=percentile, device=device)
    ours, exact, model = checked_run(path, trained, feed, device)
    assert products(model.graphs(feed)) == ["quantized_conv2d"] * 2 + ["quantized_linear"] * 2
    before, after = (100 * np.mean(logits.argmax(axis=1) == labels) for logits in (exact, ours))
    print(f"accuracy: {before:.2f} in float32, {after:.2f} in int8")
    assert before >= 97
    assert after >= before - 1


def test_signed_weights_agree_once_onnx_runtime_is_told_not_to_saturate(trained, tmp_path):
    import onnxruntime

    path, feed = tmp_path / "int8.onnx", {"images": digits.arrays()[1][0]}
    report = quantize_onnx(trained, feed, path, signed_weights=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (theirs,) = onnxruntime.InferenceSession(path, options).run(None, feed)
    assert distance(load(path).run(feed)["logits"], theirs) <= report.outputs["logits"]


if not SAMPLED:

    @pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "inception_v2", "resnet50"])
    def test_convolutional_networks(tmp_path, name):
        source, path = models.light_network(name), tmp_path / "int8.onnx"
        feed = {source.graph.input[0].name: normal(1, 3, 224, 224)}
        report = quantize_onnx(source, feed, path)
        ours, exact, model = checked_run(path, source, feed)
        assert distance(ours, exact) < 0.1
        found = products(model.graphs(feed))
        assert len(found) == len(report.layers)
        assert set(found) <= {"quantized_conv2d", "quantized_linear"}

    def test_minilm_keeps_its_embeddings_and_gains_from_skipping_what_is_advised(tmp_path):
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(hf_hub_download(models.MINILM, "tokenizer.json"))
        tokenizer.enable_padding(length=20)
        ids = np.array([tokenizer.encode(text).ids for text in TEXTS])
        data = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
        (source, feed), path = models.minilm(), tmp_path / "int8.onnx"

        def cosines(skip):
            report = quantize_onnx(source, data, path, skip=skip)
            *states, model = checked_run(path, source, feed)
            assert products(model.graphs(feed)).count("quantized_linear") == 36 - len(skip)
            a, b = ((x * feed["attention_mask"][..., None]).sum(axis=1) for x in states)
            result = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
            print(f"{len(skip)} skipped: cosines {result}, output error {report.outputs}")
            return result, sorted(report.layers, key=lambda name: -report.layers[name].effect)

        whole, worst = cosines([])
        spared, _ = cosines(worst[:6])
        assert whole.min() >= 0.97
        assert spared.min() >= 0.98
        assert spared.mean() > whole.mean()
