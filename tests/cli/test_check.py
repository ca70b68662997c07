"""`device-sdk check`: its runner, its configuration and its reports."""

import codecs
import json
import shlex
from xml.etree import ElementTree

import pytest
from support import ROOT, building, device_sdk
from support.faults import FAULTS

import device_sdk as sdk
from device_sdk import conformance
from device_sdk.conformance import config

HOSTILE = '<script>alert("&")</script>\\x01'


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Wrong in relu and expm1; softmax crashes on one shape, and tanh hangs on one."""
    names = ("relu compares the wrong way", "expm1 as exp minus one")
    edits = {
        "enum { LANES = 256 };": "enum { LANES = 256 };"
        'if (!j->x.strides[0] && j->x.shape[0] > 1) { fputs("dying", stderr); abort(); }',
        "tanhf(a))": "(j->x.rank == 0 ? pause() : tanhf(a)))",
        '"Specimen"': json.dumps(HOSTILE).replace("\\\\", "\\"),
    }
    for fault in FAULTS:
        edits |= fault.edits if fault.name in names else {}
    return building.build_specimen(tmp_path_factory.mktemp("a faulty"), edits)


@pytest.fixture(scope="module")
def failed(faulty, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    files = ("--json", "r.json", "--junit", "r.xml", "--html", "r.html")
    arguments = (
        "check",
        faulty,
        "--ops",
        "Relu, softmax,round",
        "--quick",
        "--rounds=0",
        "--seed",
        "3",
        *files,
    )
    return folder, device_sdk(*arguments, cwd=folder, status=1).stdout


def test_a_failure_is_shrunk_explained_and_repeatable(failed):
    folder, printed = failed
    document = json.loads((folder / "r.json").read_text())
    failure = next(f for f in document["failures"] if f["case"].startswith("relu"))
    assert "expected nan" in failure["message"]
    assert failure["fault"] == "NaN is dropped"
    assert int(failure["message"].split()[2]) <= 3
    assert failure["command"] in printed
    again = device_sdk(*shlex.split(failure["command"])[1:], status=1).stdout
    assert failure["message"] in again
    assert "0 passed, 1 failed" in again


def test_a_crash_fails_its_case_and_the_run_goes_on(failed):
    document = json.loads((failed[0] / "r.json").read_text())
    crash = next(f for f in document["failures"] if f["case"].startswith("softmax"))
    assert "SIGABRT" in crash["message"]
    assert "dying" in crash["details"][-1]
    assert document["ops"]["softmax"]["float32"]["passed"] > 20
    assert document["ops"]["round"]["float32"]["state"] == "passed"


def test_a_hang_fails_its_case(faulty):
    (failure,) = conformance.check(str(faulty), case="tanh/float32/8", timeout=6).to_json()[
        "failures"
    ]
    assert (failure["case"], failure["fault"]) == ("tanh/float32/8", "a hang")


def test_the_reports_agree_and_a_plugins_text_stays_text(failed):
    folder, printed = failed
    document = json.loads((folder / "r.json").read_text())
    assert (document["schema"], document["seed"], document["expected_failures"]) == (1, 3, 0)
    assert f"{document['passed']} passed, {document['failed']} failed" in printed
    suite = ElementTree.parse(folder / "r.xml").find("testsuite")
    assert (
        len(suite.findall("testcase/failure")) == int(suite.get("failures")) == document["failed"]
    )
    assert int(suite.get("tests")) == sum(document[k] for k in ("passed", "failed", "unsupported"))
    page = (folder / "r.html").read_text()
    assert "&lt;script&gt;" in page
    assert 'href="#relu-float32"' in page
    assert 'id="relu-float32"' in page
    for text in (page, printed):
        assert "\x01" not in text
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "")


def test_what_is_declined_is_unsupported_and_never_passed(specimen):
    document = conformance.check(str(specimen), ops=["sin", "tanh"], quick=True, rounds=0).to_json()
    assert {cell["state"] for cell in document["ops"]["sin"].values()} == {"unsupported"}
    declined = document["ops"]["tanh"]["float64"]
    assert declined == {
        "state": "unsupported",
        "unsupported": 8,
        **dict.fromkeys(("passed", "failed", "skipped", "expected_failures"), 0),
        "routes": {},
        "reasons": ["not in this dtype"],
    }


def test_a_vendors_declarations_are_applied_shown_and_audited(faulty, tmp_path):
    text = """
        [[expected_failure]]
        op = "relu"
        dtypes = ["Float32"]
        reason = "erratum 7"
        [[expected_failure]]
        op = "round"
        reason = "long since mended"
        [[wider_bound]]
        op = "expm1"
        ulps = 1e30
        reason = "no expm1 unit"
    """
    (tmp_path / "conformance.toml").write_bytes(
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()
    )
    arguments = (
        "check",
        faulty,
        "--ops",
        "relu,round",
        "--quick",
        "--rounds=0",
        "--json",
        "r.json",
    )
    printed = device_sdk(*arguments, cwd=tmp_path).stdout
    document = json.loads((tmp_path / "r.json").read_text())
    assert document["expected_failures"] > 0 == document["failed"]
    assert document["unexpected_passes"] == ["round"]
    for shown in ("erratum 7", "no expm1 unit", "UNEXPECTED PASS: round"):
        assert shown in printed
    one = {"target": str(faulty), "case": "expm1/float32/21"}
    assert conformance.check(**one).failed == 1
    assert conformance.check(**one, config=tmp_path / "conformance.toml").passed == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('levle = "memory"', "unknown key 'levle'. Did you mean 'level'"),
        ('level = "kernel"', "Did you mean 'kernels'"),
        ('[[expected_failure]]\nop = "sofmax"\nreason = "x"', "Did you mean 'softmax'"),
        ('[[expected_failure]]\nop = "exp"', "expected_failure 1: it needs a reason"),
        ('[[expected_failure]]\ncase = "memory/fil"\nreason = "x"', "Did you mean 'memory/fill'"),
        ('[[expected_failure]]\nop = "exp"\ndtypes = "int8"\nreason = "x"', "dtype of exp"),
        ('[[wider_bound]]\nop = "exp"\nfactor = inf\nreason = "x"', "factor must be"),
        ('[[wider_bound]]\nop = "exp"\nreason = "x"', "needs a factor"),
        ("wider_bound = 3", "not a table"),
        ('[[expected_failure]]\nop = ["exp", "log"]\nreason = "x"', "op must be one name"),
        ("a." * 20 + "a = 1", "more than 16 dotted parts"),
        ("level = memory", "not valid TOML.*line 1"),
    ],
)
def test_a_wrong_configuration_is_explained(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text, encoding="utf-16")
    with pytest.raises(sdk.InvalidArgumentError, match=rf"c\.toml: .*{message}"):
        config.read(tmp_path / "c.toml")


def test_a_case_may_be_named_with_its_ops_namespace():
    parsed = config.parse('[[expected_failure]]\ncase = "dsdk.exp/float32/3"\nreason = "x"')
    assert parsed.expected_failures[0].case == "exp/float32/3"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["custon_cpu"], "Did you mean 'custom_cpu'"),
        (["./absent.so"], "does not exist"),
        (["custom_cpu:3"], "has 1 device"),
        (["custom_cpu", "--ops", "ad"], "Did you mean 'add'"),
        (["custom_cpu", "--case", "add/float32/999"], "no case"),
        (["custom_cpu", "--option", "thread=1"], "Did you mean 'threads'"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, text):
    assert text in device_sdk("check", *arguments, status=2).stderr


def test_a_misregistered_kernel_fails_even_a_run_of_one_op(tmp_path, specimen):
    library = building.build_specimen(
        tmp_path, {".op = rows[i].op, .op_version = 1,": ".op = rows[i].op,"}
    )
    assert "has no version 0" in device_sdk("check", library, "--ops", "tanh", status=1).stdout
    printed = device_sdk("check", specimen, "--ops", "sin").stdout
    assert "Not tested: sin in any dtype: no kernel" in printed
    assert "NOTHING TESTED" in printed


def test_a_kernel_that_declines_everything_is_flagged(tmp_path):
    library = building.build_specimen(tmp_path, {"ROW(tanh, F32,": "ROW(tanh, 0,"})
    report = conformance.check(str(library), ops=["tanh", "round", "sin"], quick=True, rounds=0)
    assert report.to_json()["idle_kernels"] == ["tanh"]


def test_ops_shows_a_composites_primitives():
    printed = device_sdk("ops", "softmax").stdout
    assert "decomposes into: divide, exp, max, subtract, sum" in printed
    assert device_sdk("ops").stdout.count(", primitive\n") == 46


def test_a_crash_while_loading_is_told(tmp_path):
    library = building.build_specimen(tmp_path, {"*count = 2;": "abort();"})
    assert "SIGABRT" in device_sdk("check", library, status=2).stderr


def test_the_level_is_stated_and_can_be_required(tmp_path):
    plugin = ROOT / "examples" / "memory_plugin.py"
    printed = device_sdk("check", plugin, "--quick", "--require", "kernels", status=1).stdout
    assert "Level: memory (required: kernels)" in printed
    assert " 0 failed" in printed


def test_custom_cpu_reaches_every_level():
    report = conformance.check(
        "custom_cpu", quick=True, rounds=0, options={"devices": "2"}, require="fused"
    )
    document = report.to_json()
    assert document["failures"] == []
    assert (report.ok, report.level, len(report.levels)) == (True, "graph", 4)
    assert document["options"] == {"devices": "2"}
    assert document["areas"]["devices"]["copy_peer"]["state"] == "passed"
