"""Which of PyTorch's own decompositions the bridge uses."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.utils._pytree import tree_map

#: Beyond those that lead to core ATen.
_MORE = """
    _adaptive_avg_pool2d _addmm_activation _batch_norm_with_update _native_batch_norm_legit
    _native_batch_norm_legit_functional bucketize
    grid_sampler_2d linalg_vector_norm narrow_copy native_batch_norm native_group_norm
    upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d
"""
#: Their decompositions would round to a half type before they divide or scale.
_IN_FLOAT32 = "_addmm_activation nll_loss_forward nll_loss2d_forward"
#: Their means would divide by the size of an empty input.
_LOSS_GRADIENTS = "huber_loss_backward mse_loss_backward smooth_l1_loss_backward"
#: PyTorch has CPU kernels only for their `out=` forms, which these call.
THROUGH_OUT = ("aten::huber_loss_backward", "aten::smooth_l1_loss_backward")


def _taking_empty(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda g, x, y, reduction, *rest: function(g, x, y, reduction if x.numel() else 0, *rest)


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    def widened(x: Any, *rest: Any, **keywords: Any) -> Any:
        half = x.dtype
        if half not in (torch.float16, torch.bfloat16):
            return function(x, *rest, **keywords)
        given = [y.float() if getattr(y, "dtype", None) == half else y for y in (x, *rest)]
        return tree_map(lambda y: y.to(half), function(*given, **keywords))

    return widened


def _reflects(x: Any, widths: list[int]) -> bool:
    return len(widths) <= 2 * x.ndim and all(w < x.shape[-1 - i // 2] for i, w in enumerate(widths))


def _plain_labels(x: Any, labels: Any, weight: Any, *_: Any) -> bool:
    return labels.dtype == torch.int64 and (weight is None or weight.dtype == x.dtype)


def _norm_parameters(x: Any, weight: Any, bias: Any, *_: Any) -> bool:
    wide = torch.promote_types(x.dtype, torch.float32)
    return all(p is None or p.dtype in (x.dtype, wide) for p in (weight, bias))


#: What a decomposition takes for granted. Any other call is for the CPU to serve or to refuse.
_ASSUMED: dict[str, Callable[..., Any]] = {
    "native_group_norm": _norm_parameters,
    "nll_loss_forward nll_loss2d_forward": _plain_labels,
    "nll_loss_backward nll_loss2d_backward": lambda g, *rest: _plain_labels(*rest),
    "reflection_pad1d reflection_pad2d reflection_pad3d": _reflects,
    "smooth_l1_loss": lambda x, target, reduction=1, beta=1.0: beta >= 0,
}


def _only_if(holds: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*given: Any, **keywords: Any) -> Any:
        return function(*given, **keywords) if holds(*given, **keywords) else NotImplemented

    return checked


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    """For ops that return new tensors."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    found = _core_aten_decompositions_post_autograd() | more
    # Its second result is not the log-sum-exp that the op returns.
    found.pop(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    for op in (getattr(torch.ops.aten, name).default for name in _IN_FLOAT32.split()):
        found[op] = _in_float32(found[op])
    for op in (getattr(torch.ops.aten, name).default for name in _LOSS_GRADIENTS.split()):
        found[op] = _taking_empty(found[op])
    for names, holds in _ASSUMED.items():
        for op in (getattr(torch.ops.aten, name).default for name in names.split()):
            found[op] = _only_if(holds, found[op])
    return {
        op: function
        for op, function in found.items()
        if not op._schema.name.endswith("_") and not any(x.is_out for x in op._schema.arguments)
    }
