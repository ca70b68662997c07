"""The conformance suite cannot tell a Python plugin from a native one."""

from pathlib import Path

import pytest

from device_sdk import conformance

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


@pytest.mark.parametrize(
    "file",
    [EXAMPLES / "memory_plugin.py", EXAMPLES / "stream_plugin.py", HERE / "queued_plugin.py"],
)
def test_python_plugins_pass(file):
    areas = ["abi", "memory", "streams", "threads", "devices", "subtract", "max"]
    report = conformance.check(str(file), quick=True, ops=areas, jobs=1).to_json()
    assert report["failed"] == 0, report["failures"]
    assert report["passed"] > 10


def test_a_plugin_with_a_compiler_and_no_kernel_passes():
    areas = ["graph", "profiler", "add", "graphs.scaled"]
    report = conformance.check(str(HERE / "graph_plugin.py"), quick=True, ops=areas, jobs=1)
    assert report.to_json()["failed"] == 0, report.to_json()["failures"]
    assert report.to_json()["passed"] > 10
