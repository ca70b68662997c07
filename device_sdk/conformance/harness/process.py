"""The runner's handle on one worker process, and a worker's on another rank."""

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

_PR_SET_PDEATHSIG = 1


class WorkerDied(Exception):
    def __init__(self, message: str, output: str, *, hung: bool) -> None:
        super().__init__(message)
        self.output, self.fault = output, "a hang" if hung else "a crash"
        self.details = (f"Its last output:\n{output}",) if output else ()


class _Fork:
    """As much of `subprocess.Popen` as a `Worker` uses."""

    def __init__(self, pid: int, stdin: int) -> None:
        self._pid, self.stdin = pid, os.fdopen(stdin, "wb", buffering=0)
        self._status: int | None = None

    def wait(self, timeout: float = math.inf) -> int:
        deadline = time.monotonic() + timeout
        while self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("a fork", timeout)
            else:
                time.sleep(0.005)
        return self._status

    def kill(self) -> None:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)


class Worker:
    """A process that reads lines of JSON from its standard input, and answers on another pipe."""

    _process: subprocess.Popen[bytes] | _Fork

    def __init__(self, timeout: float) -> None:
        self._timeout, self._buffer = timeout, b""
        self._answers, self._write_end = os.pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close

    @classmethod
    def start(cls, settings: Mapping[str, Any], timeout: float) -> Self:
        self = cls(timeout)
        # Workers already fill the cores. The user's switches would change what is tested.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, "DEVICE_SDK_FORCE_HOST": ""}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "device_sdk.conformance.worker", str(self._write_end)],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[self._write_end],
            env=environment,
            bufsize=0,
        )
        os.close(self._write_end)
        self.send({**settings, "parent": os.getpid()})
        return self

    @classmethod
    def fork(cls, timeout: float, answers: int, siblings: Iterable[Self]) -> Self | None:
        """Copies this worker, which has not loaded the plugin yet. The copy gets None.

        Its standard streams and the descriptor `answers` then lead to the original.
        """
        self, parent = cls(timeout), os.getpid()
        read_end, stdin = os.pipe()
        if pid := os.fork():
            self._process = _Fork(pid, stdin)
        else:
            die_with(parent)
            output = self._output.fileno()
            for own, role in ((read_end, 0), (output, 1), (output, 2), (self._write_end, answers)):
                os.dup2(own, role)
            os.close(stdin)
            os.close(self._answers)
            self._output.close()
            for sibling in siblings:
                sibling._close_files()
        os.close(read_end)
        os.close(self._write_end)
        return self if pid else None

    def send(self, message: object) -> None:
        assert self._process.stdin
        data = memoryview(json.dumps(message).encode() + b"\n")
        with contextlib.suppress(BrokenPipeError):  # receive says why
            while data:
                data = data[self._process.stdin.write(data) :]

    def has_answered(self, seconds: float) -> bool:
        """Whether `receive` would have an answer, or a death, at once."""
        return b"\n" in self._buffer or bool(select.select([self._answers], [], [], seconds)[0])

    def receive(self, factor: float = 1) -> Any:
        """The next answer, within `factor` times the time-out."""
        timeout = self._timeout * factor
        deadline = time.monotonic() + timeout
        while b"\n" not in self._buffer:
            left = max(deadline - time.monotonic(), 0)
            if not select.select([self._answers], [], [], left)[0]:
                raise self._death(f"it hung: there was no answer within {timeout:g} s", hung=True)
            if not (data := os.read(self._answers, 1 << 16)):
                self.finish(expected=False)
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return json.loads(line)

    def finish(self, *, expected: bool = True) -> None:
        """Lets the process exit, and raises unless it does so cleanly."""
        assert self._process.stdin
        self._process.stdin.close()
        try:
            status = self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise self._death("the process hung while exiting", hung=True) from None
        if status < 0:
            raise self._death(f"the process was killed by {_signal_name(-status)}", hung=False)
        if status or not expected:
            raise self._death(f"the process exited with status {status}", hung=False)

    def _death(self, message: str, *, hung: bool) -> WorkerDied:
        size = os.fstat(self._output.fileno()).st_size
        text = os.pread(self._output.fileno(), 6000, max(size - 6000, 0)).decode(errors="replace")
        return WorkerDied(message, text.strip(), hung=hung)

    def interrupt(self) -> None:
        """Ends the process, from any thread."""
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_files()

    def _close_files(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._output.close()
        os.close(self._answers)


def die_with(parent: int) -> None:
    """Has this process killed when the thread that started it ends.

    One that hangs inside the plugin would not notice that its pipe has closed.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _signal_name(number: int) -> str:
    known = {member.value: member.name for member in signal.Signals}
    return known.get(number, f"signal {number}")
