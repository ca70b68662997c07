"""Quantised models run as integer kernels, and give ONNX Runtime's answers."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import SAMPLED, device_sdk, models, sample
from support.traces import read_trace

import device_sdk as sdk
from framework_core.onnx import load

DEVICES = ("custom_cpu", "opencl_gpu")
FLOAT_PRODUCTS = {"matmul", "linear", "feed_forward", "conv2d"}
RNG = np.random.default_rng(0)


def with_weights(text, opset=13, **weights):
    model = models.parsed(text, opset)
    model.opset_import[1].domain = "com.microsoft"
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model


def op_counts(model, feed):
    ops = (op for graph in model.graphs(feed) for op in graph if op.definition)
    return Counter(op.name.removeprefix("dsdk.") for op in ops)


def integers(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("requantized", [False, True])
def test_an_integer_convolution_of_any_rank_pads_with_the_zero_point(rank, requantized):
    window = f"<group = 2, pads = {[1] * rank + [2] * rank}, strides = {[2] * rank}>"
    call = (
        f"QLinearConv {window} (x, xs, xz, w, ws, wz, ys, xz, bias)"
        if requantized
        else f"ConvInteger {window} (x, w, xz, wz)"
    )
    kind = "uint8" if requantized else "int32"
    proto = with_weights(
        f"(uint8[{','.join('?' * (rank + 2))}] x) => ({kind}[] y) {{ y = {call} }}",
        w=integers(np.uint8, 4, 3, *[3] * rank),
        xz=np.uint8(99),
        wz=np.uint8(140),
        xs=np.float32(2**-6),
        ws=np.float32([1, 2, 4, 1]) / 256,
        ys=np.float32(2**-2),
        bias=np.int32([0, 9000, -9000, 5]),
    )
    feed = {"x": integers(np.uint8, 2, 6, *[4] * rank)}
    model = load(proto)
    np.testing.assert_array_equal(model.run(feed)["y"], models.onnxruntime_outputs(proto, feed)[0])
    assert op_counts(model, feed)["quantized_conv2d" if requantized else "integer_conv2d"] == 1


@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero", "is_integer"),
    [
        ((2, 3, 5), (5, 4), (), (4,), True),
        ((2, 1, 3, 5), (3, 5, 4), (1,), (), True),
        ((5,), (5,), (), (), True),
        ((2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4), False),
    ],
)
def test_matmul_integer_takes_every_form_of_zero_point(a, b, a_zero, b_zero, is_integer):
    feed = {"a": integers(np.uint8, *a), "b": integers(np.int8, *b)}
    proto = with_weights(
        "(uint8[] a, int8[] b) => (int32[] y) { y = MatMulInteger(a, b, az, bz) }",
        az=integers(np.uint8, *a_zero),
        bz=integers(np.int8, *b_zero),
    )
    model = load(proto)
    np.testing.assert_array_equal(
        model.run(feed)["y"], ReferenceEvaluator(proto).run(None, feed)[0]
    )
    assert ("integer_matmul" in op_counts(model, feed)) == is_integer


@pytest.mark.parametrize("transposed", [0, 1])
def test_qgemm_scales_its_bias_by_alpha(transposed):
    flags = f"alpha = 0.5, transA = {transposed}, transB = {transposed}"
    proto = with_weights(
        f"(uint8[4, 4] a) => (float[4, 4] y) "
        f"{{ y = com.microsoft.QGemm <{flags}> (a, as, az, b, bs, bz, c) }}",
        **{"as": np.float32(0.1)},
        az=np.uint8(7),
        b=integers(np.uint8, 4, 4),
        bs=np.float32([0.1, 0.2, 0.3, 0.4]),
        bz=integers(np.uint8, 4),
        c=np.int32([9, -900, 0, 50]),
    )
    feed, model = {"a": integers(np.uint8, 4, 4)}, load(proto)
    expected = models.onnxruntime_outputs(proto, feed)[0]
    np.testing.assert_allclose(model.run(feed)["y"], expected, rtol=1e-5, atol=1e-4)
    assert op_counts(model, feed) == {"quantized_linear": 1}


@pytest.mark.parametrize(
    "call",
    [
        "QLinearWhere (mask, x, s, z, other, t, z, t, z)",
        "QLinearAdd (x, s, z, other, t, none, s, z)",
        "QLinearSoftmax <axis = 2, opset = 11> (x, s, z, share, none)",
        "QLinearGlobalAveragePool <channels_last = 1> (x, s, z, t, z)",
    ],
)
def test_a_node_of_onnx_runtimes_domain_gives_its_answer(call):
    proto = with_weights(
        f"(uint8[1, 3, 3, 2] x) => (uint8[] y) {{ y = com.microsoft.{call} }}",
        s=np.float32(0.0213),
        t=np.float32(0.0171),
        z=np.uint8(100),
        mask=[True, False],
        other=integers(np.uint8, 1, 3, 3, 2),
        share=np.float32(1 / 256),
        none=np.uint8(0),
    )
    feed = {"x": integers(np.uint8, 1, 3, 3, 2)}
    expected = models.onnxruntime_outputs(proto, feed)[0]
    np.testing.assert_array_equal(load(proto).run(feed)["y"], expected, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("QLinearTanh (x, s, z, s, z)", "unsupported ONNX operators: com.microsoft.QLinearTanh"),
        ("QLinearSigmoid (x, s)", "cannot have 2 inputs"),
        ("QLinearSoftmax (x, s, z, s, z)", "the attribute opset is missing"),
        ("QLinearConcat <axis = 0> (s, z, x, s)", "each input needs a scale and a zero point"),
    ],
)
def test_a_bad_node_of_onnx_runtimes_domain_is_refused(call, message):
    text = f"(uint8[2] x) => (uint8[2] y) {{ y = com.microsoft.{call} }}"
    with pytest.raises(sdk.Error, match=message):
        load(with_weights(text, s=np.float32(1), z=np.uint8(0))).run({"x": [1, 2]})


def small_network():
    """Four convolutions and three matrix products, among much else that ONNX Runtime quantises.

    The average is over an odd count: else many are ties, which float rounding decides.
    """
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (8, 4, 1, 1), "w4": (6, 16, 3)}
    shapes |= {"w5": (7, 6), "w6": (7, 7), "w7": (7, 5), "table": (9, 7)}
    shapes |= {"b1": (8,), "b2": (8,), "b5": (7,), "b6": (7,)}
    rng = np.random.default_rng(1)
    weights = {name: rng.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}
    return with_weights(
        """(float[4, 3, 12, 12] x, int64[4] ids) => (float[4, 5] logits, float[4, 5] shares) {
            c1 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
            r1 = Relu(c1)
            p1 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r1)
            c2 = Conv <pads = [1, 1, 1, 1], group = 8> (p1, w2, b2)
            r2 = Clip(c2, low, high)
            c3 = Conv <group = 2> (r2, w3)
            sum = Add(c3, p1)
            leaky = LeakyRelu <alpha = 0.2> (sum)
            gate = Sigmoid(c3)
            gated = Mul(gate, p1)
            both = Concat <axis = 1> (leaky, gated)
            p2 = AveragePool <kernel_shape = [3, 3]> (both)
            line = Reshape(p2, shape)
            c4 = Conv(line, w4)
            p3 = GlobalAveragePool(c4)
            flat = Flatten(p3)
            g = Gemm <transB = 1> (flat, w5, b5)
            rows = Gather(table, ids)
            chosen = Add(g, rows)
            m = MatMul(chosen, w6)
            biased = Add(m, b6)
            r3 = Relu(biased)
            logits = MatMul(r3, w7)
            shares = Softmax(logits)
        }""",
        low=np.float32(0),
        high=np.float32(6),
        shape=[4, 16, 16],
        **weights,
    )


def quantized_by_onnx_runtime(path, form, signed, per_channel, feed):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    proto = small_network()
    del proto.opset_import[1]
    kind = q.QuantType.QInt8 if signed else q.QuantType.QUInt8
    # Its own uint8 by int8 kernels saturate without VNNI, unless weights have 7 bits. With a scale
    # for each channel, it may write int8 weights unasked.
    options = {"per_channel": per_channel, "weight_type": kind}
    options["reduce_range"] = signed or per_channel
    if form == "dynamic":
        q.quantize_dynamic(proto, path, **options)
    else:
        chosen = q.QuantFormat[form]
        q.quantize_static(proto, path, Reader(), chosen, activation_type=kind, **options)


FILES = [
    (device, form, signed, per_channel)
    for device in DEVICES
    for form in ("QDQ", "QOperator", "dynamic")
    for signed in (False, True)
    for per_channel in (False, True)
    if device == DEVICES[0] or (signed and per_channel)
]


@pytest.mark.heavy
@pytest.mark.parametrize(("device", "form", "signed", "per_channel"), sample(FILES, 4))
def test_a_file_from_onnx_runtimes_quantizer_is_one_kernel_a_layer(
    tmp_path, device, form, signed, per_channel
):
    rng, path = np.random.default_rng(2), tmp_path / "int8.onnx"
    feed = {"x": rng.normal(size=(4, 3, 12, 12)).astype("f4"), "ids": np.array([8, 0, 3, 3])}
    quantized_by_onnx_runtime(path, form, signed, per_channel, feed)
    model = load(path, device)
    counts = op_counts(model, feed)
    assert (counts["quantized_conv2d"], counts["quantized_linear"]) == (4, 3), counts
    assert not FLOAT_PRODUCTS & counts.keys()
    assert "relu" not in counts or form == "dynamic"
    expected = models.onnxruntime_outputs(path, feed, optimize=False)
    for outputs in (model.run(feed), load(path, device, optimize=False).run(feed)):
        for actual, wanted in zip(outputs.values(), expected, strict=True):
            # A value near a tie may round the other way, and move an output by one of 255 steps.
            assert np.abs(actual.numpy() - wanted).max() <= 1.01 * np.ptp([*wanted.flat, 0]) / 255


def cosines(first, second, mask):
    """Of sentence embeddings, which are the means of their tokens' hidden states."""
    a, b = ((np.asarray(hidden) * mask[..., None]).sum(1) for hidden in (first, second))
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.heavy
@pytest.mark.parametrize("device", sample(DEVICES, 1))
def test_int8_minilm_embeds_a_sentence_as_float32_does(device):
    (path, feed), (original, _) = models.minilm(models.MINILM_INT8), models.minilm()
    model = load(path, device)
    for row, length in sample(enumerate(feed["attention_mask"].sum(1)), 1):
        alone = {name: ids[row : row + 1, :length] for name, ids in feed.items()}
        (ours,), (theirs,) = model.run(alone).values(), models.onnxruntime_outputs(original, alone)
        (cosine,) = cosines(ours, theirs, alone["attention_mask"])
        print(f"int8 MiniLM on {device}: a cosine of {cosine:.4f} with float32")
        assert cosine >= 0.98


@pytest.mark.heavy
@pytest.mark.parametrize("device", DEVICES[:1] if SAMPLED else DEVICES)
def test_int8_minilm_runs_strictly_as_integer_kernels(tmp_path, device):
    """A padded batch shares its scales, so it is held to ONNX Runtime's run of the same file."""
    path, feed = models.minilm(models.MINILM_INT8)
    flags = ["--strict", "--output", tmp_path / "out.npz", "--trace", tmp_path / "trace.json"]
    for name, values in feed.items():
        np.save(tmp_path / name, values)
        flags += ["--input", f"{name}={tmp_path / name}.npy"]
    device_sdk("run", path, "--device", device, *flags)
    (ours,) = np.load(tmp_path / "out.npz").values()
    (theirs,) = models.onnxruntime_outputs(path, feed)
    assert cosines(ours, theirs, feed["attention_mask"]).min() > 0.998

    events = read_trace(tmp_path / "trace.json")["traceEvents"]
    launches = Counter(x["name"] for x in events if x.get("flow_out"))
    assert (launches["dynamic_quantize"], launches["quantized_linear"]) == (24, 36), launches
    assert not FLOAT_PRODUCTS & launches.keys()
