"""Layers with parameters. Their names, shapes and initial distributions are PyTorch's."""

import math
from typing import Any

from device_sdk.host import DTypeError, InvalidArgumentError, Shape, dtypes, views
from device_sdk.host.arguments import pair
from framework_core import functional, random
from framework_core.array_api.creation import full
from framework_core.array_api.manipulation import permute_dims, reshape
from framework_core.autograd.attention import attention_with_dropout
from framework_core.core.arguments import DeviceLike
from framework_core.core.tensor import Tensor, ops
from framework_core.functional import Size
from framework_core.nn.init import fill_uniform
from framework_core.nn.module import Module


def _parameter(shape: Shape, value: float, dtype: Any, device: DeviceLike) -> Tensor:
    result = full(shape, value, dtype=dtype, device=device)
    result.requires_grad = True
    return result


def _affine(shape: Shape, bias: bool, dtype: Any, device: DeviceLike) -> tuple[Tensor, Any]:
    """A weight and its bias, uniform within 1 / sqrt(fan_in)."""
    weight = _parameter(shape, 0.0, dtype, device)
    bound = max(math.prod(weight.shape[1:]), 1) ** -0.5
    fill_uniform(weight, bound)
    return weight, fill_uniform(_parameter(shape[:1], 0.0, dtype, device), bound) if bias else None


class Linear(Module):
    """`x @ weight.T + bias`, with `weight` of shape [outputs, inputs]."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        dtype: Any = dtypes.float32,
        device: DeviceLike = None,
    ) -> None:
        self.weight, self.bias = _affine((outputs, inputs), bias, dtype, device)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.mT, self.bias)


class Conv2d(Module):
    def __init__(
        self,
        channels: int,
        filters: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: Any = dtypes.float32,
        device: DeviceLike = None,
    ) -> None:
        if groups < 1 or channels % groups or filters % groups:
            raise InvalidArgumentError(
                f"{channels} channels and {filters} filters do not divide into {groups} groups"
            )
        shape = (filters, channels // groups, *pair(kernel_size, "kernel_size"))
        self.weight, self.bias = _affine(shape, bias, dtype, device)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weight, self.bias, **conv_settings(self))


def conv_settings(layer: Any) -> dict[str, Any]:
    """The keywords for a convolution. With `getattr`, `to_static` would guard every attribute."""
    return {
        "stride": layer.stride,
        "padding": layer.padding,
        "dilation": layer.dilation,
        "groups": layer.groups,
    }


class BatchNorm(Module):
    """Normalises each channel of [batch, channels, ...], at any rank."""

    def __init__(
        self,
        channels: int,
        *,
        momentum: float = 0.1,
        epsilon: float = 1e-5,
        affine: bool = True,
        dtype: Any = dtypes.float32,
        device: DeviceLike = None,
    ) -> None:
        self.weight = _parameter((channels,), 1.0, dtype, device) if affine else None
        self.bias = _parameter((channels,), 0.0, dtype, device) if affine else None
        self.running_mean = full((channels,), 0.0, dtype=dtype, device=device)
        self.running_var = full((channels,), 1.0, dtype=dtype, device=device)
        self.num_batches_tracked = full((), 0, dtype=dtypes.int64, device=device)
        self.momentum, self.epsilon = momentum, epsilon

    def forward(self, x: Tensor) -> Tensor:
        state = self.running_mean, self.running_var, self.weight, self.bias
        y = functional.batch_norm(
            x, *state, training=self.training, momentum=self.momentum, epsilon=self.epsilon
        )
        if self.training:
            self.num_batches_tracked += 1
        return y


class LayerNorm(Module):
    """Normalises over the last axes, which have this shape."""

    def __init__(
        self,
        shape: Size,
        *,
        epsilon: float = 1e-5,
        affine: bool = True,
        dtype: Any = dtypes.float32,
        device: DeviceLike = None,
    ) -> None:
        self.shape, self.epsilon = views.as_shape(shape), epsilon
        self.weight = _parameter(self.shape, 1.0, dtype, device) if affine else None
        self.bias = _parameter(self.shape, 0.0, dtype, device) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        leading, size = x.shape[: -len(self.shape)], math.prod(self.shape)
        if leading + self.shape != x.shape:
            described = views.describe(x._layout)
            raise InvalidArgumentError(f"LayerNorm: {described} does not end in {self.shape}")
        if len(self.shape) == 1:
            return functional.layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)
        affine = (t if t is None else reshape(t, (size,)) for t in (self.weight, self.bias))
        y = functional.layer_norm(reshape(x, (*leading, size)), *affine, epsilon=self.epsilon)
        return reshape(y, x.shape)


class Embedding(Module):
    def __init__(
        self, count: int, width: int, *, dtype: Any = dtypes.float32, device: DeviceLike = None
    ) -> None:
        self.weight = random.normal((count, width), dtype=dtype, device=device)
        self.weight.requires_grad = True

    def forward(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


class MultiheadAttention(Module):
    """Attention over [..., length, width]. `dropout` applies to the attention weights."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        dtype: Any = dtypes.float32,
        device: DeviceLike = None,
    ) -> None:
        if min(width, heads) < 1 or width % heads:
            raise InvalidArgumentError(f"a width of {width} does not divide into {heads} heads")
        self.width, self.heads, self.dropout = width, heads, dropout
        weight = _parameter((3 * width, width), 0.0, dtype, device)
        self.in_proj_weight = fill_uniform(weight, math.sqrt(1.5 / width))
        self.in_proj_bias = _parameter((3 * width,), 0.0, dtype, device) if bias else None
        self.out_proj = Linear(width, width, bias=False, dtype=dtype, device=device)
        self.out_proj.bias = _parameter((width,), 0.0, dtype, device) if bias else None

    def _projected(self, x: Tensor, first: int, count: int) -> list[Tensor]:
        """`count` of the three projections, each as [..., heads, length, depth]."""
        if x.ndim < 2:
            raise InvalidArgumentError(f"{views.describe(x._layout)} is not [..., length, width]")
        rows, bias = slice(first * self.width, (first + count) * self.width), self.in_proj_bias
        y = functional.linear(x, self.in_proj_weight[rows].mT, None if bias is None else bias[rows])
        y = reshape(y, (*x.shape[:-1], count, self.heads, self.width // self.heads))
        return list(permute_dims(y, (-3, *range(x.ndim - 2), -2, -4, -1)))

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        """`key` defaults to `query`, and `value` to `key`.

        `mask` broadcasts to [..., heads, queries, keys]. A float mask is added to the scores; a
        bool mask is true where a query may see a key.
        """
        if key is None and value is None:
            q, k, v = self._projected(query, 0, 3)
        else:
            key = query if key is None else key
            inputs = enumerate((query, key, key if value is None else value))
            q, k, v = (self._projected(x, first, 1)[0] for first, x in inputs)
        if mask is not None and mask.dtype == dtypes.bool_:
            mask = ops.where(mask, full((), 0.0, dtype=q.dtype, device=q.device), -math.inf)
        elif mask is not None and mask.dtype not in dtypes.FLOATS:
            raise DTypeError(f"a mask must hold bools or floats, not {mask.dtype}")
        if self.training and self.dropout:
            generator = random.default_generator
            y = attention_with_dropout((q, k, v, mask), causal, self.dropout, generator)
        else:
            y = functional.attention(q, k, v, mask, causal=causal)
        y = permute_dims(y, (*range(y.ndim - 3), -2, -3, -1))
        return self.out_proj.forward(reshape(y, (*y.shape[:-2], self.width)))
