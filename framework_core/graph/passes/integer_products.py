"""Rules that keep quantised tensors in 8 bits: a product of dequantised ones is an integer one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import Device, Layout, Shape, dtypes, views
from device_sdk.host.dtypes import BYTES
from device_sdk.host.ops import saturated
from framework_core.graph.ir import Graph, Operation, Value
from framework_core.graph.passes import simplify
from framework_core.graph.passes.editing import sweep
from framework_core.graph.passes.fusions import WINDOW, are_constant, is_tensor, on_the_device
from framework_core.graph.passes.matching import number_of
from framework_core.graph.passes.rewriting import NATIVE, Emitter, Rule, always, rewrite, rule

#: Each integer product, and the layer that scales it.
LAYERS = {"dsdk.integer_matmul": "quantized_linear", "dsdk.integer_conv2d": "quantized_conv2d"}
_PRODUCTS = frozenset((*LAYERS, *(f"dsdk.{name}" for name in LAYERS.values())))


def is_quantized(graph: Graph) -> bool:
    return any(op.name in _PRODUCTS or op.name == "dsdk.dequantize" for op in graph)


def runs_the_product(device: Device, op: Operation, route: str) -> bool:
    """Without a kernel for it, an integer product would be slower than the float one."""
    return route in NATIVE or op.name not in _PRODUCTS


class _Quantized(NamedTuple):
    """The operands of a dequantize. `axis` is None if there is one scale for the whole tensor."""

    values: Value
    scale: Value
    zero: Value | None
    axis: int | None


def _axis_in_view(shape: Shape, axis: int, view: Layout, first: int) -> int | None:
    """Where a dense tensor's `axis` lies, whole, in a view that starts at the element `first`."""
    step, period = math.prod(shape[axis + 1 :]), math.prod(shape[axis:])
    moving = [a for a, n in enumerate(view.shape) if n > 1 and view.strides[a] % period]
    own = [a for a in moving if (view.shape[a], view.strides[a]) == (shape[axis], step)]
    reaches = [(view.shape[a] - 1) * view.strides[a] for a in moving if a not in own[:1]]
    within = min(reaches, default=0) >= 0 and first % period + sum(reaches) < step
    return own[0] if own and within else None


def _quantized(o: Emitter, x: Any) -> _Quantized | None:
    """x as 8-bit values, if it is a dequantize's result, or a view or a copy of one."""
    if not is_tensor(x) or x.layout.dtype != dtypes.float32 or not x.layout.size:
        return None
    source, offset = x.source
    if op := source.made_by("dsdk.dequantize"):
        assert op.signature is not None
        values, scale = op.values[:2]
        zero = op.values[2] if len(op.values) > 2 else None
        seen = op.signature.inputs[1]
        axis: Any = op.signature.attributes["axis"] if seen and seen.shape else None
        found = _Quantized(values, scale, zero, axis) if values.layout.dtype in BYTES else None
    elif (op := source.made_by("dsdk.copy")) and op.values and not op.attributes:
        found = _quantized(o, op.values[0])
    else:
        return None
    if found is None or source is x:
        return found
    values, scale, zero, axis = found
    first = offset // dtypes.float32.itemsize
    if axis is not None:
        axis = _axis_in_view(source.layout.shape, axis, x.layout, first)
        if axis is None:
            return None
    dense = values if values.layout.contiguous else o.copy(values)
    layout = Layout(values.layout.dtype, x.layout.shape, x.layout.strides)
    return _Quantized(o.graph.view(dense, layout, first), scale, zero, axis)


def _is_all(x: Value | None, number: int) -> bool:
    return x is not None and x.data is not None and bool(np.all(x.data.host() == number))


def _plainest(o: Emitter, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None) -> list[Any]:
    """The operands of a product, with as few zero points as give the same sums.

    A uint8 weight around 128 is an int8 one around 0, which is what most hardware multiplies.
    """
    if _is_all(w_zero, 128) and are_constant(w):
        w, w_zero = o.cast(o.bitwise_xor(w, 128), dtype=BYTES[0]), None
    return [x, w, *(None if _is_all(zero, 0) else zero for zero in (x_zero, w_zero))]


def _factors(o: Emitter, x: Any, w: Any, channels: int) -> tuple[list[Any], list[Value]] | None:
    """The operands of an integer product, and their scales. w may have one for each channel."""
    left, right = _quantized(o, x), _quantized(o, w)
    if not left or not right or left.axis is not None:
        return None
    if right.axis is not None and right.axis != channels % len(w.layout.shape):
        return None
    return _plainest(o, left.values, right.values, left.zero, right.zero), [left.scale, right.scale]


def _fused(
    o: Emitter, x: Any, w: Any, b: Any = None, r: Any = None, a: str = "none", **window: Any
) -> Value | None:
    if not (found := _factors(o, x, w, 0 if window else -1)):
        return None
    layer = "quantized_conv2d" if window else "quantized_linear"
    return o(layer, *found[0], *found[1], b, r, activation=a, **window)


