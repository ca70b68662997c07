"""What both bridges stand on: the address range, the private table, and the shim's build."""

import ctypes
import re
import site
import sys
import venv

import cffi
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run

import device_sdk as sdk
import framework_core as fc
from device_sdk._native import Layout
from device_sdk.host import bridging
from framework_core.bridges import building

ffi = cffi.FFI()
ffi.cdef(
    "typedef int32_t dsdk_status;"
    + re.sub(r"^#.*", "", bridging.HEADERS[0].read_text(), flags=re.M)
)
table = ffi.cast("bridge_table *", bridging.table_address())
BYTE = np.dtype("uint8")


def allocate(device, size):
    address = ffi.new("void **")
    assert table.allocate(ffi.cast("void *", device._address), size, address) == 0
    return ffi.cast("char *", address[0])


def number(pointer):
    return int(ffi.cast("uintptr_t", pointer))


@given(st.lists(st.sampled_from([1, 511, 512, 513, 4096, 100_000]), min_size=1, max_size=8))
def test_each_address_of_an_allocation_leads_to_its_bytes_and_no_other_does(sizes):
    device = sdk.get_device("custom_cpu")
    pointers = [allocate(device, size) for size in sizes]
    for value, (pointer, size) in enumerate(zip(pointers, sizes, strict=True)):
        assert table.fill(ffi.NULL, pointer, value, size) == 0
    for value, (pointer, size) in enumerate(zip(pointers, sizes, strict=True)):
        assert fc.Tensor._at(device, number(pointer) + size - 1, Layout(BYTE, ())).item() == value
        with pytest.raises(sdk.InvalidArgumentError, match="not within an allocation"):
            fc.Tensor._at(device, number(pointer) + size - 1, Layout(BYTE, (2,)))
        assert table.fill(ffi.NULL, pointer + size, 0, 1) != 0
        assert b"not within an allocation" in ffi.string(table.failure())
        table.deallocate(pointer)
        assert table.device_of(pointer) == ffi.NULL


def test_copies_work_between_plugins_and_within_overlapping_ranges(open_device):
    first, second = allocate(sdk.get_device("custom_cpu"), 8), allocate(open_device(), 8)
    result = ffi.new("char[8]")
    assert table.upload(ffi.NULL, first, b"abcdefgh", 8) == 0
    assert table.copy(ffi.NULL, first + 2, first, 6) == 0
    assert table.copy(ffi.NULL, second, first, 8) == 0
    assert table.fill(ffi.NULL, second + 7, ord("!"), 1) == 0
    assert table.download(ffi.NULL, result, second, 8) == 0
    assert ffi.buffer(result)[:] == b"ababcde!"
    table.deallocate(first), table.deallocate(second)


def test_an_address_keeps_a_tensors_memory_until_it_is_given_back(spy):
    device = spy().create().device()
    address = (fc.arange(4, device=device) * 2)._give_address()
    assert fc.Tensor._at(device, address + 8, Layout(np.dtype("int64"), (3,))).tolist() == [2, 4, 6]
    table.deallocate(ffi.cast("void *", address))
    assert device.memory_stats().allocated == 0


def test_a_shim_is_built_once_for_each_version_and_failures_are_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path / "my cache"))
    source, framework = tmp_path / "a shim.cpp", building.Framework("acme", "1.0", tmp_path)
    source.write_text('#include "bridge.h"\nbridge_table table;\n')
    library = building.shim(framework, [source], [])
    assert list(library.parent.iterdir()) == [library]
    with pytest.raises(
        sdk.PluginLoadError, match=r"(?s)does not compile against acme 1\.0.*nowhere"
    ):
        building.shim(framework, [source], ["-lnowhere"])
    monkeypatch.setenv("CXX", "absent++")
    assert building.shim(framework, [source], []) == library
    with pytest.raises(sdk.PluginLoadError, match=r"needs a C\+\+ compiler, but CXX names absent"):
        building.shim(framework._replace(version="1.1"), [source], [])


def test_a_build_shows_its_progress_and_once_installed_needs_no_cache(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    sources = [tmp_path / "a.cpp", tmp_path / "b.cpp"]
    sources[0].write_text("int g() { return 7; }")
    sources[1].write_text(
        'int g(); extern "C" [[gnu::visibility("default")]] int f() { return g(); }'
    )
    framework = building.Framework("acme", "1.0", tmp_path)
    needs = {tmp_path / "Acme.h": "Install it."}
    with pytest.raises(sdk.PluginLoadError, match=r"needs Acme\.h in .*Install it"):
        building.shim(framework, sources, [], needs)
    installed = building.install(building.shim(framework, sources, []))
    shown = capsys.readouterr()
    assert re.fullmatch(r"(?s).*compiling .* acme 1\.0.*1/3.*2/3.*3/3\] linked.*", shown.err)
    assert not shown.out
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", "/dev/null/nowhere")
    monkeypatch.setenv("CXX", "absent++")
    assert building.shim(framework, sources, [], needs) == installed
    assert ctypes.CDLL(installed).f() == 7
    assert not capsys.readouterr().err


@pytest.mark.heavy
def test_after_build_bridge_both_frameworks_run_without_a_compiler(tmp_path):
    """In an environment of its own, which sees this one's packages."""
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "outer.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    python = tmp_path / "venv/bin/python"
    run(python, "-Pc", "from device_sdk.cli import main; main()", "build-bridge")
    bare = {"PATH": tmp_path, "CXX": "absent++", "DEVICE_SDK_CACHE_DIR": tmp_path / "empty"}
    for name, total in (
        ("torch", "torch.ones(3, device='custom_cpu').sum()"),
        ("paddle", "paddle.ones([3]).sum()"),
    ):
        source = f"from framework_core.bridges.{name} import register; register('custom_cpu')"
        done = run(python, "-Pc", f"{source}; import {name}; print({total})", env=bare)
        assert "custom_cpu:0" in done.stdout
        assert "3." in done.stdout


def test_a_damaged_shim_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path))
    source, framework = tmp_path / "shim.cpp", building.Framework("acme", "1.0", tmp_path)
    source.write_text('extern "C" __attribute__((visibility("default"))) int f() { return 7; }')
    library = building.shim(framework, [source], [])
    library.write_bytes(library.read_bytes()[:40])
    assert ctypes.CDLL(building.shim(framework, [source], [])).f() == 7


def test_a_missing_or_untested_framework_is_explained(monkeypatch):
    with pytest.raises(ImportError, match='"absent_framework" extra'):
        building.find("absent_framework", "absent", ["1.0"])
    with pytest.raises(
        sdk.UnsupportedError, match=f"tested with numpy 0.1, and this is numpy {np.__version__}"
    ):
        building.find("numpy", "numpy", ["0.1"])
    with pytest.warns(UserWarning, match=r"tested with numpy 0\.1 to 0\.2"):
        building.find("numpy", "numpy", ["0.1", "0.2"], tries_newer=True)
    with pytest.raises(sdk.UnsupportedError, match=r"tested with numpy 10\.0"):
        building.find("numpy", "numpy", ["10.0"], tries_newer=True)
    monkeypatch.setenv("DEVICE_SDK_ALLOW_UNTESTED", "1")
    assert building.find("numpy", "numpy", ["0.1"]).folder.samefile(
        sys.modules["numpy"].__path__[0]
    )
