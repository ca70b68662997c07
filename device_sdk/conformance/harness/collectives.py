"""One rank's side of one collective: its guarded memory, and what NumPy says it must hold."""

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk.abi import C
from device_sdk.conformance.harness.driver import Arena, RawDevice, pointer
from device_sdk.conformance.harness.result import CaseFailed
from device_sdk.dtypes import DType, HostArray
from device_sdk.runtime.guard_bytes import GUARD, POISONS

REDUCING = ("all_reduce", "reduce", "reduce_scatter")
#: `send` stands for the receive too.
KINDS = (*REDUCING, "broadcast", "all_gather", "all_to_all", "send")
ROOTED = ("reduce", "broadcast", "send")
REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
#: Longer parts repeat their values. It is a prime, so that a misplaced chunk shows.
_PERIOD = 4093


class Collective(NamedTuple):
    """What all ranks agree to do."""

    kind: str
    dtype: DType
    reduction: str = ""
    length: int = 5  # of a part, in elements
    layout: str = "apart"  # or "offset", in one allocation; or "in place"
    root: int = 0  # or the sender
    hop: int = 1  # from the sender to the receiver
    special: bool = False

    @property
    def is_in_place(self) -> bool:
        return self.layout == "in place" and self.kind not in ("all_to_all", "send")

    def __str__(self) -> str:
        words = [f"{self.kind} of {self.length} {self.dtype}", self.reduction]
        words += ["in place" if self.is_in_place else "at offsets" * (self.layout != "apart")]
        if self.kind in ROOTED:
            words.append(f"{'from' if self.kind == 'send' else 'root'} {self.root}")
        return ", ".join(filter(None, words))


def record(arena: Arena, kind: str, dtype: DType, **fields: Any) -> Any:
    struct = arena.struct("dsdk_collective", **fields)
    struct.kind = getattr(C, f"DSDK_COLLECTIVE_{kind.upper()}")
    struct.dtype = dtypes.to_abi(dtype)
    return struct


def _values(what: Collective, shape: tuple[int, ...], rng: np.random.Generator) -> HostArray:
    """Of every rank. No order of reducing them overflows a float, or meets a subnormal."""
    if what.dtype == dtypes.bool_:
        return rng.random(shape) < 0.5
    if what.dtype in dtypes.INTEGERS or not what.reduction:
        bits = rng.bytes(int(np.prod(shape)) * what.dtype.itemsize)
        return np.frombuffer(bits, what.dtype).reshape(shape)
    values = (1 + rng.random(shape)) * np.ldexp(rng.integers(2, size=shape) - 0.5, 1)
    values = np.ldexp(values, rng.integers(-3, 3, shape))
    if what.length > _PERIOD:
        values = np.rint(values * 8) / 8  # sums are exact, and so quick to compare
    if what.special:
        specials = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0])
        for among in (shape, shape[1:]):  # on one rank, and on all
            chosen = specials[rng.integers(len(specials), size=among)]
            values = np.where(rng.random(among) < 0.15, chosen, values)
    return dtypes.convert(values, what.dtype)


def _reduced(what: Collective, values: HostArray) -> tuple[HostArray, HostArray | None]:
    """Over the first axis. For floats, in float64 and with the bound for any order."""
    function = REDUCTIONS[what.reduction]
    if what.dtype not in dtypes.FLOATS:
        return function.reduce(values, dtype=what.dtype), None
    wide = values.astype(np.float64)
    exact = function.reduce(wide)
    scale = function.reduce(np.abs(wide)) if what.reduction in ("sum", "product") else 0.0
    eps = float(dtypes.finfo(what.dtype).eps)
    return exact, np.where(np.isfinite(exact), len(values) * eps * scale, 0)


class _Region(NamedTuple):
    """An operand, within one of a call's allocations."""

    allocation: int
    offset: int
    size: int

    def of(self, images: list[HostArray]) -> HostArray:
        return images[self.allocation][self.offset : self.offset + self.size]


