"""Eager elementwise ops of a training step that would pass over a large tensor many times.

Each becomes one graph, which a plugin's compiler can make one pass. They are the in-place
`_foreach_` ops of PyTorch's default optimisers, and the gradient of GELU.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from device_sdk.host import Layout, dtypes, transfer
from device_sdk.host.bridging import Recording
from framework_core.bridges.torch import tensors
from framework_core.bridges.torch.arguments import overload
from framework_core.bridges.torch.ops import LOWERINGS
from framework_core.core.tensor import Tensor, op
from framework_core.graph.dynamic import Dynamic
from framework_core.graph.static import Static
from framework_core.lowering.basics import cast, working

Kernel = Callable[..., Any]

#: Below this many elements, the call of a graph costs more than the passes that it saves.
LARGE = 1 << 16
_GREATEST = float(np.finfo(np.float32).max)

#: For each op its forms, the keyword of its number, and the new value from that and the operands.
_UPDATES: dict[str, tuple[str, str | None, Kernel]] = {
    "add_": ("Scalar ScalarList List", "alpha", lambda n, x, *y: x + (y[0] * n if y else n)),
    "mul_": ("Scalar ScalarList", None, lambda n, x: x * n),
    "div_": ("Scalar ScalarList", None, lambda n, x: x / n),
    "lerp_": ("Scalar", None, lambda n, x, y: x + n * (y - x)),
    "addcmul_": ("Scalar ScalarList", "value", lambda n, x, a, b: x + a * n * b),
    "addcdiv_": ("Scalar ScalarList", "value", lambda n, x, a, b: x + a * n / b),
}


def _any_length(given: Sequence[Any], _: Any) -> list[dict[int, str]]:
    return [{0: "length"} if isinstance(x, Tensor) and x.ndim else {} for x in given]


def _graph(function: Kernel) -> Kernel:
    return Static(function, guarded=False, dynamic=Dynamic(_any_length))


@_graph
def _update(name: str, number: Tensor, *given: Tensor) -> None:
    result = _UPDATES[name][2](number, *(cast(x, number.dtype) for x in given))
    given[0][...] = cast(result, given[0].dtype)


@_graph
def _lowered(name: str, *given: Any) -> Any:
    return LOWERINGS[name].function(*given)


def _flat(*group: Any, least: int = LARGE) -> list[Tensor] | None:
    """Large, dense floats that are laid out alike, or else None."""
    first = group[0]
    if first.numel() < least or len({(x.device, x.dtype, x.shape, x.stride()) for x in group}) > 1:
        return None
    if not (tensors.is_ours(first) and all(map(tensors.is_plain, group))):
        return None
    arrays = [*map(tensors.borrow, group)]
    if arrays[0].dtype not in dtypes.FLOATS or not tensors.is_dense(arrays[0]._layout):
        return None
    return [x._view(Layout(x.dtype, (x.size,))) for x in arrays]


def _written(*group: Any, least: int = LARGE) -> list[Tensor] | None:
    """The same, if the first is apart from the others."""
    flat = _flat(*group, least=least)
    return None if not flat or any(flat[0]._relation(x) for x in flat[1:]) else flat


def _is_usual(number: Any, bound: float = _GREATEST) -> bool:
    return type(number) in (int, float) and abs(number) < bound


def _foreach(name: str, form: str) -> Kernel:
    aten = overload(f"_foreach_{name}.{form}")
    count = sum(str(x.type) == "List[Tensor]" for x in aten._schema.arguments)
    keyword = _UPDATES[name][1] if count > 1 else None
    bound = 0.5 if name == "lerp_" else _GREATEST  # past which lerp starts from its other end
    # A list has numbers that change with every step, so no replay would serve a small tensor.
    least = 2 if form == "ScalarList" else LARGE

    def kernel(*given: Any, **keywords: Any) -> None:
        lists, (number, *_) = given[:count], (*given[count:], *keywords.values(), 1)
        numbers = number if form == "ScalarList" else [number] * len(lists[0])
        is_even = all(len(each) == len(numbers) for each in lists)
        if not (is_even and any(x.numel() >= LARGE for x in lists[0])):
            aten._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *given, **keywords)
            return

        @functools.cache
        def uploaded(text: str, dtype: Any, device: Any) -> Tensor:  # text tells -0.0 from 0.0
            return transfer.from_host(Tensor, device, np.array(float(text), dtype))

        for number, *group in zip(numbers, *lists, strict=True):
            if _is_usual(number, bound) and (flat := _written(*group, least=least)):
                _update(name, uploaded(repr(number), working(flat[0].dtype), flat[0].device), *flat)
                torch.autograd.graph.increment_version(group[0])
            elif keyword:
                getattr(torch.Tensor, name)(*group, **{keyword: number})
            else:
                getattr(torch.Tensor, name)(*group, number)

    return kernel


def _gelu_backward(usual: Kernel) -> Kernel:
    def kernel(g: Any, x: Any, *, approximate: str = "none") -> Any:
        if not (approximate in ("none", "tanh") and x.is_contiguous() and (flat := _flat(g, x))):
            return usual(g, x, approximate=approximate)
        Recording.give_up()  # which would launch the parts one by one
        result = _lowered("gelu_backward", *flat, approximate)
        return tensors.adopt(result._view(Layout(result.dtype, tuple(x.shape))))

    return kernel


def _scaling(usual: Kernel) -> Kernel:
    """DistributedDataParallel scales each gradient into its place in a bucket."""

    def kernel(x: Any, factor: Any, *, out: Any) -> Any:
        is_number = torch.is_tensor(factor) and factor.is_cpu and not factor.ndim
        number = factor.item() if is_number else factor
        is_plain = _is_usual(number) and out.dtype == torch.float32
        if is_plain and (flat := _written(out, x, least=1)):
            op.multiply(flat[1], float(number), out=flat[0])
            return out
        return usual(x, factor, out=out)

    return kernel


def improve(kernels: dict[Any, Kernel]) -> None:
    for name, (forms, *_) in _UPDATES.items():
        for form in forms.split():
            kernels[overload(f"_foreach_{name}.{form}")] = _foreach(name, form)
    for name, improved in (("gelu_backward", _gelu_backward), ("mul.out", _scaling)):
        kernels[overload(name)] = improved(kernels[overload(name)])
