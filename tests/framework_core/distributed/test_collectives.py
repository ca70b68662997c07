"""Collectives on one rank and on several, through a plugin's library and through MPI."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, SAMPLED, python, run, sample
from support.mpi import mpiexec

import device_sdk as sdk
import framework_core as fc
from framework_core import distributed
from framework_core.core.variable import AutogradError
from framework_core.distributed import cores

EVERY = Path(__file__).with_name("every_collective.py")
START = """
import os, sys, numpy as np, device_sdk as sdk, framework_core as fc
from framework_core import distributed
def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\\n")
"""


def linked(folder):
    return {"DEVICE_SDK_PLUGINS": ROOT / "tests/support/linked.py", "LINKED_FOLDER": folder}


def test_one_rank_needs_no_launcher_and_no_mpi(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('not installed')")
    done = run(sys.executable, EVERY, "custom_cpu", "whole", env={"PYTHONPATH": tmp_path})
    assert done.stdout == "alone\n"


@pytest.mark.parametrize(("machines", "path"), [(1, "plugin"), (2, "staged")])
def test_two_ranks(machines, path):
    assert mpiexec(2, EVERY, "custom_cpu", "quick", machines=machines).stdout == f"{path}\n"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("plugin", "ranks", "machines", "path"),
    [
        ("custom_cpu", 3, 2, "staged"),
        ("custom_cpu", 3, 1, "plugin"),
        ("custom_cpu", 4, 1, "plugin"),
        ("opencl_gpu", 2, 1, "staged"),
        ("opencl_gpu", 4, 1, "staged"),
    ][: 1 if SAMPLED else None],
)
def test_every_dtype_and_reduction(plugin, ranks, machines, path):
    assert mpiexec(ranks, EVERY, plugin, "whole", machines=machines).stdout == f"{path}\n"


@pytest.mark.parametrize(
    ("plugin", "ranks", "machines", "seeds"),
    [
        ("custom_cpu", 2, 1, 6),
        *(
            pytest.param(*each, marks=pytest.mark.heavy)
            for each in [
                ("custom_cpu", 3, 2, 6),
                ("custom_cpu", 4, 1, 60),
                ("opencl_gpu", 2, 1, 30),
            ][: 1 if SAMPLED else None]
        ),
    ],
)
def test_captured_collectives_agree_with_numpy(plugin, ranks, machines, seeds):
    script = EVERY.with_name("captured_collectives.py")
    assert len(mpiexec(ranks, script, plugin, seeds, machines=machines).stdout.split()) == 5


@pytest.mark.heavy
@pytest.mark.parametrize("unreachable", sample(["", "1"], 1))
def test_what_a_library_declines_is_staged_and_each_rank_has_a_device(unreachable, tmp_path):
    source = """
device = distributed.init("linked")
rank = distributed.rank()
assert device is sdk.get_device() is sdk.get_device("linked") is distributed.init("linked")
kinds = ("f4", "linked"), ("i4", "linked"), ("f4", "linked:0"), ("f4", "custom_cpu")
tensors = [fc.asarray(np.array([rank + 1, 7], dtype), device=where) for dtype, where in kinds]
for pending in [distributed.start_all_reduce(x) for x in tensors]:
    pending.wait()
for x in tensors:
    distributed.all_reduce(x)
    assert x.tolist() == [6, 28] and distributed.all_gather(x).device is x.device
assert not device.fallback_counts()
say(rank, device)
"""
    done = mpiexec(2, START + source, env=linked(tmp_path) | {"LINKED_UNREACHABLE": unreachable})
    assert sorted(done.stdout.splitlines()) == ["0 linked:0", "1 linked:1"]
    assert len(list(tmp_path.iterdir())) == (0 if unreachable else 2 * 6)


@pytest.mark.heavy
@pytest.mark.parametrize("machines", sample([2, 1], 1))
def test_a_started_collective_needs_neither_the_caller_nor_its_stream(machines, tmp_path):
    """Rank 1 comes only after rank 0 has computed, and rank 0 waits only after rank 1 is done."""
    source = """
import pathlib, time
from device_sdk import profiler
def until(name):
    while not pathlib.Path(sys.argv[1], name).exists():
        time.sleep(0.01)
device, x = distributed.init("custom_cpu", timeout=60), fc.ones(1 << 20)
with profiler.profile() as trace:
    if distributed.rank() == 0:
        pending = distributed.start_all_reduce(x)
        assert float(fc.sum(fc.ones(9))) == 9
        pathlib.Path(sys.argv[1], "computed").touch()
        until("reduced")
        pending.wait()
    else:
        until("computed")
        distributed.all_reduce(x)
        device.synchronize()
        pathlib.Path(sys.argv[1], "reduced").touch()
