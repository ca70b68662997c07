import re
import runpy
import sys

import pytest
from support import ROOT, SAMPLED

pytestmark = pytest.mark.heavy

RUNS = [("custom_cpu", "float16")]
if not SAMPLED:
    RUNS += [("custom_cpu", "float32"), ("custom_cpu", "bfloat16"), ("opencl_gpu", "float32")]


@pytest.mark.parametrize(("device", "precision"), RUNS)
def test_calibration_loses_at_most_one_point_and_training_half_of_one(
    device, precision, monkeypatch, capsys
):
    script = ROOT / "examples" / "quantize_digits.py"
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [script.name, "--device", device, "--precision", precision])
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    found = re.findall(r"^([\w-]+): \S+ \((\d+) of (\d+)\)", output, re.MULTILINE)
    accuracy = {name: 100 * int(correct) / int(total) for name, correct, total in found}
    assert accuracy["float"] >= 97
    assert accuracy["post-training"] >= accuracy["float"] - 1
    assert accuracy["quantisation-aware"] >= accuracy["float"] - 0.5
