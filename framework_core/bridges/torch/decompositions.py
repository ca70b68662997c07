"""Which of PyTorch's own decompositions the bridge uses."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

#: Beyond those that lead to core ATen.
_MORE = """
    _adaptive_avg_pool2d _addmm_activation _batch_norm_with_update _native_batch_norm_legit
    _native_batch_norm_legit_functional _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d adaptive_max_pool2d adaptive_max_pool3d addmv bucketize
    grid_sampler_2d linalg_vector_norm narrow_copy native_batch_norm native_group_norm normal
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d
"""


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    """For ops that return new tensors."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    return {
        op: function
        for op, function in (_core_aten_decompositions_post_autograd() | more).items()
        if not op._schema.name.endswith("_") and not any(x.is_out for x in op._schema.arguments)
    }
