"""A report as text, as JUnit XML and as one HTML page."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from device_sdk import dtypes
from device_sdk.conformance import cases
from device_sdk.conformance.report.model import Document, Report
from device_sdk.ops import CATALOGUE
from device_sdk.runtime.device import deviations_text

_SHOWN = 8  # failures that the terminal shows in full
_WAYS = {
    "by a kernel": {"kernel", "adapted"},
    "as compiled graphs": {"graph"},
    "by decomposition": {"decomposition"},
    "by the memory operations": set(),
}


def printable(text: str) -> str:
    """Without the control characters that a plugin's output may hold."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def failure_text(failure: Document) -> str:
    fault = [f"Likely fault: {failure['fault']}."] * bool(failure["fault"])
    body = "\n".join([*fault, *failure["details"], f"Repeat it: {failure['command']}"])
    return f"{failure['case']}: {failure['message']}\n{textwrap.indent(body, '    ')}"


def first_of_each(failures: Iterable[Document]) -> list[Document]:
    """One failure for each op and each other case. It is the one that was shrunk."""
    first: dict[str, Document] = {}
    for failure in failures:
        case = failure["case"]
        key = cases.group_of(case) if cases.is_kernel_case(case) else case
        key = "/".join(cases.cell_of(case)) if cases.group_of(case) == "model" else key
        if key not in first or failure.get("replay"):
            first[key] = failure
    return list(first.values())


def profile_text(device: Document) -> str:
    parts = ["subnormals kept"] * (not device["flushes_subnormals"])
    parts += ["matrix products in full precision"] * (device["matmul_fraction_bits"] in (0, 23))
    parts += [f"{device['index_bits']}-bit indices", deviations_text(device)]
    return "; ".join(filter(None, parts))


def _names(label: str, names: Iterable[str]) -> Iterator[str]:
    if listed := ", ".join(names):
        yield textwrap.fill(f"{label}: {listed}", 100, subsequent_indent="    ")


def _ops_in(document: Document, *states: str) -> list[str]:
    rows = document["ops"].items()
    return [op for op, row in rows if any(cell["state"] in states for cell in row.values())]


def _way(row: Document) -> str:
    """The most direct way in which any case of an op ran."""
    routes = {route for cell in row.values() for route in cell["routes"]}
    return next((way for way, own in _WAYS.items() if routes & own), "by the memory operations")


def _is_mostly_declined(row: Document) -> bool:
    """A degenerate call may decompose into fewer kernels than an ordinary one does."""
    is_rare = all(cell["passed"] < cell["unsupported"] for cell in row.values())
    return is_rare and _way(row) == "by decomposition"


def level_text(document: Document) -> str:
    """`graph (also memory, kernels)`. The graph level does not imply the two below it."""
    also = f" (also {', '.join(document['levels'][:-1])})" * (document["level"] == "graph")
    required = f" (required: {document['required_level']})" * bool(document["required_level"])
    declared = deviations_text(document["device"])
    return f"{document['level']}{also}{required}" + f", with {declared}" * bool(declared)


def collectives_text(document: Document) -> str:
    sizes = document["certified_ranks"]
    if sizes is None:
        return ""
    if sizes:
        return f"certified with {' and '.join(map(str, sizes))} ranks"
    cells = document["areas"]["collectives"].values()
    reasons = [cell["reasons"][0] for cell in cells if cell["state"] == "unsupported"]
    failed = any(cell["state"] in ("failed", "expected_failure") for cell in cells)
    return "NOT CERTIFIED" + ("" if failed else f": {reasons[0]}")


def verdict_text(document: Document) -> str:
    counts = ("passed", "failed", "unsupported", "expected_failures", "skipped")
    shown = (key for key in counts if document[key] or key in counts[:3])
    return ", ".join(f"{document[key]} {key.replace('_', ' ')}" for key in shown)


