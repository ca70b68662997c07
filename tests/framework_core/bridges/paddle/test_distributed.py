"""`paddle.distributed` under Paddle's own launcher. The checks are in on_ranks/."""

import json
import math
import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, SAMPLED, device_sdk, manual, run, sample

from device_sdk import InvalidArgumentError
from device_sdk.host.backends import Backend
from framework_core.bridges.paddle.distributed import launching

ON_RANKS = Path(__file__).with_name("on_ranks")
LAUNCH = (sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1")
CALLS = ["reductions", "movements", "messages", "subgroups", "resharding", "partial_values"]
CALLS += ["rows_reach_their_experts", "routing", "kernels_of_a_program", "split_layers"]
FORMS = ["data_parallel", "tensor_parallel", "pipeline_parallel", "shard_tensor"]
FORMS += ["sharding_stage1", "sharding_stage2", "sharding_stage3", "mixture_of_experts"]
EVEN = ["shard_tensor_in_stages", "data_parallel_to_static", "gates_with_a_capacity"]
EVEN += ["collectives_in_a_program", "shard_tensor_to_static", "sharded_optimizer_to_static"]
EVEN += ["tensor_parallel_to_static"]
HYBRID = ["tensor_and_pipeline", "data_and_pipeline", "data_and_tensor"]


def launch(ranks, folder, *script, env=None, **keywords):
    """Gives what the launcher has printed, and each rank's log."""
    variables = {"DEVICE_SDK_FALLBACK": "error", "PADDLE_PG_TIMEOUT": "90000"} | (env or {})
    command = *LAUNCH, "--nproc_per_node", str(ranks), "--log_dir", folder, *script
    done = run(*command, env=variables | {"OMP_NUM_THREADS": "1"}, cwd=folder, **keywords)
    return done, [(folder / f"workerlog.{rank}").read_text() for rank in range(ranks)]


def passed(plugin, ranks, checks, folder):
    log = launch(ranks, folder, ON_RANKS / "run.py", plugin, *checks)[1][0]
    print(*re.findall(r"^(?:passed|largest).*", log, re.MULTILINE), sep="\n")
    assert re.findall(r"^passed: (.*)", log, re.MULTILINE) == checks
    return log


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("ranks", "checks"),
    [(2, CALLS + FORMS + EVEN), (3, CALLS + FORMS), (4, CALLS + FORMS + EVEN + HYBRID)][
        : 1 if SAMPLED else None
    ],
)
def test_every_call_and_form_of_parallelism_through_the_plugin(ranks, checks, tmp_path):
    assert "all_reduce went through the plugin" in passed("custom_cpu", ranks, checks, tmp_path)


@pytest.mark.heavy
def test_a_plugin_without_collectives_is_staged(tmp_path):
    checks = CALLS[:4] if SAMPLED else CALLS + FORMS
    assert "all_reduce went through the host" in passed("opencl_gpu", 2, checks, tmp_path)


CALL = r"all_reduce\(float32\[4\], sum\), which is call 2 of group 0"
FAULTS = {
    "dies": rf"{CALL}.*rank 1|all_reduce.* failed in group 0.*rank 1",
    "hangs": rf"rank 1 has not called {CALL}.*hangs",
    "leaves": rf"rank 1 has not called {CALL}.*left the job",
    "differs": r"rank 0 called all_reduce\(float32\[4\], sum\), and rank 1 broadcast",
    "skips_a_group": r"making group \d+ \(ranks 0, 1\) failed: rank 1 did not join",
}
FAILURES = [(plugin, fault) for plugin in ("custom_cpu", "opencl_gpu") for fault in FAULTS]


@pytest.mark.heavy
@pytest.mark.parametrize(("plugin", "fault"), sample(FAILURES, 2))
def test_a_fault_ends_the_job_and_its_error_names_the_rank_and_the_call(plugin, fault, tmp_path):
    script, env = (ON_RANKS / "failing.py", plugin, fault), {"PADDLE_PG_TIMEOUT": "8000"}
    done, logs = launch(2, tmp_path, *script, env=env, status=None, timeout=120)
    assert done.returncode != 0
    assert re.search(FAULTS[fault], done.stdout), done.stdout
    assert "result [" not in "".join(logs)


