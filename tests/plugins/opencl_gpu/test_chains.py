"""Chains of elementwise ops as one generated kernel."""

import dataclasses

import numpy as np
import pyopencl as cl
import pytest
from device_sdk_opencl_gpu.kernels import elementwise
from plugins.opencl_gpu.driver import Compilation, Driver, graph_of
from support import sample

import framework_core as fc
from device_sdk import UnsupportedError, dtypes
from device_sdk.ops import CATALOGUE

rng = np.random.default_rng(0)


def multiply_add(a, b, out):
    return [a, b], [("multiply", (0, 1), a.dtype), ("add", (2, 0), a.dtype)], {3: out}


def small_graph(dtype=np.float32):
    return graph_of(*multiply_add(*np.ones((3, 5), dtype)))


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float16], ids=str)
def test_each_node_rounds_to_its_dtype(driver, dtype):
    a, b, out = rng.standard_normal((3, 1000)).astype(dtype)
    driver.run_graph(*multiply_add(a, b, out))
    np.testing.assert_array_equal(out, a * b + a)


def test_other_extents_and_strides_need_no_new_program(driver):
    for shape in [(3,), (4, 50), (2, 1, 3, 17), ()]:
        a, out = np.array(rng.random(shape), np.float32), np.empty(shape[::-1], np.float32).T
        b = np.broadcast_to(np.array(rng.random(shape[-1:]), np.float32), shape)
        driver.run_graph(*multiply_add(a, b, out))
        np.testing.assert_array_equal(out, a * b + a)
    assert len(driver.device.programs) == 1


def test_a_stored_binary_is_loaded_without_the_compiler_or_the_cache(driver, tmp_path, monkeypatch):
    compilation = Compilation()
    driver.plugin.compiler.compile(driver.device, small_graph(), compilation)
    assert compilation.fractions == [0, 1]
    (binary,) = compilation.binaries
    fresh, made, program = Driver(tmp_path, variant="cpu"), [], cl.Program
    monkeypatch.setattr(cl, "Program", lambda *given: made.append(given[-1]) or program(*given))
    fresh.plugin.compiler.load(fresh.device, small_graph(), binary)
    assert [type(x) for x in made] == [list]
    with pytest.raises(UnsupportedError, match="other source"):
        driver.plugin.compiler.load(driver.device, small_graph(np.float16), binary)


def test_a_cancelled_compilation_builds_nothing(driver):
    def cancel(fraction):
        raise KeyboardInterrupt

    compilation = Compilation()
    compilation.progress = cancel
    with pytest.raises(KeyboardInterrupt):
        driver.plugin.compiler.compile(driver.device, small_graph(), compilation)
    assert not driver.device.programs


def test_only_known_real_elementwise_ops_are_claimed_by_shape(driver):
    def claim(graph, **changes):
        call = dataclasses.replace(graph.nodes[0].call, **changes)
        return driver.plugin.compiler.claim(driver.device, call)

    longer = graph_of(*multiply_add(*np.ones((3, 6), np.float32)))
    assert claim(small_graph()) == claim(small_graph(np.int8), op="dsdk.add") != claim(longer)
    for op in ("dsdk.matmul", "acme.add", "add"):
        with pytest.raises(UnsupportedError, match="only elementwise"):
            claim(small_graph(), op=op)
    with pytest.raises(UnsupportedError, match="complex"):
        claim(small_graph(np.complex64))


def random_chain(seed):
    """Two dozen nodes over three dtypes, with scalars among their operands."""
    draw = np.random.default_rng(seed)
    kinds = [dtypes.bool_, *(dtypes.REAL[i] for i in draw.integers(1, len(dtypes.REAL), 2))]
    inputs = [
        dtypes.convert(draw.uniform(0, 5, (5, 37)) * (draw.random(37) < 0.8), x) for x in kinds
    ]
    inputs += [x.flat[7] for x in inputs]
    values, nodes = [x.dtype for x in inputs], []
    while len(nodes) < 24:
        op, dtype = str(draw.choice([*elementwise.OPS, *["where"] * 4])), kinds[draw.integers(3)]
        if dtype not in CATALOGUE[op].dtypes:
            continue
        wanted = [dtype] * len(CATALOGUE[op].inputs)
        wanted[0] = dtypes.bool_ if op == "where" else dtype
        operands = [draw.choice([i for i, x in enumerate(values) if x == y][-4:]) for y in wanted]
        compares = op.startswith(("equal", "not_", "less", "greater", "isnan"))
        values.append(dtypes.bool_ if compares else dtype)
        nodes.append((op, operands, values[-1]))
        if compares:  # every dtype holds 0 and 1
            values.append(kinds[draw.integers(1, 3)])
            nodes.append(("cast", [len(values) - 2], values[-1]))
    return inputs, nodes


@pytest.mark.heavy
@pytest.mark.parametrize("seed", sample(range(24), 1))
def test_a_random_chain_gives_what_its_kernels_give_one_by_one(seed):
    driver = Driver(variant=("cpu", "gpu")[seed % 2])
    inputs, nodes = random_chain(seed)
    values = list(inputs)
    for op, operands, dtype in nodes:
        values.append(driver.run(op, [values[i] for i in operands], np.empty((5, 37), dtype)))
    outputs = {i: np.empty_like(values[i]) for i in range(len(inputs), len(values))}
    driver.run_graph(inputs, nodes, outputs)
    for (number, actual), node in zip(outputs.items(), nodes, strict=True):
        np.testing.assert_array_equal(dtypes.widen(actual), dtypes.widen(values[number]), str(node))


def test_a_captured_chain_is_one_launch(open_device, monkeypatch):
    launched, enqueue = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *x: launched.append(x) or enqueue(*x))
    device = open_device(variant="cpu")
    a, b = rng.standard_normal((2, 3, 50), np.float32)
    function = fc.to_static(lambda a, b: fc.where(a < b, a * b + a, 0.5))
    x, y = fc.asarray(a, device=device), fc.asarray(b[0], device=device)
    np.testing.assert_array_equal(function(x, y).numpy(), np.where(a < b[0], a * b[0] + a, 0.5))
    assert len(launched) == 1
