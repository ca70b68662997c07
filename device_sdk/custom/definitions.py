"""Turns what a plugin declares into entries like the catalogue's, and into patterns."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.abi import C
from device_sdk.custom import checks, functions, samples, signature, table
from device_sdk.custom.decomposition import Decomposition
from device_sdk.custom.intervals import Intervals
from device_sdk.custom.signature import UNKNOWN
from device_sdk.custom.table import Declared
from device_sdk.custom.tolerance import CustomBound, Errors
from device_sdk.dtypes import HostArray
from device_sdk.errors import DTypeError, InvalidArgumentError, PluginLoadError
from device_sdk.ops import CATALOGUE, expression
from device_sdk.ops.definition import Input, Maybe, OpDef, Signature, as_tuple
from device_sdk.ops.evaluation import Numbers, Types
from device_sdk.ops.values import Value

_OWN_NAME = re.compile(r"[a-z][a-z0-9_]{0,62}")


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except (InvalidArgumentError, DTypeError) as error:
        raise InvalidArgumentError(f"{place}: {error}") from None


class CustomOp:
    """The parts of one op's entry. The object itself is the entry's rule."""

    def __init__(self, declared: Declared, siblings: Mapping[str, OpDef]) -> None:
        self.declared, self._siblings = declared, siblings
        if not declared.version:
            raise InvalidArgumentError("its version is 0; versions start at 1")
        with _within("its signature"):
            self.form = form = signature.parse(declared.signature, declared.dtypes)
        self.decomposition: Decomposition | None = None
        if declared.decomposition:
            with _within("its decomposition"):
                self.decomposition = Decomposition(form, expression.parse(declared.decomposition))
        elif not declared.reference:
            raise InvalidArgumentError("it has neither a decomposition nor a reference")
        elif not declared.infer and any(None in x.extents for x in form.outputs):
            raise InvalidArgumentError("an output has a ?, which needs infer or a decomposition")

    def __call__(self, /, *operands: Layout | None, **keywords: Any) -> Signature:
        form = self.form
        attributes = {name: x.normalized(keywords[name]) for name, x in form.attributes.items()}
        names, batch = form.bind(operands, attributes)
        shared = form.shared_dtype(operands)
        inputs = form.views(operands, shared, batch)
        types = {
            x.name: (shared if x.dtype is None else x.dtype, x.shape(names, batch))
            for x in form.outputs
        }
        for name, (_, shape) in types.items():
            if len(shape) > C.DSDK_MAX_RANK:
                raise InvalidArgumentError(f"{name} would have a rank above {C.DSDK_MAX_RANK}")
        if self.declared.infer:
            types = functions.infer(self.declared, inputs, attributes, types)
        if self.decomposition is not None:
            values = [x and Value(x) for x in inputs]
            results = self.decomposition.results(Types(self._siblings), values, attributes)
            for (name, (dtype, shape)), result in zip(list(types.items()), results, strict=True):
                pairs = zip(shape, result.shape, strict=False)
                if len(shape) != len(result.shape) or any(n not in (m, UNKNOWN) for n, m in pairs):
                    raise PluginLoadError(
                        f"its decomposition gives {views.describe(result.layout)} for {name}, "
                        f"whose shape is {shape}"
                    )
                types[name] = dtype, result.shape
        return Signature(inputs, [Layout(*each) for each in types.values()], attributes)

    def _parts(self, o: Any, /, *inputs: Any, **attributes: Any) -> Any:
        assert self.decomposition is not None
        outputs = self(*(x and x.layout for x in inputs), **attributes).outputs
        results: list[Value] = []
        for x, out in zip(self.decomposition.results(o, inputs, attributes), outputs, strict=True):
            if x.dtype != out.dtype:
                x = o.cast(x, dtype=out.dtype)
            # The planner may give a result's memory to its output, so no two may share any.
            results.append(o.copy(x) if any(x.slot == other.slot for other in results) else x)
        return results[0] if len(results) == 1 else tuple(results)

    def _nominal(self, inputs: Sequence[Maybe]) -> list[Layout | None]:
        """Layouts for a reference's operands, whose dtypes were lost in widening."""
        layouts: list[Layout | None] = []
        for tensor, x in zip(self.form.inputs, inputs, strict=True):
            if x is None:
                layouts.append(None)
                continue
            family = next(f for f in (dtypes.FLOATS, dtypes.COMPLEX, (x.dtype,)) if x.dtype in f)
            options = self.form.dtypes if tensor.dtype is None else (tensor.dtype,)
            layouts.append(Layout([d for d in family if d in options][-1], x.shape))
        return layouts

    def _compute(self, inputs: Sequence[Maybe], attributes: Mapping[str, Any]) -> list[HostArray]:
        wide = [None if x is None else dtypes.widen(x) for x in inputs]
        layouts = self._nominal(wide)
        if self.declared.reference:
            outputs = self(*layouts, **attributes).outputs
            return functions.reference(self.declared, wide, attributes, outputs)
        assert self.decomposition is not None
        o = Numbers(self._siblings)
        pairs = zip(layouts, wide, strict=True)
        values = [None if t is None or x is None else o.hold(t.dtype, x) for t, x in pairs]
        return [o.stack_of(x)[0] for x in self.decomposition.results(o, values, attributes)]

    def _reference(self, /, *inputs: Maybe, **attributes: Any) -> Any:
        return tuple(self._compute(inputs, attributes))

    def _propagate(
        self, inputs: Sequence[Maybe], attributes: Mapping[str, Any], *device: int
    ) -> Errors:
        o = Intervals(self._siblings, *device)
        values = [None if x is None else o.hold(x.dtype, x) for x in inputs]
        intervals = map(o.interval_of, as_tuple(self._parts(o, *values, **attributes)))
        return [(x.exact, x.radius) for x in intervals]

    def entry(self, steps: int) -> OpDef:
        declared, form, decomposes = self.declared, self.form, self.decomposition is not None
        sensitivity = f"{declared.ulps} times the effect of rounding the operands"
        formula = "the decomposition's error" if decomposes else sensitivity * bool(declared.ulps)
        bound = CustomBound(
            ulps=declared.ulps,
            signed_zeros=False,
            compute=self._compute,
            steps=steps,
            formula=formula,
            propagate=self._propagate if decomposes else None,
        )
        calls = checks.calls_in(*self.decomposition.terms) if self.decomposition else []
        accumulates = any(x.extents != (...,) for x in form.inputs + form.outputs) or any(
            not (call.op in CATALOGUE and CATALOGUE[call.op].elementwise) for call in calls
        )
        return OpDef(
            name=declared.name,
            kind="custom",
            doc=declared.doc,
            inputs=tuple(Input(x.name, x.optional) for x in form.inputs),
            dtypes=form.dtypes,
            rule=self,
            defaults=form.defaults,
            reference=self._reference,
            sample=functools.partial(samples.sample, declared.name, form, self, accumulates),
            bound=bound,
            decomposition=self._parts if decomposes else None,
            attributes={name: x.kind for name, x in form.attributes.items()},
            outputs=tuple(x.name for x in form.outputs),
            version=declared.version,
            side_effects=declared.side_effects,
        )


