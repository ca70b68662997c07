"""Run on every rank by Paddle's launcher: `run.py PLUGIN CHECK...`. Each prints how it went."""

import sys
import traceback

import calls
import experts
import placements
import training
from ranks import RANK, dist

for name in sys.argv[2:]:
    check = next(vars(x)[name] for x in (calls, experts, placements, training) if name in vars(x))
    try:
        check()
    except Exception:
        traceback.print_exc()
        raise SystemExit(f"{name} failed on rank {RANK}") from None
    dist.barrier()
    print(f"passed: {name}")
