"""The process of a rank other than 0. It speaks to its worker as a worker does to the runner."""

import ctypes
import gc
import json
import os
import signal
import sys

from device_sdk.conformance import collective_cases, communicator_cases  # noqa: F401 - they register
from device_sdk.conformance.config import Config
from device_sdk.conformance.context import Context
from device_sdk.conformance.ranks import Follower

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # A rank that hangs inside the plugin would not notice that its pipe has closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    settings = json.loads(sys.stdin.readline())
    if os.getppid() != settings["leader"]:
        return
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as answers:
        follower = Follower(Context(settings, Config()), settings["rank"], answers)
        gc.freeze()
        follower.serve()


if __name__ == "__main__":
    main()
