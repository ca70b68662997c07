"""The process group. Tensors on the device go through its channels, and all others to gloo."""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from device_sdk.host import DeviceError
from device_sdk.host.collectives import Rendezvous
from framework_core.bridges.torch import tensors
from framework_core.bridges.torch.distributed.calls import Call, shown
from framework_core.bridges.torch.distributed.channels import Channel, OwnMessages, run_alone
from framework_core.bridges.torch.distributed.job import Job, server_of
from framework_core.bridges.torch.distributed.staging import create_gloo
from framework_core.bridges.torch.distributed.work import Works
from framework_core.bridges.torch.entering import entry

NAME = "device_sdk"
_CPU = torch.device("cpu")


def _first(operands: Any) -> Any:
    if not isinstance(operands, list | tuple):
        return operands if isinstance(operands, torch.Tensor) else None
    return next((x for x in map(_first, operands) if x is not None), None)


def _one(operands: Any) -> Any:
    """PyTorch's lists are from the time when a rank could have several devices."""
    if isinstance(operands, torch.Tensor):
        return operands
    if len(operands) > 1:
        raise ValueError(f"a collective takes one tensor from each rank, not {len(operands)}")
    return operands[0]


def _list(operands: Any) -> Any:
    return operands[0] if operands and isinstance(operands[0], list | tuple) else operands


