"""The plugin's own records. The conformance suite checks the extension's general rules."""

import itertools

import numpy as np

import framework_core as fc
from device_sdk.profiler import profile


def of_kind(recorded, kind):
    return [event for event in recorded.events if event.kind == kind]


def test_packing_is_a_range_inside_its_first_kernel_and_moves_a_counter(create_plugin):
    device = create_plugin().device(0)
    x, weight = (fc.asarray(np.ones((64, 64), np.float32), device=device) for _ in range(2))
    weight._freeze()
    with profile(device) as recorded:
        x @ weight @ weight
        del weight
        device.synchronize()
        device.empty_cache()
    first, _ = of_kind(recorded, "kernel")
    (packing,) = of_kind(recorded, "device range")
    assert (packing.name, packing.correlation_id) == ("pack weights", first.correlation_id)
    assert first.start <= packing.start <= packing.end <= first.end
    counted = [(event.name, event.value) for event in of_kind(recorded, "counter")]
    assert counted == [("packed bytes", 64 * 64 * 4), ("packed bytes", 0)]


def test_queued_work_is_timed_when_it_runs(create_plugin):
    device = create_plugin().device(0)
    x = fc.zeros((400, 400), dtype=fc.float32, device=device)
    device.synchronize()
    with profile(device) as recorded:
        fc.to_static(lambda x: fc.exp(x @ x @ x) + x)(x).numpy()
    work = [event for event in recorded.events if event.kind in ("kernel", "copy")]
    assert [event.kind for event in work] == ["kernel"] * 3 + ["copy"]
    assert [event.correlation_id for event in work[:3]] == [
        event.correlation_id for event in of_kind(recorded, "launch")
    ]
    for earlier, later in itertools.pairwise(work):
        assert earlier.start < earlier.end <= later.start


def test_records_past_the_capacity_are_counted(create_plugin):
    device = create_plugin().device(0)
    x = fc.ones((4,), device=device)
    with profile(device, capacity=300) as recorded:
        for _ in range(1000):
            fc.negative(x)
    assert len(of_kind(recorded, "kernel")) == 300
    assert recorded.dropped >= 2 * 700  # the host's launches, and as many kernels
