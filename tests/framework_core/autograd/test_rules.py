import numpy as np
import pytest
from support import sample
from support.gradients import check_gradients, leaf

import framework_core as fc
from device_sdk import UnsupportedError, dtypes
from device_sdk.ops import CATALOGUE
from device_sdk.ops.sampling import Draw
from framework_core.autograd import rules
from framework_core.core.tensor import ops

RNG = np.random.default_rng(0)
#: Maps normal values into the domain of an op's first operand.
DOMAINS = {
    name: into
    for names, into in {
        "log log2 log10 log1p sqrt rsqrt pow": lambda x: np.abs(x) + 0.5,
        "asin acos atanh tan": lambda x: np.tanh(x) * 0.9,
        "acosh": lambda x: np.abs(x) + 1.2,
    }.items()
    for name in names.split()
}


def normal(*shape):
    return np.asarray(RNG.standard_normal(shape))


def check_op(name, operands, keywords, **options):
    op = CATALOGUE[name]
    with fc.fallback("allow" if op.kind == "host" else "error"):
        check_gradients(
            lambda *x: getattr(ops, name)(*x, **keywords),
            lambda *x: op.evaluate(*x, **keywords)[0],
            operands,
            **options,
        )


def drawn(name, turn, sizes="small", dtype=dtypes.float64):
    operands, keywords = CATALOGUE[name].sample(Draw([7, turn], sizes, "plain", turn), dtype)
    if name in DOMAINS:
        operands = [np.asarray(DOMAINS[name](operands[0]), dtype), *operands[1:]]
    return operands, keywords


DIFFERENTIABLE = [n for n, op in CATALOGUE.items() if not (op.zero_gradient or op.no_gradient)]


def test_every_op_has_a_rule_a_decomposition_or_a_stated_reason():
    assert [n for n in DIFFERENTIABLE if not (n in rules.RULES or CATALOGUE[n].decomposition)] == []
    for name in rules.RULES:
        assert name in DIFFERENTIABLE
        assert len(rules.find(name, {}).partials) == len(CATALOGUE[name].inputs), name


@pytest.mark.parametrize(
    "name", [n for n, op in CATALOGUE.items() if op.zero_gradient and dtypes.float64 in op.dtypes]
)
def test_an_op_called_constant_has_no_slope(name):
    operands, keywords = drawn(name, 0)
    before = CATALOGUE[name].evaluate(*operands, **keywords)[0]
    after = CATALOGUE[name].evaluate(*(x + 1e-9 for x in operands), **keywords)[0]
    np.testing.assert_array_equal(before, after)


SAMPLED_RULES = [name for name in DIFFERENTIABLE if name != "cast"]


@pytest.mark.parametrize("name", SAMPLED_RULES)
def test_rule_matches_finite_differences(name):
    for turn in range(2 if len(CATALOGUE[name].attributes) == 0 else 6):
        check_op(name, *drawn(name, turn))
    check_op(name, *drawn(name, 0, "scalar"))


@pytest.mark.parametrize("name", [n for n in rules.RULES if CATALOGUE[n].decomposition])
def test_a_composite_without_its_rule_has_the_gradient_of_its_decomposition(name, monkeypatch):
    monkeypatch.delitem(rules.RULES, name)
    test_rule_matches_finite_differences(name)
    test_rule_takes_empty_operands(name)


@pytest.mark.parametrize(
    ("name", "operands", "keywords"),
    [
        ("clip", [normal(9), -0.5, 0.5], {}),
        ("hypot", [normal(3, 1), np.array([1, 3], np.uint8)], {}),
        ("mean", [normal(2, 3, 4)], {"axes": (-1, 0)}),
        ("take", [normal(3, 4, 2), np.array([[0, 0, -1], [3, 2, 2]])], {"axis": -2}),
        ("linear", [normal(2, 5, 4), normal(4, 3), normal(1)], {}),
        ("attention", [normal(600, 1), normal(4000, 1), normal(4000, 2)], {}),  # written in blocks
    ],
)
def test_a_derived_gradient_takes_what_a_caller_may_pass(name, operands, keywords, monkeypatch):
    monkeypatch.delitem(rules.RULES, name)
    check_op(name, operands, keywords)


@pytest.mark.heavy
@pytest.mark.parametrize("name", sample(SAMPLED_RULES, 8))
def test_rule_matches_finite_differences_on_opencl(name):
    for turn in range(2):
        check_op(name, *drawn(name, turn), device="opencl_gpu")


@pytest.mark.parametrize("name", SAMPLED_RULES)
def test_rule_takes_empty_operands(name):
    operands, keywords = drawn(name, 0, "empty")
    tensors = [x if x is None else leaf(x) if x.dtype == float else fc.asarray(x) for x in operands]
    with fc.fallback("allow" if CATALOGUE[name].kind == "host" else "error"):
        fc.sum(getattr(ops, name)(*tensors, **keywords)).backward()
    grads = [(x, x.grad) for x in tensors if x is not None and x.grad is not None]
    assert grads
    for x, grad in grads:
        assert grad.shape == x.shape
        assert np.isfinite(grad.numpy()).all()


@pytest.mark.parametrize("name", [n for n in SAMPLED_RULES if len(CATALOGUE[n].inputs) > 1])
def test_each_operand_alone_gets_its_gradient(name):
    operands, keywords = drawn(name, 1)
    for i, x in enumerate(operands):
        has_slope = name not in rules.RULES or rules.find(name, keywords).partials[i]
        if x is not None and x.dtype.kind == "f" and has_slope:
            check_op(name, operands, keywords, wanted=[i])


