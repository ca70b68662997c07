"""`device-sdk new`, plain cookiecutter, and the project that they write."""

import sys

import pytest
from click.testing import CliRunner
from support import ROOT, building, device_sdk, run

from device_sdk.abi import HEADER
from device_sdk.cli import main

BAD_NAMES = ["Acme-NPU", "9lives", "a b", "acme_", "../up", "x" * 64, "{{ 7 * 7 }}", '"); x = ("']


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "build" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def cookiecutter(folder, name, **keywords):
    (folder.parent / "config.yaml").write_text(f'replay_dir: "{folder.parent / "replay"}"\n')
    options = ("--no-input", "--config-file", folder.parent / "config.yaml", "-o", folder)
    return run(
        sys.executable,
        "-m",
        "cookiecutter",
        ROOT / "templates",
        *options,
        f"name={name}",
        **keywords,
    )


def test_plain_cookiecutter_writes_the_same_project_with_its_own_header(scaffolded, tmp_path):
    cookiecutter(tmp_path / "out", "acme_npu")
    project = tmp_path / "out" / "acme_npu"
    assert tree(project) == tree(scaffolded.parents[1])
    header = project / "include" / "device_sdk.h"
    assert not header.is_symlink()
    assert header.read_bytes() == HEADER.read_bytes()
    assert not any(b"cookiecutter" in text for text in tree(project).values())


def test_plain_cookiecutter_refuses_a_bad_name(tmp_path):
    assert "cannot name a plugin" in cookiecutter(tmp_path / "out", BAD_NAMES[-1], status=1).stderr
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", [*BAD_NAMES, "", "custom_cpu"])
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, name):
    result = CliRunner().invoke(main, ["new", name, "--output-dir", str(tmp_path / "out")])
    assert result.exit_code == 2
    assert "cannot name a plugin" in result.output or "comes with the SDK" in result.output
    assert ("Try acme_npu" in result.output) == (name == "Acme-NPU")
    assert not any(tmp_path.iterdir())


def test_an_existing_folder_is_left_alone(tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme" / "README.md").write_text("mine")
    result = CliRunner().invoke(main, ["new", "acme", "--output-dir", str(tmp_path)])
    assert (result.exit_code, "already exists" in result.output) == (2, True)
    assert list(tree(tmp_path).values()) == [b"mine"]


def test_the_library_exports_one_symbol_and_imports_none_of_ours(scaffolded):
    exported = building.build("nm", "-D", "--defined-only", "-j", scaffolded).stdout.split()
    assert exported == ["dsdk_plugin_entry"]
    imported = building.build("nm", "-D", "--undefined-only", "-j", scaffolded).stdout.split()
    assert not [name for name in imported if name.startswith(("dsdk", "Py", "_Py"))]


def test_the_projects_own_pytest_run_passes(scaffolded):
    command = (
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "-k",
        "matmul or memory or erf",
    )
    env = {"DEVICE_SDK_PLUGINS": scaffolded, "PYTHONDONTWRITEBYTECODE": "1"}
    assert "2 passed, 1 skipped" in run(*command, cwd=scaffolded.parents[1], env=env).stdout


def test_the_scaffolded_plugin_is_certified(scaffolded):
    printed = device_sdk("check", scaffolded, "--quick", cwd=scaffolded.parents[1]).stdout
    assert "by a kernel: copy, exp, add, subtract, multiply, relu, matmul, softmax" in printed
    assert "Level: memory (required: memory)" in printed
