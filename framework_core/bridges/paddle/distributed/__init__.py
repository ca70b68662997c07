"""`paddle.distributed` on the device: its collective slots, and the resharding of its tensors."""

import ctypes
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from device_sdk.host import UnsupportedError
from device_sdk.host.backends import Backend
from framework_core.bridges.paddle.distributed import legacy_ops, resharding
from framework_core.bridges.paddle.distributed.job import Job
from framework_core.bridges.paddle.distributed.slots import Slots

_EXPORTS = ("serve_ranks", "on_compute_stream", "for_collectives", "choose_group", "give_context")
#: A custom device's communicators are found by id alone, so a program's groups start here.
_STATIC_IDS = 1 << 20


def install(paddle: ModuleType, shim: ctypes.PyDLL, plugin: Backend) -> None:
    """Nothing is connected until the script makes a group."""
    for name in _EXPORTS:
        getattr(shim, f"dsdk_paddle_{name}").restype = ctypes.py_object
    core, job = paddle.base.core, Job(paddle.base.core, plugin)
    slots = Slots(job, lambda work: shim.dsdk_paddle_on_compute_stream(ctypes.py_object(work)))
    reshard = functools.partial(resharding.reshard, job)
    shim.dsdk_paddle_serve_ranks(ctypes.py_object(slots), ctypes.py_object(reshard))
    legacy_ops.install(paddle, plugin.name, shim.dsdk_paddle_choose_group)
    _join_groups_when_made(paddle, shim, job, slots)
    _gather_for_numpy(paddle, plugin.name)
    _name_backend_in_spawn()
    _refuse_lost_gradients(paddle, job)

    # Paddle's group for a custom device ignores these, so two ranks that both send would deadlock.
    core.ProcessGroupCustom._start_coalescing = lambda group: slots.start_batch()
    core.ProcessGroupCustom._end_coalescing = lambda group, tasks=None: slots.end_batch()
    # ReduceOp.AVG asks for this, which the wheel lacks. From 2.10 on, the slots get the op.
    vars(core).setdefault("nccl_version", lambda: 21000)


def _join_groups_when_made(paddle: ModuleType, shim: ctypes.PyDLL, job: Job, slots: Slots) -> None:
    """Paddle would connect the ranks at their first call, to which some may never come."""
    core, dist = paddle.base.core, paddle.distributed

    def join(group: Any, make_communicator: Callable[[int], object]) -> None:
        device = job.plugin.open([dist.ParallelEnv().device_id])

        def connect() -> None:
            make_communicator(device.index)
            shim.dsdk_paddle_give_context(device.index, group.id)

        with slots.offering(job.group(f"group {group.id}", group.ranks, device)):
            shim.dsdk_paddle_for_collectives(device.index, ctypes.py_object(connect))

    eager = dist.communication.group.Group
    programs = vars(importlib.import_module(f"{dist.__name__}.auto_parallel.static.process_group"))
    static, new_id = programs["ProcessGroup"], programs["_new_ring_id"]
    programs["_new_ring_id"] = lambda: new_id() + _STATIC_IDS * job.is_ours()
    construct, instantiate = eager.__init__, static.instantiate

    @functools.wraps(construct)
    def join_eager(group: Any, *arguments: Any, **keywords: Any) -> None:
        construct(group, *arguments, **keywords)
        if isinstance(group.process_group, core.ProcessGroupCustom) and job.is_ours():
            join(group, group.process_group.get_comm_name)

    def join_static(group: Any) -> None:
        """Paddle's own way for a custom device makes a communicator that its kernels never get."""
        own, create = dist.get_rank(), core.CommContextManager.create_xccl_comm_context

        def make_communicator(index: int) -> None:
            store, place = core.create_or_get_global_tcp_store(), core.Place()
            place.set_place(core.CustomPlace(job.plugin.name, index))
            create(store, str(group.id), place, group.local_rank(own), group.nranks, "")

        if not job.is_ours():
            instantiate(group)
        elif group.id and group.nranks > 1 and own in group.ranks and not group.is_instantiate():
            join(group, make_communicator)
        group._is_instantiate = True

    eager.__init__, static.instantiate = join_eager, join_static


def _name_backend_in_spawn() -> None:
    """`spawn` chooses xccl, and does not tell its processes, which would then take gloo."""
    spawn = vars(importlib.import_module("paddle.distributed.spawn"))
    prepare = spawn["_prepare_trainer_env"]

    def variables(cluster: Any, trainer: Any, backend: str | None = None) -> Any:
        named = {"PADDLE_DISTRI_BACKEND": backend} if backend == "xccl" else {}
        return prepare(cluster, trainer, backend) | named

    spawn["_prepare_trainer_env"] = variables


def _refuse_lost_gradients(paddle: ModuleType, job: Job) -> None:
    """In a program `c_identity` has no gradient, and the layers before it would get none."""
    plain, is_traced = paddle._C_ops.c_identity, paddle.base.dygraph.base.in_to_static_mode

    def c_identity(x: Any, *rest: Any) -> Any:
        if is_traced() and paddle.is_grad_enabled() and not x.stop_gradient and job.is_ours():
            raise UnsupportedError(
                "jit.to_static cannot train fleet's tensor-parallel layers, because Paddle gives "
                "c_identity no gradient there. Use distributed.to_static, or paddle.no_grad()."
            )
        return plain(x, *rest)

    paddle._C_ops.c_identity = c_identity


def _gather_for_numpy(paddle: ModuleType, name: str) -> None:
    """Paddle does that for its own devices, and crashes for a custom one."""
    read, dist = paddle.Tensor.numpy, paddle.distributed

    @functools.wraps(read)
    def numpy(x: Any, *arguments: Any, **keywords: Any) -> Any:
        place = x.place if x.is_dist() and x._is_initialized() else None
        if place is not None and place.is_custom_place() and place.custom_device_type() == name:
            mesh = x.process_mesh
            x = dist.reshard(x.detach(), mesh, [dist.Replicate()] * mesh.ndim)._local_value()
        return read(x, *arguments, **keywords)

    paddle.Tensor.numpy = numpy
