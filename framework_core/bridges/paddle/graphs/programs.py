"""Decides how each of a program's tapes runs, and keeps their graphs while the program lives."""

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from device_sdk.host.backends import Backend
from framework_core.bridges.paddle.graphs.tapes import Executable, Recording, Tape
from framework_core.bridges.paddle.graphs.weights import Weights, likely_weights
from framework_core.core.tensor import Tensor

#: How many tapes a program keeps.
_KEPT = 128
#: Each time that the same kernels have been compiled this often, a new tape waits one run longer.
_FREE_COMPILATIONS = 4

#: Programs share them. Paddle makes several for one function.
_executables: weakref.WeakValueDictionary[Hashable, Executable] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class _Entry:
    tape: Tape
    runs: int = 0
    is_compiled: bool = False
    candidates: list[int] | None = None  # the inputs that may be frozen
    executables: dict[Hashable, Executable] = field(default_factory=dict)  # by frozen weights


class _Program:
    """One of Paddle's interpreters, which only one thread runs at a time."""

    def __init__(self, is_alive: Callable[[int], int]) -> None:
        self._entries: OrderedDict[Recording, _Entry] = OrderedDict()
        self._compilations: Counter[int] = Counter()
        self._weights: Weights | None = Weights(is_alive)
        self._run = 0

    def _entry(self, recording: Recording) -> _Entry:
        entry = self._entries.pop(recording, None) or _Entry(Tape(recording))
        self._entries[recording] = entry
        if len(self._entries) > _KEPT:
            self._entries.popitem(last=False)
        return entry

    def _is_worth_compiling(self, entry: _Entry) -> bool:
        """Shapes that never come again cost less one kernel at a time, if there are kernels."""
        steps = entry.tape.steps
        if not entry.is_compiled and len(steps) > 1:
            entry.runs += 1
            kernels = hash(tuple(step.name for step in steps))
            is_due = entry.runs > self._compilations[kernels] // _FREE_COMPILATIONS
            entry.is_compiled = is_due or not Backend.of(steps[0].device).has_kernels
            self._compilations[kernels] += entry.is_compiled
        return entry.is_compiled

    def _drop_frozen_graphs(self) -> None:
        for entry in self._entries.values():
            entry.executables = {k: x for k, x in entry.executables.items() if not x.frozen}

    def _executable(
        self, recording: Recording, entry: _Entry, inputs: Sequence[Tensor], serials: Sequence[int]
    ) -> Executable:
        traced = None
        if entry.candidates is None:
            entry.candidates = [i for i, serial in enumerate(serials) if serial < 0]
            if not entry.candidates:
                traced = entry.tape.trace(inputs, {})
                entry.candidates = likely_weights(traced)
        frozen = {}
        if self._weights:
            frozen = self._weights.frozen(inputs, serials, entry.candidates)
            if self._weights.take_change():
                self._drop_frozen_graphs()
        key = tuple(frozen), tuple(map(id, frozen.values()))
        found = entry.executables.get(key) or _executables.get((recording, key))
        if found is None:
            traced = traced if traced and not frozen else entry.tape.trace(inputs, frozen)
            found = _executables.setdefault((recording, key), Executable(traced, frozen))
        entry.executables[key] = found
        return found

    def flush(
        self,
        run: int,
        recording: Recording,
        inputs: Sequence[Tensor],
        serials: Sequence[int],
        keys: Sequence[int],
    ) -> tuple[int, ...]:
        if run != self._run and self._weights:
            self._run = run
            self._weights.start_run()
        entry = self._entry(recording)
        if not self._is_worth_compiling(entry):
            return entry.tape.interpret(inputs, keys)
        executable = None
        try:
            executable = self._executable(recording, entry, inputs, serials)
            return executable.run(inputs, keys)
        except (MemoryError, IndexError) as error:
            if executable and executable.stores:
                raise
            if isinstance(error, MemoryError):
                self._weights = None  # there is no room for copies
                self._drop_frozen_graphs()
        # This needs the least memory, and names the kernel of an index that a pass found bad.
        del executable
        return entry.tape.interpret(inputs, keys)


class Runner:
    """The shim's hooks. A program is known by its address."""

    def __init__(self, is_alive: Callable[[int], int]) -> None:
        self._is_alive = is_alive
        self._programs: dict[int, _Program] = {}

    def flush(self, address: int, *tape: Any) -> tuple[int, ...]:
        """Queues a tape's work, and gives the addresses of its outputs."""
        if address not in self._programs:
            self._programs[address] = _Program(self._is_alive)
        return self._programs[address].flush(*tape)

    def forget(self, address: int) -> None:
        self._programs.pop(address, None)
