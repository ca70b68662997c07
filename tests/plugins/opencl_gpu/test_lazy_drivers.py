"""What a GPU's driver does and a CPU's does not, simulated by wrapping pyopencl's calls."""

from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from device_sdk_opencl_gpu.runtime.reports import FaultSlots
from plugins.opencl_gpu.driver import Driver

import device_sdk
import framework_core as fc
from device_sdk.plugin import QueuedError

CODES = cl.status_code
X = np.arange(5, dtype=np.float32)


def refusal(code):
    kind = cl.MemoryError if code == CODES.MEM_OBJECT_ALLOCATION_FAILURE else cl.RuntimeError
    return kind(cl._cl._ErrorRecord(routine="clEnqueue", code=code, msg=""))


def failed(status):
    def wait():
        raise refusal(CODES.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)

    return SimpleNamespace(command_execution_status=status, wait=wait)


@pytest.fixture
def fail_next(monkeypatch):
    """Makes a call's next uses raise these errors, or return these events without any work."""

    def fail_next(name, *outcomes):
        real, left = getattr(cl, name), list(outcomes)

        def call(*arguments, **keywords):
            outcome = left.pop(0) if left else real(*arguments, **keywords)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        monkeypatch.setattr(cl, name, call)

    return fail_next


@pytest.mark.parametrize(
    "code", [CODES.MEM_OBJECT_ALLOCATION_FAILURE, CODES.OUT_OF_RESOURCES, CODES.OUT_OF_HOST_MEMORY]
)
def test_every_enqueue_that_finds_no_memory_says_so(driver, fail_next, code):
    device, on = driver.device, driver.on
    a, b, host = device.allocate(8), device.allocate(8), memoryview(bytearray(8))
    for name, call in [
        ("enqueue_copy", lambda: device.upload(a, 0, host, on)),
        ("enqueue_copy", lambda: device.download(host, a, 0, on)),
        ("enqueue_copy", lambda: device.copy(b, 0, a, 0, 8, on)),
        ("enqueue_fill_buffer", lambda: device.fill(a, 0, 1, 8, on)),
        ("enqueue_nd_range_kernel", lambda: driver.queue("negative", [X], X.copy())),
    ]:
        fail_next(name, refusal(code))
        with pytest.raises(device_sdk.OutOfMemoryError):
            call()
    assert driver.run("negative", [X], X.copy()).tolist() == (-X).tolist()


@pytest.mark.parametrize("outcome", [refusal, failed])
def test_a_gpu_allocation_fails_at_once_and_takes_nothing(driver, fail_next, outcome):
    device = driver.device
    device.is_cpu, before = False, device.statistics()
    fail_next("enqueue_copy", outcome(CODES.MEM_OBJECT_ALLOCATION_FAILURE))
    with pytest.raises(device_sdk.OutOfMemoryError):
        device.allocate(1000)
    assert device.statistics() == before
    assert device.allocate(1000).size == 1000


@pytest.mark.parametrize("later_commands", [0, 1, 600])
def test_a_command_that_fails_in_the_queue_is_reported_once(driver, fail_next, later_commands):
    memory = driver.device.allocate(8)
    driver.stream.fill(1, memory, 0, 0, 8)
    before = driver.stream.record()
    fail_next("enqueue_fill_buffer", failed(CODES.MEM_OBJECT_ALLOCATION_FAILURE))
    for number in range(2, 3 + later_commands):
        driver.stream.fill(number, memory, 0, 0, 8)
    assert before.wait(60)
    with pytest.raises(QueuedError) as caught:
        driver.stream.wait(60)
    assert isinstance(caught.value.error, device_sdk.OutOfMemoryError)
    assert caught.value.correlation_id == 2
    assert driver.run("negative", [X], X.copy()).tolist() == (-X).tolist()


def test_another_failure_amid_the_queue_loses_the_device(driver, fail_next):
    memory = driver.device.allocate(8)
    fail_next("enqueue_fill_buffer", failed(CODES.OUT_OF_RESOURCES))
    for number in (1, 2):
        driver.stream.fill(number, memory, 0, 0, 8)
    with pytest.raises(QueuedError, match="error -5"):
        driver.stream.wait(60)
    with pytest.raises(device_sdk.DeviceLostError):
        driver.device.create_stream().wait(60)


def test_the_result_of_a_kernel_that_found_no_memory_cannot_be_read(open_device, fail_next):
    x = fc.asarray(X, device=open_device(variant="cpu"))
    fail_next("enqueue_nd_range_kernel", failed(CODES.MEM_OBJECT_ALLOCATION_FAILURE))
    with pytest.raises(device_sdk.OutOfMemoryError, match="negative"):
        (-x).numpy()
    assert (-x).tolist() == (-X).tolist()


def test_the_index_flag_is_read_into_pinned_memory_without_waiting(monkeypatch):
    """NVIDIA's driver makes a read into any other memory wait for the whole queue."""
    driver, mapped, reads = None, [], []
    map_buffer, copy = cl.enqueue_map_buffer, cl.enqueue_copy

    def mapping(*arguments):
        mapped.append((result := map_buffer(*arguments))[0])
        return result

    def copying(queue, dst, src, is_blocking=True, **where):
        if src is driver.stream.faults:
            reads.append((is_blocking, any(np.shares_memory(dst, page) for page in mapped)))
        return copy(queue, dst, src, is_blocking=is_blocking, **where)

    monkeypatch.setattr(cl, "enqueue_map_buffer", mapping)
    driver = Driver(variant="gpu")
    monkeypatch.setattr(cl, "enqueue_copy", copying)
    driver.queue("take", [X, np.array([7])], X[:1].copy(), axis=0)
    with pytest.raises(QueuedError, match="index 7"):
        driver.stream.wait(60)
    assert reads == [(False, True)]


def test_a_slot_is_reused_only_when_nothing_refers_to_it():
    pages = []
    slots = FaultSlots(lambda size: pages.append(size) or memoryview(bytearray(size)))
    for _ in range(2000):
        slots.take().fill(255)
    assert len(pages) == 1
    held = [slots.take() for _ in range(2000)]
    assert len({slot.ctypes.data for slot in held}) == 2000
    assert not np.any(held)
