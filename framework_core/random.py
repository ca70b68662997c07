"""Counter-based random numbers: one seed gives the same bits on every device."""

import math
import secrets
import threading
from typing import Any, ClassVar

from device_sdk.host import (
    DType,
    DTypeError,
    InvalidArgumentError,
    Layout,
    Shape,
    dtypes,
    get_device,
    views,
)
from framework_core.core.arguments import DeviceLike, ShapeLike
from framework_core.core.per_call import changing
from framework_core.core.tensor import Tensor, ops
from framework_core.io.state import Stateful
from framework_core.lowering.basics import cast
from framework_core.lowering.random import check_probability, chosen

__all__ = ["Generator", "bernoulli", "default_generator", "normal", "seed", "uniform"]

_lock = threading.Lock()


def checked_seed(value: int | None) -> int:
    value = secrets.randbits(64) if value is None else views.as_int(value, "a seed")
    if not 0 <= value < 2**64:
        raise InvalidArgumentError(f"a seed must be at least 0 and below 2^64, not {value}")
    return value


class Generator(Stateful):
    """A Philox key and how far its sequence has been used. Without a seed the system picks one."""

    _NUMBERS: ClassVar = {"key": "uint64", "counter": "uint64"}

    def __init__(self, seed: int | None = None) -> None:
        self.key = self.counter = 0
        changing(self, int, self._restart, seed)

    def _restart(self, seed: int | None) -> int:
        key = checked_seed(seed)
        with _lock:
            self.key, self.counter = key, 0
        return key

    def _take(self, blocks: int) -> int:
        """The key and the counter, as one number."""
        with _lock:
            both = self.key << 64 | self.counter
            self.counter = (self.counter + blocks) % 2**64
        return both

    def _reserve(self, blocks: int) -> tuple[int, int]:
        """The key, and the first counter of this many blocks of four values."""
        both = changing(self, int, self._take, blocks)
        return both // 2**64, both % 2**64

    def bits(self, shape: ShapeLike, *, device: DeviceLike = None) -> Tensor:
        """The next uint32 values. Each call starts a new block of four."""
        layout, device = Layout(dtypes.uint32, views.as_shape(shape)), get_device(device)
        key, first = self._reserve((layout.size + 3) // 4)
        flat: Tensor = ops.random_bits(key, first, length=layout.size, device=device)
        return flat._view(layout)


#: What initialisers, dropout and these functions draw from, unless they are given another.
default_generator = Generator()


def seed(value: int) -> None:
    """Restarts the default generator."""
    changing(default_generator, int, default_generator._restart, value)


def _float_type(dtype: Any) -> DType:
    result = dtypes.as_dtype(dtype)
    if result not in dtypes.FLOATS:
        raise DTypeError(f"random reals need a float dtype, not {result}")
    return result


def _fractions(shape: Shape, dtype: DType, device: Any, generator: Generator | None) -> Any:
    """Every step is exact, so the device's rounding has no say."""
    source, digits = generator or default_generator, int(dtypes.finfo(dtype).nmant) + 1
    if dtype == dtypes.float64:
        high, low = ops.cast(source.bits((2, *shape), device=device), dtype=dtypes.uint64)
        return ops.cast((high << 21) | (low >> 11), dtype=dtype) * 2.0**-digits
    return ops.cast(source.bits(shape, device=device) >> (32 - digits), dtype=dtype) * 2.0**-digits


def uniform(
    shape: ShapeLike,
    *,
    dtype: Any = dtypes.float32,
    device: DeviceLike = None,
    generator: Generator | None = None,
) -> Tensor:
    """Values in [0, 1), which are the same on every device."""
    result: Tensor = _fractions(views.as_shape(shape), _float_type(dtype), device, generator)
    return result


def normal(
    shape: ShapeLike,
    *,
    dtype: Any = dtypes.float32,
    device: DeviceLike = None,
    generator: Generator | None = None,
) -> Tensor:
    """Standard normal values, by Box and Muller. Devices differ as their log and cos do."""
    dtype = _float_type(dtype)
    working = dtypes.float32 if dtype in dtypes.HALVES else dtype
    radial, angular = _fractions((2, *views.as_shape(shape)), working, device, generator)
    values: Tensor = ops.sqrt(ops.log1p(-radial) * -2) * ops.cos(angular * math.tau)
    return cast(values, dtype)


def bernoulli(
    shape: ShapeLike,
    probability: float = 0.5,
    *,
    device: DeviceLike = None,
    generator: Generator | None = None,
) -> Tensor:
    """Bools that are true with this probability, and the same on every device."""
    check_probability(probability)
    return chosen((generator or default_generator).bits(shape, device=device), probability)
