"""Lengths reach the kernels as data, so a model builds all its programs at the start."""

import numpy as np
import pytest
from device_sdk_opencl_gpu.kernels.chains import ChainCompiler
from device_sdk_opencl_gpu.runtime import programs
from support import decoders, models

import framework_core as fc
from framework_core import functional
from framework_core.onnx import load

#: On both sides of each limit at which a kernel gives way to another.
LENGTHS = (2, 4, 5, 65, 300, 530)
VARIANTS = ["cpu", pytest.param("gpu", marks=pytest.mark.heavy)]


@pytest.fixture
def builds(monkeypatch):
    """Gains an item for each program, and for each graph that the compiler is given."""
    made = []

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: made.append(name) or function(*given))

    count(programs, "build")
    count(ChainCompiler, "compile")
    count(ChainCompiler, "load")
    return made


@pytest.mark.parametrize("precision", ["int4", pytest.param("fp32", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_decoder_builds_nothing_for_a_new_prompt_or_a_longer_cache(
    open_device, builds, variant, precision
):
    proto = decoders.tiny_decoder(precision, layers=1)
    ours = decoders.Decoder(load(proto, open_device(variant=variant)))
    theirs = decoders.Decoder(decoders.session(proto))

    def run(length):
        ids, pasts = [np.arange(length) % decoders.VOCABULARY], (None, None)
        for given in (ids, [[1]], [[2]], [ids[0][:9]]):
            (actual, expected), pasts = zip(
                ours(given, pasts[0]), theirs(given, pasts[1]), strict=True
            )
            np.testing.assert_allclose(actual, expected, 0, 1e-3)

    run(3)
    assert "build" in builds
    builds.clear()
    for length in LENGTHS:
        run(length)
    assert builds == []
    run(1)
    assert "build" not in builds


@pytest.mark.heavy
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_encoder_builds_nothing_for_a_new_batch_or_length(open_device, builds, variant):
    proto = models.tiny_encoder()
    model = load(proto, open_device(variant=variant))

    def run(*shape):
        feed = {"ids": np.random.default_rng(0).integers(0, 20, shape)}
        (expected,) = models.onnxruntime_outputs(proto, feed)
        np.testing.assert_allclose(model.run(feed)["hidden"].numpy(), expected, 0, 1e-4)

    run(3, 7)
    assert "build" in builds
    builds.clear()
    for turn, length in enumerate(LENGTHS):
        run(2 + turn % 3, length)
    assert builds == []
    for shape in [(1, 9), (2, 1), (1, 1)]:  # which may be traced again
        run(*shape)
    assert "build" not in builds


def test_a_chain_is_compiled_once_for_all_extents(open_device, builds):
    device = open_device(variant="cpu")
    chain = fc.to_static(lambda x: x * x + x, dynamic_axes={"x": {0: "rows", 1: "columns"}})
    for shape in [(3, 7), (5, 5), (2, 300)]:
        x = np.random.default_rng(0).random(shape, np.float32)
        np.testing.assert_array_equal(chain(fc.asarray(x, device=device)).numpy(), x * x + x)
    assert len(builds) - builds.count("build") == 1


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_program_sorts_lines_of_any_length(open_device, builds, variant):
    device, rng = open_device(variant=variant), np.random.default_rng(0)
    for length in (51, 1025, 49152):
        x = rng.normal(0, 3, length).round(2).astype(np.float32)
        _, positions = functional.top_k(fc.asarray(x, device=device), 50)
        np.testing.assert_array_equal(positions.numpy(), np.argsort(-x, kind="stable")[:50])
        np.testing.assert_array_equal(fc.sort(fc.asarray(x, device=device)).numpy(), np.sort(x))
        if length == 51:
            builds.clear()
    assert builds == []
