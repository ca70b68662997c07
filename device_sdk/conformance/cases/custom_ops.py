"""The op extension: its table, its definitions and its patterns. All of this runs on the host."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.conformance.harness import diagnosis
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.registry import case, expect
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.custom.checks import calls_in
from device_sdk.custom.definitions import CustomOp
from device_sdk.dtypes import DType, HostArray
from device_sdk.errors import DTypeError, InvalidArgumentError, OutOfRangeError, suggestion
from device_sdk.ops import CATALOGUE, expression
from device_sdk.ops.definition import OpDef, as_tuple
from device_sdk.ops.evaluation import Numbers
from device_sdk.ops.expression import Apply, Name, Pattern
from device_sdk.ops.sampling import VALUES, Draw
from device_sdk.ops.values import Value
from device_sdk.verify import compare

_INVALID = (DTypeError, InvalidArgumentError, OutOfRangeError)
#: How far the two sides of a pattern may differ, relative to their size: a literal is approximate.
_AGREEMENT = 3e-5
_ATTEMPTS, _ENOUGH = 400, 24  # calls of one pattern: tried, and valid


def _ops(context: Context) -> Mapping[str, OpDef]:
    """Unlike the context's, these raise if the table is wrong."""
    return context.device._plugin.custom_ops()


@case("custom")
def table(context: Context) -> None:
    """The op table is well formed, and each kernel outside dsdk. is for one of its ops."""
    plugin, ops = context.device._plugin, _ops(context)
    for name, version in plugin.kernels:
        if "." in name and not name.startswith("dsdk."):
            hint = suggestion(name, ops)
            expect(name in ops, f"a kernel is for {name!r}, which is no op. {hint}")
            expect(version == ops[name].version, f"{name} has no version {version}")
    if "ops" not in plugin.features:
        raise CaseUnsupported("the plugin has no op table")
    for op in ops.values():
        for dtype in op.dtypes:
            operands, keywords = op.sample(Draw(context.entropy(), "small", "plain"), dtype)
            op.evaluate(*operands, **keywords)  # raises if its parts contradict one another


def _disagreement(context: Context, op: OpDef, draw: Draw, dtype: DType) -> CaseFailed | None:
    signature, inputs = op.lower(*op.sample(draw, dtype))
    o = Numbers(_ops(context))
    assert op.decomposition
    held = [None if x is None else o.hold(x.dtype, x) for x in inputs]
    parts = op.decomposition(o, *held, **signature.attributes)
    results = [dtypes.convert(o.stack_of(x)[0], x.dtype) for x in as_tuple(parts)]
    if not (mismatch := compare.check(op, signature, inputs, results, compare.NumericProfile())):
        return None
    details = [f"{name}={value}" for name, value in signature.attributes.items()]
    named = {spec.name: x for spec, x in zip(op.inputs, inputs, strict=True) if x is not None}
    details += [f"{name}:\n{diagnosis.show(x)}" for name, x in named.items()]
    details.append(f"the reference:\n{diagnosis.show(mismatch.expected)}")
    details.append(f"the decomposition:\n{diagnosis.show(mismatch.actual)}")
    details.append(diagnosis.wrong_elements(mismatch, named))
    message = f"{op.describe(signature.inputs)}, decomposed: {mismatch.summary}"
    return CaseFailed(message, "the decomposition and the reference disagree", tuple(details))


@case("custom")
def definitions(context: Context) -> None:
    """An op's decomposition computes what its reference does."""
    both = [
        op
        for op in context.custom_ops.values()
        if op.decomposition and isinstance(op.rule, CustomOp) and op.rule.declared.reference
    ]
    if not both:
        raise CaseUnsupported("no op has both a decomposition and a reference")
    for op in both:
        draws = itertools.product(("small", "small", "prime"), VALUES, op.dtypes)
        for turn, (sizes, values, dtype) in enumerate(draws):
            draw = Draw([*context.entropy(), turn], sizes, values, turn)
            with np.errstate(all="ignore"):
                if failure := _disagreement(context, op, draw, dtype):
                    raise failure


