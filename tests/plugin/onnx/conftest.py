import pytest
from support import toolchain


@pytest.fixture
def on(tmp_path, monkeypatch):
    """Opens a device for a compiler, with an empty cache folder, and closes it afterwards."""
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path))
    devices = []

    def create(compiler):
        devices.append(toolchain.create(compiler))
        return devices[-1]

    yield create
    for device in devices:
        device._plugin.close()
