"""Random programs give NumPy's results, and have NumPy's effects, however they are compiled."""

import zlib

import numpy as np
import pytest
from support import interpreter, models, sample, toolchain
from support.programs import Program

import framework_core as fc
import framework_core.onnx
from device_sdk.ops import CATALOGUE
from device_sdk.plugin import Accepts


def check(seed, device, *, static=True, dense=False):
    program = Program(seed)
    if dense:
        program.layouts[:5] = [0] * 5  # the tensors that it may write to
    values = program.arrays(1)
    theirs = [program.placed(np, values[i], i, None) for i in range(3, 7)]
    ours = [program.placed(fc, values[i], i, device) for i in range(3, 7)]
    fc.graph.freeze(*ours[2:])

    def function(*arguments):
        return program.run(fc, [*arguments, *ours])

    run = fc.to_static(function) if static else function
    for call in range(2, 4):
        values = program.arrays(call)
        expected_arguments = [program.placed(np, values[i], i, None) for i in range(3)]
        arguments = [program.placed(fc, values[i], i, device) for i in range(3)]
        expected = program.run(np, [*expected_arguments, *theirs])
        results = run(*arguments)
        wanted, got = [*expected, *expected_arguments, *theirs], [*results, *arguments, *ours]
        for x, y in zip(got, wanted, strict=True):
            np.testing.assert_allclose(x.numpy(), y, rtol=1e-4, atol=2e-5, strict=True)
        for i, j in np.ndindex(len(results), len(got)):
            assert (got[i]._block == got[j]._block) == (owner(wanted[i]) is owner(wanted[j]))
    assert not static or run.trace_count == 1, run.trace_reason


def owner(array):
    return array if array.base is None else owner(array.base)


def random_compiler(seed):
    """It claims a random part of the calls, in random groups, with random limits."""
    rng = np.random.default_rng(seed)
    share, groups = rng.choice((0.5, 0.8, 1.0)), int(rng.integers(1, 4))

    def group(call):
        number = zlib.crc32(repr((seed, call.op, call.outputs[0].shape)).encode())
        return number // 100 % groups if number % 100 < share * 100 else None

    accepts = Accepts.DENSE
    for flag in (Accepts.STRIDES, Accepts.OFFSETS, Accepts.SCALARS, Accepts.ALIASING):
        accepts |= flag if rng.random() < 0.7 else Accepts.DENSE
    limits = {"max_nodes": int(rng.choice((0, 0, 3))), "max_operands": int(rng.choice((0, 0, 5)))}
    limits["inner_copies"] = seed % 2 == 1
    return interpreter.Interpreter(group, accepts=accepts, views=bool(rng.integers(2)), **limits)


def check_partitioned(seed):
    compiler = random_compiler(seed)
    device = interpreter.create(compiler, kernels=CATALOGUE)
    check(seed, device)
    device._plugin.close()
    return sum(len(graph.nodes) for graph in compiler.graphs)


@pytest.fixture(autouse=True)
def _verified_after_each_pass(monkeypatch):
    monkeypatch.setattr("framework_core.graph.passes._dumper", lambda: lambda name, graph: None)


@pytest.mark.parametrize("static", [False, True], ids=["eager", "optimised"])
def test_random_programs_match_numpy(static):
    for seed in range(40):
        check(seed, "custom_cpu", static=static)


def test_random_partitions_change_nothing():
    assert sum(check_partitioned(seed) for seed in range(100, 140)) > 200


def test_a_device_with_no_kernel_runs_them_eagerly_and_captured():
    device = interpreter.create(interpreter.Interpreter(accepts=Accepts.DENSE))
    for seed in range(200, 210):
        check(seed, device, static=seed % 2)
    device._plugin.close()


def test_each_is_one_model_for_a_compiler_that_takes_onnx():
    compiler = toolchain.OnOnnxRuntime()
    device = toolchain.create(compiler)
    for seed in range(400, 420):
        compiler.models = []
        check(seed, device, dense=seed % 2)
        assert len(compiler.models) == 1 or not seed % 2
    device._plugin.close()


def test_dense_operands_without_views_give_one_graph_if_copies_stay_inside():
    compiler = interpreter.Interpreter(accepts=Accepts.DENSE, views=False, inner_copies=True)
    device = interpreter.create(compiler)
    feed = {"ids": np.arange(10).reshape(2, 5)}
    result = framework_core.onnx.load(models.tiny_encoder(), device).run(feed)["hidden"].numpy()
    (expected,) = models.onnxruntime_outputs(models.tiny_encoder(), feed)
    np.testing.assert_allclose(result, expected, atol=1e-5)
    assert len(compiler.graphs) == 1
    device._plugin.close()


@pytest.mark.heavy
@pytest.mark.parametrize("block", sample(range(1, 21), 2))
def test_many_more(block):
    for seed in range(block * 1000, block * 1000 + 100):
        check(seed, "custom_cpu")
        check_partitioned(seed)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", sample(range(300, 320), 2))
def test_on_opencl(seed):
    check(seed, "opencl_gpu")
