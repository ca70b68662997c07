"""Subgraphs and functions."""

import numpy as np
import onnx
import pytest
from support import models
from support.models import parsed

import device_sdk as sdk
from framework_core.onnx import load

X = np.array([[1, -2, 3], [0.5, 4, -1]], np.float32)
FUNCTION = '<domain: "acme", opset_import: ["" : 16, "acme" : 1]>'

BRANCHES = """(float[n, 3] x) => (float[?, ?] y) <float[3] w = {1, 2, 3}, float zero = {0}> {
    total = ReduceSum <keepdims = 0> (x)
    positive = Greater(total, zero)
    doubled = Add(x, x)
    z = If (positive) <
        then_branch = a () => (float[?, ?] t) { t = Mul(doubled, w) },
        else_branch = b () => (float[?, ?] e) {
            e = If (positive) <
                then_branch = c () => (float[?, ?] u) { u = Identity(x) },
                else_branch = d () => (float[?, ?] v) { v = Concat <axis = 0> (x, doubled) }>
        }>
    y = Neg(z)
}"""
LOOP = """(float[2, 3] x, int64 n, float limit) => (float[2, 3] y, float[?] totals)
    <bool yes = {1}, float[3] w = {1, 0.5, 2}> {
    y, totals = Loop (n, yes, x) <body = b (int64 i, bool c, float[2, 3] s)
        => (bool more, float[2, 3] t, float total) {
        f = Cast <to = 1> (i)
        step = Mul(f, w)
        moved = Add(s, step)
        t = Add(moved, x)
        total = ReduceSum <keepdims = 0> (t)
        more = Less(total, limit)
    }>
}"""
SCAN = """(float[2, 3] x) => (float[2] y, float[2, 3] z) <float[2] start = {1, 2}> {
    y, z = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        scan_input_directions = [1], scan_output_directions = [1],
        body = b (float[2] s, float[2] item) => (float[2] t, float[2] u) {
            t = Mul(s, item)
            u = Add(t, start)
        }>
}"""
FUNCTIONS = f"""(float[2, 3] x) => (float[2, 3] y, float[2, 3] z) <float top = {{2}}> {{
    t = acme.Twice <slope = 0.5> (x, top)
    y = acme.Leak(t)
    z = acme.Twice(x)
}}
{FUNCTION} Leak <alpha: float = 0.25> (x) => (y) {{ y = LeakyRelu <alpha: float = @alpha> (x) }}
{FUNCTION} Twice <slope> (x, top) => (y) {{
    t = LeakyRelu <alpha: float = @slope> (x)
    yes = Constant <value = bool {{1}}> ()
    y = If (yes) <
        then_branch = a () => (float[2, 3] u) {{
            s = Elu <alpha: float = @slope> (t)
            u = Clip(s, , top)
        }},
        else_branch = b () => (float[2, 3] v) {{ v = Identity(t) }}>
}}"""


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (BRANCHES, [{"x": x} for x in (X, -X, X[:1], X + 1)]),
        (
            LOOP,
            [
                {"x": X, "n": np.array(n), "limit": np.array(limit, np.float32)}
                for n, limit in ((4, 1e9), (0, 1e9), (100, 50), (2**63 - 1, 0))
            ],
        ),
        (SCAN, [{"x": X}, {"x": X + 1}]),
        (FUNCTIONS, [{"x": X}]),
    ],
    ids=["if", "loop", "scan", "functions"],
)
def test_results_match_onnx_runtime_from_run_to_run(text, feeds, optimize):
    proto = parsed(text, 16)
    model = load(proto, optimize=optimize)
    for feed in feeds:
        pairs = zip(model.run(feed).values(), models.onnxruntime_outputs(proto, feed), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-5, strict=True)


def test_unsupported_operators_are_named_wherever_they_are():
    model = parsed(f"""(bool c, float[2, 2] x) => (z) {{
        w = acme.Magic(x)
        y = acme.Wrapped(w)
        z = If (c) <then_branch = a () => (t) {{ t = Det(y) }},
                    else_branch = b () => (e) {{ e = StringSplit(y) }}>
    }} {FUNCTION} Wrapped (x) => (y) {{ y = Multinomial(x) }}""")
    with pytest.raises(sdk.UnsupportedError, match=r": Det, Multinomial, StringSplit, acme.Magic$"):
        load(model)


def chain(length, calls, last="y = Relu(x)"):
    """Functions of which each calls the next so many times."""
    bodies = [" ".join([f"y = acme.F{i + 1}(x)"] * calls) for i in range(length)] + [last]
    functions = (f"{FUNCTION} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    return parsed("(float[2] x) => (y) { y = acme.F0(x) }" + "\n".join(functions))


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (chain(2, 1, "y = acme.F1(x)"), "acme.F1 is recursive"),
        (chain(40, 2), "more than 108,200 nodes"),
        (chain(2000, 1), "more than 64 deep"),
    ],
    ids=["recursive", "doubling", "deep"],
)
def test_functions_that_expand_without_bound_are_refused(model, text):
    with pytest.raises(sdk.Error, match=text):
        load(model)


def test_a_function_counts_by_its_bytes_too():
    with pytest.raises(sdk.UnsupportedError, match="expands to more than"):
        load(chain(12, 2, f"y = Sum({', '.join('x' * 5000)})"))


def test_the_calls_of_a_function_share_its_constants():
    model = chain(6, 2, "k = Constant <value = float {0}> ()  y = Add(x, k)")
    ones = onnx.numpy_helper.from_array(np.ones((5000, 2), "f4"))
    model.functions[-1].node[0].attribute[0].t.CopyFrom(ones)
    assert len(load(model)._graph.constants) == 1


def test_an_error_names_the_way_to_its_node():
    model = load(chain(1, 1, "y = Transpose <perm = [1, 0]> (x)"))
    with pytest.raises(sdk.Error, match=r"node 0 \(F0\): node 0 \(F1\): node 0 \(Transpose\): "):
        model.run({"x": [1, 2]})


@pytest.mark.parametrize("lengths", [[3, 3], [2, 3], [1, 1]])
@pytest.mark.parametrize("backwards", [0, 1])
def test_scan_has_a_batch_in_opset_8(lengths, backwards):
    text = f"""(int64[2] n, float[2, 2] s, float[2, 3, 2] x) => (last, all) {{
        last, all = Scan <num_scan_inputs = 1, directions = [{backwards}], body = b
            (float[2] t, float[2] item) => (float[2] u, float[2] v) {{
                u = Add(t, item)
                v = Mul(u, item)
            }}> (n, s, x)
    }}"""
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    model, feed = parsed(text, 8), {"n": np.array(lengths), "s": x[:, 1].copy(), "x": x}
    expected = models.onnxruntime_outputs(model, feed)
    for actual, wanted in zip(load(model).run(feed).values(), expected, strict=True):
        np.testing.assert_array_equal(actual.numpy(), wanted, strict=True)