def _reduction(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _for_the_device(method: Callable[..., Any]) -> Callable[..., Any]:
    """Passes a call whose tensors are not on the device to the same method of the CPU's group."""
    entered = entry(method)

    @functools.wraps(method)
    def choose(self: "ProcessGroup", *given: Any, **keywords: Any) -> Any:
        if (x := _first([*given, *keywords.values()])) is not None and tensors.is_ours(x):
            work = entered(self, *given, **keywords)
        else:
            work = getattr(self._cpu, method.__name__)(*given, **keywords)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    return choose


def _address_for_gloo(meeting: Rendezvous) -> str | None:
    """It would take the host name's address, which on many systems is a loopback one."""
    meeting.share(b"")  # so that a time-out is not suppressed below
    with contextlib.suppress(DeviceError, OSError):
        machines, address = meeting.place()
        if machines > 1 and "GLOO_SOCKET_IFNAME" not in os.environ:
            own = socket.gethostbyname(socket.gethostname())
            return address if ipaddress.ip_address(own).is_loopback else None
    return None


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """It is also its own backend for the device, since Python cannot subclass `Backend` in 2.13."""

    supports_splitting, supports_coalescing, options = True, False, None

    def __init__(
        self, job: Job | None, store: Any, name: str, ranks: list[int], rank: int, timeout: float
    ) -> None:
        """`ranks` are the members' numbers in the job. Without a job, it is the default group."""
        super().__init__(rank, len(ranks))
        self._ranks, self._rank, self._timeout = ranks, rank, timeout
        self._title = f"group {name[:8]} of ranks {ranks}" if job else "the default group"
        meeting = Rendezvous(store, "gloo", ranks, ranks[rank], timeout, server=server_of(store))
        store = dist.PrefixStore(meeting.prefix, store)
        self._job, self._is_default = job or Job(store, rank), job is None
        self._channels: dict[tuple[int, int] | None, Channel] = {}
        self._own_messages = OwnMessages()
        self._coalesced: list[Any] | None = None

        gloo = create_gloo(store, rank, len(ranks), timeout, _address_for_gloo(meeting))
        gloo.options.global_ranks_in_group, gloo.options.group_name = ranks, name
        self._cpu = dist.ProcessGroup(store, rank, len(ranks))
        for group in (self, self._cpu):
            group._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    # ---- What PyTorch asks of a group and of its backend -------------------------------------

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._cpu.get_group_store()

    @property
    def _device_types(self) -> list[Any]:
        return [_CPU, torch.device(torch._C._get_privateuse1_backend_name())]

    def _get_backend(self, device: Any) -> Any:
        is_ours = torch.device(device).type == torch._C._get_privateuse1_backend_name()
        return self if is_ours else self._cpu._get_backend(device)

    def get_backend(self, device: Any) -> Any:
        return self._get_backend(device)

    def eager_connect_single_device(self, device: Any) -> None:
        """Only this call tells a group in Python of its `device_id`."""
        self.bound_device_id = device

    def _set_sequence_number_for_group(self) -> None:
        """The channels number their calls themselves."""

    def split_group(
        self, ranks: Sequence[int], timeout: timedelta, group_name: str, group_desc: Any, **_: Any
    ) -> "ProcessGroup | None":
        if self._rank not in ranks:
            return None
        members, rank = [self._ranks[x] for x in ranks], ranks.index(self._rank)
        store = dist.PrefixStore(f"{group_name}/{members}/", self.get_group_store())
        group = ProcessGroup(self._job, store, group_name, members, rank, timeout.total_seconds())
        group._set_group_name(group_name)
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        """A communicator that has been joined also keeps the time-out that it had then."""
        self._cpu.set_timeout(timeout)
        self._timeout = timeout.total_seconds()
        for channel in self._channels.values():
            channel.log.timeout = self._timeout

    def _start_coalescing(self, device: Any) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: Any) -> Works:
        works, self._coalesced = self._coalesced, None
        return Works(works or [])

    def _leave(self, error: BaseException | None) -> None:
        channels = list(self._channels.values())
        try:
            if channels:
                logs = [channel.log for channel in channels]
                self._job.watchdog.settle([] if error else logs)
                for log in logs * (not self._job.watchdog.has_failed):
                    log.abandon()
            if self._is_default:
                self._job.close(error)
        finally:
            for channel in channels:
                channel.close()

    def shutdown(self) -> None:
        """It waits for the calls so far, unless an exception is being handled."""
        error = sys.exception()
        self._leave(None if isinstance(error, SystemExit) and not error.code else error)
        self._cpu.shutdown()

    def abort(self) -> None:
        self._leave(InterruptedError("the group was aborted"))
        self._cpu.abort()

    # ---- Collectives -------------------------------------------------------------------------

    def _channel(self, pair: tuple[int, int] | None = None) -> Channel:
        """The group's own, or the one for the messages from one of its ranks to another."""
        if pair not in self._channels:
            name, ranks, sender = self._title, self._ranks, None
            if pair is not None:
                sender, receiver = ranks = [self._ranks[x] for x in pair]
                name = f"the messages from rank {sender} to rank {receiver} in {name}"
            self._channels[pair] = Channel(self._job, name, ranks, self._timeout, sender)
        return self._channels[pair]

    def _run(self, opts: Any, build: Callable[..., None], *calls: Sequence[Any]) -> Any:
        """Each of `calls` has the arguments for one call of `build`."""
        call = Call(self._ranks, self._rank)
        for arguments in calls:
            build(call, *arguments)
        if len(self._ranks) == 1:
            return run_alone(call)
        return self._channel().submit(call, is_async=getattr(opts, "asyncOp", True))

    @_for_the_device
    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Any:
        return self._run(opts, Call.all_reduce, (_one(tensors), _reduction(opts or op)))

    @_for_the_device
    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.all_reduce, *((x, _reduction(opts)) for x in tensors))

    @_for_the_device
    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Any:
        how = _reduction(op if isinstance(opts, int) else opts)
        return self._run(opts, Call.reduce, (_one(tensors), how, _root(opts)))

    @_for_the_device
    def broadcast(self, tensors: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.broadcast, (_one(tensors), _root(opts)))

    @_for_the_device
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.all_gather, (_list(outputs), _one(inputs)))

    @_for_the_device
    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._run(
            opts, Call.all_gather, *zip(zip(*outputs, strict=True), inputs, strict=True)
        )

    @_for_the_device
    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.all_gather_single, (output, input))

    @_for_the_device
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.all_gather_single, *zip(outputs, inputs, strict=True))

    @_for_the_device
    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.gather, (_list(outputs), _one(inputs), _root(opts)))

    @_for_the_device
    def gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.gather_single, (output, input, _root(opts)))

    @_for_the_device
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.scatter, (_one(outputs), _list(inputs), _root(opts)))

    @_for_the_device
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._run(
            opts, Call.reduce_scatter, (_one(outputs), _list(inputs), _reduction(opts))
        )

    @_for_the_device
    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.reduce_scatter_single, (output, input, _reduction(opts)))

    @_for_the_device
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        calls = ((*pair, _reduction(opts)) for pair in zip(outputs, inputs, strict=True))
        return self._run(opts, Call.reduce_scatter_single, *calls)

    @_for_the_device
    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._run(opts, Call.all_to_all, (outputs, inputs))

    @_for_the_device
    def all_to_all_single(
        self, output: Any, input: Any, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Any:
        return self._run(opts, Call.all_to_all_single, (output, input, output_rows, input_rows))

    # The older names, which libraries still use.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        """It is gloo's until the group has been made for the device or has used it."""
        if not isinstance(opts, dist.BarrierOptions):
            opts, timeout = dist.BarrierOptions(), opts or timeout
            opts.timeout = timeout or opts.timeout
        backend, _ = dist.distributed_c10d._world.pg_map.get(self, (NAME, None))
        is_ours = NAME in backend or self.bound_device_id or None in self._channels
        if len(self._ranks) == 1 or not is_ours:
            opts.device = _CPU
            return self._cpu.barrier(opts)
        call = Call(self._ranks, self._rank)
        call.texts.append("barrier()")
        work = self._channel().submit(call)
        if opts.timeout > timedelta(0) and not opts.asyncOp:
            work.wait(opts.timeout)
        return work

    # ---- Messages ----------------------------------------------------------------------------

    def _message(self, x: Any, peer: int, tag: int, *, sends: bool) -> Any:
        if not 0 <= peer < len(self._ranks):
            raise ValueError(f"a group of {len(self._ranks)} ranks has no rank {peer}")
        pair = (self._rank, peer) if sends else (peer, self._rank)
        call = Call([self._ranks[rank] for rank in pair], 0 if sends else 1)
        call.texts.append(f"send/recv({shown(x)}{f', tag {tag}' if tag else ''})")
        array = call.source(x) if sends else call.target(x)
        if peer == self._rank:
            own = self._own_messages
            return own.send(call, array) if sends else own.receive(call, array)
        call.exchange(*(({1: array}, {}) if sends else ({}, {0: array})))
        return self._channel(pair).submit(call)

    @_for_the_device
    def send(self, tensors: Any, dstRank: int, tag: int) -> Any:
        return self._message(_one(tensors), dstRank, tag, sends=True)

    @_for_the_device
    def recv(self, tensors: Any, srcRank: int, tag: int) -> Any:
        return self._message(_one(tensors), srcRank, tag, sends=False)

    @_for_the_device
    def recv_anysource(self, tensors: Any, tag: int) -> Any:
        raise ValueError("a tensor on the device is received from one rank: give its `src`")


#: The job of a default group that is not ours, with that group.
_guest: list[tuple[Any, Job]] = []


def _current_job() -> Job:
    world = dist.group.WORLD
    if isinstance(world, ProcessGroup):
        return world._job
    if not _guest or _guest[0][0] is not world:
        if _guest:
            _guest.pop()[1].close(None)
        _guest.append((world, Job(dist.distributed_c10d._get_default_store(), world.rank())))
    return _guest[0][1]


def create_group(place: Any, options: Any) -> ProcessGroup:
    job = _current_job() if dist.is_initialized() else None
    ranks = list(place.global_ranks_in_group or range(place.group_size))
    timeout = place.timeout.total_seconds()
    return ProcessGroup(job, place.store, place.group_id, ranks, place.group_rank, timeout)
