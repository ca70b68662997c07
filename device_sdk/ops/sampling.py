"""Sample inputs: the shapes and values that show bugs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from device_sdk import dtypes
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.ops import sample_values

T = TypeVar("T")

#: The extents that each class of sizes draws from.
SIZES: dict[str, Sequence[int]] = {
    "empty": (0,),
    "scalar": (1,),
    "small": (1, 2, 3, 4, 5, 6),
    "prime": (7, 11, 13, 17, 23, 37, 53, 67),
    "tile": (8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129),
    "rank": (2, 3, 2, 1, 2),
    "long": (255, 256, 257, 513, 1023, 1024, 1025, 2049, 4099),
    "large": (32771, 65537, 131075),
    "any": (1,),  # the caller replays the choices with extents of its own
}
#: plain: ordinary magnitudes. wide: every magnitude. special: NaN, infinities, signed zeros,
#: subnormals, ties and integer extremes. stress: what is hard for the op at hand.
VALUES = ("plain", "wide", "special", "stress")
#: Only for sizes of "any". sweep: the dtype's whole range, closely. patterned: sorted, masked,
#: scaled and so on. spiked: a few elements stand out. whole: small whole numbers, none of them 0.
FURTHER_VALUES = ("sweep", "patterned", "spiked", "whole")

_PERIOD = 50_021  # a prime; an array of over three periods repeats, since drawing is slow
_ELEMENTS = 6000  # a shape's further axes stay small once it would pass this


class Sample(NamedTuple):
    operands: Sequence[Any]
    keywords: dict[str, Any] = {}  # noqa: RUF012 - never modified


@dataclass(eq=False)
class Draw:
    """The source of every choice in one sample.

    The choices are recorded in `choices`. Replaying a smaller list gives a smaller sample of the
    same op, which is how a failure is shrunk. Replaying it with other numbers at `extent_places`
    gives the same kind of call in any size.
    """

    seed: Sequence[int]
    sizes: str
    values: str
    turn: int = 0
    replay: Sequence[int] | None = None
    rank: int | None = None  # in place of the class's own
    usual: bool = False  # the last axis is chosen, and no flag
    signalling: bool = False  # whether a sweep has signalling NaNs

    def __post_init__(self) -> None:
        self.choices: list[int] = []
        self.extent_places: list[int] = []  # which of the choices are extents
        self.batch_places: list[int] = []  # and which of those belong to a batch
        self.option_counts: dict[int, int] = {}  # of the choices among options, by their place
        self.rng = np.random.default_rng(self.seed)
        self._choosing = np.random.default_rng([*self.seed, 1])

    @property
    def is_free(self) -> bool:
        """Whether the caller sets the extents. A sampler then caps none, and tries rare options."""
        return self.sizes == "any"

    def _record_extent(self, proposal: int, low: int) -> int:
        self.extent_places.append(len(self.choices))
        return self._record(proposal, max(low, int(self.is_free)))

    def _record(self, proposal: int, low: int, high: int | None = None) -> int:
        if self.replay is not None:
            position = len(self.choices)
            proposal = self.replay[position] if position < len(self.replay) else low
        proposal = max(low, proposal if high is None else min(proposal, high))
        self.choices.append(proposal)
        return proposal

    def _any(self, options: Sequence[int]) -> int:
        return options[int(self._choosing.integers(len(options)))]

    def choice(self, options: Sequence[T], rare: Sequence[T] = ()) -> T:
        """One of `options`; the first is the simplest. A free draw may take a `rare` one."""
        options = (*options, *rare) if self.is_free else options
        self.option_counts[len(self.choices)] = len(options)
        return options[self._record(self._any(range(len(options))), 0, len(options) - 1)]

    def extent(self, options: Sequence[int]) -> int:
        """An extent that is one of `options`, unless the draw is free."""
        return self._record_extent(1, 1) if self.is_free else self.choice(options)

    def in_turn(self, options: Sequence[T]) -> T:
        """Successive samples of an op take successive options, so that none is missed."""
        return options[self.turn % len(options)]

    def flag(self) -> bool:
        return self.choice((False, not self.usual))

    def extents(self, count: int, minimum: int = 0, elements: int = _ELEMENTS) -> Shape:
        """`count` extents. One is of the sample's class; the others too, while they fit."""
        proposals: list[int] = []
        for _ in range(count):
            extent = self._any(SIZES[self.sizes])
            too_many = math.prod(proposals) * extent > elements
            if proposals and (too_many or (extent == 0 and self._any(range(4)))):
                extent = self._any((1, 2, 3, 5) if self.sizes != "large" else (1, 2))
            proposals.append(extent)
        self._choosing.shuffle(proposals)
        return tuple(self._record_extent(extent, minimum) for extent in proposals)

    def shape(self, min_rank: int = 0, minimum: int = 0) -> Shape:
        ranks = {"scalar": (0,), "rank": (5, 6, 7, 8), "large": (1, 2)}.get(self.sizes, (1, 2, 3))
        return self.extents(self._record(self.rank or self._any(ranks), min_rank), minimum)

    def batch(self) -> Shape:
        """The leading axes of a stack of matrices."""
        ranks = {"scalar": (0,), "rank": (3, 4), "large": (0,)}.get(self.sizes, (0, 0, 1, 2))
        rank = self._record(self.rank - 2 if self.rank else self._any(ranks), 0)
        self.batch_places += range(len(self.choices), len(self.choices) + rank)
        return tuple(self._record_extent(self._any((1, 2, 2, 3)), 1) for _ in range(rank))

    def axis(self, shape: Shape) -> int:
        """Any axis, the last most often. Hard values go along the longest."""
        if self.values == "stress" and self.sizes in ("long", "large"):
            return shape.index(max(shape))
        last = len(shape) - 1
        return self.choice((last,) if self.usual else (last, *range(len(shape))))

    def lines(self) -> tuple[Shape, int]:
        """A shape, and an axis along which to search. A lane that is lost shows only in a line
        whose extreme it holds, so stress samples have many lines."""
        shape = self.shape(1)
        if self.values == "stress" and not self.is_free:
            lines = _ELEMENTS * 8 // max(math.prod(shape), 1)
            shape = (self._record(min(lines, 64), 1), *shape)
        return shape, self.axis(shape)

    def array(self, shape: Shape, dtype: DType, *, tame: bool = False) -> HostArray:
        """Values of the sample's class. Tame ones never overflow when they are accumulated."""
        size = math.prod(shape)
        if self.is_free and size > 3 * _PERIOD and self.values != "patterned":
            values = np.resize(self._values((_PERIOD,), dtype, tame), shape)
        else:
            values = self._values(shape, dtype, tame)
        is_spiked = self.values == "spiked" and dtype in dtypes.REAL
        return sample_values.spiked(self.rng, values) if is_spiked else values

    def _values(self, shape: Shape, dtype: DType, tame: bool) -> HostArray:
        if self.values == "sweep" and dtype in dtypes.REAL_NUMBERS and not tame:
            return sample_values.sweep(self.rng, shape, dtype, signalling=self.signalling)
        if dtype in dtypes.FLOATS and self.values == "patterned":
            return dtypes.convert(sample_values.patterned(self.rng, shape, dtype, tame=tame), dtype)
        if dtype in dtypes.FLOATS and self.values == "whole":
            return np.asarray(self.rng.choice((-3.0, -2.0, -1.0, 1.0, 2.0, 3.0), shape), dtype)
        if dtype == dtypes.bool_:
            return np.asarray(self.rng.random(shape) < self.rng.choice((0.5, 0.02, 0.98)))
        if dtype in dtypes.INTEGERS:
            return self._integers(shape, dtype)
        if dtype in dtypes.COMPLEX:
            parts = self.rng.standard_normal((2, *shape))
            return np.asarray(parts[0] + 1j * parts[1], dtype)
        info = dtypes.finfo(dtype)
        values = np.asarray(self.rng.standard_normal(shape))
        if self.values == "wide":
            low, high = (-6, 3) if tame else (info.minexp - info.nmant, info.maxexp - 3)
            values = values * np.exp2(self.rng.uniform(low, high, shape))
        elif self.values == "stress":
            values = values + 3 if tame else values * self.rng.choice((4, 12, 45, 350), shape)
        elif self.values == "special":
            tiny, largest = float(info.tiny), float(info.max)
            special = [np.nan, np.inf, 0.0, 1.0]
            if not tame:
                special += [tiny, tiny / 4, float(info.smallest_subnormal), largest, largest / 2]
                special += [0.5, 1.5, 2.5, 2.0, 3.0, 10.5, 0.5 - float(info.eps) / 4, 1e-7]
                special += [2.0**info.nmant + 1, math.log(largest) - 0.1, math.log(tiny) - 2]
            # Few enough in a tame array that some rows stay free of them.
            share = min(0.3, 3 / max(values.size, 1)) if tame else 0.7
            picked = self.rng.choice(special, shape) * self.rng.choice((-1, 1), shape)
            values = np.where(self.rng.random(shape) < share, picked, values)
        return dtypes.convert(np.asarray(values), dtype)

    def _integers(self, shape: Shape, dtype: DType) -> HostArray:
        info = np.iinfo(dtype)
        low, high = max(info.min, -9), 9
        if self.values in ("wide", "stress"):
            low, high = info.min, info.max
        values = self.rng.integers(low, high, shape, dtype, endpoint=True)
        if self.values == "wide":
            values = values >> self.rng.integers(0, info.bits, shape, dtype)
        elif self.values == "special":
            special = [info.min, info.min + 1, info.max, info.max - 1, 0, 1, -1, 2]
            special += [info.bits - 1, info.bits, 2**24 + 1, -(2**24) - 1, 2**32, 2**53 + 1]
            fitting = np.array([n for n in special if info.min <= n <= info.max], dtype)
            values = np.where(self.rng.random(shape) < 0.8, self.rng.choice(fitting, shape), values)
        return np.asarray(values, dtype)

    def indices(self, shape: Shape, extent: int) -> HostArray:
        """Positions along an axis, with duplicates and negative ones."""
        dtype = self.choice((dtypes.int64, dtypes.int32))
        if self.is_free:
            return sample_values.positions(self.rng, shape, extent).astype(dtype)
        return np.asarray(self.rng.integers(-extent, max(extent, 1), shape), dtype)

    def distinct(self, shape: Shape, axis: int, extent: int) -> HostArray:
        """Positions from 0 up to `extent`, of which none comes twice along the axis."""
        count, rest = shape[axis], (*shape[:axis], *shape[axis + 1 :])
        if not self.is_free:
            keys = self.rng.random((*rest[:axis], extent, *rest[axis:]))
            return np.argsort(keys, axis).take(range(count), axis)
        step = extent // count  # one from each stretch of that length, counting from the end
        starts = np.arange(count) * step + self.rng.integers(step, size=(*rest, count))
        starts[..., 0] = self.rng.integers(min(step, 2), size=rest)
        order = (
            starts[..., ::-1] if self.rng.random() < 0.25 else self.rng.permuted(starts, axis=-1)
        )
        return np.moveaxis(extent - 1 - order, -1, axis)
