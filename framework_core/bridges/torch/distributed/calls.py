"""PyTorch's collectives in terms of the plugin's, which take dense arrays and equal parts."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from device_sdk.host import Device, Layout, dtypes
from device_sdk.host.collectives import Collective, Kind, Reduction
from device_sdk.host.views import may_overlap_itself
from framework_core.bridges.torch import tensors
from framework_core.core.tensor import Tensor, op

_REDUCTIONS = {
    **{each.name: each for each in Reduction},
    "AVG": Reduction.SUM,
    "PREMUL_SUM": Reduction.SUM,
}
_BITWISE = {"BAND": op.bitwise_and, "BOR": op.bitwise_or, "BXOR": op.bitwise_xor}
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _name(reduction: Any) -> str:
    return str(getattr(reduction, "op", reduction).name)


def _type(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")


def shown(x: Any) -> str:
    return f"{_type(x)}[{x.numel()}]"


def _empty(like: Tensor, size: int) -> Tensor:
    return Tensor._allocate(like.device, Layout(like.dtype, (size,)))


def _split(whole: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    starts = itertools.accumulate(sizes, initial=0)
    return [
        whole._view(Layout(whole.dtype, (size,)), start * whole.dtype.itemsize if size else 0)
        for start, size in zip(starts, sizes, strict=False)
    ]


def copy(source: Tensor, target: Tensor) -> None:
    """From a dense array, to one with as many elements."""
    if source.size and source._relation(target) != 1:
        source = source._view(Layout(source.dtype, target.shape), 0)
        if not (target._layout.contiguous and target._copy_from(source)):
            op.copy(source, out=target)


def copied(source: Tensor) -> Tensor:
    copy(source, result := _empty(source, source.size))
    return result


def _divide(x: Tensor, count: int) -> None:
    if x.dtype in dtypes.INEXACT:
        op.divide(x, count, out=x)
    else:  # toward zero, as in NCCL
        quotient = op.floor_divide(x, count)
        is_rounded = op.bitwise_and(op.less(x, 0), op.not_equal(op.multiply(quotient, count), x))
        op.add(quotient, op.cast(is_rounded, dtype=x.dtype), out=x)


class Call:
    """One rank's side of a call. Its methods check operands, and may queue copies of them.

    Afterwards `collectives` are launched as one group, and then `finish` is called on their stream.
    """

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self._names, self._rank, self._size = ranks, rank, len(ranks)
        self._steps: list[Callable[[], object]] = []
        self._stores: list[tuple[Tensor, Tensor]] = []
        self.device: Device | None = None
        self.texts: list[str] = []  # the same on every rank
        self.collectives: list[Collective] = []
        self.results: list[Any] = []

    def __str__(self) -> str:
        return " with ".join(self.texts)

    def finish(self) -> None:
        for step in self._steps:
            step()
        for stand_in, target in self._stores:
            copy(stand_in, target)

    # ---- Operands ----------------------------------------------------------------------------

    def _borrow(self, x: Any) -> Tensor:
        if type(x) is not torch.Tensor and torch._C._dispatch_keys(x).has(
            torch._C.DispatchKey.Python
        ):
            if not hasattr(x, "trigger_wait"):  # as the result of a functional collective has
                raise TypeError(f"a collective takes plain tensors, not {type(x).__name__}")
            x = x.trigger_wait()
        if not tensors.is_ours(x):
            raise ValueError(f"a collective's tensors are on one device, but one is on {x.device}")
        if x.is_conj() or x.is_neg() or x.ndim > tensors.MAX_RANK:
            raise ValueError(
                f"a collective's tensor has at most {tensors.MAX_RANK} dimensions, and is not "
                "lazily conjugated or negated"
            )
        if x.dtype not in tensors.DTYPES:
            x = x.detach().view(_INTEGERS_BY_SIZE[x.element_size()])
        array = tensors.borrow(x)
        if self.device not in (None, array.device):
            raise ValueError(f"a collective has tensors on both {self.device} and {array.device}")
        self.device = array.device
        return array

    @staticmethod
    def _flat(array: Tensor, *, read: bool) -> Tensor:
        if array._layout.contiguous:
            return array._view(Layout(array.dtype, (array.size,)), 0)
        flat = _empty(array, array.size)
        if read:
            op.copy(array, out=flat._view(Layout(array.dtype, array.shape), 0))
        return flat

    def source(self, x: Any) -> Tensor:
        return self._flat(self._borrow(x), read=True)

    def target(self, x: Any, *, read: bool = False) -> Tensor:
        array = self._borrow(x)
        if not array._layout.contiguous and may_overlap_itself(array._layout):
            raise ValueError("a collective cannot write to a tensor whose elements share memory")
        flat = self._flat(array, read=read)
        if not array._layout.contiguous:
            self._stores.append((flat, array))
        self.results.append(x)
        return flat

    def _is_own_part(self, part: Tensor, whole: Tensor) -> bool:
        """Or apart from it: the two cases that a plugin takes."""
        own = _split(whole, [part.size] * self._size)[self._rank]
        return part._relation(whole) == 0 or part._relation(own) == 1

    def _check(self, name: str, parts: Sequence[Any], like: Any) -> None:
        if len(parts) != self._size:
            raise ValueError(
                f"{name} takes a tensor for each of {self._size} ranks, not {len(parts)}"
            )
        self._check_dtypes(name, *parts, like)
        if parts[self._rank].numel() != like.numel():
            raise ValueError(f"{name} cannot pair {shown(parts[self._rank])} with {shown(like)}")

    @staticmethod
    def _check_dtypes(name: str, *operands: Any) -> None:
        if len(found := {_type(x) for x in operands}) > 1:
            raise TypeError(f"{name} takes one dtype, not {' and '.join(sorted(found))}")

    def _check_whole(self, name: str, whole: Any, part: Any) -> None:
        self._check_dtypes(name, whole, part)
        if whole.numel() != self._size * part.numel():
            raise ValueError(f"{name}: {shown(whole)} is not {self._size} times {shown(part)}")

    def _root(self, root: int) -> str:
        if not 0 <= root < self._size:
            raise ValueError(f"a group of {self._size} ranks has no rank {root}")
        return f"rank {self._names[root]}"

    # ---- Reductions --------------------------------------------------------------------------

    def _reduce(
        self, kind: Kind, like: Any, src: Tensor, dst: Tensor | None, how: Any, root: int = 0
    ) -> None:
        name = _name(how)
        takes = dtypes.BITS if name in _BITWISE else dtypes.ALL
        takes = {"AVG": dtypes.REAL_NUMBERS, "PREMUL_SUM": dtypes.FLOATS}.get(name, takes)
        if like.dtype not in tensors.DTYPES or src.dtype not in takes:
            raise TypeError(f"ReduceOp.{name} does not take {_type(like)}")
        if name in _BITWISE:
            self._gather_and_reduce(kind, src, dst, _BITWISE[name])
            return
        if name == "PREMUL_SUM":
            factor = how.__getstate__()[1]
            is_tensor = isinstance(factor, torch.Tensor)
            src = op.multiply(src, self.source(factor.to(like)) if is_tensor else factor)
        elif name == "AVG" and src.dtype == dtypes.float16:  # whose sum may overflow
            src = op.divide(src, self._size)
        elif name == "AVG" and dst is not None:
            self._steps.append(partial(_divide, dst, self._size))
        self.collectives.append(Collective(kind, src, dst, _REDUCTIONS[name], root))

    def _gather_and_reduce(
        self, kind: Kind, src: Tensor, dst: Tensor | None, combine: Callable[..., Tensor]
    ) -> None:
        scatters = kind == Kind.REDUCE_SCATTER
        terms = _empty(src, src.size * (1 if scatters else self._size))
        moving = Kind.ALL_TO_ALL if scatters else Kind.ALL_GATHER
        self.collectives.append(Collective(moving, src, terms))
        if dst is not None:
            parts = _split(terms, [dst.size] * self._size)
            self._steps.append(lambda: copy(reduce(combine, parts), dst))

    def all_reduce(self, x: Any, how: Any) -> None:
        self.texts.append(f"all_reduce({shown(x)}, {_name(how).lower()})")
        both = self.target(x, read=True)
        self._reduce(Kind.ALL_REDUCE, x, both, both, how)

    def reduce(self, x: Any, how: Any, root: int) -> None:
        self.texts.append(f"reduce({shown(x)}, {_name(how).lower()}, to {self._root(root)})")
        dst = self.target(x, read=True) if root == self._rank else None
        self._reduce(Kind.REDUCE, x, self.source(x) if dst is None else dst, dst, how, root)

    def reduce_scatter_single(self, out: Any, x: Any, how: Any) -> None:
        self._check_whole("reduce_scatter", x, out)
        self.texts.append(f"reduce_scatter({shown(x)}, {_name(how).lower()})")
        src, dst = self.source(x), self.target(out)
        src = src if self._is_own_part(dst, src) else copied(src)
        self._reduce(Kind.REDUCE_SCATTER, x, src, dst, how)

    def reduce_scatter(self, out: Any, parts: Sequence[Any], how: Any) -> None:
        self._check("reduce_scatter", parts, out)
        sizes, dst = [x.numel() for x in parts], self.target(out)
        pieces = _split(whole := _empty(dst, sum(sizes)), sizes)
        for x, piece in zip(parts, pieces, strict=True):
            copy(self.source(x), piece)
        is_even = len(set(sizes)) == 1
        amount = f"{_type(out)}{[whole.size] if is_even else sizes}"
        self.texts.append(f"reduce_scatter({amount}, {_name(how).lower()})")
        if is_even:
            self._reduce(Kind.REDUCE_SCATTER, out, whole, dst, how)
            return
        for root, piece in enumerate(pieces):
            self._reduce(Kind.REDUCE, out, piece, dst if root == self._rank else None, how, root)

    # ---- Moving data -------------------------------------------------------------------------

    def broadcast(self, x: Any, root: int) -> None:
        self.texts.append(f"broadcast({shown(x)}, from {self._root(root)})")
        is_root = root == self._rank
        both = self.target(x, read=is_root)
        self.collectives.append(
            Collective(Kind.BROADCAST, both if is_root else None, both, peer=root)
        )

    def all_gather_single(self, out: Any, x: Any) -> None:
        self._check_whole("all_gather", out, x)
        self.texts.append(f"all_gather({shown(x)})")
        src, dst = self.source(x), self.target(out)
        src = src if self._is_own_part(src, dst) else copied(src)
        self.collectives.append(Collective(Kind.ALL_GATHER, src, dst))

    def all_gather(self, parts: Sequence[Any], x: Any) -> None:
        self._check("all_gather", parts, x)
        sizes, src = [part.numel() for part in parts], self.source(x)
        pieces = _split(whole := _empty(src, sum(sizes)), sizes)
        for part, piece in zip(parts, pieces, strict=True):
            self._steps.append(partial(copy, piece, self.target(part)))
        if len(set(sizes)) == 1:
            self.texts.append(f"all_gather({shown(x)})")
            self.collectives.append(Collective(Kind.ALL_GATHER, src, whole))
            return
        self.texts.append(f"all_gather({_type(x)}{sizes})")
        for root, piece in enumerate(pieces):
            own = src if root == self._rank else None
            self.collectives.append(Collective(Kind.BROADCAST, own, piece, peer=root))

    def exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        """Even an empty message is sent, so that ranks which disagree about its size find out."""
        blocks = {x._block for x in receives.values()}
        for peer, x in sends.items():
            if x._block in blocks and any(x._relation(y) for y in receives.values()):
                x = copied(x)
            if peer != self._rank:
                self.collectives.append(Collective(Kind.SEND, x, None, peer=peer))
            elif x.size == receives[peer].size:
                self._steps.append(partial(copy, x, receives[peer]))
            else:
                raise ValueError(
                    f"a rank sends itself {x.size} elements, and expects {receives[peer].size}"
                )
        for peer, x in receives.items():
            if peer != self._rank:
                self.collectives.append(Collective(Kind.RECEIVE, None, x, peer=peer))

    def gather(self, parts: Sequence[Any], x: Any, root: int) -> None:
        self.texts.append(f"gather({shown(x)}, to {self._root(root)})")
        if root == self._rank:
            self._check("gather", parts, x)
        targets = map(self.target, parts if root == self._rank else ())
        self.exchange({root: self.source(x)}, dict(enumerate(targets)))

    def gather_single(self, out: Any, x: Any, root: int) -> None:
        self.texts.append(f"gather({shown(x)}, to {self._root(root)})")
        parts = []
        if root == self._rank:
            self._check_whole("gather", out, x)
            parts = _split(self.target(out), [x.numel()] * self._size)
        self.exchange({root: self.source(x)}, dict(enumerate(parts)))

    def scatter(self, out: Any, parts: Sequence[Any], root: int) -> None:
        self.texts.append(f"scatter({shown(out)}, from {self._root(root)})")
        if root == self._rank:
            self._check("scatter", parts, out)
        sources = map(self.source, parts if root == self._rank else ())
        self.exchange(dict(enumerate(sources)), {root: self.target(out)})

    def all_to_all(self, outs: Sequence[Any], parts: Sequence[Any]) -> None:
        if len(outs) != self._size:
            raise ValueError(f"all_to_all takes {self._size} outputs, not {len(outs)}")
        self._check("all_to_all", parts, outs[self._rank])
        self._check_dtypes("all_to_all", *outs)
        self.texts.append(f"all_to_all({_type(parts[0])})")
        sources, targets = map(self.source, parts), map(self.target, outs)
        self.exchange(dict(enumerate(sources)), dict(enumerate(targets)))

    def _sizes(self, x: Any, rows: Sequence[int]) -> list[int]:
        """Of the parts into which these numbers of rows divide `x`. None given means equal ones."""
        total = x.shape[0] if x.ndim else 1
        rows = [int(count) for count in rows] or [total // self._size] * self._size
        if len(rows) != self._size or min(rows) < 0 or sum(rows) != total:
            raise ValueError(
                f"all_to_all cannot split {total} rows as {rows} for {self._size} ranks"
            )
        return [count * math.prod(x.shape[1:]) for count in rows]

    def all_to_all_single(
        self, out: Any, x: Any, out_rows: Sequence[int], rows: Sequence[int]
    ) -> None:
        self._check_dtypes("all_to_all", out, x)
        sizes, out_sizes = self._sizes(x, rows), self._sizes(out, out_rows)
        src, dst = self.source(x), self.target(out)
        if len(rows) or len(out_rows) or sizes != out_sizes:
            self.texts.append(f"all_to_all({_type(x)})")
            sources, targets = _split(src, sizes), _split(dst, out_sizes)
            self.exchange(dict(enumerate(sources)), dict(enumerate(targets)))
        else:
            self.texts.append(f"all_to_all({shown(x)})")
            src = copied(src) if src._relation(dst) else src
            self.collectives.append(Collective(Kind.ALL_TO_ALL, src, dst))
