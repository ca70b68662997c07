"""The suite passes compilers of symbolic graphs, and catches those that rely on one shape."""

import pytest
from support import building, device_sdk, sample, scaffolds

from device_sdk import conformance

#: Changes to the ipu template, and the case that must catch each.
BUGS = {
    "a stride keeps its example": (
        "elementwise",
        {"if (varies(t, tensor, which)) {": "if (which < rank && varies(t, tensor, which)) {"},
    ),
    "an offset keeps its example": (
        "views",
        {"if (varies(t, tensor, which)) {": "if (which < 2 * rank && varies(t, tensor, which)) {"},
    ),
    "an example of 1 is taken for a broadcast": (
        "more_elementwise",
        {" == 1 && !varies(t, tensor, axis)) continue;": " == 1) continue;"},
    ),
    "the depth of a product keeps its example": (
        "layers",
        {"set(t, &in->depth, a, in->rank - 1, 1);": "in->depth = a->shape[in->rank - 1];"},
    ),
    "extents pass through 16 bits": (
        "more_elementwise",
        {"values[relocations[i].expression] *": "(int16_t)values[relocations[i].expression] *"},
    ),
    "the workspace keeps its first size": (
        "layers",
        {
            "prepared->workspace_bytes = image->scratch_bytes;": "static uint64_t first;"
            "prepared->workspace_bytes = first = first ? first : image->scratch_bytes;"
        },
    ),
    "the binary loses its relocations": (
        "binary",
        {"context, binary, bytes);": "context, binary, image_bytes(graph->node_count));"},
    ),
    "a specialisation is never unloaded": (
        "many",
        {"  host_delete(device->host, image);": "  if (!values) host_delete(device->host, image);"},
    ),
}


def built(folder, edits):
    device_sdk("new", "acme", "--kind", "ipu", "--output-dir", folder)
    project = folder / "acme"
    sources = {path: path.read_text() for path in project.glob("[cr]*/*.c")}
    for path, text in building.edited(sources, edits).items():
        path.write_text(text)
    return str(scaffolds.compile_project(project))


def test_custom_cpu_passes():
    report = conformance.check("custom_cpu", ops=["symbolic"], quick=True, jobs=1).to_json()
    assert report["failures"] == []
    states = {name: cell["state"] for name, cell in report["areas"]["symbolic"].items()}
    assert [x for x, state in states.items() if state == "passed"] == [
        "elementwise",
        "in_place",
        "many",
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("bug", sample(BUGS, 2))
def test_the_bug_is_caught(bug, tmp_path):
    case, edits = BUGS[bug]
    assert conformance.check(built(tmp_path, edits), case=f"symbolic/{case}").failed == 1
