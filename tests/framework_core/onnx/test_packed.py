"""Float8, and types of less than a byte, against ml_dtypes, ONNX's evaluator and ONNX Runtime."""

import functools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import models, nodes
from support.nodes import floats, random_bytes

import device_sdk as sdk
from framework_core.onnx import PackedTensor, load
from framework_core.onnx.packed import BITS

one_node, run = (functools.partial(f, domain="", opset=28) for f in (nodes.one_node, nodes.run))
number_of = onnx.helper.np_dtype_to_tensor_dtype
INT4, UINT4, E4M3, E8M0 = map(np.dtype, ("int4", "uint4", "float8_e4m3fn", "float8_e8m0fnu"))
FLOATS = [x for x in BITS if "float" in x.name and x != E8M0]


def drawn(dtype, *shape):
    return (random_bytes(*shape) & (1 << BITS[dtype]) - 1).view(dtype)


def assert_same(actual, expected):
    """Zeros differ by their sign, and NaNs do not."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(a, b)
    np.testing.assert_array_equal(np.signbit(a[a == 0]), np.signbit(b[a == 0]))


@pytest.mark.parametrize("dtype", BITS, ids=str)
@pytest.mark.parametrize("fed", [0, 1])
def test_every_code_has_its_value(dtype, fed):
    x = np.uint8([*range(1 << BITS[dtype]), 1]).view(dtype)  # an odd number of them
    assert_same(*run("Cast", [x], fed=fed, to=onnx.TensorProto.FLOAT), x.astype(np.float32))


def around_every_boundary(dtype):
    levels = np.arange(1 << BITS[dtype], dtype=np.uint8).view(dtype).astype(np.float32)
    levels = np.unique(levels[np.isfinite(levels)])
    beyond = levels[-1] + np.float32([0.5, 1]) * (levels[-1] - levels[-2])
    x = np.concatenate([levels, levels[:-1] / 2 + levels[1:] / 2, beyond, -beyond])
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    return np.append(x, np.float32([-0.0, 1e30, np.inf, -np.inf]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("saturate", [0, 1])
def test_a_cast_rounds_to_even_and_saturates_if_asked(dtype, saturate):
    x, top = around_every_boundary(dtype), float(ml_dtypes.finfo(dtype).max)
    x = np.append(x, np.float32([np.nan] * (BITS[dtype] == 8)))
    expected = (x.clip(-top, top) if saturate else x).astype(dtype)
    assert_same(*run("Cast", [x], to=number_of(dtype), saturate=saturate), expected)


def test_a_double_is_rounded_once():
    (y,) = run("Cast", [np.array([1.0625, 1.0625 + 1e-12])], to=number_of(E4M3))
    assert y.astype(float).tolist() == [1, 1.125]


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_a_cast_to_a_power_of_2(mode):
    x = np.float32([0, 1e-40, 2**-20, 0.74, 0.75, 1, 1.0001, 1.9, 2**127, 3e38, np.inf, np.nan])
    expected = onnx.numpy_helper.to_float8e8m0(np.minimum(x, 2.0**127), round_mode=mode)
    assert_same(*run("Cast", [x], to=number_of(E8M0), round_mode=mode), expected)
    expected[[0, 1, 9, 10]] = np.nan  # by the standard's table
    assert_same(*run("Cast", [x], to=number_of(E8M0), round_mode=mode, saturate=0), expected)


@pytest.mark.parametrize("dtype", [INT4, UINT4, E4M3, np.dtype("float8_e5m2")], ids=str)
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((), {}),
        ((3,), {"axis": 0}),
        ((3, 3), {"block_size": 2}),
        ((2, 5), {"block_size": 2, "axis": 0}),
    ],
)
def test_quantising_and_back_matches_onnx_runtime(dtype, shape, attributes):
    zero = drawn(dtype, *shape) if BITS[dtype] == 4 else np.zeros(shape, dtype)
    inputs = [floats(3, 5) * 3, np.abs(floats(*shape)) + np.float32(0.1), np.asarray(zero)]
    model, feed = one_node("QuantizeLinear", inputs, "q", opset=21, **attributes)
    model.graph.node.append(
        onnx.helper.make_node("DequantizeLinear", ["q", "x1", "x2"], ["y"], **attributes)
    )
    model.graph.output[0].name = "y"
    (expected,) = models.onnxruntime_outputs(model, feed, optimize=False)
    for optimize in (True, False):
        np.testing.assert_array_equal(
            load(model, optimize=optimize).run(feed)["y"].numpy(), expected
        )


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize("dtype", [INT4, np.dtype("uint2"), E4M3], ids=str)
def test_operators_that_move_elements(dtype):
    x = drawn(dtype, 3, 1, 5)
    cases = [
        ("Identity", [x], x),
        ("Transpose", [x], x.T),
        ("Reshape", [x, ints(5, -1)], x.reshape(5, 3)),
        ("Flatten", [x], x[:, 0]),
        ("Squeeze", [x], x[:, 0]),
        ("Unsqueeze", [x, ints(0)], x[None]),
        (
            "Pad",
            [x, ints(0, 0, 1, 0, 0, -1), x[0, 0, 4, ...]],
            np.concatenate([np.full((3, 1, 1), x[0, 0, 4]), x[..., :4]], 2),
        ),
        ("Shape", [x], ints(3, 1, 5)),
    ]
    for kind, inputs, expected in cases:
        assert_same(*run(kind, inputs), expected)
    value = onnx.numpy_helper.from_array(x[0, 0, :1])
    assert_same(*run("ConstantOfShape", [ints(9, 9)], value=value), np.full((9, 9), x[0, 0, 0]))


def test_operators_on_float8():
    x = random_bytes(4, 64).view("float8_e5m2")
    assert_same(*run("IsNaN", [x]), np.isnan(x.astype(np.float32)))
    assert_same(*run("IsInf", [x]), np.isinf(x.astype(np.float32)))
    assert_same(*run("Dropout", [x[:1, :9]]), x[:1, :9])
    assert_same(*run("BitCast", [x], to=onnx.TensorProto.INT8), x.view(np.int8))
    assert_same(*run("BitCast", [x.view(np.int8)], to=number_of(E4M3)), x.view(E4M3))
    a, b, zero = floats(2, 3).astype(E4M3), floats(3, 4).astype(E4M3), np.zeros((), E4M3)
    half, quarter = np.float32([0.5, 0.25])
    expected = (a.astype(np.float32) @ b.astype(np.float32) / 2).astype(E4M3)
    assert_same(*run("QLinearMatMul", [a, half, zero, b, quarter, zero, quarter, zero]), expected)


def test_a_scale_may_be_a_power_of_2():
    inputs = [drawn(np.dtype("float4_e2m1fn"), 2, 6), np.float32([[1, 4], [0.5, 8]]).astype(E8M0)]
    model, feed = one_node("DequantizeLinear", inputs, block_size=3, output_dtype=1)
    assert_same(load(model).run(feed)["y"].numpy(), *ReferenceEvaluator(model).run(None, feed))


@pytest.mark.parametrize("dtype", [INT4, UINT4], ids=str)
@pytest.mark.parametrize(
    ("length", "axis", "zeros"), [(32, 0, True), (19, 0, False), (32, 1, True)]
)
def test_gathering_from_blocks(dtype, length, axis, zeros):
    inputs = [drawn(dtype, 5, length), ints([1, -1], [4, 0]), floats(5, 2), drawn(dtype, 5, 2)]
    nodes.agree("GatherBlockQuantized", inputs[: 3 + zeros], fed=0, block_size=16, gather_axis=axis)


def test_a_packed_output_holds_a_files_bytes_and_can_be_fed_again():
    x = np.int8([1, -2, 7]).astype(INT4)
    model = load(one_node("Identity", [x])[0])
    y = model.run({"x0": x})["y"]
    assert isinstance(y, PackedTensor)
    assert (y.dtype, y.shape, y.data.tolist()) == (INT4, (3,), [0xE1, 0x07])
    again = model.run({"x0": y})["y"]
    y.data[...] = 0
    assert_same(again.numpy(), x)
    assert_same(model.run({"x0": [1, -2, 7]})["y"].numpy(), x)
    for wrong in (np.int8([1, 2, 3]), [1, 2, 8], [0.5, 1, 2], x[:2]):
        with pytest.raises(sdk.Error, match=r"must be int4\[3\]"):
            model.run({"x0": wrong})


@pytest.mark.parametrize("external", [False, True])
def test_a_weight_stays_packed_on_the_device(tmp_path, external):
    x = drawn(INT4, 511, 513)
    model = one_node("Cast", [x], fed=0, to=onnx.TensorProto.INT8)[0]
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=external)
    loaded = load(path)
    (weight,) = loaded._graph.constants.values()
    assert weight.data.shape == (x.size // 2 + 1,)
    np.testing.assert_array_equal(loaded.run({})["y"].numpy(), x.astype(np.int8))


@pytest.mark.parametrize("kind", ["Add", "Concat", "MatMul", "SequenceConstruct"])
def test_other_operators_refuse_a_packed_tensor(kind):
    with pytest.raises(sdk.DTypeError, match=f"{kind}.*int4"):
        run(kind, [drawn(INT4, 2, 2)] * 2, axis=0 if kind == "Concat" else None)
