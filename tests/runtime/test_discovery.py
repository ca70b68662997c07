"""Finding plugins, and surviving those that cannot load."""

import json
import os

import pytest
from support import building, device_sdk, python
from support.spy import is_a

import device_sdk as sdk
from device_sdk import dtypes, status
from device_sdk.abi import HEADER, C, ffi
from device_sdk.compiler.kernels import ATTRIBUTE_TYPES, Accepts

WORKS = "import framework_core as fc; assert (fc.ones(3) + 1).tolist() == [2, 2, 2]"
NAME = '.name = "specimen",'


def install(folder, name, source, distribution=None):
    """A distribution with one entry point, for a folder that is on the path."""
    distribution = distribution or f"vendor_{name}"
    (folder / f"{distribution}.py").write_text(source)
    info = folder / f"{distribution}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[device_sdk.plugins]\n{name} = {distribution}:find\n")


@pytest.fixture(scope="module")
def broken(tmp_path_factory, specimen):
    """The environment of a machine on which all sorts of broken plugins are installed."""
    folder = tmp_path_factory.mktemp("broken")
    edits = {
        "future": {".abi_major = DSDK_ABI_MAJOR": ".abi_major = 2"},
        "no_upload": {".upload = upload,": ""},
        "no_card": {"*count = 2;": 'return dsdk_fail(sink, DSDK_UNAVAILABLE, "insert a card");'},
        "no_entry": {"*dsdk_plugin_entry(void) {": "*entry(void) {"},
        "undefined": {"*count = 2;": "extern int vendor_count(void); *count = vendor_count();"},
        "custom_cpu": {},
    }
    libraries = {
        name: building.build_specimen(folder / f"{name}.d", {NAME: f'.name = "{name}",', **edit})
        for name, edit in edits.items()
    }
    libraries |= {"missing": folder / "gone.so", "misnamed": specimen, "specimen": specimen}
    for name, library in libraries.items():
        install(folder, name, f"def find(): return {str(library)!r}", f"a_{name}")
    install(folder, "raises", "import vendor_runtime_that_is_absent")
    install(folder, "exits", "raise SystemExit('no licence')")
    install(folder, "nonsense", "def find(): return 5")
    (folder / "text.so").write_text("not a library\n" * 20)
    return {"PYTHONPATH": folder, "DEVICE_SDK_PLUGINS": f"{folder / 'text.so'}{os.pathsep}"}


def test_list_gives_the_real_cause_of_each_failure(broken):
    plugins = json.loads(device_sdk("list", "--json", env=broken).stdout)["plugins"]
    errors = {plugin["name"]: plugin["error"] for plugin in plugins if plugin["error"]}
    causes = {
        "future": "built for ABI 2.0, and this host speaks ABI 1.1",
        "no_upload": "mandatory slot upload",
        "no_card": "insert a card",
        "no_entry": "does not export dsdk_plugin_entry",
        "undefined": "undefined symbol: vendor_count",
        "custom_cpu": "duplicate name",
        "missing": "No such file",
        "misnamed": "names it specimen",
        "raises": "No module named 'vendor_runtime_that_is_absent'",
        "exits": "no licence",
        "nonsense": "not a path or a plugin",
        None: "invalid ELF header",
    }
    for name, cause in causes.items():
        assert cause in errors[name]
    working = {device for plugin in plugins for device in plugin["devices"]}
    assert {"custom_cpu:0", "specimen:0", "specimen:1"} <= working
    assert "unavailable: insert a card" in device_sdk("list", env=broken).stdout


def test_broken_plugins_spoil_neither_import_nor_other_plugins(broken):
    source = f"""{WORKS}
import sys, device_sdk
assert not any(name.startswith(("vendor_", "a_")) for name in sys.modules), "not lazy"
assert device_sdk.get_device().info.type == "cpu"
x = fc.asarray([1.5, 2.5], dtype=fc.float32, device="specimen:1")
for name in ("no_card", "raises", "future"):
    try: device_sdk.get_device(name)
    except device_sdk.PluginLoadError as error: print(error)
assert (x + x).to_device("custom_cpu").tolist() == [3, 5]
"""
    lines = python(source, env=broken).stdout.splitlines()
    assert lines[0] == "no_card is unavailable: insert a card"
    assert "vendor_runtime_that_is_absent" in lines[1]
    assert "ABI 2.0" in lines[2]


