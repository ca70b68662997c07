"""EPContext models."""

import itertools
import json
import re
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from sessions import SIMULATED, agree, bridge, errors, options, whole, with_weights
from support import ROOT, models, python
from support.models import parsed
from support.nodes import floats

import device_sdk as sdk

MODEL = with_weights(
    parsed("(float[2, 40] x) => (float[2, 40] y) { a = MatMul(x, w) y = Tanh(a) }"),
    w=floats(40, 40),
)
X = {"x": floats(2, 40)}


@pytest.fixture
def work(tmp_path, monkeypatch):
    """Gives what the compiler has done since the last call, and empties the cache on disk."""
    log, numbers = tmp_path / "log", itertools.count()
    monkeypatch.setenv("SIMULATED_LOG", str(log))

    def done():
        monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path / f"cache{next(numbers)}"))
        events = set(log.read_text().split()) if log.exists() else set()
        log.unlink(missing_ok=True)
        return events

    done()
    return done


def save(model, folder, device=SIMULATED, embed=0, **provider_options):
    path = folder / "saved.onnx"
    entries = {"enable": 1, "file_path": path, "embed_mode": embed}
    given = options(**{f"ep.context_{key}": value for key, value in entries.items()})
    bridge.session(model, device, given, **provider_options)
    return path


@pytest.mark.parametrize("embed", [0, 1])
def test_a_saved_model_runs_without_compiling_wherever_it_is_moved(work, tmp_path, embed):
    (folder := tmp_path / "made").mkdir()
    path = save(MODEL, folder, embed=embed)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["EPContext"]
    assert (work(), len([*folder.iterdir()])) == ({"compile"}, 2 - embed)
    agree(whole(folder.rename(tmp_path / "moved") / path.name, SIMULATED), MODEL, X)
    assert work() == {"load"}


@pytest.mark.parametrize("embed", [False, True])
def test_onnx_runtimes_model_compiler_saves_one(work, tmp_path, embed):
    given, provider = options(), bridge.register(SIMULATED)
    given.add_provider_for_devices(
        [x for x in ort.get_ep_devices() if x.ep_name == provider][:1], {}
    )
    ort.ModelCompiler(given, MODEL.SerializeToString(), embed).compile_to_file(tmp_path / "m.onnx")
    work()
    agree(whole(tmp_path / "m.onnx", SIMULATED), MODEL, X)
    assert work() == {"load"}


@pytest.mark.parametrize(
    ("change", "expected"), [("", "load"), ("driver", "compile"), ("code", "compile")]
)
def test_another_installation_loads_it_unless_it_differs(work, tmp_path, change, expected):
    path, plugin = save(MODEL, tmp_path), shutil.copy(SIMULATED, tmp_path)
    with open(plugin, "a") as file:  # noqa: PTH123
        file.write("# rebuilt\n" * (change == "code"))
    work()
    source = """
import sys, numpy
from framework_core.bridges.onnxruntime import session
print(session(*sys.argv[1:]).run(None, {"x": numpy.ones((2, 40), "f4")})[0].tolist())"""
    env = {"PYTHONPATH": ROOT / "tests", "SIMULATED_DRIVER": "2" if change == "driver" else "1"}
    done = python(source, path, plugin, env=env)
    right = np.tanh(np.ones((2, 40)) @ floats(40, 40))
    np.testing.assert_allclose(json.loads(done.stdout), right, atol=1e-5)
    assert work() == {expected}
    which = {"": [], "driver": ["driver"], "code": ["build of the plugin"]}[change]
    assert re.findall("for another (.*), and is compiled again", done.stderr) == which


def test_other_options_compile_it_again_or_are_refused(work, tmp_path):
    path = save(MODEL, tmp_path)
    work()
    agree(whole(path, SIMULATED, lacks="sin"), MODEL, X)
    assert work() == {"compile"}
    entry = {"session.disable_model_compile": 1}
    agree(bridge.session(path, SIMULATED, options(**entry)), MODEL, X)
    with pytest.raises(
        errors.NotImplemented, match="another value of the option lacks, and session"
    ):
        bridge.session(path, SIMULATED, options(**entry), lacks="sin")


def test_another_plugin_refuses_it_and_leaves_it_to_its_maker(tmp_path):
    path = save(MODEL, tmp_path)
    with pytest.raises(errors.NotImplemented, match="simulated_ExecutionProvider"):
        bridge.session(path, "custom_cpu")
    providers = [bridge.register(x) for x in ("custom_cpu", SIMULATED)]
    agree(ort.InferenceSession(path, options(whole=True), providers), MODEL, X)


@pytest.mark.parametrize("symbolic", [0, 1])
def test_open_axes_are_compiled_for_all_extents_or_for_those_named(work, tmp_path, symbolic):
    model = models.tiny_encoder()
    extents = {} if symbolic else {"context_extents": "batch=1,length=5; batch=3,length=7"}
    path = save(model, tmp_path, symbolic=symbolic, **extents)
    work()
    session = whole(path, SIMULATED, symbolic=symbolic)
    for shape in ((1, 5), (3, 7)):
        agree(session, model, {"ids": np.ones(shape, np.int64)})
    assert work() == {"load"}
    agree(session, model, {"ids": np.ones((2, 4), np.int64)})
    assert work() == (set() if symbolic else {"compile"})


