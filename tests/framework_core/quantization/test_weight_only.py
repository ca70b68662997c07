"""Weights of 4 and 8 bits, in files that ONNX Runtime runs too."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import decoders, device_sdk, models

import device_sdk as sdk
from framework_core.onnx import load
from framework_core.quantization import preprocessing, quantize_weights
from framework_core.quantization.weight_only import pack

RNG = np.random.default_rng(0)
LAYERS = """(int64[n] ids) => (float[n, 20] y) {
    x = Gather(table, ids)
    [first] a = MatMul(x, w1)
    [second] b = Gemm <transB = 1> (a, w2, bias)
    [scaled] c = Gemm <alpha = 0.5> (b, w3)
    head = Transpose(table)
    [tied] y = MatMul(c, head)
}"""
SHAPES = {"table": (20, 64), "w1": (64, 40), "w2": (48, 40), "bias": (1, 48), "w3": (48, 64)}
FEED = {"ids": np.arange(-2, 12)}


def layers(dtype=np.float32):
    model = models.parsed(LAYERS if dtype == np.float32 else LAYERS.replace("float", "float16"))
    for name, shape in SHAPES.items():
        values = np.random.default_rng(shape).normal(0, 0.2, shape).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


@settings(max_examples=20)
@given(st.sampled_from([4, 8]), st.sampled_from([16, 32, 128]), st.integers(1, 200))
def test_packing_reports_its_error(bits, size, k):
    matrix = (RNG.normal(size=(5, k)) * [[1], [0], [1e-6], [1e3], [-1]]).astype(np.float32)
    packed, scales, reported = pack(matrix, bits, size)
    unsigned = np.stack([packed & 15, packed >> 4], -1) if bits == 4 else packed
    steps = unsigned.reshape(5, -1, size) - 2.0 ** (bits - 1)
    restored = (steps * scales[..., None]).reshape(5, -1)
    assert not restored[:, k:].any()
    assert reported == pytest.approx(error(restored[:, :k], matrix), abs=1e-9)
    assert reported < 2.0 ** (1.5 - bits)


def test_the_search_for_a_scale_beats_plain_rounding():
    groups = RNG.normal(size=(500, 32)).astype(np.float32)
    step = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    assert pack(groups, 4, 32)[2] < 0.97 * error(np.rint(groups / step).clip(-8, 7) * step, groups)


@pytest.mark.parametrize(("bits", "most"), [(4, 0.2), (8, 0.025)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_both_runtimes_run_the_file(tmp_path, bits, most, dtype):
    model, path = layers(dtype), tmp_path / "packed.onnx"
    report = quantize_weights(model, path, bits=bits)
    assert model == layers(dtype)
    assert list(report.layers) == ["first", "second", "tied"]
    assert report.notes == ("Left in float: 1 Gemm: it has transA, alpha or beta",)
    written = onnx.load(path)
    onnx.checker.check_model(written)
    assert SHAPES.keys() & {x.name for x in written.graph.initializer} == {"bias", "w3"}
    (expected,), (theirs,) = (models.onnxruntime_outputs(x, FEED) for x in (model, path))
    assert 0 < error(theirs, expected) < most
    assert error(load(path).run(FEED)["y"], theirs) < 0.025


def test_an_embedding_that_is_the_transpose_of_a_weight_shares_its_bytes(tmp_path):
    text = (
        "(int64[n] ids) => (float[n, 20] y) {t = Transpose(w) x = Gather(t, ids) y = MatMul(x, w)}"
    )
    model, weight = models.parsed(text), RNG.normal(size=(64, 20)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    quantize_weights(model, path := tmp_path / "packed.onnx", bits=8)
    assert "w" not in {x.name for x in onnx.load(path).graph.initializer}
    assert error(models.onnxruntime_outputs(path, FEED), weight.T[FEED["ids"]] @ weight) < 0.02


def test_a_decoder_keeps_its_other_operators(tmp_path):
    quantize_weights(decoders.tiny_decoder(), tmp_path / "packed.onnx", bits=8)
    packed, plain = (
        decoders.Decoder(load(x)) for x in (tmp_path / "packed.onnx", decoders.tiny_decoder())
    )
    assert error(packed([[1, 2, 3]])[0], plain([[1, 2, 3]])[0]) < 0.1


def test_external_weights_are_read_and_a_large_result_gets_its_own(tmp_path, monkeypatch):
    onnx.save(layers(), tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0)
    quantize_weights(tmp_path / "a.onnx", tmp_path / "whole.onnx")
    monkeypatch.setattr(preprocessing, "MESSAGE_LIMIT", 100)
    quantize_weights(tmp_path / "a.onnx", tmp_path / "split.onnx")
    assert [x.name for x in tmp_path.glob("*.onnx.data")] == ["split.onnx.data"]
    whole, split = (
        models.onnxruntime_outputs(tmp_path / f"{x}.onnx", FEED) for x in ("whole", "split")
    )
    np.testing.assert_array_equal(whole, split)


@pytest.mark.parametrize("name", ["tied", "table", "y"])
def test_a_skipped_layer_keeps_its_float_weights(tmp_path, name):
    report = quantize_weights(layers(), tmp_path / "packed.onnx", skip=name)
    assert (report.skipped, list(report.layers)) == (("tied",), ["first", "second"])
    assert "GatherBlockQuantized" not in {
        x.op_type for x in onnx.load(tmp_path / "packed.onnx").graph.node
    }


def test_mistakes_are_named_and_nothing_is_written(tmp_path):
    broken = layers()
    broken.graph.initializer[1].raw_data = np.full((64, 40), np.nan, np.float32).tobytes()
    for model, options, message in (
        (layers(), {"bits": 3}, "must be 4 or 8"),
        (layers(), {"group_size": 48}, "one of 16, 32"),
        (layers(), {"skip": ["frist"]}, "Did you mean 'first'"),
        (layers(), {"skip": ["first", "second", "tied"]}, "every layer is skipped"),
        (decoders.tiny_decoder("int4"), {}, "nothing to quantise"),
        (broken, {}, "'w1' holds NaN"),
    ):
        with pytest.raises(sdk.Error, match=message):
            quantize_weights(model, tmp_path / "packed.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("output", ["a.onnx", "b.onnx"])
def test_the_model_and_its_data_are_never_overwritten(tmp_path, output):
    onnx.save(layers(), tmp_path / "a.onnx", save_as_external_data=True, location="b.onnx.data")
    with pytest.raises(sdk.InvalidArgumentError, match="would overwrite"):
        quantize_weights(tmp_path / "a.onnx", tmp_path / output)


@pytest.mark.heavy
def test_the_command(tmp_path):
    onnx.save(layers(), tmp_path / "a.onnx")
    command = ("quantize", tmp_path / "a.onnx", "--output", tmp_path / "b.onnx")
    assert "second" in device_sdk(*command, "--bits", "4", "--group-size", "16").stdout
    assert "block_size: int = 16" in onnx.printer.to_text(onnx.load(tmp_path / "b.onnx"))
    for flags, message in (
        ((), "Give --calibration"),
        (("--group-size", "16"), "--group-size needs --bits"),
        (("--bits", "4", "--percentile", "0"), "--percentile does not go with --bits"),
    ):
        assert message in device_sdk(*command, *flags, status=2).stderr
