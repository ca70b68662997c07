"""What the provider claims, what it leaves to ONNX Runtime's CPU, and how it says so."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sessions import SIMULATED, agree, bridge, errors, options, placement, whole, with_weights
from support import models
from support.models import parsed
from support.nodes import floats

import device_sdk as sdk
from device_sdk import profiler
from framework_core.onnx import load

X = {"x": floats(3, 3)}
#: The importer has no Det.
SPLIT = parsed("""(float[3, 3] x) => (float[3, 3] y) {
    a = Exp(x) b = Neg(x) d = Det(a) c = Sin(b) e = Mul(c, d) y = Add(e, a) }""")


def split(model, device="custom_cpu", **provider_options):
    with sdk.fallback("allow"):
        return bridge.session(model, device, options(optimize=False), **provider_options)


def test_what_the_importer_lacks_is_left_between_two_partitions():
    session = split(SPLIT)
    assert placement(session) == ([["Exp", "Neg", "Sin"], ["Add", "Mul"]], ["Det"])
    for _ in range(3):  # from the second on, ONNX Runtime plans its memory
        agree(session, SPLIT, X)


def test_the_fallback_switch_decides_what_a_node_that_is_left_does():
    why = r"Det node 'd'.*unsupported ONNX operators: Det"
    with pytest.raises(errors.NotImplemented, match=f"(?s){why}.*Host fallback is off"):
        bridge.session(SPLIT, "custom_cpu")
    device = sdk.get_device("custom_cpu")
    device._warned.discard("Det")
    before = device.fallback_counts().get("Det", 0)
    with sdk.fallback("warn"), pytest.warns(sdk.FallbackWarning, match=why):
        bridge.session(SPLIT, "custom_cpu")
    assert device.fallback_counts()["Det"] == before + 1
    with sdk.fallback("allow"), pytest.raises(errors.Fail, match="fallback to CPU EP"):
        whole(SPLIT)


def test_with_fallback_off_a_model_of_which_nothing_is_claimed_does_not_run():
    session = bridge.session(parsed("(float[3, 3] x) => (float y) { y = Det(x) }"), "custom_cpu")
    for _ in range(2):
        with pytest.raises(errors.NotImplemented, match="Host fallback is off"):
            session.run(None, X)


def test_what_the_device_lacks_is_left_even_if_it_occurs_twice():
    model = parsed("""(float[n, 3] x) => (float[n, 3] y) {
        a = Sin(x) b = Sin(x) c = Exp(x) d = Add(a, b) y = Mul(d, c) }""")
    session = split(model, SIMULATED, lacks="sin")
    assert placement(session) == ([["Add", "Exp", "Mul"]], ["Sin", "Sin"])
    agree(session, model, X)
    with pytest.raises(errors.NotImplemented, match=r"Sin node '.': it needs sin\(float32\)"):
        bridge.session(model, SIMULATED, lacks="sin")


def test_a_node_that_a_fusion_absorbs_needs_no_kernel():
    model = parsed("""(float[3, 3] x) => (float[3, 3] y)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half) }""")
    session = bridge.session(model, SIMULATED, options(whole=True, optimize=False), lacks="erf")
    agree(session, model, X)


def test_a_node_that_only_one_length_would_fold_away_is_left():
    model = parsed("""(float[n] x) => (float[n] y) <int64[1] zero = {0}> {
        n = Shape(x) first = Slice(w, zero, n) s = Sin(first) y = Add(x, s) }""")
    session = split(with_weights(model, w=floats(99)), SIMULATED, lacks="sin")
    assert placement(session)[1] == ["Sin"]
    agree(session, model, {"x": floats(5)})


def test_a_weight_is_dequantised_in_the_partition_that_uses_it():
    model = parsed("""(float[3, 3] x) => (float[3, 40] y) <float s = {0.1}> {
        w = DequantizeLinear(q, s) a = Exp(x) d = Det(a) b = Mul(x, d) y = MatMul(b, w) }""")
    session = split(with_weights(model, q=np.arange(120, dtype=np.int8).reshape(3, 40)))
    assert placement(session)[0] == [["Exp"], ["DequantizeLinear", "MatMul", "Mul"]]
    agree(session, model, X, 1e-2)  # the CPU quantises the activations too


def test_a_models_function_is_claimed_by_its_body_with_fallback_off():
    model = parsed("""(float[3, 3] x) => (float[3, 3] y) { a = acme.Twice(x) y = Exp(a) }
        <domain: "acme", opset_import: ["" : 13]> Twice (v) => (w) { w = Add(v, v) }""")
    agree(whole(model), model, X)


def test_a_sequence_may_lie_within_a_partition_but_not_on_its_border():
    inner = parsed("""(float[3, 3] x) => (float[6, 3] y) {
        a = Exp(x) s = SequenceConstruct(a, x) y = ConcatFromSequence<axis = 0>(s) }""")
    agree(whole(inner), inner, X)
    outer = parsed("""(float[3, 3] x) => (seq(float[3, 3]) t) {
        a = Exp(x) s = SequenceConstruct(a, x) t = SequenceInsert(s, a) }""")
    session = split(outer)
    assert placement(session) == ([["Exp"]], ["SequenceConstruct", "SequenceInsert"])
    agree(session, outer, X)


def test_strings_stay_on_the_cpu():
    model = parsed(
        """(string[2] x) => (float[2] y) <string[2] end = {"5", "0"}> {
        s = StringConcat(x, end) a = Cast<to = 1>(s) y = Neg(a) }""",
        opset=20,
    )
    session = split(model)
    assert placement(session) == ([["Neg"]], ["Cast", "StringConcat"])
    assert session.run(None, {"x": np.array(["1.", "2"], object)})[0].tolist() == [-1.5, -20]


def branching(other):
    text = """(float[3, 3] x, bool c, int64 n) => (float[3, 3] y) {
        a = Exp(x)
        b = If(c) <then_branch = t () => (float[3, 3] r) <float[1] own = {3}> {
            r = Loop(n, "", a) <body = l (int64 i, bool go, float[3, 3] s) =>
                (bool on, float[3, 3] u) { on = Identity(go) v = Mul(w, own) u = Add(s, v) }>
        }, else_branch = e () => (float[3, 3] r) { v = Cos(a) d = OTHER(v) r = Mul(x, d) }>
        y = Neg(b) }"""
    return with_weights(parsed(text.replace("OTHER", other)), w=floats(3, 3, seed=2))


def agree_on_both_branches(session, model):
    for condition, count in ((True, 3), (False, 3), (True, 0)):
        agree(session, model, X | {"c": np.array(condition), "n": np.array(count)})


def test_control_flow_is_claimed_whole_with_what_its_subgraphs_read():
    session = whole(model := branching("Sin"))
    assert placement(session) == ([["Exp", "If", "Neg"]], [])
    agree_on_both_branches(session, model)


@pytest.mark.parametrize(("other", "lacks"), [("Det", ""), ("Sin", "sin")])
def test_control_flow_with_a_node_that_is_left_has_partitions_inside(other, lacks):
    session = split(model := branching(other), SIMULATED, lacks=lacks)
    ours, theirs = placement(session)
    assert (sorted(ours), theirs) == (
        [["Cos"], ["Exp"], ["Loop"], ["Mul"], ["Neg"]],
        sorted(["If", other]),
    )
    agree_on_both_branches(session, model)
    with pytest.raises(errors.NotImplemented, match=f"(?s)If node.*{other}"):
        bridge.session(model, SIMULATED, lacks=lacks)


def test_a_second_plugin_takes_what_the_first_leaves():
    model = parsed("(float[3, 3] x) => (float[3, 3] y) { a = Exp(x) b = Sin(a) y = Add(b, a) }")
    providers = [(bridge.register(SIMULATED), {"lacks": "sin"}), bridge.register("custom_cpu")]
    with sdk.fallback("allow"):
        session = ort.InferenceSession(model.SerializeToString(), options(whole=True), providers)
    assert placement(session) == ([["Exp"], ["Add"], ["Sin"]], [])
    agree(session, model, X)


def test_a_wrong_declaration_of_an_inner_shape_is_tolerated_as_on_the_cpu():
    model = parsed("""(float[n, 2, 2] x) => (float[n] y) <float[1] d> { d = Det(x) y = Neg(d) }""")
    x = floats(3, 2, 2)
    np.testing.assert_allclose(split(model).run(None, {"x": x})[0], -np.linalg.det(x), 1e-5)


def test_a_weight_of_four_bits_stays_packed():
    model = parsed(
        """(float[2, 64] x) => (float[2, 32] y) {
        w = DequantizeLinear<axis = 0, block_size = 32>(q, s) y = MatMul(x, w) }""",
        opset=21,
    )
    kind = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    q, s = np.random.default_rng(0).integers(-8, 8, (64, 32)), floats(2, 32)
    session = whole(with_weights(model, q=q.astype(kind), s=s))
    expected = floats(2, 64) @ (q * s.repeat(32, 0))
    with profiler.profile() as profile:
        np.testing.assert_allclose(session.run(None, {"x": floats(2, 64)})[0], expected, atol=1e-3)
    assert "linear_nbits" in {x.name for x in profile.events}


def test_onnx_runtimes_rewrites_do_not_cost_a_fusion():
    model, feed = models.tiny_encoder(), {"ids": np.arange(6).reshape(2, 3)}

    def launches(run):
        run()
        with profiler.profile() as profile:
            run()
        return sum(x.kind == "launch" for x in profile.events)

    session, own = whole(model), load(model)
    assert launches(lambda: session.run(None, feed)) <= launches(lambda: own.run(feed))


@st.composite
def graphs(draw):
    """Operators, with the numbers of their operands. Value 0 is the input."""
    kinds = draw(st.lists(st.sampled_from(["Det", "Add", "Max"]), min_size=1, max_size=12))
    return [
        (kind, [draw(st.integers(0, i)) for _ in range(1 if kind == "Det" else 2)])
        for i, kind in enumerate(kinds)
    ]


@settings(max_examples=25)
@given(graphs())
def test_any_graph_has_as_many_partitions_as_its_worst_path_needs(nodes):
    lines, paths = [], [{""}]  # on a path, x is a node of ours and a space is one of the CPU's
    for i, (kind, operands) in enumerate(nodes, 1):
        call = f"{kind}({', '.join(f'v{n}' for n in operands)})"
        lines.append(f"d{i} = {call} v{i} = Add(d{i}, v0)" if kind == "Det" else f"v{i} = {call}")
        step = " x" if kind == "Det" else "x"
        paths.append({path + step for n in operands for path in paths[n]})
    outputs = ", ".join(f"float[2, 2] v{i + 1}" for i in range(len(nodes)))
    model = parsed(f"(float[2, 2] v0) => ({outputs}) {{ {' '.join(lines)} }}")
    session = split(model)
    agree(session, model, {"v0": floats(2, 2) / 4}, 1e-4)
    assert len(placement(session)[0]) == max(len(x.split()) for x in set().union(*paths))
