"""The conformance suite, as pytest tests. Install the plugin first."""

from pathlib import Path

from device_sdk.conformance import make_tests

PLUGIN = "openvino"

test_conformance = make_tests(PLUGIN, config=Path(__file__).parent.parent / "conformance.toml")
