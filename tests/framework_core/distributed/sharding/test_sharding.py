"""Sharded tensors on real ranks. The checks themselves are the jobs in on_ranks/."""

import functools
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, SAMPLED, manual, python, run, transformer
from support.mpi import mpiexec

from framework_core import io

SCRIPT = Path(__file__).with_name("on_ranks")
STEPS = 6 if SAMPLED else 20
MESHES = ("2", "3", "4", "2x2")
EVERYWHERE = [(device, mesh) for device in ("custom_cpu", "opencl_gpu") for mesh in MESHES]


def on_ranks(device, mesh, *jobs):
    ranks = math.prod(map(int, mesh.split("x")))
    return json.loads(mpiexec(ranks, SCRIPT, device, mesh, *jobs, timeout=900).stdout)


@functools.cache
def single_process_losses():
    return transformer.train(*transformer.build(None, transformer.DROPOUT), range(STEPS))


def test_a_program_runs_unchanged_as_one_rank():
    jobs = ("behaviour", "losses=3", "views=10", "capture")
    done = run(sys.executable, SCRIPT, "custom_cpu", "1", *jobs, env={"PYTHONPATH": ROOT / "tests"})
    results = json.loads(done.stdout)
    np.testing.assert_allclose(results["losses"], single_process_losses()[:3], 0, 1e-4)


def test_importing_the_framework_does_not_load_sharding():
    python("import sys, framework_core; assert 'framework_core.distributed' not in sys.modules")


@pytest.mark.heavy
@pytest.mark.parametrize(("device", "mesh"), [("custom_cpu", "2")] if SAMPLED else EVERYWHERE)
def test_an_annotated_transformer_follows_one_process_with_megatrons_collectives(device, mesh):
    losses = on_ranks(device, mesh, f"losses={STEPS}", "collectives")["losses"]
    expected = single_process_losses()
    print(f"largest difference in loss: {np.abs(np.subtract(losses, expected)).max():.1e}")
    assert expected[-1] < expected[0] / 2
    np.testing.assert_allclose(losses, expected, 0, 1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize(("device", "mesh"), [("custom_cpu", "2")] if SAMPLED else EVERYWHERE)
def test_a_captured_step_follows_one_process_and_captured_programs_numpy(device, mesh):
    count = 8 if SAMPLED or device == "opencl_gpu" else 32
    jobs = [f"captured_{name}=0:{count}" for name in ("programs", "gradients")]
    jobs += ["capture"] * ("x" not in mesh)
    results = on_ranks(device, mesh, f"captured_losses={STEPS}", *jobs)
    for losses in results["captured_losses"]:
        np.testing.assert_allclose(losses, single_process_losses(), 0, 1e-4)


#: How many seeds each job takes; for `catalogue` and `gradients`, for each op.
SEEDS = {"resharding": 64, "views": 96, "programs": 24, "catalogue": 8, "gradients": 8}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("device", "mesh", "first", "share"),
    [("custom_cpu", "2x2", 1, 1 / 8)]
    if SAMPLED
    else [("custom_cpu", "3", 0, 2), ("custom_cpu", "2x2", 16, 2), ("opencl_gpu", "2", 4, 1 / 4)],
)
def test_random_ops_views_and_placements_agree_with_numpy(device, mesh, first, share):
    jobs = (f"{job}={first}:{first + int(count * share)}" for job, count in SEEDS.items())
    cases = on_ranks(device, mesh, *jobs)
    print(cases)
    assert cases.keys() == SEEDS.keys()
    assert min(cases.values()) > 0


@pytest.mark.heavy
def test_a_checkpoint_loads_under_any_number_of_ranks(tmp_path):
    path, plain = tmp_path / "my run.safetensors", tmp_path / "plain.safetensors"
    expected = single_process_losses()[3:6]
    model, optimizer = transformer.build(None, transformer.DROPOUT)
    transformer.train(model, optimizer, range(3))
    io.save(plain, **transformer.parts(model, optimizer))

    results = on_ranks("custom_cpu", "3", f"save={path}", f"resume={plain}")
    histories = [results["save"], results["resume"]]
    for device, mesh in [] if SAMPLED else [("custom_cpu", "2x2"), ("opencl_gpu", "2")]:
        histories.append(on_ranks(device, mesh, f"resume={path}")["resume"])
    model, optimizer = transformer.build(None, transformer.DROPOUT)
    io.load(path, **transformer.parts(model, optimizer))
    histories.append(transformer.train(model, optimizer, range(3, 6)))
    np.testing.assert_allclose(histories, [expected] * len(histories), 0, 1e-4)
    assert sorted(tmp_path.iterdir()) == [path, plain]


@pytest.mark.heavy
@pytest.mark.parametrize("mesh", ["2"] if SAMPLED else ["2", "3"])
def test_sharded_tensors_behave_as_plain_ones(mesh):
    assert on_ranks("custom_cpu", mesh, "behaviour", "autocast")["behaviour"] > 10


@pytest.mark.parametrize(
    "ranks", [1, *(pytest.param(n, marks=pytest.mark.heavy) for n in ([] if SAMPLED else [2, 3]))]
)
def test_the_manuals_example_runs(ranks, tmp_path):
    source = manual.program("sharding.md")
    python(source, cwd=tmp_path) if ranks == 1 else mpiexec(ranks, source, cwd=tmp_path)
    assert io.read(tmp_path / "run.safetensors")[0]["model.mlp.0.weight"].shape == (128, 32)
