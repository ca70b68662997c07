"""View arithmetic: reshaping, transposing, slicing and broadcasting without moving data."""

from device_sdk.layout import as_int as as_int
from device_sdk.layout import as_shape as as_shape
from device_sdk.layout import broadcast_shapes as broadcast_shapes
from device_sdk.layout import broadcast_to as broadcast_to
from device_sdk.layout import describe as describe
from device_sdk.layout import host_view as host_view
from device_sdk.layout import index as index
from device_sdk.layout import may_overlap_itself as may_overlap_itself
from device_sdk.layout import normalize_axes as normalize_axes
from device_sdk.layout import normalize_axis as normalize_axis
from device_sdk.layout import permute as permute
from device_sdk.layout import reshape as reshape
from device_sdk.layout import resolve_shape as resolve_shape
from device_sdk.layout import span as span
from device_sdk.layout import with_extent as with_extent
