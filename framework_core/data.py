"""Batches of a data set, loaded and uploaded ahead of their use."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Protocol

import numpy as np

from device_sdk.host import (
    Device,
    DTypeError,
    Event,
    HostArray,
    InvalidArgumentError,
    dtypes,
    get_device,
    views,
)
from device_sdk.host.ops import CATALOGUE
from framework_core import random
from framework_core.array_api.conversion import asarray
from framework_core.core.tensor import Tensor
from framework_core.io.state import CheckpointError, State, Stateful

__all__ = ["DataLoader"]


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def _stacked(samples: Sequence[Any]) -> Any:
    """Samples of one structure become that structure of arrays. Text stays a list."""
    first = samples[0]
    if isinstance(first, Mapping | tuple):
        keys = first.keys() if isinstance(first, Mapping) else range(len(first))
        if not all(_has_fields(sample, first) for sample in samples):
            raise InvalidArgumentError("the samples of a batch have different fields")
        return _rebuilt(first, [_stacked([sample[key] for sample in samples]) for key in keys])
    if isinstance(first, str | bytes):
        return list(samples)
    try:
        batch = np.array([x.numpy() if isinstance(x, Tensor) else x for x in samples])
    except ValueError:
        raise InvalidArgumentError(
            "the samples of a batch have different shapes; pad them in a collate function"
        ) from None
    return batch.astype(dtypes.as_dtype(batch.dtype), copy=False)


def _has_fields(sample: Any, like: Any) -> bool:
    if isinstance(like, Mapping):
        return isinstance(sample, Mapping) and sample.keys() == like.keys()
    return isinstance(sample, tuple) and len(sample) == len(like)


def _rebuilt(like: Any, fields: Iterable[Any]) -> Any:
    if isinstance(like, Mapping):
        return dict(zip(like, fields, strict=True))
    return getattr(like, "_make", type(like))(fields)


def _uploaded(batch: Any, device: Device) -> Any:
    if isinstance(batch, Mapping | tuple | list):
        fields = batch.values() if isinstance(batch, Mapping) else batch
        return _rebuilt(batch, [_uploaded(field, device) for field in fields])
    return asarray(batch, device=device) if isinstance(batch, np.ndarray) else batch


def _at_least(name: str, value: int, minimum: int) -> int:
    if views.as_int(value, name) < minimum:
        raise InvalidArgumentError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


class DataLoader(Stateful):
    """Each iteration is one epoch of batches on `device`.

    Workers are threads, and together keep `workers * prefetch_factor` batches ahead. The order
    depends only on `seed` and the epoch; without a seed, the default generator gives one.
    `collate` turns a list of samples into NumPy arrays, which may be in tuples, lists and dicts.

    With a `world_size`, each step takes `batch_size * world_size` samples, of which this loader
    gives the share of `rank`. A last, short step is evened out with the epoch's first samples.
    """

    _NUMBERS: ClassVar = {"seed": "uint64", "epoch": "uint64", "position": "uint64"}
    _RANGES: ClassVar = {"epoch": (0, 2**62)}

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        workers: int = 0,
        prefetch_factor: int = 2,
        collate: Callable[[list[Any]], Any] | None = None,
        device: str | Device | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DTypeError(f"a {type(dataset).__name__} lacks __len__ or __getitem__")
        self._dataset, self._collate = dataset, collate or _stacked
        self._rank, self._ranks = _at_least("rank", rank, 0), _at_least("world_size", world_size, 1)
        if rank >= world_size:
            raise InvalidArgumentError(f"there is no rank {rank} among {world_size}")
        if shuffle and seed is None and world_size > 1:
            raise InvalidArgumentError(
                "ranks that share shuffled data need a seed, the same on all"
            )
        self._step = _at_least("batch_size", batch_size, 1) * self._ranks
        self._workers = _at_least("workers", workers, 0)
        self._ahead = self._workers * _at_least("prefetch_factor", prefetch_factor, 1)
        self._shuffle, self._drop_last = shuffle, drop_last
        self._stream = get_device(device).create_stream()
        if seed is None and shuffle:
            seed = int(random.default_generator.bits(2, device=device).numpy().view(np.uint64)[0])
        self.seed = random.checked_seed(seed or 0)
        self.epoch = 0  # that of the next batch
        self.position = 0  # how many of its samples have been handed out, to all ranks
        self._resuming = False

    def load_state_dict(self, state: State) -> None:
        """The next iteration carries on where the saved loader was, even within an epoch."""
        super().load_state_dict(state)
        self._resuming = True

    def __len__(self) -> int:
        whole, rest = divmod(len(self._dataset), self._step)
        return whole + bool(rest and not self._drop_last)

    def _order(self, epoch: int) -> HostArray:
        count = len(self._dataset)
        if not self._shuffle:
            return np.arange(count)
        # NumPy's shuffles may change between its versions. The top bit keeps these numbers apart
        # from those of a generator with the same seed.
        counter = (2**63 + epoch * ((count + 1) // 2)) % 2**64
        (bits,) = CATALOGUE["random_bits"].evaluate(self.seed, counter, length=2 * count)
        return np.argsort(bits.view(np.uint64), kind="stable")

    def _share(self, order: HostArray, start: int) -> HostArray:
        count = min(self._step, len(order) - start)
        end = start + count + -count % self._ranks
        return order.take(np.arange(start + self._rank, end, self._ranks), mode="wrap")

    def _sample(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except Exception as error:
            error.add_note(f"while the DataLoader read sample {index}")
            raise

    def _load(self, indices: HostArray) -> tuple[Any, Event]:
        batch = self._collate([self._sample(index) for index in indices.tolist()])
        with self._stream:
            return _uploaded(batch, self._stream.device), self._stream.record()

    def _loaded(self, batches: Iterable[HostArray]) -> Iterator[tuple[Any, Event]]:
        if not self._workers:
            for indices in batches:  # not `map`, to which a sample's StopIteration means the end
                yield self._load(indices)
            return
        pool = ThreadPoolExecutor(self._workers, "DataLoader")
        try:
            futures = (pool.submit(self._load, indices) for indices in batches)
            pending = deque(itertools.islice(futures, self._ahead))
            while pending:
                loaded = pending.popleft().result()
                pending.extend(itertools.islice(futures, 1))
                yield loaded
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def __iter__(self) -> Iterator[Any]:
        if self.position and not self._resuming:  # the last epoch was left unfinished
            self.epoch, self.position = self.epoch + 1, 0
        self._resuming = False
        epoch, position, size = self.epoch, self.position, self._step
        order = self._order(epoch)
        if position > len(order):
            raise CheckpointError(f"the loader was at sample {position}, of only {len(order)}")
        end = len(order) - (size - 1 if self._drop_last else 0)
        batches = (self._share(order, start) for start in range(position, end, size))
        if position >= end:
            self.epoch, self.position = epoch + 1, 0
        for batch, uploaded in self._loaded(batches):
            self._stream.device.current_stream().wait(uploaded)
            position += size
            self.epoch, self.position = (epoch, position) if position < end else (epoch + 1, 0)
            yield batch
