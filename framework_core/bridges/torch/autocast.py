"""torch.autocast: products run in the half type, and what is sensitive to rounding in float32."""

from collections.abc import Callable
from typing import Any

import torch

from framework_core.bridges.torch import kernels
from framework_core.bridges.torch.arguments import overload
from framework_core.bridges.torch.tracing import untraced

_HALF = """
    _convolution addbmm addmm addmv addr baddbmm bmm conv1d conv1d.padding conv2d conv2d.padding
    conv3d conv3d.padding conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution einsum linalg_multi_dot linalg_vecdot linear matmul mm mv prelu
    scaled_dot_product_attention gru.data gru.input lstm.data lstm.input rnn_relu.data
    rnn_relu.input rnn_tanh.data rnn_tanh.input
"""
_FULL = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cross_entropy_loss cumprod cumsum dist erfinv exp expm1
    group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_vector_norm log
    log10 log1p log2 log_softmax.int logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d pdist poisson_nll_loss pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int reciprocal renorm rsqrt sinh
    smooth_l1_loss soft_margin_loss softmax.int softplus sum sum.dim_IntList tan
    triplet_margin_loss
"""
#: These refuse operands of different dtypes, and get the widest.
_WIDEST = "bilinear dot grid_sampler index_put linalg_cross scatter_add tensordot vdot"

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _casting(aten: Any, device_type: str, choose: Callable[[list[Any]], Any]) -> Any:
    def is_eligible(x: Any) -> bool:
        if not isinstance(x, torch.Tensor) or x.device.type != device_type:
            return False
        return bool(x.is_floating_point() and x.dtype != torch.float64)

    def kernel(*given: Any, **keywords: Any) -> Any:
        dtype = choose([x.dtype for x in given if is_eligible(x)])

        def cast(x: Any) -> Any:
            if isinstance(x, list):
                return [cast(item) for item in x]
            return x.to(dtype) if is_eligible(x) else x

        with torch._C._ExcludeDispatchKeyGuard(_KEY):
            return aten(*map(cast, given), **keywords)

    return untraced(kernel)


def install(device_type: str) -> None:
    policies: dict[str, Callable[[list[Any]], Any]] = {
        _HALF: lambda _: torch.get_autocast_dtype(device_type),
        _FULL: lambda _: torch.float32,
        _WIDEST: lambda found: found[0] if len(set(found)) == 1 else torch.float32,
    }
    kernels.library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library = kernels.library("aten")
    for names, choose in policies.items():
        for aten in map(overload, names.split()):
            library.impl(aten, _casting(aten, device_type, choose), "AutocastPrivateUse1")
