import pytest
from profiler.clocked import ClockedPlugin

from device_sdk.runtime.plugin import Plugin


@pytest.fixture
def create():
    """Has the host create a plugin class, and closes it afterwards."""
    created = []

    def create(plugin_class=ClockedPlugin):
        created.append(Plugin(plugin_class().__dsdk_table__()).create({}))
        return created[-1]

    yield create
    for plugin in created:
        plugin.close()


@pytest.fixture
def clocked(create):
    """A simulated device, and the plugin's own object for it."""
    return create().device(), ClockedPlugin.opened