def test_import_loads_no_plugin_and_nothing_heavy():
    source = "import sys, framework_core; print(*sys.modules)"
    loaded = set(python(source).stdout.split())
    assert not loaded & {"device_sdk_custom_cpu", "pyopencl", "cffi", "onnx", "click", "rich"}


def test_a_path_with_a_space_and_the_default_device(scaffolded):
    env = {"DEVICE_SDK_PLUGINS": scaffolded, "DEVICE_SDK_DEVICE": "Acme_NPU"}
    assert (
        python("import framework_core as fc; print(fc.ones(1).device)", env=env).stdout
        == "acme_npu:0\n"
    )


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("custom_gpu", sdk.PluginLoadError, "Did you mean 'custom_cpu'"),
        ("custom_cpu:7", sdk.PluginLoadError, "has 1 device"),
        ("custom_cpu:-1", ValueError, "NAME:INDEX"),
        ("", ValueError, "NAME:INDEX"),
        (0, ValueError, "NAME:INDEX"),
    ],
)
def test_a_wrong_device_is_explained(name, kind, text):
    with pytest.raises(kind, match=text):
        sdk.get_device(name)


def slots(kind):
    return [(kind, name) for name, f in ffi.typeof(kind).fields if f.type.kind == "function"]


MANDATORY = [
    pair
    for kind in ("dsdk_core_table", "dsdk_stream_table", "dsdk_kernel")
    for pair in slots(kind)
    if pair[1] not in ("get_extension", "release", "next_failure")
]


@pytest.mark.parametrize(("kind", "slot"), MANDATORY)
def test_a_null_mandatory_slot_is_named(spy, specimen, kind, slot):
    watched = spy(specimen, without=[slot])
    with pytest.raises(sdk.Error, match=f"mandatory slot {slot} "):
        watched.create()
    assert watched.live == {}


def test_larger_structs_are_accepted_and_absent_fields_read_as_zero(spy, specimen):
    def resize(table):
        cut = ffi.offsetof("dsdk_memory_table", "fill") + 4
        table.size = cut if is_a(table, "dsdk_memory_table") else table.size + 64

    plugin = spy(specimen, edit=resize).create()
    assert plugin.features - {"ops", "graph", "profiler"} == {"streams", "copy", "copy_peer"}
    assert ("dsdk.add", 1) in plugin.kernels


@pytest.mark.parametrize(
    ("language", "standard"), [("c", "c11"), pytest.param("c++", "c++17", marks=pytest.mark.heavy)]
)
def test_the_header_is_c11_and_cxx17(language, standard):
    flags = ("-Wall", "-Wextra", "-Werror", "-pedantic", "-Wconversion", "-fsyntax-only")
    source = f'#include "{HEADER}"\n'
    building.build("cc", f"-std={standard}", *flags, "-x", language, "-", input=source)


def test_the_hosts_constants_are_the_headers():
    for flag in Accepts:
        assert flag == getattr(C, f"DSDK_ACCEPTS_{flag.name}")
    for name, code in ATTRIBUTE_TYPES.items():
        assert code == getattr(C, f"DSDK_ATTRIBUTE_{name.upper()}")
    for dtype, code in dtypes.CODES.items():
        assert code == getattr(C, f"DSDK_{dtype.name.rstrip('0123456789').upper()}")
    kinds = {
        C.DSDK_FAILED: sdk.DeviceError,
        C.DSDK_UNSUPPORTED: sdk.UnsupportedError,
        C.DSDK_INVALID_ARGUMENT: ValueError,
        C.DSDK_OUT_OF_MEMORY: MemoryError,
        C.DSDK_DEVICE_LOST: sdk.DeviceLostError,
        C.DSDK_INDEX_ERROR: IndexError,
        C.DSDK_UNAVAILABLE: sdk.PluginLoadError,
        C.DSDK_CANCELLED: KeyboardInterrupt,
    }
    for code, kind in kinds.items():
        assert isinstance(status.exception(code, "", None, 0, 0), kind)
