"""Each block of the README and of docs/ is used as a reader would use it.

A page's Python is one program, and its shell lines run after that, in a scratch clone that has the
files and the plugin which the manual takes for granted. `ELSEWHERE` and `follow` have the
exceptions. So a new block is run without being listed, and one of an unknown kind fails.
"""

import ast
import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import click
import numpy as np
import onnx
import pytest
from support import ROOT, SAMPLED, building, decoders, device_sdk, manual, models, python, run
from support.mpi import mpiexec
from support.scaffolds import VendorEnvironment

from device_sdk import cli
from device_sdk.abi import HEADER
from device_sdk.ops import expression

GUIDE = "templates/test_guide.py::test_the_guides_commands_and_code_do_what_it_says"
TORCHRUN = (
    "framework_core/bridges/torch/distributed/test_distributed.py::test_the_manuals_example_runs"
)
ON_RANKS = "framework_core/bridges/paddle/test_distributed.py"
PADDLE_RANKS = f"{ON_RANKS}::test_the_pages_script_runs_with_and_without_the_variable"
#: The tests that run all of a page's blocks in one language.
ELSEWHERE = {
    ("pytorch-distributed.md", "python"): TORCHRUN,
    ("pytorch-distributed.md", "sh"): TORCHRUN,
    ("writing-a-plugin.md", "sh"): GUIDE,
    ("writing-a-plugin.md", "python"): GUIDE,
    ("writing-a-plugin.md", "c"): GUIDE,
    ("custom-ops.md", "python"): "custom/test_calls.py::test_the_manuals_code_runs",
    ("onnxruntime.md", "python"): (
        "framework_core/bridges/onnxruntime/test_provider.py::test_the_pages_examples_run"
    ),
    ("paddle.md", "python"): (
        "framework_core/bridges/paddle/test_paddle.py::test_the_pages_examples_run"
    ),
    ("paddle-distributed.md", "python"): PADDLE_RANKS,
    ("paddle-distributed.md", "sh"): PADDLE_RANKS,
    ("tuning.md", "sh"): f"{ON_RANKS}::test_the_tuners_page_tunes_the_example",
    ("pytorch.md", "python"): (
        "framework_core/bridges/torch/test_bridge.py::test_the_manuals_example_runs"
    ),
    ("sharding.md", "python"): (
        "framework_core/distributed/sharding/test_sharding.py::test_the_manuals_example_runs"
    ),
}
#: Its Python needs a compiled plugin, so it runs with the page's commands.
NEEDS_A_PLUGIN = "conformance.md"
#: The pages whose commands the sample runs. They build nothing.
SAMPLE = ("distributed.md", "onnx.md")
#: How a line of shell starts.
COMMAND = re.compile(r"(\$ |\w+=\S+ )*(device-sdk|pip|python3?|pytest|make|cmake|mpiexec|cc) ")

WRONG_SOFTMAX = """
from memory_plugin import RamPlugin
from device_sdk.plugin import Executable, Kernel

class plugin(RamPlugin):
    kernels = [Kernel("dsdk.softmax", lambda device, call: Executable(lambda given: None))]
"""


def own_blocks(page, language):
    found = [block for block in manual.blocks(page) if block.language == language]
    return [] if (page, language) in ELSEWHERE else found


def pages_with(language):
    return [page for page in manual.PAGES if own_blocks(page, language)]


def is_python(text):
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return False
    return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in ast.walk(tree))


def check_block(block):
    """All that can be checked without running it."""
    match block.language:
        case "python":
            ast.parse(block.text)
        case "sh":
            run("sh", "-n", "-c", block.text)
        case "c":
            flags = ("-std=c11", "-fsyntax-only", "-Wall", "-Wno-unused", "-Werror", "-xc")
            building.build("cc", *flags, "-include", HEADER, "-", input=block.text)
        case "toml":
            tomllib.loads(block.text)
        case "json":
            json.loads(block.text)
        case "expression":  # a decomposition or a pattern
            expression.parse(block.text)
        case "text":  # output, a diagram or a grammar
            assert not COMMAND.match(block.text), f"label it `sh`: {block.text}"
            assert not is_python(block.text), f"label it `python`: {block.text}"
        case other:
            raise AssertionError(f"nothing runs a block of `{other}`")


