"""The mesh: the job's ranks as a grid, and the groups along each of its axes."""

import math
from typing import Any, Self

import numpy as np

from device_sdk.host import InvalidArgumentError, Shape, views
from framework_core import random
from framework_core.array_api.conversion import asarray
from framework_core.core.arguments import ShapeLike
from framework_core.core.tensor import Tensor, op
from framework_core.distributed import collectives, job
from framework_core.distributed.groups import Group
from framework_core.distributed.sharding.geometry import WHOLE, Spread


class Mesh:
    """All the ranks, in row-major order. Every rank makes it; meshes of one shape are equal.

    Plain tensors count as replicated, random ones too. So making a mesh also gives every rank's
    default generator the state of rank 0's.
    """

    def __init__(self, shape: ShapeLike) -> None:
        self.shape: Shape = views.as_shape(shape)
        ranks = job.world_size()
        if min(self.shape, default=0) < 1 or math.prod(self.shape) != ranks:
            raise InvalidArgumentError(
                f"a mesh needs positive extents whose product is the number of ranks, {ranks}, "
                f"not {self.shape}"
            )
        #: This rank's index along each axis.
        self.position: Shape = tuple(map(int, np.unravel_index(job.rank(), self.shape)))
        self._everywhere: Spread = (WHOLE,) * len(self.shape)
        self._agree()
        grid: Any = np.arange(ranks).reshape(self.shape)
        own = self.position
        lines = (grid[(*own[:dim], slice(None), *own[dim + 1 :])] for dim in range(grid.ndim))
        self._groups = [
            job.new_group(line.tolist()) if line.size < ranks else None for line in lines
        ]

    def _group(self, dim: int) -> Group | None:
        return self._groups[dim]

    def _agree(self) -> None:
        generator = random.default_generator
        own = np.array([generator.key, generator.counter, hash(self.shape) % 2**64], np.uint64)
        each = collectives.all_gather(asarray(own, device=job.current().device)).numpy()
        if (each[:, 2] != own[2]).any():
            raise InvalidArgumentError(f"this rank makes {self}, and another a different mesh")
        generator.load_state_dict({"key": each[0, 0, ...], "counter": each[0, 1, ...]})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and other.shape == self.shape

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"Mesh({list(self.shape)})"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _from_first(self, x: Tensor) -> Tensor:
        result = op.copy(x)
        collectives.broadcast(result, 0)
        return result

    def _first_text(self, text: str) -> str:
        """Rank 0's text, on every rank."""
        own, device = np.frombuffer(text.encode(errors="replace"), np.uint8), job.current().device
        length = int(self._from_first(asarray(own.size, device=device)))
        shared = self._from_first(asarray(np.resize(own, length), device=device))
        return shared.numpy().tobytes().decode()
