"""What tests in several folders share."""

import os
import random
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: CI runs a seeded sample of each heavy job.
SAMPLED = os.environ.get("TEST_SAMPLE") == "1"


def sample(items, count):
    """All of `items`, or a seeded `count` of them in a sampled run."""
    items = list(items)
    return random.Random(0).sample(items, min(count, len(items))) if SAMPLED else items


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(*command, env=None, status=0, **keywords):
    """Runs a command with extra variables, and checks its exit status unless that is None."""
    done = subprocess.run(
        [os.fspath(word) for word in command],
        env=os.environ | {name: os.fspath(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
        check=False,
        **{"timeout": 900} | keywords,
    )
    assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def python(source, *arguments, **keywords):
    return run(sys.executable, "-P", "-c", source, *arguments, **keywords)


def device_sdk(*arguments, **keywords):
    return run(sys.executable, "-P", "-m", "device_sdk", *arguments, **keywords)
