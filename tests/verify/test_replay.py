"""Replay files: a launch is recorded, judged, saved, and run again by `check --replay`."""

import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import building, device_sdk
from support.faults import FAULTS

import device_sdk as sdk
from device_sdk import conformance
from device_sdk._native import Array
from device_sdk.compiler import planner
from device_sdk.ops import CATALOGUE
from device_sdk.ops.sampling import Draw
from device_sdk.ops.values import Scalar
from device_sdk.runtime import transfer
from device_sdk.verify import propagation, replay, replay_file
from device_sdk.verify.compare import NumericProfile
from device_sdk.verify.subgraph import Subgraph

X = np.array([[1.5, np.nan, -2], [0.25, 3, -1]], np.float32)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    names = ("relu compares the wrong way", "zero stride taken as one")
    edits = {old: new for f in FAULTS if f.name in names for old, new in f.edits.items()}
    return building.build_specimen(tmp_path_factory.mktemp("faulty"), edits)


def recorded(device, arguments, build, captured=False):
    """Runs a program of one step. Returns the step's calls, its inputs and the finding."""
    builder = planner.Builder(device, arguments, captured=captured)
    builder.origin = "node 7 (Relu)"
    plan = builder.finish([build(builder, *builder.arguments)])
    (step,) = plan.steps
    scalars = [np.float32(number).tobytes() for _, _, number in builder.scalars]
    given = [
        x and (scalars[x.cell] if x.is_scalar else arguments[x.slot]._view(x.layout, x.offset))
        for x in step.inputs
    ]
    result = plan.program.run(device, *arguments)
    calls, inputs = replay.record(step, [*given, result])
    return (
        calls,
        inputs,
        propagation.judge(calls, inputs, [transfer.read(result)], NumericProfile()),
    )


def emit(builder, name, *operands, **keywords):
    return builder.emit(CATALOGUE[name], operands, keywords)[0]


def chain(b, x, w):
    scaled = emit(b, "multiply", emit(b, "tanh", x), Scalar(float, -1, 0.5))
    shifted = emit(b, "add", emit(b, "relu", scaled), w)
    return emit(b, "layer_norm", shifted.permute((1, 0))[1:], epsilon=0.25)


def partition(device):
    x, w = (transfer.from_host(Array, device, values) for values in (X, np.ones_like(X)))
    w._freeze()
    return recorded(device, [x, w], chain, captured=True)


@pytest.fixture
def saved(spy, specimen, tmp_path):
    """A file with a sound partition."""
    calls, inputs, finding = partition(spy(specimen).create(compiler="too").device())
    assert finding is None
    replay_file.save(tmp_path / "saved.zip", calls, inputs)
    return tmp_path / "saved.zip", calls, inputs


def test_a_kernels_call_fails_as_it_did_and_passes_once_mended(spy, faulty, specimen, tmp_path):
    device = spy(faulty).create().device()
    arguments = [transfer.from_host(Array, device, values) for values in (X, X[1])]
    calls, inputs, finding = recorded(device, arguments, lambda b, x, y: emit(b, "add", x, y))
    assert finding.node.op.name == "add"
    path = tmp_path / "a call.zip"
    replay_file.save(path, calls, inputs)
    printed = device_sdk("check", faulty, "--replay", path, status=1).stdout
    for text in ("add(float32[2,3], float32[2,3])", "from node 7 (Relu)", "strides are ignored"):
        assert text in printed
    assert f"--replay '{path}'" in printed
    assert conformance.check(str(specimen), replay=path).passed == 1


def test_a_partition_is_narrowed_to_the_node_that_is_wrong(spy, faulty, tmp_path):
    device = spy(faulty).create(compiler="too").device()
    calls, inputs, finding = partition(device)
    assert (len(calls.nodes), finding.node.op.name) == (5, "layer_norm")
    _, narrowed = replay.narrow(device, replay.Snapshot(calls, inputs), NumericProfile())
    assert narrowed.node.op.name == "relu"
    replay_file.save(tmp_path / "graph.zip", calls, inputs)
    report = conformance.check(str(faulty), replay=tmp_path / "graph.zip", options=device.options)
    (failure,) = report.to_json()["failures"]
    assert failure["message"].startswith("relu(float32[2,2])")
    assert failure["fault"] == "NaN is dropped"


