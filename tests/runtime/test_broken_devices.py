"""One broken device leaves a plugin's others usable."""

import json
import re
from pathlib import Path

import pytest
from support import ROOT, device_sdk, python
from support.mpi import mpiexec


def broken(indices):
    plugin = Path(__file__).with_name("broken_devices.py")
    return {"BROKEN": indices, "DEVICE_SDK_PLUGINS": plugin, "PYTHONPATH": ROOT / "examples"}


def test_a_name_means_the_first_device_that_opens_and_an_index_only_itself():
    source = """
import device_sdk, framework_core as fc
from device_sdk.runtime.discovery import open_target
from framework_core import distributed
print(fc.asarray([1.0]).device, open_target("ram", {}), distributed.init("ram"))
device_sdk.get_device("ram:1")
"""
    done = python(source, env=broken("01") | {"DEVICE_SDK_DEVICE": "ram"}, status=1)
    assert done.stdout == "ram:2 ram:2 ram:2\n"
    assert re.search(r"RuntimeWarning: Using ram:2 .*\n.*card 0 is on fire\n.*card 1", done.stderr)
    assert done.stderr.endswith("PluginLoadError: ram:1 cannot be opened: card 1 is on fire\n")


def test_when_none_opens_each_cause_is_given():
    done = python("import device_sdk; device_sdk.get_device('ram')", env=broken("0123"), status=1)
    assert re.findall(r"card (\d) is on fire", done.stderr) == list("0123")


@pytest.mark.parametrize(("indices", "expected"), [("0", [2, 1]), ("123", [0, 0])])
def test_a_rank_whose_device_is_broken_takes_another(indices, expected):
    source = """
import framework_core as fc
from framework_core import distributed
device = distributed.init("ram")
chosen = fc.asarray([device.index * (distributed.rank() == n) for n in range(2)])
distributed.all_reduce(chosen)
if distributed.rank() == 0:
    print(chosen.tolist())
"""
    done = mpiexec(2, source, env=broken(indices))
    assert done.stdout == f"{expected}\n"
    assert "is on fire" in done.stderr


@pytest.mark.parametrize(("indices", "pairs_ran"), [("1", True), ("123", False)])
def test_a_device_is_certified_beside_a_broken_one(tmp_path, indices, pairs_ran):
    report = tmp_path / "report.json"
    device_sdk("check", "ram:0", "--ops", "devices", "--json", report, env=broken(indices))
    assert (json.loads(report.read_text())["passed"] > 0) == pairs_ran
