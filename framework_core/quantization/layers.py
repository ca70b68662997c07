"""Linear and convolution layers that train with rounding, and the integer layers that they become.

A batch norm needs no change during training. Weights have a scale for each channel and no zero
point, so rounding commutes with its factor: the folded weight has the same codes, up to sign.
"""

import math
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import DTypeError, HostArray, InvalidArgumentError, dtypes
from framework_core import functional, nn
from framework_core.core.arguments import checked, require_tensor
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.nn.layers import conv_settings
from framework_core.quantization import qparams
from framework_core.quantization.observer import Observer


@checked
def fake_quantize(
    x: Tensor,
    /,
    scale: Tensor | float,
    zero_point: Tensor | int = 0,
    *,
    low: int = -128,
    high: int = 127,
) -> Tensor:
    """x quantised to the integers from `low` to `high`, and dequantised.

    `scale` and `zero_point` broadcast against x. The gradient passes straight through, except
    where x is clipped. Half types are rounded in float32.
    """
    if x.dtype not in dtypes.FLOATS:
        raise DTypeError(f"x must hold floats, not {x.dtype}")
    if not low < high or not (isinstance(scale, Tensor) or 0 < scale < math.inf):
        raise InvalidArgumentError("the scale must be positive and finite, and low below high")
    wide: Any = widened(x)
    values = wide.detach()
    step, zero = (
        fc.astype(p.detach(), wide.dtype, copy=False) if isinstance(p, Tensor) else float(p)
        for p in (scale, zero_point)
    )
    steps = op.round(values / step)
    clipped = op.clip(steps, low - zero, high - zero)
    y: Tensor = clipped * step
    if wide.requires_grad:
        y = y + op.where(steps == clipped, wide - values, 0.0)
    return y if wide is x else op.cast(y, dtype=x.dtype)


class Simulated(nn.Module):
    """Takes over a float layer's attributes, and adds the range of its input.

    The range is empty, with its low end above its high end, until values have been seen.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, layer: nn.Linear | nn.Conv2d, momentum: float) -> None:
        vars(self).update(vars(layer))
        ends = np.array([math.inf, -math.inf], np.float32)
        self.input_range = fc.asarray(ends, device=self.weight.device)
        self.momentum = momentum
        #: While it is set, the layer computes in float and shows it every input.
        self._observer: Observer | None = None

    def _update_range(self, x: Tensor) -> None:
        """A batch that overflowed, which a loss scaler will skip, leaves the range alone."""
        seen, old = widened(fc.stack([op.min(x), op.max(x)])), widened(self.input_range)
        new = op.where(old[0] <= old[1], old + (seen - old) * self.momentum, seen)
        self.input_range[...] = op.where(fc.all(fc.isfinite(seen)), new, old)

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor]:
        require_tensor(x)
        if self._observer is not None:
            self._observer.add(x.detach().numpy())
            return x, self.weight
        if self.training and x.size:
            self._update_range(x.detach())
        low, high = widened(self.input_range)
        scale, zero = qparams.activation_qparams(low, high)
        rounded = fake_quantize(x, scale, zero, low=0, high=qparams.ACTIVATION_LIMIT)
        x = op.where(low <= high, rounded, x)
        return x, fake_quantize(self.weight, qparams.weight_scale(widened(self.weight.detach())))


class SimulatedLinear(Simulated, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        x, weight = self._operands(x)
        return functional.linear(x, weight.mT, self.bias)


class SimulatedConv2d(Simulated, nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(*self._operands(x), self.bias, **conv_settings(self))


def _host(x: Tensor | None, default: float = 0.0) -> HostArray:
    return np.asarray(default if x is None else x.detach().numpy()).astype(np.float32)


class Integer(nn.Module):
    """Quantises its input, multiplies in integers, and gives floats of the input's dtype."""

    training = False

    def __init__(self, name: str, layer: Simulated, norm: nn.BatchNorm | None) -> None:
        weight, (low, high) = _host(layer.weight), _host(layer.input_range)
        if not low <= high:
            raise InvalidArgumentError(
                f"the layer {name!r} has seen no input: train or calibrate the model first, or "
                "give its name to `skip` of `prepare`"
            )
        factor: HostArray = np.ones(len(weight), np.float32)
        bias = _host(layer.bias)
        with np.errstate(all="ignore"):
            if norm is not None:
                factor = _host(norm.weight, 1) / np.sqrt(_host(norm.running_var) + norm.epsilon)
                bias = (bias - _host(norm.running_mean)) * factor + _host(norm.bias)
        if not all(np.isfinite(x).all() for x in (weight, factor, bias)):
            raise InvalidArgumentError(f"the weights of {name!r} hold NaN or infinity")
        codes, scale = qparams.weight_codes(weight)
        signs = np.sign(factor).astype(np.int8).reshape(-1, *[1] * (weight.ndim - 1))
        step, zero = qparams.activation_qparams(low, high)

        def stored(values: Any) -> Tensor:
            return fc.asarray(np.asarray(values), device=layer.weight.device)

        self.weight_codes = stored(codes * signs)
        self.weight_scale = stored(np.where(factor == 0, scale, scale * np.abs(factor)))
        self.bias = stored(bias) if bias.ndim else None
        self.input_scale, self.input_zero_point = stored(step), stored(zero.astype(np.uint8))
        if isinstance(layer, nn.Conv2d):
            vars(self).update(conv_settings(layer))

    def _product(self, x: Tensor, *parameters: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        require_tensor(x)
        if x.dtype not in dtypes.FLOATS:
            raise DTypeError(
                f"an integer layer quantises its own input: give floats, not {x.dtype}"
            )
        step, zero = self.input_scale, self.input_zero_point
        codes = op.quantize(fc.astype(x.detach(), dtypes.float32, copy=False), step, zero)
        y = self._product(codes, zero, None, step, self.weight_scale, self.bias)
        return fc.astype(y, x.dtype, copy=False)


class IntegerLinear(Integer):
    def _product(self, x: Tensor, *parameters: Tensor | None) -> Tensor:
        return op.quantized_linear(x, self.weight_codes.mT, *parameters)


class IntegerConv2d(Integer):
    def _product(self, x: Tensor, *parameters: Tensor | None) -> Tensor:
        return op.quantized_conv2d(x, self.weight_codes, *parameters, **conv_settings(self))


class Folded(nn.Module):
    """Stands where a batch norm was, so that the other layers keep their names."""

    def forward(self, x: Tensor) -> Tensor:
        return x
