import pytest
from support import python

import device_sdk as sdk
from device_sdk.abi import ffi

SHOW = """
import device_sdk
try:
    {}
    print(*(device_sdk.get_device(name).options for name in ("custom_cpu", "custom_cpu:1")))
except device_sdk.Error as error:
    print(type(error).__name__, error)
"""


def outcome(variable, statement="pass"):
    return python(SHOW.format(statement), env={"DEVICE_SDK_OPTIONS": variable}).stdout.strip()


def test_options_reach_the_plugin_and_single_devices():
    text = outcome(
        " devices=3, custom_cpu.threads=2,custom_cpu:1.memory_limit=4096,",
        "device_sdk.configure('custom_cpu', threads=1)",
    )
    shared = "'devices': '3', 'threads': '1'"
    assert text == f"{{{shared}}} {{{shared}, 'memory_limit': '4096'}}"


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("custom_cpu.thread=1", "no option 'thread'. Did you mean 'threads'?"),
        ("thread=1", "no plugin has 'thread'. Did you mean 'threads'?"),
        ("custon_cpu.threads=1", "Did you mean 'custom_cpu'?"),
        ("custom_cpu:0.threads=1", "an option of custom_cpu, not of one device"),
        ("threads", "KEY=VALUE"),
        ("threads=many", "many"),
    ],
)
def test_a_wrong_option_is_an_error(variable, text):
    assert text in outcome(variable)


def test_a_value_that_no_c_string_can_hold_is_an_error():
    assert "is not UTF-8 text" in outcome("threads=1\udcff")
    assert "is not UTF-8 text" in outcome("", "device_sdk.configure('custom_cpu', threads='1\\0')")


def test_options_cannot_change_once_the_plugin_is_in_use():
    sdk.get_device("custom_cpu")
    with pytest.raises(ValueError, match="already in use"):
        sdk.configure("custom_cpu", threads=5)


def test_the_plugin_is_given_its_own_cache_folder(spy, monkeypatch, tmp_path):
    seen = []

    def hook(slot, arguments, proceed):
        if slot == "create_plugin":
            seen.append(ffi.string(arguments[1].cache_dir).decode())
        return proceed()

    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path / "a b"))
    spy(hook=hook).create()
    assert seen == [str(tmp_path / "a b" / "custom_cpu")]
