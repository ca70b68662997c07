"""Fourier transforms, and the complex ops that stand around them. All work on pairs of reals."""

import math
from typing import Any

import framework_core as fc
from device_sdk.host import dtypes
from framework_core.bridges.torch.ops import pointwise, shapes  # noqa: F401
from framework_core.bridges.torch.ops.rules import floating, same_dtype
from framework_core.bridges.torch.ops.table import LOWERINGS, Declined, Function, lowers
from framework_core.bridges.torch.tensors import as_complex, as_pairs
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import fourier
from framework_core.lowering.basics import cast, filled
from framework_core.lowering.checks import require


def _is_complex(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in dtypes.COMPLEX


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    same_dtype(floating(real), imaginary)
    if real.dtype in dtypes.HALVES:
        raise Declined("the bridge has no complex half type")
    return as_complex(fc.stack(fc.broadcast_arrays(real, imaginary), axis=-1))


def _parts(x: Any) -> tuple[Any, Any]:
    return (fc.real(x), fc.imag(x)) if _is_complex(x) else (x, None)


lowers("complex")(_joined)


@lowers("polar")
def _polar(size: Tensor, angle: Tensor) -> Tensor:
    same_dtype(floating(size), angle)
    return _joined(size * op.cos(angle), size * op.sin(angle))


def _along(pairs: Tensor, axis: int, transform: Function, *given: Any, **how: Any) -> Tensor:
    return fc.moveaxis(transform(fc.moveaxis(pairs, axis, -2), *given, **how), -2, axis)


def _transformed(pairs: Tensor, dims: list[int], *, inverse: bool) -> Tensor:
    for axis in dims:
        pairs = _along(pairs, axis, fourier.fft, inverse=inverse)
    return pairs


def _scaled(y: Tensor, shape: Any, dims: list[int], norm: int, *, inverse: bool) -> Tensor:
    """`norm` is twice the power of the length that divides. An inverse has divided by it once."""
    factor = math.prod(shape[axis] for axis in dims) ** (inverse - norm / 2)
    return y if factor == 1 else y * factor


def _check(x: Tensor, dims: list[int], dtypes_taken: Any) -> None:
    is_valid = dims and all(0 <= axis < x.ndim and x.shape[axis] for axis in dims)
    require(is_valid and x.dtype in dtypes_taken, "the dtype or a dimension is not one for an FFT")


@lowers("_fft_c2c", takes_complex=True)
def _fft(x: Tensor, dims: list[int], norm: int, forward: bool) -> Any:
    _check(x, dims, dtypes.COMPLEX)
    pairs = _transformed(as_pairs(x), dims, inverse=not forward)
    return as_complex(_scaled(pairs, x.shape, dims, norm, inverse=not forward))


@lowers("_fft_r2c")
def _rfft(x: Tensor, dims: list[int], norm: int, onesided: bool) -> Any:
    _check(x, dims, (dtypes.float32, dtypes.float64))
    pairs = _along(x[..., None], dims[-1], fourier.fft, onesided=bool(onesided))
    pairs = _transformed(pairs, dims[:-1], inverse=False)
    return as_complex(_scaled(pairs, x.shape, dims, norm, inverse=False))


@lowers("_fft_c2r", takes_complex=True)
def _irfft(x: Tensor, dims: list[int], norm: int, length: int) -> Any:
    _check(x, dims, dtypes.COMPLEX)
    require(length > 0, "the signal is empty")
    pairs = _transformed(as_pairs(x), dims[:-1], inverse=True)
    y = _along(pairs, dims[-1], fourier.irfft, length)[..., 0]
    return _scaled(y, y.shape, dims, norm, inverse=True)


@lowers("_conj_physical", takes_complex=True)
def _conjugate(x: Tensor) -> Any:
    return _joined(fc.real(x), -fc.imag(x)) if _is_complex(x) else x


def _multiply(a: Any, b: Any) -> Any:
    (p, q), (r, s) = map(_parts, (a, b) if _is_complex(a) else (b, a))
    if isinstance(r, Tensor) and p.ndim and not r.ndim:  # which does not promote
        r, s = cast(r, p.dtype), cast(s, p.dtype)
    if isinstance(r, Tensor) and r.dtype != p.dtype:
        raise Declined("the bridge does not promote to a complex dtype")
    return _joined(p * r, q * r) if s is None else _joined(p * r - q * s, p * s + q * r)


def _zeros(x: Tensor, value: Any = 0) -> Any:
    if isinstance(value, Tensor) or value:
        raise Declined("the bridge fills complex tensors only with 0")
    return as_complex(filled(0, (*x.shape, 2), fc.real(x)))


def _pad(x: Tensor, widths: list[int], value: Any) -> Any:
    if value:
        raise Declined("the bridge pads complex tensors only with 0")
    return as_complex(shapes.pad(as_pairs(x), [0, 0, *widths], 0.0))


def _extend(name: str, function: Function) -> None:
    usual = LOWERINGS[name]

    def lowered(*given: Any) -> Any:
        return (function if any(map(_is_complex, given)) else usual.function)(*given)

    LOWERINGS[name] = usual._replace(function=lowered, takes_complex=True)


_extend("abs", lambda x: op.hypot(*_parts(x)))
_extend("mul.Tensor", _multiply)
_extend("zero", _zeros)
_extend("fill.Scalar", _zeros)
_extend("constant_pad_nd", _pad)
