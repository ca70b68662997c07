"""Mixed precision: autocast, and the loss scaling that float16 needs."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from device_sdk.host import DType, DTypeError, InvalidArgumentError, dtypes
from device_sdk.host.interception import EVERY_OP, intercepting
from device_sdk.host.ops import CATALOGUE
from framework_core.autograd import record
from framework_core.core.formula import widened
from framework_core.core.per_call import changing, per_call
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import Scaling
from framework_core.io.state import Stateful
from framework_core.optim import Optimizer

__all__ = ["LossScaler", "autocast"]

_ELIGIBLE = frozenset((*dtypes.HALVES, dtypes.float32))


def _cast_and_run(
    half: DType, run: record.Run, name: str, operands: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    if name in CATALOGUE and CATALOGUE[name].precision and keywords.get("out") is None:
        dtype = half if CATALOGUE[name].precision == "half" else dtypes.float32
        operands = [
            run("cast", (x,), {"dtype": dtype})
            if isinstance(x, Tensor) and x.dtype in _ELIGIBLE and x.dtype != dtype
            else x
            for x in operands
        ]
    return run(name, operands, keywords)


@contextmanager
def autocast(dtype: Any = dtypes.float16) -> Iterator[None]:
    """Runs this thread's products and convolutions in `dtype`, and fragile ops in float32.

    None turns it off. float64 operands and ops that write in place are left alone.
    """
    half = None if dtype is None else dtypes.as_dtype(dtype)
    if half is not None and half not in dtypes.HALVES:
        raise DTypeError(f"autocast takes float16, bfloat16 or None, not {half}")
    previous = record.thread.mode
    record.thread.mode = None if half is None else functools.partial(_cast_and_run, half)
    try:
        with intercepting(EVERY_OP, 0 if half is None else EVERY_OP):
            yield
    finally:
        record.thread.mode = previous


class LossScaler(Stateful):
    """Keeps small gradients from vanishing in float16.

    A step whose gradients are not finite is skipped and halves `factor`, down to 1. After
    `growth_interval` good steps in a row it doubles.
    """

    _NUMBERS: ClassVar = {"factor": "float64", "good_steps": "int64"}
    _RANGES: ClassVar = {"factor": (math.ulp(0), math.inf), "good_steps": (0, 2**62)}

    def __init__(self, factor: float = 2.0**16, *, growth_interval: int = 2000) -> None:
        if not 1 <= factor < math.inf or growth_interval < 1:
            raise InvalidArgumentError("factor and growth_interval must be finite and at least 1")
        self.factor, self.good_steps = float(factor), 0
        self._growth_interval = growth_interval
        # The factor of the latest loss. One optimiser's step may change `factor` before another's.
        self._applied: float | None = None

    def _apply(self) -> float:
        self._applied = self.factor
        return self.factor

    def _inverse(self) -> float:
        return 1 / (self._applied or self.factor)

    def scale(self, loss: Tensor) -> Tensor:
        """The tensor to call `backward` on."""
        result: Tensor = widened(loss) * changing(self, float, self._apply)
        return result

    def unscale(self, optimizer: Optimizer) -> None:
        """Gives gradients their true size ahead of `step`, so that they can be clipped."""
        inverse = per_call(float, self._inverse)
        for x in optimizer.parameters.values():
            if (grad := x.grad) is None or x._tracker.scaling is not Scaling.SCALED:
                continue
            x._tracker.scaling = Scaling.UNSCALED
            if grad.dtype in dtypes.HALVES:  # which may not hold the factor's inverse
                grad[...] = widened(grad) * inverse
            else:
                grad *= inverse

    def step(self, *optimizers: Optimizer) -> bool:
        """Steps every optimiser, or none, and says which. It waits for the gradients."""
        if not optimizers:
            raise InvalidArgumentError("step needs an optimiser")
        totals: dict[Any, Tensor] = {}
        for optimizer in optimizers:
            self.unscale(optimizer)
            for x in optimizer.parameters.values():
                if (grad := x.grad) is not None:
                    x._tracker.scaling = Scaling.SPENT
                    totals[grad.device] = ops.sum(widened(grad)) + totals.get(grad.device, 0.0)
        if not all(math.isfinite(total.item()) for total in totals.values()):
            self.factor, self.good_steps = max(self.factor / 2, 1.0), 0
            return False
        for optimizer in optimizers:
            optimizer.step()
        self.good_steps += 1
        if self.good_steps >= self._growth_interval:
            self.factor, self.good_steps = min(self.factor * 2, 2.0**126), 0
        return True
