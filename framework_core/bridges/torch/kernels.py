"""Eager mode. An op is served by its lowering, else by PyTorch's decomposition, else on the CPU."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from device_sdk.host import DTypeError, InvalidArgumentError
from device_sdk.host.views import may_overlap_itself
from framework_core.bridges.torch import (
    arguments,
    composites,
    decompositions,
    fallback,
    formats,
    large_tensors,
    ops,
    optimizers,
    replays,
    sync_batch_norm,
    tensors,
)
from framework_core.bridges.torch.arguments import has_kernel, overload
from framework_core.bridges.torch.entering import Kernel, entry
from framework_core.bridges.torch.ops.table import Declined, Lowering
from framework_core.core.tensor import Tensor, op

#: Registrations last as long as their library does.
_libraries: list[Any] = []
#: In-place ops that are not named after their functional form.
_IN_PLACE = {"normal_functional": "normal_"}
#: Elementwise ops cast their result to the dtype of `out`, and others do not, except for these.
_CASTING = "cat logsumexp std var"
_NOT_CASTING = """
    abs bitwise_not ceil elu floor frac gelu hardshrink hardsigmoid hardswish hardtanh heaviside
    isneginf isposinf leaky_relu mish nan_to_num neg round sgn sign signbit silu softplus softshrink
    trunc where
"""


class _Thread(threading.local):
    decomposing: frozenset[Any] = frozenset()


_thread = _Thread()


def library(namespace: str) -> Any:
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


class _Operands:
    """Borrows one call's tensors, and sees to it that no result shares their memory."""

    def __init__(self, lowering: Lowering, values: Sequence[Any]) -> None:
        self._lowering, self._blocks = lowering, set[int]()
        flat = (x for value in values for x in (value if type(value) is list else (value,)))
        self._first = next(x for x in flat if isinstance(x, torch.Tensor) and not x.is_cpu)

    def operand(self, x: Any, *, listed: bool = False) -> Any:
        if type(x) is list:
            return [self.operand(item, listed=True) for item in x]
        if not isinstance(x, torch.Tensor):
            return arguments.translated(x)
        first = self._first
        if x.get_device() != first.get_device():
            if not x.is_cpu or (x.ndim and not (listed and self._lowering.takes_cpu_indices)):
                raise arguments.mixed(first.device, x.device)
            if self._lowering.is_pointwise and first.ndim and first.is_floating_point():
                return arguments.translated(x.item())
            x = x.to(first.device)
        if not (self._lowering.takes_complex and x.dtype in tensors.DTYPES):
            arguments.translated(x.dtype)
        if x.ndim > tensors.MAX_RANK:
            raise Declined(f"a tensor has more than {tensors.MAX_RANK} dimensions")
        borrowed = tensors.borrow(x)
        self._blocks.add(borrowed._block)
        return borrowed

    def result(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self.result, x))
        if not isinstance(x, Tensor):
            return x
        if x._block in self._blocks or x._offset or not tensors.is_dense(x._layout):
            x = op.copy(x)
        self._blocks.add(x._block)
        return tensors.adopt(x)


