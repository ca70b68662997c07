"""The host's side of the graph extension."""

import _thread
import io
import sys
import time

import numpy as np
import pytest
from support.interpreter import Interpreter

import device_sdk as sdk
import framework_core as fc
from device_sdk.compiler import binary_cache, compilation
from device_sdk.ops import CATALOGUE
from device_sdk.plugin import Executable
from framework_core.graph import freeze

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def names(compiler):
    return [
        [node.call.op.removeprefix("dsdk.") for node in graph.nodes] for graph in compiler.graphs
    ]


def run(function, device, values=X):
    result = fc.to_static(lambda x: function(fc, x))(fc.asarray(values, device=device))
    np.testing.assert_allclose(result.numpy(), function(np, values), rtol=1e-5, atol=1e-6)


def chain(xp, x):
    return xp.cos(xp.sin(xp.exp(x) + x))


def without(*ops):
    return lambda call: None if call.op.removeprefix("dsdk.") in ops else 0


def test_an_unclaimed_node_between_claimed_ones_splits_them(open_device):
    compiler = Interpreter(without("sin"))
    run(lambda xp, x: xp.sin(y := xp.exp(x) + 1) * y - x, open_device(compiler, kernels=["sin"]))
    assert names(compiler) == [["exp", "add"], ["multiply", "subtract"]]


def test_an_independent_node_does_not(open_device):
    compiler = Interpreter(without("sin"))
    run(lambda xp, x: xp.exp(x) * xp.sin(x), open_device(compiler, kernels=["sin"]))
    assert names(compiler) == [["exp", "multiply"]]


def test_what_nothing_takes_runs_on_the_host_with_the_compilers_reason(open_device):
    device = open_device(Interpreter(without("sin")))
    with pytest.raises(sdk.UnsupportedError, match=r'sin.*"not this one"'):
        run(chain, device)
    with sdk.fallback("allow"):
        run(chain, device)
    assert device.fallback_counts() == {"sin": 1}


def test_an_op_that_stands_alone_prefers_a_kernel(open_device):
    compiler = Interpreter()
    device = open_device(compiler, kernels=["exp"])
    run(lambda xp, x: xp.exp(x), device)
    np.testing.assert_allclose(
        fc.sin(fc.exp(fc.asarray(X, device=device))).numpy(), np.sin(np.exp(X)), 1e-5
    )
    assert names(compiler) == [["sin"]]


def test_a_graph_that_is_declined_is_tried_in_smaller_parts(open_device):
    class Picky(Interpreter):
        def compile(self, device, graph, compilation):
            if any(node.call.op == "dsdk.cos" for node in graph.nodes):
                raise sdk.UnsupportedError("out of tiles")
            return super().compile(device, graph, compilation)

    compiler = Picky()
    run(chain, open_device(compiler, kernels=["cos"]))
    assert names(compiler) == [["exp", "add"], ["sin"]]
    with pytest.raises(sdk.UnsupportedError, match=r'cos.*"out of tiles"'):
        run(chain, open_device(Picky()))


def test_a_partition_may_have_hundreds_of_operands(open_device):
    compiler = Interpreter()
    device = open_device(compiler)
    terms = [fc.asarray(X * n, device=device) for n in range(200)]
    np.testing.assert_allclose(fc.to_static(sum)(terms).numpy(), X * 19900, rtol=1e-5)
    assert [len(graph.inputs) for graph in compiler.graphs] == [201]


def test_an_update_in_place_is_declared(open_device):
    compiler = Interpreter()
    x = fc.asarray(X, device=open_device(compiler))
    fc.to_static(lambda x: x.__isub__(x * 0.25))(x)
    np.testing.assert_allclose(x.numpy(), X * 0.75)
    assert [graph.aliases for graph in compiler.graphs] == [(0,)]


def test_a_constant_has_one_id_in_graphs_of_all_shapes(open_device):
    compiler = Interpreter()
    device = open_device(compiler)
    w, other = (fc.asarray(X.T @ X, device=device) for _ in range(2))
    freeze(w, other)
    f = fc.to_static(lambda x: x @ w @ w.T @ other)
    for rows in (3, 2):
        result = f(fc.asarray(X[:rows], device=device))
        np.testing.assert_allclose(
            result.numpy(), X[:rows] @ np.linalg.matrix_power(X.T @ X, 3), 1e-4, 1e-4
        )
    first, second = ([c and c.id for c in graph.constants] for graph in compiler.graphs)
    assert first == second
    assert first[0] is None
    assert len(set(first[1:])) == 3


