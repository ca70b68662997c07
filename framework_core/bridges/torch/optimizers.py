"""The kernels of the optimisers with `fused=True`.

Each parameter's update is one graph, which a plugin's compiler can make one pass over memory. The
hyperparameters are tensors in it, so that a schedule compiles nothing, and a step that
`GradScaler` skips is decided on the device, so that nothing waits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from device_sdk.host import Layout, transfer
from framework_core.bridges.torch import arguments, tensors
from framework_core.core.formula import reshaped
from framework_core.core.tensor import Tensor, op
from framework_core.graph.dynamic import Dynamic
from framework_core.graph.static import Static
from framework_core.lowering.basics import cast, working

#: From the switches, the numbers, the step's count, and the parameter, its gradient and its state,
#: the new parameter and state.
Rule = Callable[..., list[Tensor]]


def _adam(switches: Any, numbers: Any, step: Any, value: Any, grad: Any, *state: Any) -> Any:
    decays, is_decoupled = switches
    rate, decay, epsilon, share1, share2, log1, log2 = numbers
    first, second, *peak = state
    if decays and is_decoupled:
        value = value * (1 - rate * decay)
    elif decays:
        grad = grad + value * decay
    first = first + (grad - first) * share1
    second = second * (1 - share2) + grad * share2 * grad
    peak = [op.maximum(x, second) for x in peak]
    # 1 - beta ** step would lose most of its digits in float32.
    bias1, bias2 = (-op.expm1(step * log) for log in (log1, log2))
    deviation = op.sqrt(peak[0] if peak else second) * op.rsqrt(bias2) + epsilon
    return [value - first * (rate / bias1) / deviation, first, second, *peak]


def _sgd(switches: Any, numbers: Any, _: Any, value: Any, grad: Any, *state: Any) -> Any:
    decays, nesterov, is_first = switches
    rate, decay, momentum, share = numbers
    if decays:
        grad = grad + value * decay
    velocity = [grad if is_first else x * momentum + grad * share for x in state]
    if velocity:
        grad = grad + velocity[0] * momentum if nesterov else velocity[0]
    return [value - grad * rate, *velocity]


def _adagrad(switches: Any, numbers: Any, step: Any, value: Any, grad: Any, total: Any) -> Any:
    rate, decay, rate_decay, epsilon = numbers
    if switches[0]:
        grad = grad + value * decay
    total = total + grad * grad
    return [
        value - grad * (rate / (1 + (step - 1) * rate_decay)) / (op.sqrt(total) + epsilon),
        total,
    ]


def _update(
    rule: Rule,
    switches: tuple[bool, ...],
    maximize: bool,
    numbers: Tensor,
    step: Tensor | None,
    scale: Tensor | None,
    skip: Tensor | None,
    *given: Tensor,
) -> None:
    """`given` has the parameter, its gradient and its state."""
    dtype = numbers.dtype
    value, grad, *state = (cast(x, dtype) for x in given)
    if scale is not None:
        grad = grad / cast(scale, dtype)
    signed = -grad if maximize else grad
    value, *state = rule(switches, list(numbers), cast(step, dtype), value, signed, *state)
    for position, (new, old) in enumerate(zip((value, grad, *state), given, strict=True)):
        if position != 1 or scale is not None:
            new = cast(new, old.dtype)
            old[...] = new if skip is None else op.where(skip == 1, old, new)


def _any_length(given: Sequence[Any], _: Any) -> list[dict[int, str]]:
    marks: list[dict[int, str]] = [{}] * (len(given[1]) + 6)
    return marks + [{0: "length"}] * len(given[7:])


_update_flat = Static(_update, guarded=False, dynamic=Dynamic(_any_length))


def _borrowed(x: Any, device: Any) -> Tensor:
    if x.device != device:
        raise arguments.mixed(device, x.device)
    return tensors.borrow(x)


def _number(x: Any, device: Any) -> Tensor | None:
    return None if x is None else reshaped(tensors.borrow(x.to(device)), ())


def _apply(
    rule: Rule,
    switches: tuple[bool, ...],
    numbers: Sequence[Any],
    lists: Sequence[Sequence[Any]],
    steps: Sequence[Any] | None,
    *,
    maximize: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    """The first of `numbers` is the learning rate, which may be a tensor."""
    if len({len(each) for each in (*lists, lists[0] if steps is None else steps)}) > 1:
        raise RuntimeError("a fused optimiser's lists of tensors differ in length")
    uploaded: dict[Any, Any] = {}
    for position, group in enumerate(zip(*lists, strict=True)):
        device, first = group[0].device, group[0]
        if any(x.shape != first.shape or not x.is_floating_point() for x in group):
            raise RuntimeError("a fused optimiser takes floats, all in their parameter's shape")
        given = [_borrowed(x, device) for x in group]
        if (place := (device, working(given[0].dtype))) not in uploaded:
            scaling = _number(grad_scale, device), _number(found_inf, device)
            uploaded[place] = _uploaded(numbers, device, place[1]), scaling
        constants, scaling = uploaded[place]
        step = _number(steps[position], device) if steps else None
        update: Callable[..., None] = _update
        layout = given[0]._layout
        if tensors.is_dense(layout) and all(x._layout.strides == layout.strides for x in given):
            given, update = [x._view(Layout(x.dtype, (x.size,))) for x in given], _update_flat
        update(rule, switches, maximize, constants, step, *scaling, *given)


def _uploaded(numbers: Sequence[Any], device: Any, dtype: Any) -> Tensor:
    rate, *rest = numbers
    is_there = torch.is_tensor(rate) and not rate.is_cpu
    values = np.array([0 if is_there else float(rate), *rest], dtype)
    result = transfer.from_host(Tensor, tensors.devices[device.index], values)
    if is_there:
        result[0] = cast(_number(rate, device), dtype)
    return result


def _fused_adam(is_decoupled: bool) -> Callable[..., None]:
    def kernel(
        *lists: Any,
        lr: Any,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        **rest: Any,
    ) -> None:
        logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
        numbers = lr, weight_decay, eps, 1 - beta1, 1 - beta2, *logs
        switches = bool(weight_decay), is_decoupled
        _apply(_adam, switches, numbers, lists[: 4 + amsgrad], lists[5], **rest)

    return kernel


def _fused_sgd(
    *lists: Any,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **rest: Any,
) -> None:
    if is_first_step and rest.get("found_inf") is not None:
        for velocity in lists[2]:  # which was never written, and a skipped step would keep
            velocity.zero_()
    switches = bool(weight_decay), nesterov, is_first_step
    numbers = lr, weight_decay, momentum, 1 - dampening
    _apply(_sgd, switches, numbers, lists[: 3 if momentum else 2], None, **rest)


def _fused_adagrad(
    *lists: Any, lr: Any, lr_decay: float, weight_decay: float, eps: float, **rest: Any
) -> None:
    numbers = lr, weight_decay, lr_decay, eps
    _apply(_adagrad, (bool(weight_decay),), numbers, lists[:3], lists[3], **rest)


KERNELS: dict[str, Callable[..., None]] = {
    f"_fused_{name}_{form}": kernel
    for name, kernel in (
        ("adam", _fused_adam(False)),
        ("adamw", _fused_adam(True)),
        ("sgd", _fused_sgd),
        ("adagrad", _fused_adagrad),
    )
    for form in ("", ".tensor_lr")
}
