"""Each pass makes the graph that it should, which computes what NumPy does."""

import math

import numpy as np
import pytest
from support import interpreter

import device_sdk as sdk
import framework_core as fc
from device_sdk.ops import CATALOGUE, PRIMITIVES
from device_sdk.plugin import Kernel, Op, Pattern
from framework_core import functional as F
from framework_core.core.tensor import ops
from framework_core.graph import freeze

RNG = np.random.default_rng(0)
X, R = RNG.normal(size=(2, 2, 3, 4)).astype(np.float32)
W, V = RNG.normal(size=(2, 4, 4)).astype(np.float32)
BIAS, GAIN = RNG.normal(size=(2, 4)).astype(np.float32)
erf = np.vectorize(math.erf)


@pytest.fixture
def device(open_device, monkeypatch):
    monkeypatch.setattr("framework_core.graph.passes._dumper", lambda: lambda name, graph: None)
    return open_device(kernels=CATALOGUE)


def frozen(device, *arrays):
    tensors = [fc.asarray(x, device=device) for x in arrays]
    freeze(*tensors)
    return tensors


def ops_of(function, device, expected, *arguments):
    """The names of the optimised graph's ops, once its result is checked."""
    static, tensors = (
        fc.to_static(function),
        [fc.asarray(x, device=device) for x in arguments or [X]],
    )
    result = static(*tensors)
    np.testing.assert_allclose(result.numpy(), expected, rtol=2e-5, atol=2e-5)
    return [op.name.removeprefix("dsdk.") for op in static.graph(*tensors) if op.definition]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def gelu(x):
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def test_constants_fold_and_dead_and_repeated_code_goes(device):
    (w,) = frozen(device, W)

    def f(x):
        fc.sin(x)
        table = fc.concat([fc.exp(w.T)[0, :2], fc.arange(2, dtype=fc.float32, device=device)])
        return (fc.cos(x) * 1 + fc.cos(x)) * table

    expected = 2 * np.cos(X) * [*np.exp(W[:2, 0]), 0, 1]
    assert ops_of(f, device, expected) == ["cos", "add", "multiply"]


def test_zeros_of_either_sign_are_not_merged(device):
    f = fc.to_static(lambda x: (x * 0.0, x * -0.0))
    plus, minus = f(fc.ones(2, device=device))
    assert np.signbit([plus.numpy(), minus.numpy()]).tolist() == [[False] * 2, [True] * 2]


def test_a_large_fill_is_not_folded(device):
    f = fc.to_static(lambda: fc.ones((512, 512), device=device))
    assert [op.name for op in f.graph()] == ["dsdk.copy"]


def test_a_folded_weight_is_shared_between_shapes(device):
    (w,) = frozen(device, W)
    f = fc.to_static(lambda x: x @ fc.exp(w) * 3)
    graphs = [f.graph(fc.asarray(x, device=device)) for x in (X, X[0])]
    (first,), (second,) = ([op.results[0].data for op in g if not op.operands] for g in graphs)
    assert first is second


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * (ops.erf(x / 1.4142135) + 1) * 0.5,
        lambda x: 0.5 * x * (1.0 + ops.erf(x * math.sqrt(0.5))),
        lambda x: (
            x * ((ops.erf(x / fc.sqrt(fc.full((), 2.0, dtype=x.dtype, device=x.device))) + 1) * 0.5)
        ),
    ],
)
def test_gelu_is_recognised(device, f):
    assert ops_of(f, device, gelu(X)) == ["gelu"]


def test_gelu_in_its_tanh_form_is_recognised(device):
    def f(xp, x, c=0.044715):
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + c * x**3)))

    assert ops_of(lambda x: f(fc, x), device, f(np, X)) == ["gelu_tanh"]
    assert "tanh" in ops_of(lambda x: f(fc, x, 0.0447), device, f(np, X, 0.0447))


@pytest.mark.parametrize(("axis", "recognised"), [(-1, True), (2, True), (1, False)])
def test_layer_norm_is_recognised_along_the_last_axis_only(device, axis, recognised):
    def f(xp, x, gain, bias):
        centred = x - xp.mean(x, axis=axis, keepdims=True)
        return centred / xp.sqrt(xp.mean(centred**2, axis=axis, keepdims=True) + 0.1) * gain + bias

    names = ops_of(lambda *xs: f(fc, *xs), device, f(np, X, GAIN, BIAS), X, GAIN, BIAS)
    assert (names == ["layer_norm"]) if recognised else ("layer_norm" not in names)