@pytest.mark.parametrize("page", manual.PAGES)
def test_each_block_is_sound_and_of_a_kind_that_is_run(page):
    for block in manual.blocks(page):
        if (page, block.language) not in ELSEWHERE:
            check_block(block)


@pytest.mark.parametrize(
    "markdown",
    [
        "```bash\nls\n```",
        "```\ndevice-sdk list\n```",
        "- an item\n\n  ~~~text\n  x = f(1)\n  ~~~",
        "A paragraph.\n\n    pip install numpy",
        "```c\nstatic const dsdk_op op = {.absent = 1};\n```",
    ],
)
def test_a_block_that_would_not_run_is_refused(markdown, tmp_path, monkeypatch):
    monkeypatch.setitem(manual.PAGES, "new.md", tmp_path / "new.md")
    (tmp_path / "new.md").write_text(markdown)
    (block,) = manual.blocks("new.md")
    with pytest.raises(AssertionError):
        check_block(block)


@pytest.mark.parametrize(("page", "language"), ELSEWHERE)
def test_a_test_that_is_named_exists_and_reads_its_page(page, language):
    file, name = ELSEWHERE[page, language].split("::")
    source = (ROOT / "tests" / file).read_text()
    assert f'"{page}"' in source.partition(f"\ndef {name}(")[2].partition("\n\n\n")[0]
    assert language in {block.language for block in manual.blocks(page)}


@pytest.mark.parametrize("page", manual.PAGES)
def test_commands_even_within_sentences_name_what_exists(page):
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    for text in (*manual.spans(page), *manual.commands(page)):
        text = text.partition("#")[0]
        match text.split():
            case ["device-sdk", name, *_] if name[0].islower():
                command = cli.main.get_command(click.Context(cli.main), name)
                assert command, text
                flags = {flag for option in command.params for flag in option.opts}
                assert set(re.findall(r"--[\w-]+", text.partition(" python ")[0])) <= {
                    "--help",
                    *flags,
                }, text
            case ["make", target]:
                assert target in targets
            case ["python" | "pytest" | "mpiexec", *arguments]:
                for path in filter(re.compile("(benchmarks|examples|tests)/").match, arguments):
                    assert (ROOT / path).exists(), text


def test_the_entry_point_of_a_python_plugin_is_found_by_the_sdk(tmp_path):
    (block,) = own_blocks("python-plugins.md", "toml")
    ((group, entries),) = tomllib.loads(block.text)["project"]["entry-points"].items()
    ((name, target),) = entries.items()
    shutil.copy(ROOT / "examples" / "memory_plugin.py", tmp_path / f"{target.split(':')[0]}.py")
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    source = f"import device_sdk; print(device_sdk.get_device('{name}'))"
    assert f"{name}:0" in python(source, env={"PYTHONPATH": tmp_path}).stdout


def test_ci_runs_the_readmes_two_commands():
    first = [" ".join(manual.words(command)) for command in manual.commands("README.md")[:2]]
    assert first == ["make demo", "make test"]
    assert set(first) <= set((ROOT / ".ci" / "run").read_text().splitlines())


