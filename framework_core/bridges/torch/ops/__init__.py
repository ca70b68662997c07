"""ATen ops as functions of our tensors. Importing a family adds its rows to the table."""

from framework_core.bridges.torch.ops import (  # noqa: F401
    attention,
    indexing,
    losses,
    normalization,
    pointwise,
    products,
    random,
    reductions,
    resampling,
    shapes,
    windows,
)
from framework_core.bridges.torch.ops.table import FILLS, ROWS

__all__ = ["FILLS", "ROWS"]
