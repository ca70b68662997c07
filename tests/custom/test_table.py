"""What a plugin declares is read whatever its structs' sizes, and mistakes are named."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.vendor import op

from device_sdk import InvalidArgumentError, PluginLoadError
from device_sdk.abi import ffi
from device_sdk.custom import signature

NEGATE = op("negate", "x -> out", "negative(x)")
PATTERN = {"match": "subtract(0, x)", "replacement": "acme.negate(x)"}


def test_an_entry_describes_the_op(vendor):
    text = "x[..., k], w[k, n]?, i[]: int32, a=1, b=-inf, c='x,->'|'y', d=(1, -2) -> p[k], q[]"
    declared = op(
        "f", text, "sum(x), sum(x)", doc="Text.", dtypes="float32, int8", version=3, flags=1
    )
    plugin = vendor(declared, NEGATE, patterns=[PATTERN])
    entry = plugin.custom_ops()["acme.f"]
    assert (entry.qualified_name, entry.kind, entry.doc) == ("acme.f", "custom", "Text.")
    assert (entry.version, entry.side_effects, entry.outputs) == (3, True, ("p", "q"))
    assert [(x.name, x.optional) for x in entry.inputs] == [("x", False), ("w", True), ("i", False)]
    assert entry.attributes == {"a": "int", "b": "float", "c": "string", "d": "ints"}
    assert entry.dtypes == ("float32", "int8")
    assert [x.text for x in plugin.patterns()] == ["subtract(0, x) -> acme.negate(x)"]
    assert plugin.op("acme.f") is entry


def test_fields_past_a_structs_size_read_as_zero(vendor):
    older = NEGATE | {"size": ffi.offsetof("dsdk_op", "flags"), "flags": 1, "ulps": 9}
    newer = op("newer", "x -> out", "abs(x)", size=ffi.sizeof("dsdk_op") + 64, ulps=9)
    size = ffi.offsetof("dsdk_op_table", "pattern_count")
    plugin = vendor(older, newer, patterns=[PATTERN], size=size)
    assert [(x.side_effects, x.bound.ulps) for x in plugin.custom_ops().values()] == [
        (0, 0),
        (0, 9),
    ]
    assert plugin.patterns() == ()


def chain(length, template):
    names = ["negative", *(f"acme.f{i}" for i in range(length))]
    return [op(f"f{i}", "x -> out", template.format(names[i])) for i in range(length)]


def signed(text, **fields):
    return [op("f", text, "x", **fields)]


def decomposed(text, form="x[n], beta=1.0 -> out[n]"):
    return [op("f", form, text)]


MISTAKES = [
    ([None], "op 0 of 1 is NULL"),
    ([NEGATE | {"size": 0}], "op 0 has no name"),
    ([NEGATE | {"name": "other.f"}], "other.f: its name must be acme.NAME"),
    ([NEGATE | {"name": "acme.F"}], "its name must be"),
    ([NEGATE | {"doc": b"\xff"}], "acme.negate: its doc is not UTF-8"),
    ([NEGATE | {"doc": "a" * 20_000}], "longer than 16384 bytes"),
    ([NEGATE | {"version": 0}], "versions start at 1"),
    ([NEGATE, NEGATE], "acme.negate: two ops have this name"),
    ([NEGATE | {"decomposition": ffi.NULL}], "neither a decomposition nor a reference"),
    ([NEGATE | {"signature": ffi.NULL}], "acme.negate: its signature: expected OPERANDS"),
    (signed("x[n -> out"), "brackets do not match"),
    (signed("x, x -> out"), "x names two things"),
    (signed("x[beta], beta=1.0 -> out[]"), "beta names two things"),
    (signed("x[n], b[m]? -> out[m]"), "m in out[m] is neither an extent of a required operand"),
    (signed("x[n] -> out"), "no required operand has ..."),
    (signed("x[..., ...] -> out"), "... may appear once"),
    (signed("x[2 * n] -> out[n]"), "only an output's extents may be computed"),
    (signed("x[n] -> out[n ** n]"), "is not made of names, integers and"),
    (signed("x -> out?"), "an output cannot be optional"),
    (signed("x -> out, beta=1"), "an attribute belongs before the arrow"),
    (signed("x, beta=None -> out"), "a default is a number"),
    (signed("x, beta=1|2.0 -> out"), "its choices differ in type"),
    (signed("x, device=1 -> y"), "device is a keyword of the host's own"),
    (signed("x, lambda=1 -> out"), "'lambda' cannot be a name"),
    (signed("x -> out, count"), "count[]: int64"),
    (signed("x: flaot32 -> out"), "Did you mean 'float32'?"),
    (signed("x -> out", dtypes=ffi.NULL), "x has no dtype, and the op lists no dtypes"),
    (signed("x: int8 -> out", dtypes="float32 float16"), "no required operand chooses"),
    (signed(", ".join(f"x{i}" for i in range(16)) + " -> out"), "at most 16 tensors"),
    (decomposed("exp(x"), "acme.f: its decomposition: cannot read"),
    (decomposed("sigmod(x)"), "there is no op 'sigmod'. Did you mean 'sigmoid'?"),
    (decomposed("other.f(x)"), "there is no op 'other.f'"),
    (decomposed("add(x, bet)"), "bet is not in the signature. Did you mean 'beta'?"),
    (decomposed("add(x)"), "add takes 2 operands, not 1"),
    (decomposed("sum(x, axis=0)"), "sum has no attribute 'axis'. Did you mean 'axes'?"),
    (decomposed("sum(x, axes=x)"), "axes=x in sum is a tensor"),
    (decomposed("nonzero(x)"), "nonzero has several outputs"),
    (decomposed("x, x"), "it gives 2 results for 1 outputs"),
    (decomposed("acme.f(x)"), "recursive: acme.f -> acme.f"),
    ([*decomposed("acme.g(x)"), op("g", "x -> out", "acme.f(x)")], "acme.f -> acme.g -> acme.f"),
    ([NEGATE | {"flags": 1}, *decomposed("acme.negate(x)")], "needs DSDK_OP_SIDE_EFFECTS too"),
    (chain(40, "add({0}(x), {0}(x))"), "expands to at most 4096 calls"),
    (chain(600, "{}(x)")[::-1], "96 deep"),
    ([NEGATE | {"signature": f"x[...], n=0x{'f' * 4000} -> out[...]"}], "does not fit in 64 bits"),
]


@pytest.mark.parametrize(("ops", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_wrong_op_is_refused_with_its_cause(vendor, ops, message):
    with pytest.raises(PluginLoadError, match="op table of acme is wrong: .*" + re.escape(message)):
        vendor(*ops).custom_ops()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (None, "pattern 0 of 1 is NULL"),
        (PATTERN | {"match": ffi.NULL}, "pattern 0 .*cannot read"),
        (PATTERN | {"match": "x"}, "replaces the result of one call"),
        (PATTERN | {"replacement": "acme.negate(y)"}, "y is in its replacement, but not in its"),
        (PATTERN | {"replacement": "acme.negat(x)"}, "Did you mean 'acme.negate'"),
        (PATTERN | {"replacement": "acme.negate(x, beta=1)"}, "has no attribute 'beta'"),
        (PATTERN | {"match": "acme.loud(x)"}, "acme.loud has side effects"),
    ],
)
def test_a_wrong_pattern_is_refused_with_its_cause(vendor, pattern, message):
    plugin = vendor(NEGATE, NEGATE | {"name": "acme.loud", "flags": 1}, patterns=[pattern])
    with pytest.raises(PluginLoadError, match=message):
        plugin.patterns()


def test_a_count_past_the_limit_is_refused_before_the_list_is_read(vendor):
    with pytest.raises(PluginLoadError, match="4294967295 ops, and the limit is 4096"):
        vendor(NEGATE, op_count=2**32 - 1).custom_ops()


PIECES = [
    "x",
    "y",
    "n",
    "[",
    "]",
    "(",
    ")",
    ",",
    "...",
    "?",
    ":",
    "int64",
    "=",
    "1",
    "-2.5",
    "'a'",
    '"',
    "|",
    "->",
    "+",
    "//",
    "\n",
    "\x00",
    "é",
    "True",
    "-",
    "inf",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8), st.integers(0, 30))
def test_any_text_in_a_signature_is_understood_or_refused(pieces, position):
    text = "x[..., n], k=1 -> y[..., n + k]"
    try:
        form = signature.parse(text[:position] + "".join(pieces) + text[position:], "float32")
    except InvalidArgumentError:
        return
    assert all(x.name.isidentifier() for x in form.inputs + form.outputs)
