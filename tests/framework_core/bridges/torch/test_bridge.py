"""A process can register one device, so all that needs PyTorch runs in others."""

import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, SAMPLED, manual, python, run, scaffolds

import device_sdk as sdk
from framework_core.bridges.torch import backend, naming, register

HERE = Path(__file__).parent
CHECKS = HERE / "on_device"
#: The OpInfo entries that do not match the CPU, and why.
EXCEPTIONS = {
    **dict.fromkeys(
        ("sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"),
        ("raises", "a device holds no sparse tensors"),
    ),
    **dict.fromkeys(
        (
            "jiterator_unary",
            "jiterator_binary",
            "jiterator_4inputs_with_extra_args",
            "jiterator_binary_return_by_ref",
            "jiterator_2inputs_2outputs",
        ),
        ("unrun", "it is for CUDA alone, and fails on the CPU too"),
    ),
}


@given(st.lists(st.sampled_from("az_0123456789"), max_size=12))
def test_any_name_with_digits_gets_a_legal_alias(letters):
    name = "a" + "".join(letters)
    assert naming.checked(naming.spelled_out(name), ()).replace("_", "").isalpha()


@pytest.mark.parametrize("alias", ["acme2", "Acme", "a:b", "", "ipu", "opencl", "cuda"])
def test_an_alias_that_pytorch_cannot_use_is_refused(alias):
    with pytest.raises(sdk.InvalidArgumentError, match="PyTorch"):
        naming.checked(alias, ["cuda"])


def test_mistakes_before_registration_are_explained():
    with pytest.raises(sdk.PluginLoadError, match="custom_cpu"):
        register("custom_cpv")
    with pytest.raises(sdk.UnsupportedError, match="register before"):
        backend(None, [])


@pytest.mark.heavy
def test_a_slot_that_another_extension_has_taken_is_explained():
    source = """
import pytest, torch, device_sdk
from framework_core.bridges.torch import register
torch.utils.backend_registration._setup_privateuseone_for_python_backend()
with pytest.raises(device_sdk.UnsupportedError, match="another extension has taken"):
    register("custom_cpu")
"""
    python(source)


@pytest.mark.heavy
def test_a_library_with_a_digit_in_its_name_takes_the_one_slot(tmp_path):
    source = """
import sys, pytest, torch, device_sdk
from framework_core.bridges.torch import register
device = register(sys.argv[1])
assert device == register("acme2") == "acme_two"
with pytest.raises(device_sdk.UnsupportedError, match="one slot.*acme_two has taken it"):
    register("custom_cpu")
kept = torch.ones(2).acme_two(1) + 1
print(kept)
"""
    done = python(source, scaffolds.build(tmp_path, "acme2", "mlu"))
    assert done.stdout == "tensor([2., 2.], device='acme_two:1')\n"


@pytest.fixture(params=["first", "second"])
def release(request):
    """The search path of each PyTorch that `make test-heavy` installs, before the environment's."""
    if request.param == "first":
        return []
    folder = Path(os.environ.get("TEST_SECOND_TORCH") or Path(sys.prefix, "second-torch"))
    assert (folder / "torch").is_dir(), "`make .venv/.second-torch` installs a second PyTorch"
    return [str(folder)]


def check(plugin, subjects, release=()):
    files = [CHECKS / f"check_{subject}.py" for subject in subjects.split()]
    variables = {
        "TORCH_TEST_PLUGIN": plugin,
        "PYTHONPATH": os.pathsep.join([*release, str(CHECKS)]),
    }
    run(sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, env=variables)


@pytest.mark.heavy
def test_what_people_do_with_a_device(release):
    subjects = (
        "usage numbers compile hooks replays decoders profiler optimizers recurrent operators"
        " large_tensors"
    )
    check("custom_cpu", subjects, release)


@pytest.mark.heavy
def test_dynamic_shapes_are_compiled_once():
    check("custom_cpu", "dynamic")


@pytest.mark.heavy
@pytest.mark.skipif(SAMPLED, reason="not in the sample")
def test_numbers_and_errors_on_opencl():
    check("opencl_gpu", "numbers optimizers profiler recurrent operators")


@pytest.mark.heavy
def test_cpu_programs_and_sound_devices_notice_nothing():
    variables = {
        "DEVICE_SDK_PLUGINS": ROOT / "tests/runtime/broken_devices.py",
        "BROKEN": "0",
        "PYTHONPATH": ROOT / "examples",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    run(sys.executable, "-P", HERE / "cpu_programs.py", env=variables)


@pytest.mark.heavy
@pytest.mark.skipif(SAMPLED, reason="not in the sample")
def test_the_manuals_example_runs():
    assert "device='custom_cpu:0'" in python(manual.program("pytorch.md")).stdout


def judged(results, *options, release=()):
    variables = {"PYTHONPATH": os.pathsep.join(release)}
    run(sys.executable, "-P", HERE / "opinfo.py", results, *options, env=variables, timeout=3000)
    return {x["name"]: x for x in map(json.loads, results.read_text().splitlines())}.values()


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_pytorchs_operator_samples_match_the_cpu_as_the_manual_says(tmp_path, release):
    installed = next(importlib.metadata.distributions(name="torch", path=[*release, *sys.path]))
    version = ".".join(installed.version.split(".")[:2])
    row = rf"^\| {version} \| (\d+) \| (\d+) \| (\d+) \|$"
    stated = re.search(row, (ROOT / "docs/pytorch.md").read_text(), re.M)
    assert stated, f"the manual has no results for PyTorch {version}"
    records = judged(tmp_path / "results", release=release)
    for record in records:
        assert record["verdict"] == EXCEPTIONS.get(record["name"], ["match"])[0], record
    matching = [x for x in records if x["verdict"] == "match"]
    whole = [x for x in matching if not x["fallbacks"]]
    for found, floor in zip((records, matching, whole), stated.groups(), strict=True):
        assert len(found) >= int(floor)


@pytest.mark.heavy
@pytest.mark.skipif(SAMPLED, reason="not in the sample")
@pytest.mark.parametrize("form", ["in_place", "with_out", "replayed"])
def test_the_other_forms_match_the_cpu(tmp_path, form):
    records = judged(tmp_path / "results", f"--form={form}", "--samples=4")
    failed = {x["name"] for x in records if x["verdict"] not in ("match", "unrun")}
    assert failed <= set(EXCEPTIONS)
    assert sum(x["verdict"] == "match" for x in records) >= 150


def models(plugin, *checks, fallback="error"):
    variables = {"DEVICE_SDK_FALLBACK": fallback}
    run(sys.executable, "-P", HERE / "models.py", plugin, *checks, env=variables)


@pytest.mark.heavy
@pytest.mark.parametrize("plugin", ["custom_cpu", "opencl_gpu"])
def test_real_models_match_the_cpu(plugin):
    if SAMPLED and plugin == "opencl_gpu":
        models(plugin, "minilm")
    else:
        models(plugin, "minilm", "minilm_compiled", "distilgpt2", *["resnet"] * (not SAMPLED))


@pytest.mark.heavy
def test_fine_tuning_follows_the_cpu():
    models("custom_cpu", "finetune", *["finetune_compiled"] * (not SAMPLED))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["ipu"] if SAMPLED else ["npu", "ipu"])
def test_minilm_runs_on_a_new_project(tmp_path, kind):
    """A new project has few kernels, so the host runs the others."""
    library = scaffolds.build(tmp_path, f"acme_{kind}", kind)
    models(library, "minilm", *["minilm_compiled"] * (not SAMPLED), fallback="allow")
