"""Operators against ONNX Runtime: in old opsets, and with attributes that the node tests omit."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import models

import device_sdk as sdk
from framework_core.lowering.windows import Axis
from framework_core.onnx import backend, load

brief = settings(max_examples=25)


def floats(*shape):
    return np.asarray(np.random.default_rng([len(shape), *shape]).normal(size=shape), np.float32)


def ints(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


def small(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def one_node(kind, opset, inputs, outputs=1, **attributes):
    """A model whose first input is fed, and whose others are initializers."""
    helper = onnx.helper
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    node = helper.make_node(kind, names, [f"y{i}" for i in range(outputs)], **attributes)
    fed = [
        helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for x in inputs[:1]
    ]
    pairs = list(zip(inputs, names, strict=True))[1:]
    weights = [onnx.numpy_helper.from_array(np.asarray(x), name) for x, name in pairs if name]
    results = [onnx.ValueInfoProto(name=name) for name in node.output]
    graph = helper.make_graph([node], "g", fed, results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def compare(kind, opset, inputs, **attributes):
    model, feed = one_node(kind, opset, inputs, **attributes), {"x0": inputs[0]}
    results = backend.run_model(model, feed)
    for actual, expected in zip(results, models.onnxruntime_outputs(model, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)


X, IMAGES = floats(2, 3, 4), floats(2, 4, 5, 6)
CHANNELS = [floats(4), floats(4) + 1, floats(4) / 2, abs(floats(4))]
SIGNS = ints(7, -7, 7, -7, 6, -6, 0), ints(2, 2, -2, -2, 3, -3, 5)
U8, I8 = np.uint8(131), np.int8(-3)
SCALE = np.float32(0.02)
CASES = [
    *[(kind, 9, [X], {}) for kind in ("Elu", "Selu", "HardSigmoid", "LeakyRelu", "Softsign")],
    *[(kind, 9, [X * 60], {}) for kind in ("Softplus", "Shrink", "Clip", "Flatten", "ArgMin")],
    *[(kind, 11, [X], {}) for kind in ("Softmax", "LogSoftmax", "Hardmax")],
    *[(f"Reduce{name}", 11, [X], {"axes": [0, -1]}) for name in ("L1", "L2", "LogSumExp", "Max")],
    *[(f"Reduce{name}", 9, [X], {"keepdims": 0}) for name in ("Sum", "SumSquare", "Prod", "Mean")],
    *[(kind, 7, [X, X * X], {}) for kind in ("Max", "Min", "Mean", "Sum", "Less", "Greater")],
    ("BatchNormalization", 7, [IMAGES, *CHANNELS], {}),
    ("BatchNormalization", 8, [X, X[0], X[1], X[0] * 2, abs(X[1])], {"spatial": 0}),
    ("Cast", 7, [X * 9], {"to": onnx.TensorProto.INT32}),
    ("Flatten", 7, [X], {"axis": 2}),
    ("Gemm", 7, [floats(4, 3), floats(5, 4), floats(5)], {"transA": 1, "transB": 1}),
    ("MatMul", 8, [X, floats(4, 2)], {}),
    ("MaxPool", 7, [IMAGES], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
    ("PRelu", 7, [IMAGES, floats(4, 1, 1)], {}),
    ("Upsample", 7, [IMAGES], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    ("Upsample", 8, [IMAGES], {"scales": [1.0, 1.0, 2.0, 3.0], "mode": "linear"}),
    ("LayerNormalization", 11, [X, floats(4), floats(4) + 1], {}),
    ("ReduceMean", 13, [ints(-3, -4, 0)], {}),
    ("ReduceL2", 13, [ints(3, 5).astype(np.int32)], {}),
    ("ReduceLogSumExp", 13, [f32([900, 901], [-900, -901])], {"axes": [1]}),
    ("Div", 9, SIGNS, {}),
    ("Mod", 10, SIGNS, {}),
    ("Mod", 10, SIGNS, {"fmod": 1}),
    ("Mod", 10, [X * 5, floats(4)], {"fmod": 1}),
    ("Clip", 9, [X], {"min": -0.5, "max": 0.25}),
    ("Clip", 11, [X, None, np.float32(0.1)], {}),
    ("Celu", 12, [X], {"alpha": 2.0}),
    ("ThresholdedRelu", 10, [X], {"alpha": 0.3}),
    ("PRelu", 9, [IMAGES, floats(4, 1, 1)], {}),
    ("Where", 9, [X > 0, np.float32(1), np.float32(-2)], {}),
    ("Slice", 9, [X], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 2]}),
    ("Slice", 10, [X, ints(-1), ints(-(2**63)), ints(2), ints(-2)], {}),
    ("Split", 11, [X], {"axis": -1, "split": [1, 3], "outputs": 2}),
    ("Squeeze", 9, [X[:1, :1]], {"axes": [1]}),
    ("Unsqueeze", 11, [X], {"axes": [-1, 1]}),
    ("Pad", 9, [X], {"pads": [0, 1, -1, 1, 0, 2], "value": 1.5}),
    ("Pad", 9, [X], {"pads": [0, 2, 1, 0, 1, 3], "mode": "reflect"}),
    ("Pad", 11, [X, ints(0, -1, 2, 0, 2, -1)], {"mode": "edge"}),
    ("Pad", 19, [X, ints(2, 3), None, ints(-1)], {"mode": "wrap"}),
    ("Tile", 9, [X, ints(2, 1, 3)], {}),
    ("DepthToSpace", 9, [IMAGES], {"blocksize": 2}),
    ("SpaceToDepth", 9, [floats(1, 2, 4, 6)], {"blocksize": 2}),
    ("Upsample", 9, [IMAGES, f32(1, 1, 2, 1.5)], {}),
    ("Upsample", 9, [IMAGES, f32(1, 1, 2, 3)], {"mode": "linear"}),
    ("Resize", 10, [IMAGES, f32(1, 1, 0.6, 2.5)], {}),
    ("Resize", 10, [IMAGES, f32(1, 1, 0.6, 2.5)], {"mode": "linear"}),
    ("Resize", 13, [floats(1, 1, 10, 10), None, f32(1, 1, 0.7, 0.9)], {"mode": "linear"}),
    ("GridSample", 16, [IMAGES, floats(2, 3, 4, 2)], {"padding_mode": "border"}),
    ("GridSample", 16, [IMAGES, floats(2, 3, 4, 2) * 2], {"padding_mode": "reflection"}),
    ("GridSample", 16, [IMAGES, floats(2, 3, 4, 2)], {"mode": "bicubic", "align_corners": 1}),
    ("Dropout", 9, [X], {"ratio": 0.3}),
    ("Gemm", 9, [floats(4, 3), floats(5, 4), floats(3, 1)], {"transA": 1, "transB": 1}),
    ("Gemm", 9, [floats(3, 4), floats(4, 5), floats(5)], {"beta": 0.5}),
    ("BatchNormalization", 9, [IMAGES, *CHANNELS], {"epsilon": 0.1}),
    ("InstanceNormalization", 9, [IMAGES, *CHANNELS[:2]], {}),
    ("GroupNormalization", 21, [IMAGES, *CHANNELS[:2]], {"num_groups": 2}),
    ("MeanVarianceNormalization", 9, [IMAGES], {}),
    ("LRN", 9, [IMAGES], {"size": 3, "alpha": 0.5}),
    ("LpNormalization", 9, [X], {"p": 1, "axis": 1}),
    ("TopK", 9, [X], {"k": 1, "axis": 1, "outputs": 2}),
    ("OneHot", 9, [ints([0, 2], [1, 5]), ints(3), f32(-1, 2)], {"axis": 1}),
    ("GatherElements", 11, [X, ints([[-1], [2]])], {"axis": 2}),
    ("GatherND", 12, [X, ints([[-1, 3]], [[0, -4]])], {"batch_dims": 1}),
    ("Scatter", 9, [X, ints([[3, 0]]), floats(1, 1, 2)], {"axis": 2}),
    (
        "ScatterElements",
        18,
        [X[0], ints([1, 1, -3, 2]), floats(1, 4)],
        {"axis": 1, "reduction": "mul"},
    ),
    ("ScatterND", 18, [X, ints([1, 2], [0, 0], [-1, -1]), floats(3, 4)], {"reduction": "max"}),
    ("Compress", 9, [X, np.array([False, True])], {"axis": 1}),
    ("NonZero", 9, [X > 0], {}),
    ("CumSum", 11, [X, np.int64(1)], {"exclusive": 1, "reverse": 1}),
    ("ReverseSequence", 10, [X, ints(3, 1)], {"batch_axis": 0, "time_axis": 1}),
    (
        "Col2Im",
        18,
        [floats(2, 12, 6), ints(4, 5), ints(2, 3)],
        {"strides": [2, 2], "pads": [0, 1, 1, 1]},
    ),
    ("QuantizeLinear", 10, [X * 2, SCALE, I8], {}),
    ("DequantizeLinear", 13, [small("u1", 2, 3), f32(1, 2), small("u1", 2)], {"axis": 0}),
    ("DequantizeLinear", 21, [small("i1", 2, 5), abs(floats(2, 2))], {"block_size": 3}),
    ("DynamicQuantizeLinear", 11, [X], {"outputs": 3}),
    ("MatMulInteger", 10, [small("u1", 2, 3, 600), small("u1", 600, 4), U8, small("u1", 4)], {}),
    (
        "ConvInteger",
        10,
        [small("u1", 1, 40, 4, 4), small("u1", 2, 40, 3, 3), U8],
        {"pads": [1] * 4},
    ),
    (
        "QLinearConv",
        10,
        [
            small("u1", 1, 2, 5),
            SCALE,
            U8,
            small("u1", 2, 2, 3),
            f32(0.01, 0.003),
            np.full(2, U8),
            SCALE * 3,
            U8,
            np.int32([900, -50]),
        ],
        {},
    ),
    (
        "Attention",
        23,
        [floats(2, 4, 3, 8), floats(2, 2, 3, 8), floats(2, 2, 3, 6)],
        {"is_causal": 1},
    ),
]


@pytest.mark.parametrize(
    ("kind", "opset", "inputs", "attributes"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES]
)
def test_an_operator_matches_onnx_runtime(kind, opset, inputs, attributes):
    compare(kind, opset, inputs, **attributes)


@st.composite
def windows(draw, dilated=True):
    """An image's size, and attributes for a window that fits it."""
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    kernel, mode = each(1, 3), draw(st.sampled_from([None, None, "SAME_UPPER", "SAME_LOWER"]))
    attributes = {"kernel_shape": kernel, "strides": each(1, 3)}
    if mode:  # ONNX Runtime takes no dilations here, and crops where strides exceed the kernel
        attributes |= {"auto_pad": mode, "strides": list(map(min, kernel, attributes["strides"]))}
    else:
        attributes["pads"] = [draw(st.integers(0, k - 1)) for k in kernel * 2]
        attributes |= {"dilations": each(1, 2)} if dilated else {}
    return each(5, 8), attributes


