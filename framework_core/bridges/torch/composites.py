"""Ops that PyTorch expects of an accelerator, written in its own simpler ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from framework_core.bridges.torch import recurrent, transformer
from framework_core.bridges.torch.embedding_bag import embedding_bag
from framework_core.bridges.torch.tensors import is_ours


def _biased(x: Any, bias: Any) -> Any:
    return x if bias is None else x + bias


def _lstm_cell(x: Any, h: Any, c: Any, x_bias: Any = None, h_bias: Any = None) -> Any:
    admit, keep, candidate, emit = (_biased(x, x_bias) + _biased(h, h_bias)).chunk(4, 1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * c.tanh(), c, c.new_empty(0)


def _gru_cell(x: Any, h: Any, state: Any, x_bias: Any = None, h_bias: Any = None) -> Any:
    x, h = _biased(x, x_bias).chunk(3, 1), _biased(h, h_bias).chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (state - candidate), state.new_empty(0)


def _unscale(gradients: Sequence[Any], found: Any, factor: Any) -> None:
    for gradient in gradients:
        found.masked_fill_(~gradient.isfinite().all(), 1.0)
        gradient.mul_(factor.reshape(()))


def _update_scale(
    scale: Any, streak: Any, found: Any, growth: float, backoff: float, interval: int
) -> Any:
    failed = found.reshape(()) != 0
    due, grown = streak + 1 == interval, scale * growth
    streak.copy_(torch.where(failed | due, 0, streak + 1))
    grown = torch.where(due & grown.isfinite(), grown, scale)
    return scale.copy_(torch.where(failed, scale * backoff, grown))


def _can_replace_data(old: Any, new: Any) -> bool:
    """Otherwise `module.to` makes new parameters, which unties shared ones."""
    return all(
        (x.is_cpu or is_ours(x))
        and x.layout == torch.strided
        and not (x.is_quantized or x.is_nested)
        for x in (old, new)
    )


def _quantile(aten: Any) -> Callable[..., Any]:
    """PyTorch checks a tensor of fractions only on the CPU."""

    def checked(x: Any, q: Any, *given: Any, **keywords: Any) -> Any:
        message = "quantile() q values must be in the range [0, 1]"
        torch._assert_async(((q >= 0) & (q <= 1)).all(), message)
        return aten.decompose(x, q, *given, **keywords)

    return checked


def _rrelu(
    x: Any,
    noise: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    slopes = torch.empty_like(x).uniform_(lower, upper, generator=generator)
    return x * noise.copy_(torch.where(x <= 0, slopes, 1))


#: Autograd goes through their parts.
DIFFERENTIABLE: dict[str, Callable[..., Any]] = {
    **recurrent.KERNELS,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_native_multi_head_attention": transformer.attention,
    "_transformer_encoder_layer_fwd": transformer.encoder_layer,
    "embedding_bag": embedding_bag,
    "embedding_bag.padding_idx": embedding_bag,
    "quantile": _quantile(torch.ops.aten.quantile.default),
    "nanquantile": _quantile(torch.ops.aten.nanquantile.default),
}
PLAIN: dict[str, Callable[..., Any]] = {
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "rrelu_with_noise": _rrelu,
    "rrelu_with_noise_": lambda x, *rest: x.copy_(_rrelu(x, *rest)),
    "_amp_update_scale_": _update_scale,
    "_has_compatible_shallow_copy_type": _can_replace_data,
    # Its kernel for all devices writes through the pointer.
    "range.out_": lambda start, end, *, out: torch.ops.aten.range.out(start, end, 1, out=out),
    "_nested_tensor_from_mask": transformer.padded,
    "_nested_tensor_from_mask_left_aligned": transformer.is_left_aligned,
}
