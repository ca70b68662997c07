"""Bounds that are carried through a graph hold for sound devices, and are still of use."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from device_sdk import dtypes
from device_sdk._native import Layout
from device_sdk.ops import CATALOGUE
from device_sdk.verify import propagation
from device_sdk.verify.compare import NumericProfile
from device_sdk.verify.subgraph import Input, Node, Output, Read, Subgraph


class Graph:
    """A subgraph of dense values, and a device that runs it with NumPy's float32 arithmetic.

    A `fused` device keeps half values in float32 between nodes.
    """

    def __init__(self, arrays, fused=False):
        self.arrays, self.fused = arrays, fused
        self.layouts = [Layout(x.dtype, x.shape) for x in arrays]
        self.values, self.nodes = list(arrays), []

    def __call__(self, name, *operands, **keywords):
        op = CATALOGUE[name]
        signature = op.signature([self.layouts[x] for x in operands], keywords)
        (out,), padding = signature.outputs, [None] * (len(op.inputs) - len(operands))
        given = [self.values[x] for x in operands]
        given = [x.astype(np.float32) if x.dtype in dtypes.HALVES else x for x in given]
        with np.errstate(all="ignore"):
            result = np.asarray(op.reference(*given, *padding, **signature.attributes))
        wide = self.fused and out.dtype in dtypes.HALVES and name != "cast"
        self.values.append(dtypes.convert(result, dtypes.float32 if wide else out.dtype))
        self.layouts.append(out)
        reads = (*(Read(x, self.layouts[x]) for x in operands), *padding)
        self.nodes.append(Node(op, signature.attributes, reads, (out,)))
        return len(self.values) - 1

    def judge(self, *outputs, change=lambda x: x):
        inputs = tuple(map(Input, self.layouts[: len(self.arrays)]))
        graph = Subgraph(inputs, tuple(self.nodes), tuple(map(Output, outputs)))
        actual = [dtypes.convert(change(self.values[x]), self.layouts[x].dtype) for x in outputs]
        return propagation.judge(graph, self.arrays, actual, NumericProfile())


def normal(seed, count, shape=(24, 24), dtype=np.float32, scale=1.0):
    rng = np.random.default_rng(seed)
    return [dtypes.convert(rng.normal(0, scale, shape), np.dtype(dtype)) for _ in range(count)]


UNARY = ["abs", "exp", "log", "sqrt", "sin", "tanh", "floor", "round", "sign", "relu", "cumsum"]
UNARY += ["negative", "softmax", "layer_norm"]
BINARY = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "maximum",
    "remainder",
    "matmul",
    "less",
    "equal",
]
STEP = st.tuples(st.sampled_from(UNARY + BINARY * 2), st.integers(1, 4), st.integers(1, 4))


@given(
    st.lists(STEP, min_size=2, max_size=14),
    st.sampled_from([dtypes.float32, *dtypes.HALVES]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_a_sound_device_passes_on_any_graph(steps, dtype, fused, seed):
    g, recent = Graph(normal(seed, 4, dtype=dtype), fused), [0, 1, 2, 3]
    for name, a, b in steps:
        value = g(name, *[recent[-a], recent[-b]][: 1 + (name in BINARY)])
        is_mask = g.layouts[value].dtype == bool
        recent.append(g("where", value, recent[-1], 0) if is_mask else value)
    finding = g.judge(*range(4, len(g.values)))
    assert finding is None, finding.summary


def test_a_chains_bound_is_a_few_ulps():
    g = Graph([np.abs(x) + 1 for x in normal(0, 2)])
    out = g("sqrt", g("add", g("multiply", g("tanh", 0), 1), 0))
    assert g.judge(out) is None
    assert g.judge(out, change=lambda x: x * np.float32(1 + 2e-6)).value == out


def test_a_deep_networks_bound_stays_narrow():
    """Interval arithmetic would allow anything after twelve products."""
    g, x = Graph(normal(1, 13, (64, 64), scale=0.125)), 0
    for weight in range(1, 13):
        x = g("layer_norm", g("add", g("relu", g("matmul", x, weight)), x))
    assert g.judge(x) is None
    assert g.judge(x, change=lambda x: x * np.float32(1.005))


def test_a_comparison_may_go_either_way_only_at_a_near_tie():
    x = np.array([0.3, 0.7], np.float32)
    g = Graph([x, np.array([np.exp(x[0]), 5], np.float32)])
    out = g("less", g("exp", 0), 1)
    assert g.judge(out, change=lambda mask: mask ^ [True, False]) is None
    assert g.judge(out, change=lambda mask: mask ^ [False, True])


def test_a_pools_gradient_may_go_elsewhere_only_at_a_near_tie():
    x = np.array([[[[0.5, 0.5], [0.1, 0.2]], [[0.5, 0.4], [0.1, 0.2]]]], np.float32)
    g = Graph([x, np.full((1, 2, 1, 1), 3, np.float32)])
    out = g("max_pool2d_grad", g("tanh", 0), 1, kernel_size=2)
    assert g.judge(out) is None
    wrong = g.judge(out, change=lambda grad: grad[..., ::-1]).mismatch.wrong
    assert wrong.any(axis=(0, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_out_of_bounds(wrong):
    g = Graph(normal(2, 2))
    out = g("matmul", g("tanh", 0), 1)
    assert g.judge(out, change=lambda x: np.where(np.eye(24), wrong, x)).mismatch.wrong.sum() == 24


def test_a_fused_relu_does_not_hide_how_far_a_device_may_stray():
    """Most results are 0 for every witness, so most witnesses have not strayed at all."""
    x, first, second = normal(0, 3, (256, 256), np.float16, 0.25)
    g = Graph([x, first, second - np.float16(0.002)])
    hidden = g("relu", g("matmul", g("tanh", 0), 1))
    assert g.judge(g("linear", hidden, 2, activation="relu")) is None


@pytest.mark.parametrize("first", [[], ["abs"]])
@pytest.mark.parametrize("back", [False, True])
def test_a_float_that_does_not_fit_an_integer_may_become_anything(first, back):
    """x86-64 gives the lowest integer there; AArch64 and most GPUs saturate, and make NaN 0."""
    graph, x = Graph([np.array([np.nan, np.inf, 3e9, 2.5], np.float32)]), 0
    for name in first:
        x = graph(name, x)
    x = graph("cast", x, dtype=np.int32)
    x = graph("cast", x, dtype=np.float32) if back else x
    lowest, highest = -(2**31), 2**31 - 1
    for sound in ([lowest, lowest, lowest, 2], [0, highest, highest, 2]):
        assert graph.judge(x, change=lambda _, sound=sound: np.array(sound)) is None
    assert graph.judge(x, change=lambda _: np.array([0, highest, highest, 3])) is not None


@pytest.mark.parametrize("then", [[], ["negative"]])
@pytest.mark.parametrize(
    ("name", "keywords", "is_open"),
    [
        ("conv2d", {}, 0),
        ("conv2d_weight_grad", {"kernel_size": (1, 3)}, 0),
        ("conv2d_input_grad", {"input_size": (1, 3)}, 2),
    ],
)
def test_an_infinite_factor_may_meet_the_padding_or_skip_it(name, keywords, is_open, then):
    """The first tap misses one end of the row. At the other pixels it gives infinity."""
    row, factor = (np.array([[[x]]], np.float32) for x in ([1, 1, 1], [np.inf, 1, 1]))
    graph = Graph([row, factor])
    y = graph(name, 0, 1, padding=(0, 1, 0, 1), **keywords)
    for other in then:
        y = graph(other, y)

    def with_element(position, value):
        def change(x):
            x = x.copy()
            x.flat[position] = value
            return x

        return graph.judge(y, change=change)

    assert with_element(is_open, np.nan) is None
    assert with_element(is_open, -2 if then else 2) is None
    assert with_element(1, np.nan) is not None
    assert with_element(1, 2) is not None


def test_a_half_value_that_is_kept_wider_has_a_relative_bound_past_its_range():
    graph = Graph([np.array([25.3], np.float16)], fused=True)
    y = graph("cast", graph("exp", 0), dtype=np.float32)
    assert graph.judge(y, change=lambda x: x * 0.9999) is None
    assert graph.judge(y, change=lambda x: x * np.inf) is None
    assert graph.judge(y, change=lambda x: x * 0.99) is not None


def test_a_half_value_that_is_kept_wider_is_rounded_to_float32():
    graph = Graph([np.array([x], np.float16) for x in (94.5, 0.000707, -94.5)], fused=True)
    y = graph("subtract", 2, graph("subtract", 1, 0))
    assert graph.values[y] == pytest.approx(-0.0007095, rel=1e-4)
    assert graph.judge(y) is None
    assert graph.judge(y, change=lambda x: x * 1.02) is not None
