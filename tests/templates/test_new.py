"""`device-sdk new`, plain cookiecutter, and the project that they write."""

import ast
import re
import sys
import tomllib

import pytest
import yaml
from click.testing import CliRunner
from markdown_it import MarkdownIt
from support import ROOT, building, device_sdk, run, scaffolds

from device_sdk.abi import HEADER
from device_sdk.cli import main

BAD_NAMES = ["Acme-NPU", "9lives", "a b", "acme_", "../up", "x" * 64, "{{ 7 * 7 }}", '"); x = ("']
VARIANTS = [(kind, language) for language in ("c", "python") for kind in ("npu", "mlu", "ipu")]
VARIANTS += [("ipu", "python", "--compiler=onnx")]
# Each piece ends a string or a comment, or is markup, in one of the project's languages.
VENDOR = 'O\'Brien & "Sons", Inc. */ /* {{ 7 * 7 }} {% x %} {# <b>[a](b)</b> `c` 寒武纪 🚀 ??/ \\'
LICENSE = "\"\"\" coding: nonesuch */*/ $(id) ${X} _a_ &amp; \\n '''"


def new(folder, *arguments):
    return CliRunner().invoke(main, ["new", *arguments, "--output-dir", str(folder)])


@pytest.fixture(scope="module", params=VARIANTS, ids="-".join)
def project(request, tmp_path_factory):
    """Of each kind and language, with the longest name and the most awkward texts."""
    kind, language, *others = request.param
    folder, name = tmp_path_factory.mktemp("new"), "a__" + "b" * 60
    texts = ("--vendor", VENDOR, "--license", LICENSE, *others)
    result = new(folder, name, "--kind", kind, "--language", language, *texts)
    assert result.exit_code == 0, result.output
    return folder / name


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


@pytest.mark.parametrize("name", [*BAD_NAMES, "", "custom_cpu", "torch", "paddle"])
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, name):
    result = new(tmp_path / "out", name)
    assert result.exit_code == 2
    assert "cannot name a plugin" in result.output or "comes with the SDK" in result.output
    assert ("Try acme_npu" in result.output) == (name == "Acme-NPU")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--vendor", "--license"])
@pytest.mark.parametrize(
    "text", ["", " ", "two\nlines", "\x1b[2J", "\u202eevil", "\udcff", "x" * 201]
)
def test_a_text_that_is_not_one_printable_line_is_refused(tmp_path, flag, text):
    result = new(tmp_path / "out", "acme", flag, text)
    assert (result.exit_code, f"{flag} must be one line" in result.output) == (2, True)
    assert not any(tmp_path.iterdir())


def test_the_vendor_and_the_licence_stay_text(project):
    metadata = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    assert (metadata["authors"], metadata["license"]) == ([{"name": VENDOR}], {"text": LICENSE})

    blocks = [x.children for x in MarkdownIt().parse((project / "README.md").read_text())]
    plain = {x[0].content for x in blocks if x and [part.type for part in x] == ["text"]}
    assert {project.name, f"Copyright {VENDOR}", f"Licence: {LICENSE}"} <= plain

    for source in project.rglob("*.py"):
        assert "Brien" not in ast.dump(ast.parse(source.read_bytes()))
    if (project / "identity.h").exists():
        command = ("cc", "-E", "-P", "-std=c11", "-Wall", "-Werror", project / "identity.h")
        assert building.build(*command).stdout.strip() == ""
    notices = [*project.glob("identity.h"), *project.glob("*/plugin.py")]
    assert any("Brien" in path.read_text() for path in notices)


def test_a_project_passes_the_format_step_of_its_own_workflow(project):
    workflow = yaml.safe_load((project / ".github" / "workflows" / "ci.yml").read_text())
    (job,) = workflow["jobs"].values()
    assert job["env"] == {"DEVICE_SDK": "${{ vars.DEVICE_SDK }}"}
    (step,) = (step for step in job["steps"] if step.get("name") == "Check the formatting")
    building.build("bash", "-ec", step["run"], cwd=project)


def test_the_workflow_uses_no_action_that_runs_on_node_20(project):
    """These are the first releases whose action.yml says node24."""
    earliest = {"checkout": 5, "setup-python": 6, "upload-artifact": 6}
    workflow = (project / ".github" / "workflows" / "ci.yml").read_text()
    used = re.findall(r"uses: (?:actions/)?(\S+)@v(\d+)", workflow)
    assert len(used) == workflow.count("uses:") > 0
    assert [name for name, major in used if int(major) < earliest[name]] == []


def test_a_projects_entry_for_pytorch_is_off_and_needs_no_sdk(project):
    text = (project / "pyproject.toml").read_text()
    assert "torch.backends" not in tomllib.loads(text)["project"]["entry-points"]
    points = tomllib.loads(scaffolds.with_torch_entry(text))["project"]["entry-points"]
    source = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1])()"
    entry = points["torch.backends"][project.name]
    run(sys.executable, "-BS", "-c", source, entry, env={"PYTHONPATH": ""}, cwd=project)


def test_a_project_has_the_paths_that_its_readme_lists_and_no_leftovers(project):
    listed = re.findall(r"^\| `(.+?)` \|", (project / "README.md").read_text(), re.MULTILINE)
    assert {"conformance.toml", "tests/"} < set(listed)
    assert [path for path in listed if not (project / path).exists()] == []
    assert not [*project.glob("parts"), *project.rglob("*.jinja")]
    assert (project / "CMakeLists.txt").exists() == bool(list(project.rglob("*.[ch]")))


def test_the_npus_glue_is_at_most_300_lines(scaffolded):
    glue = (scaffolded.parents[1] / "runtime").iterdir()
    assert 0 < sum(len(path.read_text().splitlines()) for path in glue) <= 300


def test_the_memory_level_example_is_at_most_120_lines_and_is_certified(tmp_path):
    source, library = ROOT / "examples" / "memory_plugin.c", tmp_path / "libram.so"
    assert len(source.read_text().splitlines()) <= 120
    flags = ("-shared", "-fPIC", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror")
    building.build("cc", *flags, f"-I{HEADER.parent}", source, "-o", library)
    device_sdk("check", library, "--quick", "--require", "memory")


def test_an_onnx_compiler_needs_an_ipu_in_python(tmp_path):
    result = new(tmp_path / "out", "acme", "--compiler", "onnx")
    assert (result.exit_code, "needs --kind ipu --language python" in result.output) == (2, True)
    assert not any(tmp_path.iterdir())


def test_an_existing_folder_is_left_alone(tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme" / "README.md").write_text("mine")
    result = new(tmp_path, "acme")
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
    assert "3 passed, 1 skipped" in run(*command, cwd=scaffolded.parents[1], env=env).stdout


def test_the_scaffolded_plugin_is_certified(scaffolded):
    printed = device_sdk("check", scaffolded, "--quick", cwd=scaffolded.parents[1]).stdout
    assert "by a kernel: copy, cast, exp, add, subtract, multiply, divide, relu," in printed
    assert "(required: memory)" in printed
