"""A custom op takes the path of a standard one: kernel, decomposition, then its reference."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis.extra import numpy as hnp
from support import ROOT, building, device_sdk
from support.vendor import op

import framework_core as fc
from device_sdk import (
    DeviceError,
    DTypeError,
    InvalidArgumentError,
    PluginLoadError,
    UnsupportedError,
    dtypes,
)
from device_sdk import plugin as sdk
from device_sdk.abi import ffi
from device_sdk.ops.sampling import Draw
from device_sdk.runtime.discovery import Source
from device_sdk.runtime.plugin import Plugin
from device_sdk.verify import compare
from framework_core.core.custom import custom_op
from framework_core.core.tensor import ops

RamPlugin = runpy.run_path(str(ROOT / "examples" / "memory_plugin.py"))["plugin"]
VALUES = np.linspace(-3, 3, 14, dtype=np.float32).reshape(2, 7)


def swish(x, beta=1.0):
    return x / (1 + np.exp(-beta * x))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("acme") / "libacme.so"
    flags = ("-shared", "-fPIC", "-Wall", "-Werror", f"-I{ROOT / 'device_sdk' / 'include'}")
    building.build("cc", *flags, Path(__file__).with_name("acme.c"), "-o", path, "-lm")
    return path


@pytest.fixture
def acme(library):
    plugin = Plugin(Source.of_file(library).require().table_address).create({})
    yield plugin.device()
    plugin.close()


def test_a_kernel_gets_the_attributes(acme):
    x = fc.asarray(VALUES, device=acme)
    for keywords in ({}, {"beta": 2}, {"beta": np.float32(0.5)}):
        y = custom_op("acme.swish")(x, **keywords)
        np.testing.assert_allclose(y.numpy(), swish(VALUES, **keywords), rtol=1e-6)


def test_a_decomposition_may_call_another_custom_op(acme):
    y = custom_op("acme.swish_twice")(fc.asarray(VALUES, device=acme))
    np.testing.assert_allclose(y.numpy(), swish(swish(VALUES), 2), rtol=1e-6)


def test_the_reference_is_a_counted_fallback(acme):
    x, half = (fc.asarray(VALUES.astype(d), device=acme) for d in (np.float32, np.float16))
    with pytest.raises(UnsupportedError, match=r"acme.decimate\(float32\[2,7\]\)"):
        custom_op("acme.decimate")(x)
    with fc.fallback("allow"):
        assert custom_op("acme.decimate")(x, step=3).tolist() == (2 * VALUES[:, ::3]).tolist()
        assert custom_op("acme.decimate")(x[:, :0]).shape == (2, 0)
        y = custom_op("acme.swish")(half)
    np.testing.assert_allclose(y.numpy(), swish(VALUES), rtol=2e-3)
    assert acme.fallback_counts() == {"acme.decimate": 1, "acme.swish": 1}


def test_infer_refuses_a_call_in_its_own_words(acme):
    with pytest.raises(InvalidArgumentError, match=r"decimate\(float32\[2,7\]\): step must be pos"):
        custom_op("acme.decimate")(fc.asarray(VALUES, device=acme), step=0)


def test_a_closed_plugins_functions_are_not_called(acme):
    entry = acme._plugin.op("acme.decimate")
    acme._plugin.close()
    with pytest.raises(DeviceError, match="has been shut down"):
        entry.evaluate(VALUES)


@pytest.mark.heavy
def test_conformance_covers_a_plugins_ops(library):
    done = device_sdk("check", library, "--quick", "--ops", "acme.swish")
    assert re.search(r"\b[1-9]\d* passed", done.stdout)


def test_a_device_without_the_op_says_so(acme):
    with pytest.raises(UnsupportedError, match=r"custom_cpu has no op 'acme\.swish'"):
        custom_op("acme.swish")(fc.asarray(VALUES))
    with pytest.raises(UnsupportedError, match=r"Did you mean 'acme\.swish'"):
        custom_op("acme.swich")(fc.asarray(VALUES, device=acme))
    for name in ("swish", "dsdk.add", None):
        with pytest.raises(InvalidArgumentError, match=r"PLUGIN\.NAME"):
            custom_op(name)


LAYER = op(
    "layer",
    "x[..., k], w[k, n], bias[n]?, rows[2]?: int64, gain=1.0, how='relu'|'none' -> out[..., n]",
    "multiply(linear(x, w, bias, activation=how), gain)",
    dtypes="float32 float64",
)


@pytest.mark.parametrize(
    ("shapes", "keywords", "error", "message"),
    [
        ([(2, 3), (4, 5)], {}, InvalidArgumentError, "k is 3 in x[..., k], but 4 in w[k, n]"),
        ([(), (4, 5)], {}, InvalidArgumentError, "x[..., k] must have rank at least 1, not 0"),
        ([(4,), (4, 5, 1)], {}, InvalidArgumentError, "w[k, n] must have rank 2, not 3"),
        ([(4,), (4, 5), None, (3,)], {}, InvalidArgumentError, "(3,) is not the shape rows[2]"),
        ([(4,), (4, 5), None, (2,)], {}, DTypeError, "rows must be int64, not float32"),
        ([(4,)], {}, DTypeError, "the operand w is missing"),
        ([(4,), 2.0], {}, DTypeError, "the operand w must be a tensor"),
        ([(4,), (4, 5)], {"gian": 1}, DTypeError, "no attribute 'gian'. Did you mean 'gain'?"),
        ([(4,), (4, 5)], {"gain": "a"}, DTypeError, "gain must be a float, not 'a'"),
        ([(4,), (4, 5)], {"how": "tanh"}, InvalidArgumentError, "one of 'relu', 'none', not"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(vendor, shapes, keywords, error, message):
    device = vendor(LAYER).device()
    operands = [
        fc.zeros(x, dtype=fc.float32, device=device) if isinstance(x, tuple) else x for x in shapes
    ]
    with pytest.raises(error, match=r"acme\.layer\(.*" + re.escape(message)):
        custom_op("acme.layer")(*operands, **keywords)


def test_operands_promote_among_the_ops_dtypes(vendor):
    device = vendor(LAYER).device()
    x, w = fc.asarray(VALUES, device=device), fc.asarray(np.eye(7), device=device)
    y = custom_op("acme.layer")(x, w, gain=3)
    assert y.dtype == fc.float64
    np.testing.assert_array_equal(y.numpy(), np.maximum(VALUES.astype(np.float64), 0) * 3)
    with pytest.raises(DTypeError, match="defined for float32, float64, not for float16"):
        custom_op("acme.layer")(fc.astype(x, fc.float16), fc.astype(w, fc.float16))


def test_the_ellipsis_broadcasts_wherever_it_stands(vendor):
    device = vendor(op("f", "a[2, ..., 3], b[2, ..., 3] -> out[2, ..., 3]", "add(a, b)")).device()

    @settings(max_examples=20, suppress_health_check=[HealthCheck.too_slow])
    @given(hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_dims=3))
    def check(shapes):
        rng = np.random.default_rng(0)
        a, b = (rng.random((2, *shape, 3), np.float32) for shape in shapes.input_shapes)
        y = custom_op("acme.f")(fc.asarray(a, device=device), fc.asarray(b, device=device))
        np.testing.assert_array_equal(y.numpy(), np.stack([a[0] + b[0], a[1] + b[1]]))

    check()


def test_outputs_never_share_memory_with_operands_or_each_other(vendor):
    form = "x[m, n] -> same[m, n], a[m, n], b[m, n], turned[?, ?], total[]: float64"
    device = vendor(op("f", form, "t = abs(x); x, t, t, transpose(t), sum(t)")).device()
    x = fc.asarray(VALUES, device=device)
    results = custom_op("acme.f")(x)
    for y in results:
        y += 1
    size = np.abs(VALUES)
    for y, expected in zip(results, (VALUES, size, size, size.T, size.sum()), strict=True):
        np.testing.assert_allclose(y.numpy(), expected + 1, rtol=1e-6)
    assert results[-1].dtype == fc.float64
    np.testing.assert_array_equal(x.numpy(), VALUES)


def test_extents_and_attributes_are_numbers_in_a_decomposition(vendor):
    ramp = op("ramp", "n=4 -> out[n]", "divide(iota(length=n, dtype='float32'), sqrt(n))")
    device = vendor(ramp).device()
    assert custom_op("acme.ramp")(device=device).tolist() == [0, 0.5, 1, 1.5]
    with pytest.raises(InvalidArgumentError, match=r"n in out\[n\] is -1"):
        custom_op("acme.ramp")(n=-1, device=device)


def test_a_decomposition_that_contradicts_the_signature_is_the_plugins_fault(vendor):
    device = vendor(op("f", "x[m, n] -> out[m]", "sum(x, axes=0)")).device()
    with pytest.raises(PluginLoadError, match=r"gives float32\[7\] for out, whose shape is \(2,\)"):
        custom_op("acme.f")(fc.asarray(VALUES, device=device))


@pytest.mark.parametrize(
    ("form", "field", "value", "message"),
    [
        ("x[m, n] -> out[m, ?]", "reserved", 0, r"left out with the shape \(2, -1\)"),
        ("x[m, n] -> out[m, ?]", "rank", 99, "the rank 99"),
        ("x[m, n] -> out[m, n]", "rank", 1, r"changed out, which has no \?"),
    ],
)
def test_a_wrong_answer_of_infer_is_the_plugins_fault(vendor, form, field, value, message):
    @ffi.callback(dict(ffi.typeof("dsdk_op").fields)["infer"].type)
    def infer(call, outputs, output_count, sink):
        setattr(outputs[0], field, value)
        return 0

    with pytest.raises(PluginLoadError, match=message):
        vendor(op("f", form, "x", infer=infer)).op("acme.f").evaluate(VALUES)


def outer(call, results):
    if call.inputs[0].shape[0] % 4:
        raise InvalidArgumentError("the length must be a multiple of 4")
    return [sdk.ResultType(results[0].dtype, (call.inputs[0].shape[0] // 4, 4))]


class Referenced(RamPlugin):
    name = "acme"
    ops = (
        sdk.Op("acme.fold", "x[n] -> out[?]", infer=outer, reference=lambda x: x.reshape(-1, 4)),
        sdk.Op("acme.total", "x[..., n] -> out[...]", reference=lambda x: x.sum(-1) + 1, ulps=8),
        sdk.Op("acme.broken", "x -> out", reference=lambda x: 1 // 0),
    )


@pytest.fixture
def referenced():
    plugin = Plugin(Referenced().__dsdk_table__()).create({})
    yield plugin
    plugin.close()


def test_a_python_plugins_functions_are_called(referenced):
    x = fc.asarray(np.arange(8, dtype=np.float32), device=referenced.device())
    with fc.fallback("allow"):
        assert custom_op("acme.fold")(x).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert custom_op("acme.total")(fc.reshape(x[:0], (2, 0))).tolist() == [1, 1]
        with pytest.raises(DeviceError, match=r"reference of acme\.broken: .*ZeroDivisionError"):
            custom_op("acme.broken")(x)


def test_samples_meet_what_infer_demands(referenced):
    entry = referenced.op("acme.fold")
    drawn = [entry.sample(Draw([i], "prime", "plain"), dtypes.float32) for i in range(12)]
    lengths = {len(sample.operands[0]) for sample in drawn}
    assert len(lengths) > 3
    assert not any(length % 4 for length in lengths)


def test_without_a_decomposition_the_bound_follows_the_conditioning(referenced):
    entry = referenced.op("acme.total")
    x = np.random.default_rng(0).standard_normal((500, 64), np.float32)
    signature, inputs = entry.lower([x], {})

    def mismatch(total):
        return compare.check(entry, signature, inputs, [total + 1], compare.NumericProfile())

    assert mismatch(x.cumsum(-1)[:, -1]) is None
    assert mismatch(x.astype(np.float16).sum(-1, np.float32)) is not None


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "custom-ops.md").read_text()
    for declaration in re.findall(r"static const .*?\n};", manual, re.DOTALL)[:2]:
        assert declaration in Path(__file__).with_name("acme.c").read_text()
    declaring, *using = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "declaring.py").write_text(declaring)
    (tmp_path / "using.py").write_text("\n".join(using))
    declared = runpy.run_path(str(tmp_path / "declaring.py"))

    class Manual(RamPlugin):
        name, ops, patterns = "acme", declared["ops"], declared["patterns"]

    monkeypatch.setattr(custom_op("acme.swish"), "_gradient", None)
    plugin = Plugin(Manual().__dsdk_table__()).create({})
    with fc.fallback("allow"):
        used = runpy.run_path(str(tmp_path / "using.py"), {"device": plugin.device()})
        x = np.array([0.0, 1.0])
        np.testing.assert_allclose(used["y"].numpy(), swish(x, 2), rtol=1e-6)
        slopes = (swish(x + 1e-6) - swish(x - 1e-6)) / 2e-6
        np.testing.assert_allclose(used["x"].grad.numpy(), slopes, rtol=1e-6)
        assert custom_op("acme.reverse")(used["x"].detach()).tolist() == [1, 0]
    plugin.close()


def test_a_pattern_leads_a_captured_graph_to_the_kernel(acme):
    function = fc.to_static(lambda x: ops.sigmoid(x) * x)
    y = function(fc.asarray(VALUES, device=acme))  # the plugin has neither sigmoid nor multiply
    np.testing.assert_allclose(y.numpy(), swish(VALUES), rtol=1e-6)
