"""Edge values, refusals and half types, against Paddle's CPU."""

import ast
import re

import numpy as np
import pytest
from bridged import NAME, assert_same, on, paddle
from cases import CASES, EAGER_CASES
from check_kernels import NAMES, eagerly, operands_of

from device_sdk import fallback

FINITE = [0, -0.0, 1e-6, 0.5, -0.5, 1, -1, 1.5, 2, 2.5, 3, -3, 6, 20, -20, 80, -80, 1e4]
SPECIAL = [*FINITE, 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]
#: At these the CPU gives NaN for a limit that exists, or a wrong gradient. The docs list them.
DEPARTURES = {
    "P.sqrt(": np.inf,
    "F.log_sigmoid(": -np.inf,
    "C.sigmoid_cross_entropy_with_logits(": 0,
}


@pytest.fixture(autouse=True)
def allowing_fallback():
    """Which calls need none is the subject of check_kernels."""
    with fallback("allow"):
        yield


def calls(cases, is_wanted):
    return [
        (call, specs)
        for expression, specs in cases
        for call in map(ast.unparse, ast.parse(f"[{expression}]", mode="eval").body.elts)
        if is_wanted(call, specs) and not re.search(r"uniform|normal_?\(|arange|eye|full\(", call)
    ]


def is_elementwise(call, specs):
    reduces = re.search(r"sum|mean|prod|norm|sort|topk|softmax|(max|min)\(", call)
    return re.fullmatch(r"[fptFP]\*( [fptFP]\*)?", specs) and not reduces


def every_pair(values, call, specs, tracked):
    skipped = [x for name, x in DEPARTURES.items() if call.startswith(name)]
    values = np.array([x for x in values if x not in skipped], "float32")
    grids = np.meshgrid(*[values] * len(specs.split()))
    return [(x, tracked and s[0].islower()) for x, s in zip(grids, specs.split(), strict=True)]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:  # some of Paddle's are of no narrower built-in type
        return error


@pytest.mark.parametrize(("call", "specs"), calls(CASES, is_elementwise))
def test_an_elementwise_call_follows_the_cpu_at_edge_values(call, specs):
    if call.startswith("C.bce_loss"):
        special = finite = [0, 1e-30, 1e-6, 0.5, 1 - 1e-6, 1]
    else:
        special, finite = (FINITE if "astype('int" in call else SPECIAL), FINITE
    operands = every_pair(special, call, specs, tracked=False)
    assert_same(eagerly(call, operands), on("cpu", eagerly, call, operands))

    operands = every_pair(finite, call, specs, tracked=True)
    (_, *ours), (y, *theirs) = eagerly(call, operands), on("cpu", eagerly, call, operands)
    for a, b in zip(ours, theirs, strict=True):
        if b is not None:
            defined = np.isfinite(b) & (np.isfinite(y) if y.shape == b.shape else True)
            assert_same([a[defined]], [b[defined]])


def tensor(*values, dtype=None):
    return paddle.to_tensor(list(values), dtype)


def evaluate(call):
    x = tensor([1.0, 2, 3], [4, 5, 6])
    names = NAMES | {"x": x, "T": tensor, "inf": np.inf, "nan": np.nan, "grad": gradient}
    return eval(call, names).numpy()


def gradient(function, x):
    x.stop_gradient = False
    function(x).sum().backward()
    return x.grad


