"""Adds the device to the closed lists of device names that libraries keep.

Each function gets one module of a library, after the user has imported it. A library that is left
to choose a device then takes this one, as it would a GPU. Calls for other devices pass through.
"""

import abc
import functools
import importlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from framework_core.bridges.torch.importing import replace_everywhere, when_imported

#: More than any model needs.
_UNKNOWN_CAPACITY = 1 << 50


def _name() -> str:
    return str(torch._C._get_privateuse1_backend_name())


def _is_available() -> bool:
    """It is not if the plugin failed during `import torch`."""
    return bool(torch.get_device_module(_name()).is_available())


def _is_ours(device: Any) -> bool:
    """As in PyTorch, a bare index stands for a device of the accelerator."""
    if isinstance(device, int):
        return device >= 0 and _is_available()
    return str(device).partition(":")[0] == _name()


def _device(index: int | None = None) -> Any:
    current = torch.get_device_module(_name()).current_device
    return torch.device(_name(), current() if index is None else index)


def _device_of_rank(local_rank: int) -> Any:
    return _device(local_rank % torch.accelerator.device_count())


def _backend() -> str:
    return str(torch.distributed.get_default_backend_for_device(_name()))


def _is_out_of_memory(original: Callable[[Any], bool], error: Any) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or original(error)


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method, or a module's function, by one that gets the original first."""
    original = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def replacement(*given: Any, **keywords: Any) -> Any:
            return wrapper(original, *given, **keywords)

        if inspect.ismodule(owner):
            replace_everywhere(original, replacement)
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(replacement) if is_static else replacement)

    return replace


class _Moving:
    """A file or a slice of safetensors that reads into host memory, and then moves each tensor."""

    def __init__(self, source: Any, device: Any) -> None:
        self._source, self._device = source, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_Moving":
        self._source.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._source.__exit__(*exception)

    def __getitem__(self, key: Any) -> Any:
        return self._source[key].to(self._device)

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._source.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}


def _safetensors(module: Any) -> None:
    original = module.safe_open

    class safe_open(metaclass=abc.ABCMeta):  # noqa: B024 - for isinstance
        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **how: Any) -> Any:
            if framework in ("pt", "torch", "pytorch") and _is_ours(device):
                return _Moving(original(filename, framework, "cpu", **how), torch.device(device))
            return original(filename, framework, device, **how)

    safe_open.register(original)
    safe_open.register(_Moving)
    replace_everywhere(original, safe_open)


def _kernels(module: Any) -> None:
    """It has no kernels for the device, so each layer keeps its own `forward`."""
    _around(module, "_validate_device_type")(lambda check, name: _is_ours(name) or check(name))


def _accelerate_state(module: Any) -> None:
    """Each rank would believe that it is alone, and train by itself."""
    kinds = module.DistributedType

    @_around(module.PartialState, "_prepare_backend")
    def _(prepare: Any, self: Any, *given: Any, **keywords: Any) -> Any:
        backend, kind = prepare(self, *given, **keywords)
        is_rank = int(os.environ.get("LOCAL_RANK", -1)) >= 0
        if kind == kinds.NO and is_rank and _is_ours(self.default_device):
            return backend or _backend(), kinds.MULTI_GPU
        return backend, kind

    @_around(module.PartialState, "set_device")
    def _(set_device: Any, self: Any) -> None:
        is_open = self.device is None and self.distributed_type == kinds.MULTI_GPU
        if is_open and _is_ours(self.default_device):
            self.device = _device_of_rank(self.local_process_index)
            torch.accelerator.set_device_index(self.device)
        set_device(self)


def _accelerate_launch(module: Any) -> None:
    """It would count no devices, and start one process. Other callers must not get this answer."""
    listed = module.get_distributed_backend
    module.get_distributed_backend = lambda name: _backend() if _is_ours(name) else listed(name)


def _accelerate_modeling(module: Any) -> None:
    """`device_map="auto"` would quietly pass over a plugin that does not report its capacity."""

    @_around(module, "get_accelerator_free_memory")
    def _(free_memory: Any, device_module: Any, device_index: int) -> Any:
        try:
            return free_memory(device_module, device_index)
        except NotImplementedError:
            if device_module is not torch.accelerator:
                raise
            return _UNKNOWN_CAPACITY


