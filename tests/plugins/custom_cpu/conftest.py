import platform
from pathlib import Path

import pytest

import device_sdk
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.plugin import Plugin


@pytest.fixture
def create_plugin():
    """Creates further instances of custom_cpu, each with its own options."""
    created = []

    def create(**options):
        plugin = Plugin(registry.find("custom_cpu").require().table_address)
        created.append(plugin.create({key: str(value) for key, value in options.items()}))
        return plugin

    with device_sdk.fallback("error"):
        yield create
    for plugin in created:
        plugin.close()


@pytest.fixture(scope="session")
def has_avx2():
    words = set(Path("/proc/cpuinfo").read_text().split())
    return platform.machine() == "x86_64" and {"avx2", "fma", "f16c"} <= words


@pytest.fixture(params=["avx2", "portable"])
def device(request, create_plugin, has_avx2):
    """A device on each SIMD path. Three threads divide few sizes evenly."""
    if request.param == "avx2" and not has_avx2:
        pytest.skip("this CPU has no AVX2")
    return create_plugin(simd=request.param, threads=3).device(0)
