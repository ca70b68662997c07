"""Registration, options, inputs of every kind, memory, threads and profiles."""

import gc
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from sessions import (
    PLUGINS,
    SIMULATED,
    agree,
    bridge,
    errors,
    on_cpu,
    options,
    whole,
    with_weights,
)
from support import models
from support.models import parsed
from support.nodes import floats

import device_sdk as sdk
from device_sdk import profiler
from framework_core.bridges.onnxruntime import probing

ENCODER, IDS = models.tiny_encoder(), {"ids": np.arange(6).reshape(2, 3)}
LOOKUP = with_weights(
    parsed("(int64[n] ids) => (float[n, 8] y) { x = Gather(table, ids) y = Exp(x) }"),
    table=floats(20, 8),
)


def devices_of(provider):
    return [x for x in ort.get_ep_devices() if x.ep_name == provider]


def test_several_plugins_show_their_devices_once_each():
    names = [bridge.register(x) for x in ("custom_cpu", SIMULATED, "custom_cpu", SIMULATED)]
    assert names[:2] == names[2:]
    shown = [[x.ep_metadata["device"] for x in devices_of(name)] for name in names[:2]]
    assert shown == [["custom_cpu:0"], [f"simulated:{i}" for i in range(10)]]
    assert devices_of(names[1])[0].device.type == ort.OrtHardwareDeviceType.NPU


def test_a_session_runs_on_the_device_that_it_is_given():
    given = options(whole=True)
    given.add_provider_for_devices(devices_of(bridge.register(SIMULATED))[9:], {})
    before = [sdk.get_device(f"simulated:{i}").memory_stats().allocations for i in (1, 9)]
    agree(ort.InferenceSession(ENCODER.SerializeToString(), given), ENCODER, IDS)
    after = [sdk.get_device(f"simulated:{i}").memory_stats().allocations for i in (1, 9)]
    assert (after[0] == before[0], after[1] > before[1]) == (True, True)


def test_the_providers_name_serves_in_the_list_of_providers_and_is_no_default():
    name, source = bridge.register("custom_cpu"), ENCODER.SerializeToString()
    agree(ort.InferenceSession(source, options(whole=True), [name]), ENCODER, IDS)
    assert name not in ort.InferenceSession(source).get_providers()


@pytest.mark.parametrize("device", PLUGINS)
def test_open_axes_take_any_extent_from_few_traces(device, monkeypatch):
    from framework_core.onnx import graph

    traces, trace = [], graph._trace
    monkeypatch.setattr(graph, "_trace", lambda *given: traces.append(1) or trace(*given))
    session = whole(ENCODER, device)
    for shape in ((2, 3), (3, 5), (4, 9), (2, 2)):
        agree(session, ENCODER, {"ids": np.arange(np.prod(shape)).reshape(shape) % 20})
    assert len(traces) == 1


def test_unknown_ranks_empty_tensors_and_scalars_pass():
    model = parsed("(float[] x, float s) => (float[] y, int64[] n) { y = Mul(x, s) n = Shape(x) }")
    session = whole(model)
    for shape in ((), (3,), (0, 2), (2, 1, 3)):
        agree(session, model, {"x": floats(*shape), "s": np.array(2, np.float32)})


def test_an_initializer_that_is_an_input_can_be_overridden_in_any_run():
    model = parsed("(float[2, 40] x, float[40] w) => (float[2, 40] y) { y = Mul(x, w) }")
    session, x = whole(with_weights(model, w=floats(40))), floats(2, 40)
    for feed in ({}, {"w": floats(40, seed=1)}, {}):
        np.testing.assert_array_equal(
            session.run(None, {"x": x, **feed})[0], x * feed.get("w", floats(40))
        )


def test_external_data_is_read_and_its_file_may_then_go(tmp_path):
    model, path = models.tiny_encoder(), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=100)
    session = whole(path)
    (tmp_path / "weights").write_bytes(b"")
    agree(session, ENCODER, IDS)


def test_a_sessions_weights_are_freed_with_it():
    device = sdk.get_device("custom_cpu")
    model = parsed("(float[2, 512] x) => (float[2, 512] y) { y = MatMul(x, w) }")
    gc.collect()
    before = device.memory_stats().allocated
    session = whole(with_weights(model, w=floats(512, 512)))
    session.run(None, {"x": floats(2, 512)})
    assert 2**20 <= device.memory_stats().allocated - before < 2**21
    del session
    gc.collect()
    device.synchronize()
    assert device.memory_stats().allocated <= before


def test_provider_options_are_the_sessions_own():
    limited, feed = whole(LOOKUP, memory_limit=2**20), {"ids": np.zeros(2**16, np.int64)}
    agree(whole(LOOKUP), LOOKUP, feed)
    with pytest.raises(errors.Fail, match="memory"):
        limited.run(None, feed)
    with pytest.raises(errors.Fail, match="memory"):
        limited.run(None, {"ids": np.zeros(2**20, np.int64)})
    agree(limited, LOOKUP, {"ids": np.arange(3)})