def test_a_file_holds_the_calls_exactly_and_runs_on_another_plugin(saved):
    path, calls, inputs = saved
    loaded, values = replay_file.load(path, CATALOGUE.__getitem__)
    assert loaded == calls
    assert [(x.scalar, x.constant) for x in loaded.inputs] == [(0, 0), (1, 0), (0, 1)]
    assert loaded.nodes[-1].inputs[0].offset == 4
    for ours, theirs in zip(values, inputs, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert conformance.check("custom_cpu", replay=path).passed == 1


def test_an_output_in_place_of_an_input_is_recorded(spy, specimen):
    device = spy(specimen).create().device()
    x = transfer.from_host(Array, device, X)
    (step,) = planner.plan(CATALOGUE["add"], device, [x, x], [x], {}).steps
    calls, inputs = replay.record(step, [x, x, x])
    assert (len(inputs), calls.outputs[0].alias) == (1, 0)


def rewritten(path, change):
    """A copy of the file, after `change(manifest, members)`."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("replay.json"))
    change(manifest, members)
    with zipfile.ZipFile(path.with_name("changed.zip"), "w") as archive:
        for name, data in {"replay.json": json.dumps(manifest), **members}.items():
            archive.writestr(name, data)
    return path.with_name("changed.zip")


def one_call(path, op, dtype):
    drawn = op.sample(Draw([0], "small", "plain"), dtype)
    operands = [np.asarray(x) if isinstance(x, np.generic) else x for x in drawn.operands]
    signature, values = op.lower(operands, drawn.keywords)
    calls = Subgraph.of_call(op, signature, compiled=False)
    replay_file.save(path, calls, [x for x in values if x is not None])
    return calls


def test_a_call_of_each_op_is_read_back(tmp_path):
    for op in CATALOGUE.values():
        for dtype in {op.dtypes[0], op.dtypes[-1]}:
            calls = one_call(tmp_path / "call", op, dtype)
            assert replay_file.load(tmp_path / "call", CATALOGUE.__getitem__)[0] == calls


def test_an_attribute_that_no_host_would_pass_is_refused(tmp_path):
    one_call(tmp_path / "call", CATALOGUE["softmax"], np.dtype("float32"))
    path = rewritten(tmp_path / "call", lambda m, _: m["nodes"][0]["attributes"].update(axis=-1))
    with pytest.raises(sdk.InvalidArgumentError, match="cannot have axis=-1"):
        replay_file.load(path, CATALOGUE.__getitem__)


def test_a_method_of_compression_that_may_expand_without_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("replay.json", "{}")
    with pytest.raises(sdk.InvalidArgumentError, match="neither stored nor deflated"):
        replay_file.load(tmp_path / "a", CATALOGUE.__getitem__)


def test_a_wrong_file_is_explained(saved):
    def huge(manifest, members):
        manifest["inputs"][1]["layout"]["shape"] = [2**20, 2**20]
        manifest["nodes"].clear()

    changes = {
        "version 2, and this SDK reads 1": lambda m, _: m.update(version=2),
        "it has no inputs/0": lambda _, members: members.pop("inputs/0"),
        "inputs/0 has 3 bytes, and must have 24": lambda _, x: x.update({"inputs/0": b"abc"}),
        "read before it is defined": lambda m, _: m["nodes"].reverse(),
        "impossible view": lambda m, _: m["nodes"][-1]["inputs"][0].update(offset=8),
        "results of other shapes": lambda m, _: m["nodes"][-1]["outputs"][0].update(shape=[1, 2]),
        "has version 1, not 9": lambda m, _: m["nodes"][0].update(version=9),
        "limit is 4": huge,
        "version must be a whole number": lambda m, _: m.pop("version"),
        "tanh has other attributes": lambda m, _: m["nodes"][0]["attributes"].update(axis=0),
    }
    for message, change in changes.items():
        with pytest.raises(sdk.InvalidArgumentError, match=f"changed.zip: .*{message}"):
            replay_file.load(rewritten(saved[0], change), CATALOGUE.__getitem__)


def test_a_file_that_cannot_be_replayed_is_wrong_usage(saved):
    path = rewritten(saved[0], lambda m, _: m["nodes"][0].update(op="acme.swish"))
    assert (
        "no op 'acme.swish'" in device_sdk("check", "custom_cpu", "--replay", path, status=2).stderr
    )
    with pytest.raises(sdk.InvalidArgumentError, match="No such file"):
        replay_file.load(path.with_name("absent.zip"), CATALOGUE.__getitem__)
    with pytest.raises(sdk.InvalidArgumentError, match="runs alone"):
        conformance.check("custom_cpu", replay=path, ops=["add"])


def test_calls_past_the_limit_are_not_saved(saved, monkeypatch):
    path, calls, inputs = saved
    monkeypatch.setattr(replay_file, "MAX_BYTES", 100)
    with pytest.raises(sdk.InvalidArgumentError, match="limit"):
        replay_file.save(path.with_name("large.zip"), calls, inputs)
    assert not path.with_name("large.zip").exists()


def test_any_damage_gives_a_clear_error_or_valid_calls(saved):
    path, whole = saved[0].with_name("damaged.zip"), saved[0].read_bytes()
    find = sdk.get_device("custom_cpu")._plugin.op
    junk = st.sampled_from([None, True, -1, 0, 1, 3, 2**70, 0.5, "", "x", [], [2], {}, [[]]])

    def spoil(entry, data):
        key = data.draw(
            st.sampled_from(list(entry) if isinstance(entry, dict) else range(len(entry)))
        )
        if entry[key] and isinstance(entry[key], dict | list) and data.draw(st.integers(0, 7)):
            spoil(entry[key], data)
        else:
            entry[key] = data.draw(junk)

    @given(st.integers(0, len(whole) - 1), st.integers(1, 255), st.data())
    def attempt(position, flip, data):
        flipped = bytes([whole[position] ^ flip])
        for content in (whole[:position], whole[:position] + flipped + whole[position + 1 :]):
            path.write_bytes(content)
            try:
                assert replay_file.load(path, find)[0] == saved[1]
            except sdk.InvalidArgumentError as error:
                assert str(error).startswith(f"{path}: ")  # noqa: PT017 - either outcome is right
        edited = rewritten(saved[0], lambda manifest, _: spoil(manifest, data))
        try:
            assert replay_file.load(edited, find)[0].nodes
        except sdk.InvalidArgumentError as error:
            assert str(error).startswith(f"{edited}: ")  # noqa: PT017

    attempt()
