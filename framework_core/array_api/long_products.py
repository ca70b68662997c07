"""Products of many floats, and their gradients, with no overflow or underflow on the way.

A device multiplies in a tree, where a partial product can be infinite though the running one never
is: 0 * (1e30 * 1e30). So each number is split into a mantissa and an integer exponent, which is
exact, and only the result is put together again. The operands have no half type.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import DType, Layout, Shape, dtypes
from framework_core.array_api.creation import ones_like
from framework_core.array_api.manipulation import along, concat, flip, permute_dims, reshape
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o

#: So many mantissas, each below 2, can be multiplied in any order.
_CHUNK = 64
#: Exponents stay within this, so that a chunk's add up in 32 bits. It is far beyond any float's.
_EXPONENT_LIMIT = 1 << 24


def _real_type(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _bits_type(real: DType) -> DType:
    return np.dtype(f"i{real.itemsize}")


def _power_of_two(exponent: Tensor, real: DType) -> Tensor:
    """Exact, unlike `pow`. The exponent is that of a normal number."""
    info = np.finfo(real)
    bits: Tensor = (exponent + (info.maxexp - 1)) << info.nmant
    return bits._view(Layout(real, bits.shape))


class _Split(NamedTuple):
    """mantissa * 2^exponent. Zeros, infinities, NaN and signs are in the mantissa."""

    mantissa: Tensor
    exponent: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "_Split":
        real, size = _real_type(x.dtype), o.abs(x)
        info = np.finfo(real)
        subnormal = size < float(info.tiny)
        bits = o.where(subnormal, size * 2.0**64, size)._view(Layout(_bits_type(real), x.shape))
        exponent = (bits >> info.nmant) - (info.maxexp - 1)
        exponent = o.where(subnormal, exponent - 64, exponent)
        return cls(cls(x, -exponent).joined(), o.where(size == 0, -_EXPONENT_LIMIT, exponent))

    def joined(self) -> Tensor:
        real = _real_type(self.mantissa.dtype)
        info = np.finfo(real)
        exponent = o.clip(self.exponent, 2 * info.minexp, 2 * (info.maxexp - 1))
        half = exponent >> 1
        return self.mantissa * _power_of_two(half, real) * _power_of_two(exponent - half, real)

    def times(self, other: "_Split") -> "_Split":
        product = self.mantissa * other.mantissa
        carry = o.abs(product) >= 2
        exponent = o.clip(self.exponent + other.exponent + carry, -_EXPONENT_LIMIT, _EXPONENT_LIMIT)
        return _Split(o.where(carry, product * 0.5, product), exponent)

    def plus(self, other: "_Split") -> "_Split":
        exponent, real = o.maximum(self.exponent, other.exponent), self.mantissa.dtype
        first, second = (
            x.mantissa
            * _power_of_two(o.maximum(x.exponent - exponent, np.finfo(real).minexp), real)
            for x in (self, other)
        )
        return _Split(first + second, exponent)


def scan(
    combine: Callable[[list[Any], list[Any]], Sequence[Tensor]], parts: Sequence[Tensor], axis: int
) -> Sequence[Tensor]:
    """A scan in log2(n) passes, each of which doubles the number of elements in a result.

    An element has a part in each tensor. `combine` takes the parts of a later and an earlier one.
    """
    reach = 1
    while reach < parts[0].shape[axis]:
        later, earlier = (
            [along(x, axis, key) for x in parts] for key in (slice(reach, None), slice(-reach))
        )
        pairs = zip(parts, combine(later, earlier), strict=True)
        parts = [concat([along(old, axis, slice(reach)), new], axis=axis) for old, new in pairs]
        reach *= 2
    return parts


def _running(x: Tensor, axis: int) -> _Split:
    return _Split(*scan(lambda a, b: _Split(*a).times(_Split(*b)), _Split.of(x), axis))


def running_product(x: Tensor, axis: int, *, recovers: bool) -> Tensor:
    """Unless it `recovers`, a product that has overflowed or underflowed stays so, as in a loop."""
    split = _running(x, axis)
    result = split.joined()
    if recovers or x.dtype in dtypes.COMPLEX:
        return result

    def since(event: Tensor) -> Any:
        return o.cumsum(o.cast(event, dtype=dtypes.int32), axis=axis) > 0

    vanished = since(result == 0)
    overflowed = since((o.abs(result) == math.inf) & ~vanished)
    result = o.where(vanished, split.mantissa * 0.0, result)
    stuck: Tensor = o.where(overflowed, split.mantissa * math.inf, result)
    return stuck


def _shifted(x: Tensor, axis: int) -> Tensor:
    """Each element's predecessor, and 1 for the first."""
    return concat([ones_like(along(x, axis, slice(1))), along(x, axis, slice(-1))], axis=axis)


def running_product_gradient(g: Tensor, x: Tensor, axis: int) -> Tensor:
    """The product before each element k, times s[k] = g[k] + x[k + 1] * s[k + 1]."""

    def combine(later: list[Any], earlier: list[Any]) -> list[Tensor]:
        factor, total = _Split(*later[:2]), _Split(*later[2:])
        return [
            *factor.times(_Split(*earlier[:2])),
            *total.plus(factor.times(_Split(*earlier[2:]))),
        ]

    steps = [*_Split.of(_shifted(flip(x, axis=axis), axis)), *_Split.of(flip(g, axis=axis))]
    after = _Split(*(flip(part, axis=axis) for part in scan(combine, steps, axis)[2:]))
    return _running(_shifted(x, axis), axis).times(after).joined()


def _chunk_products(parts: Iterable[Tensor], axes: Shape) -> _Split:
    mantissa, exponent = parts
    product = _Split.of(o.prod(mantissa, axes=axes, keepdims=True))
    total = product.exponent + o.sum(exponent, axes=axes, keepdims=True)
    return _Split(product.mantissa, o.clip(total, -_EXPONENT_LIMIT, _EXPONENT_LIMIT))


def _product(x: Tensor, axes: Shape) -> _Split:
    """The axes stay, with extent 1."""
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    if (terms := math.prod(x.shape[axis] for axis in axes)) <= _CHUNK:
        return _chunk_products(_Split.of(x), axes)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    lines = math.prod(shape)
    split = _Split.of(reshape(permute_dims(x, (*kept, *axes)), (lines, terms)))
    while terms > 1:
        count, rest = divmod(terms, _CHUNK)
        chunks = (reshape(part[:, rest:], (lines, count, _CHUNK)) for part in split)
        whole = [part[..., 0] for part in _chunk_products(chunks, (2,))]
        first = _chunk_products((part[:, :rest] for part in split), (1,))
        split = _Split(*(concat(pair, axis=1) for pair in zip(first, whole, strict=True)))
        terms = count + 1
    return _Split(*(reshape(part, shape) for part in split))


def product(x: Tensor, axes: Shape) -> Tensor:
    """The axes stay, with extent 1."""
    return _product(x, axes).joined()


def product_gradient(g: Tensor, x: Tensor, axes: Shape) -> Tensor:
    """`g`, which has the axes with extent 1, times the product of all the other elements."""
    zero = x == 0
    factors = o.where(zero, 1.0, x)
    whole, own = _product(factors, axes).times(_Split.of(g)), _Split.of(factors)
    others = _Split(whole.mantissa / own.mantissa, whole.exponent - own.exponent).joined()
    counted = o.cast(zero, dtype=dtypes.int32)
    result: Tensor = o.where(o.sum(counted, axes=axes, keepdims=True) == counted, others, 0.0)
    return result
