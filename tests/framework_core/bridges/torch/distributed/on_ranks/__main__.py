"""Reads jobs, one on each line, and answers with how each rank ended.

It imports PyTorch once, and forks the ranks with the variables that torchrun would give them.
"""

import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import collectives
import common
import failures
import torch
import torch.distributed as dist
import training

from framework_core.bridges.torch import native, register

CLONE_NEWNET = 0x40000000


def be_rank(job, rank, folder, listener):
    count, hosts = job["ranks"], job.get("hosts")
    local_count = count // len(hosts or "1")
    place = {"RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": local_count}
    place |= {"LOCAL_RANK": rank % local_count, **job.get("variables", {})}
    for name, value in place.items():
        os.environ.pop(name) if value is None else os.environ.update({name: str(value)})
    with (folder / f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    how = {"timeout": timedelta(seconds=job.get("timeout", 120)), "rank": rank, "world_size": count}
    if hosts:
        with Path("/run/netns", hosts[rank // local_count]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    common.device = torch.device(register(job["plugin"]))
    common.folder, common.job = folder, job
    common.meet("registered")  # so that a short time-out counts no start-up
    if not hosts:
        own = {"master_listen_fd": listener.detach()} if rank == 0 else {}
        how["store"] = dist.TCPStore(*job["server"], count, rank == 0, **own)
    listener.close()
    if job.get("binds"):
        how["device_id"] = torch.accelerator.current_device_index()
    dist.init_process_group(job.get("backend"), **how)
    for name in job["scenarios"]:
        module, function = name.split(".")
        getattr(
            {"collectives": collectives, "failures": failures}.get(module, training), function
        )()
        print("passed", name, flush=True)
    if job.get("destroys", True):
        dist.destroy_process_group()
    sys.exit(0)


def outcomes(processes, folder, job):
    """Ranks that are `stuck` cannot end by themselves, and are killed after the others."""
    limit, ended = time.monotonic() + job.get("patience", 300), {}
    for rank, process in sorted(enumerate(processes), key=lambda x: x[0] == job.get("stuck")):
        watch = os.pidfd_open(process)
        left = 0 if rank == job.get("stuck") else max(limit - time.monotonic(), 0)
        if not select.select([watch], [], [], left)[0]:
            os.kill(process, signal.SIGKILL)
        os.close(watch)
        status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        ended[rank] = {"status": status, "output": (folder / f"{rank}.log").read_text()}
    return [ended[rank] for rank in sorted(ended)]


native.build()
gc.freeze()
for line in sys.stdin:
    job, processes = json.loads(line), []
    folder = Path(tempfile.mkdtemp(dir=sys.argv[1]))
    listener = socket.create_server(("127.0.0.1", 0))
    job["server"] = listener.getsockname()
    for rank in range(job["ranks"]):
        processes.append(os.fork() or be_rank(job, rank, folder, listener))
    listener.close()
    print(json.dumps(outcomes(processes, folder, job)), flush=True)
