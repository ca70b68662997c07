"""Hands a burst of small launches to a CPU runtime in batches.

Such a runtime finishes a small kernel before Python has queued the next, so its threads fall asleep
and are woken for every one. That costs several times as much as the launch.
"""

import threading
import time

import pyopencl as cl

SMALL = 4096  # elements in a small launch's largest operand

_BURST = 16  # small launches in a row, after which more are expected
_LONGEST_HOLD = 1e-3  # seconds


class Batcher:
    """Holds a queue behind a user event. Call its methods with `lock` held."""

    def __init__(self, queue: cl.CommandQueue, lock: threading.Lock) -> None:
        self._queue, self._lock = queue, lock
        self._length = 0
        self._gate: cl.UserEvent | None = None
        self._watched = False

    def before_small_launch(self) -> None:
        self._length += 1
        if self._gate is not None or self._length <= _BURST:
            return
        if not self._watched:
            try:
                threading.Thread(target=self._watch, name="opencl_gpu", daemon=True).start()
            except RuntimeError:  # the interpreter is ending, or has no more threads
                return
            self._watched = True
        self._gate = cl.UserEvent(self._queue.context)
        cl.enqueue_barrier(self._queue, wait_for=[self._gate])

    def end_burst(self) -> None:
        """Comes before any other work, and before any event."""
        self._length = 0
        self._release()

    def _release(self) -> None:
        gate, self._gate = self._gate, None
        if gate is not None:
            gate.set_status(cl.command_execution_status.COMPLETE)

    def _watch(self) -> None:
        """Keeps the stream making progress, whatever the program does next."""
        while True:
            time.sleep(_LONGEST_HOLD)
            with self._lock:
                if self._gate is None:
                    self._length, self._watched = 0, False
                    return
                self._release()
