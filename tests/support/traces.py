"""Checks a Chrome trace against the rules by which Perfetto's importer rejects events."""

import json
from collections import Counter, defaultdict


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def read_trace(path):
    """The file's contents. Each slice gains `track`, its process's and its thread's name."""
    trace = json.loads(path.read_bytes().decode(), parse_constant=_refuse)
    json.dumps(trace, ensure_ascii=False).encode()  # fails on a lone surrogate
    events = trace["traceEvents"]
    assert {x["ph"] for x in events} <= {"M", "X", "C"}
    names = {(x["name"], x["pid"], x["tid"]): x["args"]["name"] for x in events if x["ph"] == "M"}
    for x in (x for x in events if x["ph"] == "C"):
        assert x["ts"] >= 0
        assert [isinstance(value, int | float) for value in x["args"].values()] == [True]

    slices = sorted((x for x in events if x["ph"] == "X"), key=lambda x: (x["ts"], -x["dur"]))
    open_on = defaultdict(list)
    for x in slices:
        pid, tid = x["pid"], x["tid"]
        x["track"] = names["process_name", pid, pid], names["thread_name", pid, tid]
        start, ends = round(x["ts"] * 1000), open_on[tid]
        end = start + round(x["dur"] * 1000)
        assert 0 <= start <= end
        while ends and ends[-1] <= start:
            ends.pop()
        assert not ends or end <= ends[-1], f"{x} straddles the end of another slice"
        ends.append(end)

    outs, ins = ([x for x in slices if x.get(key)] for key in ("flow_out", "flow_in"))
    sources = {x["bind_id"]: x for x in outs}
    assert Counter(x["bind_id"] for x in ins) == Counter(sources.keys())
    assert len(sources) == len(outs)
    for x in ins:
        x["source"] = sources[x["bind_id"]]
        assert x["source"]["ts"] < x["ts"]
    return trace
