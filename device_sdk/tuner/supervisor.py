"""Runs its arguments as a command, and then ends every process that is left of it.

Launchers give their ranks sessions of their own, which a signal to a group would miss. So this
process adopts the orphans, and signals only its own children: until it has reaped one, that id
cannot be another process's. The command is ended early when standard input closes, which also
happens if the tuner dies. The exit status is the command's, or 128 plus the signal that ended it.

It is run as a script, and imports only the standard library.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_GRACE, _NAP = 3.0, 0.02  # seconds: for a launcher to tidy up, and between looks
_NOT_FOUND = 127


def _children() -> list[int]:
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            if int(file.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(file.parent.name))
    return found


def _reap(statuses: dict[int, int]) -> bool:
    """Notes how children have ended, and says whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def main(command: list[str]) -> int:
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        sys.exit("this system cannot keep track of a trial's processes")
    try:
        first = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setpgroup=0,  # so that a launcher which signals its group spares this process
            setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # which Python ignores
        )
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND
    statuses: dict[int, int] = {}
    while _reap(statuses) and first not in statuses:
        if select.select([0], [], [], _NAP)[0]:
            break
    limit, warned = time.monotonic() + _GRACE, set()
    while _reap(statuses):
        is_late = time.monotonic() > limit
        for child in _children():
            if is_late or child not in warned:
                os.kill(child, signal.SIGKILL if is_late else signal.SIGTERM)
                warned.add(child)
        time.sleep(_NAP)
    return statuses[first] if statuses[first] >= 0 else 128 - statuses[first]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