def _decomposed(aten: Any, given: Sequence[Any], keywords: dict[str, Any]) -> Any:
    outer = _thread.decomposing
    _thread.decomposing = outer | {aten}
    try:
        with torch._C._DisableAutocast():
            result = decompositions.table()[aten](*given, **keywords)
    except (NotImplementedError, AssertionError):  # the CPU then serves, or says what is wrong
        return NotImplemented
    finally:
        _thread.decomposing = outer
    taken = {x.untyped_storage()._cdata for x in given if isinstance(x, torch.Tensor)}

    def fresh(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        shared = x.untyped_storage()._cdata in taken or (0 in x.stride() and x.numel() > 1)
        return x.clone() if shared else x

    return tuple(map(fresh, result)) if isinstance(result, tuple) else fresh(result)


def _functional(aten: Any, lowering: Lowering | None) -> Kernel:
    decomposes = aten in decompositions.table()

    def kernel(*given: Any, **keywords: Any) -> Any:
        reason = "PyTorch's decomposition does not cover this call"
        if lowering:
            values = arguments.bound(aten, given, keywords)
            call = _Operands(lowering, values)
            try:
                return call.result(lowering.function(*map(call.operand, values)))
            except Declined as refusal:
                reason = str(refusal)
            except (InvalidArgumentError, DTypeError) as error:
                return fallback.run(aten, given, keywords, str(error), valid=False)
        if decomposes and aten not in _thread.decomposing:
            result = _decomposed(aten, given, keywords)
            if result is not NotImplemented:
                return result
        return fallback.run(aten, given, keywords, reason, valid=False)

    return kernel


def _store(result: Any, target: Any) -> Any:
    if result.device != target.device:
        raise arguments.mixed(result.device, target.device)
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    return tensors.copy(result, target)


def _in_place(functional: Kernel, variant: Any) -> Kernel:
    # PyTorch leaves out arguments that have their defaults, which the functional form may lack.
    defaults = [x.default_value for x in variant._schema.arguments[1:] if not x.kwarg_only]

    def kernel(target: Any, /, *given: Any, **keywords: Any) -> Any:
        result = functional(target, *given, *defaults[len(given) :], **keywords)
        if result.shape != target.shape:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                f"{list(result.shape)}"
            )
        return _store(result, target)

    return kernel


def _writing(lowering: Lowering, variant: Any, through_copy: Kernel) -> Kernel:
    """The lowering's own in-place form, if it has one. What that refuses takes the usual way."""
    if (write := lowering.write) is None:
        return through_copy

    def kernel(target: Any, /, *given: Any, **keywords: Any) -> Any:
        values = arguments.bound(variant, (target, *given), keywords)
        with contextlib.suppress(Declined, InvalidArgumentError, DTypeError):
            x, *rest = map(_Operands(lowering, values).operand, values)
            if not (target.is_cpu or may_overlap_itself(x._layout)):
                write(x, *rest)
                return target
        return through_copy(target, *given, **keywords)

    return kernel


def _resized(target: Any, result: Any) -> Any:
    """An output that has to be resized takes the result's memory format too."""
    if target.shape != result.shape:
        target.resize_(result.shape)
        if not result.is_contiguous() and tensors.reach(result) == result.numel():
            target.as_strided_(result.shape, result.stride())
    return target


def _casts(aten: Any) -> bool:
    name = aten.overloadpacket.__name__
    if torch.Tag.pointwise in aten.tags:
        return name not in _NOT_CASTING.split()
    return name in _CASTING.split()


def _with_outputs(functional: Kernel, variant: Any, *, casts: bool) -> Kernel:
    names = [x.name for x in variant._schema.arguments if x.is_out]
    types_result = any(x.name == "dtype" and x.kwarg_only for x in variant._schema.arguments)
    types_result &= "norm" not in variant.name()  # whose `dtype` does not default to that of `out`

    def kernel(*given: Any, **keywords: Any) -> Any:
        outputs = {name: keywords.pop(name) for name in names}
        targets = list(outputs.values())
        if types_result and keywords.get("dtype") is None:
            keywords["dtype"] = targets[0].dtype
        results = functional(*given, **keywords)
        pairs = list(zip(results if names[1:] else [results], targets, strict=True))
        if not casts and any(x.dtype != y.dtype and x.device == y.device for x, y in pairs):
            reason = "an output has another dtype than its result"
            return fallback.run(variant, given, keywords | outputs, reason, valid=False)
        stored = tuple(_store(result, _resized(target, result)) for result, target in pairs)
        return stored if names[1:] else stored[0]

    return kernel


def _filling(aten: Any, function: Callable[..., Tensor]) -> Kernel:
    """An op with no operand but its output."""

    def kernel(*given: Any, out: Any) -> Any:
        try:
            values = [arguments.translated(x) for x in arguments.bound(aten, given, {})[:-1]]
            dtype, device = arguments.translated(out.dtype), tensors.devices[out.get_device()]
            result = function(*values, dtype, None, device)
        except (Declined, InvalidArgumentError, DTypeError) as error:
            return fallback.run(aten, given, {"out": out}, str(error), valid=False)
        made = tensors.adopt(result)
        return tensors.copy(made, out.resize_(made.shape))

    return kernel


