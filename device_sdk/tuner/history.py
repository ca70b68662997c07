"""A tuning's folder: the record of its trials, from which it resumes, and a folder for each."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from device_sdk import files
from device_sdk.errors import InvalidArgumentError
from device_sdk.tuner.space import ParallelLayout
from device_sdk.tuner.trials import Command, Result, Status

RECORD, _VERSION = "trials.json", 1


def _trial(entry: dict[str, Any]) -> tuple[ParallelLayout, Result]:
    layout = ParallelLayout(*(entry[name] for name in ParallelLayout._fields))
    result = Result(*(entry[name] for name in Result._fields))
    numbers: list[object] = [*layout, result.seconds, result.peak_memory or 0]
    numbers += [result.metric] if result.status == "ok" else []
    if result.status not in get_args(Status) or not all(
        isinstance(x, int | float) for x in numbers
    ):
        raise ValueError(f"{layout.name} has a value of the wrong type")
    return layout, result


class History:
    def __init__(self, folder: Path, command: Command) -> None:
        self._folder, self._path = folder, folder / RECORD
        self._subject = {
            "command": list(command.words),
            "devices": command.space.devices,
            "batch": command.space.batch,
            "metric": command.metric,
            "maximize": command.maximize,
            "memory": command.memory,
        }
        self.trials: dict[ParallelLayout, Result] = {}
        if self._path.exists():
            self._load()
        elif any(folder.iterdir()):
            raise InvalidArgumentError(f"{folder} has other files in it: name a new folder")
        else:
            self.save()

    def _load(self) -> None:
        try:
            record = json.loads(self._path.read_bytes())
            version = int(record["version"])
            changed = [key for key, value in self._subject.items() if record.get(key) != value]
            self.trials = dict(map(_trial, record["trials"])) if version == _VERSION else {}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InvalidArgumentError(f"{self._path} is damaged: {error!r}") from None
        if version != _VERSION:
            raise InvalidArgumentError(
                f"{self._path} has version {version}, and this release reads {_VERSION}: upgrade"
            )
        if changed:
            raise InvalidArgumentError(
                f"{self._path} is of a tuning with another {changed[0]}, "
                f"{record.get(changed[0])!r}: name a new folder"
            )

    def save(self, best: ParallelLayout | None = None) -> None:
        trials = [layout._asdict() | result._asdict() for layout, result in self.trials.items()]
        record = {"version": _VERSION, **self._subject, "best": best and best._asdict()}
        files.write_text(self._path, json.dumps(record | {"trials": trials}, indent=1) + "\n")

    def folder_for(self, layout: ParallelLayout) -> Path:
        """Without the logs of an earlier attempt, which would be taken for this one's."""
        folder = self._folder / layout.name
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
        folder.mkdir()
        return folder


@contextlib.contextmanager
def opened(folder: Path, command: Command) -> Iterator[History]:
    """For one tuner at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgumentError(f"another tuner is using {folder}") from None
        yield History(folder, command)
    finally:
        os.close(handle)
