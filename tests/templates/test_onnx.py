"""The project for a compiler that takes ONNX, as a vendor meets it."""

import json

import numpy as np
import pytest
from support import SAMPLED, models, offline
from support.scaffolds import VendorEnvironment


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_it_is_certified_as_it_comes_and_runs_minilm_as_one_graph(tmp_path):
    vendor, project = VendorEnvironment(tmp_path / "venv"), tmp_path / "acme"
    route = ("--kind", "ipu", "--language", "python", "--compiler", "onnx")
    vendor.run("device-sdk", "new", "acme", *route, cwd=tmp_path)
    vendor.run("pip", "install", project)
    path, feed = models.minilm()
    vendor.variables |= offline.variables(tmp_path)

    options = (
        "--quick",
        "--json",
        "report.json",
        *["--rounds", "0", "--ops", "memory,exp"] * SAMPLED,
    )
    vendor.run("device-sdk", "check", "acme", *options, cwd=project, timeout=2400)
    report = json.loads((project / "report.json").read_text())
    assert report["device"]["type"] == "simulated"
    assert SAMPLED or report["level"] == "graph"

    np.savez(tmp_path / "feed.npz", **feed)
    script = __file__.replace("test_onnx", "run_model")
    done = vendor.run(vendor.python, "-P", script, path, "acme", cwd=tmp_path)
    found = json.loads(done.stdout)["acme"]
    assert (found["fallbacks"], sum(found["launches"].values())) == ({}, 1)
    expected = models.onnxruntime_outputs(path, feed)[0]
    np.testing.assert_allclose(np.load(tmp_path / "acme.npy"), expected, atol=1e-4)
