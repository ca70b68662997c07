"""Data parallelism: every rank trains a replica, and `backward` averages their gradients."""

import contextlib
import copy
import itertools
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from device_sdk.host import DTypeError, Error, HostArray, InvalidArgumentError, views
from framework_core.array_api.conversion import asarray
from framework_core.autograd import engine
from framework_core.autograd.engine import Totals
from framework_core.autograd.graph import Edge, Gradient
from framework_core.core.formula import unrecorded
from framework_core.core.per_call import untraced
from framework_core.core.tensor import Tensor, ops
from framework_core.core.variable import AutogradError, Leaf, Scaling
from framework_core.distributed import job
from framework_core.distributed.buckets import Averaging, Bucket, arrange
from framework_core.distributed.collectives import all_gather, broadcast
from framework_core.distributed.groups import Group
from framework_core.io.state import State
from framework_core.nn.module import Module, unwrapped

#: Those that have other ranks, by age.
_replicas: "weakref.WeakValueDictionary[int, DataParallel]" = weakref.WeakValueDictionary()
_ages = itertools.count()
_thread = threading.local()  # has `busy` while a backward pass is averaging


class DataParallel(Module):
    """Stands in for `module`, whose parameters and buffers become those of the group's rank 0.

    While it exists, a backward pass that reaches any of the parameters leaves in each `grad` the
    mean over the ranks. Every rank of `group` must construct it, and run such passes in step.
    """

    def __init__(
        self, module: Module, *, group: Group | None = None, bucket_bytes: int = 8 << 20
    ) -> None:
        plain = module if isinstance(module, DataParallel) else unwrapped(module)
        if isinstance(plain, DataParallel) or not isinstance(plain, Module):
            raise DTypeError(f"DataParallel takes a module, not {type(plain).__name__}")
        if views.as_int(bucket_bytes, "bucket_bytes") < 1:
            raise InvalidArgumentError(f"bucket_bytes must be at least 1, not {bucket_bytes}")
        chosen = job.group_or_world(group)
        tensors = plain._arrays()
        for name, x in tensors.items():
            if x._is_sharded:
                raise InvalidArgumentError(
                    f"{name} is sharded. For such a model, shard the batch along an axis of its "
                    "mesh instead of using DataParallel."
                )
        self._adopt(module, chosen, bucket_bytes)
        if chosen.size > 1:
            with unrecorded():
                _broadcast_state(tensors, chosen)

    def _adopt(self, module: Module, group: Group, bucket_bytes: int) -> None:
        self.module = module
        self.__wrapped__: Module = unwrapped(module)  # which an enclosing module sees instead
        self._plan = _Plan(group, bucket_bytes)
        self._accumulating = False
        if group.size > 1:
            _replicas[next(_ages)] = self
            engine.run_pass, engine.pass_settings = _run_pass, _averaging

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.module(*inputs, **keywords)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes in this block add to `grad` on this rank alone.

        The next one outside it, or `average_gradients`, averages the whole sum.
        """
        previous, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = previous

    def average_gradients(self) -> None:
        """Averages every `grad` now. It is for steps whose backward passes all accumulated."""
        if self._plan.group.size > 1:
            _average(self._plan, self.named_parameters())

    # The rest makes the wrapper invisible to optimisers and checkpoints.

    @property
    def training(self) -> bool:
        return self.__wrapped__.training

    @training.setter
    def training(self, value: bool) -> None:
        self.__wrapped__.training = value

    def _members(self) -> dict[str, Any]:
        return self.__wrapped__._members()

    def train(self, training: bool = True) -> Self:
        self.__wrapped__.train(training)
        return self

    def state_dict(self) -> dict[str, Tensor | HostArray]:
        return self.__wrapped__.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.__wrapped__.load_state_dict(state)

    def __deepcopy__(self, memo: Any) -> Self:
        twin = object.__new__(type(self))
        twin._adopt(copy.deepcopy(self.module, memo), self._plan.group, self._plan.limit)
        return twin

    def __repr__(self) -> str:
        return f"DataParallel({self.module!r})"


def _check_alike(tensors: Mapping[str, Tensor], group: Group) -> None:
    """Ranks with unlike models would otherwise mix up their tensors, or wait for each other."""
    described = [f"{name} {x.dtype} {x.shape} {x.is_leaf}" for name, x in tensors.items()]
    own = np.array([len(tensors), zlib.crc32("\n".join(described).encode())], np.int64)
    everyone = all_gather(asarray(own, device=job.current().device), group=group).numpy()
    if odd := np.flatnonzero((everyone != everyone[0]).any(axis=1)).tolist():
        raise InvalidArgumentError(
            f"ranks {group.ranks[0]} and {group.ranks[odd[0]]} have different models: their "
            f"{everyone[0, 0]} and {everyone[odd[0], 0]} tensors differ in name, shape, dtype or "
            "whether they require gradients"
        )


def _broadcast_state(tensors: Mapping[str, Tensor], group: Group) -> None:
    _check_alike(tensors, group)
    unequal = []
    for name, x in {id(x): (name, x) for name, x in tensors.items()}.values():
        target = ops.copy(x) if x._constant else x
        broadcast(target, 0, group=group)
        if x._constant and target.numpy().tobytes() != x.numpy().tobytes():
            unequal.append(name)
    if unequal:
        raise InvalidArgumentError(
            f"{unequal[0]} is frozen, and differs from rank {group.ranks[0]}'s; freeze it later"
        )


class _Plan:
    """The buckets of one replica. They are arranged again when its parameters change."""

    def __init__(self, group: Group, limit: int) -> None:
        self.group, self.limit = group, limit
        self._leaves: list[Leaf] = []
        self._buckets: list[Bucket] = []

    def buckets(
        self, parameters: Mapping[str, Tensor], last_steps: Mapping[Leaf, int]
    ) -> list[tuple[Bucket, Group]]:
        leaves = [x._tracker for x in parameters.values()]
        if leaves != self._leaves:
            # Gradients are expected in the order in which this pass completes them on rank 0.
            times = np.array([last_steps.get(leaf, 0) for leaf in leaves], np.int64)
            with untraced():
                _check_alike(parameters, self.group)
                shared = asarray(
                    np.argsort(times, kind="stable")[::-1], device=job.current().device
                )
                broadcast(shared, 0, group=self.group)
                order = shared.numpy()
            listed = list(parameters.values())
            self._buckets = arrange([listed[i] for i in order], self.limit)
            self._leaves = leaves
        return [(bucket, self.group) for bucket in self._buckets]


def _average(plan: _Plan, parameters: Mapping[str, Tensor]) -> None:
    with unrecorded():
        Averaging(plan.buckets(parameters, {}), {}).finish({})


def _reached(
    replicas: Sequence[DataParallel], last_steps: Mapping[Leaf, int]
) -> Iterator[tuple[_Plan, dict[str, Tensor]]]:
    """Those that have to average. A parameter that several hold belongs to the newest."""
    taken: set[Leaf] = set()
    for replica in reversed(replicas):
        own = {n: x for n, x in replica.named_parameters().items() if x._tracker not in taken}
        leaves = {x._tracker for x in own.values()}
        taken |= leaves
        if not replica._accumulating and not leaves.isdisjoint(last_steps):
            yield replica._plan, own


def _averaging() -> object:
    return [
        (age, replica._accumulating, [x._tracker for x in replica.parameters()])
        for age, replica in _replicas.items()
    ]


def _run_pass(edge: Edge, seed: Gradient, retain: bool) -> Totals:
    replicas = list(_replicas.values())
    is_needed = not all(replica._accumulating for replica in replicas)
    last_steps = engine.last_steps(edge.target) if is_needed else {}
    reached = list(_reached(replicas, last_steps)) if last_steps else []
    if not reached:
        return engine.flow_back([(edge, seed)], retain)
    if hasattr(_thread, "busy"):
        raise AutogradError("a backward pass within another cannot reach DataParallel's parameters")
    buckets = [pair for plan, own in reached for pair in plan.buckets(own, last_steps)]
    averaging, _thread.busy = Averaging(buckets, last_steps), True
    try:
        totals = engine.flow_back(
            [(edge, seed)], retain, before=lambda node, so_far: averaging.advance(node.time, so_far)
        )
        averaging.finish(totals)
        for leaf in (leaf for bucket, _ in buckets for leaf in bucket.slots):
            leaf.scaling = Scaling.SCALED
    except Exception:
        with contextlib.suppress(Error):
            averaging.abandon()
        raise
    finally:
        del _thread.busy
    return totals
