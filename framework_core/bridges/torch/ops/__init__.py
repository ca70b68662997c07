"""ATen ops as functions of our tensors. Importing a family adds its lowerings to the table."""

from framework_core.bridges.torch.ops import (  # noqa: F401
    attention,
    complex,
    indexing,
    layers,
    pointwise,
    products,
    random,
    reductions,
    resampling,
    shapes,
    special,
    statistics,
    windows,
)
from framework_core.bridges.torch.ops.table import FILLS, LOWERINGS

__all__ = ["FILLS", "LOWERINGS"]