def _bindings(pattern: Pattern, ops: Mapping[str, OpDef], draw: Draw) -> dict[str, Any]:
    """A guess at what a pattern's names may stand for, mostly from its ops' own samples."""
    calls = calls_in(pattern.replacement) + calls_in(pattern.match)
    numbers = {x.name for call in calls for x in call.attributes.values() if isinstance(x, Name)}
    offered = ops[calls[0].op].dtypes
    taken = [d for d in offered if d not in dtypes.HALVES] or offered
    dtype = dtypes.float32 if dtypes.float32 in taken else draw.choice(taken)
    extent = draw.choice((2, 3, 4))
    names: dict[str, Any] = {}
    shapes = [(extent,) * rank for rank in (2, 2, 2, 1, 0, 3, 4)]
    for position, call in enumerate(calls):
        op = ops[call.op]
        if dtype not in op.dtypes:
            continue
        operands, keywords = op.sample(draw, dtype)
        known = {**op.lower(operands, keywords)[0].attributes, **keywords}
        for key, term in call.attributes.items():
            if isinstance(term, Name) and key in known:
                names.setdefault(term.name, known[key])
        trusted = draw.flag() or (position == 0 and draw.flag())
        for term, x in zip(call.operands, operands, strict=False):
            if isinstance(term, Name) and term.name not in numbers and x is not None and trusted:
                shapes.append(np.shape(names.setdefault(term.name, np.asarray(x))))
    for term in expression.walk(pattern.match):
        if isinstance(term, Name) and term.name not in names:
            tensor = draw.array(draw.choice(shapes), dtype)
            names[term.name] = draw.choice((0.7, 2, True)) if term.name in numbers else tensor
    return names


def _sides(
    pattern: Pattern, custom_ops: Mapping[str, OpDef], names: Mapping[str, Any]
) -> Iterator[tuple[Layout, HostArray]]:
    o = Numbers(custom_ops)
    held = {k: o.hold(x.dtype, x) if isinstance(x, np.ndarray) else x for k, x in names.items()}
    for term in (pattern.match, pattern.replacement):
        (value,) = expression.evaluate(
            (term,), held, lambda name, /, *given, **keywords: getattr(o, name)(*given, **keywords)
        )
        if not isinstance(value, Value):
            raise DTypeError("its result is no tensor")
        yield Layout(value.dtype, value.shape), o.stack_of(value)[0]


def check_pattern(
    pattern: Pattern, custom_ops: Mapping[str, OpDef], entropy: Sequence[int]
) -> bool:
    """False if no call was found that both sides take."""
    ops = {**CATALOGUE, **custom_ops}
    casts = any(isinstance(x, Apply) and x.op == "cast" for x in expression.walk(pattern.match))
    valid, mistyped = 0, ""
    for attempt in range(_ATTEMPTS):
        draw = Draw([*entropy, attempt], "small", ("plain", "stress")[attempt % 2], attempt)
        with contextlib.suppress(*_INVALID), np.errstate(all="ignore"):
            names = _bindings(pattern, ops, draw)
            (old_type, old), (new_type, new) = _sides(pattern, custom_ops, names)
            if old_type != new_type:  # the host leaves such a match alone
                first, second = views.describe(old_type), views.describe(new_type)
                mistyped = f"its match gives {first}, and its replacement {second}"
                continue
            finite = np.isfinite(old)
            wrong = finite & (old != new)
            if old.dtype.kind in "fc" and finite.any():
                size = np.abs(old) + np.median(np.abs(old[finite])) + 1e-6
                wrong &= ~(np.abs(new - old) <= (2**-7 if casts else _AGREEMENT) * size)
            if wrong.any():
                index = tuple(int(i) for i in np.argwhere(wrong)[0])
                message = (
                    f"{pattern.text}: element {list(index)} is {old[index]:.9g} by the match, "
                    f"and {new[index]:.9g} by the replacement"
                )
                shown = (f"{k} = {diagnosis.show(np.asarray(x))}" for k, x in names.items())
                raise CaseFailed(message, "the pattern changes what a graph computes", tuple(shown))
            valid += bool(finite.any())
        if valid == _ENOUGH:
            break
    expect(valid or not mistyped, f"{pattern.text}: {mistyped}")
    return bool(valid)


@case("custom")
def patterns(context: Context) -> None:
    """A pattern's replacement computes what its match does."""
    listed = context.device._plugin.patterns() if context.table_is_sound else ()
    if not listed:
        raise CaseUnsupported("the plugin has no patterns")
    untested = [x for x in listed if not check_pattern(x, context.custom_ops, context.entropy())]
    if untested:
        raise CaseUnsupported(f"no operands were found for {untested[0].text}")
