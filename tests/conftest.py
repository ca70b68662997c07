import os
import signal

import pytest
from hypothesis import settings
from support import building, device_sdk, interpreter
from support.spy import Spy

from device_sdk import fallback
from device_sdk.runtime.discovery import Source, registry

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A developer's own switches must not change what the tests see.
for name in (
    "DEVICE",
    "PLUGINS",
    "FALLBACK",
    "FORCE_HOST",
    "OPTIONS",
    "VALIDATE",
    "LOG",
    "DUMP_IR",
    "PADDLE",
    "TORCH",
    "TORCH_ALIAS",
):
    os.environ.pop(f"DEVICE_SDK_{name}", None)

# A shell's background job starts with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The longest jobs start first, so that no process is left to finish one alone."""
    longest = (
        "test_devices.py",
        "test_sanitizers.py",
        "test_bridge.py",
        "test_paddle.py",
        "test_oclgrind.py",
        "test_kinds.py",
    )
    items.sort(key=lambda item: (*longest, item.path.name).index(item.path.name))


@pytest.fixture(autouse=True)
def no_host_fallback():
    """A test whose subject is fallback turns it on again."""
    with fallback("error"):
        yield


@pytest.fixture(scope="session")
def specimen(tmp_path_factory):
    """The path of the sound test plugin."""
    return building.build_specimen(tmp_path_factory.mktemp("specimen"))


@pytest.fixture(scope="session")
def scaffolded(tmp_path_factory):
    """The library of a new project, acme_npu, built with plain CMake in a path with a space."""
    folder = tmp_path_factory.mktemp("scaffold") / "my plugins"
    device_sdk("new", "acme_npu", "--output-dir", folder)
    project = folder / "acme_npu"
    flags = f"-DCMAKE_C_FLAGS=-Werror {os.environ.get('CFLAGS', '')}"
    building.build("cmake", "-S", ".", "-B", "build", flags, cwd=project)
    building.build("cmake", "--build", "build", cwd=project)
    return project / "build" / "libacme_npu.so"


@pytest.fixture
def open_device(tmp_path, monkeypatch):
    """Opens simulated graph devices, with an empty cache folder, and closes them afterwards."""
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path))
    devices = []

    def create(*arguments, **keywords):
        devices.append(interpreter.create(*arguments, **keywords))
        return devices[-1]

    yield create
    for device in devices:
        device._plugin.close()


@pytest.fixture
def spy():
    """Makes spies on custom_cpu, or on a library, and closes their plugins afterwards."""
    made = []

    def make(library=None, **keywords):
        source = registry.find("custom_cpu") if library is None else Source.of_file(library)
        address = source.require().table_address
        made.append(Spy(address, **keywords))
        return made[-1]

    yield make
    for each in made:
        each.hook = None
        if hasattr(each, "plugin"):
            each.plugin.close()