class CollectiveTest:
    """Every rank makes its own from the same `what` and the same `entropy`."""

    def __init__(
        self, device: RawDevice, what: Collective, rank: int, size: int, entropy: Sequence[int]
    ) -> None:
        self.name, rng = str(entropy), np.random.default_rng(entropy)
        self.device, self.what, self._rank, self._size = device, what, rank, size
        self._receiver = (what.root + what.hop) % size
        parts = size if what.kind in ("reduce_scatter", "all_to_all") else 1
        values = _values(what, (size, parts, min(what.length, _PERIOD)), rng)
        reads = what.kind not in ("broadcast", "send") or rank == what.root
        with np.errstate(all="ignore"):
            self._exact, self._bound = self._result(values)
        self._src, self._dst, sizes = self._regions(
            parts * reads, 0 if self._exact is None else len(self._exact), rng
        )
        self._images = [np.full(size, POISONS[what.special], np.uint8) for size in sizes]
        if self._src:
            self._src.of(self._images)[:] = self._spread(values[rank]).view(np.uint8)
        self._handles = [device.allocate(image.size) for image in self._images]
        self._seen = [np.zeros_like(image) for image in self._images]

    def _result(self, values: HostArray) -> tuple[HostArray | None, HostArray | None]:
        """This rank's parts, if it gets any."""
        what, rank = self.what, self._rank
        if rank != {"reduce": what.root, "send": self._receiver}.get(what.kind, rank):
            return None, None
        if what.reduction:
            return _reduced(what, values[:, [rank * (what.kind == "reduce_scatter")]])
        if what.kind in ROOTED:
            return values[what.root], None
        return values[:, rank * (what.kind == "all_to_all")], None

    def _regions(
        self, src_parts: int, dst_parts: int, rng: np.random.Generator
    ) -> tuple[_Region | None, _Region | None, list[int]]:
        """The operands, and the sizes of their allocations. Offsets differ between ranks."""
        what, item = self.what, self.what.dtype.itemsize
        part = what.length * item
        gaps = GUARD + item * rng.integers(0, 9, (self._size, 2))[self._rank]
        lengths, first = (src_parts * part, dst_parts * part), int(gaps[0])
        if what.layout == "apart":
            places = [(0, 0), (1, 0)]
        elif what.is_in_place and src_parts and dst_parts:
            own = first + self._rank * part
            places = [(0, own if n < max(lengths) else first) for n in lengths]
        else:
            places = [(0, first), (0, first + lengths[0] + int(gaps[1]))]
        regions = [_Region(*place, n) for place, n in zip(places, lengths, strict=True)]
        sizes = [
            max(r.offset + r.size + GUARD for r in regions if r.allocation == allocation)
            for allocation in range(regions[1].allocation + 1)
        ]
        src, dst = (region if region.size else None for region in regions)
        return src, dst, sizes

    def _spread(self, parts: HostArray) -> HostArray:
        """Whole parts, one after the other, from a period of each."""
        if self.what.length > _PERIOD:
            parts = np.tile(parts, self.what.length // _PERIOD + 1)[:, : self.what.length]
        return np.ascontiguousarray(parts).reshape(-1)

    def records(self, arena: Arena) -> Iterator[Any]:
        """One, but none on a rank that takes no part in a send."""
        what, kind, peer = self.what, self.what.kind, self.what.root * (self.what.kind in ROOTED)
        if kind == "send":
            if self._rank not in (what.root, self._receiver):
                return
            kind, peer = ("send", self._receiver) if self._rank == peer else ("receive", peer)
        reduction = getattr(C, f"DSDK_REDUCTION_{(what.reduction or 'sum').upper()}")
        fields = {"reduction": reduction, "peer": peer, "count": what.length}
        for name, region in (("src", self._src), ("dst", self._dst)):
            if region:
                fields |= {name: self._handles[region.allocation], f"{name}_offset": region.offset}
        yield record(arena, kind, what.dtype, **fields)

    @functools.cached_property
    def _junk(self) -> list[HostArray]:
        return [np.full_like(image, 1) for image in self._images]

    def upload(self, *, junk: bool = False) -> None:
        """Queues the operands and their guards, or other bytes in their place."""
        for handle, image in zip(self._handles, self._junk if junk else self._images, strict=True):
            self.device.call("upload", self.device.stream, handle, 0, pointer(image), image.size)

    def download(self) -> None:
        for handle, seen in zip(self._handles, self._seen, strict=True):
            self.device.call("download", self.device.stream, pointer(seen), handle, 0, seen.size)

    def release(self) -> None:
        while self._handles:
            self.device.deallocate(self._handles.pop())

    @property
    def digest(self) -> int:
        """Of a result that must have the same bits on every rank."""
        shared = self.what.kind == "all_reduce"
        return zlib.crc32(self._dst.of(self._seen).data) if self._dst and shared else 0

    def failure(self) -> CaseFailed | None:
        """What is wrong with the memory, as it was downloaded."""
        for allocation, (seen, image) in enumerate(zip(self._seen, self._images, strict=True)):
            changed = seen != image
            if self._dst and self._dst.allocation == allocation:
                changed[self._dst.offset :][: self._dst.size] = False
            if changed.any():
                return self._stray(allocation, int(changed.argmax()))
        return self._mismatch(self._dst) if self._dst else None

    def _stray(self, allocation: int, byte: int) -> CaseFailed:
        src, dst = self._src, self._dst
        if src and src.allocation == allocation and 0 <= byte - src.offset < src.size:
            return CaseFailed(
                f"it changed byte {byte - src.offset} of src", "an input is overwritten"
            )
        near = dst and dst.allocation == allocation
        where = f", at byte {byte - dst.offset} from its start" if dst and near else ""
        return CaseFailed(f"it wrote outside dst{where}", "a stray write, or an ignored offset")

    def _mismatch(self, dst: _Region) -> CaseFailed | None:
        assert self._exact is not None
        dtype, stored = self.what.dtype, dst.of(self._seen)
        expected = self._spread(dtypes.convert(self._exact, dtype))
        if np.array_equal(stored, expected.view(np.uint8)):
            return None
        actual, bits = stored.view(dtype), f"u{dtype.itemsize}"
        wrong = actual.view(bits) != expected.view(bits)
        if self._bound is not None:
            with np.errstate(all="ignore"):
                wide, exact = actual.astype(np.float64), self._spread(self._exact)
                wrong &= ~(np.abs(wide - exact) <= self._spread(self._bound))
                wrong &= ~(np.isnan(wide) & np.isnan(exact))
        if not wrong.any():
            return None
        first = int(wrong.argmax())
        shown = stored if dtype == dtypes.bool_ else actual
        message = (
            f"{np.count_nonzero(wrong)} of {wrong.size} elements differ; "
            f"dst[{first}] is {shown[first]!s}, expected {expected[first]!s}"
        )
        untouched = actual.view(bits) == dst.of(self._images).view(bits)
        return CaseFailed(message, self._likely_fault(wrong, untouched, actual, expected))

    def _likely_fault(
        self, wrong: HostArray, untouched: HostArray, actual: HostArray, expected: HostArray
    ) -> str:
        """Calls run from the plainest to the oddest, so what is new in this one is suspect."""
        what = self.what
        if untouched.all():
            return "no data is moved" + ", or the root is wrong" * bool(what.root)
        if untouched[wrong].all():
            return "a tail or a chunk is dropped"
        with np.errstate(all="ignore"):
            got, wanted = (x[wrong].astype(np.float64) for x in (actual, expected))
            if what.reduction and np.isnan(wanted).all():
                return "NaN is dropped"
            if what.reduction and np.allclose(got, wanted, rtol=1e-3):
                whole = what.dtype in dtypes.INTEGERS
                return "integers pass through float" if whole else "too little precision"
        if what.is_in_place:
            return "in place is mishandled"
        if what.root and what.kind in ROOTED:
            return "a wrong root or peer"
        return "an offset is ignored" * (what.layout != "apart")
