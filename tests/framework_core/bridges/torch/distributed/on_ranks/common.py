"""What a rank knows of its job."""

import contextlib
import os
import time
from unittest import mock

import torch

device = folder = job = None


def close(actual, expected, **bounds):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), **bounds)


def meet(name, ranks=None):
    """A barrier of files, which owes nothing to the backend. Not all ranks need come."""
    (folder / f"{name}-{os.environ['RANK']}").touch()
    while not all((folder / f"{name}-{n}").exists() for n in ranks or range(job["ranks"])):
        time.sleep(0.02)


@contextlib.contextmanager
def on_its_path():
    """Data go through the plugin's library, or all through gloo if the job says `staged`."""
    from framework_core.bridges.torch.distributed.staging import Staging

    with mock.patch.object(Staging, "run", autospec=True, side_effect=Staging.run) as run:
        yield
    staged = [call.args[2] for call in run.call_args_list if call.args[2]]
    assert bool(staged) == job.get("staged", False), staged