@brief
@given(windows(), st.integers(1, 2))
def test_convolution(window, groups):
    size, attributes = window
    inputs = [floats(2, 4, *size), floats(6, 4 // groups, *attributes["kernel_shape"]), floats(6)]
    compare("Conv", 11, inputs, group=groups, **attributes)


@brief
@given(windows(), st.integers(1, 2), st.booleans())
def test_transposed_convolution(window, groups, longer):
    size, attributes = window
    extra = [(stride - 1) * longer for stride in attributes["strides"]]
    inputs = [floats(2, 4, *size), floats(4, 3, *attributes["kernel_shape"]), floats(3 * groups)]
    compare("ConvTranspose", 11, inputs, group=groups, output_padding=extra, **attributes)


@brief
@given(windows(), st.integers(0, 1), st.integers(1, 2), st.integers(0, 1))
def test_max_pooling(window, ceil_mode, outputs, order):
    size, attributes = window
    ties = floats(2, 2, *size).round()
    options = {"ceil_mode": ceil_mode, "outputs": outputs, "storage_order": order}
    compare("MaxPool", 22, [ties], **options, **attributes)


@brief
@given(windows(), st.integers(0, 1), st.integers(0, 1))
def test_average_pooling(window, ceil_mode, with_pads):
    size, attributes = window
    assume(not (ceil_mode and with_pads and max(attributes.get("dilations", [1])) > 1))
    options = {"ceil_mode": ceil_mode, "count_include_pad": with_pads}
    compare("AveragePool", 22, [floats(2, 2, *size)], **options, **attributes)


def test_an_average_that_runtimes_disagree_on_is_refused():
    window = {"kernel_shape": [2], "dilations": [2], "strides": [2]}
    model = one_node("AveragePool", 19, [X], ceil_mode=1, count_include_pad=1, **window)
    with pytest.raises(sdk.UnsupportedError, match="runtimes disagree"):
        backend.run_model(model, [X])


@brief
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.tuples(st.integers(1, 17), st.integers(1, 17)),
)
def test_resize(mode, coordinates, rounding, size):
    modes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    compare("Resize", 11, [IMAGES, f32(), f32(), ints(2, 4, *size)], **modes)


@brief
@given(
    st.sampled_from([("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)]),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.sampled_from([3, 3, 3, 40]),
    st.booleans(),
    st.booleans(),
)
def test_recurrent_layers(cell, direction, steps, ragged, unusual):
    (kind, gates, outputs), d = cell, 1 + (direction == "bidirectional")
    weights = [floats(d, gates * 4, 3), floats(d, gates * 4, 4) / 3, floats(d, gates * 8)]
    lengths = np.int32([2, steps]) if ragged else None
    inputs = [floats(steps, 2, 3), *weights, lengths, floats(d, 2, 4)]
    inputs += [-floats(d, 2, 4), floats(d, 12)] * (kind == "LSTM")
    options = {
        "RNN": {"activations": ["LeakyRelu"] * d, "activation_alpha": [0.1] * d, "clip": 0.9},
        "GRU": {"linear_before_reset": 1, "clip": 0.9},
        "LSTM": {"input_forget": 1, "activations": ["Sigmoid", "Softsign", "Relu"] * d},
    }[kind]
    options = options if unusual else {}
    compare(kind, 9, inputs, outputs=outputs, hidden_size=4, direction=direction, **options)


@brief
@given(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=3), st.data())
def test_einsum_matches_numpy(terms, data):
    dots = data.draw(st.sampled_from(["", "..."]))
    inputs = [floats(*[2] * bool(dots), *(2 + "abcD".index(c) for c in term)) for term in terms]
    equation = ", ".join(dots + term for term in terms)
    if data.draw(st.booleans()):
        labels = data.draw(st.permutations(sorted(set("".join(terms)))))
        equation += "->" + "".join(labels[: data.draw(st.integers(0, 4))]) + dots
    (actual,) = backend.run_model(one_node("Einsum", 12, inputs, equation=equation), inputs[:1])
    np.testing.assert_allclose(actual, np.einsum(equation, *inputs), atol=1e-4, strict=True)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_keeps_ties_in_order(largest):
    compare("TopK", 11, [floats(3, 9).round(), ints(4)], outputs=2, largest=largest)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("Gather", [X, ints(2)], {}),
        ("GatherND", [X, ints([0, 3])], {}),
        ("ScatterND", [X, ints([0, 3]), floats(1, 4)], {}),
        ("ScatterElements", [X[0], ints([3]), floats(1, 1)], {"reduction": "max"}),
    ],
)
def test_an_index_out_of_range_is_an_error(kind, inputs, attributes):
    with pytest.raises(sdk.OutOfRangeError):
        backend.run_model(one_node(kind, 18, inputs, **attributes), inputs[:1])


@brief
@given(*[st.integers(0, 9)] * 2, st.integers(1, 4), st.sampled_from(["reflect", "edge", "wrap"]))
def test_padding_may_be_longer_than_the_axis(before, after, n, mode):
    model = load(one_node("Pad", 19, [floats(n), ints(before, after)], mode=mode), optimize=False)
    expected = np.pad(floats(n), (before, after), mode)
    np.testing.assert_array_equal(model.run({"x0": floats(n)})["y0"], expected)


@given(*[st.integers(1, 4)] * 4, *[st.integers(0, 6)] * 2)
def test_whether_every_window_holds_a_pixel(extent, kernel, stride, dilation, before, after):
    axis = Axis(extent, kernel, stride, dilation, before, after)
    assume(axis.windows > 0)
    starts = range(-before, extent + after - axis.span + 1, stride)
    held = (any(0 <= start + i * dilation < extent for i in range(kernel)) for start in starts)
    assert axis.always_holds_pixels() == all(held)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "text"),
    [
        ("LpPool", [floats(1, 1, 2)], {"kernel_shape": [2], "pads": [2**40, 0]}, "taps along"),
        ("Resize", [floats(2), None, f32(2**28)], {}, "taps along"),
        ("GridSample", [floats(*[1] * 7), floats(*[1] * 6, 5)], {"mode": "cubic"}, "1,024 pixels"),
    ],
)
def test_what_would_swamp_the_host_is_refused(kind, inputs, attributes, text):
    with pytest.raises(sdk.UnsupportedError, match=text):
        backend.run_model(one_node(kind, 20, inputs, **attributes), inputs[:1])


@pytest.mark.parametrize(
    ("kind", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomNormal", {"shape": [20000]}, 0, 1),
        ("RandomUniform", {"shape": [20000], "low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("Bernoulli", {}, 0.5, 0.5),
        ("Dropout", {}, 0.5, 0.5 / 3**0.5),
    ],
)
def test_random_values_are_new_in_each_run_and_follow_the_seed(kind, attributes, mean, deviation):
    inputs = [] if "shape" in attributes else [np.full(20000, 0.5, np.float32)]
    inputs += [np.float32(0.25), np.True_] * (kind == "Dropout")
    proto = one_node(kind, 15, inputs, seed=7 if kind == "Dropout" else 7.0, **attributes)
    feed = {"x0": inputs[0]} if inputs else {}
    model = load(proto)
    first, second, again = (m.run(feed)["y0"].numpy() for m in (model, model, load(proto)))
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.05)
    assert (first == again).all()
    assert (first != second).mean() > 0.3
