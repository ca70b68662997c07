"""The values of probes' inputs, chosen to tell a wrong rewrite from a right one.

A graph is launched with ordinary values, with hard ones, and with small multiples of a quarter.
Sums and products of those are exact, so they make ties, and show the smallest slip.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.conformance.harness.graph_terms import Term
from device_sdk.dtypes import DType, HostArray, Shape
from device_sdk.ops.sampling import Draw

PLAIN, HARD, EXACT = TURNS = range(3)
#: Which hard values a probe can be judged on. "any": all, since its ops are elementwise. "exact":
#: those on which it makes no difference if constants are combined first. "rows": those that leave
#: some rows of a product or a reduction finite. "tame": none.
Style = Literal["any", "exact", "rows", "tame"]
#: How a number reaches the compiler: as one constant element, as a whole constant tensor, as one
#: in which a single element is another, or as a host scalar that is another at the next launch.
Numbers = Literal["splat", "full", "nearly", "scalar"]
_POOL = 4096


@dataclass(frozen=True, eq=False)
class Given:
    """A leaf's values as an op's own samples have them, for each turn."""

    arrays: Sequence[HostArray]
    constant: bool = False

    @property
    def term(self) -> Term:
        return Term("given", (), (("given", self),))


class Leaf(NamedTuple):
    term: Term
    dtype: DType
    shape: Shape
    constant: bool
    extent: int = 0  # of the axis that an index points into
    numbers: Numbers = "splat"


def number(name: str, dtype: DType) -> HostArray | None:
    """None if the dtype has no such number. A negative one wraps around."""
    if dtype == dtypes.bool_:
        return np.array(name == "1") if name in ("0", "1") else None
    info = dtypes.finfo(dtype) if dtype in dtypes.FLOATS else np.iinfo(dtype)
    named = {"highest": info.max, "lowest": info.min, "bits": info.bits, "top_bit": info.bits - 1}
    if name in named:
        return np.array(named[name], dtype)
    if dtype in dtypes.FLOATS:
        return dtypes.convert(np.array(float(name)), dtype)
    whole = name.removeprefix("-").isdigit() and abs(int(name)) <= info.max
    return np.array(int(name)).astype(dtype) if whole else None


def _changed(x: HostArray, share: float) -> HostArray:
    """With another element so far along."""
    x, place = x.copy(), int(share * (x.size - 1))
    if x.size:
        x.flat[place] = not x.flat[place] if x.dtype == bool else 5 + (x.flat[place] == 5)
    return x


def _eye(x: HostArray) -> HostArray:
    rows, columns = (1, 1, *x.shape)[-2:]
    return np.asarray(np.broadcast_to(np.eye(rows, columns) > 0, (1, 1, *x.shape))[0, 0])


def _ordinary(x: HostArray) -> HostArray:
    return np.where(np.abs(wide := dtypes.widen(x)) < 4, wide, 1)


def _ramp(x: HostArray) -> HostArray:
    return np.arange(x.size).reshape(x.shape)


#: What a leaf's suffix makes of the values that it has without.
_CONTENTS: dict[str, Callable[[HostArray], Any]] = {
    "first": lambda x: _changed(x, 0),
    "middle": lambda x: _changed(x, 0.6180339),
    "last": lambda x: _changed(x, 1),
    "close": lambda x: dtypes.widen(x) * (1 + 2.0**-18),
    "tiny": lambda x: _ordinary(x) * 2.0**-30,
    "small": lambda x: dtypes.widen(x) * 2.0**-16,
    "large": lambda x: _ordinary(x) * 2.0**20,
    "level": lambda x: 3 + _ordinary(x) * 2.0**-17,
    "like_rows": lambda x: _changed(np.broadcast_to(x[:1], x.shape), 0.97),
    "reordered": lambda x: x.reshape(-1)[::-1].reshape(x.shape),
    "negated": lambda x: ~x if x.dtype == bool else -x,
    "positive": lambda x: np.abs(dtypes.widen(x)) + 0.25,
    "whole": lambda x: np.round(_ordinary(x) * 2),
    "sparse": lambda x: np.where(_ramp(x) % 7 == 3, x, np.zeros_like(x)),
    "ramp": _ramp,
    "zeros": np.zeros_like,
    "ones": np.ones_like,
    "nearly_ones": lambda x: _changed(np.ones_like(x), 0.6180339),
    "identity": _eye,
    "nearly_identity": lambda x: _changed(_eye(x).astype(x.dtype), 0.97),
    "permutation": lambda x: np.roll(_eye(x), 1, -1),
    "diagonal": lambda x: np.where(_eye(x), x, np.zeros_like(x)),
    "triangle": lambda x: np.cumsum(_eye(x)[..., ::-1], -1)[..., ::-1] > 0,
}


@functools.cache
def _pool(dtype: DType, name: str) -> HostArray:
    """Values of one class, to choose from."""
    rng = np.random.default_rng(0)

    def drawn(values: str, count: int) -> HostArray:
        return Draw([0], "small", values).array((count,), dtype)

    if dtype == dtypes.bool_:
        return np.array([False, True])
    if dtype in dtypes.INTEGERS:
        classes = {"hard": ("special", "special", "wide", "stress", "plain")}.get(name, ["plain"])
        return np.concatenate([drawn(values, _POOL) for values in classes])
    grid = rng.integers(-12, 13, _POOL) / 4
    common = np.resize([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.0], _POOL // 2)
    reach = min(30, dtypes.finfo(dtype).maxexp - 4)
    scaled = rng.standard_normal(_POOL) * np.exp2(rng.uniform(-reach, reach, _POOL))
    hard = [drawn(values, _POOL // 2) for values in ("special", "wide", "stress")]
    parts = {
        "plain": [drawn("plain", _POOL)],
        "grid": [grid],
        "positive": [np.abs(grid) + 0.25],
        "hard": [common, common[: _POOL // 4], grid[: _POOL // 4], scaled, *hard],
        "hard grid": [common, grid * np.exp2(rng.integers(0, 6, _POOL))],
    }
    return np.concatenate([dtypes.convert(x, dtype) for x in parts[name]])


_POOLS: dict[Style, Sequence[str]] = {
    "any": ("plain", "hard", "grid"),
    "exact": ("grid", "hard grid", "grid"),
    "rows": ("plain", "plain", "positive"),
    "tame": ("plain", "grid", "positive"),
}


class Values:
    """Draws each leaf's values once. Leaves of different banks are different inputs."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._drawn: dict[Any, HostArray] = {}

    def of(self, leaf: Leaf, style: Style, bank: int, turn: int) -> HostArray:
        key = (leaf, style, bank, -1 if leaf.constant else turn)
        if key not in self._drawn:
            self._drawn[key] = dtypes.convert(np.asarray(self._draw(*key)), leaf.dtype)
        return self._drawn[key]

    def _pick(self, dtype: DType, pool: str, shape: Shape) -> HostArray:
        values = _pool(dtype, pool)
        return np.asarray(values[self._rng.integers(values.size, size=shape, dtype=np.uint16)])

    def _draw(self, leaf: Leaf, style: Style, bank: int, turn: int) -> Any:
        """`turn` is -1 for a constant."""
        name, dtype, shape = leaf.term.name, leaf.dtype, leaf.shape
        if given := leaf.term.given:
            return given.arrays[turn]
        if not leaf.term.kind:
            if turn > PLAIN:
                return self._pick(dtype, "grid", shape)
            same = np.broadcast_to(np.asarray(number(name, dtype)), shape)
            return _changed(same, self._rng.uniform(0.3, 1)) if leaf.numbers == "nearly" else same
        plain, _, contents = name.partition("_")
        if contents:
            usual = self.of(leaf._replace(term=Term(plain)), style, bank, turn)
            values = np.asarray(_CONTENTS[contents](usual))
            return values % leaf.extent if leaf.extent else values
        if leaf.extent:
            return self._rng.integers(-leaf.extent, leaf.extent, shape)
        values = self._pick(dtype, _POOLS[style][max(turn, PLAIN)], shape)
        if style == "any" and turn == PLAIN and shape:  # a run may have no third launch
            values[..., 1::2] = self._pick(dtype, "grid", shape)[..., 1::2]
        if style == "rows" and turn == PLAIN and len(shape) > 1 and dtype in dtypes.FLOATS:
            values[..., ::3, :] = np.abs(values[..., ::3, :])  # so that a root or a logarithm sums
        if style == "any" and turn == -1 and shape:
            return np.where(self._rng.random(shape) < 0.3, self._pick(dtype, "hard", shape), values)
        if turn != HARD or not shape:
            return values
        if style == "rows":
            return self._hard_rows(values)
        return self._cancelling(values) if style == "any" else values

    def _cancelling(self, values: HostArray) -> HostArray:
        """In some places all leaves have one magnitude, so that they tie or cancel."""
        key = (values.dtype, values.shape)
        if key not in self._drawn:
            self._drawn[key] = self._pick(values.dtype, "hard", values.shape)
        chance, common = self._rng.random(values.shape), self._drawn[key]
        opposite = ~common if values.dtype == bool else -common
        return np.where(chance < 0.15, common, np.where(chance < 0.3, opposite, values))

    def _hard_rows(self, values: HostArray) -> HostArray:
        """Rows with a large mean, with a wide range, all negative, or not all finite."""
        if values.dtype not in dtypes.FLOATS:
            return self._pick(values.dtype, "hard", values.shape)
        if values.ndim < 2 or not values.size:
            return values
        rows = dtypes.widen(values).reshape(-1, values.shape[-1]).copy()
        rows[1::5] += 100 if values.dtype in dtypes.HALVES else 3000
        rows[2::5] *= 60
        rows[3::5] = -np.abs(rows[3::5]) - 1
        rows[8::10] -= 200
        if self._rng.random() < 0.5:
            rows.flat[self._rng.integers(rows.size, size=3)] = np.nan, np.inf, -np.inf
        return rows.reshape(values.shape)
