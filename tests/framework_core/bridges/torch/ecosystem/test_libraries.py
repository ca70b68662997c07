"""Scripts for other libraries, which know nothing of the SDK but the device's name."""

import sys
from pathlib import Path

import pytest
from support import SAMPLED, free_port, offline, python, run

SCRIPTS = Path(__file__).with_name("scripts")
pytestmark = pytest.mark.heavy
unsampled = pytest.mark.skipif(SAMPLED, reason="not in the sample")


def variables(folder, plugin="custom_cpu"):
    found = offline.variables(folder)
    found["PYTHONPATH"] += f":{SCRIPTS}"
    return found | {"DEVICE_SDK_TORCH": plugin, "DEVICE_SDK_FALLBACK": "error"}


@pytest.mark.parametrize("plugin", ["custom_cpu", pytest.param("opencl_gpu", marks=unsampled)])
def test_each_library_follows_the_cpu(tmp_path, plugin):
    options = ("-q", "-p", "no:cacheprovider", "--confcutdir", SCRIPTS)
    command = (sys.executable, "-P", "-m", "pytest", *options, *sorted(SCRIPTS.glob("check_*.py")))
    assert "may not use the plugin" not in run(*command, env=variables(tmp_path, plugin)).stderr


def test_no_library_is_imported_and_one_that_came_first_is_adapted(tmp_path):
    source = """
import sys
from safetensors import safe_open
from safetensors.torch import save_file
import torch
others = {"accelerate", "kernels", "lightning", "transformers", "torch._dynamo"}
assert not others & set(sys.modules)
save_file({"x": torch.ones(1)}, "file")
print(safe_open("file", "pt", "custom_cpu").get_tensor("x").device)
"""
    assert python(source, env=variables(tmp_path), cwd=tmp_path).stdout == "custom_cpu:0\n"


@unsampled
def test_after_a_failure_a_library_takes_the_cpu_or_says_why(tmp_path):
    source = """
from transformers import TrainingArguments  # which is what imports PyTorch
import lightning, pytest
assert TrainingArguments(".").device.type == lightning.Fabric().device.type == "cpu"
with pytest.raises(RuntimeError, match="no plugin named 'acme'"):
    lightning.Trainer(accelerator="acme")
"""
    python(source, env=variables(tmp_path, "acme"), cwd=tmp_path)


@pytest.mark.parametrize(
    "library", ["accelerate", *(pytest.param(x, marks=unsampled) for x in ("fabric", "lightning"))]
)
def test_two_ranks_train_one_model(tmp_path, library):
    """Lightning starts its own second process."""
    launcher = (
        "-m",
        "accelerate.commands.accelerate_cli",
        "launch",
        f"--main_process_port={free_port()}",
    )
    launcher *= library == "accelerate"
    settings = {"DEVICE_SDK_TORCH": "custom_cpu", "DEVICE_SDK_FALLBACK": "error"}
    settings |= {"DEVICE_SDK_OPTIONS": "devices=2,threads=1", "GLOO_SOCKET_IFNAME": "lo"}
    command = (sys.executable, *launcher, SCRIPTS / "ranks.py", library)
    done = run(*command, env=settings | {"HF_HOME": tmp_path}, cwd=tmp_path, timeout=300)
    assert sorted(x for x in done.stdout.split() if "right:" in x) == ["right:0", "right:1"]