@pytest.mark.parametrize(
    "call",
    [
        "P.mean(P.full([2], 2**31 - 1, 'int32'))",
        "P.mean(P.full([2], 2**62, 'int64'))",
        "P.cumprod(T(0.0, 1e30, 1e30, 1e30), 0)",
        "P.prod(T(0.0, 1.0, 1e30, 1e30))",
        "T(2**60 + 1) * 3 - 1",
        "P.argmax(T(1.0, nan, 2.0)) * 10 + P.argmin(T(nan, 2.0, 1.0))",
        "P.sort(T(1.0, nan, 0.0), descending=True)",
        "P.gather(x, T(-1)) + P.index_select(x, T(-2))",
        "F.log_softmax(T(0.0, -70.0, -inf))",
        "F.cross_entropy(T([0.0, -inf, 1.0]), T([0.5, 0.0, 0.5]), soft_label=True)",
        "F.softmax_with_cross_entropy(T([0.0, -inf, 1.0]), T([0.5, 0.0, 0.5]), soft_label=True)",
        "grad(lambda a: F.cross_entropy(a, T([0.5, 0.0, 0.5]), soft_label=True), T([0, -inf, 1.]))",
        "grad(lambda a: F.cross_entropy(a, T(0, -100)), T([0.0, 1.0], [-inf, -inf]))",
        "F.batch_norm(x[:1], *[P.ones([3]) for _ in range(4)], training=True)",
        "grad(lambda a: F.batch_norm(a, *[P.ones([3]) for _ in range(4)], training=True), x[:1]+0)",
    ],
)
def test_a_call_follows_the_cpu(call):
    assert_same([evaluate(call)], [on("cpu", evaluate, call)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", None])
def test_arange_has_the_cpus_length(dtype):
    rng = np.random.default_rng(0)
    for start, step, count in rng.integers([-9, 1, 0], [9, 9, 12], (40, 3)).tolist():
        unit = 1 if dtype == "int32" else 0.1
        bounds = [round(x * unit, 1) for x in (start, start + step * count, step)]
        for given in (bounds, [f"P.to_tensor({x})" for x in bounds]):
            call = f"P.arange({', '.join(map(str, given))}, {dtype!r})"
            assert_same([evaluate(call)], [on("cpu", evaluate, call)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("T(1, 2) // T(1, 0)", "division by zero"),
        ("(T(1, 2) % T(1, 0) + 1).sum()", "division by zero"),
        ("T(1, 2, dtype='int32').floor_divide_(T(0, dtype='int32'))", "division by zero"),
        ("T(1) // 0", "division by zero"),
        ("P.bernoulli(T(0.5, 1.5))", "probability"),
        ("P.bernoulli(T(nan))", "probability"),
        ("F.binary_cross_entropy(T(0.5, -0.1), T(1.0, 1.0))", r"\[0, 1\]"),
        ("F.one_hot(T(3), 3)", "out of range"),
        ("F.cross_entropy(x, T(0, 3))", "out of range"),
        ("P.scatter(x, T(2), x[:1])", "out of range"),
        ("P.topk(x, 4)[0]", "k is 4"),
        ("P.arange(0, 1, 0)", "step"),
        ("P.full_like(x, 300, 'uint8')", "out of range for uint8"),
        ("P.full_like(x, 1e5, 'float16')", "out of range for float16"),
        ("x.fill_(nan)", "NaN"),
        ("P.clip(x, nan, 2)", "NaN"),
    ],
)
def test_a_value_that_the_cpu_refuses_is_refused(call, message):
    assert isinstance(on("cpu", outcome, evaluate, call), Exception)
    with pytest.raises((ValueError, IndexError), match=message):
        evaluate(call)
    assert evaluate("x + x").tolist() == [[2, 4, 6], [8, 10, 12]]


def in_dtype(dtype, call, operands):
    """The results and the gradients, with every float32 operand in `dtype`."""
    tensors = [paddle.to_tensor(x) for x, _ in operands]
    tensors = [x.astype(dtype) if x.dtype == paddle.float32 else x for x in tensors]
    for x, (_, tracked) in zip(tensors, operands, strict=True):
        x.stop_gradient = not tracked
    results = eval(f"[{call}]", NAMES | dict(zip("abcde", tensors, strict=False)))
    for y in results:
        if not y.stop_gradient and y.is_floating_point():
            weights = np.random.default_rng(1).integers(1, 17, y.shape) / 16
            y.backward(paddle.to_tensor(weights).astype(y.dtype), retain_graph=True)
    return [x for x in (*results, *(x.grad for x in tensors)) if x is not None]


def assert_half_follows_float32(dtype, call, operands):
    """Within 4 roundings of the largest element: a gradient starts from a rounded result."""
    rounded = [
        (paddle.to_tensor(x).astype(dtype).astype("float32").numpy(), tracked)
        if x.dtype == "float32"
        else (x, tracked)
        for x, tracked in operands
    ]
    theirs = on("cpu", in_dtype, "float32", call, rounded)
    for a, b in zip(in_dtype(dtype, call, rounded), theirs, strict=True):
        assert a.dtype == (getattr(paddle, dtype) if b.dtype == paddle.float32 else b.dtype)
        assert a.place.is_custom_place()
        a, b = a.astype("float64").numpy(), b.numpy()
        bound = 4 * paddle.finfo(dtype).eps * np.abs(b.astype("float64")).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=max(bound, 2**-24))


@pytest.mark.parametrize(
    ("call", "specs"), calls(CASES + EAGER_CASES, lambda _, specs: re.search("[fpt]", specs))
)
def test_a_row_in_float16_follows_float32(call, specs):
    assert_half_follows_float32("float16", call, list(operands_of(specs, "plain")))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "call",
    [
        "F.mish(a)",
        "F.celu(a)",
        "P.lgamma(a.abs() + 1)",
        "P.cumprod(a, 1)",
        "P.kthvalue(a, 2)[0]",
        "F.pixel_shuffle(a.T[None, :, None], 2)",
        "F.adaptive_avg_pool2d(a[None, None], (2, 3))",
        "P.round(a.detach(), 1)",
    ],
)
def test_a_half_type_falls_back_through_float32(call, dtype):
    assert_half_follows_float32(dtype, call, list(operands_of("fn,4", "plain")))


