"""Custom ops, a graph compiler and a profiler in Python, through the host."""

import contextlib
import os
import signal
import time

import numpy as np
import pytest
from plugin.graph_plugin import GraphPlugin, NumPyCompiler, TimedDevice

import device_sdk
import framework_core as fc
from device_sdk import plugin as sdk
from device_sdk.profiler import profile
from framework_core.graph import freeze

A = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def place(create, tmp_path, monkeypatch):
    """Puts A on the device of a variant of the plugin."""
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path))

    def place(**members):
        return fc.asarray(A, device=create(type("Variant", (GraphPlugin,), members)).device())

    return place


def compiler(**members):
    return type("Variant", (NumPyCompiler,), members)()


def watching(graphs, **members):
    def compile_graph(self, device, graph, compilation):
        graphs.append(graph)
        return NumPyCompiler.compile(self, device, graph, compilation)

    return compiler(compile=compile_graph, **members)


def raising(error):
    def vendor_function(*arguments):
        raise error

    return vendor_function


def test_a_graph_has_its_views_constants_and_patterns(place):
    graphs = []
    x = place(compiler=watching(graphs))
    weight = fc.asarray(A + 1, device=x.device)
    freeze(weight)
    result = fc.to_static(lambda x: (x + x)[1:] * weight[1:])(x)
    np.testing.assert_array_equal(result.numpy(), (2 * A * (A + 1))[1:])

    (graph,) = graphs
    scaled, product = graph.nodes
    assert (scaled.call.op, scaled.call.attributes) == ("graphs.scaled", {"factor": 2.0})
    assert (product.inputs[0], product.offsets) == (scaled.outputs[0], (16, 0))
    assert (graph.results, graph.aliases) == (product.outputs, (None,))
    assert graph.constants[scaled.inputs[0]] is None
    constant = graph.constants[product.inputs[1]]
    assert constant.memory[constant.offset :][:32].tobytes() == (A + 1)[1:].tobytes()


@pytest.mark.parametrize("limit", [{"views": False}, {"max_nodes": 1}, {"max_operands": 1}])
def test_a_compilers_limits_reach_the_host(place, limit):
    graphs = []
    x = place(compiler=watching(graphs, **limit))
    result = fc.to_static(lambda x: (x * x)[1:] + x[1:])(x)
    np.testing.assert_array_equal(result.numpy(), (A * A + A)[1:])
    assert [len(graph.nodes) for graph in graphs] == [1, 1]


def test_a_stored_binary_spares_the_next_compilation(place):
    graphs = []
    for _ in range(2):
        x = place(compiler=watching(graphs))
        np.testing.assert_array_equal((x * x).numpy(), A * A)
    assert len(graphs) == 1


@pytest.mark.parametrize("swallows", [False, True])
def test_ctrl_c_cancels_a_compilation_even_if_the_compiler_ignores_it(place, swallows):
    released, kept = [], []

    def endless(self, device, graph, compilation):
        kept.append(compilation)
        os.kill(os.getpid(), signal.SIGINT)
        with contextlib.suppress(*[KeyboardInterrupt] * swallows):
            for _ in range(3000):
                compilation.progress(0.5)
                time.sleep(0.01)
        return sdk.Executable(len, release=lambda: released.append(True))

    x = place(compiler=compiler(compile=endless))
    with pytest.raises(KeyboardInterrupt):
        x * x
    assert released == [True] * swallows
    kept[0].store(b"too late, and harmless")


@pytest.mark.parametrize("method", ["claim", "compile"])
@pytest.mark.parametrize(
    ("function", "caught", "message"),
    [
        (raising(KeyError("oops")), device_sdk.DeviceError, "KeyError: 'oops'"),
        (raising(KeyboardInterrupt()), KeyboardInterrupt, None),
        (raising(device_sdk.UnsupportedError("oops")), device_sdk.UnsupportedError, "oops"),
        (lambda *_: False, device_sdk.DeviceError, "must return"),
        (lambda *_: None, device_sdk.DeviceError, "must return"),
    ],
)
def test_a_failure_in_a_compiler_is_no_success(place, method, function, caught, message):
    x = place(compiler=compiler(**{method: function}))
    with pytest.raises(caught, match=message):
        x * x


def call(place, signature, *others, **fields):
    x = place(ops=[sdk.Op("graphs.own", signature, **fields)], patterns=())
    with fc.fallback("allow"):
        return fc.custom_op("graphs.own")(x, *others)


def test_infer_and_reference_see_the_call_and_give_several_outputs(place):
    seen = []

    def infer(call, results):
        seen.append((call.inputs[0].shape, call.inputs[1], call.attributes, results))
        return [sdk.ResultType(results[0].dtype, (3, 2)), results[1]]

    def reference(x, bias, step):
        seen.append((x.dtype, bias))
        return x[:, ::step], x.argmax(1)

    signature = "x[m, n], bias[n]?, step=2 -> some[m, ?], best[m]: int64"
    some, best = call(place, signature, infer=infer, reference=reference)
    assert (some.tolist(), best.tolist()) == (A[:, ::2].tolist(), [3, 3, 3])
    given = (sdk.ResultType(A.dtype, (3, -1)), sdk.ResultType(np.dtype("int64"), (3,)))
    assert (seen[0], seen[-1]) == (((3, 4), None, {"step": 2}, given), (np.float64, None))


def test_a_decomposition_runs_on_the_device(place):
    result = call(place, "x -> out", decomposition="multiply(x, x)")
    assert (result.tolist(), result.device.fallback_counts()) == ((A * A).tolist(), {})


@pytest.mark.parametrize(
    ("fields", "caught", "message"),
    [
        ({"reference": lambda x: None}, device_sdk.Error, "must return 1 arrays"),
        ({"reference": lambda x: x[0]}, device_sdk.Error, r"returned shape \(4,\)"),
        ({"reference": raising(KeyError("oops"))}, device_sdk.Error, "oops"),
        ({"reference": raising(KeyboardInterrupt())}, KeyboardInterrupt, None),
        ({"infer": lambda *_: None}, device_sdk.Error, "must be a list of ResultType"),
        ({"infer": lambda *_: []}, device_sdk.Error, "0 types for 1 outputs"),
        ({"infer": raising(device_sdk.InvalidArgumentError("oops"))}, ValueError, "oops"),
        ({"infer": raising(KeyboardInterrupt())}, KeyboardInterrupt, None),
    ],
)
def test_a_failure_in_an_ops_function_is_no_success(place, fields, caught, message):
    with pytest.raises(caught, match=message):
        call(place, "x -> out", **{"reference": abs} | fields)


def test_a_profile_has_the_devices_records(place):
    class Annotating(TimedDevice):
        def collect_records(self):
            records, dropped = super().collect_records()
            now = self.read_clock()
            own = sdk.TraceRecord(sdk.TraceKind.COUNTER, now, now, name="°C", value=61.5)
            return [*records, own], dropped + 3

    x = place(device_class=Annotating)
    with profile(x.device) as profiled:
        (x * x).numpy()
    assert {("kernel", "graph(multiply)"), ("counter", "°C")} <= {
        (event.kind, event.name) for event in profiled.events
    }
    assert profiled.dropped >= 3


@pytest.mark.parametrize("answer", [None, [], ([len], 0)])
def test_a_wrong_answer_to_collect_is_named(place, answer):
    x = place(device_class=type("Variant", (TimedDevice,), {"collect_records": lambda _: answer}))
    with profile(x.device) as profiled:
        x * x
    assert "collect_records must" in profiled.devices[0].note
