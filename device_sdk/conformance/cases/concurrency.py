"""Several threads, and several devices."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from device_sdk.abi import C
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.driver import Driver, RawDevice
from device_sdk.conformance.harness.registry import case_with, expect_bytes
from device_sdk.conformance.harness.result import CaseUnsupported


def _open_for_any_thread(driver: Driver) -> RawDevice:
    if driver.core.threading == C.DSDK_THREADING_DEDICATED:
        raise CaseUnsupported("the plugin asks for one dedicated thread")
    return driver.open()


def _on_new_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@case_with("threads", Context.driver)
def handover(context: Context, driver: Driver) -> None:
    """Each call may come from a thread that the plugin has never seen."""
    device, data = _open_for_any_thread(driver), context.noise(5000)
    memory = _on_new_thread(device.allocate, data.size)
    _on_new_thread(device.upload, memory, data)
    expect_bytes(_on_new_thread(device.read, memory, data.size), data, "from new threads")
    expect_bytes(device.read(memory, data.size), data, "back on the first thread")
    _on_new_thread(device.deallocate, memory)
    _on_new_thread(device.close)


@case_with("threads", Context.driver)
def at_once(context: Context, driver: Driver) -> None:
    """Threads allocate and copy at the same time, as far as the declared threading allows."""
    device = _open_for_any_thread(driver)

    def work(number: int) -> None:
        own = device.create_stream() if driver.streams and number % 2 else device.stream
        for _ in range(12):
            data = payloads[number]
            memory = device.allocate(data.size)
            device.upload(memory, data, stream=own)
            expect_bytes(device.read(memory, data.size, stream=own), data, f"thread {number}")
            device.deallocate(memory)

    payloads = [context.noise(device.usable_size(700_001) - number) for number in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def _two(driver: Driver) -> tuple[RawDevice, RawDevice]:
    first = driver.open()
    if (other := driver.open_other()) is None:
        raise CaseUnsupported("the plugin has one device that opens")
    return first, other


@case_with("devices", Context.driver)
def interleaved(context: Context, driver: Driver) -> None:
    """Calls on two devices alternate, and each reaches the device that it names."""
    devices = _two(driver)
    contents = [context.noise(5000) for _ in devices]
    memories = [device.allocate(5000) for device in devices]
    for device, memory, data in zip(devices, memories, contents, strict=True):
        device.upload(memory, data)
    for device, memory, data in zip(devices, memories, contents, strict=True):
        expect_bytes(device.read(memory, data.size), data, "a round trip on one of two")


@case_with("devices", Context.driver)
def closing_one(context: Context, driver: Driver) -> None:
    """A device is torn down right after another was used, and that other one goes on."""
    first, second = _two(driver)
    data = context.noise(5000)
    first.allocate_with(~data)
    memory = second.allocate_with(data)
    first.close()
    expect_bytes(second.read(memory, data.size), data, "after the other device was closed")


@case_with("devices", Context.driver)
def copy_peer(context: Context, driver: Driver) -> None:
    """A peer copy moves its range from one device to another."""
    for target, source in (pair := _two(driver), pair[::-1]):
        data, model = context.noise(5000), context.noise(5000)
        src, dst = source.allocate_with(data), target.allocate_with(model.copy())
        target.call("copy_peer", target.stream, dst, 3, source.handle, src, 130, 4001)
        model[3:4004] = data[130:4131]
        expect_bytes(target.read(dst, model.size), model, "a peer copy")
