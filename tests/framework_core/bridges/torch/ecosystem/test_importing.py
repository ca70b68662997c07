import importlib
import importlib.util
import sys

import pytest

from framework_core.bridges.torch.importing import replace_everywhere, when_imported


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()

    yield write
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def mark(module):
    module.marks.append(module.last)


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_a_callback_gets_the_whole_module_once(write, moment):
    write("asking", "")
    importlib.import_module("asking").ask = lambda now: now == moment and when_imported("it", mark)
    write("it", "from asking import ask\nmarks = []\nask('during')\nlast = 7")
    sys.modules["asking"].ask("before")
    assert importlib.util.find_spec("it")
    assert "it" not in sys.modules
    module = importlib.import_module("it")
    sys.modules["asking"].ask("after")
    assert module.marks == [7]


def test_an_import_that_fails_may_be_tried_again(write):
    write("it", "raise KeyError")
    when_imported("it", mark)
    with pytest.raises(KeyError):
        importlib.import_module("it")
    write("it", "marks, last = [], 7")
    assert importlib.import_module("it").marks == [7]


def test_a_release_that_lacks_a_name_is_still_imported(write, caplog):
    write("it", "works = True")
    when_imported("it", mark)
    assert importlib.import_module("it").works
    assert "This release of it may not use the plugin" in caplog.text


def test_a_replacement_reaches_those_who_took_the_original_and_no_namesake(write):
    write("it", "def answer(): return 1")
    write("taker", "from it import answer")
    write("namesake", "def answer(): return 2")
    modules = [importlib.import_module(name) for name in ("it", "taker", "namesake")]
    replace_everywhere(modules[0].answer, lambda: 3)
    assert [module.answer() for module in modules] == [3, 3, 2]
