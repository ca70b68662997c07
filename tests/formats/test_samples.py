"""Files that version 1.0 wrote still open, and what we write keeps its keys."""

import json
import zipfile

import numpy as np
import pytest
from formats import making
from formats.making import IMAGES, PLUGIN, SAMPLES, waves
from support import SAMPLED

import device_sdk as sdk
import framework_core as fc
from device_sdk import conformance
from device_sdk._native import Layout
from device_sdk.conformance import cases, config
from device_sdk.conformance.harness.waivers import Waiver
from device_sdk.ops import CATALOGUE
from device_sdk.verify import replay, replay_file
from device_sdk.verify.subgraph import Subgraph
from framework_core import io

NEWER = "has version 2, and this SDK reads 1: upgrade"


def state_of(parts):
    return {
        f"{prefix}.{name}": np.array(x)
        for prefix, part in parts.items()
        for name, x in part.state_dict().items()
    }


def assert_holds(state, expected, atol=0.0):
    for name, x in expected.items():
        if x.dtype.kind == "f":
            np.testing.assert_allclose(state[name], x, rtol=0, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(state[name], x, err_msg=name, strict=True)


def test_training_resumes_to_where_the_run_that_saved_it_went_on():
    parts = making.training(seed=1)
    io.load(SAMPLES / "training.safetensors", **parts)
    assert (parts["loader"].epoch, parts["loader"].position) == (1, 4)
    assert (parts["scaler"].factor, parts["scaler"].good_steps) == (2**9, 1)
    assert parts["adam"].learning_rate == pytest.approx(0.02 * 0.9**4)
    assert_holds(state_of(parts), io.read(SAMPLES / "training.safetensors")[0])
    making.train(4, **parts)
    assert_holds(state_of(parts), io.read(SAMPLES / "training-later.safetensors")[0], atol=1e-4)


def test_quantized_models_give_the_results_that_they_gave():
    parts = making.quantized(seed=1)
    io.load(SAMPLES / "quantised.safetensors", **parts)
    results = {name: model(fc.asarray(IMAGES)).detach().numpy() for name, model in parts.items()}
    assert_holds(results, io.read(SAMPLES / "quantised-results.safetensors")[0], atol=1e-5)


def test_what_two_ranks_saved_is_the_state_of_the_plain_model():
    loaded, plain = making.perceptron(), making.perceptron()
    io.load(SAMPLES / "sharded.safetensors", **loaded)
    making.descend(**plain)
    assert_holds(state_of(loaded), state_of(plain), atol=1e-5)
    gradient = np.outer(waves(2, 5).sum(0), waves(4, 3).sum(0))
    assert_holds(state_of(loaded), {"model.0.weight": waves(5, 3) - 0.1 * gradient}, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.skipif(SAMPLED, reason="the sample leaves it out")
def test_what_two_ranks_saved_resumes_on_three(tmp_path):
    statements = """
io.load(making.SAMPLES / "sharded.safetensors", **parts)
making.descend(**parts)
io.save(sys.argv[1], **parts)
"""
    making.on_ranks(3, statements, tmp_path / "next")
    plain = making.perceptron()
    for _ in range(2):
        making.descend(**plain)
    assert_holds(io.read(tmp_path / "next")[0], state_of(plain), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("adam.learning_rate", np.nan),
        ("sgd.learning_rate", -1),
        ("adam.head.bias.steps", -1),
        ("scaler.factor", 0),
        ("loader.epoch", 2**64 - 1),
    ],
)
def test_an_impossible_number_is_named_before_anything_changes(tmp_path, name, value):
    tensors, metadata = io.read(SAMPLES / "training.safetensors")
    tensors[name][...] = value
    io.write(tmp_path / "a", tensors, metadata)
    parts = making.training(seed=1)
    before = state_of(parts)
    with pytest.raises(io.CheckpointError, match=f"'{name.partition('.')[2]}' cannot be"):
        io.load(tmp_path / "a", **parts)
    assert_holds(state_of(parts), before)


def test_a_replay_holds_its_calls_and_computes_them():
    calls, inputs = replay_file.load(SAMPLES / "partition.replay", CATALOGUE.__getitem__)
    assert calls == making.partition()[0]
    total, normed = replay.launch(sdk.get_device("custom_cpu"), calls, inputs)
    x = np.maximum(waves(2, 3) * 0.5 @ waves(3, 3), 0)
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.25)
    np.testing.assert_allclose(normed, x, atol=1e-5)
    np.testing.assert_allclose(total[:, 0], np.exp(x)[:, 1:].sum(1) / np.exp(x).sum(1), atol=1e-5)


