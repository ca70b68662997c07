"""Every OpenCL device of this machine computes what it should."""

import json

import pytest
from support import device_sdk

from device_sdk import list_plugins


@pytest.mark.timeout(0)  # each check has its own
def test_the_quick_check_finds_no_failure_on_any_device(tmp_path):
    (plugin,) = (each for each in list_plugins() if each.name == "opencl_gpu")
    assert plugin.devices, plugin.error
    failures = dict(plugin.device_errors)
    for device in plugin.devices:
        report = tmp_path / f"{device}.json"
        flags = ("--quick", "--rounds", "0", "--json", report)  # the heavy tests run the searches
        done = device_sdk("check", device, *flags, status=None, timeout=3600)
        if done.returncode or json.loads(report.read_text())["passed"] < 3000:
            failures[device] = done.stdout + done.stderr
    assert not failures, "\n".join(f"{device}: {text}" for device, text in failures.items())
