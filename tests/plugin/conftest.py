import pytest

from device_sdk.runtime.plugin import Plugin as HostPlugin


@pytest.fixture
def create():
    """Has the host create a plugin class, apart from the process's own plugins."""
    created = []

    def create(plugin_class, **options):
        created.append(HostPlugin(plugin_class().__dsdk_table__()))
        return created[-1].create(options)

    yield create
    for plugin in created:
        plugin.close()