@pytest.mark.heavy
def test_a_replay_shows_a_wrong_element_that_the_arrays_dump_leaves_out(tmp_path):
    op, x = CATALOGUE["negative"], np.arange(1200, dtype=np.float32).reshape(30, 40) + 0.5
    calls = Subgraph.of_call(op, op.signature([Layout(x.dtype, x.shape)], {}), compiled=False)
    replay_file.save(tmp_path / "a", calls, [x])
    (failure,) = conformance.check(str(PLUGIN), replay=tmp_path / "a").to_json()["failures"]
    text = "\n".join(failure["details"])
    assert "within [15:16, 0:1]:\n  [15, 0] is 600.5, expected -600.5; %0 is 600.5" in text


def test_a_configuration_has_its_entries_with_or_without_a_version():
    text = config.read(SAMPLES / "conformance.toml", {"ram.twice": ["float32"]})
    expected = config.Config(
        "memory",
        (
            Waiver(op="abs", dtypes=("float16", "float32"), reason="Erratum 7."),
            Waiver(case="negative/float32/3", reason="Long rows overflow a counter."),
            Waiver(case="memory/fill", reason="Odd lengths are rounded up."),
        ),
        (Waiver(op="ram.twice", factor=4, ulps=2.5, reason="The adder truncates."),),
    )
    assert config.parse(text) == config.parse(text.replace("version = 1", "")) == expected
    with pytest.raises(sdk.InvalidArgumentError, match=r"wider_bound 1: unknown op 'ram\.twice'"):
        config.parse(text, {})


def test_a_later_version_is_refused_as_such_whatever_else_it_holds(tmp_path):
    with pytest.raises(sdk.InvalidArgumentError, match=NEWER):
        config.parse('novelty = true\nversion = 2\nlevel = "new"')
    io.write(tmp_path / "a", {"novelty": waves(1)}, {"framework_core.checkpoint": "2"})
    with pytest.raises(io.CheckpointError, match=NEWER):
        io.load(tmp_path / "a", **making.perceptron())
    with zipfile.ZipFile(tmp_path / "b", "w") as archive:
        archive.writestr("replay.json", '{"format": "device-sdk replay", "version": 2}')
    with pytest.raises(sdk.InvalidArgumentError, match=NEWER):
        replay_file.load(tmp_path / "b", CATALOGUE.__getitem__)


@pytest.mark.parametrize("version", ["0", "true", "1.0", '"1"'])
def test_a_version_is_a_whole_number(version):
    hint = ", without quotes" * ('"' in version)
    with pytest.raises(sdk.InvalidArgumentError, match=f"whole number, such as 1{hint}$"):
        config.parse(f"version = {version}")


def test_no_case_id_is_lost_or_changes_its_meaning():
    kept, today = json.loads((SAMPLES / "case-ids.json").read_text()), making.case_ids()
    assert today["variants"][: len(kept["variants"])] == kept["variants"]
    for area, names in kept["areas"].items():
        for name in names.split():
            cases.check_case(f"{area}/{name}", {})
    for op, names in kept["ops"].items():
        assert set(names.split()) <= set(today["ops"][op].split()), op


def lost(kept, today, path=""):
    """Where `today` lacks a key of `kept`, or has another type. Null stands for any type."""
    if kept is None:
        return []
    if type(kept) is not type(today):
        return [f"{path} is no {type(kept).__name__}"]
    if isinstance(kept, dict):
        missing = [f"{path}/{key} is missing" for key in kept.keys() - today.keys()]
        both = kept.keys() & today.keys()
        return missing + [x for key in both for x in lost(kept[key], today[key], f"{path}/{key}")]
    if isinstance(kept, list):  # each entry needs one that is like it
        nearest = (
            min((lost(old, new, f"{path}[]") for new in today), key=len, default=[f"{path} is []"])
            for old in kept
        )
        return [x for problems in nearest for x in problems]
    return []


@pytest.mark.parametrize(
    ("today", "problems"),
    [
        ({"a": [{"b": 2, "new": 1}], "c": 3}, []),
        ({"a": [{"b": 2.0}], "c": None}, ["/a[]/b is no int"]),
        ({"a": []}, ["/c is missing", "/a is []"]),
    ],
)
def test_a_lost_key_or_type_is_noticed(today, problems):
    assert lost({"a": [{"b": 1}], "c": None}, today) == problems


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["check", "list", "coverage", "bench"])
def test_a_report_still_has_every_key_of_its_sample(name, tmp_path):
    kept, today = json.loads((SAMPLES / f"{name}.json").read_text()), making.report(name, tmp_path)
    assert kept["schema"] == today["schema"] == 1
    assert lost(kept, today) == []