@pytest.mark.parametrize(
    ("given", "message"),
    [({"thread": "1"}, "Did you mean 'threads'"), ({"threads": "x"}, "threads")],
)
def test_a_bad_option_fails_the_session_and_does_not_move_it_to_the_cpu(given, message):
    providers = [(bridge.register("custom_cpu"), given)]
    with pytest.raises(errors.InvalidArgument, match=message):
        ort.InferenceSession(ENCODER.SerializeToString(), providers=providers)


def test_mistakes_are_explained():
    with pytest.raises(sdk.PluginLoadError, match="custom_cpu"):
        bridge.register("custom_cpv")
    with pytest.raises(sdk.InvalidArgumentError, match="there is no custom_cpu:3"):
        bridge.session(ENCODER, "custom_cpu:3")
    with pytest.raises(sdk.InvalidArgumentError, match="set its options earlier"):
        bridge.register("custom_cpu", threads=7)
    bridge.session(ENCODER, "custom_cpu", used := options())
    with pytest.raises(sdk.InvalidArgumentError, match="make new ones"):
        bridge.session(ENCODER, "custom_cpu", used)


def bound(session, inputs, outputs):
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    return binding


def value_on(device, array):
    return ort.OrtValue.ortvalue_from_numpy(array, *bridge.memory_of(device))


@pytest.mark.parametrize("device", PLUGINS)
def test_an_output_that_stays_on_the_device_feeds_the_next_run(device):
    session = whole(parsed("(float[n] x) => (float[m] y) { y = Concat<axis = 0>(x, x) }"), device)
    value = value_on(device, floats(3))
    with profiler.profile(device) as profile:
        for _ in range(3):
            binding = bound(session, {"x": value}, {})
            binding.bind_output("y", *bridge.memory_of(device))
            session.run_with_iobinding(binding)
            (value,) = binding.get_outputs()
    assert not {x.name for x in profile.events} & {"upload", "download", "memory copy"}
    np.testing.assert_array_equal(value.numpy(), np.tile(floats(3), 8))


def test_each_output_has_memory_of_its_own():
    model = parsed("""(float[80] x) => (float[80] a, float[80] b, float[80] c, float[80] d) {
        a = Neg(x) b = Identity(a) c = Identity(x) d = Identity(w) }""")
    given = options(whole=True, optimize=False)
    session = bridge.session(with_weights(model, w=floats(80, seed=1)), "custom_cpu", given)
    x = value_on("custom_cpu", floats(80))
    for _ in range(2):
        binding = bound(session, {"x": x}, {})
        for name in "abcd":
            binding.bind_output(name, *bridge.memory_of("custom_cpu"))
        session.run_with_iobinding(binding)
        right = -floats(80), -floats(80), floats(80), floats(80, seed=1)
        for value, expected in zip(binding.get_outputs(), right, strict=True):
            np.testing.assert_array_equal(value.numpy(), expected)
            value.update_inplace(np.zeros(80, np.float32))


def test_outputs_may_be_bound_to_the_inputs_memory():
    model = parsed("""(float[3, 3] a, float[3, 3] b) => (float[3, 3] p, float[3, 3] q) {
        p = Transpose(b) q = Identity(a) }""")
    a, b = (value_on("custom_cpu", floats(3, 3, seed=i)) for i in range(2))
    session = whole(model)
    session.run_with_iobinding(bound(session, {"a": a, "b": b}, {"p": a, "q": b}))
    np.testing.assert_array_equal([a.numpy(), b.numpy()], [floats(3, 3, seed=1).T, floats(3, 3)])


def test_values_of_another_plugin_or_instance_are_copied():
    model = parsed("(float[4] x) => (float[4] y) { y = Neg(x) }")
    for session, place in ((whole(model, threads=1), "custom_cpu"), (whole(model), SIMULATED)):
        x, y = (value_on(place, floats(4, seed=i)) for i in range(2))
        session.run_with_iobinding(bound(session, {"x": x}, {"y": y}))
        np.testing.assert_array_equal(y.numpy(), -floats(4))


def test_a_device_serves_in_place_of_its_name():
    bridge.register(SIMULATED)
    device = sdk.get_device("simulated:7")
    assert (
        bridge.memory_of(device) == bridge.memory_of("simulated:7") != bridge.memory_of(SIMULATED)
    )
    before = device.memory_stats().allocations
    agree(whole(ENCODER, device), ENCODER, IDS)
    assert device.memory_stats().allocations > before


def test_a_session_whose_provider_claims_nothing_takes_values_on_the_device():
    with sdk.fallback("allow"):
        session = bridge.session(
            parsed("(float[2, 2] x) => (float y) { y = Det(x) }"), "custom_cpu"
        )
        assert session.run(None, {"x": value_on("custom_cpu", np.diag(np.float32([2, 3])))}) == [6]


def test_a_value_that_got_no_memory_reports_its_own_size_in_any_thread():
    session = whole(parsed("(float[n] x) => (float[n] y) { y = Neg(x) }"))
    create, place = ort.OrtValue.ortvalue_from_shape_and_type, bridge.memory_of("custom_cpu")
    first, second = (create([n], np.float32, *place) for n in (2**50, 2**51))
    with pytest.raises(errors.Fail, match=f"{2**53} bytes has failed: .*allocate"):
        session.run(None, {"x": second})
    with pytest.raises(errors.Fail, match=f"{2**52} bytes has failed$"):
        session.run(None, {"x": first})
    with ThreadPoolExecutor(1) as pool, pytest.raises(errors.Fail, match=f"{2**53} bytes has"):
        pool.submit(session.run, None, {"x": second}).result()