class Clone:
    """A folder with the checkout's files, a model and its input, and the page's own files."""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder / "clone"
        self.folder.mkdir()
        for name in ("benchmarks", "device_sdk", "examples", "plugins", "tests"):
            (self.folder / name).symlink_to(ROOT / name)
        (self.folder / ".venv").symlink_to(sys.prefix)
        self.environment = VendorEnvironment(folder / "venv")

        model = models.parsed("""
            (int64[batch, length] input_ids, float[1, 128] attention_mask) => (float[a, b, c] y) {
                x = Gather(table, input_ids)
                masked = Mul(x, attention_mask)
                y = Softmax(masked)
            }""")
        rng = np.random.default_rng(0)
        for name, shape in (("table", (20, 128)), ("attention_mask", (1, 128))):
            values = rng.standard_normal(shape, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        onnx.save(model, self.folder / "model.onnx")
        np.save(self.folder / "ids.npy", rng.integers(20, size=(1, 128)))

        if page == "language-models.md":
            (self.folder / "smollm2").mkdir()
            onnx.save(decoders.tiny_decoder(layers=1), self.folder / "smollm2" / "model.onnx")

        (self.folder / "train.py").write_text(manual.program(page))
        for block in manual.blocks(page):
            if page == "conformance.md" and block.language == "toml":
                (self.folder / "conformance.toml").write_text(block.text)

    def run(self, *command, **keywords):
        return self.environment.run(*command, cwd=self.folder, **keywords)

    def run_program(self):
        self.run(self.environment.python, "-P", "train.py")

    def save_replay(self):
        (self.folder / "wrong.py").write_text(WRONG_SOFTMAX)
        options = ("--device", "wrong.py", "--input", "input_ids=ids.npy", "--compare")
        env = {"PYTHONPATH": ROOT / "examples"}
        device_sdk("run", "model.onnx", *options, env=env, cwd=self.folder, status=1)

    def follow(self, command):
        """Runs a line of shell, or the nearest thing that a test on one machine can."""
        match manual.words(command):
            case ["pip", *_] if manual.extras(command):
                pass  # test_packaging.py installs the SDK, and looks for these extras in it
            case ["pip", "install", "onnxruntime-genai", *_]:
                pass  # the Makefile installs these
            case ["python", "-m", "onnxruntime_genai.models.builder", *options]:  # it is cached
                given = dict(zip(options[::2], options[1::2], strict=True))
                shutil.rmtree(self.folder / given["-o"], ignore_errors=True)
                (self.folder / given["-o"]).symlink_to(models.smollm(given["-p"]))
            case ["device-sdk", "install-pocl"]:
                pass  # `make test` starts with it
            case ["python", "benchmarks/gpu_machine.py", _] as words:  # it needs a GPU
                self.run(*words, "--help")
            case ["make", target]:  # these run the tests, or all the benchmarks
                run("make", "--dry-run", target, cwd=ROOT)
            case ["pytest", *arguments]:  # they are part of this suite: some must be selected
                self.run("pytest", "--collect-only", *arguments)
            case [*_] as words if "array_api_tests" in words:
                pass  # the standard's suite is in no package; its page says so
            case ["mpiexec", *_] as words:  # each host becomes a loopback address
                options = dict(zip(words[1:-2:2], words[2:-2:2], strict=True))
                assert set(options) <= {"-n", "-hosts", "-ppn"}
                assert Path(words[-2]).name == "python"
                ranks, hosts = int(options["-n"]), options.get("-hosts", "").count(",") + 1
                script = self.folder / words[-1].removeprefix("/path/to/")
                mpiexec(
                    min(ranks, 2) if SAMPLED else ranks, script, machines=hosts, cwd=self.folder
                )
            case ["device-sdk", "check", *options] as words if not (
                {"--ops", "--case", "--replay", "--model"} & set(options)
            ):  # other tests certify each of these plugins in full
                self.run(*words, "--ops", "memory,add")
            case _:
                self.run("sh", "-c", command)


@pytest.fixture
def clone(page, tmp_path, request):
    clone, commands = Clone(page, tmp_path), "\n".join(manual.commands(page))
    if "acme_npu" in commands + manual.program(page) and "new acme_npu" not in commands:
        clone.environment.variables["DEVICE_SDK_PLUGINS"] = request.getfixturevalue("scaffolded")
    if "softmax.replay" in commands:
        clone.save_replay()
    return clone


@pytest.mark.parametrize("page", [x for x in pages_with("python") if x != NEEDS_A_PLUGIN])
def test_a_pages_python_runs(page, tmp_path):
    Clone(page, tmp_path).run_program()


@pytest.mark.heavy
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("page", SAMPLE if SAMPLED else pages_with("sh"))
def test_a_pages_commands_run(page, clone):
    if own_blocks(page, "python") and not SAMPLED:
        clone.run_program()
    for command in manual.commands(page):
        if not (SAMPLED and command.startswith(("pytest", "mpiexec -n"))):
            clone.follow(command)


@pytest.mark.heavy
@pytest.mark.skipif(SAMPLED, reason="not in the sample")
@pytest.mark.parametrize(
    "command",
    [x for page in manual.PAGES for x in manual.spans(page) if re.match("pytest .*tests/", x)],
)
def test_pytest_within_a_sentence_selects_some_tests(command):
    run(sys.executable, "-m", *manual.words(command), "--collect-only", cwd=ROOT)


@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.*")))
def test_each_example_is_used_by_a_test(example):
    tests = (path for path in ROOT.glob("tests/**/test_*.py") if path != Path(__file__))
    assert any(example in path.read_text() for path in tests)