@pytest.mark.heavy
def test_the_pages_script_runs_with_and_without_the_variable(tmp_path):
    source = manual.program("paddle-distributed.md")
    (tmp_path / "train.py").write_text(source)
    (tmp_path / "plain.py").write_text(source[source.index("import paddle\n") :])
    runs = [("train.py", {}), ("plain.py", {"DEVICE_SDK_PADDLE": "custom_cpu"})]
    for script, env in runs[SAMPLED:]:
        env["DEVICE_SDK_OPTIONS"] = "custom_cpu.devices=2"
        logs = launch(2, tmp_path, "--log_overwrite", "1", script, env=env)[1]
        lines = [re.search(r"^rank \d on (\S+): (.*)", log, re.MULTILINE) for log in logs]
        assert [line[1] for line in lines] == ["custom_cpu:0", "custom_cpu:1"]
        assert lines[0][2] == lines[1][2]


LAYOUTS = [("--tensor", "2"), ("--pipeline", "2"), ("--recompute", "1")]


@pytest.mark.heavy
@pytest.mark.parametrize("layout", sample(LAYOUTS, 1), ids="".join)
def test_the_example_learns_its_rule(layout, tmp_path):
    log = launch(2, tmp_path, ROOT / "examples/train_paddle_parallel.py", *layout)[1][0]
    losses = [float(x) for x in re.findall(r"^step \d+ loss (\S+)", log, re.MULTILINE)]
    guessing = math.log(64)  # among its words
    assert len(losses) == 20
    assert losses[0] > 0.9 * guessing
    assert losses[-1] < 0.1 * guessing


@pytest.mark.heavy
@pytest.mark.skipif(SAMPLED, reason="it starts several jobs")
def test_the_tuners_page_tunes_the_example(tmp_path):
    (command,) = manual.commands("tuning.md")
    words = [str(ROOT / x) if x.startswith("examples/") else x for x in manual.words(command)]
    at = words.index("python")
    given = "--max-trials", "1", *words[2:at], *LAUNCH, *words[at + len(LAUNCH) - 2 :]
    assert "The best is data2" in device_sdk("tune", *given, cwd=tmp_path).stdout
    (trial,) = json.loads((tmp_path / "tuning/trials.json").read_text())["trials"]
    assert 0 < trial["peak_memory"] < 2**26


@pytest.mark.heavy
@pytest.mark.skipif(SAMPLED, reason="the launcher's tests have the same ranks")
def test_spawn_starts_a_rank_for_each_device(tmp_path):
    (tmp_path / "spawning.py").write_text("""
import paddle, paddle.distributed as dist

def main():
    dist.init_parallel_env()
    dist.all_reduce(x := paddle.ones([2]))
    assert (str(x.place), x.tolist()) == (f"Place(custom_cpu:{dist.get_rank()})", [2, 2])

if __name__ == "__main__":
    dist.spawn(main, nprocs=2)
""")
    env = {"DEVICE_SDK_PADDLE": "custom_cpu", "DEVICE_SDK_OPTIONS": "custom_cpu.devices=2"}
    run(sys.executable, "spawning.py", env=env, cwd=tmp_path, timeout=120)


def test_a_rank_gets_what_a_launcher_without_the_plugin_leaves_out(monkeypatch):
    plugin, flag = Backend.find("custom_cpu"), "FLAGS_selected_custom_cpus"
    monkeypatch.setattr(os, "environ", {"PADDLE_DISTRI_BACKEND": "gloo"})
    launching.choose_backend(plugin, 0)
    assert (launching.device_index(plugin), os.environ) == (None, {"PADDLE_DISTRI_BACKEND": "gloo"})
    os.environ.update(PADDLE_TRAINERS_NUM="8", PADDLE_LOCAL_RANK=str(plugin.device_count))
    launching.choose_backend(plugin, launching.device_index(plugin))
    assert (os.environ["PADDLE_DISTRI_BACKEND"], os.environ[flag]) == ("xccl", "0")
    os.environ["PADDLE_PG_TIMEOUT"] = "soon"
    with pytest.raises(InvalidArgumentError, match="PADDLE_PG_TIMEOUT must be a whole number"):
        launching.timeout()
