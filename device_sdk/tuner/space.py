"""The layouts that a tuner may try."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from device_sdk.errors import InvalidArgumentError


class ParallelLayout(NamedTuple):
    data: int
    tensor: int
    pipeline: int
    micro_batch: int
    recompute: bool

    @property
    def degrees(self) -> tuple[int, int, int]:
        return self.data, self.tensor, self.pipeline

    @property
    def name(self) -> str:
        return "data{}-tensor{}-pipeline{}-micro{}".format(*self) + "-recompute" * self.recompute

    def accumulation(self, batch: int) -> int:
        """The micro-batches that each replica takes in one step."""
        return batch // (self.data * self.micro_batch)

    def samples_held(self, batch: int) -> int:
        """For how many the first stage has activations at once, under the 1F1B schedule."""
        return self.micro_batch * min(self.pipeline, self.accumulation(batch))


def _divisors(n: int) -> list[int]:
    low = [k for k in range(1, math.isqrt(n) + 1) if n % k == 0]
    return sorted({*low, *(n // k for k in low)})


@dataclass(frozen=True)
class Space:
    """An empty list allows every value. `batch` is that of one step, over all the devices."""

    devices: int
    batch: int
    data: Sequence[int] = ()
    tensor: Sequence[int] = ()
    pipeline: Sequence[int] = ()
    micro_batch: Sequence[int] = ()
    recompute: Sequence[bool] = (False, True)
    heads: int | None = None  # which the tensor degree must divide
    layers: int | None = None  # which the pipeline degree must divide

    def _allows(self, x: ParallelLayout) -> bool:
        listed = self.data, self.tensor, self.pipeline, self.micro_batch
        return (
            all(not values or value in values for value, values in zip(x, listed, strict=False))
            and self.batch % (x.data * x.micro_batch) == 0
            and (self.heads or 0) % x.tensor == 0
            and (self.layers or 0) % x.pipeline == 0
        )

    def layouts(self) -> list[ParallelLayout]:
        """Those that split the model least come first, and small micro-batches before large."""
        degrees = [
            (data, tensor, self.devices // (data * tensor))
            for data in reversed(_divisors(self.devices))
            for tensor in _divisors(self.devices // data)
        ]
        choices = itertools.product(degrees, sorted(set(self.recompute)), _divisors(self.batch))
        every = (ParallelLayout(*own, micro, recompute) for own, recompute, micro in choices)
        if found := list(filter(self._allows, every)):
            return found
        raise InvalidArgumentError(
            f"there is no layout to try. The three degrees must multiply to {self.devices}, the "
            f"data degree times the micro-batch must divide {self.batch}, and the tensor and "
            "pipeline degrees must divide the heads and the layers."
        )
