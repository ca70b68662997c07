"""A framework needs nothing of the SDK but device_sdk.host."""

import re
import sys

import numpy as np
import pytest
from support import ROOT, run

EXAMPLE = ROOT / "examples" / "toy_framework.py"


@pytest.mark.parametrize("device", ["custom_cpu", "opencl_gpu"])
def test_it_fits_a_line_eagerly_and_compiled(device):
    output = run(sys.executable, EXAMPLE, device, env={"DEVICE_SDK_FALLBACK": "error"}).stdout
    targets = np.random.default_rng(0).standard_normal((64, 3)) @ [2, -3, 0.5]
    assert output.splitlines() == [
        f"an eager step on {device}:0: loss {targets @ targets:.1f}",
        "50 compiled steps: weight [2.0, -3.0, 0.5]",
    ]


def test_it_imports_only_the_host_layer():
    imported = re.findall(
        r"^(?:from|import) ((?:device_sdk|framework)\S*)", EXAMPLE.read_text(), re.M
    )
    assert {".".join(name.split(".")[:2]) for name in imported} == {"device_sdk.host"}
