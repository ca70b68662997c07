"""Products with a weight that DequantizeLinear makes from 4 bits, or from blocks."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import models
from support.nodes import floats, random_bytes

from framework_core.onnx import load

#: How the weight w is used, and the axis of it that the product sums over.
USES = {
    "y = MatMul(x, w)": 0,
    "t = Transpose(w) y = MatMul(x, t)": 1,
    "y = Gemm <transB = 1> (x, w, c)": 1,
    "a = Gemm(x, w) b = MatMul(x, w) y = Add(a, b)": 0,
}


def product(use, dtype, k, n, block, zeros=True, inner=None):
    """With a block of 0, there is a scale for each column."""
    inner = USES[use] if inner is None else inner
    axis, order = inner if block else 1 - inner, -1 if inner else 1
    model = models.parsed(
        f"""(float[3, {k}] x) => (y) {{
            w = DequantizeLinear <axis = {axis}, block_size = {block}> (q, s{", z" * zeros})
            {use}
        }}""",
        21,
    )
    shape = (-(-k // block), n)[::order] if block else (n,)
    arrays = {"q": random_bytes(*(k, n)[::order]).astype(dtype), "s": floats(*shape) / 9}
    arrays |= {"z": random_bytes(*shape).astype(dtype)} if zeros else {}
    arrays |= {"c": floats(n)} if ", c)" in use else {}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()
    )
    return model, {"x": floats(3, k)}


def checked_graph(model, feed):
    before, loaded = model.SerializeToString(), load(model)
    assert model.SerializeToString() == before
    expected = models.onnxruntime_outputs(model, feed, optimize=False)
    for actual, wanted in zip(loaded.run(feed).values(), expected, strict=True):
        np.testing.assert_allclose(actual.numpy(), wanted, atol=2e-6 * np.abs(wanted).max())
    return str(*loaded.graphs(feed))


@settings(max_examples=50)
@given(
    st.sampled_from(list(USES)),
    st.sampled_from(["int4", "uint4", "int8", "uint8"]),
    st.sampled_from([1, 16, 37, 64, 96]),
    st.sampled_from([1, 2, 5, 8]),
    st.sampled_from([0, 16, 32, 48, 512]),
    st.booleans(),
)
def test_it_becomes_a_product_with_a_packed_weight(use, dtype, k, n, block, zeros):
    assume(block or "4" in dtype)
    graph = checked_graph(*product(use, dtype, k, n, block, zeros))
    assert "linear_nbits" in graph
    assert "matmul" not in graph


@pytest.mark.parametrize(
    ("use", "block"),
    [
        ("y = MatMul(x, w)", 4),
        ("y = Gemm <alpha = 2.0> (x, w)", 16),
        ("a = MatMul(x, w) b = ReduceSum(w) y = Add(a, b)", 16),
        ("a = MatMul(x, w) y = Gemm <transB = 1> (a, w)", 16),
    ],
)
def test_any_other_use_is_dequantised(use, block):
    assert "nbits" not in checked_graph(*product(use, "int4", 32, 6, block, inner=0))


def test_what_another_node_reads_is_kept():
    use = "a = MatMul(x, w) b = ReduceSum(s) y = Add(a, b)"
    assert "nbits" in checked_graph(*product(use, "int4", 32, 6, 16, inner=0))


def test_the_device_holds_the_weight_once_and_packed():
    model, _ = product("y = MatMul(x, w)", "int4", 1024, 512, 128, False)
    sizes = [x.size * x.dtype.itemsize for x in load(model)._graph.constants.values()]
    assert sizes == [1024 * 512 // 2, 8 * 512 * 4]
