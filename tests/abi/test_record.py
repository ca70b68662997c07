"""The header and the op catalogue stay as they are recorded, and the check can tell if not."""

import dataclasses
import re
from pathlib import Path

import pytest
from support import abi_record, building

from device_sdk.abi import HEADER, ffi
from device_sdk.ops import CATALOGUE

TEXT = HEADER.read_text()
MINOR = int(abi_record.recorded()[abi_record.MINOR])
NEXT_MINOR = {f"DSDK_ABI_MINOR {MINOR}": f"DSDK_ABI_MINOR {MINOR + 1}"}


def breaks_after(edits):
    header = building.edited({"header": TEXT}, edits)["header"]
    entries = abi_record.header_entries(header) | abi_record.op_entries(CATALOGUE)
    return abi_record.breaks(abi_record.recorded(), entries)


def breaks_with(catalogue):
    """In the next minor version."""
    old = abi_record.op_entries(CATALOGUE) | {abi_record.MINOR: "0"}
    return abi_record.breaks(old, abi_record.op_entries(catalogue) | {abi_record.MINOR: "1"})


def test_the_abi_is_as_recorded():
    entries = abi_record.current()
    assert abi_record.breaks(abi_record.recorded(), entries) == []
    assert entries == abi_record.recorded(), "run: PYTHONPATH=tests python -m support.abi_record"


def test_the_record_has_every_name_of_the_header():
    assert set(re.findall(r"\b(?:dsdk|DSDK)_\w+", TEXT)) <= set(abi_record.recorded())


def test_the_record_keeps_the_promises_of_the_frozen_header():
    frozen = (Path(__file__).parent / "v1_0" / "device_sdk.h").read_text()
    entries = {k: x for k, x in abi_record.recorded().items() if k.startswith(("dsdk_", "DSDK_"))}
    assert abi_record.breaks(abi_record.header_entries(frozen), entries) == []


def test_structs_have_no_padding_and_cffi_lays_them_out_as_the_compiler_does():
    places = abi_record.measure(TEXT)
    for struct, fields in abi_record.structs(TEXT).items():
        assert list(fields) == [name for name, _ in ffi.typeof(struct).fields]
        end = 0
        for name in fields:
            offset, size = places[f"{struct}.{name}"]
            assert offset == end == ffi.offsetof(struct, name), f"{struct}.{name}"
            end += size
        assert end == places[struct][1] == ffi.sizeof(struct), struct
        if struct not in ("dsdk_dtype", "dsdk_expression"):  # which never grow
            assert (places[f"{struct}.size"], end % 8) == ((0, 4), 0), struct


@pytest.mark.parametrize(
    ("edits", "problem"),
    [
        (
            {"uint64_t start, end;": "uint64_t end, start;"},
            "dsdk_trace_record.start changed from `at 24, uint64_t start` to `at 32,",
        ),
        ({"char *text;": "void *extra; char *text;"}, "dsdk_sink.text changed from `at 8,"),
        ({"DSDK_TIMEOUT 6": "DSDK_TIMEOUT 10"}, "DSDK_TIMEOUT changed from `6` to `10`"),
        ({'"dsdk.graph"': '"dsdk.graphs"'}, "DSDK_GRAPH_EXTENSION changed"),
        ({"#define DSDK_LOG_INFO 1": ""}, "DSDK_LOG_INFO was removed"),
        ({"uint64_t workspace_bytes;": ""}, "dsdk_prepared.workspace_bytes was removed"),
        ({"int dsdk_has_dtype(": "int dsdk_is("}, "dsdk_has_dtype was removed"),
        ({"uint8_t value,": "uint32_t value,"}, "dsdk_memory_table.fill changed"),
        (
            {"uint64_t *free_bytes, uint64_t *total_bytes": "uint64_t *total, uint64_t *free"},
            "dsdk_memory_table.statistics changed",
        ),
        ({"} dsdk_dtype;": "uint32_t more; } dsdk_dtype;"}, "dsdk_dtype changed from `4 bytes`"),
    ],
)
def test_a_change_to_the_header_is_a_break_in_any_minor_version(edits, problem):
    assert any(found.startswith(problem) for found in breaks_after(edits | NEXT_MINOR))


def test_additions_to_the_header_are_no_break_if_the_minor_version_rises():
    edits = {
        "} dsdk_call;": "uint64_t deadline; } dsdk_call;",
        "uint32_t index_bits; uint32_t reserved;": "uint32_t index_bits; uint32_t cores;",
        "#define DSDK_BOOL 6": "#define DSDK_BOOL 6\n#define DSDK_FLOAT8 7",
    }
    assert breaks_after(edits | NEXT_MINOR) == []
    assert {problem.split()[0] for problem in breaks_after(edits)} == {
        *("dsdk_call", "dsdk_call.deadline", "dsdk_device_info.cores", "DSDK_FLOAT8")
    }


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("take", {"inputs": CATALOGUE["take"].inputs[::-1]}, "dsdk.take v1 changed"),
        ("take", {"attributes": {"axis": "ints"}}, "dsdk.take v1 changed"),
        ("take", {"attributes": {"axis": "int", "mode": "string"}}, "dsdk.take v1 changed"),
        ("add", {"outputs": ("out", "carry")}, "dsdk.add v1 changed"),
        ("add", {"version": 2}, "dsdk.add v1 was removed"),
        ("add", {"kind": "composite"}, "primitives changed"),
        ("softmax", {"kind": "primitive"}, "primitives changed"),
    ],
)
def test_a_change_to_an_op_is_a_break(name, changes, problem):
    (found,) = breaks_with(CATALOGUE | {name: dataclasses.replace(CATALOGUE[name], **changes)})
    assert found.startswith(problem)


def test_a_new_composite_is_no_break():
    added = dataclasses.replace(CATALOGUE["softmax"], name="softmin")
    assert breaks_with(CATALOGUE | {"softmin": added}) == []


def test_a_break_cannot_be_recorded_but_an_addition_can(monkeypatch, tmp_path):
    monkeypatch.setattr(abi_record, "RECORD", tmp_path / "record.txt")
    abi_record.write({"DSDK_ABI_MINOR": "0", "DSDK_A": "1"})
    with pytest.raises(SystemExit, match="DSDK_A changed"):
        abi_record.write({"DSDK_ABI_MINOR": "1", "DSDK_A": "2"})
    assert abi_record.recorded()["DSDK_A"] == "1"
    abi_record.write({"DSDK_ABI_MINOR": "1", "DSDK_A": "1", "DSDK_B": "2"})
    assert abi_record.recorded()["DSDK_B"] == "2"
