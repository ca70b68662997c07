"""Finds out whether a launcher started this process, starts MPI, and ends a job that has failed."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from device_sdk.host import UnsupportedError

if TYPE_CHECKING:
    from mpi4py import MPI

#: Where MPICH's and Open MPI's launchers put the number of ranks, and each one's own.
_SIZES, _RANKS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMIX_RANK")


def _number(names: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def is_launched() -> bool:
    """Whether there may be other ranks. A PMIx launcher need not say how many."""
    size = _number(_SIZES)
    return _number(_RANKS) is not None if size is None else size > 1


def _line(message: str) -> str:
    return f"device-sdk: rank {_number(_RANKS)} ends the job: {message}"


#: Unless it reads a line, it prints its argument and has the launcher abort, as MPI_Abort would.
#: It pauses in between, because a launcher that is ending a job forwards no more output.
_WATCHDOG = (
    'exec 3<&0; (read -r _ <&3 || { echo "$1" >&2; sleep 0.1; echo cmd=abort exitcode=1; }) &'
)
_to_watchdog: list[int] = []


def start_watchdog() -> None:
    """Leaves a shell behind that speaks if this process ends before `stop_watchdog`.

    When a rank ends by `_exit`, MPICH's launcher kills the others without a word, and reports
    that rank's status, which may be 0.
    """
    if (launcher := _number(("PMI_FD",))) is None:
        return
    theirs, ours = os.pipe()
    _to_watchdog.append(ours)
    os.register_at_fork(after_in_child=_forget_watchdog)
    message = _line("its process was killed, crashed or called _exit")
    words = ["/bin/sh", "-c", _WATCHDOG, "sh", message]
    with contextlib.suppress(OSError):  # the job can do without
        subprocess.run(words, stdin=theirs, stdout=launcher, check=False)
    os.close(theirs)


def _forget_watchdog() -> None:
    if _to_watchdog:
        os.close(_to_watchdog.pop())


def stop_watchdog() -> None:
    with contextlib.suppress(OSError, IndexError):
        os.write(_to_watchdog.pop(), b"\n")


def _report(message: str) -> None:
    stop_watchdog()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(_line(message) + "\n")
        sys.stderr.flush()
    time.sleep(0.1)  # a launcher that is ending a job forwards no more output


def end_job(message: str) -> NoReturn:
    """Ends every rank, with status 1."""
    try:
        _report(message)
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(1)
    finally:
        os._exit(1)


@contextlib.contextmanager
def deadline(what: str, timeout: float) -> Iterator[None]:
    """Surrounds calls that wait for other ranks, and that MPI can neither poll nor cancel."""

    def give_up() -> None:
        _report(f"it waited {timeout:g} s for the other ranks to call {what}")
        os._exit(1)  # MPI is busy; the launcher ends the rest

    timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def start_mpi() -> tuple["MPI.Intracomm", bool]:
    """A private communicator of all ranks, and whether MPI was started here."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        raise UnsupportedError(
            "several ranks need mpi4py and an MPI library, which the `mpi` extra brings: "
            f"pip install 'device-sdk[mpi]' ({error})"
        ) from error
    if starts := not MPI.Is_initialized():
        # mpi4py's Init_thread waits for the other ranks with the GIL held, so no time-out could.
        provided = ctypes.byref(ctypes.c_int())
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, provided)
        MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise UnsupportedError("MPI must be initialised with MPI_THREAD_MULTIPLE")
    if (size := _number(_SIZES)) not in (None, MPI.COMM_WORLD.size):
        raise UnsupportedError(
            f"{size} ranks were started, but MPI sees {MPI.COMM_WORLD.size}. Use the mpiexec of "
            f"the library that mpi4py loads, {MPI.get_vendor()[0]}"
        )
    return MPI.COMM_WORLD.Dup(), starts
