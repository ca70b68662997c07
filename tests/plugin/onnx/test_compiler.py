"""What a vendor's compiler is given, and what becomes of its answers."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support import models
from support.toolchain import OnOnnxRuntime, OnReference

import framework_core as fc
import framework_core.onnx
from device_sdk import DeviceError, OutOfRangeError, UnsupportedError
from device_sdk.plugin import Op
from framework_core import functional

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def frozen(x, device):
    fc.graph.freeze(tensor := fc.asarray(x, device=device))
    return tensor


def test_an_encoder_is_one_model_of_standard_operators(on):
    compiler, feed = OnOnnxRuntime(), {"ids": RNG.integers(20, size=(2, 5))}
    result = framework_core.onnx.load(models.tiny_encoder(), on(compiler)).run(feed)["hidden"]
    (expected,) = models.onnxruntime_outputs(models.tiny_encoder(), feed)
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-5)
    assert len(compiler.models) == 1
    operators = compiler.operators_of()
    assert (operators["Gather"], operators["MatMul"], operators["Softmax"]) == (1, 3, 1)


def test_layers_are_the_operators_that_compilers_recognise(on):
    compiler = OnOnnxRuntime()
    device = on(compiler)
    weight, bias = frozen(floats(8, 8), device), frozen(floats(8), device)
    layer = fc.to_static(lambda x: functional.layer_norm(functional.gelu(x @ weight + bias)))
    layer(fc.asarray(floats(3, 8), device=device))
    operators = [node.op_type for node in compiler.models[0].proto.graph.node]
    assert [x for x in operators if x != "Expand"] == [
        "MatMul",
        "Add",
        "Gelu",
        "LayerNormalization",
    ]


def test_weights_are_the_devices_own_memory_in_every_model(on, tmp_path):
    compiler, values = OnOnnxRuntime(), floats(40, 64)
    device = on(compiler)
    weight = frozen(values, device)
    layers = [fc.to_static(lambda x: fc.tanh(x @ weight.T) + 1) for _ in range(2)]
    for rows, layer in enumerate(layers, 2):
        result = layer(fc.asarray(x := floats(rows, 64), device=device)).numpy()
        np.testing.assert_allclose(result, np.tanh(x @ values.T) + 1, atol=1e-5)
    (first,), (second,) = (model.weights.values() for model in compiler.models)
    assert np.shares_memory(first, second)
    assert not first.flags.writeable
    assert len({n for model in compiler.models for n in model.weight_ids.values()}) == 1

    model = compiler.models[-1]
    assert model.proto.ByteSize() < values.nbytes / 4
    model.save(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    for source in (str(tmp_path / "model.onnx"), model.serialize()):
        session = onnxruntime.InferenceSession(source)
        feed = {y.name: x if y.shape else np.ones((), np.float32) for y in session.get_inputs()}
        np.testing.assert_allclose(session.run(None, feed)[0], result, atol=1e-5)


def test_a_reversed_weight_arrives_reversed(on):
    compiler, values, x = OnOnnxRuntime(), floats(6, 6), floats(2, 6)
    device = on(compiler)
    weight = fc.flip(frozen(values, device), axis=0)
    result = fc.to_static(lambda x: x @ weight @ weight.T)(fc.asarray(x, device=device))
    np.testing.assert_allclose(result.numpy(), x @ values[::-1] @ values[::-1].T, atol=1e-4)
    assert "Slice" not in {node.op_type for node in compiler.models[0].proto.graph.node}


def test_dense_operands_are_bound_without_a_copy(on):
    seen = []

    class Watching(OnOnnxRuntime):
        def run_by(self, model):
            run = super().run_by(model)
            return lambda *arrays: seen.append(arrays) or run(*arrays)

    x = fc.asarray(floats(4, 6), device=on(Watching()))
    y = fc.negative(x[1:].T)
    ((inputs, outputs),) = seen
    inputs["input_0"][...], outputs["output_0"][...] = 7, 8
    assert (x.numpy()[1:] == 7).all()
    assert (y.numpy() == 8).all()


def test_a_concatenation_is_one_concat_inside_the_model(on):
    compiler, arrays = OnOnnxRuntime(), [floats(1, n, 4, 5) for n in (2, 3, 4)]
    device = on(compiler)
    joined = fc.to_static(lambda *parts: fc.abs(fc.concat([-x for x in parts], axis=1)))
    result = joined(*(fc.asarray(x, device=device) for x in arrays))
    np.testing.assert_array_equal(result.numpy(), np.abs(np.concatenate(arrays, 1)))
    assert len(compiler.models) == 1
    assert compiler.operators_of() == {"Neg": 3, "Concat": 1, "Abs": 1}


def test_the_caches_of_all_layers_are_updated_by_one_model(on):
    def step(xp, x, *caches):
        for cache in caches:
            cache[:, 2:3] = x * 2
            x = xp.sum(cache, axis=1, keepdims=True)
        return x

    compiler, arrays = OnOnnxRuntime(), [floats(2, n, 3) for n in (1, 5, 5, 5)]
    device = on(compiler)
    tensors = [fc.asarray(x, device=device) for x in arrays]
    result = fc.to_static(lambda *given: step(fc, *given))(*tensors)
    for x, expected in zip((result, *tensors), (step(np, *arrays), *arrays), strict=True):
        np.testing.assert_allclose(x.numpy(), expected, atol=1e-5)
    assert (len(compiler.models), compiler.operators_of()["Concat"]) == (1, 3)


@pytest.mark.parametrize("shift", [None, 0], ids=["given", "computed"])
@pytest.mark.parametrize("bad", [5, -6, 2**32])
def test_an_index_out_of_range_is_reported(on, shift, bad):
    compiler, table = OnOnnxRuntime(), floats(5, 3)
    device = on(compiler)
    look_up = fc.to_static(lambda x, i: -fc.take(x, i if shift is None else i + shift, axis=0))

    def rows(*indices):
        return look_up(*(fc.asarray(x, device=device) for x in (table, indices))).numpy()

    with pytest.raises(OutOfRangeError, match=f"index {bad} is out of range for an axis of 5"):
        rows(1, bad)
    np.testing.assert_array_equal(rows(4, -5), -table[[4, -5]])
    assert len(compiler.models) == 1


def test_what_the_compiler_lacks_is_decomposed_or_declined_with_its_name(on):
    compiler = OnOnnxRuntime(operators={"Exp", "Sub", "Div", "ReduceMax", "ReduceSum"})
    compiler.keeps_nan, compiler.dtypes, compiler.max_rank = False, ["float32"], 2
    x = fc.asarray(values := floats(2, 3), device=on(compiler))
    expected = np.exp(values) / np.exp(values).sum(-1, keepdims=True)
    np.testing.assert_allclose(functional.softmax(x).numpy(), expected, rtol=1e-5)
    assert compiler.operators_of().keys() == compiler.operators
    with pytest.raises(UnsupportedError, match="does not take Sqrt"):
        fc.sqrt(x)
    with pytest.raises(UnsupportedError, match="at most 2 axes"):
        fc.exp(x[None, ...])
    with pytest.raises(UnsupportedError, match="does not take float16"):
        fc.astype(x, fc.float16)


def test_a_stored_binary_is_restored_in_place_of_building(on):
    class Storing(OnReference):
        def build(self, device, model):
            model.compilation.store(b"compiled")
            return super().build(device, model)

        def restore(self, device, model, binary):
            self.restored = binary
            return self.run_by(model)

    first, second = Storing(), Storing()
    for compiler in (first, second):
        assert fc.negative(fc.asarray([1.0, 2.0], device=on(compiler))).numpy().tolist() == [-1, -2]
    assert (len(first.models), second.models, second.restored) == (1, [], b"compiled")


def test_results_of_the_wrong_form_are_refused(on):
    compiler = OnReference(run_by=lambda model: lambda inputs, outputs: [np.zeros(1)])
    with pytest.raises(DeviceError, match=r"returned float64\[1\], not float32\[2\]"):
        fc.negative(fc.asarray(floats(2), device=on(compiler))).numpy()


def test_a_custom_op_becomes_a_node_of_its_own_domain(on, monkeypatch):
    def swish(o, x, *, beta):
        return o.node("com.microsoft.QuickGelu", [x], [x.dtype], alpha=beta)[0]

    op = Op("toolchain.swish", "x, beta=1.0 -> out", reference=lambda x, beta: x)
    monkeypatch.setattr("device_sdk.plugin.onnx.OnnxPlugin.ops", [op])
    device = on(OnOnnxRuntime(rules={op.name: swish}))
    result = fc.custom_op(op.name)(fc.asarray(x := floats(5), device=device), beta=2.0)
    np.testing.assert_allclose(result.numpy(), x / (1 + np.exp(-2 * x)), atol=1e-6)


@pytest.mark.parametrize("qdq", [False, True])
def test_an_8_bit_layer_is_an_integer_product_or_a_qdq_pattern(on, qdq):
    proto = models.parsed("""(float[3, 16] x) => (float[3, 4] y) {
        scale = Constant <value = float {0.0625}> ()
        zero = Constant <value = int8 {0}> ()
        q = QuantizeLinear(x, scale, zero)
        a = DequantizeLinear(q, scale, zero)
        b = DequantizeLinear(weight, scale, zero)
        y = MatMul(a, b)
    }""")
    weight, x = RNG.integers(-99, 99, (16, 4), np.int8), floats(3, 16)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    compiler = OnOnnxRuntime(qdq=qdq)
    result = framework_core.onnx.load(proto, on(compiler)).run({"x": x})["y"]
    np.testing.assert_allclose(result.numpy(), np.rint(x * 16) @ weight / 256, atol=1e-5)
    pattern = {"QuantizeLinear": 1, "DequantizeLinear": 2, "MatMul": 1}
    if qdq:
        assert compiler.operators_of() == pattern
    else:
        assert compiler.operators_of()["MatMulInteger"] == 1


def axes_of(values):
    shapes = (x.type.tensor_type.shape.dim for x in values)
    return [[axis.dim_param or axis.dim_value for axis in shape] for shape in shapes]


def test_an_encoder_has_named_axes_and_is_built_once(on):
    compiler, proto = OnOnnxRuntime(), models.tiny_encoder()
    model = framework_core.onnx.load(proto, on(compiler))
    for shape in ((2, 5), (3, 9), (4, 2), (2, 31)):
        feed = {"ids": RNG.integers(20, size=shape)}
        (expected,) = models.onnxruntime_outputs(proto, feed)
        np.testing.assert_allclose(model.run(feed)["hidden"].numpy(), expected, atol=1e-5)
    (built,) = compiler.models
    assert axes_of(built.proto.graph.output) == [["batch", "length", 8]]


SYMBOLIC = {
    "last": lambda xp, x: (-x)[:, -1] + 1,
    "shifted": lambda xp, x: (y := -x)[:, 1:] - y[:, :-1],
    "reversed": lambda xp, x: xp.abs((-x)[::-1, ::-1, 1:3]),
    "every_other": lambda xp, x: xp.abs((-x)[:, ::2]),
    "second_half": lambda xp, x: xp.abs((-x)[:, x.shape[1] // 2 :]),
    "flat": lambda xp, x: xp.abs(xp.reshape(-xp.reshape(x, (-1, 4)), x.shape).mT),
    "joined": lambda xp, x: xp.abs(xp.concat([-x, x[:, :1] * 2, x + 1], axis=1)),
    "counted": lambda xp, x: (
        xp.astype(xp.arange(x.shape[1], device=x.device), x.dtype)[:, None] * x
    ),
}


@pytest.mark.parametrize("function", SYMBOLIC.values(), ids=SYMBOLIC)
def test_views_and_writes_of_symbolic_extents_need_one_model_with_no_gather(on, function):
    compiler = OnOnnxRuntime()
    device = on(compiler)
    static = fc.to_static(lambda x: function(fc, x), dynamic_axes={"x": {0: "batch", 1: "length"}})
    for shape in ((3, 8), (2, 5), (5, 13), (4, 4)):
        x = floats(*shape, 4)
        np.testing.assert_array_equal(static(fc.asarray(x, device=device)).numpy(), function(np, x))
    assert len(compiler.models) == 1
    assert not compiler.operators_of().keys() & {"Gather", "ScatterElements"}


def test_a_compiler_that_needs_fixed_shapes_gets_a_model_for_each(on):
    compiler = OnOnnxRuntime(symbolic=False)
    device, static = on(compiler), fc.to_static(lambda x: fc.abs(-x), dynamic_axes={"x": [0]})
    for length in (3, 200):
        x = floats(length)
        np.testing.assert_array_equal(static(fc.asarray(x, device=device)).numpy(), np.abs(x))
    assert [axes_of(model.proto.graph.input) for model in compiler.models] == [[[3]], [[200]]]
