"""Run on every rank: `failing.py PLUGIN FAULT`. The last rank has the fault."""

import os
import signal
import sys
import time

from ranks import RANK, SIZE, dist, paddle

FAULT = sys.argv[2] if RANK == SIZE - 1 else ""
x = paddle.ones([4])
dist.all_reduce(x)
x.numpy()
if FAULT == "dies":
    os.kill(os.getpid(), signal.SIGKILL)
if FAULT in ("hangs", "skips_a_group"):
    time.sleep(600)
if FAULT == "leaves":
    sys.exit()
if sys.argv[2] == "skips_a_group":
    dist.new_group(list(range(SIZE)))
dist.broadcast(x, 0) if FAULT == "differs" else dist.all_reduce(x)
if sys.argv[2] != "differs":  # that one ends the job even if nothing reads the result
    print("result", x.numpy())