@pytest.mark.parametrize(
    "name", [n for n in rules.RULES if [x.scalar for x in CATALOGUE[n].inputs] == [True, True]]
)
def test_binary_rule_takes_broadcast_scalar_and_integer_operands(name):
    positive = np.abs(normal(3, 1)) + 0.5
    check_op(name, [positive, normal(2, 1, 4)], {})
    for other in (2, 0.7, np.array([1, 3], np.uint8)):
        check_op(name, [positive, other], {})
        if name != "nextafter":
            check_op(name, [other, positive], {})


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((4,), (4,)),
        ((4,), (4, 3)),
        ((2, 4), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 2)),
    ],
)
def test_matmul_rule_takes_vectors_and_broadcast_batches(left, right):
    check_op("matmul", [normal(*left), normal(*right)], {})


@pytest.mark.parametrize(
    ("name", "operands", "keywords"),
    [
        ("copy", [normal(3, 1)], {"shape": (2, 3, 4)}),
        ("sum", [normal(2, 3, 4)], {"axes": (-1, 0)}),
        ("mean", [normal(2, 3, 4)], {}),
        ("max", [normal(2, 3, 4)], {"axes": -2}),
        ("prod", [np.array([[2.0, 0, 3], [0, 0, 5], [1, 2, 4]])], {"axes": 1}),
        ("pow", [np.array([0.0, -2, 3]), 0], {}),
        ("pow", [np.array([0.0, -2, 3]), np.array([0, 3, 1])], {}),
        ("pow", [0, np.array([1.5, 2])], {}),
        ("clip", [normal(9), -0.5, 0.5], {}),
        ("where", [normal(3, 1) > 0, normal(4), 2.0], {}),
        ("gather", [normal(1, 4), np.array([[0, 0, -1], [3, 2, 2]])], {}),
        ("take", [normal(3, 4, 2), np.array([[0, 0, -1], [3, 2, 2]])], {"axis": -2}),
        ("take", [normal(3, 4), np.array(1)], {}),
        ("scatter", [normal(2, 4), np.array([[0, 0, 3]]), normal(2, 1)], {}),
        ("scatter", [normal(4), np.array([1, 1, 3, 1]), normal(4)], {}),
        ("linear", [normal(4), normal(4, 3), normal(3)], {"activation": "gelu"}),
        ("linear", [normal(2, 5, 4), normal(4, 3), normal(1)], {}),
        ("attention", [normal(2, 3, 4), normal(5, 4), normal(1, 5, 2), normal(5)], {"causal": 1}),
        ("max_pool2d", [normal(1, 2, 5, 4)], {"kernel_size": 2}),
    ],
)
def test_rule_takes_what_a_caller_may_pass(name, operands, keywords):
    check_op(name, operands, keywords)


def test_cast_rule_matches_finite_differences():
    check_op("cast", [normal(5)], {"dtype": dtypes.float32}, step=1e-3)


@pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
def test_half_gradients_are_close_to_double_ones(half):
    for name in ("softmax", "layer_norm", "gelu", "attention", "linear", "conv2d", "mean", "tanh"):
        operands, keywords = drawn(name, 2, dtype=half)
        grads = []
        for dtype in (half, np.float64):
            leaves = [x if x is None else leaf(x, dtype) for x in operands]
            y = getattr(ops, name)(*leaves, **keywords)
            y.backward(fc.astype(fc.reshape(fc.arange(y.size) % 3, y.shape), dtype))
            assert leaves[0].grad.dtype == dtype
            grads.append(leaves[0].grad.numpy().astype(np.float64))
        allowed = 8 * float(dtypes.finfo(half).eps) * max(np.abs(grads[1]).max(), 1)
        np.testing.assert_allclose(*grads, atol=allowed, err_msg=name)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (fc.max, [0, 0.5, 0.5]),
        (lambda x: fc.maximum(x, 1.0), [0, 0.5, 0.5]),
        (lambda x: fc.clip(x, 0.0, 1.0), [1, 1, 1]),
        (fc.abs, [0, 1, 1]),
        (ops.relu, [0, 1, 1]),
        (lambda x: fc.hypot(x, 0.0), [0, 1, 1]),
    ],
)
def test_kinks_get_finite_gradients_and_ties_share(function, expected):
    x = leaf([0, 1, 1])
    fc.sum(function(x)).backward()
    assert x.grad.tolist() == expected


@pytest.mark.parametrize("derived", [False, True])
def test_rules_work_without_a_graph(derived, monkeypatch):
    if derived:
        monkeypatch.delitem(rules.RULES, "linear")
    x, w, g = normal(2, 3), normal(3, 4), normal(2, 4)
    operands = [leaf(x), fc.asarray(w)]
    dx, dw, db = rules.gradients(
        "linear", fc.asarray(g), [*operands, fc.zeros(4)], {}, None, wanted=[0, 1, 2]
    )
    for found, expected in ((dx, g @ w.T), (dw, x.T @ g), (db, g.sum(0))):
        assert not found.requires_grad
        np.testing.assert_allclose(found.numpy(), expected)


def test_an_op_without_a_rule_refuses_tracked_operands():
    x = leaf(normal(1, 1, 2, 2))
    with pytest.raises(UnsupportedError, match="max_pool2d_grad has no gradient"):
        ops.max_pool2d_grad(x, fc.ones((1, 1, 1, 1)), kernel_size=2)


def test_complex_results_are_refused():
    with fc.fallback("allow"), pytest.raises(UnsupportedError, match="complex"):
        leaf([1.0]) * 1j
