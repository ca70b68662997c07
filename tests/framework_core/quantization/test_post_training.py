import numpy as np
import onnx
import pytest
from support import models
from support.quantizing import distance, normal, products, quantized_layers, small_cnn, weighted

import device_sdk as sdk
from framework_core.onnx import load
from framework_core.quantization import quantize_onnx

IMAGES = {"x": normal(20, 2, 6, 6)}
ROWS = {"x": normal(20, 8)}


@pytest.fixture
def quantize(tmp_path):
    """Also holds the file to the checker, and the reported error to ONNX Runtime's."""

    def call(model, data, feed=None, noise=0.04, **options):
        before = model.SerializeToString()
        report = quantize_onnx(model, data, tmp_path / "int8.onnx", **options)
        assert model.SerializeToString() == before
        result = onnx.load(tmp_path / "int8.onnx")
        onnx.checker.check_model(result, full_check=True)
        assert quantized_layers(result) == list(report.layers)
        expected, actual = (models.onnxruntime_outputs(m, feed or data) for m in (model, result))
        errors = list(map(distance, actual, expected))
        assert max(errors) < noise
        if feed is None:
            assert list(report.outputs.values()) == pytest.approx(errors, rel=0.05, abs=1e-5)
        return result, report

    return call


def kinds(model):
    return [node.op_type for node in model.graph.node]


def constants(model):
    return {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_batch_norm_is_folded_at_any_opset(quantize, opset):
    result, report = quantize(small_cnn(opset=opset), IMAGES)
    assert list(report.layers) == ["first", "second", "head"]
    assert "BatchNormalization" not in kinds(result)
    assert all(x.ndim < 2 for x in constants(result).values() if x.dtype == np.float32)


@pytest.mark.parametrize("signed", [False, True])
def test_the_file_runs_on_integer_kernels(tmp_path, signed):
    quantize_onnx(small_cnn(), IMAGES, tmp_path / "q.onnx", signed_weights=signed)
    model = load(tmp_path / "q.onnx")
    assert products(model.graphs(IMAGES)) == [*["quantized_conv2d"] * 2, "quantized_linear"]
    (expected,) = models.onnxruntime_outputs(small_cnn(), IMAGES)
    assert distance(model.run(IMAGES)["y"], expected) < 0.04


@pytest.mark.parametrize(("signed", "dtype", "zero"), [(False, np.uint8, 128), (True, np.int8, 0)])
def test_the_stored_numbers(tmp_path, signed, dtype, zero):
    model = weighted(
        "(float[n, 2] x) => (float[n, 2] y) { y = Gemm(x, w, b) }",
        w=np.float32([[127, 0.75], [-2.5, -63.5]]),
        b=np.float32([3, -1]),
    )
    data = {"x": np.float32([[-2.5, 0], [61.25, 1]])}
    quantize_onnx(model, data, tmp_path / "q.onnx", signed_weights=signed)
    stored = constants(onnx.load(tmp_path / "q.onnx"))
    assert (stored["x_scale"], stored["x_zero_point"]) == (0.25, 10)
    assert (stored["w_scale"].tolist(), stored["w_zero_point"].tolist()) == ([1, 0.5], [zero] * 2)
    assert stored["w_quantized"].dtype == dtype
    assert (stored["w_quantized"].astype(int) - zero).tolist() == [[127, 2], [-2, -127]]
    assert stored["b_quantized"].tolist() == [12, -8]


def test_a_percentile_ignores_an_outlier(quantize):
    model = weighted("(float[n, 8] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=(8, 4))
    data = {"x": normal(500, 8)}
    data["x"][0, 0] = 1000
    quantize(model, data, ROWS, percentile=99.9)
    with pytest.raises(AssertionError):
        quantize(model, data, ROWS)


def test_the_report_names_the_layer_to_skip(quantize):
    """One feature dwarfs the others at the input of the middle layer, which ignores it."""
    first, middle = normal(8, 8), normal(8, 8, seed=5)
    first[:, 0] *= 300
    middle[0] = 0
    model = weighted(
        """(float[n, 8] x) => (float[n, 8] y) {
            a = MatMul(x, first) b = MatMul(a, middle) y = MatMul(b, last) }""",
        first=first,
        middle=middle,
        last=(8, 8),
    )
    _, report = quantize(model, ROWS, noise=2)
    _, culprit, after = report.layers.values()
    assert min(culprit.alone, culprit.effect, after.accumulated) > 0.3
    assert max(after.alone, after.effect) < 0.03
    assert "to skip first: MatMul_1," in str(report)
    _, report = quantize(model, ROWS, skip=["MatMul_1"])
    assert (list(report.layers), report.skipped) == (["MatMul_0", "MatMul_2"], ("MatMul_1",))


def test_a_layers_effect_is_the_error_with_all_others_skipped(quantize):
    data = {"x": IMAGES["x"][:16]}
    _, whole = quantize(small_cnn(), data)
    _, single = quantize(small_cnn(), data, skip=["first", "second"])
    alone = single.layers["head"]
    assert alone.effect == alone.alone == pytest.approx(single.outputs["y"], rel=1e-4)
    assert whole.layers["head"].effect == pytest.approx(single.outputs["y"], rel=0.5)


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("second", ["first", "head"]),
        ("w3", ["first", "second"]),
        ("norm", ["second", "head"]),
        ("x", ["second", "head"]),
        ("a", ["second", "head"]),
        ("c", ["head"]),
        ("e", ["first", "second", "head"]),
    ],
)
def test_what_is_skipped_stays_float(quantize, name, left):
    result, report = quantize(small_cnn(), IMAGES, skip=name)
    assert list(report.layers) == left
    nodes = result.graph.node
    assert name not in [node.input[0] for node in nodes if node.op_type == "QuantizeLinear"]
    rounded = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert not any(rounded.intersection(n.input) for n in nodes if n.name in report.skipped)


