"""What a Python plugin declares reaches the host, and what the host sends reaches the plugin."""

import gc
import logging
import re
import runpy
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from plugin.queued_plugin import QueuedDevice, QueuedPlugin, kernel

import device_sdk
import framework_core as fc
from device_sdk import plugin as sdk
from framework_core import functional

EXAMPLE = Path(__file__).parents[2] / "examples" / "memory_plugin.py"
RamPlugin = runpy.run_path(str(EXAMPLE))["plugin"]


def test_a_memory_level_plugin_takes_under_40_lines_and_runs_ops(create):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    device, a = create(RamPlugin).device(), np.arange(12, dtype=np.float32).reshape(3, 4)
    x = fc.asarray(a, device=device)
    with fc.fallback("allow"):
        np.testing.assert_array_equal((x[1:] @ x.T).numpy(), a[1:] @ a.T)
    assert device.fallback_counts() == {"matmul": 1}


def test_the_manuals_plugins_compute(create, tmp_path):
    manual = (EXAMPLE.parents[1] / "docs" / "python-plugins.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert blocks[0] in EXAMPLE.read_text()
    (tmp_path / "manual.py").write_text("\n".join(blocks))
    plugins = runpy.run_path(str(tmp_path / "manual.py"))
    added, compiled, custom = (
        fc.asarray(np.array([1, 2.5], np.float32), device=create(plugins[name]).device())
        for name in ("AddingPlugin", "CompilingPlugin", "SwishPlugin")
    )
    with fc.fallback("error"):
        assert (added + added).tolist() == [2, 5]
        assert fc.to_static(lambda x: x * x + x)(compiled).tolist() == [2, 8.75]
    with fc.fallback("allow"):
        assert fc.custom_op("ram.swish")(custom, beta=0.0).tolist() == [0.5, 1.25]


def test_only_overridden_methods_are_offered(create):
    assert not create(RamPlugin).features
    offered = create(QueuedPlugin)
    assert {"copy", "copy_peer", "fill", "map", "statistics"} <= offered.features
    assert offered.device().memory_capacity() == (2**31, 2**32)


def test_device_info_reaches_the_host(create):
    identity = uuid.uuid4()

    stated = {"driver_version": "7.1", "alignment": 128, "max_allocation": 2**33}
    stated |= {"cacheable": False, "flushes_subnormals": True, "has_float64": False}
    stated |= {"matmul_fraction_bits": 10, "index_bits": 32}

    class Described(RamPlugin):
        def discover(self, config):
            chip = sdk.DeviceInfo("é" * 100, type=sdk.DeviceType.GPU, uuid=identity, **stated)
            return [chip, sdk.DeviceInfo("twin"), sdk.DeviceInfo("twin")]

    plugin = create(Described)
    expected = device_sdk.DeviceInfo(name="é" * 63, type="gpu", uuid=str(identity), **stated)
    assert plugin.describe(0) == expected
    assert plugin.describe(1).uuid != plugin.describe(2).uuid
    assert plugin.describe(1).uuid == create(Described).describe(1).uuid


def test_each_creation_has_its_own_instance_and_options(create):
    seen = []

    class Configured(RamPlugin):
        options = (sdk.Option("clock", "in MHz"), sdk.Option("lanes", "a count", per_device=True))

        def open(self, index, config):
            seen.append((self, config))
            return super().open(index, config)

    first, second = create(Configured, clock="5"), create(Configured)
    second.device_options[0] = {"lanes": "2"}
    first.device(), second.device()
    assert seen[0][0] is not seen[1][0]
    assert [config.options for _, config in seen] == [{"clock": "5"}, {"lanes": "2"}]
    assert seen[0][1].cache_dir.name == "ram"


def test_a_kernel_sees_layouts_attributes_and_scalars(create):
    calls = []

    def decline(device, call):
        calls.append(call)
        raise device_sdk.UnsupportedError("only looking")

    class Watching(QueuedPlugin):
        names = ("dsdk.subtract", "dsdk.max", "dsdk.linear", "dsdk.layer_norm")
        kernels = (
            *(sdk.Kernel(op, decline, accepts=~sdk.Accepts.DENSE) for op in names),
            *QueuedPlugin.kernels,
        )

    a = np.arange(24, dtype=np.float32).reshape(4, 6)
    x = fc.asarray(a, device=create(Watching).device())
    with fc.fallback("error"):
        np.testing.assert_array_equal((x[1:, ::-2] - 1.5).numpy(), a[1:, ::-2] - 1.5)
        np.testing.assert_array_equal(fc.max(x, axis=0).numpy(), a.max(0))
    with fc.fallback("allow"):
        functional.linear(x, x.T, activation="relu")
        functional.layer_norm(x, epsilon=0.25)

    first = {call.op: call for call in reversed(calls)}
    view, scalar = first["dsdk.subtract"].inputs
    assert (view.dtype, view.shape, view.strides, view.alignment) == (a.dtype, (3, 3), (6, -2), 4)
    assert (scalar.is_scalar, scalar.strides, view.is_scalar) == (True, (0, 0), False)
    assert first["dsdk.max"].attributes == {"axes": (0,)}
    assert first["dsdk.linear"].attributes == {"activation": "relu"}
    assert first["dsdk.linear"].inputs[2] is None
    assert first["dsdk.layer_norm"].attributes == {"epsilon": 0.25}


def test_closing_releases_everything_once_and_keeps_no_reference(create):
    order, objects = [], weakref.WeakSet()

    class Tracked(QueuedDevice):
        def create_stream(self):
            objects.add(stream := super().create_stream())
            return stream

        def close(self):
            order.append("device")

    def prepare(device, call):
        objects.add(device)
        return sdk.Executable(lambda launch: None, release=lambda: order.append("executable"))

    class Tracking(QueuedPlugin):
        device_class = Tracked
        kernels = (sdk.Kernel("dsdk.negative", prepare),)

        def close(self):
            objects.add(self)
            order.append("plugin")

    plugin = create(Tracking)
    fc.negative(fc.asarray([1.0], device=plugin.device()))
    plugin.close()
    gc.collect()
    assert order == ["executable", "device", "plugin"]
    assert not objects


def test_host_services_are_reachable(create, capfd):
    hosts = []

    class Talking(RamPlugin):
        def discover(self, config):
            hosts.append(self.host)
            self.host.log(logging.WARNING, "the fan has stopped")
            return super().discover(config)

    plugin = create(Talking)
    device = plugin.device()
    assert "the fan has stopped" in capfd.readouterr().err
    hosts[0].report_device_lost(0, "it melted")
    with pytest.raises(device_sdk.DeviceLostError, match="it melted"):
        fc.asarray([1.0], device=device)
    plugin.close()
    hosts[0].log(logging.WARNING, "too late")
    assert "too late" not in capfd.readouterr().err


@pytest.mark.timeout(60)
@pytest.mark.parametrize("declared", sdk.Threading)
def test_threads_and_forced_garbage_collection_do_not_deadlock(create, declared):
    def collecting_subtract(a, b):
        gc.collect(0)
        return a - b

    class Collecting(QueuedDevice):
        def allocate(self, size):
            gc.collect(0)  # frees tensors, and so enters the host, inside a call from the host
            return super().allocate(size)

    class Busy(QueuedPlugin):
        threading = declared
        device_class = Collecting
        kernels = (kernel("subtract", collecting_subtract),)

        def discover(self, config):
            return [sdk.DeviceInfo("uncached", cacheable=False)]

    device, start = create(Busy).device(), threading.Barrier(4)

    def count_down(number):
        start.wait()
        with device.create_stream(), fc.fallback("error"):
            x = fc.asarray(np.full(8, number, np.int32), device=device)
            for _ in range(100):
                cycle = [x := x - 1, device.current_stream().record()]
                cycle.append(cycle)
            return x.numpy()

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10, 10**9)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(count_down, range(4)))
    finally:
        gc.set_threshold(*thresholds)
    np.testing.assert_array_equal(results, np.tile(np.arange(4)[:, None] - 100, 8))
