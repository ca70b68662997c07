"""Fourier transforms, and the mel filter bank. The windows are functions of the standard."""

from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import HostArray, dtypes
from device_sdk.host.views import normalize_axis
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.lowering.fourier import fft, irfft, resized
from framework_core.lowering.windows import Axis, check_taps, unfolded
from framework_core.onnx.context import Context, Lowering


def _positive(given: HostArray | None, name: str, default: int = 0) -> int:
    require(given is None or given.size == 1, f"{name} must be one value")
    value: int = default if given is None else given.item()
    require(value > 0, f"{name} must be positive, not {value}")
    return value


def _check_signal(x: Tensor) -> None:
    require(x.dtype in dtypes.FLOATS, f"the signal must be of a float type, not {x.dtype}")
    fits = x.ndim >= 2 and x.shape[-1] in (1, 2)
    require(fits, "the signal's last axis must have 1 element if it is real, or 2 if it is complex")


def _dft(
    ctx: Context, x: Tensor, length: HostArray | None = None, given_axis: HostArray | None = None
) -> Any:
    _check_signal(x)
    axis = normalize_axis(ctx.get("axis", -2) if given_axis is None else given_axis.item(), x.ndim)
    require(axis < x.ndim - 1, "the last axis holds a number's parts, and cannot be transformed")
    signal, inverse, onesided = fc.moveaxis(widened(x), axis, -2), ctx["inverse"], ctx["onesided"]
    if inverse and onesided:
        require(x.shape[-1] == 2, "a one-sided inverse needs a complex input")
        y = irfft(signal, _positive(length, "dft_length", 2 * (x.shape[axis] - 1)))
    else:
        require(not onesided or x.shape[-1] == 1, "a one-sided transform needs a real input")
        signal = resized(signal, _positive(length, "dft_length", x.shape[axis]))
        y = fft(signal, inverse=inverse, onesided=onesided)
    return ctx.cast(fc.moveaxis(y, -2, axis), x.dtype)


def _stft(
    ctx: Context,
    x: Tensor,
    step: HostArray,
    window: Tensor | None = None,
    length: HostArray | None = None,
) -> Any:
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch's exporter writes it
    _check_signal(x)
    require(x.ndim == 3, "the signal must be [batch, samples, 1 or 2]")
    n = _positive(length, "frame_length", x.shape[1] if window is None else window.size)
    require(window is None or window.shape == (n,), f"the window must be a vector of {n}")
    require(n <= x.shape[1], f"a frame of {n} is longer than the signal of {x.shape[1]}")
    axis = Axis(x.shape[1], n, _positive(step, "frame_step"))
    frames = unfolded(widened(x), [axis], first=1).mT
    frames = frames if window is None else frames * window[:, None]
    return ctx.cast(fft(frames, onesided=ctx["onesided"]), x.dtype)


def _mel_weights(
    ctx: Context,
    bands: HostArray,
    length: HostArray,
    rate: HostArray,
    low: HostArray,
    high: HostArray,
) -> Any:
    """Each band is a triangle, whose corners are rounded down to bins of the spectrum."""
    count, n = _positive(bands, "num_mel_bins"), _positive(length, "dft_length")
    check_taps(count)
    hertz = np.array([low.item(), high.item()], np.float64)
    per_hertz = (n + 1) / _positive(rate, "sample_rate")
    fits = 0 <= hertz[0] <= hertz[1] and hertz[1] * per_hertz < n // 2 + 1
    require(fits, "the edges must rise, and lie between 0 and half the sample rate")
    mels = np.linspace(
        np.log1p(hertz[0] / 700), np.log1p(hertz[1] / 700), count + 2, endpoint=False
    )
    points = np.concatenate([hertz[:1], 700 * np.expm1(mels[1:])])
    corners = ctx.tensor(((n + 1) * points // rate.item()).astype(np.int64))
    dtype = ctx["output_datatype"]
    wide = dtypes.float64 if dtype == dtypes.float64 else dtypes.float32
    offsets = ctx.arange(n // 2 + 1, axes_after=1) - corners[1:-1]
    widths = op.where(offsets < 0, corners[1:-1] - corners[:-2], corners[2:] - corners[1:-1])
    widths = op.maximum(widths, 1)
    heights = op.maximum(widths - abs(offsets), 0)
    return ctx.cast(fc.astype(heights, wide) / fc.astype(widths, wide), dtype)


LOWERINGS: dict[str, Lowering] = {"DFT": _dft, "MelWeightMatrix": _mel_weights, "STFT": _stft}
