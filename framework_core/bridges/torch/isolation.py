"""Keeps PyTorch from choosing the device for code that has not asked for it.

A registered device is PyTorch's accelerator, and some parts of PyTorch turn to the accelerator on
their own. Each function here gives one of them the answer that it had before.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from framework_core.bridges.torch.tracing import transparent


class _Engine(torch._C._ImperativeEngine):  # type: ignore[misc]
    @transparent
    def run_backward(self, *given: Any, **keywords: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*given, **keywords)


def _start_autograd_without_threads() -> None:
    """The process's first backward pass, even on the CPU, starts a thread for each device.

    No forked child can run a backward pass after that, and no device that comes later has a thread.
    """
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()


def _hide_from_data_parallel(alias: str) -> None:
    """It would move a module to the device, though it can scatter only to CUDA's."""
    module: Any = importlib.import_module("torch.nn.parallel.data_parallel")
    available = module._get_available_device_type
    module._get_available_device_type = lambda: None if (found := available()) == alias else found


def hide_from_flex_attention() -> None:
    """Its masks would be made on the device, where flex attention does not run."""
    module = importlib.import_module("torch.nn.attention.flex_attention")
    for function in (module.create_mask, module.create_block_mask):
        function.__defaults__ = ("cpu", *function.__defaults__[1:])


@contextlib.contextmanager
def keeping_defaults(alias: str) -> Iterator[None]:
    """Around the registration of a device."""
    before = torch._C._get_accelerator()
    is_alone = torch.accelerator.device_count() == 0
    if is_alone:
        _start_autograd_without_threads()
    yield
    if is_alone:
        torch.autograd.Variable._execution_engine = _Engine()
        # It warns that fork_rng initialises every device, and ours need no such thing.
        torch.random._fork_rng_warned_already = True
    if before.type == "cpu":
        hide_from_flex_attention()
    _hide_from_data_parallel(alias)
