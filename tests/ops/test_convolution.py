"""Convolution and pooling in the catalogue: rules, references, bounds and decompositions."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import device_sdk as sdk
import framework_core as fc
from device_sdk import dtypes
from device_sdk.ops import CATALOGUE, PRIMITIVES, convolution, pooling
from device_sdk.ops.sampling import VALUES, Draw
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.plugin import Plugin
from device_sdk.verify import compare
from framework_core.core.tensor import ops

NAMES = [op.name for op in (*convolution.OPS, *pooling.OPS)]
X, WEIGHT = np.ones((2, 4, 5, 6)), np.ones((6, 4, 3, 3))
seeds = st.integers(0, 2**32)


def evaluate(name, *operands, **keywords):
    return CATALOGUE[name].evaluate(*operands, **keywords)[0]


def sample(name, seed, sizes="small", values="plain", dtype=dtypes.float64):
    return CATALOGUE[name].sample(Draw([seed], sizes, values), dtype)


def image(rows):
    return np.array(rows, np.float64)[None, None]


@pytest.mark.parametrize(
    ("name", "operands", "keywords", "message"),
    [
        ("conv2d", (X[0], WEIGHT), {}, r"x must be \[batch, channels, height, width\]"),
        ("conv2d", (X, WEIGHT[0]), {}, r"weight must be \[filters,"),
        ("conv2d", (X, WEIGHT), {"groups": 2}, "x has 4 channels, but weight takes 8"),
        ("conv2d", (X, WEIGHT[:, :1]), {"groups": 4}, "6 filters do not divide into 4 groups"),
        ("conv2d", (X, WEIGHT), {"strides": 2}, "no attribute 'strides'. Did you mean 'stride'"),
        ("avg_pool2d", (X,), {"kernel_size": 2, "dilation": 2}, "no attribute 'dilation'"),
        ("conv2d", (X, WEIGHT), {"groups": 0}, "groups must be at least 1"),
        ("conv2d", (X, WEIGHT, np.ones(1)), {}, r"bias must be \[6\]"),
        ("conv2d", (X, WEIGHT), {"stride": (1, 0)}, "stride must be at least 1"),
        ("conv2d", (X, WEIGHT), {"stride": 1.5}, "stride must be an integer"),
        ("conv2d", (X, WEIGHT), {"dilation": 2**31}, r"dilation must be .* below 2\^31"),
        ("conv2d", (X, WEIGHT), {"padding": -1}, "padding must be at least 0"),
        ("conv2d", (X, WEIGHT), {"padding": (1, 1, 1)}, "padding must be one integer or 2 or 4"),
        ("conv2d", (X, WEIGHT), {"padding": 2**30}, r"padded image's .* not below 2\^31"),
        ("conv2d", (X, WEIGHT), {"dilation": 3}, r"spans \(7, 7\), more than .* \(5, 6\)"),
        ("conv2d", (X[:, :, :0], WEIGHT), {"padding": 2}, "the image's size must be at least 1"),
        ("conv2d_input_grad", (X, WEIGHT), {"input_size": (7, 8)}, r"output, \(2, 6, 5, 6\)"),
        ("conv2d_input_grad", (X, WEIGHT), {}, "input_size"),
        ("conv2d_weight_grad", (X, X[:1]), {"kernel_size": 1}, r"output, \(2, 4, 5, 6\)"),
        ("conv2d_weight_grad", (X, X[:, :3]), {"kernel_size": 1, "groups": 3}, "4 channels do not"),
        ("max_pool2d", (X,), {"kernel_size": 2, "padding": 2}, "a window holds only padding"),
        ("max_pool2d_grad", (X, X), {"kernel_size": 2}, r"output, \(2, 4, 2, 3\)"),
        ("avg_pool2d", (X,), {"kernel_size": 0}, "the kernel's size must be at least 1"),
        ("avg_pool2d_grad", (X,), {"input_size": 4, "kernel_size": 2}, r"output, \(2, 4, 2, 2\)"),
    ],
)
def test_a_wrong_call_names_the_op_and_the_cause(name, operands, keywords, message):
    with pytest.raises(sdk.Error, match=rf"^{name}\(float64\[.*{message}"):
        evaluate(name, *operands, **keywords)


def test_pooling_refuses_exactly_the_windows_that_hold_only_padding():
    for size, kernel, stride, dilation in itertools.product((1, 2, 3), repeat=4):
        for before, after in itertools.product(range(5), repeat=2):
            starts = range(-before, size + after - (kernel - 1) * dilation, stride)
            taps = np.add.outer(starts, np.arange(kernel) * dilation)
            is_valid = len(starts) > 0 and ((taps >= 0) & (taps < size)).any(1).all()
            keywords = {"kernel_size": (1, kernel), "stride": stride, "dilation": dilation}
            try:
                CATALOGUE["max_pool2d"].lower(
                    [np.ones((1, 1, 1, size))], {**keywords, "padding": (0, before, 0, after)}
                )
            except ValueError:
                assert not is_valid
            else:
                assert is_valid


def test_short_forms_and_defaults():
    def attributes(name, *operands, **keywords):
        return CATALOGUE[name].lower(operands, keywords)[0].attributes

    expected = {"stride": (1, 1), "padding": (1, 2, 1, 2), "dilation": (1, 1), "groups": 1}
    assert attributes("conv2d", X, WEIGHT, padding=(1, 2)) == expected
    expected = {"kernel_size": (2, 3), "stride": (2, 3), "padding": (0,) * 4}
    assert attributes("avg_pool2d", X, kernel_size=(2, 3)) == {**expected, "count_include_pad": 1}


def test_padding_is_top_left_bottom_right_and_the_kernel_is_not_flipped():
    y = evaluate("conv2d", image([[1, 2], [3, 4]]), image([[1, 10]]), padding=(1, 0, 0, 2))
    np.testing.assert_array_equal(y, image([[0, 0, 0], [21, 2, 0], [43, 4, 0]]))


@pytest.fixture(scope="module")
def primitives_only():
    plugin = Plugin(registry.find("custom_cpu").require().table_address).create({})
    plugin.kernels = {k: v for k, v in plugin.kernels.items() if k[0][5:] in PRIMITIVES}
    yield plugin.device()
    plugin.close()


def on_device(device, name, *operands, **keywords):
    tensors = [x if x is None else fc.asarray(x, device=device) for x in operands]
    return getattr(ops, name)(*tensors, **keywords).numpy()


@pytest.mark.parametrize(
    ("row", "largest", "winner"),
    [([-5, -2, -2], -2, 1), ([-np.inf] * 3, -np.inf, 0), ([np.inf, np.nan, np.nan], np.nan, 1)],
)
def test_the_first_maximum_wins_and_padding_never_does(primitives_only, row, largest, winner):
    keywords = {"kernel_size": (2, 4), "padding": (1, 1, 0, 0)}
    for run in (evaluate, lambda *a, **k: on_device(primitives_only, *a, **k)):
        np.testing.assert_array_equal(run("max_pool2d", image([row]), **keywords), largest)
        grad = run("max_pool2d_grad", image([row]), image([[7]]), **keywords)
        np.testing.assert_array_equal(grad, image([7 * np.eye(3)[winner]]))


@given(seeds)
def test_the_gradients_are_the_transposes_of_the_convolution(seed):
    (x, weight, _), keywords = sample("conv2d", seed)
    y = evaluate("conv2d", x, weight, **keywords)
    grad = np.random.default_rng(seed).standard_normal(y.shape)
    of_x = evaluate("conv2d_input_grad", grad, weight, input_size=x.shape[2:], **keywords)
    of_weight = evaluate("conv2d_weight_grad", x, grad, kernel_size=weight.shape[2:], **keywords)
    np.testing.assert_allclose([np.vdot(of_x, x), np.vdot(of_weight, weight)], np.vdot(grad, y))


@given(st.sampled_from(NAMES), seeds, st.sampled_from(("small", "empty")), st.sampled_from(VALUES))
def test_a_decomposition_agrees_with_the_reference(primitives_only, name, seed, sizes, values):
    operands, keywords = sample(name, seed, sizes, values)
    actual = on_device(primitives_only, name, *operands, **keywords)
    np.testing.assert_allclose(actual, evaluate(name, *operands, **keywords), 1e-11, 1e-11)


@pytest.mark.parametrize("name", NAMES)
def test_the_bound_of_a_short_sum_rejects_operands_rounded_to_float16(name):
    op = CATALOGUE[name]
    for seed in range(10):
        operands, keywords = sample(name, seed, dtype=dtypes.float32)
        signature, inputs = op.lower(operands, keywords)
        shortened = [x if x is None else x.astype("f2").astype("f4") for x in operands]
        for given_, is_right in ((operands, True), (shortened, False)):
            outputs = op.evaluate(*given_, **keywords)
            mismatch = compare.check(op, signature, inputs, outputs, compare.NumericProfile())
            assert (mismatch is None) == is_right


def test_the_samples_cover_each_kind_of_layer():
    kinds = set()
    for seed, sizes in itertools.product(range(20), ("small", "tile", "empty")):
        (x, weight, bias), keywords = sample("conv2d", seed, sizes)
        padding, grouped = keywords["padding"], keywords["groups"] > 1
        found = {
            "strided": max(keywords["stride"]) > 1,
            "dilated": max(keywords["dilation"]) > 1,
            "asymmetric": padding[:2] != padding[2:],
            "grouped": grouped and weight.shape[1] > 1,
            "depthwise": grouped and weight.shape[1] == 1,
            "pointwise": math.prod(weight.shape[2:]) == 1,
            "empty batch": len(x) == 0,
            "no bias": bias is None,
        }
        kinds |= {kind for kind, holds in found.items() if holds}
    assert kinds == set(found)


def padded(torch, x, padding, value=0.0):
    top, left, bottom, right = padding
    return torch.nn.functional.pad(x, (left, right, top, bottom), value=value)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), 1e-10, 1e-10, strict=True)


@pytest.mark.heavy
def test_fused_convolution_agrees_with_pytorch():
    import torch

    gelu = torch.nn.functional.gelu
    activations = {"none": torch.clone, "relu": torch.relu, "gelu": gelu}
    activations["gelu_tanh"] = lambda y: gelu(y, approximate="tanh")
    for seed in range(12):
        operands, keywords = sample("fused_conv2d", seed)
        x, weight, bias, residual = (t if t is None else torch.tensor(t) for t in operands)
        rest = {key: keywords[key] for key in ("stride", "dilation", "groups")}
        y = torch.conv2d(padded(torch, x, keywords["padding"]), weight, bias, **rest)
        for name, activation in activations.items():
            actual = evaluate("fused_conv2d", *operands, **{**keywords, "activation": name})
            assert_close(actual, activation(y if residual is None else y + residual))


@pytest.mark.heavy
@pytest.mark.parametrize("sizes", ["scalar", "small", "prime", "tile"])
def test_convolution_agrees_with_pytorch_forward_and_backward(sizes):
    import torch

    for seed in range(50):
        (x, weight, bias), keywords = sample("conv2d", seed, sizes)
        tx, tw = (torch.tensor(t, requires_grad=True) for t in (x, weight))
        rest = {key: value for key, value in keywords.items() if key != "padding"}
        tb = bias if bias is None else torch.tensor(bias)
        y = torch.conv2d(padded(torch, tx, keywords["padding"]), tw, tb, **rest)
        grad = np.random.default_rng(seed).standard_normal(y.shape)
        y.backward(torch.tensor(grad))
        assert_close(evaluate("conv2d", x, weight, bias, **keywords), y)
        of_x = evaluate("conv2d_input_grad", grad, weight, input_size=x.shape[2:], **keywords)
        assert_close(of_x, tx.grad)
        size = weight.shape[2:]
        assert_close(evaluate("conv2d_weight_grad", x, grad, kernel_size=size, **keywords), tw.grad)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("values", ["plain", "stress"])
def test_pooling_agrees_with_pytorch_forward_and_backward(name, values):
    import torch

    for seed, sizes in itertools.product(range(60), ("small", "prime")):
        (x,), keywords = sample(name, seed, sizes, values)
        tx, pool = torch.tensor(x, requires_grad=True), getattr(torch.nn.functional, name)
        padding, kernel = keywords["padding"], keywords["kernel_size"]
        if padding[:2] == padding[2:] and all(np.multiply(padding[:2], 2) <= kernel):
            y = pool(tx, **keywords | {"padding": padding[:2]})
        else:  # more than PyTorch pads by itself
            rest = keywords | {"padding": 0}
            y = pool(padded(torch, tx, padding, -np.inf if name == "max_pool2d" else 0.0), **rest)
            if not keywords.get("count_include_pad", True):
                y = y / pool(padded(torch, torch.ones_like(tx), padding), **rest)
        grad = np.random.default_rng(seed).standard_normal(y.shape)
        y.backward(torch.tensor(grad))
        assert_close(evaluate(name, x, **keywords), y)
        if name == "max_pool2d":
            assert_close(evaluate("max_pool2d_grad", x, grad, **keywords), tx.grad)
        else:
            of_x = evaluate("avg_pool2d_grad", grad, input_size=x.shape[2:], **keywords)
            assert_close(of_x, tx.grad)
