"""What the porting tools share: each observes the programs of some devices within a block."""

import threading
from collections.abc import Sequence
from typing import Self

from device_sdk import Device, InvalidArgumentError, get_device
from device_sdk.compiler import dispatch, observers
from device_sdk.compiler.steps import Selection, Step


class Tool:
    def __init__(self, devices: Sequence[str | Device]) -> None:
        self._devices = [get_device(device) for device in devices]
        self._lock = threading.Lock()
        self._is_active = False  # a program that another thread was planning may outlive the block

    def _observe(
        self, device: Device, steps: Sequence[Step], selections: Sequence[Selection]
    ) -> list[Step]:
        """The steps that are to run in place of a program's own."""
        raise NotImplementedError

    def _observes(self, device: Device) -> bool:
        return not self._devices or device in self._devices

    def __enter__(self) -> Self:
        if self._is_active:
            raise InvalidArgumentError(f"this {type(self).__name__} is already in use")
        self._is_active = True
        observers.active.append(self)
        dispatch.clear_cache()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_active = False
        observers.active.remove(self)
        dispatch.clear_cache()
