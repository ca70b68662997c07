import pytest
from support import cpus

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


def pytest_generate_tests(metafunc):
    """VNNI changes only the 8-bit products, so other tests need not run with it and without."""
    if "device" in metafunc.fixturenames:
        paths = cpus.instruction_sets()
        if not metafunc.module.__name__.endswith(("test_integer", "test_nbits")):
            paths = [*paths[:2], *paths[2:][-1:]]
        metafunc.parametrize("device", paths, indirect=True)


@pytest.fixture
def device(request, create_plugin):
    """A device on each of this CPU's paths. Three threads divide few sizes evenly."""
    return create_plugin(simd=request.param, threads=3).device(0)
