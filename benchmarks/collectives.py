"""custom_cpu's all-reduce between two ranks: a large one against bare mpi4py, and a small one
against PyTorch's gloo. Each call is timed to its completion, on rank 0's clock."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import race, report

import framework_core as fc
from framework_core import distributed

LARGE_BYTES = 64 << 20
LARGE_CALLS, ROUNDS = 4, 9
SMALL_CALLS = 500  # each doubles the value, and a float64 holds the result
LOOPBACK = ("GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE")


def large(device):
    from mpi4py import MPI  # importing it starts MPI, which only a rank may do

    terms = np.random.default_rng(0).standard_normal((2, LARGE_BYTES // 4), np.float32)
    own = terms[distributed.rank()]
    x, in_place, apart = fc.asarray(own.copy(), device=device), own.copy(), np.zeros_like(own)

    def ours():
        distributed.all_reduce(x)
        device.synchronize()

    contenders = {
        "custom_cpu": ours,
        "mpi4py in place": lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, in_place),
        "mpi4py": lambda: MPI.COMM_WORLD.Allreduce(own, apart),
    }
    timings = race(contenders, calls=LARGE_CALLS, rounds=ROUNDS)
    total, doublings = terms.sum(0), ROUNDS * (1 + LARGE_CALLS) - 1
    assert np.array_equal(apart, total)
    for result in (x.numpy(), in_place):
        assert np.array_equal(result, total * 2.0**doublings)
    return timings


def small(device, folder):
    import torch

    rank = distributed.rank()
    store = torch.distributed.FileStore(str(Path(folder, "store")), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)

    def summing(make, all_reduce, wait):
        def run():
            x = make(np.array([1.0 + rank]))
            for _ in range(SMALL_CALLS):
                all_reduce(x)
                wait()
            assert x.item() == 3 * 2.0 ** (SMALL_CALLS - 1)

        return run

    contenders = {
        "custom_cpu": summing(fc.asarray, distributed.all_reduce, device.synchronize),
        "gloo": summing(torch.tensor, torch.distributed.all_reduce, lambda: None),
    }
    timings = race(contenders, rounds=ROUNDS)
    torch.distributed.destroy_process_group()
    for timing in timings.values():
        timing.rounds[:] = [seconds / SMALL_CALLS for seconds in timing.rounds]
    return timings


def run_rank(folder: str) -> None:
    device = distributed.init("custom_cpu")
    large_timings, small_timings = large(device), small(device, folder)
    if distributed.rank() == 0:
        report("all-reduce of 64 MiB, 2 ranks", large_timings, rate_at_least=1.0)
        report("all-reduce of 8 bytes, 2 ranks", small_timings, time_at_most=0.1)


def start_ranks() -> None:
    mpiexec = (Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-iface", "lo")
    with tempfile.TemporaryDirectory() as folder:
        command = (*mpiexec, "-hosts", "127.0.0.1", "-n", "2", sys.executable, __file__, folder)
        subprocess.run(command, env=os.environ | dict.fromkeys(LOOPBACK, "lo"), check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        with fc.fallback("error"):
            run_rank(sys.argv[1])
    else:
        start_ranks()
