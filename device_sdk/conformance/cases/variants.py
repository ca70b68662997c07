"""The variants in which each op and dtype is tested."""

import itertools

from device_sdk.conformance.harness.kernel_tests import Variant


def _variants(table: str) -> list[Variant]:
    return [Variant(*row.split()) for row in table.replace(";", "\n").split("\n") if row.strip()]


# A quick run takes the first table for every dtype, and the second for the commonest ones.
ESSENTIAL = _variants("""
    small plain dense;  tile special dense;  prime plain mixed;  long stress dense
    empty plain dense;  small wide misaligned;  rank plain mixed;  prime special aliased
""")
COMMON = _variants("""
    scalar plain dense;  scalar special offset;  empty plain mixed;  empty plain offset
    small wide scalars repeated;  prime special scalars repeated;  small plain scalars stalled
    prime plain transposed;  prime plain broadcast;  prime plain reversed;  prime plain gapped
    small plain offset repeated;  prime plain misaligned;  rank plain dense;  small plain aliased
    tile plain dense;  tile stress offset;  tile wide dense;  prime stress dense
    small special dense;  prime special dense;  long plain dense;  long special offset
    long plain dense concurrent
""")
_THOROUGH = _variants("""
    tile plain transposed;  tile wide mixed;  long plain transposed;  long wide mixed
    small stress mixed;  rank special reversed;  tile plain aliased;  prime plain mixed stalled
    large plain dense;  large stress mixed
""")
BAD_INDICES = [
    Variant(sizes, "plain", layout, "bad_index")
    for sizes, layout in itertools.product(("small", "prime", "long"), ("dense", "offset"))
]
_HUGE = [Variant("prime", "plain", "far"), Variant("prime", "plain", "dense", "huge")]

#: A variant's position is its number in the ids of cases, which users keep: add only at the end.
VARIANTS = (*ESSENTIAL, *COMMON, *_THOROUGH, *BAD_INDICES, *_HUGE)