def _inputs(aten: Any) -> list[tuple[str, bool]]:
    return [(str(x.type), x.kwarg_only) for x in aten._schema.arguments if not x.is_out]


def _variants(
    aten: Any, lowering: Lowering | None, functional: Kernel, formatted: Kernel
) -> Iterator[tuple[Any, Kernel]]:
    """The op's in-place and `out=` forms. Those with no CPU kernel are made of other ops."""
    name = aten._schema.name.removeprefix("aten::")
    for packet in (name, _IN_PLACE.get(name, f"{name}_")):
        forms = getattr(torch.ops.aten, packet, None)
        for other in (getattr(forms, which) for which in (forms.overloads() if forms else ())):
            if not other._schema.is_mutable or _inputs(other) != _inputs(aten):
                continue
            if other is not aten and arguments.is_dispatched(other) and has_kernel(other, "CPU"):
                if packet == name:
                    yield other, _with_outputs(formatted, other, casts=_casts(aten))
                else:
                    kernel = _in_place(functional, other)
                    yield other, _writing(lowering, other, kernel) if lowering else kernel


def _kernels() -> dict[Any, Kernel]:
    served: dict[Any, Lowering | None] = {
        aten: None
        for aten in decompositions.table()
        if arguments.is_dispatched(aten)
        and (has_kernel(aten, "CPU") or aten.name() in decompositions.THROUGH_OUT)
        and not (aten.is_view or has_kernel(aten, "CompositeImplicitAutograd"))
    }
    served |= {overload(name): each for name, each in ops.LOWERINGS.items() if each.is_eager}
    kernels: dict[Any, Kernel] = {}
    for aten, lowering in served.items():
        kernel = _functional(aten, lowering)
        is_pointwise = lowering and lowering.is_pointwise
        kernels[aten] = kernel if is_pointwise else formats.keeping(aten, kernel)
        kernels.update(_variants(aten, lowering, kernel, kernels[aten]))
    for name, function in ops.FILLS.items():
        kernels[overload(name)] = _filling(overload(name), function)
    for name, composite in (
        composites.PLAIN | composites.DIFFERENTIABLE | optimizers.KERNELS | sync_batch_norm.KERNELS
    ).items():
        kernels[overload(name)] = composite
    # Its kernel for all devices refuses those that it does not know.
    mode = overload("mode.values")
    kernels[mode] = _with_outputs(kernels[overload("mode")], mode, casts=False)
    kernels[overload("_copy_from")] = tensors.copy
    large_tensors.improve(kernels)
    return kernels


def _unserved(aten: Any, /, *given: Any, **keywords: Any) -> Any:
    return fallback.run(aten, given, keywords, "the bridge does not lower this op")


def _replayed() -> set[Any]:
    """The ops with a lowering, and their in-place forms. `out=` may resize, and so is not one."""
    found = {overload("_copy_from")}
    for name, lowering in ops.LOWERINGS.items():
        packet, _, which = name.partition(".")
        in_place = getattr(getattr(torch.ops.aten, f"{packet}_", None), which or "default", None)
        found |= {overload(name), in_place} if lowering.is_eager else set()
    return found


def install() -> None:
    aten = library("aten")
    replays.install()
    replayed = _replayed()
    for each, kernel in _kernels().items():
        aten.impl(each, entry(kernel), replays.KEY if each in replayed else "PrivateUse1")
        if each in replayed:
            torch.ops.device_sdk.replay(each.name())
    for name, composite in composites.DIFFERENTIABLE.items():
        aten.impl(name, entry(composite), "AutogradPrivateUse1")
    for key in ("Conjugate", "Negative"):  # which would resolve their flags by a copy, for ever
        aten.impl("_copy_from", torch.library.fallthrough_kernel, key)
    library("_").fallback(entry(_unserved), "PrivateUse1")
