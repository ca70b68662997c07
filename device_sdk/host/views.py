"""View arithmetic: reshaping, transposing, slicing and broadcasting without moving data."""

from device_sdk.layout import (
    as_int,
    as_shape,
    broadcast_shapes,
    broadcast_to,
    describe,
    host_view,
    index,
    may_overlap_itself,
    normalize_axes,
    normalize_axis,
    permute,
    reshape,
    resolve_shape,
    span,
    with_extent,
)

__all__ = [
    "as_int",
    "as_shape",
    "broadcast_shapes",
    "broadcast_to",
    "describe",
    "host_view",
    "index",
    "may_overlap_itself",
    "normalize_axes",
    "normalize_axis",
    "permute",
    "reshape",
    "resolve_shape",
    "span",
    "with_extent",
]
