"""Gives results the memory format that PyTorch's CPU gives them. Programs rely on it for `view`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from device_sdk.host import Shape
from framework_core.bridges.torch import memory_order, tensors
from framework_core.bridges.torch.arguments import overload

#: From an op's arguments and one result's shape, the order of its axes. None leaves it as it is.
Rule = Callable[[Sequence[Any], Shape], Shape | None]


def restrided(x: Any, strides: Shape) -> Any:
    """For a new tensor, which it may change."""
    if x.stride() == strides:
        return x
    if memory_order.are_equivalent(x.shape, x.stride(), strides):
        return x.as_strided_(x.shape, strides)
    return tensors.copy(x, x.new_empty_strided(x.shape, strides))


def _is_channels_last(x: Any) -> bool:
    return memory_order.is_channels_last(tuple(x.shape), x.stride())


def _channels_last_if(decide: Callable[..., bool]) -> Rule:
    def rule(given: Sequence[Any], shape: Shape) -> Shape | None:
        order = memory_order.CHANNELS_LAST.get(len(shape))
        return order and (order if decide(*given) else tuple(range(len(shape))))

    return rule


def _format_of(*positions: int) -> Rule:
    return _channels_last_if(lambda *given: any(_is_channels_last(given[n]) for n in positions))


def _order_of(*positions: int) -> Rule:
    """As in an elementwise op of these operands, or by default of all."""

    def rule(given: Sequence[Any], shape: Shape) -> Shape | None:
        chosen = [given[n] for n in positions] if positions else given
        operands = [x for x in chosen if isinstance(x, torch.Tensor) and x.ndim <= len(shape)]
        if all(x.is_contiguous() for x in operands):
            return None
        return memory_order.elementwise(
            shape, tuple((tuple(x.shape), x.stride()) for x in operands)
        )

    return rule


_TABLE: dict[str, Rule] = {
    "convolution _convolution": _format_of(0, 1),
    "convolution_backward": _format_of(1, 2),
    """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _batch_norm_with_update _native_batch_norm_legit
    _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training adaptive_max_pool2d
    adaptive_max_pool3d avg_pool2d channel_shuffle constant_pad_nd max_pool2d_with_indices
    max_pool3d_with_indices max_unpool2d native_batch_norm native_group_norm pixel_shuffle
    pixel_unshuffle roll upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_nearest2d_backward upsample_nearest3d_backward
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa upsample_bilinear2d_backward upsample_trilinear3d_backward
    """: _format_of(0),
    """
    _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward avg_pool2d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward native_batch_norm_backward
    native_group_norm_backward reflection_pad2d_backward reflection_pad3d_backward
    """: _format_of(1),
    "cat": _channels_last_if(lambda parts, *_: all(map(_is_channels_last, parts))),
    """
    binary_cross_entropy fill.Scalar fill.Tensor flip huber_loss index_fill.int_Scalar
    index_fill.int_Tensor index_put native_dropout sort sort.stable
    """: _order_of(0),
    "binary_cross_entropy_backward leaky_relu_backward": _order_of(1),
    "complex hardshrink native_dropout_backward polar softplus softshrink": _order_of(),
}
_RULES = {overload(name): rule for names, rule in _TABLE.items() for name in names.split()}


def keeping(aten: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel of a functional op, with its results in their format."""
    is_elementwise = torch.Tag.pointwise in aten.tags and "masked_fill" not in aten.name()
    rule = _RULES.get(aten, _order_of() if is_elementwise else None)
    if rule is None:
        return kernel

    def arranged(given: Sequence[Any], x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.ndim < 2:
            return x
        order = rule(given, shape := tuple(x.shape))
        return x if order is None else restrided(x, memory_order.dense_strides(shape, order))

    def keeper(*given: Any, **keywords: Any) -> Any:
        result = kernel(*given, **keywords)
        if type(result) is tuple:
            return tuple(map(functools.partial(arranged, given), result))
        return arranged(given, result)

    return keeper


def install() -> None:
    """Tells `torch.compile` of convolutions, which it takes to be contiguous on unknown devices."""
    usual = torch._C._conv_determine_backend_memory_format

    def memory_format(x: Any, weight: Any, backend: Any) -> Any:
        if not tensors.is_ours(x):
            return usual(x, weight, backend)
        formats = map(torch._prims_common.suggest_memory_format, (x, weight))
        return next((f for f in formats if f != torch.contiguous_format), torch.contiguous_format)

    torch._C._conv_determine_backend_memory_format = memory_format
