"""The suite passes a sound plugin, and catches each faulty one."""

import pytest
from support import building, optimizer, sample
from support.faults import FAULTS, KINDS

from device_sdk import conformance
from device_sdk.conformance import cases


def test_the_sound_specimen_passes(specimen):
    document = conformance.check(
        str(specimen), quick=True, rounds=0, options={"compiler": "too"}
    ).to_json()
    assert document["failures"] == []
    assert (document["ok"], document["levels"]) == (True, ["memory", "graph"])
    for area in ("graph", "custom", "profiler"):
        assert {cell["state"] for cell in document["areas"][area].values()} == {"passed"}
    for fault in FAULTS:
        row = (document["areas"] | document["ops"])[cases.group_of(fault.group)]
        assert any(cell.get("passed") for cell in row.values()), fault.group


def test_every_kind_has_a_fault_that_applies():
    assert {fault.kind for fault in FAULTS} == set(KINDS)
    assert len({fault.name for fault in FAULTS}) == len(FAULTS) >= 60
    sources = {path.name: path.read_text() for path in building.SPECIMEN.iterdir()}
    for fault in FAULTS:
        assert building.edited(sources, fault.edits) != sources


def test_each_quick_case_of_the_extensions_has_a_fault():
    extensions = cases.select(["graph", "custom", "profiler"], quick=True)
    named = {fault.group for fault in FAULTS if "/" in fault.group}
    assert named <= set(extensions) <= named | {f"graph/{x}" for x in optimizer.BUGS.values()}


def test_a_quick_run_of_one_op_is_part_of_the_quick_and_the_full_run():
    """So a fault that the first catches, the others catch too."""
    one, quick = set(cases.select(["add"], quick=True)), set(cases.select(quick=True))
    assert one < quick < set(cases.select()) < set(cases.select(huge=True))


def failures_of(fault, folder):
    library = str(building.build_specimen(folder, fault.edits))
    arguments = {"quick": True, "huge": fault.needs == "huge", "jobs": 1, "options": fault.options}
    for seed in range(20 if fault.needs == "runs" else 1):
        timeout = 8 if fault.kind == "hang" else 60
        if fault.name == "count cut to int32":  # one dtype is enough, and each takes gigabytes
            arguments["case"] = f"copy/int8/{len(cases.VARIANTS) - 1}"
        arguments |= {"case": fault.group} if "/" in fault.group else {"ops": [fault.group]}
        report = conformance.check(library, seed=seed, rounds=0, timeout=timeout, **arguments)
        if not report.ok:
            return report.to_json()["failures"]
    return []


EVERYDAY = ("clip by fminf and fmaxf", "partial tile dropped", "absent bias dereferenced")


@pytest.mark.parametrize(
    "fault",
    [fault for fault in FAULTS if fault.name in EVERYDAY]
    + [
        pytest.param(fault, marks=pytest.mark.heavy)
        for fault in sample((fault for fault in FAULTS if fault.name not in EVERYDAY), 10)
    ],
    ids=lambda fault: fault.name,
)
def test_the_fault_is_caught(fault, tmp_path):
    failures = failures_of(fault, tmp_path)
    assert failures
    assert any(fault.hint in failure["fault"] for failure in failures), failures[0]


def test_a_declared_profile_lets_honest_hardware_pass(tmp_path):
    edits = {".alignment = 64": ".alignment = 64, .flags = 2, .matmul_fraction_bits = 10"}
    for fault in FAULTS:
        edits |= fault.edits if fault.name.endswith("undeclared") else {}
    library = building.build_specimen(tmp_path, edits)
    document = conformance.check(str(library), ops=["add", "matmul"], quick=True).to_json()
    assert document["failures"] == []
    assert document["passed"] > 50
    assert document["device"]["flushes_subnormals"]
    assert document["device"]["matmul_fraction_bits"] == 10
