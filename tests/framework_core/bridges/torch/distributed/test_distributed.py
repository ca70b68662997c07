"""torch.distributed on the device. What the ranks do is in on_ranks/."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, SAMPLED, manual, run, sample, scaffolds
from support.hosts import ADDRESSES, two_hosts

pytestmark = pytest.mark.heavy
unsampled = pytest.mark.skipif(SAMPLED, reason="not in the sample")

HERE = Path(__file__).parent
VARIABLES = {"OMP_NUM_THREADS": "1", "DEVICE_SDK_FALLBACK": "error", "GLOO_SOCKET_IFNAME": "lo"}
COLLECTIVES = [
    f"collectives.{name}"
    for name in (
        *("every_collective", "other_reductions", "uneven_and_in_place", "messages", "subgroups"),
        *("asynchronous_work", "host_tensors_and_objects", "mistakes"),
    )
]
FORMS = [
    f"training.{name}"
    for name in (
        *("ddp", "ddp_with_its_options", "fsdp", "fsdp_from_a_checkpoint", "tensor_parallel"),
        *("sequence_parallel", "gpipe", "one_forward_one_backward", "mixture_of_experts"),
        *("interleaved_pipeline", "sync_batch_norm"),
    )
]
SECOND_CALL = "all_reduce(float32[6], max), which is call 2 of the default group"


@contextlib.contextmanager
def launcher(folder, *search_path):
    """A function that runs a job, and gives each rank's exit status and output."""
    folders = filter(None, [*search_path, ROOT / "tests", os.environ.get("PYTHONPATH")])
    variables = os.environ | VARIABLES | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, HERE / "on_ranks", folder]
    with subprocess.Popen(command, env=variables, **pipes) as server:

        def launch(*scenarios, plugin="custom_cpu", ranks=2, **job):
            job |= {"scenarios": scenarios, "plugin": str(plugin), "ranks": ranks}
            print(json.dumps(job), file=server.stdin, flush=True)
            return [(x["status"], x["output"]) for x in json.loads(server.stdout.readline())]

        yield launch


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with launcher(tmp_path_factory.mktemp("jobs")) as launch:
        yield launch


def assert_passes(launch, *scenarios, is_noisy=False, **job):
    outcomes = launch(*scenarios, **job)
    everything = "\n".join(output for _, output in outcomes)
    for status, output in outcomes:
        assert (status, output.count("passed ")) == (0, len(scenarios)), everything
        assert is_noisy or "device-sdk:" not in output, everything


@pytest.fixture
def passes(launch):
    return functools.partial(assert_passes, launch)


@pytest.fixture(scope="module")
def mlu(tmp_path_factory):
    """A new project has few kernels, so the host runs the others."""
    library = scaffolds.build(tmp_path_factory.mktemp("mlu"), "acme_mlu", "mlu")
    return {"plugin": library, "variables": {"DEVICE_SDK_FALLBACK": "allow"}}


@pytest.fixture
def path(request):
    """A job's plugin, by how its data travel."""
    if request.param == "mlu":
        return request.getfixturevalue("mlu")
    return {"plugin": request.param, "staged": request.param == "opencl_gpu"}


def paths(*names):
    return pytest.mark.parametrize("path", names, indirect=True)


# ---- Collectives and training ------------------------------------------------------------------


@paths("custom_cpu", *["opencl_gpu", "mlu"] * (not SAMPLED))
def test_collectives(passes, path):
    passes(*COLLECTIVES, ranks=3, **path)


def test_collectives_are_staged_for_a_plugin_without_streams_or_kernels(passes):
    variables = {"DEVICE_SDK_PLUGINS": str(ROOT / "examples/memory_plugin.py")}
    variables["DEVICE_SDK_FALLBACK"] = "allow"
    passes(*COLLECTIVES, plugin="ram", backend="device_sdk", staged=True, variables=variables)


@pytest.mark.parametrize("ranks", [2] if SAMPLED else [2, 4])
def test_every_form_follows_the_single_device(passes, ranks):
    """With a `device_id`, a mesh splits the default group."""
    both = ["training.fsdp_with_sequence_parallel"] * (ranks == 4)
    passes(*FORMS, *both, ranks=ranks, binds=ranks == 4)


