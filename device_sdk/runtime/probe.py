"""Lists the plugins from another process, so that one that crashes or hangs costs only its entry.

That process notes in a log which source it is about to touch. If it dies, the last one noted is at
fault, and a new process starts again without it.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from typing import IO, Any

from device_sdk.errors import PluginLoadError
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.inventory import PluginInfo, inspect

#: Seconds for a plugin to load, and again to describe its devices. Real use sets no limit.
TIMEOUT = 10.0
_START = 120  # seconds for Python and the SDK, which a busy machine may need
_EXIT = 2  # seconds for the plugins to close, once all is known
_OUTPUT_TAIL = 1000  # characters


def probe_plugins(timeout: float = TIMEOUT) -> list[PluginInfo]:
    """As `list_plugins`, but loads nothing into this process."""
    failures: dict[int, tuple[str | None, str]] = {}  # by the source's position: name and cause
    while True:
        notes, death, output = _attempt(failures, timeout)
        if notes and "plugins" in notes[-1]:
            sys.stderr.write(output)
            return list(pickle.loads(bytes.fromhex(notes[-1]["plugins"])))
        cause = f"{death}\n{output[-_OUTPUT_TAIL:]}".strip()
        if not notes or notes[-1]["position"] in failures:
            raise PluginLoadError(f"the process that lists the plugins {cause}")
        failures[notes[-1]["position"]] = notes[-1]["name"], f"while it loaded, the process {cause}"


def _notes(log: IO[bytes]) -> list[Any]:
    """Without moving the position, which the writer shares."""
    text = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)
    return [json.loads(line) for line in text.split(b"\n")[:-1]]


def _end_of(process: "subprocess.Popen[bytes]", log: IO[bytes], timeout: float) -> str:
    """Waits for as long as new notes keep coming, and says how the process ended."""
    count, deadline = 0, time.monotonic() + _START
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if (status := process.wait(0.1)) < 0:
                return f"crashed: {signal.strsignal(-status)}"
            return f"exited with status {status}"
        if len(notes := _notes(log)) > count:
            count = len(notes)
            deadline = time.monotonic() + (_EXIT if "plugins" in notes[-1] else timeout)
        elif time.monotonic() > deadline:
            hint = ". If the plugin is only slow, it can still be used; list it with --timeout"
            return f"gave no answer within {timeout if count else _START:g} s" + hint * bool(count)


def _attempt(
    failures: dict[int, tuple[str | None, str]], timeout: float
) -> tuple[list[Any], str, str]:
    """What one process noted, how it ended, and what it printed."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-P", "-m", __name__, str(log.fileno())]
        command.append(json.dumps(list(failures.items())))
        files: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        with subprocess.Popen(command, **files, pass_fds=[log.fileno()]) as process:
            try:
                death = _end_of(process, log, timeout)
            finally:
                process.kill()
        output.seek(0)
        return _notes(log), death, output.read().decode(errors="replace")


def _serve(descriptor: str, failures: str) -> None:
    sources = registry.sources()
    for position, (name, cause) in json.loads(failures):
        sources[position].name, sources[position].failure = name, cause
    with os.fdopen(int(descriptor), "w", encoding="utf-8") as log:

        def note(**fields: object) -> None:
            print(json.dumps(fields), file=log, flush=True)

        # All are loaded first: creating one plugin may load the others, to check an option.
        for position, source in enumerate(sources):
            note(position=position, name=source.name)
            source.load()
        plugins = []
        for position, source in enumerate(sources):
            note(position=position, name=source.name)
            plugins.append(inspect(source))
        note(plugins=pickle.dumps(plugins).hex())


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        _serve(*sys.argv[1:])
