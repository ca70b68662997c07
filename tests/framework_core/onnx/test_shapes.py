"""Shapes that keep changing: one symbolic trace gives ONNX Runtime's answers at all of them."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support import SAMPLED, interpreter, models, sample

import device_sdk as sdk
import framework_core as fc
from device_sdk.plugin import Kernel
from framework_core.onnx import load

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
    # The same at the first lengths, and another further on.
    "late": np.float32([1] * 90 + [3] * 110),
    "late_axes": np.array([1] * 90 + [2] * 110),
}
#: Each model has x[b, n, 4]. `s` is its shape, `n` and `b` are scalars, and `ns` is [n].
PRELUDE = "s = Shape(x) b = Gather(s, i0) n = Gather(s, i1) ns = Unsqueeze(n, v0)"
GENERAL = {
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
    "a division with a remainder": "h = Div(ns, v80) m = Add(h, v1) y = Slice(x, v0, m, v1)",
    "a remainder": "h = Mod(ns, v80) y = Slice(x, v0, h, v1)",
    "every second row": "y = Slice(x, v0, end, v1, v2)",
    "the shape itself": "y = Identity(s)",
    "extents in 32 bits": "c = Cast <to = 6> (s) d = Slice(c, v1, v3) e = Cast <to = 7> (d)"
    "q = Concat <axis = 0> (v_1, e) y = Reshape(x, q)",
    "the last row by its position": "m = Sub(n, i1) y = Gather <axis = 1> (x, m)",
    "a strided convolution along it": """u = Unsqueeze(x, v1)
        y = Conv <strides = [2, 1], pads = [1, 1, 1, 1]> (u, filters)""",
    "padding": "q = Concat <axis = 0> (v0, v1, v0, v0, ns, v0) y = Pad(x, q)",
    "a size that depends on the data": "r = Relu(x) z = NonZero(r) y = Add(z, z)",
}
#: These need the length as a number.
PINNED = {
    "an extent as a float": "f = Cast <to = 1> (n) r = Sqrt(f) y = Div(x, r)",
    "an extent as a bool": "m = Sub(n, i90) g = Cast <to = 9> (m) y = Where(g, x, half)",
    "an axis picked by an extent": "a = Gather(late_axes, n) y = CumSum(x, a)",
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


def compile_count(model):
    return max(segment.compile_count for segment in model._graph._segments.values())


def compilations(body, extents, device="custom_cpu"):
    """Checks a model at each pair of extents, and counts its compilations."""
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
    return compile_count(model)


@pytest.mark.parametrize("name", GENERAL)
def test_one_compilation_serves_all_lengths_between_two_limits(name):
    assert compilations(GENERAL[name], [(2, n) for n in (20, 33, 9, 64, 65, 71, 79, 12)]) <= (
        2 if "data" in name else 1  # the later segment learns that its extent varies
    )


@pytest.mark.heavy
@pytest.mark.parametrize("device", ["custom_cpu", "opencl_gpu"][: 1 if SAMPLED else 2])
@pytest.mark.parametrize("name", sample(GENERAL, 12))
def test_results_are_right_on_both_sides_of_every_guard(name, device):
    batches = itertools.cycle((2, 3, 5, 6, 4, 2, 1, 3, 7, 1))
    assert compilations(GENERAL[name], zip(batches, LENGTHS, strict=False), device) < len(LENGTHS)


@pytest.mark.parametrize("name", PINNED)
def test_what_needs_a_number_is_still_right(name):
    assert compilations(PINNED[name], [(2, n) for n in (20, 33, 70, 90, 91, 33)]) <= 5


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
    compiled = count = 0
    for seed in range(20 if SAMPLED else 400):
        rng, body, last = random.Random(seed), "", "x"
        for name in ("ta", "tb", "tc", "td")[: rng.randint(2, 4)]:
            link = f" @s = Shape($) @n = Slice(@s, v1, v2) {rng.choice(LINKS)}"
            link = link.replace("START", rng.choice(("v0", "v1", "v3", "v_2", "v_90")))
            link = link.replace("STOP", rng.choice(("end", "v_1", "v5", "v80", "v90")))
            body, last = body + link.replace("$", last).replace("@", name), name
        batches = rng.choice(((2,), (1,), (1, 2, 3, 4, 7)))
        extents = [(rng.choice(batches), n) for n in rng.sample(LENGTHS, 16)]
        compiled += compilations(f"{body} y = Identity({last})", extents)
        count += len(extents)
    print(f"{compiled} compilations for {count} calls")
    assert compiled < count // 2


def warmed(proto, feed, device=None):
    model = load(proto, device)
    model.run(feed(10))
    return model


def ids(n):
    return {"ids": np.arange(2 * n).reshape(2, n) % 20}


def ones(n):
    return {"x": np.ones((2, n, 4), np.float32)}


DECODER = """(float[p] past, float[k] x, float[m] mask) => (y) {
    present = Concat <axis = 0> (past, x)
    y = Mul(present, mask)}"""


def decoded(steps):
    """How many compilations there have been after each step."""
    model, counts = load(models.parsed(DECODER)), []
    for sizes in steps:
        past, x, mask = arrays = [RNG.normal(size=n).astype(np.float32) for n in sizes]
        result = model.run(dict(zip(model.inputs, arrays, strict=True)))["y"].numpy()
        np.testing.assert_array_equal(result, np.concatenate([past, x]) * mask)
        counts.append(compile_count(model))
    return counts


@pytest.mark.parametrize("prompt", [1, 2, 7])
def test_a_growing_cache_is_compiled_for_the_prompt_and_for_a_token(prompt):
    steps = [(0, prompt, prompt), *((p, 1, p + 1) for p in range(prompt, prompt + 40))]
    assert decoded(steps)[-1] == 2


def test_extents_that_were_equal_may_part():
    assert decoded([(4, 2, 6), (9, 3, 12), (9, 3, 1), (5, 2, 1), (2, 2, 4)]) == [1, 1, 2, 2, 2]


def test_an_axis_that_the_model_does_not_declare_varies_once_it_has_changed():
    proto = models.parsed("(float[a] x) => (y) {y = Neg(x)}")
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    model = load(proto)
    for n in range(2, 9):
        assert model.run({"x": np.arange(n, dtype=np.float32)})["y"].tolist()[-1] == 1 - n
    assert compile_count(model) == 2


def test_past_a_limit_the_error_is_that_of_a_fresh_model():
    proto = built(GENERAL["a table's first rows"])
    errors = [str(outcome(model, ones(101))) for model in (warmed(proto, ones), load(proto))]
    assert errors[0] == errors[1]
    assert "(Add)" in errors[0]
    assert "float32[2,101,4]" in errors[0]


def test_validation_sees_each_shape(monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_VALIDATE", "1")
    body = "r = Slice(table, v0, ns) p = Add(x, r) y = Concat <axis = 1> (p, x)"
    assert compilations(body, [(2, n) for n in range(5, 10)]) == 5


def test_an_index_out_of_range_is_an_error():
    model = warmed(models.tiny_encoder(), ids)
    with pytest.raises(IndexError):
        model.run({"ids": np.full((2, 40), 20)})["hidden"].numpy()


def test_an_output_is_the_callers_own():
    model = warmed(built("y = Identity(x)"), ones)
    x = fc.asarray(ones(30)["x"])
    model.run({"x": x})["y"][...] = 0
    assert x.numpy().all()


def test_inputs_that_are_views_are_read_as_views():
    model = warmed(built("y = Neg(x)"), ones)
    for n in (30, 31, 8):
        values = RNG.normal(size=(3, n, 4)).astype(np.float32)
        for key in (np.s_[1:], np.s_[:2, ::2], np.s_[:, 3:], np.s_[::-1, ::-1]):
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
        results = [model.run(ones(n))["y"].numpy() for n in (3, 5, 30)]
    assert (model._graph.trace_count, compile_count(model)) == (1, 2)
    for result in results:
        np.testing.assert_allclose(result[1, -1], CONSTANTS["w"].sum(0) + CONSTANTS["bias"], 1e-5)


def test_threads_may_bring_new_shapes_at_once():
    proto = models.tiny_encoder()
    model, plain = load(proto), load(proto, optimize=False)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: model.run(ids(n))["hidden"].numpy(), range(2, 26))
        for n, result in enumerate(results, 2):
            np.testing.assert_allclose(result, plain.run(ids(n))["hidden"].numpy(), atol=1e-4)
    assert compile_count(model) == 1


@pytest.mark.heavy
@pytest.mark.parametrize("file", sample(["model.onnx", models.MINILM_INT8], 1))
def test_minilm_is_compiled_once_for_fifty_lengths(file):
    path, _ = models.minilm(file)
    model, peer = load(path), onnxruntime.InferenceSession(path)
    for n in (12, *RNG.choice(np.arange(1, 100), 47, replace=False), 384, 512):
        tokens = RNG.integers(1000, 20000, (1, n))
        feed = {"input_ids": tokens, "attention_mask": tokens % 8 > 0, "token_type_ids": tokens % 2}
        feed = {name: x.astype(np.int64) for name, x in feed.items()}
        feed["attention_mask"][0, 0] = 1
        (actual,), (expected,) = model.run(feed).values(), peer.run(None, feed)
        if file == "model.onnx":
            np.testing.assert_allclose(actual.numpy(), expected, atol=1e-4)
        else:  # an activation that rounds the other way moves all that follows it
            assert np.corrcoef(actual.numpy().ravel(), expected.ravel())[0, 1] > 0.98
    assert (model._graph.trace_count, compile_count(model)) == (1, 1)
    with pytest.raises(sdk.InvalidArgumentError, match=r"Add.*513.*512"):
        model.run(dict.fromkeys(feed, np.ones((1, 513), np.int64)))
