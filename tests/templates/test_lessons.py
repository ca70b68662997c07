"""What each kind is meant to show, beyond what the conformance suite demands of any plugin."""

import re

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import device_sdk, scaffolds

import device_sdk as sdk
import framework_core as fc
import framework_core.onnx
from device_sdk.profiler import profile
from device_sdk.runtime.discovery import Source
from device_sdk.runtime.plugin import Plugin
from framework_core import functional, graph

RNG = np.random.default_rng(0)


def opened(library, **options):
    plugin = Plugin(Source.of_file(library).require().table_address).create(options)
    yield plugin.device()
    plugin.close()


@pytest.fixture(scope="module")
def npu(scaffolded):
    yield from opened(scaffolded, memory_mib="4")


@pytest.fixture(scope="module")
def ipu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ipu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEVICE_SDK_CACHE_DIR", str(folder / "cache"))
        yield from opened(scaffolds.build(folder, "acme_ipu", "ipu"), memory_mib="4")


@pytest.mark.parametrize("beta", [None, 1.702])
def test_the_npus_patterns_fuse_swish(npu, beta):
    data = RNG.standard_normal(100, np.float32)
    swish = fc.to_static(lambda x: x * functional.sigmoid(x if beta is None else x * beta))
    with profile(npu) as profiled:
        result = swish(fc.asarray(data, device=npu)).numpy()
    assert [x.name for x in profiled.events if x.kind == "launch"] == ["acme_npu.swish"]
    np.testing.assert_allclose(result, data / (1 + np.exp(-(beta or 1) * data)), rtol=1e-6)


def test_the_npu_states_its_limits(npu):
    assert npu.memory_capacity()[1] == 4 << 20
    with pytest.raises(sdk.OutOfMemoryError, match="the chip's memory is full"):
        fc.empty(5 << 20, dtype=fc.int8, device=npu)
    with pytest.raises(sdk.UnsupportedError, match="the row buffer holds 16384 elements"):
        functional.softmax(fc.zeros(16385, dtype=fc.float32, device=npu))
    matrix = fc.ones((2, 2), dtype=fc.int8, device=npu)
    assert (matrix + matrix * 127).tolist() == [[-128, -128]] * 2
    with pytest.raises(sdk.UnsupportedError, match="takes only float32 and float16"):
        matrix @ matrix


@pytest.mark.parametrize("x_dtype", [np.int8, np.uint8])
def test_a_quantized_models_product_runs_on_the_npu_in_integers(npu, x_dtype):
    limits = np.iinfo(x_dtype)
    x = RNG.integers(limits.min, limits.max + 1, (5, 300)).astype(x_dtype)
    constants = {
        "x_scale": np.float32(0.5),
        "x_zero": x_dtype(3),
        "weight": RNG.integers(-128, 128, (300, 7), np.int8),
        "scales": np.exp2(-np.arange(7, dtype=np.float32)),
        "zeros": np.arange(-3, 4, dtype=np.int8),
    }
    proto = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        layer ({x.dtype}[5, 300] x) => (float[5, 7] y) {{
            left = DequantizeLinear(x, x_scale, x_zero)
            right = DequantizeLinear <axis = 1> (weight, scales, zeros)
            y = MatMul(left, right)
        }}""")
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    with fc.fallback("allow"), profile(npu) as profiled:  # the host scales the sums
        result = framework_core.onnx.load(proto, npu).run({"x": x})["y"].numpy()
    launches = [event.name for event in profiled.events if event.kind == "launch"]
    assert [name for name in launches if "matmul" in name] == ["integer_matmul"]
    assert [op for op in npu.fallback_counts() if "matmul" in op or "linear" in op] == []
    sums = (x - np.int64(3)) @ (constants["weight"].astype(np.int64) - constants["zeros"])
    np.testing.assert_array_equal(result, sums * 0.5 * constants["scales"])


def test_the_npu_widens_every_float16_exactly(npu):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    widened = fc.astype(fc.asarray(halves, device=npu), fc.float32)
    np.testing.assert_array_equal(widened.numpy(), halves.astype(np.float32))


@given(arrays.arrays(np.float32, 64, elements=st.floats(width=32) | st.floats(-1, 1, width=32)))
def test_the_npu_rounds_to_float16_as_numpy_does(npu, values):
    with np.errstate(all="ignore"):
        halves = values.astype(np.float16)
        ties = (halves.astype(np.float32) + np.nextafter(halves, np.float16(np.inf))) / 2
        for data in (values, ties):
            narrowed = fc.astype(fc.asarray(data, device=npu), fc.float16)
            np.testing.assert_array_equal(narrowed.numpy(), data.astype(np.float16))


def test_the_ipus_programs_share_one_packed_copy_of_a_weight(ipu):
    data = RNG.standard_normal((512, 512), np.float32)  # a quarter of the memory
    weight = fc.asarray(data, device=ipu)
    graph.freeze(weight)
    layer = fc.to_static(lambda x: fc.tanh(x @ weight))
    for rows in range(1, 7):
        x = RNG.standard_normal((rows, 512), np.float32) / 32
        result = layer(fc.asarray(x, device=ipu)).numpy()
        np.testing.assert_allclose(result, np.tanh(x @ data), atol=1e-5)
    fc.empty(3 << 19, dtype=fc.int8, device=ipu)
    with pytest.raises(sdk.OutOfMemoryError):  # which would fit if there were no packed copy
        fc.empty(5 << 19, dtype=fc.int8, device=ipu)


def test_the_ipu_compiles_once_for_all_lengths(ipu, monkeypatch, capfd):
    def attend(x, weight, xp):
        scores = xp.exp(x @ weight @ x.T)[::-1]
        return scores[:, 1:] / xp.sum(scores, axis=1, keepdims=True) / x.shape[0]

    monkeypatch.setenv("DEVICE_SDK_LOG", "debug")
    data = RNG.standard_normal((8, 8), np.float32) / 8
    graph.freeze(weight := fc.asarray(data, device=ipu))
    layer = fc.to_static(lambda x: attend(x, weight, fc), dynamic_axes={0: [0]})
    for rows in (8, 3, 2, 70, 9):
        x = RNG.standard_normal((rows, 8), np.float32)
        result = layer(fc.asarray(x, device=ipu)).numpy()
        np.testing.assert_allclose(result, attend(x, data, np), rtol=1e-4)
    assert capfd.readouterr().err.count(") was ") == 1


def test_the_ipu_reuses_its_scratch_memory(ipu):
    def chain(x, xp):
        for _ in range(50):  # of 128 KiB, three times: more than four times the memory
            x = xp.tanh(x * x - x)
        return x

    data = RNG.random(2**15, np.float32) / 4
    result = fc.to_static(lambda x: chain(x, fc))(fc.asarray(data, device=ipu))
    np.testing.assert_allclose(result.numpy(), chain(data, np), atol=1e-4)


@pytest.mark.heavy
def test_the_npu_works_without_its_streams_and_kernels_as_the_guide_says(tmp_path):
    device_sdk("new", "bare", "--output-dir", tmp_path)
    project = tmp_path / "bare"
    for path in (project / "kernels").iterdir():
        if path.stem != "registry":
            path.unlink()
    source = project / "runtime" / "device.c"
    lines = source.read_text().splitlines(keepends=True)
    source.write_text("".join(line for line in lines if "DSDK_STREAM_EXTENSION" not in line))
    done = device_sdk("check", scaffolds.compile_project(project), "--quick", "--require", "memory")
    assert re.search(r"^streams: \d+ unsupported$", done.stdout, re.MULTILINE)