def test_a_pointer_that_is_not_the_devices_is_refused():
    session, x = whole(parsed("(float[4] x) => (float[4] y) { y = Neg(x) }")), floats(4)
    binding = bound(session, {}, {})
    binding.bind_input("x", *bridge.memory_of("custom_cpu"), np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y")
    with pytest.raises(RuntimeError, match="not within an allocation"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("device", PLUGINS)
def test_concurrent_runs_each_get_their_own_result_or_error(device):
    session, table = whole(LOOKUP, device), np.exp(floats(20, 8))

    def client(seed):
        rng = np.random.default_rng(seed)
        for _ in range(40):
            ids = rng.integers(20, size=rng.integers(1, 9))
            if rng.random() < 0.3:
                with pytest.raises(errors.InvalidArgument, match=r"index|indices"):
                    session.run(None, {"ids": ids + 20})
            else:
                np.testing.assert_allclose(session.run(None, {"ids": ids})[0], table[ids], 1e-5)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6)))


def test_a_failure_is_raised_even_if_the_output_stays_on_the_device():
    session, y = whole(LOOKUP), value_on("custom_cpu", floats(1, 8))
    with pytest.raises(RuntimeError, match=r"index|indices"):
        session.run_with_iobinding(
            bound(session, {"ids": value_on("custom_cpu", np.array([20]))}, {"y": y})
        )
    np.testing.assert_array_equal(y.numpy(), floats(1, 8))


def test_onnx_runtimes_own_threads_may_run_it():
    given, results, done = options(whole=True), [], threading.Event()
    given.intra_op_num_threads = 2
    session = bridge.session(ENCODER, "custom_cpu", given)
    session.run_async(None, IDS, lambda x, _, error: (results.extend(x), done.set()), None)
    assert done.wait(60)
    np.testing.assert_allclose(results, on_cpu(ENCODER).run(None, IDS), atol=1e-5)


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("raised", [KeyboardInterrupt(), SystemExit(3)])
def test_the_run_itself_raises_what_a_signals_handler_raises(raised, is_bound):
    model = parsed("""(int64 n, float[2] x) => (float[2] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] c) {
            on = Identity(go) c = Neg(a) }> }""")
    session, feed = whole(model), {"n": np.array(3), "x": floats(2)}
    agree(session, model, feed)

    def handler(*_):
        raise raised

    endless, caught = feed | {"n": np.array(2**60)}, None
    binding = bound(
        session, {k: ort.OrtValue.ortvalue_from_numpy(x) for k, x in endless.items()}, {}
    )
    binding.bind_output("y")
    previous, tracer = signal.signal(signal.SIGVTALRM, handler), sys.gettrace()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        session.run_with_iobinding(binding) if is_bound else session.run(None, endless)
    except type(raised) as error:
        caught = error
    signal.signal(signal.SIGVTALRM, previous)
    assert (caught, sys.gettrace()) == (raised, tracer)
    agree(session, model, feed)


def test_an_interrupted_session_is_not_created_and_a_debugger_goes_on(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(probing, "obstacles", interrupt)
    previous = sys.gettrace()
    sys.settrace(debugger := lambda *_: None)
    try:
        with pytest.raises(KeyboardInterrupt):
            bridge.session(LOOKUP, "custom_cpu")
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)


def profiled(device, folder):
    given = options(whole=True)
    given.enable_profiling, given.profile_file_prefix = (
        True,
        str(folder / str(len([*folder.iterdir()]))),
    )
    return bridge.session(LOOKUP, device, given)


def events_of(session):
    events = json.loads(Path(session.end_profiling()).read_text())
    return [[x for x in events if x["cat"] == kind] for kind in ("Node", "Kernel")]


@pytest.mark.parametrize(
    ("device", "clock"), [*((x, "device") for x in PLUGINS), (SIMULATED, "host")]
)
def test_a_profile_has_the_devices_work_within_its_nodes(device, clock, tmp_path):
    session, other = profiled(device, tmp_path), profiled(device, tmp_path)
    for _ in range(2):
        session.run(None, {"ids": np.arange(5)})
    nodes, kernels = events_of(session)
    assert len(nodes) == 2
    assert {x["args"]["clock"] for x in kernels} == {clock}
    inside = [[x for x in kernels if 0 <= x["ts"] - n["ts"] <= n["dur"]] for n in nodes]
    assert all(inside)
    assert sum(map(len, inside)) == len(kernels)
    assert events_of(other) == [[], []]


def test_the_sdks_own_profile_may_run_meanwhile(tmp_path):
    session = profiled("custom_cpu", tmp_path)
    with profiler.profile() as profile:
        agree(session, LOOKUP, {"ids": np.arange(5)})
    assert any(x.kind == "kernel" for x in profile.events)
