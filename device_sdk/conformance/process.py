"""The runner's handle on one worker process, and a worker's on another rank."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any


class WorkerDied(Exception):
    def __init__(self, message: str, output: str, *, hung: bool) -> None:
        super().__init__(message)
        self.output, self.hung = output, hung


class Worker:
    def __init__(self, settings: Mapping[str, Any], timeout: float, role: str = "worker") -> None:
        self._timeout = timeout
        self._answers, write_end = os.pipe()
        self._buffer = b""
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close
        # Workers already fill the cores. The user's switches would change what is tested.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, "DEVICE_SDK_FORCE_HOST": ""}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"device_sdk.conformance.{role}", str(write_end)],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[write_end],
            env=environment,
            bufsize=0,
        )
        os.close(write_end)
        self.send(settings)

    def send(self, message: object) -> None:
        assert self._process.stdin
        try:
            data = memoryview(json.dumps(message).encode() + b"\n")
            while data:
                data = data[self._process.stdin.write(data) :]
        except BrokenPipeError:
            pass  # receive says why

    def has_answered(self, seconds: float) -> bool:
        """Whether `receive` would have an answer, or a death, at once."""
        return b"\n" in self._buffer or bool(select.select([self._answers], [], [], seconds)[0])

    def receive(self, patience: float = 1) -> Any:
        """The next answer, within `patience` times the time-out."""
        timeout = self._timeout * patience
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
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._output.close()
        os.close(self._answers)


def _signal_name(number: int) -> str:
    known = {member.value: member.name for member in signal.Signals}
    return known.get(number, f"signal {number}")
