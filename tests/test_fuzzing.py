"""The runner behind the fuzz tests must notice each way in which a reader can fail."""

import os
import random
import signal
import time

import pytest
from support import fuzzing

import device_sdk as sdk

SEEDS = {random.Random(seed).random(): seed for seed in range(8)}


def misbehave(rng, folder):
    match SEEDS[rng.random()]:
        case 0:
            os.kill(os.getpid(), signal.SIGSEGV)
        case 1:
            raise sdk.InvalidArgumentError("the file is damaged")
        case 2:
            raise KeyError("bare")
        case 3:
            bytearray(2**29)
        case 4:
            raise sdk.InvalidArgumentError
        case 5:
            while True:
                time.process_time()
        case 6:
            return "fine"


@pytest.mark.heavy
def test_crashes_hangs_bare_errors_and_runaway_memory_are_findings():
    counts, findings = fuzzing.attempt(misbehave, range(8), seconds=0.2, memory=2**28)
    expected = {0: "crashed", 2: "KeyError", 3: "MemoryError", 4: "InvalidArg", 5: "out of time"}
    assert findings.keys() == expected.keys()
    assert all(text in findings[seed] for seed, text in expected.items())
    assert (counts["fine"], counts["result"]) == (1, 1)
