"""Gradients through a plugin's own ops."""

import numpy as np
import pytest
from support.gradients import check_gradients, leaf
from support.vendor import Vendor, op

import framework_core as fc
from device_sdk import CaptureError, UnsupportedError
from framework_core.autograd import AutogradError
from framework_core.core.custom import custom_op

OPS = [
    op("swish", "x, beta=1.0 -> out", "multiply(x, sigmoid(multiply(x, beta)))"),
    op(
        "gated",
        "x[..., k], y[..., k], w[n, k], bias[n]? -> out[..., n]",
        "acme.swish(add(matmul(multiply(x, y), transpose(w)), bias), beta=2)",
    ),
    op(
        "polar",
        "r, t -> x, y, inside: bool",
        "multiply(r, cos(t)), multiply(r, sin(t)), less(r, 1)",
    ),
    op("logged", "x -> out", "exp(x)", flags=1),
]
swish, gated, polar, logged = (custom_op(each["name"]) for each in OPS)
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def device():
    plugin = Vendor([each | {"dtypes": "float32 float64"} for each in OPS]).plugin
    yield plugin.device()
    plugin.close()


@pytest.fixture(autouse=True)
def no_gradients_defined(monkeypatch):
    for each in (swish, polar, logged):
        monkeypatch.setattr(each, "_gradient", None)


def swish_of(x, beta):
    return x / (1 + np.exp(-beta * x))


@pytest.mark.parametrize("biased", [True, False])
def test_the_decomposition_is_differentiated(device, biased):
    operands = [RNG.standard_normal(shape) for shape in ((2, 1, 3), (4, 3), (5, 3), (5,))]

    def reference(x, y, w, bias=0):
        return swish_of((x * y) @ w.T + bias, 2)

    check_gradients(gated, reference, operands[: 3 + biased], device=device)


def define_polar(calls):
    @polar.define_gradient
    def _(grads, outs, r, t):
        calls.append(grads[2])
        (dx, dy, _), (x, y, _) = grads, outs
        return dx * fc.cos(t) + dy * fc.sin(t), dy * x - dx * y


@pytest.mark.parametrize("defined", [True, False])
@pytest.mark.parametrize("combine", [lambda x, y: x * y + x, lambda x, y: y[1:]])
def test_several_outputs_share_one_backward_call(device, combine, defined):
    calls = []
    if defined:
        define_polar(calls)
    check_gradients(
        lambda r, t: combine(*polar(r, t)[:2]),
        lambda r, t: combine(r * np.cos(t), r * np.sin(t)),
        [RNG.standard_normal((3, 1)), RNG.standard_normal(4)],
        device=device,
    )
    assert calls == [None] * defined


def test_a_defined_gradient_replaces_the_decompositions(device):
    swish.define_gradient(lambda grad, out, x, *, beta: grad * beta)
    x = leaf([1, 2], device=device)
    fc.sum(swish(x, beta=3) + swish(x)).backward()
    assert x.grad.tolist() == [4, 4]


def test_a_gradient_comes_back_in_its_operands_dtype_and_strides(device):
    r, t = leaf([1, 2], np.float32, device), leaf(0.5, device=device)
    fc.sum(polar(fc.broadcast_to(r, (3, 2)), t)[0]).backward()
    assert r.grad.dtype == fc.float32
    np.testing.assert_allclose(r.grad.numpy(), 3 * np.cos(0.5), rtol=1e-6)
    np.testing.assert_allclose(t.grad.numpy(), -9 * np.sin(0.5))


def test_an_op_may_write_over_its_operand(device):
    def function(x):
        y = x * 2
        part = y[1:]
        assert swish(part, out=part) is part
        return y

    def reference(x):
        return np.concatenate([2 * x[:1], swish_of(2 * x[1:], 1)])

    check_gradients(function, reference, [RNG.standard_normal(4)], device=device)


def test_an_op_with_side_effects_is_not_run_again_for_its_gradient(device):
    x = leaf([0], device=device)
    with pytest.raises(UnsupportedError, match=r"acme\.logged has no gradient.*define_gradient"):
        logged(x)
    assert logged(x.detach()).tolist() == [1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, out, x, beta: (g, g), "returned 2 values; it must return a tensor or None"),
        (lambda g, out, x, beta: 1.0, "respect to x must be a tensor or None, not float"),
        (lambda g, out, x, beta: g[:1], r"is float64\[1\] on acme:0, which does not fit"),
    ],
)
def test_a_wrong_gradient_is_named(device, function, message):
    swish.define_gradient(function)
    with pytest.raises(AutogradError, match=message):
        fc.sum(swish(leaf([1, 2], device=device))).backward()


def test_what_was_saved_must_be_intact(device):
    x = leaf([1, 2], device=device) * 1
    total = fc.sum(swish(x))
    total.backward(retain_graph=True)
    total.backward()
    with pytest.raises(AutogradError, match="retain_graph"):
        total.backward()
    total = fc.sum(swish(x))
    x += 1
    with pytest.raises(AutogradError, match=r"needs x, float64\[2\], which has since been changed"):
        total.backward()


@pytest.mark.parametrize("defined", [True, False])
def test_a_captured_step_has_the_gradients(device, defined):
    calls = []
    if defined:
        define_polar(calls)
    r = leaf([1, 2, 3], device=device)

    @fc.to_static
    def step(t):
        r.grad = None
        x, y, _ = polar(r, t)
        fc.sum(x + 2 * y).backward()
        return r.grad

    for t in RNG.standard_normal((3, 3)):
        grad = step(fc.asarray(t, device=device))
        np.testing.assert_allclose(grad.numpy(), np.cos(t) + 2 * np.sin(t))
    assert (len(calls), step.trace_count) == ((3, 3) if defined else (0, 1)), step.trace_reason


def test_a_captured_gradient_function_does_not_keep_old_state(device):
    factor, x = [2.0], leaf([1, 2], device=device)
    swish.define_gradient(lambda grad, out, x, beta: grad * factor[0])
    f = fc.to_static(lambda x: fc.sum(swish(x)))
    for factor[0] in (2.0, 2.0, 3.0):
        x.grad = None
        f(x).backward()
        assert x.grad.tolist() == factor * 2
    assert f.trace_count == 2
    total = f(x)
    factor[0] = 4.0
    with pytest.raises(CaptureError, match="factor has changed since"):
        total.backward()


def test_a_name_that_a_plugin_in_use_lacks_is_refused_at_once(device):
    with pytest.raises(UnsupportedError, match=r"Did you mean 'acme\.polar'"):
        custom_op("acme.polarr")
    assert custom_op("unopened.polarr").name == "unopened.polarr"