@pytest.mark.parametrize("lengths", [(17, 13, 11, 9), (9, 11, 13, 17), (5, 6, 19, 17, 9, 13, 11)])
def test_the_saved_lengths_need_no_compilation_in_any_order(work, tmp_path, lengths):
    model = parsed("""(float[batch, length] x) => (float[batch, length] y) {
        t = Tanh(x) s = Softmax(t) y = Mul(s, x) }""")
    saved = 9, 11, 13, 17
    extents = ";".join(f"batch=2,length={n}" for n in saved)
    session = whole(save(model, tmp_path, pads=1, context_extents=extents), SIMULATED, pads=1)
    for n in lengths:
        work()
        agree(session, model, {"x": floats(2, n)})
        assert ("compile" in work()) == (n not in saved)
    for n in (41, 42, 43, 44):  # other lengths still share a bucket
        work()
        agree(session, model, {"x": floats(2, n)})
    assert work() == set()


@pytest.mark.parametrize(
    ("shape", "extents", "advice"),
    [("n", "", True), ("n", "n=4", False), ("?", "", False), ("", "", False)],
)
def test_extents_are_advised_only_where_they_can_help(tmp_path, capfd, shape, extents, advice):
    model = parsed(f"""(float[{shape}] x) => (float[7] y) <int64[1] s = {{7}}> {{
        r = Reshape(x, s) y = Neg(r) }}""")
    given = options(**{"ep.context_enable": 1, "ep.context_file_path": tmp_path / "saved.onnx"})
    given.log_severity_level = 2
    bridge.session(model, SIMULATED, given, context_extents=extents)
    log = capfd.readouterr().err
    assert "is left to compile when it runs" in log
    assert ("context_extents" in log) == advice


@pytest.mark.parametrize(("text", "message"), [("bach=1", "Did you mean 'batch'"), ("4", "like")])
def test_bad_extents_are_refused(tmp_path, text, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        save(models.tiny_encoder(), tmp_path, context_extents=text)


def test_partitions_control_flow_and_an_overridable_initializer_survive(tmp_path):
    model = parsed("""(float[3, 3] x, bool c, float[3, 3] o) => (float[3, 3] y) {
        a = Mul(x, o) d = Det(a)
        b = If(c) <then_branch = t () => (float[3, 3] r) { r = Mul(w, d) },
            else_branch = e () => (float[3, 3] r) { r = Add(x, w) }>
        y = If(c) <then_branch = t () => (float[3, 3] s) { f = Det(b) s = Add(b, f) },
            else_branch = e () => (float[3, 3] s) { s = Neg(b) }> }""")
    with_weights(model, w=floats(3, 3), o=floats(3, 3, seed=1))
    with sdk.fallback("allow"):
        session = bridge.session(path := save(model, tmp_path, "custom_cpu"), "custom_cpu")
    assert [x.op_type for x in onnx.load(path).graph.node].count("EPContext") == 2
    for condition in (True, False):
        agree(session, model, {"x": floats(3, 3), "c": np.array(condition)}, 1e-4)


@pytest.mark.parametrize("inputs", ["", ", float[3, 3] w", ", float[3, 3] o"])
@pytest.mark.parametrize("outside", ["Abs(x)", "Mul(x, w)", "Mul(x, o)"])
def test_an_initializer_that_a_branch_on_the_cpu_reads_is_saved(tmp_path, inputs, outside):
    model = parsed(f"""(float[3, 3] x, bool c{inputs}) => (float[3, 3] y) {{ a = {outside}
        y = If(c) <then_branch = t () => (float[3, 3] r) {{ d = Det(a) r = Add(w, d) }},
            else_branch = e () => (float[3, 3] r) {{ r = Mul(a, w) }}> }}""")
    with_weights(model, w=floats(3, 3), o=floats(3, 3, seed=1))
    with sdk.fallback("allow"):
        session = bridge.session(save(model, tmp_path, "custom_cpu"), "custom_cpu")
    for condition in (True, False):
        agree(session, model, {"x": floats(3, 3, seed=2), "c": np.array(condition)}, 1e-4)


def test_saving_fails_if_there_would_be_no_file(tmp_path):
    model = parsed("""(float[3, 3] x, bool c) => (float[] y) {
        y = If(c) <then_branch = t () => (float[] r) { r = Det(x) },
            else_branch = e () => (float[] r) { r = Neg(x) }> }""")
    with pytest.raises(errors.NotImplemented, match=r"nothing to save.*If node.*Det"):
        save(model, tmp_path, "custom_cpu")


def test_a_damaged_missing_or_foreign_file_is_refused(tmp_path):
    path = save(MODEL, tmp_path, "custom_cpu")
    (file,) = tmp_path.glob("*.bin")
    with pytest.raises(errors.InvalidArgument, match="by its path"):
        whole(path.read_bytes())
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)
    with pytest.raises(errors.InvalidArgument, match="damaged"):
        whole(path)
    file.unlink()
    with pytest.raises(errors.InvalidArgument, match="there is no file"):
        whole(path)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("ep_cache_context", b"../other.bin", "leads out of the model's folder"),
        ("notes", b'{"version": 2}', "upgrade device-sdk"),
        ("notes", b"[", "damaged"),
    ],
)
def test_a_node_that_has_been_changed_is_refused(tmp_path, attribute, value, message):
    model = onnx.load(path := save(MODEL, tmp_path, "custom_cpu"))
    next(x for x in model.graph.node[0].attribute if x.name == attribute).s = value
    onnx.save(model, path)
    with pytest.raises(errors.InvalidArgument, match=message):
        whole(path)


def test_a_model_of_the_first_version_still_loads():
    agree(whole(ROOT / "tests" / "formats" / "v1" / "context.onnx"), MODEL, X)