def _summary(document: Document) -> Iterator[str]:
    for area, row in document["areas"].items():
        states = [cell["state"] for cell in row.values()]
        tally = ", ".join(f"{states.count(s)} {s.replace('_', ' ')}" for s in dict.fromkeys(states))
        yield f"{area}: {tally}"
    failing = _ops_in(document, "failed")
    passing = _ops_in(document, "passed", "partial", "compiled", "decomposed")
    rare = [op for op in passing if op not in failing and _is_mostly_declined(document["ops"][op])]
    ways = {op: _way(document["ops"][op]) for op in passing if op not in (*failing, *rare)}
    for way in _WAYS:
        yield from _names(f"Ops that pass, {way}", (op for op in ways if ways[op] == way))
    yield from _names("Ops that decompose in fewer than half of their cases", rare)
    yield from _names("Ops that fail", failing)
    yield from _names("KERNELS THAT DECLINED EVERY CASE", document["idle_kernels"])
    if document["idle_compiler"]:
        yield "THE COMPILER DECLINED EVERY GRAPH"
    if text := collectives_text(document):
        yield f"Collectives: {text}"
    for name, cell in document["areas"].get("replay", {}).items():
        yield from _names(f"Not tested: the replay {name}", cell["reasons"])
    for name, cell in document["areas"].get("model", {}).items():
        yield from _names(f"Not tested: some of the model's {name}", cell["reasons"][:1])
    for op, row in document["ops"].items() if document["mode"] == "partial" else ():
        declined = {dtype: cell for dtype, cell in row.items() if cell["state"] == "unsupported"}
        reasons = dict.fromkeys(cell["reasons"][0] for cell in declined.values())
        which = "any dtype" if len(declined) == len(row) > 1 else ", ".join(declined)
        yield from _names(f"Not tested: {op} in {which}", list(reasons)[:2])
    for entry in document["declared_failures"]:
        yield f"Expected to fail: {entry['subject']}, {entry['cases']} cases: {entry['reason']}"
    for entry in document["wider_bounds"]:
        widening = f"x {entry['factor']:g} + {entry['ulps']:g} ULP"
        yield f"Wider bound: {entry['subject']}, {widening}: {entry['reason']}"
    for subject in document["unexpected_passes"]:
        yield f"UNEXPECTED PASS: {subject} is declared to fail, and did not"
    yield from _names("DECLARED, AND NEVER NEEDED IN THIS RUN", document["unneeded_declarations"])
    if document["level"]:
        yield from _names("The kernels level needs", document["missing_primitives"])
        yield f"Level: {level_text(document)}"


def as_text(document: Document) -> str:
    plugin, device = document["plugin"], document["device"]
    options = ", ".join(f"{key}={value}" for key, value in document["options"].items())
    lines = [
        f"{device['id']}: {device['name']} ({device['type']}), driver {device['driver_version']}",
        f"Plugin {plugin['version']}, ABI {plugin['abi']}" + f", options {options}" * bool(options),
        f"Numeric profile: {profile_text(device)}",
        "",
    ]
    failures = first_of_each(document["failures"])[:_SHOWN]
    lines += [f"FAILED {failure_text(failure)}\n" for failure in failures]
    if more := document["failed"] - len(failures):
        lines.append(f"{more} more failures are in the --html, --json and --junit reports.\n")
    lines += _summary(document)
    run = f"{document['mode']} run, seed {document['seed']}, {document['seconds']:.1f} s"
    if document["rounds"] is not None:
        run += f", {document['rounds']} rounds of each search"
    tested = document["passed"] or document["expected_failures"]
    headline = "NOT OK" if not document["ok"] else "OK" if tested else "NOTHING TESTED"
    lines.append(f"{headline}: {verdict_text(document)} ({run})")
    return printable("\n".join(lines))


def as_junit(report: Report) -> str:
    document = report.to_json()
    failures = {failure["case"]: failure for failure in document["failures"]}
    suite = ElementTree.Element("testsuite", name=f"device-sdk check {document['device']['id']}")
    properties = ElementTree.SubElement(suite, "properties")
    facts = {key: document[key] for key in ("seed", "mode", "level")} | document["versions"]
    facts |= {key: ", ".join(document[key]) for key in ("declarations", "unneeded_declarations")}
    for name, value in facts.items():
        ElementTree.SubElement(properties, "property", name=name, value=printable(str(value)))

    def add(group: str, name: str, seconds: float, tag: str, message: str, text: str = "") -> None:
        test = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
        test.set("time", f"{seconds:.4f}")
        if tag:
            ElementTree.SubElement(test, tag, message=printable(message)).text = printable(text)

    tags = {"passed": "", "failed": "failure", "skipped": "error"}
    for result in report._results:
        tag = tags.get(result.status, "skipped")
        message = f"{result.status}: {result.message}" if tag == "skipped" else result.message
        text = failure_text(failures[result.case]) if tag == "failure" else ""
        add(cases.group_of(result.case), result.case, result.seconds, tag, message, text)
    if not report._level_met:
        add("level", "level", 0, "failure", f"the level is {level_text(document)}")
    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", str(document["seconds"]))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def as_html(document: Document) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    by_cell: dict[tuple[str, str], list[Document]] = {}
    for failure in document["failures"]:
        by_cell.setdefault(cases.cell_of(failure["case"]), []).append(failure)
    page = environment.from_string(source).render(
        r=document,
        verdict=verdict_text(document),
        profile=profile_text(document["device"]),
        dtypes=[str(dtype) for dtype in dtypes.ALL],
        level=level_text(document),
        collectives=collectives_text(document),
        kinds={op: CATALOGUE[op].kind if op in CATALOGUE else "custom" for op in document["ops"]},
        failures=by_cell,
    )
    return printable(page)