assert (x.numpy() == 2).all()
say(*sorted({event.kind for event in trace.events if event.name == "all_reduce"}))
"""
    done = mpiexec(2, START + source, tmp_path, machines=machines, timeout=120)
    assert done.stdout.splitlines() == ["range" if machines == 2 else "collective launch"] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("machines", [2, 1])
def test_counts_past_32_bits(machines):
    source = """
distributed.init("custom_cpu")
x = fc.full(int(sys.argv[1]), distributed.rank() + 1, dtype=fc.int8)
x[-1] = 20
distributed.all_reduce(x)
assert x[-3:].tolist() == [3, 3, 40] and int(fc.min(x)) == 3 == int(fc.max(x[:-1]))
"""
    mpiexec(2, START + source, 2 ** (24 if SAMPLED else 31) + 5, machines=machines)


@pytest.mark.heavy
def test_ranks_divide_the_cores_and_a_forked_child_is_refused():
    source = """
device = distributed.init("custom_cpu")
if os.fork() == 0:
    for call in (distributed.barrier, lambda: distributed.new_group([1, 0])):
        try:
            call()
        except sdk.DeviceError as error:
            say("forked" in str(error))
    sys.exit(0)
assert os.wait()[1] == 0
distributed.barrier()
say("cores", *os.sched_getaffinity(0))
assert f" {max(len(os.sched_getaffinity(0)), 1)} thread" in device.info.name
"""
    lines, all_cores = mpiexec(2, START + source).stdout.splitlines(), os.sched_getaffinity(0)
    assert lines.count("True") == 4
    taken = [int(core) for line in lines if line != "True" for core in line.split()[1:]]
    assert sorted(taken) == sorted(all_cores) * (1 if len(all_cores) > 1 else 2)


@given(st.integers(1, 40), st.integers(1, 40))
def test_shares_of_cores_are_even(count, ranks):
    shares = [cores.share_of(range(count), rank, ranks) for rank in range(ranks)]
    users = np.bincount([core for share in shares for core in share], minlength=count)
    assert users.min() >= 1
    assert users.sum() == max(count, ranks)
    assert np.ptp(users) <= 1
    assert np.ptp([len(share) for share in shares]) <= 1


def test_a_launched_rank_must_init_and_needs_the_extra():
    source = """
sys.modules["mpi4py"] = None
for call in (distributed.rank, distributed.init):
    try:
        call()
    except sdk.Error as error:
        print(error)
"""
    first, second = python(START + source, env={"PMI_SIZE": "2"}).stdout.splitlines()
    assert "call distributed.init first" in first
    assert "pip install 'device-sdk[mpi]'" in second


CALLS = {
    "all_reduce": distributed.all_reduce,
    "start_all_reduce": distributed.start_all_reduce,
    "reduce": lambda x: distributed.reduce(x, 0),
    "broadcast": lambda x: distributed.broadcast(x, 0),
    "all_gather": distributed.all_gather,
    "reduce_scatter": distributed.reduce_scatter,
    "all_to_all": distributed.all_to_all,
    "exchange": lambda x: distributed.exchange({0: x}, {0: fc.zeros(1)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_gradient_is_dropped_silently(name):
    x = fc.ones(1)
    x.requires_grad = True
    with pytest.raises(AutogradError, match=f"no gradient flows through {name}"):
        CALLS[name](x)
    with fc.no_grad():
        CALLS[name](x)


def test_wrong_arguments_are_named():
    x, frozen = fc.ones(2), fc.ones(2)
    frozen._freeze()
    for text, call in {
        "takes a tensor, not list": lambda: distributed.all_reduce([1]),
        "one of sum, prod, min, max, not 'mean'": lambda: distributed.all_reduce(x, "mean"),
        "have no max": lambda: distributed.all_reduce(fc.asarray([1j]), "max"),
        "repeats elements": lambda: distributed.all_reduce(fc.broadcast_to(x, (2, 2))),
        "constant": lambda: distributed.broadcast(frozen, 0),
        "has no rank 1": lambda: distributed.reduce(x, 1),
        "for each of 1 ranks": lambda: distributed.all_to_all(x),
        "to itself": lambda: distributed.send(x, 0),
        "overlaps another": lambda: distributed.exchange({0: x}, {0: x}),
        "cannot be received into": lambda: distributed.exchange({0: x}, {0: fc.ones(3)}),
        "takes dicts": lambda: distributed.exchange([x], [x]),
        "comes from new_group": lambda: distributed.barrier(group=[0]),
        r"distinct ranks from 0 to 0, not \[0, 0\]": lambda: distributed.new_group([0, 0]),
        "positive number of seconds": lambda: distributed.init(timeout=0),
    }.items():
        with pytest.raises(sdk.Error, match=text):
            call()
