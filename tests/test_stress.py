"""Threads that share a model get their own answers, and their own errors."""

import contextlib
import sys

import pytest
from support import ROOT, SAMPLED, failing, run, sample, stress


@pytest.mark.parametrize("kind", failing.KINDS)
def test_a_few_hundred_answers(kind):
    device = failing.create(kind)
    stress.stress(device, 400, ["onnx", "to_static"])
    with contextlib.suppress(IndexError):
        device._plugin.close()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", sample(["custom_cpu", "opencl_gpu", "frozen"], 1))
def test_ten_thousand_answers_with_pytorch_too(kind):
    env = {"DEVICE_SDK_PLUGINS": failing.library(kind)} if kind == "frozen" else {}
    command = ("-m", "support.stress", kind, "2000" if SAMPLED else "10000", *stress.DOORS)
    run(sys.executable, *command, env=env, cwd=ROOT / "tests")
