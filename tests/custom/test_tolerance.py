"""A custom op's bound admits every right implementation, and catches wrong ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import sample
from support.vendor import Vendor, op

from device_sdk import dtypes
from device_sdk.conformance.cases import VARIANTS
from device_sdk.conformance.harness.kernel_tests import KernelParams, KernelTest
from device_sdk.ops.sampling import VALUES, Draw
from device_sdk.verify import compare

FLOATS = "float32 float16 bfloat16 float64"
OPS = {
    "swish": ("x, beta=1.702 -> out", "multiply(x, sigmoid(multiply(x, beta)))"),
    "softplus": ("x -> out", "log(add(exp(x), 1))"),
    "squares": ("a, b -> out", "subtract(multiply(a, a), multiply(b, b))"),
    "wave": ("x, y -> out", "divide(sin(multiply(x, 3.3)), sqrt(subtract(y, tanh(x))))"),
    "steps": ("x -> out", "t = multiply(x, 2.7); where(less(t, 1), floor(t), remainder(t, 0.7))"),
    "rms_norm": (
        "x[..., k], weight[k]?, epsilon=1e-6 -> out[..., k]",
        "s = divide(sum(multiply(x, x), axes=-1, keepdims=True), k);"
        "multiply(multiply(x, rsqrt(add(s, epsilon))), weight)",
    ),
    "gated": (
        "x[..., k], w[k, n], v[n, k], bias[n]? -> out[..., n]",
        "multiply(acme.swish(add(matmul(x, w), bias)), matmul(x, transpose(v)))",
    ),
    "swiglu": (
        "x[..., k] -> out[..., k // 2]",
        "multiply(acme.swish(chunk(x, index=0), beta=1), chunk(x, index=1))",
    ),
    "attend": (
        "q[..., m, d], k[..., n, d] -> out[..., m, d]",
        "layer_norm(attention(tanh(q), k, k))",
    ),
    "embed": ("table[v, d], rows[r]: int64 -> out[r, d]", "take(tanh(table), rows)"),
    "moments": (
        "x[..., k] -> centre[...], spread[...]",
        "t = subtract(x, mean(x, axes=-1, keepdims=True));"
        "mean(x, axes=-1), mean(multiply(t, t), axes=-1)",
    ),
    "quantize": (
        "x, scale=0.3 -> out: int8",
        "clip(round(divide(tanh(x), multiply(scale, 0.01))), -128, 127)",
    ),
    "best": ("x[..., k] -> out[...]: int64", "argmax(tanh(x))"),
    "running": ("x[..., k] -> out[..., k]", "softmax(cumsum(multiply(x, 0.3)))"),
}


@pytest.fixture(scope="module")
def plugin():
    plugin = Vendor([op(name, *texts, dtypes=FLOATS) for name, texts in OPS.items()]).plugin
    yield plugin
    plugin.close()


def run_on_device(plugin, name, dtype, turns, seed=0):
    for turn in turns:
        params = KernelParams(
            plugin.custom_ops()[f"acme.{name}"], np.dtype(dtype), VARIANTS[turn], (seed, turn)
        )
        test = KernelTest(params, plugin.device())
        test.upload()
        test.plan().program.run(test.device, *test.arguments())
        failure = test.judge(compare.NumericProfile())
        assert failure is None, f"{VARIANTS[turn]}: {failure.message}"


@pytest.mark.parametrize("name", OPS)
def test_the_decomposition_on_a_device_is_within_the_bound(plugin, name):
    run_on_device(plugin, name, "float32", range(8))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "dtype"), sample([(n, d) for n in OPS for d in FLOATS.split()], 8)
)
def test_it_is_so_in_every_variant_and_dtype(plugin, name, dtype):
    turns = [turn for turn, x in enumerate(VARIANTS) if not x.mode and not x.is_huge]
    run_on_device(plugin, name, dtype, turns, seed=1)


UNARY = "exp log sqrt tanh sin erf floor round abs negative sigmoid gelu softmax cumsum rsqrt tan"
BINARY = "add subtract multiply divide maximum pow remainder logaddexp"
TEMPLATES = [
    *(f"{name}({{0}})" for name in UNARY.split()),
    *(f"{name}({{0}}, {{1}})" for name in BINARY.split()),
    *(f"add({{0}}, {name}({{1}}, axes=-1, keepdims=True))" for name in ("sum", "mean", "prod")),
    "multiply({0}, 0.3)",
    "where(less({0}, {1}), a, b)",
    "where(equal({0}, {1}), a, b)",
    "cast(cast({0}, dtype='float16'), dtype='float32')",
]
expressions = st.recursive(
    st.sampled_from("ab"),
    lambda inner: st.builds(str.format, st.sampled_from(TEMPLATES), inner, inner),
    max_leaves=12,
)


@settings(max_examples=25)
@given(expressions, st.sampled_from(FLOATS.split()), st.integers(0, 99))
def test_it_is_so_for_any_expression(text, dtype, seed):
    plugin = Vendor([op("f", "a[..., k], b[..., k] -> out[..., k]", text, dtypes=dtype)]).plugin
    try:
        run_on_device(plugin, "f", dtype, (1, 2, 5), seed)
    finally:
        plugin.close()


def rejections(plugin, name, kernel):
    """The classes of values in which a float32 kernel, written in NumPy, is found wrong."""
    definition, found = plugin.custom_ops()[f"acme.{name}"], set()
    for seed, values in enumerate(VALUES * 2):
        operands, keywords = definition.sample(Draw([seed], "prime", values), dtypes.float32)
        signature, inputs = definition.lower(operands, keywords)
        with np.errstate(all="ignore"):
            results = kernel(*inputs, **signature.attributes)
            pairs = zip(
                results if isinstance(results, tuple) else (results,),
                signature.outputs,
                strict=True,
            )
            outputs = [np.asarray(x).astype(out.dtype) for x, out in pairs]
        if compare.check(definition, signature, inputs, outputs, compare.NumericProfile()):
            found.add(values)
    return found


def swish(x, beta=1.702):
    return x / (1 + np.exp(-np.float32(beta) * x))


def rms_norm(x, weight, epsilon, lost=0):
    squares = (x * x)[..., lost:].sum(-1, keepdims=True) / x.shape[-1]
    return x / np.sqrt(squares + epsilon) * (1 if weight is None else weight)


def gated(x, w, v, bias):
    return swish(x @ w + (0 if bias is None else bias)) * (x @ v.T)


def quantize(x, scale, rounding=np.rint):
    return np.clip(rounding(np.tanh(x) * np.float32(100 / scale)), -128, 127)


def shortened(x):
    return x.astype(np.float16).astype(np.float32)


RIGHT = {
    "swish": swish,
    "softplus": lambda x: np.logaddexp(x, np.float32(0)),
    "rms_norm": rms_norm,
    "gated": gated,
    "moments": lambda x: (x.mean(-1), x.var(-1)),
    "quantize": quantize,
}
WRONG = [
    ("swish", lambda x, beta: swish(x)),
    ("swish", lambda x, beta: swish(x, beta) * np.float32(1 + 1e-5)),
    ("swish", lambda x, beta: x * np.exp(beta * x) / (1 + np.exp(beta * x))),
    ("softplus", lambda x: np.where(x > 9, x, np.logaddexp(x, np.float32(0)))),
    ("rms_norm", lambda *given, epsilon: rms_norm(*given, epsilon, lost=1)),
    ("rms_norm", lambda *given, epsilon: rms_norm(*given, 1e-4)),
    ("rms_norm", lambda x, weight, epsilon: rms_norm(x, None, epsilon)),
    ("gated", lambda x, w, v, bias: gated(shortened(x), w, v, bias)),
    ("moments", lambda x: (x.mean(-1), x.var(-1, ddof=1))),
    ("quantize", lambda x, scale: quantize(x, scale, np.trunc)),
    ("best", lambda x: np.abs(x).argmax(-1)),
    ("embed", lambda table, rows: np.tanh(table)[np.sort(rows)]),
]


@pytest.mark.parametrize("name", RIGHT)
def test_a_fused_kernel_with_another_formula_passes(plugin, name):
    assert not rejections(plugin, name, RIGHT[name])


@pytest.mark.parametrize(("name", "kernel"), WRONG)
def test_a_wrong_kernel_is_caught(plugin, name, kernel):
    assert rejections(plugin, name, kernel)


def test_the_bound_of_an_activation_is_a_few_ulps(plugin):
    x = np.linspace(-1, 1, 1000, dtype=np.float32)
    exact = x / (1 + np.exp(-x.astype(np.float64)))
    bound = plugin.custom_ops()["acme.swish"].bound
    allowed = bound.tolerance(dtypes.float32, exact, [x], {"beta": 1.0})
    assert 8 < np.max(allowed / np.spacing(np.abs(exact).astype(np.float32))) < 32
