"""The discrete Fourier transform, as matrix products.

A signal is [..., n, 1] if it is real, and [..., n, 2] if it is complex. A short transform is one
product. A longer one is split by a factor of its length (Cooley and Tukey), or else becomes a
convolution (Bluestein), so any length takes O(n log n) work.
"""

import functools
import math

import numpy as np

from device_sdk.host import HostArray
from framework_core.array_api.conversion import asarray
from framework_core.array_api.manipulation import moveaxis, reshape
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.basics import merged
from framework_core.lowering.padding import padded
from framework_core.lowering.windows import check_taps

_MAX_DIRECT = 256  # the longest transform that is one product


def _roots(powers: HostArray, n: int, sign: int) -> HostArray:
    """exp(sign 2 pi i powers / n).

    sin(pi) is left as rounding gives it. Models take a phase as atan(imaginary / real), which would
    be NaN whenever the real part of the last bin cancels to 0.
    """
    roots: HostArray = np.exp(sign * 2j * np.pi * (powers % n) / n)
    return roots


def _rotations(factors: HostArray) -> HostArray:
    """[..., 2, 2]: the matrix by which a row (real, imaginary) is multiplied for each factor."""
    return np.stack([factors, 1j * factors], -1)[..., None].view(np.float64)


def _uploaded(table: HostArray, like: Tensor) -> Tensor:
    return asarray(table.astype(like.dtype), device=like.device)


@functools.lru_cache(maxsize=8)
def _matrix(n: int, parts: int, bins: int, sign: int) -> HostArray:
    table = _rotations(_roots(np.outer(np.arange(n), np.arange(bins)), n, sign))
    return table.swapaxes(1, 2)[:, :parts].reshape(n * parts, 2 * bins)


def _times(x: Tensor, factors: HostArray) -> Tensor:
    table = _uploaded(_rotations(factors), x)
    y = x[..., :1] * table[..., 0, :]
    return y if x.shape[-1] == 1 else y + x[..., 1:] * table[..., 1, :]


def _split(x: Tensor, rows: int, sign: int) -> Tensor:
    *batch, n, parts = x.shape
    columns = n // rows
    y = _transform(moveaxis(reshape(x, (*batch, rows, columns, parts)), -3, -2), rows, sign)
    y = _times(y, _roots(np.outer(np.arange(columns), np.arange(rows)), n, sign))
    y = _transform(moveaxis(y, -3, -2), columns, sign)
    return reshape(moveaxis(y, -3, -2), (*batch, n, 2))


def _convolved(x: Tensor, sign: int) -> Tensor:
    n = int(x.shape[-2])
    size, chirp = 1 << (2 * n - 2).bit_length(), _roots(np.arange(n) ** 2, 2 * n, sign)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(resized(_times(x, chirp), size), size, -1)
    return _times(_transform(_times(spectrum, np.fft.fft(kernel) / size), n, 1), chirp)


def _transform(x: Tensor, bins: int, sign: int) -> Tensor:
    n, parts = int(x.shape[-2]), x.shape[-1]
    if n <= _MAX_DIRECT:
        y = merged(x, x.ndim - 2) @ _uploaded(_matrix(n, parts, int(bins), sign), x)
        return reshape(y, (*x.shape[:-2], bins, 2))
    rows = next(k for k in range(math.isqrt(n), 0, -1) if n % k == 0)
    if rows == 1:
        return _convolved(x, sign)[..., :bins, :]
    # With the axes of the batch as one, the rank stays small.
    y = _split(reshape(x, (math.prod(x.shape[:-2]), n, parts)), rows, sign)
    return reshape(y, (*x.shape[:-1], 2))[..., :bins, :]


def resized(x: Tensor, n: int) -> Tensor:
    """A signal that is cut, or padded with zeros, to `n` samples."""
    return padded(x, {x.ndim - 2: (0, n - x.shape[-2])})


def fft(x: Tensor, *, inverse: bool = False, onesided: bool = False) -> Tensor:
    """With `onesided`, only the first n // 2 + 1 bins. The inverse is divided by n."""
    n = x.shape[-2]
    check_taps(4 * n)
    y = _transform(x, n // 2 + 1 if onesided else n, 1 if inverse else -1)
    return y / n if inverse else y


def irfft(x: Tensor, n: int) -> Tensor:
    """The real signal of `n` samples whose spectrum starts with x."""
    check_taps(4 * n)
    bins = np.arange(n)
    full = op.take(
        resized(x, n // 2 + 1), asarray(np.minimum(bins, n - bins), device=x.device), axis=-2
    )
    signs = np.stack([np.ones(n), np.sign(n - 2 * bins) * (bins > 0)], -1)
    return fft(full * _uploaded(signs, x), inverse=True)[..., :1]
