"""A Python plugin with a simulated, careless communication library.

Ranks exchange files. It has only the all-reduce of float32, and like some real libraries it keeps
no time-out and never finds that ranks disagree.
"""

import os
import threading
import uuid
from pathlib import Path

import numpy as np
from plugin.queued_plugin import QueuedDevice, QueuedPlugin

from device_sdk import DeviceError, UnsupportedError
from device_sdk import plugin as sdk

UFUNCS = (np.add, np.multiply, np.minimum, np.maximum)


class FileCommunicator(sdk.Communicator):
    def __init__(self, folder, membership):
        self.stem, self.membership = folder / membership.unique_id.hex(), membership
        self.aborted = threading.Event()
        self.done = 0

    def launch(self, group, on):
        if any((c.kind, c.dtype) != (sdk.CollectiveKind.ALL_REDUCE, np.float32) for c in group):
            raise UnsupportedError("only float32 is all-reduced")
        on.stream.submit(lambda: [self.all_reduce(c) for c in group if c.count], on.correlation_id)

    def all_reduce(self, call):
        src, dst = (np.ndarray(call.count, call.dtype, *x[:2]) for x in (call.src, call.dst))
        self.done += 1
        files = [Path(f"{self.stem}-{self.done}-{n}") for n in range(self.membership.rank_count)]
        own = files[self.membership.rank]
        src.tofile(own.with_suffix(".part"))
        own.with_suffix(".part").rename(own)
        while not all(file.exists() for file in files):
            if self.aborted.wait(0.002):
                raise DeviceError("the communicator was aborted")
        dst[...] = UFUNCS[call.reduction].reduce([np.fromfile(x, call.dtype) for x in files])

    def abort(self):
        self.aborted.set()


class LinkedDevice(QueuedDevice):
    def create_unique_id(self):
        return uuid.uuid4().bytes

    def create_communicator(self, membership):
        if os.environ.get("LINKED_UNREACHABLE") == str(membership.rank):
            raise UnsupportedError("this rank has no link")
        return FileCommunicator(Path(os.environ["LINKED_FOLDER"]), membership)


class LinkedPlugin(QueuedPlugin):
    name = "linked"
    device_class = LinkedDevice


plugin = LinkedPlugin
