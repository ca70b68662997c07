"""The part of a tensor that autograd sees.

A tensor that needs gradients has a `_tracker`: a `Leaf`, or the node of the op that made it. Views
share the tracker of their base, so taking one costs nothing, and a write through one reaches all.
"""

import enum
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from device_sdk.host import (
    Array,
    Device,
    DTypeError,
    Error,
    InvalidArgumentError,
    dtypes,
    transfer,
    views,
)
from device_sdk.host.interception import RECORDING, current_tracer, intercepting, interception_flags
from framework_core.core import hooks


class AutogradError(Error, RuntimeError):
    """The gradient that was asked for cannot be computed correctly."""


@contextmanager
def no_grad() -> Iterator[None]:
    """Within this block or decorated function, this thread records nothing for `backward`."""
    with intercepting(RECORDING, 0):
        yield


class Scaling(enum.Enum):
    """How far a loss scaler has got with a gradient."""

    SCALED = enum.auto()  # as `backward` left it
    UNSCALED = enum.auto()
    SPENT = enum.auto()  # unscaled, and a step has used it


class Leaf:
    """Where the gradient of a tensor that the user marked accumulates."""

    __slots__ = ("fit", "is_replaced", "lock", "stored", "stored_scaling")

    def __init__(self) -> None:
        self.stored: Any = None
        self.stored_scaling = Scaling.SCALED
        self.is_replaced = False  # a module has put another tensor in its place
        self.fit: Callable[[Any], Any] | None = None  # places a sharded leaf's gradient
        self.lock = threading.Lock()  # an op lets other threads run, which may be adding too
        if (tracer := current_tracer()) is not None:
            tracer.new_leaves.add(self)

    def placed(self, gradient: Any) -> Any:
        """A gradient as this leaf keeps it: whole, or sharded as the leaf is."""
        return gradient._whole() if self.fit is None else self.fit(gradient)

    @property
    def grad(self) -> Any:
        """A trace has gradients of its own, so that each run can read and set them again."""
        tracer = current_tracer()
        return self.stored if tracer is None else tracer.gradient(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        if (tracer := current_tracer()) is None:
            self.stored = value
        else:
            tracer.gradients[self] = value

    @property
    def scaling(self) -> Scaling:
        tracer = current_tracer()
        found: Scaling = self.stored_scaling if tracer is None else tracer.scaling(self)
        return found

    @scaling.setter
    def scaling(self, value: Scaling) -> None:
        if (tracer := current_tracer()) is None:
            self.stored_scaling = value
        else:
            tracer.scalings[self] = value


class Variable(Array):
    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded. Setting it makes the tensor a leaf."""
        return self._tracker is not None and self.dtype in dtypes.FLOATS

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if bool(wanted) == self.requires_grad:
            return
        if not wanted:
            if not self.is_leaf:
                raise AutogradError("only a leaf can stop requiring gradients; use detach()")
            self._tracker = None
            return
        if self.dtype not in dtypes.FLOATS:
            raise DTypeError(f"only real floats have gradients, not {views.describe(self._layout)}")
        if views.may_overlap_itself(self._layout):
            raise InvalidArgumentError("a view that repeats elements cannot be a leaf; copy it")
        hooks.load_autograd()
        self._tracker = Leaf()

    @property
    def is_leaf(self) -> bool:
        """Whether `requires_grad` was set on this very tensor, so that `backward` fills `grad`."""
        return self._base is None and type(self._tracker) is Leaf

    @property
    def grad(self) -> Self | None:
        """The sum of a leaf's gradients so far, or None."""
        return self._tracker.grad if self.is_leaf else None

    @grad.setter
    def grad(self, value: Self | None) -> None:
        if not self.is_leaf:
            if value is None:
                return
            raise AutogradError("only a tensor on which requires_grad was set holds a gradient")
        leaf = self._tracker
        leaf.grad = None if value is None else self._checked_gradient(value)
        # Between `unscale` and the step, a new tensor is the old one clipped or the like.
        if value is None or leaf.scaling is Scaling.SPENT:
            leaf.scaling = Scaling.SCALED

    def _checked_gradient(self, value: Self) -> Self:
        if not isinstance(value, Variable):
            raise DTypeError(f"a gradient must be a tensor, not {type(value).__name__}")
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            given, own = (f"{views.describe(x._layout)} on {x.device}" for x in (value, self))
            raise InvalidArgumentError(f"{given} cannot be the gradient of {own}")
        return value._alias()

    def detach(self) -> Self:
        """A tensor with the same memory, through which no gradient flows."""
        return self._alias()

    def backward(self, gradient: Self | None = None, *, retain_graph: bool = False) -> None:
        """Adds this tensor's gradient to `grad` of every leaf that it was computed from.

        `gradient` weights the elements, and may be left out if there is only one. The tensors
        that the graph saved are freed, unless `retain_graph` keeps them for another call.
        """
        if not self.requires_grad:
            raise AutogradError("no tensor that requires gradients was recorded on the way here")
        if gradient is None and self.size != 1:
            raise AutogradError(f"backward of {views.describe(self._layout)} needs a gradient")
        seed = None if gradient is None else self._checked_gradient(gradient)
        hooks.backward(self, seed, retain_graph)

    def _moved(self, device: Device) -> Self:
        """A copy on another device, from which gradients come back."""
        result = transfer.to_device(self, device)
        if self.requires_grad and interception_flags() & RECORDING:
            result._tracker = hooks.record_move(self, result)
        return result