def test_bias_activation_and_residual_join_a_product(device):
    w, b = frozen(device, W, BIAS)
    expected = np.maximum(X @ W + BIAS, 0) + R[0]
    assert ops_of(lambda x, r: r + F.relu(x @ w + b), device, expected, X, R[0]) == ["linear"]


def test_an_activation_does_not_pass_a_residual(device):
    w, b = frozen(device, W, BIAS)
    names = ops_of(lambda x: F.relu(x @ w + b + x), device, np.maximum(X @ W + BIAS + X, 0))
    assert names == ["linear", "relu"]


def test_a_result_that_is_used_twice_is_not_fused_away(device):
    w, b = frozen(device, W, BIAS)
    expected = np.maximum(X @ W + BIAS, 0) * (X @ W + BIAS)
    assert ops_of(lambda x: F.relu(y := x @ w + b) * y, device, expected) == [
        "linear",
        "relu",
        "multiply",
    ]


def test_integer_products_are_left_alone(device):
    x = np.full((2, 2), 2**30 + 1, np.int32)
    assert ops_of(lambda x, b: x @ x + b, device, x @ x + BIAS[:2], x, BIAS[:2]) == [
        "matmul",
        "add",
    ]


def test_a_scale_moves_into_constant_weights(device):
    w, b = frozen(device, W, BIAS)
    assert ops_of(lambda x: ((x * 3) @ w + b) / 4, device, (X * 3 @ W + BIAS) / 4) == ["linear"]
    assert ops_of(lambda x, w: x @ w * 2, device, X @ W * 2, X, W) == ["matmul", "multiply"]


def feed_forward(device):
    w, v, b = frozen(device, W, V, BIAS)

    def f(x):
        hidden = x @ w + b
        return hidden * (ops.erf(hidden / math.sqrt(2)) + 1) * 0.5 @ v + b + x

    return ops_of(f, device, gelu(X @ W + BIAS) @ V + BIAS + X)


def attention(device):
    def f(q, k, mask):
        return F.softmax(q @ k.mT / 2 + mask) @ k + q

    expected = softmax(X @ R.mT / 2 + BIAS[:3]) @ R + X
    return ops_of(f, device, expected, X, R, BIAS[:3])


def test_feed_forward_and_attention_are_fused_with_their_residuals(device):
    assert feed_forward(device) == ["feed_forward"]
    assert attention(device) == ["attention"]


def test_a_fusion_is_applied_only_where_the_device_takes_it(open_device):
    device = open_device(kernels=PRIMITIVES)
    assert feed_forward(device) == ["matmul", "add", "gelu", "matmul", "add", "add"]
    assert attention(device) == ["matmul", "divide", "add", "softmax", "matmul", "add"]
    assert feed_forward(open_device(kernels=[*PRIMITIVES, "linear"])) == ["linear", "linear"]
    with sdk.fallback("allow"):
        assert "erf" in feed_forward(open_device())


