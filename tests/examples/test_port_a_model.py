"""`make demo` runs the example on MiniLM."""

import re
import sys

from support import ROOT, run

import device_sdk


def test_without_a_network_it_says_so_and_ports_a_small_model(tmp_path):
    done = run(
        sys.executable,
        ROOT / "examples" / "port_a_model.py",
        *("--device", ROOT / "examples" / "memory_plugin.py", "--folder", tmp_path / "my port"),
        env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": tmp_path},
    )
    assert done.stdout.startswith("MiniLM could not be downloaded, which needs a network")
    assert re.findall(r"\$ device-sdk (\w+)", done.stdout) == ["coverage", "run"]
    assert "output last_hidden_state: float32[1,70,64]" in done.stdout
    cpu = re.escape(device_sdk.get_device("custom_cpu").info.name)
    assert re.search(rf"The small model, 70 tokens: [\d.]+ ms on custom_cpu, {cpu}", done.stdout)