def _accelerate_memory(module: Any) -> None:
    _around(module, "should_reduce_batch_size")(_is_out_of_memory)


def _transformers_arguments(module: Any) -> None:
    _around(module, "is_torch_bf16_gpu_available")(lambda other: _is_available() or other())

    @_around(vars(module.TrainingArguments)["_setup_devices"], "func")
    def _(choose: Any, self: Any) -> Any:
        device = choose(self)
        if self.distributed_state is None or not _is_ours(self.distributed_state.device):
            return device
        self._n_gpu = 1
        return _device(self.distributed_state.device.index)


def _transformers_trainer(module: Any) -> None:
    """A resumed run draws the same dropout masks as one that was never stopped."""

    def file(trainer: Any, folder: str) -> Path:
        return Path(folder, f"rng_state_{_name()}_{trainer.args.process_index}.pth")

    @_around(module.Trainer, "_save_rng_state")
    def _(save: Any, self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if _is_ours(device := self.args.device):
            torch.save(
                torch.get_device_module(device).get_rng_state(device), file(self, output_dir)
            )

    @_around(module.Trainer, "_load_rng_state")
    def _(load: Any, self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint and _is_ours(device := self.args.device) and file(self, checkpoint).exists():
            state = torch.load(file(self, checkpoint), weights_only=True)
            torch.get_device_module(device).set_rng_state(state, device)


def _transformers_modeling(module: Any) -> None:
    """One block of the model's size warms nothing here, and may exceed the largest allocation."""

    @_around(module, "caching_allocator_warmup")
    def _(warm: Any, model: Any, places: dict[str, Any], *given: Any, **keywords: Any) -> Any:
        others = {name: device for name, device in places.items() if not _is_ours(device)}
        return warm(model, others, *given, **keywords)


def _transformers_pipelines(module: Any) -> None:
    @_around(module.Pipeline, "__init__")
    def _(initialize: Any, self: Any, model: Any, *given: Any, **keywords: Any) -> None:
        device, places = keywords.get("device"), getattr(model, "hf_device_map", None)
        if places is None and _is_available():
            if device is None:
                keywords["device"] = model.device if _is_ours(model.device) else _device()
            elif isinstance(device, int) and _is_ours(device):
                keywords["device"] = _device(device)
        initialize(self, model, *given, **keywords)
        if places and _is_ours(first := next(iter(places.values()))):
            self.device = torch.device(first)


def _sentence_transformers(module: Any) -> None:
    @_around(module, "get_device_name")
    def _(choose: Any) -> Any:
        if not _is_available():
            return choose()
        rank = int(os.environ.get("LOCAL_RANK", -1))
        return str(_device() if rank < 0 else _device_of_rank(rank))


def _lightning_accelerator(base: Any) -> Any:
    class PluginAccelerator(base):  # type: ignore[misc]
        name = staticmethod(_name)
        is_available = staticmethod(_is_available)
        auto_device_count = staticmethod(torch.accelerator.device_count)

        def __init__(self) -> None:
            _device()  # a plugin that failed says why

        def __reduce__(self) -> Any:
            return _restored_accelerator, (base.__module__.rpartition(".")[0],)

        def setup_device(self, device: Any) -> None:
            if not _is_ours(device):
                raise ValueError(f"the accelerator is {_name()}, but the strategy uses {device}")
            torch.accelerator.set_device_index(_device(device.index))

        def teardown(self) -> None:
            torch.accelerator.empty_cache()

        def get_device_stats(self, device: Any) -> Any:
            return torch.accelerator.memory_stats(device)

        @staticmethod
        def parse_devices(devices: Any) -> list[int]:
            """As for GPUs: a count, -1 for all, or indices; each may be text."""
            chosen, present = devices, list(range(torch.accelerator.device_count()))
            if isinstance(devices, str):
                numbers = [int(part) for part in devices.split(",") if part.strip()]
                chosen = numbers if "," in devices else int(devices)
            if isinstance(chosen, int):
                chosen = {-1: present, 1: [_device().index]}.get(chosen, range(chosen))
            if not chosen or len(set(chosen) & set(present)) < len(chosen):
                raise ValueError(f"devices={devices!r} does not fit {_name()}, which has {present}")
            return list(chosen)

        @staticmethod
        def get_parallel_devices(devices: list[int]) -> list[Any]:
            return [_device(index) for index in devices]

    return PluginAccelerator


def _registry(accelerators: Any) -> Any:
    """The Trainer's, or Fabric's."""
    return vars(accelerators).get("AcceleratorRegistry") or accelerators.ACCELERATOR_REGISTRY


def _restored_accelerator(package: str) -> Any:
    """In a process that Lightning has spawned."""
    return _registry(importlib.import_module(package)).get(_name())


def _lightning(module: Any, connector: str, precision: str, plugin: str) -> None:
    """Its registry takes the accelerator, but its connector pairs it with the CPU and with CUDA."""
    kind = _lightning_accelerator(module.Accelerator)
    _registry(module).register(_name(), kind, description="A device-sdk plugin")
    owner = getattr(module, connector)
    _around(owner, "_choose_auto_accelerator")(
        lambda other: _name() if _is_available() else other()
    )

    @_around(owner, "_choose_gpu_accelerator_backend")
    def _(choose: Any) -> Any:
        """Without a GPU it would refuse."""
        has_gpu = torch.cuda.is_available() or torch.mps.is_available()
        return choose() if has_gpu else _name()

    @_around(owner, "_choose_strategy")
    def _(choose: Any, self: Any) -> Any:
        strategy = choose(self)
        if isinstance(self.accelerator, kind) and type(strategy) is module.SingleDeviceStrategy:
            return module.SingleDeviceStrategy(device=self._parallel_devices[0])
        return strategy

    @_around(owner, "_check_and_init_precision")
    def _(choose: Any, self: Any) -> Any:
        is_mixed = getattr(self, precision).endswith("-mixed") and getattr(self, plugin) is None
        if is_mixed and isinstance(self.accelerator, kind):
            return module.MixedPrecision(getattr(self, precision), _name())
        return choose(self)


def _lightning_ddp(module: Any, method: str) -> None:
    """With any ids, it makes a CUDA stream."""

    @_around(module.DDPStrategy, method)
    def _(ids: Any, self: Any) -> Any:
        return None if _is_ours(self.root_device) else ids(self)


def _lightning_profiler(module: Any) -> None:
    @_around(module.PyTorchProfiler, "_default_activities")
    def _(listed: Any, self: Any) -> Any:
        return listed(self) + [module.ProfilerActivity.PrivateUse1] * _is_available()


def _lightning_memory(module: Any) -> None:
    _around(module, "is_oom_error")(_is_out_of_memory)


def install() -> None:
    adaptations: dict[str, Callable[[Any], None]] = {
        "accelerate.commands.launch": _accelerate_launch,
        "accelerate.state": _accelerate_state,
        "accelerate.utils.memory": _accelerate_memory,
        "accelerate.utils.modeling": _accelerate_modeling,
        "kernels._internals.layer.kernelize": _kernels,
        "safetensors": _safetensors,
        "sentence_transformers.util.environment": _sentence_transformers,
        "transformers.modeling_utils": _transformers_modeling,
        "transformers.pipelines.base": _transformers_pipelines,
        "transformers.trainer": _transformers_trainer,
        "transformers.training_args": _transformers_arguments,
    }
    for trainer in ("lightning.pytorch", "pytorch_lightning"):
        adaptations |= {
            f"{trainer}.trainer.connectors.accelerator_connector": lambda module: _lightning(
                module, "_AcceleratorConnector", "_precision_flag", "_precision_plugin_flag"
            ),
            f"{trainer}.strategies.ddp": lambda x: _lightning_ddp(x, "determine_ddp_device_ids"),
            f"{trainer}.profilers.pytorch": _lightning_profiler,
            f"{trainer}.utilities.memory": _lightning_memory,
        }
    for fabric in ("lightning.fabric", "lightning_fabric"):
        adaptations |= {
            f"{fabric}.connector": lambda module: _lightning(
                module, "_Connector", "_precision_input", "_precision_instance"
            ),
            f"{fabric}.strategies.ddp": lambda x: _lightning_ddp(x, "_determine_ddp_device_ids"),
        }
    for name, adapt in adaptations.items():
        when_imported(name, adapt)