@unsampled
def test_shards_may_be_uneven_and_steps_compiled(passes):
    scenarios = "training.fsdp", "training.mixture_of_experts", "training.compiled"
    passes(*scenarios, ranks=3, backend="cpu:gloo,custom_cpu:device_sdk")


@unsampled
def test_the_usual_recipes(passes):
    passes(
        "training.fsdp_as_large_models_use_it",
        "training.ddp_with_a_sharded_optimizer_and_uneven_inputs",
        backend="device_sdk",
    )


@unsampled
def test_the_second_release_of_pytorch(tmp_path):
    folder = Path(os.environ.get("TEST_SECOND_TORCH") or Path(sys.prefix, "second-torch"))
    assert (folder / "torch").is_dir(), "`make .venv/.second-torch` installs a second PyTorch"
    with launcher(tmp_path, folder) as launch:
        assert_passes(launch, *COLLECTIVES, *FORMS, binds=True)
        assert_passes(launch, "training.only_on_the_cpu")


@paths("opencl_gpu", "mlu")
def test_other_plugins_train(passes, path):
    passes("training.ddp", "training.one_forward_one_backward", **path)


def test_a_program_for_the_cpu_stays_there(passes):
    passes("training.only_on_the_cpu")


def test_a_job_on_gloo_can_have_a_group_for_the_device(passes):
    passes("collectives.one_group_for_the_device", backend="gloo", destroys=False)


def torchrun(*words, prefix=(), env=None, **keywords):
    variables = VARIABLES | {"DEVICE_SDK_TORCH": "custom_cpu", "HF_HUB_OFFLINE": "1"} | (env or {})
    command = (*prefix, sys.executable, "-P", "-m", "torch.distributed.run")
    return run(*command, *map(str, words), env=variables, **keywords)


def on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"


def test_trainer_under_torchrun(tmp_path):
    done = torchrun(*on_loopback(), "--nproc-per-node=2", HERE / "trainer.py", tmp_path)
    for index in range(2):
        assert f"DistributedDataParallel on custom_cpu:{index}" in done.stdout


@pytest.fixture
def example(tmp_path):
    (script := tmp_path / "train.py").write_text(manual.program("pytorch-distributed.md"))
    return script


@unsampled
def test_the_manuals_example_runs(example):
    ((setting, program, *words),) = map(manual.words, manual.commands("pytorch-distributed.md"))
    assert (setting, program) == ("DEVICE_SDK_TORCH=custom_cpu", "torchrun")
    assert "custom_cpu:1" in torchrun(*on_loopback(), *words, cwd=example.parent).stdout


# ---- Failures ----------------------------------------------------------------------------------

#: What the last rank does, and what the others then say.
FAULTS = {
    "dies": [f"rank 2 is missing from {SECOND_CALL}"],
    "raises": [f"rank 2 has not called {SECOND_CALL}: it raised KeyError"],
    "hangs": [f"rank 2 has not called {SECOND_CALL}: it hangs"],
    "freezes": [f"rank 2 is missing from {SECOND_CALL}"],
    "calls_another": ["disagree about call 2", "rank 2 broadcast(float32[6], from rank 0)"],
    "reduces_otherwise": ["all_reduce(float32[6], max), and rank 2 all_reduce(float32[6], min)"],
    "calls_a_barrier": ["all_reduce(float32[6], max), and rank 2 barrier()"],
    "never_starts": ["rank 2 is missing from all_reduce(float32[6], sum), which is call 1"],
}
CASES = [(path, fault) for path in ("custom_cpu", "opencl_gpu", "mlu") for fault in FAULTS]


@pytest.mark.parametrize(("path", "fault"), sample(CASES, 5), indirect=["path"])
def test_a_failure_ends_every_rank_and_names_the_rank_and_the_call(launch, path, fault):
    """Only a rank that is silent takes until the time-out."""
    is_silent = fault in ("hangs", "freezes", "never_starts")
    job = {"timeout": 8 if is_silent else 1000, "patience": 120}
    job["stuck"] = 2 if fault in ("freezes", "never_starts") else None
    *others, (status, last) = launch(f"failures.{fault}", ranks=3, **job, **path)
    assert status == (-9 if fault in ("dies", "freezes", "never_starts") else 1), last
    for status, output in others:
        assert (status, "got [" in output) == (1, False), output
        assert all(text in output for text in FAULTS[fault]), output


