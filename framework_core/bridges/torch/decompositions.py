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
    _native_batch_norm_legit_functional adaptive_max_pool2d adaptive_max_pool3d bucketize
    grid_sampler_2d linalg_vector_norm narrow_copy native_batch_norm native_group_norm
    upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d
"""
#: Their decompositions would round to a half type before they divide or scale.
_IN_FLOAT32 = "_addmm_activation nll_loss_forward nll_loss2d_forward"


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    def widened(x: Any, *rest: Any, **keywords: Any) -> Any:
        half = x.dtype
        if half not in (torch.float16, torch.bfloat16):
            return function(x, *rest, **keywords)
        given = [y.float() if getattr(y, "dtype", None) == half else y for y in (x, *rest)]
        return tree_map(lambda y: y.to(half), function(*given, **keywords))

    return widened


def _checking_beta(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(x: Any, target: Any, reduction: int = 1, beta: float = 1.0) -> Any:
        torch._check(beta >= 0, lambda: "smooth_l1_loss does not support negative values for beta.")
        return function(x, target, reduction, beta)

    return checked


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    """For ops that return new tensors."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    found = _core_aten_decompositions_post_autograd() | more
    for op in (getattr(torch.ops.aten, name).default for name in _IN_FLOAT32.split()):
        found[op] = _in_float32(found[op])
    smooth = torch.ops.aten.smooth_l1_loss.default
    found[smooth] = _checking_beta(found[smooth])
    return {
        op: function
        for op, function in found.items()
        if not op._schema.name.endswith("_") and not any(x.is_out for x in op._schema.arguments)
    }
