"""Ordinary work that keeps a stream busy."""

import numpy as np

import framework_core as fc


def keep_busy(device, products=12):
    """Queues matrix products on the current stream, and confirms that they are still running."""
    a = fc.asarray(np.full((512, 512), 1 / 512, np.float32), device=device)
    for attempt in range(5):
        for _ in range(products << attempt):
            a @ a
        event = device.current_stream().record()
        if not event.query():
            return event
    raise AssertionError("the stream cannot be stalled")
