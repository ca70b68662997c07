"""Runs an op on PyTorch's CPU, and puts back what it has written."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from device_sdk.host import UnsupportedError
from device_sdk.host.bridging import foreign_fallback
from framework_core.bridges.torch import arguments, tensors
from framework_core.bridges.torch.ops.random import advance

_NO_KERNEL = {
    "not implemented for 'Half'": torch.float16,
    "not implemented for 'BFloat16'": torch.bfloat16,
}


def _cpu_generator(generator: Any, device: Any) -> Any:
    """One that is decided by the device's, which moves on."""
    state = advance(generator, device.index, 1).to_bytes(16, "little")
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(state).digest()[:8]))


def _written(op: Any, values: Sequence[Any]) -> Iterator[Any]:
    # These update the running statistics, although their schemas do not say so.
    silent = op._schema.name in ("aten::native_batch_norm", "aten::batch_norm_update_stats")
    for parameter, value in zip(op._schema.arguments, values, strict=True):
        if parameter.is_write or (silent and parameter.name.startswith("running_")):
            yield from (x for x in tree_leaves(value) if x is not None)


def _call(op: Any, values: Sequence[Any], copies: dict[int, Any], widened: Any = None) -> Any:
    def moved(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            if id(x) not in copies:
                copies[id(x)] = x.cpu().float() if x.dtype is widened else x.cpu()
            return copies[id(x)]
        if isinstance(x, torch.dtype) and x is widened:
            return torch.float32
        return torch.device("cpu") if isinstance(x, torch.device) else x

    given, keywords = [], {}
    for parameter, value in zip(op._schema.arguments, values, strict=True):
        if parameter.kwarg_only:
            keywords[parameter.name] = tree_map(moved, value)
        else:
            given.append(tree_map(moved, value))
    return op(*given, **keywords)


def _on_cpu(op: Any, values: Sequence[Any], device: Any, copies: dict[int, Any]) -> Any:
    """Where the CPU has no kernel for a half type, it computes in float32."""
    values = [
        _cpu_generator(value, device) if parameter.name == "generator" else value
        for parameter, value in zip(op._schema.arguments, values, strict=True)
    ]
    try:
        return _call(op, values, copies)
    except RuntimeError as error:
        half = next((x for text, x in _NO_KERNEL.items() if text in str(error)), None)
        if half is None:
            raise
    copies.clear()
    result = _call(op, values, copies, half)
    written = set(map(id, copies.values()))

    def rounded(x: Any) -> Any:
        is_wide = isinstance(x, torch.Tensor) and x.dtype == torch.float32
        return x.to(half) if is_wide and id(x) not in written else x

    return tree_map(rounded, result)


def _back(op: Any, values: Sequence[Any], device: Any, copies: dict[int, Any], result: Any) -> Any:
    originals = {}
    for x in _written(op, values):
        copy = copies[id(x)]
        originals[id(copy)] = x
        if copy is not x:
            tensors.copy(copy, x if x.shape == copy.shape else x.resize_(copy.shape))

    def moved(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return originals[id(x)] if id(x) in originals else x.to(device)

    return tree_map(moved, result)


def _device_of(leaves: Sequence[Any]) -> Any:
    found = {x.device for x in leaves if isinstance(x, torch.Tensor) and not x.is_cpu}
    if len(found) > 1:
        raise arguments.mixed(*sorted(map(str, found)))
    named = found.pop() if found else next(x for x in leaves if isinstance(x, torch.device))
    return torch.empty(0, device=named).device  # which has an index


def run(
    op: Any, given: Sequence[Any], keywords: Mapping[str, Any], reason: str, *, valid: bool = True
) -> Any:
    """If the call may not be `valid`, PyTorch's own error comes before the fallback policy."""
    if op.is_view:
        raise UnsupportedError(f"{op} makes a view, which the bridge cannot do on the CPU")
    values = arguments.bound(op, given, keywords)
    leaves = tree_leaves(values)
    device, copies = _device_of(leaves), dict[int, Any]()
    shown = [
        f"{str(x.dtype).removeprefix('torch.')}[{','.join(map(str, x.shape))}]"
        for x in leaves[:8]
        if isinstance(x, torch.Tensor)
    ]
    name = str(op).removesuffix(".default")
    with torch._C._DisableAutocast():
        result = None if valid else _on_cpu(op, values, device, copies)
        with foreign_fallback(
            tensors.devices[device.index], name, f"{name}({', '.join(shown)})", reason
        ):
            if valid:
                result = _on_cpu(op, values, device, copies)
            return _back(op, values, device, copies, result)
