"""Compiled plugins go on working: one of ABI 1.0, one of a later version, and a smaller one."""

import json
import re

import pytest
from support import SAMPLED, abi_record, building, device_sdk, frozen

import device_sdk as sdk
import framework_core as fc
from device_sdk import profiler
from device_sdk.abi import HEADER, C
from device_sdk.conformance import cases
from device_sdk.runtime.collectives import Collective, Communicator, Kind, create_unique_id
from device_sdk.runtime.discovery import Source

OPS = ("copy", "add", "take", "negative", "frozen.scale")


def later_sources():
    """Every struct has grown by bytes that are not zero, and flags and an extension are new."""
    header = HEADER.read_text()
    for struct in abi_record.structs(header).keys() - {"dsdk_dtype"}:
        header = header.replace(f"}} {struct};", f"uint64_t later[3]; }} {struct};")
    plugin = re.sub(
        r"\.size = sizeof\(\w+\),", r"\g<0> .later = {-1, -1, -1},", frozen.SOURCES["plugin.c"]
    )
    edits = {
        f"DSDK_ABI_MINOR {C.DSDK_ABI_MINOR}": "DSDK_ABI_MINOR 999",
        "#define LAYOUTS (": "#define LAYOUTS (1u << 31 | ",
        ".flags = DSDK_GRAPH_NO_VIEWS": ".flags = 1u << 31 | DSDK_GRAPH_NO_VIEWS",
        "= DSDK_DEVICE_FLUSHES_SUBNORMALS": "= 1u << 31 | DSDK_DEVICE_FLUSHES_SUBNORMALS",
        ".type = DSDK_DEVICE_SIMULATED": ".type = 999",
        ".ulps = 1": ".ulps = 1, .flags = 1u << 31",
        'KERNEL("dsdk.copy",': 'KERNEL("dsdk.later", copy_one, 0), KERNEL("dsdk.copy",',
        "OFFER(MEMORY, &memory);": """OFFER(MEMORY, &memory);
            if (!strcmp(name, "dsdk.later") || version == 2) return "no table of this version";""",
    }
    return building.edited({"device_sdk.h": header, "plugin.c": plugin}, edits)


def cut_before(**fields):
    """The structs state that they end before these fields, which a careless host would find set."""
    plugin = frozen.SOURCES["plugin.c"]
    for struct, field in fields.items():
        assert f".size = sizeof({struct})" in plugin
        plugin = plugin.replace(f"sizeof({struct})", f"offsetof({struct}, {field})")
    return frozen.SOURCES | {"plugin.c": plugin}


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    return frozen.build(tmp_path_factory.mktemp("later"), later_sources())


@pytest.fixture
def create(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_CACHE_DIR", str(tmp_path))
    made = []

    def create(library, **options):
        made.append(Source.of_file(library).require().create(options))
        return made[-1]

    yield create
    for plugin in made:
        plugin.close()


@pytest.mark.parametrize(
    ("built", "abi", "kind"), [("library", (1, 0), "simulated"), ("later", (1, 999), "accelerator")]
)
def test_every_extension_works(create, request, built, abi, kind):
    plugin = create(request.getfixturevalue(built), ranks="simulated")
    device = plugin.device(1)
    assert (plugin.abi, device.info.type, device.info.index_bits) == (abi, kind, 32)
    with profiler.profile(device) as profile:
        frozen.exercise(device)
    assert {"add", "take"} <= {x.name for x in profile.events if x.kind == "kernel"}
    assert len(plugin.patterns()) == 1

    x = fc.asarray([1, 2], dtype=fc.float32, device=device)
    with Communicator(device, create_unique_id(device), 0, 3, timeout=5) as ranks:
        ranks.launch(Collective(Kind.REDUCE, x, x))
        assert x.tolist() == [3, 6]
    with pytest.raises(IndexError, match="take"):
        fc.take(x, fc.asarray([2], device=device)).tolist()


def test_fields_past_a_smaller_size_are_absent(create, tmp_path):
    sources = cut_before(
        dsdk_device_info="max_allocation",
        dsdk_memory_table="copy_peer",
        dsdk_kernel="release",
        dsdk_op_table="pattern_count",
        dsdk_trace_record="value",
    )
    plugin = create(frozen.build(tmp_path, sources))
    device = plugin.device()
    assert (device.info.alignment, device.info.index_bits, device.info.max_allocation) == (
        16,
        64,
        0,
    )
    assert plugin.features == {"copy", "streams", "ops", "graph", "profiler"}
    assert plugin.patterns() == ()
    with profiler.profile(device) as profile:
        frozen.exercise(device)
    assert "add" in {x.name for x in profile.events if x.kind == "kernel"}


def test_a_core_table_may_end_before_get_extension(create, tmp_path):
    plugin = create(frozen.build(tmp_path, cut_before(dsdk_core_table="get_extension")))
    assert (plugin.features, plugin.kernels) == (set(), {})
    with sdk.fallback("allow"):
        frozen.exercise(plugin.device(), custom_ops=False)


@pytest.mark.heavy
def test_the_plugin_of_version_1_0_passes_conformance(library, tmp_path):
    areas = ["abi", "memory", "streams"]
    if not SAMPLED:  # its ranks are simulated, and ABI 1.0 has no symbols
        areas = [area for area in cases.AREAS if area not in ("collectives", "symbolic")]
    ops = ["frozen.scale"] if SAMPLED else OPS
    report = tmp_path / "report.json"
    arguments = (
        "--quick",
        "--rounds=0",
        "--jobs",
        "1",
        "--ops",
        ",".join([*areas, *ops]),
        "--json",
        report,
    )
    done = device_sdk("check", library, *arguments, env={"DEVICE_SDK_CACHE_DIR": tmp_path})
    counts = json.loads(report.read_text())
    assert (counts["failed"], counts["expected_failures"]) == (0, 0)
    for area in areas:
        assert re.search(rf"^{area}: .*\d+ passed", done.stdout, re.MULTILINE), area
    passing = re.findall(r"^Ops that pass, .*: (.*)", done.stdout, re.MULTILINE)
    assert set(", ".join(passing).split(", ")) == set(ops)


@pytest.mark.heavy
def test_an_op_that_runs_only_in_a_degenerate_case_is_not_said_to_pass(library):
    """The plugin has no matmul, which a convolution needs unless it has nothing to sum."""
    done = device_sdk(
        "check", library, "--quick", "--rounds=0", "--jobs", "1", "--ops", "fused_conv2d"
    )
    assert "Ops that decompose in fewer than half of their cases: fused_conv2d\n" in done.stdout
    assert "Ops that pass" not in done.stdout
