"""Shapes that keep changing: templates give ONNX Runtime's answers, or are not used."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SAMPLED, interpreter, models, sample

import device_sdk as sdk
import framework_core as fc
from device_sdk.plugin import Kernel
from framework_core.graph.template import Grid, UnprovenError
from framework_core.onnx import load, shapes
from framework_core.onnx.polynomials import Polynomial, at, powers_in, quotient

RNG = np.random.default_rng(0)
CONSTANTS = {
    **{f"i{n}".replace("-", "_"): np.array(n) for n in (-1, 0, 1, 2, 3, 7, 80, 90)},
    **{f"v{n}".replace("-", "_"): np.array([n]) for n in (-90, -2, -1, 0, 1, 2, 3, 4, 5, 80, 90)},
    "end": np.array([2**63 - 1]),
    "begin": np.array([-(2**63)]),
    "table": RNG.normal(size=(100, 4)).astype(np.float32),
    "w": RNG.normal(size=(4, 4)).astype(np.float32),
    "bias": RNG.normal(size=4).astype(np.float32),
    "filters": RNG.normal(size=(3, 1, 2, 2)).astype(np.float32),
    "half": np.float32(0.5),
    # The same wherever a template is traced, and another further on.
    "late": np.float32([1] * 90 + [3] * 110),
    "late_axes": np.array([1] * 90 + [2] * 110),
}
#: Each model has x[b, n, 4]. `s` is its shape, `n` and `b` are scalars, and `ns` is [n].
PRELUDE = "s = Shape(x) b = Gather(s, i0) n = Gather(s, i1) ns = Unsqueeze(n, v0)"
PROVEN = {
    "a layer": "p = MatMul(x, w) q = Add(p, bias) y = Relu(q)",
    "a table's first rows": "p = Slice(table, v0, ns) y = Add(x, p)",
    "a slice that clamps later": "y = Slice(x, v1, v80, v1)",
    "a slice from the end": "y = Slice(x, v_90, v_1, v1)",
    "a reversal": "y = Slice(x, v_1, begin, v1, v_1)",
    "the last position": "p = Gather <axis = 1> (x, i_1) y = MatMul(p, w)",
    "a fixed position": "y = Gather <axis = 1> (x, i7)",
    "positions": "r = Range(i0, n, i1) p = Gather(table, r) y = Add(x, p)",
    "positions from an extent": "m = Add(n, n) y = Range(n, m, i1)",
    "a causal mask": """r = Range(i0, n, i1) c = Unsqueeze(r, v1) m = LessOrEqual(r, c)
        t = Transpose <perm = [0, 2, 1]> (x) p = MatMul(x, t) q = Where(m, p, half)
        a = Softmax(q) y = MatMul(a, x)""",
    "a triangle": "q = Concat <axis = 0> (ns, ns) o = ConstantOfShape <value = float[1] {2}> (q)"
    "t = Trilu(o) y = MatMul(t, x)",
    "a bias for each row": "t = Transpose <perm = [0, 2, 1]> (x) p = MatMul(x, t)"
    "m = ReduceMax <axes = [2]> (x) y = Add(p, m)",
    "a concatenation": "c = Concat <axis = 1> (x, x) d = Concat <axis = 1> (c, x) y = Exp(d)",
    "an exact quotient": "m = Mul(ns, v4) h = Div(m, v2) q = Concat <axis = 0> (v_1, h, v2)"
    "y = Reshape(x, q)",
    "torch's expand": """q = Concat <axis = 0> (v_1, ns, v_1) e = Equal(q, v_1) z = Where(e, v1, q)
        r = Expand(bias, z) y = Mul(x, r)""",
    "a minimum of extents": "m = Min(ns, v80) y = Slice(x, v0, m, v1)",
    "a comparison of extents": "g = Greater(n, i80) f = Cast <to = 1> (g) y = Add(x, f)",
    "a constant picked by an extent": "f = Gather(late, n) y = Mul(x, f)",
    "an extent as a literal": "c = Cast <to = 7> (x) y = Add(c, n)",
    "a squeeze of whatever is 1": "y = Squeeze(x)",
    "halves": "c = Concat <axis = 1> (x, x) e = Exp(c) p, q = Split <axis = 1> (e) y = Sub(p, x)",
    "rows": "f = Flatten <axis = 2> (x) g = Gemm <transB = 1> (f, w, bias)"
    "y = ArgMax <axis = 1> (g)",
    "a running sum": "y = CumSum <exclusive = 1, reverse = 1> (x, i1)",
    "images": """q = Concat <axis = 0> (v_1, v1, v2, v2) r = Reshape(x, q)
        c = Conv <pads = [1, 1, 1, 1]> (r, filters) p = MaxPool <kernel_shape = [2, 2]> (c)
        y = GlobalAveragePool(p)""",
    "a round trip through 8 bits": "q = QuantizeLinear(x, half) y = DequantizeLinear(q, half)",
    "a product of extents": "m = ReduceProd(s) y = Reshape(x, m)",
    "the input itself": "y = Identity(x)",
    "a constant": "y = Identity(table)",
}
UNPROVEN = {
    "a division with a remainder": "h = Div(ns, v80) m = Add(h, v1) y = Slice(x, v0, m, v1)",
    "a remainder": "h = Mod(ns, v80) y = Slice(x, v0, h, v1)",
    "every second row": "y = Slice(x, v0, end, v1, v2)",
    "an extent as a float": "f = Cast <to = 1> (n) r = Sqrt(f) y = Div(x, r)",
    "an extent as a bool": "m = Sub(n, i90) g = Cast <to = 9> (m) y = Where(g, x, half)",
    "an axis picked by an extent": "a = Gather(late_axes, n) y = CumSum(x, a)",
    "the shape itself": "y = Identity(s)",
    "a size that depends on the data": "r = Relu(x) y = NonZero(r)",
}
#: On both sides of the models' constants, and where extents coincide with each other or with 4.
LENGTHS = (20, 33, 70, 71, 4, 2, 1, 0, 7, 8, 64, 65, 79, 80, 81, 89, 90, 91, 92, 100, 101, 160)


def built(body):
    proto = models.parsed(f"(float[batch, length, 4] x) => (y) {{{PRELUDE} {body}}}", opset=17)
    used = {name for node in proto.graph.node for name in node.input}
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(CONSTANTS[k]), k) for k in CONSTANTS.keys() & used
    )
    return proto


def outcome(model, feed):
    try:
        return model.run(feed)["y"].numpy()
    except sdk.Error as error:
        return error


def served_rightly(body, extents, device="custom_cpu"):
    """Checks a model at each pair of extents, and counts the calls that templates served."""
    proto = built(body)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    peer = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    model, plain = load(proto, device), load(proto, device, optimize=False)
    for pair in extents:
        feed = {"x": np.random.default_rng(pair).normal(size=(*pair, 4)).astype(np.float32)}
        actual, expected = outcome(model, feed), outcome(plain, feed)
        if isinstance(expected, Exception):
            assert type(actual) is type(expected), (body, pair)
            continue
        if all(pair) and expected.size:  # ONNX Runtime refuses some empty tensors
            (expected,) = peer.run(None, feed)
        np.testing.assert_allclose(
            actual, expected, rtol=1e-4, atol=1e-4, strict=True, err_msg=f"{body} at {pair}"
        )
    return model._runner.served


def cases(table, *quick):
    chosen = [*quick, *sample([name for name in table if name not in quick], 4)]
    return [pytest.param(k, marks=() if k in quick else pytest.mark.heavy) for k in chosen]


@pytest.mark.parametrize(
    "name",
    cases(
        PROVEN,
        "a causal mask",
        "a slice that clamps later",
        "a concatenation",
        "a constant picked by an extent",
        "a table's first rows",
    ),
)
def test_a_template_serves_new_lengths(name):
    assert served_rightly(PROVEN[name], [(2, n) for n in LENGTHS]) >= 6


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["custom_cpu", "opencl_gpu"][: 1 if SAMPLED else 2])
@pytest.mark.parametrize("name", sample(PROVEN, 3))
def test_a_template_serves_new_batches_too(name, device):
    batches = (2, 3, 5, 6, 4, 2, 1, 3, 7, 1)
    assert served_rightly(PROVEN[name], zip(batches, LENGTHS, strict=False), device) >= 1


@pytest.mark.parametrize(
    "name", cases(UNPROVEN, "a division with a remainder", "an axis picked by an extent")
)
def test_what_is_not_a_polynomial_is_traced_for_each_shape(name):
    assert served_rightly(UNPROVEN[name], [(2, n) for n in (20, 33, 70, 71, 72, 80, 90, 91)]) == 0


#: Each takes $ of shape [b, m, 4] to @ of shape [b, k, 4]. `@n` is [m].
LINKS = (
    "@ = Slice($, START, STOP, v1)",
    "@ = Slice($, START, STOP, v1)",
    "@ = Slice($, STOP, START, v1, v_1)",
    "@ = Slice($, v0, ns, v1)",
    "@a = Div(@n, v2) @ = Slice($, @a, end, v1)",
    "@a = Sub(@n, v3) @b = Max(@a, v5) @ = Slice($, v0, @b, v1)",
    "@a = Unsqueeze(b, v0) @ = Slice($, @a, end, v1)",
    "@ = Concat <axis = 1> ($, x)",
    "@a = Concat <axis = 0> (v1, v2, v1) @ = Tile($, @a)",
    "@a = MatMul($, w) @b = Add(@a, bias) @ = Tanh(@b)",
    "@a = Slice(table, v0, @n) @ = Add($, @a)",
    "@a = Squeeze(@n) @b = Range(i0, @a, i1) @c = Gather(late, @b) @d = Unsqueeze(@c, v1)"
    "@ = Mul($, @d)",
    "@a = Gather(late, @n) @ = Div($, @a)",
    "@a = Transpose <perm = [0, 2, 1]> (x) @b = MatMul($, @a) @c = Softmax(@b) @ = MatMul(@c, x)",
    "@a = Transpose <perm = [0, 2, 1]> ($) @ = Reshape(@a, @s)",
    "@a = Transpose <perm = [1, 0, 2]> ($) @ = Reshape(@a, @s)",
    "@a = Concat <axis = 0> (v0, v_1, v2, v4) @b = Reshape($, @a) @ = ReduceMax <axes = [2], "
    "keepdims = 0> (@b)",
    "@a = ReduceSum($, v1) @ = Sub(x, @a)",
    "@a = Gather <axis = 1> ($, START) @ = Expand(@a, s)",
    "@ = Add($, x)",
    "@ = LayerNormalization($, bias, bias)",
)


@pytest.mark.heavy
def test_random_models_give_onnx_runtimes_answers_at_any_extents():
    served = count = 0
    for seed in range(12 if SAMPLED else 400):
        rng, body, last = random.Random(seed), "", "x"
        for name in ("ta", "tb", "tc", "td")[: rng.randint(2, 4)]:
            link = f" @s = Shape($) @n = Slice(@s, v1, v2) {rng.choice(LINKS)}"
            link = link.replace("START", rng.choice(("v0", "v1", "v3", "v_2", "v_90")))
            link = link.replace("STOP", rng.choice(("end", "v_1", "v5", "v80", "v90")))
            body, last = body + link.replace("$", last).replace("@", name), name
        batches = rng.choice(((2,), (1,), (1, 2, 3, 4, 7)))
        extents = [(rng.choice(batches), n) for n in rng.sample(LENGTHS, 16)]
        served += served_rightly(f"{body} y = Identity({last})", extents)
        count += len(extents)
    print(f"templates served {served} of {count} calls")
    assert served > count // 8


def warmed(proto, feed, device=None):
    """A model that has a template."""
    model = load(proto, device)
    for n in range(shapes.PATIENCE + 1):
        model.run(feed(10 + n))
    assert model._runner.served == 1
    return model


def ids(n):
    return {"ids": np.arange(2 * n).reshape(2, n) % 20}


def ones(n):
    return {"x": np.ones((2, n, 4), np.float32)}


def test_extents_that_move_together_are_one_until_they_part():
    """A step of decoding: the mask is one longer than the past, unless it is broadcast."""
    proto = models.parsed("""(float[p] past, float[k] x, float[m] mask) => (y) {
        present = Concat <axis = 0> (past, x)
        y = Mul(present, mask)}""")
    model, served = load(proto), []
    for sizes in [*((p, 1, p + 1) for p in range(2, 8)), (9, 1, 1), (9, 2, 11), (30, 1, 31)]:
        past, x, mask = arrays = [RNG.normal(size=n).astype(np.float32) for n in sizes]
        result = model.run(dict(zip(model.inputs, arrays, strict=True)))["y"].numpy()
        np.testing.assert_array_equal(result, np.concatenate([past, x]) * mask)
        served.append(model._runner.served)
    assert served == [0, 0, 0, 1, 2, 3, 3, 3, 4]


def test_a_shape_that_keeps_coming_back_gets_its_own_program():
    model = warmed(models.tiny_encoder(), ids)
    traces = model._graph.trace_count
    results = [model.run(ids(30))["hidden"].numpy() for _ in range(shapes.REPEATS + 2)]
    assert (model._runner.served, model._graph.trace_count) == (shapes.REPEATS, traces + 1)
    np.testing.assert_allclose(results[0], results[-1], atol=1e-6)


def test_past_a_limit_the_error_is_that_of_a_fresh_model():
    proto = built(PROVEN["a table's first rows"])
    errors = [str(outcome(model, ones(101))) for model in (warmed(proto, ones), load(proto))]
    assert errors[0] == errors[1]
    assert "(Add)" in errors[0]


def test_a_template_passes_validation(monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_VALIDATE", "1")
    body = "r = Slice(table, v0, ns) p = Add(x, r) y = Concat <axis = 1> (p, x)"
    assert served_rightly(body, [(2, n) for n in range(5, 10)]) == 2


def test_an_index_out_of_range_is_an_error():
    model = warmed(models.tiny_encoder(), ids)
    with pytest.raises(IndexError):
        model.run({"ids": np.full((2, 40), 20)})["hidden"].numpy()


def test_an_output_is_the_callers_own():
    model = warmed(built("y = Identity(x)"), ones)
    x = fc.asarray(ones(30)["x"])
    model.run({"x": x})["y"][...] = 0
    assert model._runner.served == 2
    assert x.numpy().all()


def test_inputs_that_are_views_are_read_as_views():
    model = warmed(built("y = Neg(x)"), ones)
    values = RNG.normal(size=(3, 30, 4)).astype(np.float32)
    for key in (np.s_[1:], np.s_[:2, ::2]):
        assert (model.run({"x": fc.asarray(values)[key]})["y"].numpy() == -values[key]).all()


def test_a_fusion_that_the_device_declines_at_a_new_shape_is_undone(open_device):
    """On a simulated device whose `linear` takes only long inputs, and which has no `add`."""

    def linear(device, call):
        if call.inputs[0].shape[0] < 20:
            raise sdk.UnsupportedError("too few rows")
        return interpreter.prepare(device, call)

    kernel = Kernel("dsdk.linear", linear, accepts=interpreter.ANYTHING)
    device = open_device(kernels=[kernel, "matmul", "copy"])
    model = warmed(built("p = MatMul(x, w) y = Add(p, bias)"), ones, device)
    with fc.fallback("allow"):
        result = model.run(ones(3))["y"].numpy()
    assert model._runner.served == 1
    np.testing.assert_allclose(result, ones(3)["x"] @ CONSTANTS["w"] + CONSTANTS["bias"], atol=1e-5)


def test_a_device_that_only_compiles_gets_whole_graphs(open_device):
    compiler = interpreter.Interpreter()
    model = load(built("p = Exp(x) y = Neg(p)"), open_device(compiler))
    for n in range(2, 8):
        model.run(ones(n))
    assert [len(graph.nodes) for graph in compiler.graphs] == [2] * 6


def test_threads_may_bring_new_shapes_at_once():
    proto = models.tiny_encoder()
    model, plain = load(proto), load(proto, optimize=False)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: model.run(ids(n))["hidden"].numpy(), range(2, 26))
        for n, result in enumerate(results, 2):
            np.testing.assert_allclose(result, plain.run(ids(n))["hidden"].numpy(), atol=1e-4)
    assert model._runner.served


def test_what_is_kept_stays_bounded():
    runner = (model := warmed(built("y = Neg(x)"), ones))._runner
    for n in range(20, 320):
        model.run(ones(n))
    assert (len(runner._recent), len(runner._families), len(runner._traced)) == (256, 1, 3)


@pytest.mark.heavy
@pytest.mark.parametrize("file", sample(["model.onnx", models.MINILM_INT8], 1))
def test_minilm_by_a_template_is_minilm_by_its_own_trace(file):
    path, _ = models.minilm(file)
    model = load(path)
    extents = [(1, 5), (2, 9), (3, 6), (4, 7), (12, 12), (1, 1), (1, 32), (1, 384), (1, 512)]
    for pair in extents[: 6 if SAMPLED else None]:
        tokens = RNG.integers(1000, 20000, pair)
        feed = {"input_ids": tokens, "attention_mask": tokens % 8 > 0, "token_type_ids": tokens % 2}
        feed = {name: x.astype(np.int64) for name, x in feed.items()}
        before, (actual,) = model._runner.served, model.run(feed).values()
        assert model._runner.served - before == (pair not in extents[: shapes.PATIENCE])
        if model._runner.served:
            (traced,) = model._graph.run(model._values(feed))
            np.testing.assert_allclose(actual.numpy(), traced.numpy(), atol=1e-5)
    with pytest.raises(sdk.InvalidArgumentError, match=r"Add.*513.*512"):
        model.run(dict.fromkeys(feed, np.ones((1, 513), np.int64)))


POINTS = st.tuples(st.integers(-50, 50), st.integers(-50, 50))
TERMS = st.dictionaries(st.tuples(st.integers(0, 3), st.integers(0, 3)), st.integers(-9, 9))


def polynomial(terms):
    a, b = Polynomial.variable(0, 2), Polynomial.variable(1, 2)
    return sum(np.prod([c, *[a] * i, *[b] * j], dtype=object) for (i, j), c in terms.items())


def value(terms, point):
    return sum(c * point[0] ** i * point[1] ** j for (i, j), c in terms.items())


@settings(max_examples=30)
@given(TERMS, POINTS, POINTS)
def test_a_grid_determines_any_polynomial_of_its_terms(terms, origin, point):
    grid = Grid(origin, powers_in(polynomial(terms)))
    differences = grid.differences([value(terms, p) for p in grid.points])
    assert np.dot(differences, grid.weights(point)) == value(terms, point)


def test_a_grid_notices_a_higher_power():
    grid = Grid((5,), [(2,)])
    with pytest.raises(UnprovenError):
        grid.differences([n**3 for (n,) in grid.points])


@settings(max_examples=30)
@given(TERMS, TERMS, POINTS)
def test_only_an_exact_quotient_is_a_polynomial(first, second, point):
    divisor = polynomial(dict(list(second.items())[:3]))
    product = polynomial(dict(list(first.items())[:8])) * divisor
    if divisor not in (0, 1, -1):
        assert at(quotient(product, divisor), point) * at(divisor, point) == at(product, point)
        with pytest.raises(UnprovenError):
            quotient(product + 1, divisor)