def test_dead_channels_keep_their_bias(quantize):
    weight = normal(8, 4)
    weight[:, 0], weight[:, 1], weight[:, 2] = 0, 1e-30, 0
    bias = np.float32([0.37, -900, 0, 1])
    model = weighted("(float[n, 8] x) => (float[n, 4] y) { y = Gemm(x, w, b) }", w=weight, b=bias)
    result, _ = quantize(model, ROWS)
    for y in (*models.onnxruntime_outputs(result, ROWS), load(result).run(ROWS)["y"].numpy()):
        np.testing.assert_allclose(y[:, :3], np.tile(bias[:3], (20, 1)), rtol=1e-5, atol=1e-9)


def test_a_dead_batch_norm_channel(quantize):
    quantize(small_cnn(gamma=np.float32([0, -1, 1e-20, 2])), IMAGES)


def test_a_long_sum_stays_within_int32(quantize):
    model = weighted(
        "(float[n, 70000] x) => (float[n, 1] y) { y = MatMul(x, w) }",
        w=np.ones((70000, 1), np.float32),
    )
    quantize(model, {"x": np.ones((1, 70000), np.float32)})


def test_samples_that_are_all_zero_are_pointed_out(quantize):
    _, report = quantize(small_cnn(), {"x": IMAGES["x"] * 0})
    assert "x is 0 in every calibration sample" in report.notes


def test_a_shared_weight_is_stored_once_and_still_serves_float_readers(quantize):
    model = weighted(
        """(float[n, 8] x) => (float[n, 8] y, float[8, 8] z) {
            a = MatMul(x, w) b = MatMul(a, w) t = Transpose(w) y = MatMul(b, t) z = Neg(w) }""",
        w=(8, 8),
    )
    result, report = quantize(model, ROWS)
    assert (len(report.layers), report.outputs["z"]) == (3, 0)
    assert sum(x.dtype == np.uint8 and x.ndim == 2 for x in constants(result).values()) == 2