class Storing(Interpreter):
    loads = 0

    def compile(self, device, graph, compilation):
        compilation.store(b"binary")
        return super().compile(device, graph, compilation)

    def load(self, device, graph, binary):
        assert binary == b"binary"
        self.loads += 1
        return Executable(lambda on: self.launch(graph, on))


def test_a_binary_is_loaded_only_for_the_same_graph_constants_and_version(open_device, tmp_path):
    def is_loaded(values=X, weight=X[0], version="1"):
        compiler = Storing()
        device = open_device(compiler, version=version)
        w = fc.asarray(weight, device=device)
        freeze(w)
        run(lambda xp, x: xp.exp(x) * (w if xp is fc else weight), device, values)
        assert compiler.loads + len(compiler.graphs) == 1
        return compiler.loads

    assert [is_loaded(), is_loaded(), is_loaded(X + 1)] == [0, 1, 1]
    assert [is_loaded(X[:2]), is_loaded(weight=X[1]), is_loaded(version="2")] == [0, 0, 0]
    for file in (tmp_path / "compiled-graphs" / "interpreter").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert [is_loaded(), is_loaded()] == [0, 1]


def test_a_binary_under_anothers_name_reads_as_absent(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path))
    binary_cache.write("acme", "a", b"code")
    assert binary_cache.read("acme", "a") == b"code"
    (file,) = tmp_path.rglob("a")
    file.rename(file.with_name("b"))
    assert binary_cache.read("acme", "b") is None


def test_the_cache_is_bounded_and_may_be_unwritable(open_device, tmp_path, monkeypatch):
    monkeypatch.setattr(binary_cache, "MAX_BYTES", 100)
    device = open_device(Storing())
    for rows in (1, 2, 3):
        run(chain, device, X[:rows])
    assert len(list((tmp_path / "compiled-graphs" / "interpreter").iterdir())) == 2
    (tmp_path / "file").touch()
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path / "file"))
    run(chain, open_device(Storing()))


def test_ctrl_c_cancels_a_compilation_and_the_next_call_compiles_again(open_device):
    class Slow(Interpreter):
        cancelled = False

        def compile(self, device, graph, compilation):
            if not self.cancelled:
                _thread.interrupt_main()
                try:
                    for _ in range(3000):
                        compilation.progress(0.5)
                        time.sleep(0.01)
                except KeyboardInterrupt:
                    self.cancelled = True
                    raise
            return super().compile(device, graph, compilation)

    compiler = Slow()
    f, x = fc.to_static(lambda x: chain(fc, x)), fc.asarray(X, device=open_device(compiler))
    with pytest.raises(KeyboardInterrupt):
        f(x)
    assert compiler.cancelled
    np.testing.assert_allclose(f(x).numpy(), chain(np, X), rtol=1e-5)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_a_bar_on_a_terminal(open_device, monkeypatch, is_terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    class Slow(Interpreter):
        def compile(self, device, graph, compilation):
            compilation.progress(0.4)
            for _ in range(3000 if is_terminal else 20):
                time.sleep(0.01 * ("40%" not in screen.getvalue()))
            return super().compile(device, graph, compilation)

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(compilation, "PROGRESS_DELAY", 0.01)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    run(chain, open_device(Slow()))
    shown = screen.getvalue()
    assert (
        ("interpreter:0: compiling 4 nodes" in shown and "40%" in shown)
        if is_terminal
        else not shown
    )


def test_validation_guards_a_partition(open_device, monkeypatch):
    class Lazy(Interpreter):
        def launch(self, graph, on):
            pass

    monkeypatch.setenv("DEVICE_SDK_VALIDATE", "1")
    run(chain, open_device(Interpreter()))
    with pytest.raises(
        sdk.DeviceError, match=r"graph\(exp, add, sin, cos\).* did not write output 0"
    ):
        run(chain, open_device(Lazy(), kernels=CATALOGUE))
