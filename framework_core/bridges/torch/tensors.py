"""PyTorch's tensors as ours, ours as PyTorch's, and copies between them and the CPU."""

import functools
from typing import Any

import numpy as np
import torch

from device_sdk.host import Device, DType, Layout, Shape, dtypes, views
from device_sdk.host.backends import Backend
from framework_core.bridges.torch import memory_order
from framework_core.core.tensor import Tensor, op


class _Devices(dict[int, Device]):
    """The registered plugin's devices, by index. Each is opened when it is first asked for."""

    plugin: Backend

    def __missing__(self, index: int) -> Device:
        return self.setdefault(index, self.plugin.open([index]))


devices = _Devices()

TORCH_DTYPES: dict[DType, Any] = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
DTYPES: dict[Any, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
MAX_RANK = 16
_BYTE = np.dtype(np.uint8)

_layout = functools.lru_cache(maxsize=4096)(Layout)
_adopt = torch.ops.device_sdk.adopt.default._op


def is_ours(x: Any) -> bool:
    return bool(x.device.type == torch._C._get_privateuse1_backend_name())


def borrow(x: Any) -> Tensor:
    """The same memory."""
    layout = _layout(DTYPES[x.dtype], tuple(x.shape), x.stride())
    return Tensor._at(devices[x.get_device()], x.const_data_ptr(), layout)


@functools.lru_cache(maxsize=4096)
def _strides(layout: Layout) -> Shape:
    """PyTorch tells a memory format also by the strides of axes of extent 1."""
    order = memory_order.of_strides(layout.shape, layout.strides)
    return memory_order.dense_strides(layout.shape, order)


def adopt(x: Tensor, strides: Shape | None = None) -> Any:
    """The same memory, which is dense, in a storage of its own. `strides` must be equivalent."""
    layout, offset = x._layout, x._offset
    if strides is None:
        strides = layout.strides if layout.contiguous else _strides(layout)
    storage = x._give_address(), offset + layout.high, x.device.index
    view = TORCH_DTYPES[layout.dtype], offset // layout.dtype.itemsize, layout.shape, strides
    return _adopt(*storage, *view)


def is_dense(layout: Layout) -> bool:
    """Contiguous, in some order of its axes."""
    return layout.contiguous or (
        (layout.low, layout.high) == (0, layout.size * layout.dtype.itemsize)
        and not views.may_overlap_itself(layout)
    )


def as_pairs(x: Tensor) -> Tensor:
    """A view of complex numbers, with one more axis for their two parts."""
    strides = (*(2 * step for step in x._layout.strides), 1)
    return x._view(Layout(np.dtype(f"f{x.dtype.itemsize // 2}"), (*x.shape, 2), strides))


def as_complex(pairs: Tensor) -> Tensor:
    dense = pairs if pairs._layout.contiguous and not pairs._offset else op.copy(pairs)
    return dense._view(Layout(np.dtype(f"c{2 * pairs.dtype.itemsize}"), pairs.shape[:-1]))


def reach(x: Any) -> int:
    """How many elements lie from the first to the last."""
    return 1 + sum(int(n - 1) * int(s) for n, s in zip(x.shape, x.stride(), strict=True))


def _span(x: Any) -> Tensor:
    """Those elements' bytes, which move without a kernel whatever the dtype and the rank."""
    layout = Layout(_BYTE, (reach(x) * x.element_size(),))
    return Tensor._at(devices[x.get_device()], x.const_data_ptr(), layout)


def _mirror(x: Any, *, read: bool) -> tuple[Any, Any]:
    """A CPU tensor with the strides and the flags of `x`, and the bytes behind it."""
    span = _span(x)
    raw = torch.empty(span.size, dtype=torch.uint8, device="cpu")
    if read:
        span._download(raw.numpy())
    mirror = raw.view(x.dtype).as_strided(x.shape, x.stride())
    torch._C._set_conj(mirror, x.is_conj())
    torch._C._set_neg(mirror, x.is_neg())
    return mirror, raw.numpy()


def is_plain(x: Any) -> bool:
    return x.dtype in DTYPES and x.ndim <= MAX_RANK and not (x.is_conj() or x.is_neg())


def _upload(source: Any, target: Any) -> None:
    dense = reach(target) == target.numel()
    if not dense and is_plain(target):  # another thread may be writing in the gaps
        staged = torch.empty(target.shape, dtype=target.dtype, device=target.device)
        _upload(source, staged)
        op.copy(borrow(staged), out=borrow(target))
        return
    mirror, raw = _mirror(target, read=not dense)
    mirror.copy_(source)
    _span(target)._upload(raw)


def _download(source: Any) -> Any:
    if is_plain(source) and reach(source) > 16 * source.numel() + 2**16:
        source = adopt(op.copy(borrow(source)))
    return _mirror(source, read=True)[0]


def _converts(source: Any, target: Any) -> bool:
    are_known = all(x.dtype in DTYPES and not x.is_neg() for x in (source, target))
    differ = source.dtype != target.dtype or source.is_conj() or target.is_conj()
    return bool(are_known and differ and target.ndim < MAX_RANK)


def _copy_to_complex(source: Any, target: Any) -> None:
    """It takes no kernel for complex numbers, and follows PyTorch's flags for conjugates."""
    x, out = borrow(source).to_device(devices[target.get_device()]), as_pairs(borrow(target))
    pairs = op.cast(as_pairs(x) if source.is_complex() else x[..., None], dtype=out.dtype)
    out[..., 0] = pairs[..., 0]
    if source.is_complex():
        out[..., 1] = pairs[..., 1] if source.is_conj() == target.is_conj() else -pairs[..., 1]
    else:
        out[..., 1] = -0.0 if target.is_conj() else 0.0


def copy(source: Any, target: Any, non_blocking: bool = False) -> Any:
    """`target.copy_(source)`, where either is on a device."""
    if source.shape != target.shape:
        source = source.expand(target.shape)
    if not target.numel():
        return target
    if target.is_cpu:
        target.copy_(_download(source))
    elif any(n > 1 and not s for n, s in zip(target.shape, target.stride(), strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )
    elif source.is_cpu:
        _upload(source, target)
    elif target.is_complex() and _converts(source, target):
        _copy_to_complex(source, target)
    elif is_plain(source) and is_plain(target):
        x, out = borrow(source), borrow(target)
        if not (x._layout == out._layout and is_dense(x._layout) and out._copy_from(x)):
            x = x.to_device(out.device)
            if x.dtype == out.dtype:
                op.copy(x, out=out)
            else:
                op.cast(x, dtype=out.dtype, out=out)
    else:
        _upload(_download(source), target)
    return target
