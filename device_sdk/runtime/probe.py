"""Lists the plugins from another process, so that one that crashes or hangs costs only its entry.

That process notes in a log which source it is about to touch. If it dies, the last one noted is at
fault, and a new process starts again without it.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

from device_sdk.errors import PluginLoadError
from device_sdk.runtime.device import DeviceInfo
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.inventory import PluginInfo, inspect

_SECONDS = 120  # for all plugins together
_OUTPUT_TAIL = 1000  # characters


def probe_plugins() -> list[PluginInfo]:
    """As `list_plugins`, but loads nothing into this process."""
    failures: dict[int, tuple[str | None, str]] = {}  # by the source's position: name and cause
    while True:
        notes, death, output = _attempt(failures)
        if notes and "plugins" in notes[-1]:
            sys.stderr.write(output)
            return [_restored(plugin) for plugin in notes[-1]["plugins"]]
        cause = f"{death}\n{output[-_OUTPUT_TAIL:]}".strip()
        if not notes or notes[-1]["position"] in failures:
            raise PluginLoadError(f"the process that lists the plugins {cause}")
        failures[notes[-1]["position"]] = notes[-1]["name"], f"while it loaded, the process {cause}"


def _attempt(failures: dict[int, tuple[str | None, str]]) -> tuple[list[Any], str, str]:
    """What one process noted, how it ended, and what it printed."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-P", "-m", __name__, str(log.fileno())]
        command.append(json.dumps(list(failures.items())))
        files: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            status = subprocess.call(command, **files, pass_fds=[log.fileno()], timeout=_SECONDS)
            death = f"exited with status {status}"
            if status < 0:
                death = f"crashed: {signal.strsignal(-status)}"
        except subprocess.TimeoutExpired:
            death = f"hung: there was no answer within {_SECONDS} s"
        log.seek(0)
        output.seek(0)
        notes = [json.loads(line) for line in log if line.endswith(b"\n")]
        return notes, death, output.read().decode(errors="replace")


def _restored(fields: dict[str, Any]) -> PluginInfo:
    def restored(info: dict[str, Any]) -> DeviceInfo:
        lists: Any = {key: tuple(x) for key, x in info.items() if isinstance(x, list)}
        return DeviceInfo(**info | lists)

    devices = {name: restored(info) for name, info in fields["devices"].items()}
    fields.update(extensions=tuple(fields["extensions"]), devices=devices)
    return PluginInfo(**fields)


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
            plugins.append(dataclasses.asdict(inspect(source)))
        note(plugins=plugins)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        _serve(*sys.argv[1:])