def _check_decomposition(op: CustomOp, terms: Sequence[Any], known: Mapping[str, OpDef]) -> None:
    form = op.form
    if len(terms) != len(form.outputs):
        raise InvalidArgumentError(f"it gives {len(terms)} results for {len(form.outputs)} outputs")
    checks.check_names(terms, [x.name for x in form.inputs], {*form.attributes, *form.extent_names})
    for call in checks.calls_in(*terms):
        checks.check_call(call, known, views=True)
        if call.op in known and known[call.op].side_effects and not op.declared.side_effects:
            raise InvalidArgumentError(f"it calls {call.op}, so it needs DSDK_OP_SIDE_EFFECTS too")


def _define_ops(namespace: str, declared: Sequence[Declared]) -> dict[str, OpDef]:
    entries: dict[str, OpDef] = {}
    ops: dict[str, CustomOp] = {}
    for each in declared:
        with _within(each.name):
            space, _, own = each.name.partition(".")
            if space != namespace or not _OWN_NAME.fullmatch(own):
                raise InvalidArgumentError(
                    f"its name must be {namespace}.NAME, where NAME is [a-z][a-z0-9_]* and has at "
                    "most 63 characters"
                )
            if each.name in ops:
                raise InvalidArgumentError("two ops have this name")
            ops[each.name] = CustomOp(each, entries)
    terms = {name: op.decomposition.terms for name, op in ops.items() if op.decomposition}
    sizes = checks.expanded_sizes(terms)
    entries.update({name: op.entry(sizes.get(name, 0)) for name, op in ops.items()})
    known = CATALOGUE | entries
    for name in terms:
        with _within(f"{name}: its decomposition"):
            _check_decomposition(ops[name], terms[name], known)
    return entries


def _define_patterns(
    texts: Sequence[tuple[str, str]], ops: Mapping[str, OpDef]
) -> tuple[expression.Pattern, ...]:
    known, patterns = {**CATALOGUE, **ops}, []
    for index, (match, replacement) in enumerate(texts):
        with _within(f"pattern {index} ({match:.80})"):
            pattern = expression.Pattern.parse(match, replacement)
            for name in sorted(pattern.unbound):
                raise InvalidArgumentError(f"{name} is in its replacement, but not in its match")
            for call in checks.calls_in(pattern.match, pattern.replacement):
                checks.check_call(call, known, views=False)
                if known[call.op].side_effects:
                    raise InvalidArgumentError(f"{call.op} has side effects")
            patterns.append(pattern)
    return tuple(patterns)


def read(plugin: table.Owner) -> tuple[dict[str, OpDef], tuple[expression.Pattern, ...]]:
    """The plugin's ops by full name, and its patterns."""
    try:
        declared, texts = table.read(plugin)
        ops = _define_ops(plugin.name, declared)
        return ops, _define_patterns(texts, ops)
    except InvalidArgumentError as error:
        raise PluginLoadError(f"the op table of {plugin} is wrong: {error}") from None