def test_folding_changes_no_other_reader(quantize):
    model = weighted(
        """(float[n, 2, 6, 6] x) => (float[n, 3, 4, 4] y, float[n, 3, 4, 4] z) {
            a = Conv(x, w) b = Mul(a, factor) y = Add(shift, b)
            c = Conv(x, w) d = BatchNormalization(c, g, g, g, v) z = Add(c, d) }""",
        w=(3, 2, 3, 3),
        factor=(3, 1, 1),
        shift=(1, 3, 1, 1),
        g=(3,),
        v=np.ones(3, np.float32),
    )
    result, _ = quantize(model, IMAGES)
    assert [kinds(result).count(kind) for kind in ("Mul", "Add", "BatchNormalization")] == [0, 1, 1]


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Gemm <alpha = 0.5, beta = 2.0> (x, w, b)", {"w": (8, 8), "b": (8,)}),
        ("y = Gemm(x, w, b)", {"w": (8, 8), "b": (1, 8)}),
        ("y = Gemm(x, w, b)", {"w": (8, 8), "b": ()}),
        ("y = Gemm <transB = 1> (x, w, x)", {"w": (8, 8)}),
        ("t = Transpose(x) y = Gemm <transA = 1> (t, w)", {"w": (8, 8)}),
        (
            "a = Gemm(x, w) y = BatchNormalization(a, b, b, b, v)",
            {"w": (8, 8), "b": (8,), "v": np.ones(8, np.float32)},
        ),
        ("a = MatMul(x, w) y = Clip(a, low)", {"w": (8, 8), "low": ()}),
        ("c = Cast <to = 1> (w) y = MatMul(x, c)", {"w": normal(8, 8).astype(np.float16)}),
        (
            "s = Constant <value = int64[3] {-1, 2, 4}> () a = Reshape(x, s) "
            "c = Conv <group = 2, pads = [1, 1]> (a, w) y = Flatten(c)",
            {"w": (2, 1, 3)},
        ),
    ],
)
def test_the_forms_of_a_layer(quantize, body, weights):
    model = weighted(f"(float[n, 8] x) => (float[n, 8] y) {{ {body} }}", **weights)
    assert len(quantize(model, ROWS)[1].layers) == 1


def test_functions_are_quantized_and_branches_left_alone(quantize):
    model = weighted(
        """(float[n, 8] x, bool flag) => (float[n, 8] y) {
            a = acme.Dense(x, w)
            y = If(flag) <
                then_branch = yes () => (float[n, 8] p) { p = MatMul(a, w) },
                else_branch = no () => (float[n, 8] q) { q = Neg(a) }>
        }
        <domain: "acme", opset_import: ["" : 13]> Dense (x, w) => (y) { y = MatMul(x, w) }""",
        w=(8, 8),
    )
    _, report = quantize(model, ROWS | {"flag": np.arange(20) < 9}, ROWS | {"flag": np.array(True)})
    assert len(report.layers) == 1
    assert "Left in float: 1 MatMul: inside If, Loop or Scan" in report.notes


def test_an_old_encoder_keeps_its_attention_and_its_metadata(quantize):
    model = models.tiny_encoder()
    model.metadata_props.add(key="licence", value="Apache-2.0")
    result, _ = quantize(model, {"ids": np.arange(60).reshape(12, 5) % 20})
    assert "Flatten" not in kinds(result)
    assert result.metadata_props == model.metadata_props
    assert result.graph.input == model.graph.input


def test_an_old_softmax_over_several_axes_keeps_its_meaning(quantize):
    model = weighted(
        """(float[n, 2, 6, 6] x) => (float[n, 2, 6, 6] y) {
            a = MatMul(x, w) y = Softmax <axis = 2> (a) }""",
        11,
        w=normal(6, 6) / 4,
    )
    quantize(model, IMAGES)


def test_weights_that_are_listed_as_inputs(quantize):
    model = weighted(
        "(float[n, 8] x, float[8, 8] w) => (float[n, 8] y) { y = MatMul(x, w) }", 9, w=(8, 8)
    )
    model.ir_version = 3
    result, _ = quantize(model, ROWS)
    assert [info.name for info in result.graph.input] == ["x"]


@pytest.mark.parametrize("batch", [1, 8, 32])
def test_a_fixed_batch_size_sees_every_sample(quantize, batch):
    data = {"x": IMAGES["x"].copy()}
    data["x"][-1, 0, 0, 0] = 5
    feed = {"x": np.resize(data["x"], (batch, 2, 6, 6))}
    result, report = quantize(small_cnn(batch), data, feed)
    assert report.samples == 20
    assert constants(result)["x_scale"] == pytest.approx((5 - data["x"].min()) / 255)