def test_an_op_that_is_forced_onto_the_host_is_not_fused_away(device, monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_FORCE_HOST", "erf,attention")
    assert "erf" in feed_forward(device)
    assert "attention" in attention(device)
    assert device.fallback_counts() == {"erf": 1, "attention": 1}


def test_batch_norm_folds_into_a_convolution(device):
    x = RNG.normal(size=(2, 4, 3, 3)).astype(np.float32)
    w, mean, variance, gain, bias = frozen(device, W[..., None, None], V[0], V[1] ** 2, GAIN, BIAS)

    def f(x):
        return F.batch_norm(F.conv2d(x, w, bias, stride=2), mean, variance, gain, bias, epsilon=0.5)

    y = np.einsum("nchw,fc->nhwf", x[..., ::2, ::2], W) + BIAS
    expected = (y - V[0]) / np.sqrt(V[1] ** 2 + 0.5) * GAIN + BIAS
    assert ops_of(f, device, expected.transpose(0, 3, 1, 2), x) == ["conv2d"]


@pytest.mark.parametrize(
    ("tail", "names"),
    [
        (lambda y, r, relu: relu(y), ["fused_conv2d"]),
        (lambda y, r, relu: r + y, ["fused_conv2d"]),
        (lambda y, r, relu: relu(y + r[0, :, :1, :1]), ["fused_conv2d"]),
        (lambda y, r, relu: relu(y) + r, ["fused_conv2d", "add"]),
        (lambda y, r, relu: relu(relu(y) + r), ["fused_conv2d", "add", "relu"]),
        (lambda y, r, relu: relu(y + r) * y, ["conv2d", "add", "relu", "multiply"]),
    ],
)
def test_a_convolution_takes_a_residual_and_then_an_activation(device, tail, names):
    x = RNG.normal(size=(2, 4, 3, 3)).astype(np.float32)
    y = np.einsum("nchw,fc->nfhw", x, W)
    r = RNG.normal(size=y.shape).astype(np.float32)
    (w,) = frozen(device, W[..., None, None])

    def f(x, r):
        return tail(F.conv2d(x, w), r, F.relu)

    assert ops_of(f, device, tail(y, r, lambda y: np.maximum(y, 0)), x, r) == names


def swish_device(open_device, *patterns, dtype=np.float32):
    def prepare(device, call):
        if call.outputs[0].dtype != dtype:
            raise sdk.UnsupportedError("another dtype")

        def launch(on):
            x = interpreter.elements(call.inputs[0], on.inputs[0])
            swish = x / (1 + np.exp(-call.attributes["beta"] * x))
            interpreter.elements(call.outputs[0], on.outputs[0])[...] = swish

        return interpreter.Executable(launch)

    parts = "multiply(x, sigmoid(multiply(x, beta)))"
    swish = Op(
        "interpreter.swish", "x[...], beta=1.0 -> out[...]", dtypes="float32", decomposition=parts
    )
    patterns = [Pattern(parts, "interpreter.swish(x, beta=beta)"), *patterns]
    kernel = Kernel("interpreter.swish", prepare)
    return open_device(kernels=[*PRIMITIVES, kernel], ops=[swish], patterns=patterns)


def test_a_plugins_pattern_applies_where_its_kernel_accepts(open_device):
    def f(x):
        return F.sigmoid(1.5 * x) * x

    expected = X / (1 + np.exp(-1.5 * X))
    assert ops_of(f, swish_device(open_device), expected) == ["interpreter.swish"]
    assert len(ops_of(f, swish_device(open_device, dtype=np.float64), expected)) == 3
    varying = ops_of(
        lambda x, y: F.sigmoid(x * y) * x, swish_device(open_device), X / (1 + np.exp(-X * R)), X, R
    )
    assert len(varying) == 3


def test_a_custom_ops_own_gradient_flows_out_of_a_captured_function(open_device):
    x = fc.asarray(X, device=swish_device(open_device))
    x.requires_grad = True
    f = fc.to_static(lambda x: fc.custom_op("interpreter.swish")(x))
    for count in (1, 2):
        fc.sum(f(x)).backward()
        gate = 1 / (1 + np.exp(-X))
        np.testing.assert_allclose(x.grad.numpy(), count * gate * (1 + X * (1 - gate)), 1e-4, 1e-6)
    assert f.trace_count == 1, f.trace_reason


def test_patterns_that_undo_each_other_come_to_an_end(open_device):
    device = swish_device(open_device, Pattern("add(a, b)", "add(b, a)"))
    assert ops_of(lambda x, r: x + r, device, X + R, X, R) == ["add"]


def test_side_effects_are_kept_and_stay_in_order(open_device):
    seen = []

    def note(x, tag):
        seen.append(tag)
        return x

    op = Op(
        "interpreter.note",
        "x[...], tag=0 -> out[...]",
        dtypes="float32",
        reference=note,
        side_effects=True,
    )
    device = open_device(
        interpreter.Interpreter(lambda call: 0 if "dsdk" in call.op else None), ops=[op]
    )
    (w,) = frozen(device, W)
    call = fc.custom_op("interpreter.note")

    @fc.to_static
    def f(x):
        call(fc.exp(x), tag=1)
        call(w, tag=2)
        call(x, tag=3), call(x, tag=3)

    with sdk.fallback("allow"):
        f(fc.asarray(X, device=device)), f(fc.asarray(X, device=device))
    assert seen == [1, 2, 3, 3] * 2
