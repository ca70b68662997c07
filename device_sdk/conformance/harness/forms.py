"""The form of a call: every choice of an op's sampler but the extents, which a search sets."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from device_sdk._native import Layout
from device_sdk.conformance.harness import costs
from device_sdk.conformance.harness.kernel_tests import KernelParams, Variant
from device_sdk.dtypes import DType, HostArray
from device_sdk.ops.definition import OpDef
from device_sdk.ops.sampling import Draw

Extents = list[int]
#: Of one axis: past a large vocabulary, but where a plain loop still sums within the bound.
LONGEST = 270_000
_TRIFLE = 600  # with no larger a product of its extents, a call is cheap whatever its form
_ALIGNED = (16, 32, 48, 64, 64, 80, 96, 128, 128, 192, 256, 256, 384, 512, 768, 1024, 2048, 4096)
#: How the extents of a call go together.
STYLES = ("any", "any", "any", "aligned", "aligned", "ragged", "skinny", "equal", "tails")


class Form:
    """Nothing here knows an op. What its extents cost is found by trying each in turn."""

    def __init__(
        self,
        op: OpDef,
        dtype: DType,
        values: str,
        rng: np.random.Generator,
        custom: Mapping[str, OpDef],
        *,
        rank: int | None = None,
        usual: bool = False,
        turn: int | None = None,
    ) -> None:
        self.op, self.dtype, self.values, self._custom, self._rng = op, dtype, values, custom, rng
        self.turn = int(rng.integers(2**20)) if turn is None else turn
        draw = Draw([int(rng.integers(2**62))], "any", "plain", self.turn, rank=rank, usual=usual)
        op.sample(draw, dtype)
        self._choices, self._places = draw.choices, draw.extent_places
        self.option_counts = draw.option_counts
        self.is_batch = [place in draw.batch_places for place in self._places]

    def __len__(self) -> int:
        return len(self._places)

    def choices(self, extents: Sequence[int]) -> list[int]:
        given = dict(zip(self._places, extents, strict=True))
        return [given.get(place, choice) for place, choice in enumerate(self._choices)]

    def params(self, extents: Sequence[int], layout: str = "dense", mode: str = "") -> KernelParams:
        variant, entropy = Variant("any", self.values, layout, mode), int(self._rng.integers(2**62))
        choices = self.choices(extents)
        return KernelParams(self.op, self.dtype, variant, (entropy,), self.turn, choices)

    def _terms(self, extents: Sequence[int]) -> costs.Terms:
        draw = Draw([0], "any", "plain", self.turn, self.choices(extents))
        operands, keywords = self.op.sample(draw, self.dtype)
        layouts = [None if x is None else Layout(x.dtype, np.shape(x)) for x in operands]
        return costs.terms_of(self.op, layouts, keywords, self._custom)

    @functools.cached_property
    def _model(self) -> tuple[HostArray, HostArray]:
        """Each term with all extents at 1, and by what share it grows with each of them."""
        base = {key: cost for key, cost in self._terms([1] * len(self)).items() if cost}
        slopes = np.zeros((len(self), len(base)))
        for axis, row in enumerate(slopes):
            for extent in (65, 600):  # a sampler may round an extent up
                terms = self._terms([extent if a == axis else 1 for a in range(len(self))])
                row[:] = [max(terms.get(k, 0) / x - 1, 0) / (extent - 1) for k, x in base.items()]
                if row.any():
                    break
        return np.array([*base.values()]), slopes

    @property
    def axes(self) -> list[int]:
        """The extents that make a difference."""
        return [axis for axis, row in enumerate(self._model[1]) if row.any()]

    def cost(self, extents: Sequence[int]) -> float:
        base, slopes = self._model
        return float(base @ (1 + slopes * (np.array(extents)[:, None] - 1)).prod(0))

    def fitted(
        self, extents: Extents, budget: float, keep: int = -1, even: bool = False
    ) -> Extents:
        """Halves extents until the budget holds, or only `keep` is left. Aligned ones stay so.

        The largest goes first if `even`. Otherwise some are spared at the others' expense.
        """
        extents, weights = list(extents), self._rng.random(len(self)) ** 3 + 0.01
        while math.prod(extents) > _TRIFLE and self.cost(extents) > budget:
            sizes = np.log2([1 if a == keep else n for a, n in enumerate(extents)])
            if not sizes.any():
                break
            sizes += 8 * (sizes > 1) * self.is_batch
            axis = np.argmax(sizes if even else sizes**2 * weights * self._rng.random(len(self)))
            n = extents[axis]
            extents[axis] = 1 << (n - 1).bit_length() - 1 if n % 8 == 0 else n // 2 | (n > 5)
        return extents

    def drawn(self, style: str, budget: float) -> Extents:
        """Extents in one of `STYLES`, or all large: "tiled" by every usual tile, or "untiled"."""
        rng = self._rng

        def one(kind: str) -> int:
            aligned = _ALIGNED[rng.integers(len(_ALIGNED))]
            if kind == "any":
                kinds = ("one", "few", "few", "power", "aligned", "ragged", "ragged", "odd", "odd")
                kind = kinds[rng.integers(len(kinds))]
            options: dict[str, Sequence[int]] = {
                "one": (1,),
                "few": range(2, 10),
                "tails": range(1, 40),
                "power": (2, 4, 8, 16, 32, 64),
                "ragged": [aligned + tail for tail in (-1, 1, 1, 2, 3, 4, 7, 8, 12)],
                "odd": (int(2 ** rng.uniform(3, 13)),),
                "tiled": (256, 512, 1024),
                "untiled": range(257, 1024, 2),
            }
            chosen = options.get(kind, (aligned,))
            return chosen[int(rng.integers(len(chosen)))]

        extents = [one(style) for _ in self._places]
        free = [axis for axis, is_batch in enumerate(self.is_batch) if not is_batch]
        for axis in np.flatnonzero(self.is_batch):
            extents[axis] = one("any" if rng.random() < 0.25 else "few")
        if style == "equal":
            extent = one("any")
            while extent > 1 and self.cost([extent] * len(self)) > budget:
                extent //= 2
            return [extent] * len(self)
        if style == "skinny" and free:
            extents[rng.choice(free)] = one("one" if rng.random() < 0.6 else "few")
        elif style in ("aligned", "ragged") and free and rng.random() < 0.4:
            extents[rng.choice(free)] = one("any")
        extents = self.fitted(extents, budget, even=style.endswith("tiled") or rng.random() < 0.3)
        while free and budget > 2**15 and style != "tails" and self.cost(extents) < budget / 8:
            if not (short := [a for a in free if a in self.axes and 1 < extents[a] < LONGEST / 3]):
                break
            axis = rng.choice(short)
            extents[axis] = 2 * extents[axis] + (extents[axis] % 8 > 0)
        return extents
