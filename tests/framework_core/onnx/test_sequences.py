"""Sequences and optionals, against ONNX Runtime."""

import numpy as np
import pytest
from support import models
from support.nodes import floats

import device_sdk as sdk
from framework_core.onnx import OptionalSpec, SequenceSpec, TensorSpec, backend, load

X, ITEMS = floats(2, 5), [floats(2, n) for n in (1, 3, 2)]


def parsed(text):
    return models.parsed(text, 18)


def assert_same(actual, expected):
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected)
        for pair in zip(actual or (), expected or (), strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def agree(text, *feeds):
    model = parsed(text)
    for optimize in (True, False):
        prepared = backend.prepare(model, optimize=optimize)
        for feed in feeds * 2:
            assert_same(list(prepared.run(feed)), models.onnxruntime_outputs(model, feed))


def test_positions_count_from_either_end():
    text = """(seq(float[2, n]) s, float[2, 5] x, int64 i) => (at, more, fewer, last, end, count) {
        at = SequenceAt(s, i)
        more = SequenceInsert(s, x, i)
        fewer = SequenceErase(s, i)
        last = SequenceInsert(s, x)
        end = SequenceErase(s)
        count = SequenceLength(more)
    }"""
    agree(text, *({"s": ITEMS, "x": X, "i": np.array(i)} for i in range(-3, 3)))


@pytest.mark.parametrize(
    ("split", "attributes"),
    [
        ("", "<axis = 1, keepdims = 0>"),
        ("", ""),
        ("int64 n = {2}", "<axis = -1>"),
        ("int64 n = {9}", "<axis = 1>"),
        ("int32[3] n = {1, 0, 4}", "<axis = 1>"),
    ],
)
def test_splitting_and_joining(split, attributes):
    text = f"""(float[2, 5] x) => (s, y) {split and f"<{split}>"} {{
        s = SplitToSequence {attributes} (x{split and ", n"})
        y = ConcatFromSequence <axis = -1, new_axis = {int(not split)}> (s)
    }}"""
    agree(text, {"x": X})


def test_a_sequence_with_fixed_positions_does_not_split_the_graph():
    text = """(float[2, 5] x) => (y) <int64 i = {-1}> {
        s = SequenceConstruct(x, x)
        r = Relu(x)
        t = SequenceInsert(s, r)
        u = SequenceAt(t, i)
        y = Mul(u, x)
    }"""
    agree(text, {"x": X})
    assert len(load(parsed(text)).graphs({"x": X})) == 1


def test_a_loop_carries_a_sequence_that_grows():
    text = """(int64 n, float[2, 5] x) => (seq(float) all) <bool yes = {1}> {
        none = SequenceEmpty()
        all = Loop <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
            d = Identity(c)
            k = Cast <to = 1> (i)
            v = Mul(x, k)
            t = SequenceInsert(s, v)
        }> (n, yes, none)
    }"""
    agree(text, *({"n": np.array(n), "x": X} for n in (0, 3, 12)))


def test_a_loop_that_walks_along_a_sequence_is_not_traced_for_each_position():
    text = """(float[30, 3] x) => (y) <bool yes = {1}> {
        s = SplitToSequence(x)
        n = SequenceLength(s)
        y = Loop <body = b (int64 i, bool c) => (bool d, float[1, 3] v) {
            d = Identity(c)
            item = SequenceAt(s, i)
            v = Tanh(item)
        }> (n, yes)
    }"""
    agree(text, feed := {"x": floats(30, 3)})
    (model := load(parsed(text))).run(feed)
    assert model._graph.nodes[-1].ctx["body"].trace_count <= 4


def test_sequence_map():
    text = """(seq(float[2, n]) s, float[2, 1] x) => (seq(float) sums, seq(int64) shapes) {
        sums, shapes = SequenceMap <body = b (float[2, n] a, float[2, n] b, float[2, 1] c)
            => (float[2, n] sum, int64[2] shape) {
                sum = Sum(a, b, c)
                shape = Shape(a)
            }> (s, s, x)
    }"""
    agree(text, {"s": ITEMS, "x": ITEMS[0]}, {"s": ITEMS[1:], "x": ITEMS[0]})
    assert load(parsed(text)).run({"s": [], "x": ITEMS[0]}) == {"sums": [], "shapes": []}


OPTIONAL = """(optional(float[2, 5]) maybe, float[2, 5] x) => (y, optional(float[2, 5]) same) {
    has = OptionalHasElement(maybe)
    y = If (has) <then_branch = a () => (t) { t = OptionalGetElement(maybe) },
                  else_branch = b () => (e) { e = Neg(x) }>
    same = Identity(maybe)
}"""


def test_an_optional_input_may_be_none_or_left_out():
    agree(OPTIONAL, {"maybe": X * 2, "x": X}, {"maybe": None, "x": X}, {"x": X})
    expected = OptionalSpec(TensorSpec(np.dtype("float32"), (2, 5)))
    assert load(parsed(OPTIONAL)).inputs["maybe"] == expected


def test_the_elements_of_an_output_share_memory_with_nothing():
    model = load(
        parsed(
            "(seq(float[2]) s, float[2] x) => (t) "
            "{ u = SequenceInsert(s, x) t = SequenceInsert(u, x) }"
        )
    )
    assert model.inputs["s"] == SequenceSpec(TensorSpec(np.dtype("float32"), (2,)))
    given = model.run({"s": [[1, 2]], "x": [3, 4]})["t"]
    items = model.run({"s": given[:1], "x": given[1]})["t"]
    for i, x in enumerate(items):
        x += i + 1
    assert [x.tolist() for x in items] == [[2, 3], [5, 6], [6, 7]]
    assert [x.tolist() for x in given] == [[1, 2], [3, 4], [3, 4]]


def test_a_node_by_itself_takes_a_sequence():
    node = parsed("(x) => (y) { y = ConcatFromSequence <axis = 1> (s) }").graph.node[0]
    assert_same(*backend.run_node(node, [ITEMS]), np.concatenate(ITEMS, 1))


@pytest.mark.parametrize(
    ("body", "changes", "text"),
    [
        ("y = SequenceAt(s, i)", {"i": 3}, "position 3 is out of range for a sequence of 3"),
        ("y = SequenceInsert(s, x, i)", {"i": -4}, "position -4 is out of range"),
        ("y = SequenceErase(s)", {"s": []}, "out of range for a sequence of 0"),
        ("y = SequenceInsert(s, i)", {}, "cannot hold both float32 and int64"),
        ("y = SequenceConstruct(s)", {}, "sequence where it needs a tensor"),
        ("y = SequenceAt(x, i)", {}, "must be a sequence"),
        ("y = Add(s, s)", {}, "sequence where it needs a tensor"),
        ("y = SplitToSequence(x, i)", {}, "split must be positive"),
        ("y = ConcatFromSequence <axis = 0> (s)", {"s": []}, "the sequence is empty"),
        ("y = OptionalGetElement(o)", {}, "the optional is empty"),
        ("y = Identity(s)", {"s": X}, "must be a sequence of float32.2,n., not ndarray"),
        ("y = Identity(s)", {"s": [X, X.T]}, r"'s\[1\]' must be float32.2,n., not float32.5,2"),
    ],
)
def test_bad_input_is_named(body, changes, text):
    inputs = "seq(float[2, n]) s, float[2, 5] x, int64 i, optional(float) o"
    model = load(parsed(f"({inputs}) => (y) {{ {body} }}"))
    with pytest.raises(sdk.Error, match=text):
        model.run({"s": ITEMS, "x": X, "i": 0} | changes)
