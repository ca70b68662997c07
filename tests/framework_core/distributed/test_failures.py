"""A job whose ranks fail or disagree ends with a message, on both paths."""

import re
from pathlib import Path

import pytest
from support import ROOT, sample
from support.mpi import mpiexec

SCRIPT = Path(__file__).with_name("failing.py")
#: custom_cpu's library declines ranks on two machines.
PATHS = {"plugin": ("custom_cpu", 1), "staged": ("custom_cpu", 2), "opencl": ("opencl_gpu", 1)}
#: What the message must say.
FAULTS = {
    "killed": ["rank 1"],
    "raises": ["KeyError: 'oops'", "rank 1 ends the job"],
    "exits": ["rank 1", "exit|left|destroyed"],
    "vanishes": ["rank 1"],
    "absent": ["all_reduce", r"for rank 1|rank 1 ", r"\b3(\.0+)? s"],
    "kind": ["disagree", "all.reduce", "broadcast"],
    "count": ["disagree", r"\b3\b", r"\b4\b"],
    "empty": ["disagree", r"\b4\b"],
    "dtype": ["disagree", "int32", "float32"],
    "reduction": ["disagree", "sum", "max"],
    "root": ["disagree", "broadcast"],
    "message": ["disagree", "receive"],
    "unreceived": ["receive", r"\b3(\.0+)? s"],
    "other group": [r"waited 3 s for the other ranks to call new_group"],
    "caught": ["disagree"],
    "unread": ["disagree"],
}
QUICK = [("staged", "count")]
SLOW = [
    *((path, fault) for path in ("plugin", "staged") for fault in FAULTS),
    *(("opencl", fault) for fault in ("killed", "exits", "dtype", "unread")),
]


def ended(*arguments, **keywords):
    """The output of a job that failed by itself."""
    done = mpiexec(2, *arguments, status=None, timeout=90, **keywords)
    output = done.stdout + done.stderr
    assert done.returncode != 0, output
    assert "APPLICATION TIMED OUT" not in output
    return output


@pytest.mark.parametrize(
    ("path", "fault"),
    QUICK + [pytest.param(*x, marks=pytest.mark.heavy) for x in sample(SLOW, 4) if x not in QUICK],
)
def test_the_job_ends_with_a_message(path, fault):
    plugin, machines = PATHS[path]
    output = ended(SCRIPT, plugin, fault, machines=machines)
    assert "result [" not in output
    messages = "\n".join(line for line in output.splitlines() if not line.startswith("  "))
    assert [text for text in FAULTS[fault] if not re.search(text, messages)] == [], output


@pytest.mark.heavy
def test_a_rank_that_never_joins():
    assert "waited 1 s for the other ranks to call distributed.init" in ended(
        SCRIPT, "custom_cpu", "no init"
    )


@pytest.mark.heavy
def test_a_disagreement_that_the_library_misses_still_fails_the_job(tmp_path):
    env = {"DEVICE_SDK_PLUGINS": ROOT / "tests/support/linked.py", "LINKED_FOLDER": tmp_path}
    assert "gave their devices different collectives" in ended(
        SCRIPT, "linked", "reduction", env=env
    )
