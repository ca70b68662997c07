"""The area `collectives` passes a sound plugin, catches faulty ones, and leaves no process."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from support import SAMPLED, building, device_sdk, sample

from device_sdk import conformance
from device_sdk.conformance import cases
from device_sdk.conformance.report import render

SOURCE = Path(__file__).with_name("collectives.c").read_text()
QUICK = cases.select(["collectives"], quick=True)
HOOK = "static const void *get_extension(dsdk_plugin *plugin, const char *name, uint32_t version) {"


def plugin(folder, edits=None):
    """The specimen with collectives. Their messages are files in `folder/messages`."""
    (folder / "messages").mkdir()
    source = building.edited({"": SOURCE}, edits or {})[""]
    added = f"#define FOLDER {json.dumps(str(folder / 'messages'))}\n{source}\n{HOOK}"
    added += "if (strcmp(name, DSDK_COLLECTIVE_EXTENSION) == 0) return &collective_table;"
    return str(building.build_specimen(folder, {HOOK: added}))


class Fault(NamedTuple):
    name: str
    case: str  # which catches it by itself
    hint: str  # in the likely fault, or in the message
    edits: dict[str, str]
    timeout: float = 60


SHORT = 20  # seconds, for a fault that shows only when time runs out
SUM = "all_reduce/float32/sum"
GIVE = "const char *src = address(c->device, call->src, call->src_offset);"
COPIED = "queued.calls[i] = *calls[i];"
QUEUE = "return enqueue(stream, run_group, &queued, sizeof queued, sink);"
JOINED = "*communicator = joined;"
LEFT = "device->host->deallocate(device->host->context, leaving);"
GIVE_ALL = "give(g->c, &g->calls[i]);"
GET_ALL = "sound = get(g->c, &g->calls[k]);"
WAIT = "c->aborted || nanoseconds() - began > c->timeout_ns"
ROTATED = {"from = turn;": "from = (turn + c->rank) % c->ranks;"}
REFUSAL = LEFT.replace("leaving", "joined") + 'return dsdk_fail(sink, 2, "no link");'
WHOLE = "if (t.code == BOOL) whole = whole != 0;"


def altered(statement):
    """Edits that change each call, `q`, as it is queued."""
    return {COPIED: f"{COPIED} dsdk_collective *q = &queued.calls[i]; {statement};"}


def declining(condition):
    return altered(f'if ({condition}) return dsdk_fail(sink, DSDK_UNSUPPORTED, "not this")')


FAULTS = [
    Fault("only synchronises", SUM, "no data is moved", altered("q->count = 0")),
    Fault(
        "copies its own part",
        SUM,
        "elements differ",
        {"combine(call, dst + at, other + at);": ";"} | ROTATED,
    ),
    Fault("tail of four dropped", SUM, "tail", altered("q->count &= ~3ull")),
    Fault("count cut to 16 bits", SUM, "tail", altered("q->count &= 65535")),
    Fault("count rounded up", SUM, "stray write", altered("q->count += q->count & 1")),
    Fault(
        "last chunk dropped",
        "send/large",
        "tail",
        altered("if (q->count > 1 << 20) q->count &= ~0xfffffull"),
    ),
    Fault("zero count touches memory", SUM, "a crash", altered("q->count += !q->count")),
    Fault(
        "third rank left out",
        SUM,
        "rank 0 of 3",
        {"at < length; at += item": "at < length && turn < 2; at += item"},
    ),
    Fault("source offset ignored", "all_gather/float32", "offset", altered("q->src_offset = 0")),
    Fault("target offset ignored", "send/float32", "offset", altered("q->dst_offset = 0")),
    Fault(
        "source used as scratch",
        "reduce/float32/sum",
        "input is overwritten",
        {
            GIVE_ALL: "{" + GIVE_ALL + "dsdk_collective *q = &g->calls[i];"
            "if (q->count) *address(g->c->device, q->src, q->src_offset) ^= 1; }"
        },
    ),
    Fault(
        "target cleared before the source is read",
        SUM,
        "in place",
        {
            GIVE: GIVE + "if (!call->kind && part)"
            "memset(address(c->device, call->dst, call->dst_offset), 0, part);"
        },
    ),
    Fault(
        "one allocation taken for in place",
        SUM,
        "offset",
        altered("if (q->src == q->dst) q->src_offset = q->dst_offset"),
    ),
    Fault(
        "all-gather in place reads part 0",
        "all_gather/float32",
        "in place",
        altered(
            "if (q->src == q->dst && q->src_offset > q->dst_offset)q->src_offset = q->dst_offset"
        ),
    ),
    Fault(
        "reduce always ends on rank 0",
        "reduce/float32/sum",
        "root",
        {"return to == call->peer;": "return to == 0 && call->peer == 0;"},
    ),
    Fault(
        "broadcast knows two roots",
        "broadcast/float32",
        "root",
        {"return from == call->peer;": "return from == call->peer && from < 2;"},
    ),
    Fault(
        "every rank is scattered part 0",
        "reduce_scatter/float32/sum",
        "elements differ",
        {"scatters * to * part": "0"},
    ),
    Fault(
        "all-to-all in reverse",
        "all_to_all/float32",
        "elements differ",
        {"gathers * from * length": "gathers * (c->ranks - 1 - from) * length"},
    ),
    Fault("each rank starts its sum elsewhere", SUM, "different orders", ROTATED),
    Fault(
        "max drops NaN",
        "all_reduce/float32/max",
        "NaN is dropped",
        {"most = isnan(a) || a > b ? a : b": "most = fmax(a, b)"},
    ),
    Fault(
        "min drops a first NaN",
        "all_reduce/float32/min",
        "NaN is dropped",
        {"isnan(a) || a < b": "a < b"},
    ),
    Fault("product is a sum", "all_reduce/float32/product", "elements differ", {"a * b": "a + b"}),
    Fault(
        "integers through double",
        "all_reduce/int64/sum",
        "through float",
        {"m + n": "(uint64_t)((double)(m / 2) * 2) + n"},
    ),
    Fault(
        "float64 through float32",
        "all_reduce/float64/sum",
        "precision",
        {"*(double *)p = value": "*(double *)p = single"},
    ),
    Fault(
        "float16 read as bfloat16",
        "all_reduce/float16/sum",
        "elements differ",
        altered("if (q->dtype.bits == 16) q->dtype.code = BFLOAT")
        | {"is_half = calls[i]->dtype.code == 2": "is_half = 0"},
    ),
    Fault(
        "bfloat16 compared as integers",
        "all_reduce/bfloat16/max",
        "elements differ",
        {"t.code == 2 || t.code == BFLOAT": "t.code == 2"},
    ),
    Fault("signed as unsigned", "all_reduce/int32/max", "differ", {"t.code == 0 ?": "0 ?"}),
    Fault("unsigned as signed", "all_reduce/uint8/min", "differ", {"t.code == 0 ?": "1 ?"}),
    Fault("bools add up to 2", "all_reduce/bool/sum", "is 2", {WHOLE: ""}),
    Fault("runs at once", "in_order", "order is ignored", {QUEUE: "return run_group(&queued);"}),
    Fault(
        "sends run at once",
        "in_order",
        "order is ignored",
        {QUEUE: "if (calls[0]->kind == DSDK_COLLECTIVE_SEND)return run_group(&queued);" + QUEUE},
    ),
    Fault(
        "overtakes kernels",
        "between_kernels",
        "order is ignored",
        {QUEUE: "return run_group(&queued);"},
    ),
    Fault(
        "one slot for all messages",
        "back_to_back",
        "reused too early",
        {
            "if (size) fwrite(data, 1, size, file);": (
                "path last; name_message(last, c, c->rank, to, c->posted[to] - 2);"
                'FILE *slot = fopen(last, "r+b"); if (slot && size) fwrite(data, 1, size, slot);'
                "if (slot) fclose(slot); if (size) fwrite(data, 1, size, file);"
            )
        },
    ),
    Fault(
        "only the first of a group runs",
        "groups",
        "part of a group",
        {"group queued = {c, count};": "group queued = {c, 1};"},
    ),
    Fault(
        "a group's pointers taken for an array",
        "groups",
        "",
        {COPIED: "queued.calls[i] = calls[0][i];"},
        SHORT,
    ),
    Fault(
        "a send waits for its receive",
        "ring",
        "DSDK_FAILED",
        {
            "rename(draft, name);": "rename(draft, name);"
            "if (size > 1 << 20) c->aborted = !await_file(c, name, false);"
        },
        SHORT,
    ),
    Fault(
        "a group's receives in reverse",
        "message_order",
        "overtake",
        {GET_ALL: "sound = get(g->c, &g->calls[g->count - 1 - k]);"},
    ),
    Fault(
        "one rank number for each process",
        "several",
        "",
        {
            JOINED: JOINED + "static int own = -1;"
            "if (m->rank_count == 3) joined->rank = own = own < 0 ? (int)m->rank : own;"
        },
        SHORT,
    ),
    Fault(
        "leaving waits for the others",
        "destroy_alone",
        "waited",
        {LEFT: 'await_file(leaving, FOLDER "/never", true);' + LEFT},
        SHORT,
    ),
    Fault(
        "the deadline overflows",
        "late_rank",
        "DSDK_FAILED",
        {WAIT: "c->aborted || nanoseconds() > began + c->timeout_ns"},
    ),
    Fault("the time-out never fires", "timeout", "never fires", {WAIT: "c->aborted"}, SHORT),
    Fault(
        "the time-out counts as success",
        "timeout",
        "not reported",
        {"sound ? DSDK_OK : DSDK_FAILED": "DSDK_OK"},
    ),
    Fault(
        "the time-out is a thousandth",
        "timeout",
        "gave up after",
        {
            WAIT: "c->aborted || nanoseconds() - began >"
            "(c->timeout_ns < 1e9 ? c->timeout_ns / 1000 : c->timeout_ns)"
        },
    ),
    Fault(
        "a time-out is forgotten",
        "timeout",
        "does not last",
        {"g->c->broken = !sound;": "if (!sound) g->c->collected[0]--;"},
    ),
    Fault(
        "joining waits for ever",
        "join_timeout",
        "a hang",
        {JOINED: JOINED + "if (m->timeout_ns < 1e9) pause();"},
        SHORT,
    ),
    Fault("abort does nothing", "abort", "abort is ignored", {"c->aborted = true;": ""}, SHORT),
    Fault(
        "abort spares what is waiting",
        "abort",
        "abort is ignored",
        {WAIT: "nanoseconds() - began > c->timeout_ns"},
        SHORT,
    ),
    Fault(
        "the launch's id is lost",
        "recorded",
        "no kernel record",
        {QUEUE: "sink->correlation_id = 0;" + QUEUE},
    ),
    Fault("one id for all", "table", "same id", {"getrandom(id, 8, 0) == 8": "memset(id, 1, 8)"}),
    Fault("a longer id", "table", "wrote past", {".unique_id_bytes = 8": ".unique_id_bytes = 4"}),
    Fault("declines everything", "not_idle", "idle", declining("1")),
    Fault("one rank declines", SUM, "decline differently", declining("c->rank == 1")),
    Fault("declines by count", SUM, "DSDK_UNSUPPORTED", declining("q->count == 1")),
    Fault("declines some sends", "send/int8", "DSDK_UNSUPPORTED", declining("q->dtype.bits == 8")),
    Fault(
        "rank 2 crashes",
        SUM,
        "rank 2 of 3: the process was killed by SIGABRT",
        altered("if (c->rank == 2) abort()"),
    ),
    Fault("rank 1 leaks", "clean_exit", "leak", {LEFT: "if (leaving->rank != 1)" + LEFT}),
    Fault(
        "rank 1 crashes at exit",
        "clean_exit",
        "SIGABRT",
        {JOINED: JOINED + "if (m->rank == 1) atexit(abort);"},
    ),
]
EVERYDAY = ("only synchronises",)


def processes_with(mark):
    """Those whose environment has it. A process that has ended has none."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [int(path.parent.name)] * (mark.encode() in path.read_bytes())
        except OSError:
            continue
    return [pid for pid in found if pid != os.getpid()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """Marks the processes that a test starts, none of which may outlive it."""
    monkeypatch.setenv("STARTED_FOR", value := f"{os.getpid()}-{tmp_path.name}")
    yield value
    wait_until(lambda: not processes_with(value))


@pytest.mark.parametrize(
    "fault",
    [fault for fault in FAULTS if fault.name in EVERYDAY]
    + [
        pytest.param(fault, marks=pytest.mark.heavy)
        for fault in sample((fault for fault in FAULTS if fault.name not in EVERYDAY), 1)
    ],
    ids=lambda fault: fault.name,
)
def test_the_fault_is_caught(fault, tmp_path, mark):
    case = f"collectives/{fault.case}"
    report = conformance.check(plugin(tmp_path, fault.edits), case=case, timeout=fault.timeout)
    (failure,) = report.to_json()["failures"]
    assert (report.ok, failure["case"]) == (False, case)
    assert fault.hint in f"{failure['message']} {failure['fault']}", failure


def test_each_quick_case_and_each_named_one_has_a_fault_that_applies():
    named = {case for case in cases.select(["collectives"]) if case.count("/") == 1}
    assert {f"collectives/{fault.case}" for fault in FAULTS} >= {*QUICK, *named}
    for fault in FAULTS:
        assert building.edited({"": SOURCE}, fault.edits) != {"": SOURCE}


def test_a_plugin_without_the_extension_is_not_judged(specimen):
    document = conformance.check(str(specimen), ops=["collectives"]).to_json()
    assert (document["ok"], document["passed"], document["certified_ranks"]) == (True, 0, None)
    assert "Collectives" not in render.as_text(document)


@pytest.mark.heavy
def test_a_sound_plugin_is_certified_in_every_report(tmp_path, mark):
    files = {kind: tmp_path / f"report.{kind}" for kind in ("json", "junit", "html")}
    flags = [word for kind, path in files.items() for word in (f"--{kind}", path)]
    flags += ["--quick"] * SAMPLED
    done = device_sdk("check", plugin(tmp_path), "--ops", "collectives", *flags)
    document = json.loads(files["json"].read_text())
    assert document["certified_ranks"] == [2, 3]
    assert "Collectives: certified with 2 and 3 ranks" in done.stdout
    assert "certified with 2 and 3 ranks" in files["html"].read_text()
    assert f'name="collectives/{SUM}"' in files["junit"].read_text()
    row = document["areas"]["collectives"]
    assert (row["all_reduce"]["state"], row["all_reduce"]["reasons"]) == ("partial", ["no float16"])
    partial = ("all_reduce", "reduce", "reduce_scatter")
    assert {cell["state"] for name, cell in row.items() if name not in partial} == {"passed"}
    assert not processes_with(mark)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("edits", "ok", "ranks", "line"),
    sample(
        [
            (declining("1"), False, [], "NOT CERTIFIED"),
            (altered("q->count = 0"), False, [], "NOT CERTIFIED"),
            ({JOINED: REFUSAL}, True, [], "NOT CERTIFIED: no link"),
            (
                {JOINED: f"if (m->rank_count > 2) {{ {REFUSAL} }} {JOINED}"},
                True,
                [2],
                "certified with 2 ranks",
            ),
        ],
        1,
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_verdict_claims_only_what_was_shown(edits, ok, ranks, line, tmp_path, mark):
    report = conformance.check(plugin(tmp_path, edits), ops=["collectives"], quick=True)
    document = report.to_json()
    assert (report.ok, report.skipped, document["certified_ranks"]) == (ok, 0, ranks)
    assert f"Collectives: {line}\n" in render.as_text(document)


@pytest.mark.heavy
@pytest.mark.parametrize("ending", sample([signal.SIGINT, signal.SIGKILL], 1))
def test_ranks_that_hang_in_the_plugin_end_with_the_check(ending, tmp_path, mark):
    stuck = tmp_path / "messages" / "stuck"
    hang = 'if (c->rank == 1) { fclose(fopen(FOLDER "/stuck", "w")); for (;;) pause(); }'
    command = [sys.executable, "-m", "device_sdk", "check", plugin(tmp_path, altered(hang))]
    command += ["--case", f"collectives/{SUM}", "--timeout", "900"]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # SIG_IGN is inherited
    check = subprocess.Popen(command)
    signal.signal(signal.SIGINT, previous)
    with check:
        try:
            wait_until(stuck.exists)
            assert len(processes_with(mark)) == 4  # the command, and three ranks
        finally:
            check.send_signal(ending)
    wait_until(lambda: not processes_with(mark))
