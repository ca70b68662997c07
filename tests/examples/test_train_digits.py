import re
import sys

import pytest
from support import ROOT, SAMPLED, run

pytestmark = pytest.mark.heavy

DEVICES = ["custom_cpu"] if SAMPLED else ["custom_cpu", "opencl_gpu"]
PRECISIONS = ["float16"] if SAMPLED else ["float32", "float16", "bfloat16"]


def train(device, precision, *options):
    script = ROOT / "examples" / "train_digits.py"
    return run(
        sys.executable, script, "--device", device, "--precision", precision, *options
    ).stdout


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("device", DEVICES)
def test_it_reaches_97_percent_on_held_out_images(device, precision):
    correct, total = re.search(r"\((\d+) of (\d+)\)", train(device, precision)).groups()
    assert int(correct) / int(total) >= 0.97


@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_run_ends_in_the_same_bytes(tmp_path, device):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    train(device, "float16", "--epochs", "2", "--checkpoint", unbroken)
    train(device, "float16", "--epochs", "1", "--checkpoint", resumed)
    output = train(device, "float16", "--epochs", "2", "--checkpoint", resumed, "--seed", "1")
    assert "resuming after epoch 1" in output
    assert resumed.read_bytes() == unbroken.read_bytes()