def test_a_library_that_notices_nothing_does_not_hide_a_disagreement(launch, tmp_path):
    variables = {"DEVICE_SDK_PLUGINS": str(ROOT / "tests/support/linked.py")}
    variables |= {"LINKED_FOLDER": str(tmp_path), "DEVICE_SDK_FALLBACK": "allow"}
    outcomes = launch("failures.reduces_otherwise", plugin="linked", ranks=3, variables=variables)
    assert any(status == 1 and FAULTS["reduces_otherwise"][0] in x for status, x in outcomes)


@unsampled
def test_ranks_of_a_subgroup_have_their_numbers_in_the_job(launch):
    _, (status, output), _ = launch("failures.dies_in_a_subgroup", ranks=3)
    assert status == 1
    assert "rank 2 has died or left, and rank 1 waits in all_reduce(max)" in output
    assert "call 2 of group 1 of ranks [1, 2]" in output


@unsampled
@paths("custom_cpu", "opencl_gpu")
def test_a_message_of_another_size_is_refused(launch, path):
    (status, output), _ = launch("failures.sends_too_much", **path)
    assert (status, "got [" in output) == (1, False)
    assert "rank 0 called send/recv(float32[6]), and rank 1 send/recv(float32[7])" in output


@pytest.mark.parametrize("destroys", sample([False, True], 1))
def test_a_failure_that_nothing_waited_for_fails_the_job(launch, destroys):
    for status, output in launch("failures.is_not_waited_for", destroys=destroys):
        assert status == 1, output
        assert "all_reduce(float32[3], sum), and rank 1 all_reduce(float32[4], sum)" in output


def test_a_program_may_catch_a_failure_and_start_again(passes):
    passes("failures.is_caught", is_noisy=True)


@unsampled
@paths("custom_cpu", "opencl_gpu")
@pytest.mark.parametrize("destroys", [False, True])
def test_the_end_waits_for_a_send_and_not_for_a_spare_receive(passes, path, destroys):
    passes("failures.leaves_a_receive_open", destroys=destroys, is_noisy=True, **path)


# ---- Between simulated hosts -------------------------------------------------------------------


@pytest.fixture
def hosts():
    if not (os.environ.get("CI") or (os.geteuid() == 0 and shutil.which("ip"))):
        pytest.skip("network namespaces need root and iproute2")
    with two_hosts(delay=0.002) as made:
        yield made


def on(hosts, ranks=2):
    """Nothing names an interface, so the ranks must find their addresses."""
    variables = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": None}
    return {"hosts": hosts.names, "cut": hosts.cut, "variables": variables, "ranks": ranks}


@pytest.mark.parametrize("ranks", [2] if SAMPLED else [2, 4])
def test_two_hosts_train_over_the_plugins_collectives(passes, hosts, ranks):
    more = COLLECTIVES[:5] * (ranks == 4)
    passes("collectives.is_delayed", "training.ddp", "training.fsdp", *more, **on(hosts, ranks))


def test_a_cut_link_ends_the_job_on_both_hosts(launch, hosts):
    outcomes = launch("training.until_the_link_is_cut", timeout=8, patience=120, **on(hosts))
    for rank, (status, output) in enumerate(outcomes):
        assert status == 1, output
        assert f"rank {1 - rank} is missing from all_reduce(float32[" in output, output


@unsampled
def test_torchrun_on_two_hosts(hosts, example):
    def node(number):
        words = "--nnodes=2", f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}", example
        prefix = "ip", "netns", "exec", hosts.names[number], "env", "-u", "GLOO_SOCKET_IFNAME"
        return torchrun(*words, prefix=prefix, timeout=300).stdout

    with ThreadPoolExecutor(2) as threads:
        assert all("custom_cpu:0" in output for output in threads.map(node, range(2)))
