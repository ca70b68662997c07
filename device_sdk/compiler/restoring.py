"""Rewrites that put back the NaN and the infinities that a device's op loses.

Each runs the op as it is, and then corrects the elements that it may have got wrong, with
comparisons and `where`. So the result stays on the device, and nothing waits for it.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk.compiler.steps import KernelCall
from device_sdk.ops.definition import OpDef
from device_sdk.ops.deviations import Deviations
from device_sdk.ops.values import Value

#: The ops that the rewrites rely on.
_TOOLS = frozenset(("isnan", "equal", "not_equal", "where", "cast", "copy", "negative", "sum"))


def losses(deviations: Deviations, call: KernelCall) -> tuple[bool, bool]:
    """Whether the device may lose a NaN in this call, and whether an infinity."""
    if any(x and x.dtype in dtypes.INEXACT for x in call.inputs):
        return deviations.drops(call.op, call.signature.attributes)
    return False, False


def _keeps_every_nan(op: OpDef) -> bool:
    """Not so pow, where 1 to the NaN is 1."""
    probes = itertools.product((math.nan, 0.0, 1.0, math.inf), repeat=len(op.inputs))
    columns = np.array([probe for probe in probes if any(map(math.isnan, probe))]).T
    return bool(np.isnan(op.compute([*columns], {})[0]).all())


def _elementwise(o: Any, call: KernelCall, nan: bool, infinity: bool) -> Any:
    result = getattr(o, call.op.name)(*call.inputs)
    for end in (math.inf, -math.inf) if infinity else ():
        limit = call.op.compute([np.array(end)], {})[0].item()
        result = o.where(o.equal(call.inputs[0], end), limit, result)
    for x in call.inputs if nan else ():
        result = o.where(o.isnan(x), x, result)
    return result


def _extreme(o: Any, call: KernelCall, nan: bool, infinity: bool) -> Any:
    """The op itself, run on marks, finds the lines or the windows that hold a marked element."""
    (x,), name = call.inputs, call.op.name
    assert x is not None
    keywords = {**call.signature.attributes, **({} if "pool" in name else {"keepdims": True})}
    choose = functools.partial(getattr(o, name), **keywords)
    winner = -math.inf if name.endswith("min") else math.inf

    def marks(mask: Value) -> Any:
        ones = o.cast(mask, dtype=x.dtype)
        return ones if winner > 0 else o.negative(ones)

    result = choose(x)
    if name.startswith("arg"):
        found = marks(o.isnan(x))
        count = o.sum(found, axes=keywords["axis"], keepdims=True)
        return o.where(o.equal(count, 0.0), result, choose(found))
    if infinity:
        result = o.where(o.equal(choose(marks(o.not_equal(x, -winner))), 0.0), -winner, result)
        result = o.where(o.equal(choose(marks(o.equal(x, winner))), 0.0), result, winner)
    return o.where(o.equal(choose(marks(o.isnan(x))), 0.0), result, math.nan) if nan else result


def rewrite_of(deviations: Deviations, call: KernelCall) -> Callable[[Any], Any] | None:
    """What gives the call's result from a decomposition's `o`, if there is such a rewrite."""
    op, (nan, infinity) = call.op, losses(deviations, call)
    sound = _TOOLS.isdisjoint((*deviations.drops_nan, *deviations.drops_infinity))
    if (
        not sound
        or op.kind == "custom"
        or any(x and x.dtype not in dtypes.FLOATS for x in call.inputs)
    ):
        return None
    if op.name in ("max", "min", "max_pool2d") or (
        op.name in ("argmax", "argmin") and not infinity
    ):
        return lambda o: _extreme(o, call, nan, infinity)
    plain = op.elementwise and not op.attributes and call.outputs[0].dtype in dtypes.FLOATS
    if plain and _keeps_every_nan(op) and not (infinity and len(op.inputs) > 1):
        return lambda o: _elementwise(o, call, nan, infinity)
    return None
