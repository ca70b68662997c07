"""`device-sdk list` outlives plugins that crash, exit or hang."""

import json
import os

import pytest
from support import ROOT, device_sdk, python

import device_sdk as sdk
from device_sdk.runtime import discovery, probe

CRASHES_IN_DISCOVER = """
import os, signal
from device_sdk.plugin import Plugin

class plugin(Plugin):
    name, version = "fragile", "1"

    def discover(self, config):
        print("probing the bus", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def provide(tmp_path, monkeypatch):
    """Makes these files the only plugins of the process that lists them."""
    hide = "import importlib.metadata as m; m.entry_points = lambda **_: []"
    (tmp_path / "sitecustomize.py").write_text(hide)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def provide(*libraries, **sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
        paths = [*(tmp_path / f"{name}.py" for name in sources), *libraries]
        monkeypatch.setenv("DEVICE_SDK_PLUGINS", os.pathsep.join(map(str, paths)))

    return provide


def test_a_plugin_that_ends_the_process_costs_only_its_entry(provide, specimen):
    provide(specimen, exits="import os; os._exit(3)", crashes=CRASHES_IN_DISCOVER)
    exits, crashes, sound = probe.probe_plugins()
    assert (exits.name, exits.origin.endswith("exits.py")) == (None, True)
    assert exits.error == "while it loaded, the process exited with status 3"
    assert crashes.name == "fragile"
    assert crashes.error == "while it loaded, the process crashed: Killed\nprobing the bus"
    assert (sound.error, list(sound.devices)) == (None, ["specimen:0", "specimen:1"])


@pytest.mark.heavy
def test_the_entries_are_those_of_list_plugins_and_prints_stay_out_of_stdout(
    provide, specimen, monkeypatch, capfd
):
    provide(specimen, noisy="print('a banner')")
    found = probe.probe_plugins()
    assert capfd.readouterr() == ("", "a banner\n")
    registry = discovery.Registry()
    monkeypatch.setattr("device_sdk.runtime.inventory.registry", registry)
    monkeypatch.setattr(discovery, "_entry_points", list)
    assert found == sdk.list_plugins()
    registry.plugin("specimen").close()


def test_a_plugin_that_hangs_is_given_up_and_costs_only_its_entry(provide, specimen):
    provide(specimen, hangs="import time; time.sleep(600)")
    entry, sound = probe.probe_plugins(timeout=2)
    assert entry.error.startswith("while it loaded, the process gave no answer within 2 s")
    assert (sound.error, len(sound.devices)) == (None, 2)


def test_a_plugin_that_hangs_at_exit_is_listed_all_the_same(provide):
    provide(stays="import atexit, time; atexit.register(time.sleep, 600)")
    (entry,) = probe.probe_plugins()
    assert "must set `plugin`" in entry.error


@pytest.mark.heavy
def test_a_slow_plugin_can_be_listed_with_patience_and_is_used_without_any_limit(provide):
    sound = (ROOT / "examples" / "memory_plugin.py").read_text()
    provide(slow=f"{sound}\nimport time; time.sleep({probe.TIMEOUT + 1})")
    assert "list it with --timeout" in device_sdk("list").stdout
    name = json.loads(device_sdk("list", "--json", "--timeout", "60").stdout)["plugins"][0]["name"]
    assert python(f"import device_sdk as d; print(d.get_device({name!r}))").stdout == f"{name}:0\n"


def test_a_death_that_no_plugin_caused_is_an_error(provide, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(4)")
    with pytest.raises(sdk.PluginLoadError, match="lists the plugins exited with status 4"):
        probe.probe_plugins()