def _in_steps(
    o: Emitter, x: Any, w: Any, b: Any = None, r: Any = None, a: str = "none", **window: Any
) -> Value | None:
    """For stacks of matrices, and for a device that has the product but not the layer."""
    if not (found := _factors(o, x, w, 0 if window else -1)) or len(w.layout.shape) < 2:
        return None
    sums = o("integer_conv2d" if window else "integer_matmul", *found[0], **window)
    scales = [
        s if s.layout.size != 1 else o.graph.view(s, Layout(s.layout.dtype, ())) for s in found[1]
    ]
    if any(s.layout.dtype != dtypes.float32 for s in scales):
        scales = [o.cast(s, dtype=dtypes.float32) for s in scales]
    y = o.dequantize(sums, o.multiply(*scales), axis=1 if window else -1)
    if b is not None:
        y = o.add(y, o.graph.view(b, views.index(b.layout, (..., None, None))[0]) if window else b)
    y = y if a == "none" else o(a, y)
    return y if r is None else o.add(y, r)


def _looked_up(o: Emitter, table: Any, indices: Value, axis: int) -> Value | None:
    """The rows of an embedding table are dequantised after they are taken."""
    if not (found := _quantized(o, table)):
        return None
    values, scale, zero, channels = found
    flat = indices if indices.layout.contiguous else o.copy(indices)
    flat = o.graph.view(flat, Layout(flat.layout.dtype, (flat.layout.size,)))
    if channels == axis:
        scale = o.take(scale, flat) if scale.layout.size > 1 else scale
        zero = o.take(zero, flat) if zero and zero.layout.size > 1 else zero
    rows = o.dequantize(o.take(values, flat, axis=axis), scale, zero, axis=channels or 0)
    shape = (*table.layout.shape[:axis], *indices.layout.shape, *table.layout.shape[axis + 1 :])
    return o.graph.view(rows, Layout(dtypes.float32, shape))


def _constant_qparams(scale: Any, zero: Value | None) -> tuple[float, int] | None:
    """A constant scale and zero point, whose products with 8-bit values are normal numbers."""
    step, origin = number_of(scale), 0 if zero is None else number_of(zero)
    return (step, origin) if step and 1e-30 < step < 1e30 and origin is not None else None


def _round_trip(o: Emitter, x: Any, scale: Value, zero: Any, axis: int) -> Value | None:
    """Quantising what was dequantised, with the same parameters, gives the integers back."""
    found, qparams = _quantized(o, x), _constant_qparams(scale, zero)
    if not found or not qparams or qparams != _constant_qparams(found.scale, found.zero):
        return None
    return found.values if found.values.layout.contiguous else o.copy(found.values)


def _unclipped(
    o: Emitter, x: Any, scale: Value, zero: Any, axis: int, low: Any = 0, high: Any = math.inf
) -> Value | None:
    """Saturation does the work of limits that lie outside the quantised range."""
    qparams, limits = _constant_qparams(scale, zero), [number_of(low), number_of(high)]
    if not qparams or None in limits or not is_tensor(x):
        return None
    dtype = BYTES[0] if zero is None else zero.layout.dtype
    with np.errstate(over="ignore"):
        ends = saturated(np.array(limits, np.float32) / np.float32(qparams[0]), qparams[1], dtype)
    covered = ends.tolist() == [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return o.quantize(x, scale, zero) if covered and not np.isnan(limits).any() else None


@functools.cache
def _rules() -> list[Rule]:
    products = ("matmul(x, w)", "linear(x, w, b, r, activation=a)", f"conv2d(x, w, b, {WINDOW})")
    builders: Sequence[Callable[..., Any]] = (_fused, _in_steps)
    clips = ("relu(x)", "maximum(x, low)", "clip(x, low, high)", "minimum(maximum(x, low), high)")
    return [
        *(rule(match, build, takes=runs_the_product) for match in products for build in builders),
        rule("take(table, indices, axis=axis)", _looked_up, takes=on_the_device),
        rule("quantize(x, scale, zero, axis=axis)", _round_trip, takes=on_the_device),
        *(rule(f"quantize({x}, scale, zero, axis=axis)", _unclipped, takes=always) for x in clips),
    ]


def _simplified(graph: Graph, op: Operation) -> Sequence[Value] | None:
    if op.name not in _PRODUCTS:
        return None
    given = [*op.operands, None, None][:4]
    if (plainest := _plainest(Emitter(graph), *given)) == given:
        return None
    return graph.add(op.name, *plainest, *op.operands[4:], **op.attributes).results


def use_integers(graph: Graph) -> None:
    """Then folds the constant dequantises that are left, as a float product's weight."""
    if is_quantized(graph):
        rewrite(graph, _rules())
        simplify.fold_constants(graph, dequantizing=True)
        sweep(graph, functools.partial(_simplified, graph))
