"""The scheme: uint8 activations with one scale and zero point, int8 weights with a scale for each
output channel and none. The formulas take float32 NumPy arrays and tensors alike."""

from typing import Any

import numpy as np

from device_sdk.host import HostArray

ACTIVATION_LIMIT, WEIGHT_LIMIT = 255, 127

#: Below this a range counts as empty, so that the product of two scales is a normal float32.
_LEAST_SCALE = 2.0**-60
#: Half of int32's range. Rounding at most doubles a term.
_SUM_LIMIT = 2.0**30


def _usable(scale: Any) -> Any:
    return scale.__array_namespace__().where(scale >= _LEAST_SCALE, scale, 1.0)


def activation_qparams(low: Any, high: Any) -> tuple[Any, Any]:
    """The scale and the zero point, as floats. Zero is exact, as padding needs."""
    xp = low.__array_namespace__()
    low, high = xp.minimum(low, 0.0), xp.maximum(high, 0.0)
    scale = _usable(high / ACTIVATION_LIMIT - low / ACTIVATION_LIMIT)
    return scale, xp.round(xp.abs(low) / scale)


def weight_scale(weight: Any) -> Any:
    """For weight[outputs, ...], in a shape that broadcasts against it."""
    xp = weight.__array_namespace__()
    peaks = xp.max(xp.abs(weight), axis=tuple(range(1, weight.ndim)), keepdims=True)
    return _usable(peaks / WEIGHT_LIMIT)


def weight_codes(
    weight: HostArray, bias_steps: HostArray | None = None
) -> tuple[HostArray, HostArray]:
    """The int8 values of weight[outputs, ...], and their scales.

    A scale is widened where a sum could otherwise leave int32. `bias_steps` is a bias that joins
    the sum, over the input's scale: in a dead channel it is all that there is.
    """
    rows = weight.reshape(len(weight), -1)
    sizes = np.abs(rows)
    reach = sizes.sum(axis=1, dtype=np.float64) * ACTIVATION_LIMIT
    reach += 0 if bias_steps is None else np.abs(bias_steps)
    safe = (reach / _SUM_LIMIT).astype(np.float32)
    scale = _usable(np.maximum(sizes.max(axis=1) / WEIGHT_LIMIT, safe))
    return np.rint(rows / scale[:, None]).astype(np.int8).reshape(weight.shape), scale
