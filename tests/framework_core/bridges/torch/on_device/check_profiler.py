"""torch.profiler."""

import json

import pytest
import torch
from bridged import DEVICE, MODULE
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function, schedule

import device_sdk as sdk


def kernels(result):
    return [x for x in result.events() if x.device_type == DeviceType.PrivateUse1]


def test_each_op_has_its_own_kernels_and_their_times(tmp_path):
    a = torch.randn(256, 256, device=DEVICE)
    with profile() as result, record_function("all"):
        for _ in range(12):  # the later calls are replayed
            b = (a @ a).exp()
        b.cpu()
    for name, kernel in (("aten::mm", "matmul"), ("aten::exp", "exp")):
        ops = [x for x in result.events() if x.name == name]
        assert len(ops) == 12
        assert all(len(x.kernels) >= 1 and x.self_device_time_total > 0 for x in ops)
        assert all(kernel in each.name for x in ops for each in x.kernels[-1:])
    totals = {x.key: x.device_time_total for x in result.key_averages()}
    assert totals["all"] == pytest.approx(sum(x.device_time for x in kernels(result)))
    assert f"Self {DEVICE.type.upper()}" in result.key_averages().table()

    result.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (whole,) = (x for x in events if x["name"] == "all")
    work = [x for x in events if x.get("cat") in ("kernel", "gpu_memcpy")]
    assert {x["cat"] for x in work} == {"kernel", "gpu_memcpy"}
    assert all(whole["ts"] < x["ts"] < whole["ts"] + whole["dur"] for x in work)


def test_a_schedule_records_only_its_active_steps_with_backward_passes_and_memory():
    layer, x, found = torch.nn.Linear(64, 64).to(DEVICE), torch.ones(8, 64, device=DEVICE), []

    def keep(result):
        found.append({x.key: x for x in result.key_averages()})

    plan = schedule(wait=1, warmup=1, active=2, repeat=2)
    with profile(schedule=plan, on_trace_ready=keep, profile_memory=True) as result:
        for _ in range(8):
            layer(x).sum().backward()
            result.step()
    assert [totals["aten::addmm"].count for totals in found] == [2, 2]
    for totals in found:
        assert totals["AddmmBackward0"].device_time_total > 0
        assert totals["aten::addmm"].device_memory_usage == 2 * 8 * 64 * 4


def test_a_profile_of_the_cpu_alone_leaves_the_sdks_profiler_free():
    x = torch.ones(4, device=DEVICE)
    with profile(activities=[ProfilerActivity.CPU]) as result, sdk.profiler.profile() as own:
        x.exp()
    assert not kernels(result)
    assert own.summary()


def test_within_a_profile_of_the_sdks_it_warns_and_goes_on():
    x = torch.ones(4, device=DEVICE)
    with sdk.profiler.profile(), pytest.warns(UserWarning, match="no device times"):  # noqa: PT031
        with profile() as result:
            x.exp()
        MODULE.synchronize()
    assert "aten::exp" in {x.name for x in result.events()}