@pytest.mark.parametrize(
    ("call", "values"),
    [
        ("P.scale(a.detach(), 1e5)", [1e-3, -0.5]),
        ("P.scale(a, 1e-9)", [6e4]),
        ("P.scale(a, 2, -6e4), P.scale(a, 0.25, 6e4, False)", [6e4, 4e4]),
        ("a / 1e5, a * 1e-8", [6e4]),
        ("P.add_n([a, a, -a]), a.mean(), P.logsumexp(a.detach())", [4e4, 4e4]),
        ("P.linalg.norm(a)", [300, 400]),
        ("P.asinh(a)", [300, 400]),
        ("F.hardswish(a), F.softplus(a, 0.1)", [2e4, 150]),
        ("P.addmm(a[:1, None] * 0, a[None], a[:, None], alpha=1e-3)", [300, 400]),
        ("F.layer_norm(a.detach()[None], 3)", [300, 400, -500]),
        ("a.mean(), P.cumsum(a.detach() / 16)", [1] * 70000),
        ("F.embedding(P.zeros([5000], 'int64'), a[None])", [1]),
    ],
)
def test_no_step_of_a_float16_kernel_overflows_or_vanishes(call, values):
    assert_half_follows_float32("float16", call, [(np.array(values, "float32"), True)])


@pytest.mark.parametrize(
    "optimizer", ["Adagrad", "RMSProp", "Adamax", "Adadelta", "Lamb", "NAdam", "RAdam", "ASGD"]
)
def test_an_optimizer_that_falls_back_keeps_steps_too_small_for_the_half_type(optimizer):
    def run(dtype):
        parameter = paddle.base.framework.EagerParamBase.from_tensor(paddle.ones([2], dtype))
        rate = 0.05 if optimizer == "Adadelta" else 5e-5
        stepper = getattr(paddle.optimizer, optimizer)(rate, parameters=[parameter])
        stepper._multi_precision = dtype == "float16"  # as paddle.amp.decorate sets it
        for _ in range(60):
            parameter.grad = paddle.ones([2], dtype)
            stepper.step()
        return parameter.astype("float32").numpy()

    expected = on("cpu", run, "float32")
    assert (expected < 1 - 2**-11).all()
    np.testing.assert_allclose(on(NAME, run, "float16"), expected, rtol=0, atol=2**-12)