def test_external_weights_are_taken_in_and_never_overwritten(tmp_path):
    source = tmp_path / "float.onnx"
    onnx.save(small_cnn(), source, save_as_external_data=True, location="w", size_threshold=0)
    with pytest.raises(ValueError, match="would overwrite"):
        quantize_onnx(source, IMAGES, tmp_path / "w")
    quantize_onnx(source, IMAGES, tmp_path / "a.onnx", skip=["head"])
    quantize_onnx(small_cnn(), IMAGES, tmp_path / "b.onnx", skip=["head"])
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def _rows(body, kind="float", **weights):
    return weighted(f"({kind}[n, 8] x) => ({kind}[n, 8] y) {{ {body} }}", **weights)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (small_cnn(), {"skip": ["secnd"]}, "cannot skip 'secnd'.*Did you mean 'second'"),
        (small_cnn(), {"skip": ["zzz"]}, "Known: first, head, second"),
        (small_cnn(), {"skip": ["first", "second", "head"]}, "every layer is skipped"),
        (small_cnn(), {"percentile": 0.999}, "above 50"),
        (small_cnn(), {"percentile": float("nan")}, "above 50"),
        (small_cnn(variance=-np.ones(4, np.float32)), {}, "weights of 'first' hold NaN"),
        (_rows("y = Relu(x)"), {}, "no Conv, Gemm or MatMul"),
        (_rows("y = MatMul(x, w)", "double", w=np.eye(8)), {}, "float64, not float32"),
        (_rows("a = Log(x) y = MatMul(a, w)", w=(8, 8)), {}, "tensor 'a' holds NaN"),
        (_rows("y = MatMul(x, w)", w=(7, 8)), {}, "fails on calibration sample 0: node"),
        (_rows("y = acme.Magic(x)"), {}, "unsupported ONNX operators: acme.Magic"),
        (onnx.ModelProto(), {}, "empty or damaged"),
        (b"bytes", {}, "a path or a ModelProto"),
    ],
)
def test_what_cannot_be_quantized_says_why(tmp_path, model, options, message):
    data = IMAGES if "Conv" in str(model) else ROWS
    with pytest.raises(sdk.Error, match=message):
        quantize_onnx(model, data, tmp_path / "q.onnx", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_fixed_batch_is_not_filled_without_bound(tmp_path):
    model = _rows("y = MatMul(x, w)", w=(8, 8))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2**40
    with pytest.raises(sdk.InvalidArgumentError, match="2 calibration samples are too few"):
        quantize_onnx(model, {"x": normal(2, 8)}, tmp_path / "out.onnx")


@pytest.mark.parametrize("flag", [2, -1])
def test_any_flag_but_zero_transposes(tmp_path, flag):
    model = _rows(f"y = Gemm <transB = {flag}> (x, w)", w=(5, 8))
    quantize_onnx(model, {"x": normal(8, 8)}, tmp_path / "out.onnx")
    assert (5,) in [x.shape for x in constants(onnx.load(tmp_path / "out.onnx")).values()]


def test_a_name_that_is_made_twice_or_is_no_text_is_refused(tmp_path):
    twice = _rows("y = MatMul(x, w)  y = Relu(y)", w=(8, 8))
    data = _rows("[layer] y = MatMul(x, w)", w=(8, 8)).SerializeToString()
    damaged = onnx.load_from_string(data.replace(b"layer", b"l\xffyer"))
    for model, text in ((twice, "makes 'y' more than once"), (damaged, "not UTF-8")):
        with pytest.raises(sdk.InvalidArgumentError, match=text):
            quantize_onnx(model, {"x": normal(8, 8)}, tmp_path / "out.onnx")


def test_a_quantized_model_is_refused(quantize):
    result, _ = quantize(small_cnn(), IMAGES)
    with pytest.raises(ValueError, match="already quantised"):
        quantize(result, IMAGES)
