"""Run by each rank. Rank 1 goes wrong in the named way, and no rank may then get a result."""

import contextlib
import os
import signal
import sys
import time

import framework_core as fc
from device_sdk import DeviceError, get_device
from framework_core import distributed

plugin, fault = sys.argv[1:]
timeout = 600
if fault in ("absent", "unreceived", "other group"):  # only the time-out can find these
    from mpi4py import MPI

    get_device(plugin)
    MPI.COMM_WORLD.Barrier()  # a slow start is not to use it up
    timeout = 3
if fault == "no init":
    timeout = 1
    if os.environ["PMI_RANK"] == "1":
        time.sleep(600)

device = distributed.init(plugin, timeout=timeout)
x = fc.ones(4, dtype=fc.float32)
distributed.all_reduce(x)
assert x.tolist() == [distributed.world_size()] * 4


def caught():
    with contextlib.suppress(DeviceError):
        distributed.all_reduce(x[: 1 + distributed.rank()])
        device.synchronize()
    sys.exit(0)


def unread(count):
    distributed.start_all_reduce(x[:count])
    sys.exit(0)


def usual():
    distributed.all_reduce(x)


right, wrong = {
    "killed": (usual, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "raises": (usual, lambda: {}["oops"]),
    "exits": (usual, lambda: sys.exit(0)),
    "vanishes": (usual, lambda: os._exit(0)),
    "absent": (usual, lambda: time.sleep(600)),
    "kind": (usual, lambda: distributed.broadcast(x, 0)),
    "count": (usual, lambda: distributed.all_reduce(x[:3])),
    "empty": (usual, lambda: distributed.all_reduce(x[:0])),
    "dtype": (usual, lambda: distributed.all_reduce(fc.ones(4, dtype=fc.int32))),
    "reduction": (usual, lambda: distributed.all_reduce(x, "max")),
    "root": (lambda: distributed.broadcast(x, 0), lambda: distributed.broadcast(x, 1)),
    "message": (lambda: distributed.receive(x, 1), lambda: (distributed.send(x[:3], 0), usual())),
    "unreceived": (lambda: distributed.receive(x, 1), lambda: time.sleep(600)),
    "other group": (lambda: distributed.new_group([0, 1]), lambda: distributed.new_group([1, 0])),
    "caught": (caught, caught),
    "unread": (lambda: unread(4), lambda: unread(3)),
}[fault]
(wrong if distributed.rank() == 1 else right)()
print("result", x.tolist(), flush=True)
