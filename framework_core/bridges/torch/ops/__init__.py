"""ATen ops as functions of our tensors. Importing a family adds its lowerings to the table."""

from framework_core.bridges.torch.ops import (  # noqa: F401
    attention,
    indexing,
    layers,
    pointwise,
    products,
    random,
    reductions,
    resampling,
    shapes,
    windows,
)
from framework_core.bridges.torch.ops.table import FILLS, LOWERINGS

__all__ = ["FILLS", "LOWERINGS"]
