"""Quantises modules: `prepare`, then training or `calibrate`, then `convert`."""

import copy
import inspect
import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

import framework_core as fc
from device_sdk.host import DTypeError, InvalidArgumentError
from device_sdk.host.arguments import suggestion
from framework_core import nn
from framework_core.distributed import DataParallel
from framework_core.nn.module import named_modules, replaced, unwrapped
from framework_core.quantization import layers
from framework_core.quantization.observer import Observer, check_percentile
from framework_core.quantization.progress import progress

#: By exact type: a subclass may compute anything.
_SIMULATED = {nn.Linear: layers.SimulatedLinear, nn.Conv2d: layers.SimulatedConv2d}
_INTEGER = {
    layers.SimulatedLinear: layers.IntegerLinear,
    layers.SimulatedConv2d: layers.IntegerConv2d,
}


def _module(model: Any) -> nn.Module:
    module = unwrapped(model)
    if not isinstance(module, nn.Module):
        raise DTypeError(f"the model must be a module, not {type(model).__name__}")
    return module


def _find(modules: Mapping[str, nn.Module], name: str) -> nn.Module:
    if name not in modules:
        hint = suggestion(str(name), filter(None, modules))
        raise InvalidArgumentError(f"the model has no module {name!r}. {hint}")
    return modules[name]


def _substituted(model: nn.Module, new: Mapping[int, nn.Module]) -> nn.Module:
    result: nn.Module = replaced(model, lambda x: new.get(id(x), x), {})
    return result


def _simulated(model: nn.Module) -> dict[str, layers.Simulated]:
    """Each under its first name."""
    named = reversed(named_modules(model).items())
    found = {id(x): (name, x) for name, x in named if isinstance(x, layers.Simulated)}
    if not found:
        raise InvalidArgumentError("the model has no prepared layer: use what `prepare` returns")
    return dict(reversed(found.values()))


def prepare(model: nn.Module, /, *, skip: Iterable[str] = (), momentum: float = 0.01) -> nn.Module:
    """A copy whose Linear and Conv2d layers round their inputs and weights as int8 will.

    In training, each layer's input range moves towards the batch's by `momentum`. `skip` names
    modules that stay float, with all that is within them.
    """
    if not 0 <= momentum <= 1:
        raise InvalidArgumentError(f"momentum must be from 0 to 1, not {momentum}")
    given, copies = (model, unwrapped(model)), dict[int, Any]()
    model = copy.deepcopy(_module(model), copies)
    if any(isinstance(x, DataParallel) for x in (*given, *copies.values())):
        raise DTypeError(
            "a copy of a DataParallel would not average its gradients: prepare its `module`, "
            "and wrap the result"
        )
    modules = named_modules(model)
    if any(isinstance(x, layers.Simulated | layers.Integer) for x in modules.values()):
        raise InvalidArgumentError("the model is already prepared or converted")
    names = [skip] if isinstance(skip, str) else skip
    skipped = {id(x) for name in names for x in _find(modules, name).modules()}
    new = {
        id(x): _SIMULATED[type(x)](x, momentum)
        for x in model.modules()
        if isinstance(x, nn.Linear | nn.Conv2d)
        and type(x) in _SIMULATED
        and x.weight.size
        and id(x) not in skipped
    }
    if not new:
        raise InvalidArgumentError("the model has no Linear or Conv2d layer left to quantise")
    return _substituted(model, new)


def _run_batch(model: nn.Module, batch: Any, number: int) -> None:
    keywords = batch if isinstance(batch, Mapping) else {}
    arguments = () if keywords else batch if isinstance(batch, tuple) else (batch,)
    try:
        inspect.signature(model.forward).bind(*arguments, **keywords)
    except TypeError as error:
        raise DTypeError(
            f"batch {number} does not suit the model's forward: {error}. Give inputs without labels"
        ) from None
    model(*arguments, **keywords)


def calibrate(
    model: nn.Module, /, batches: Iterable[Any], *, percentile: float | None = None
) -> None:
    """Sets a prepared model's ranges from what it sees, evaluated in float, of these batches.

    A batch is the model's argument, a tuple of them, or a dict of keywords. Ranges are min-max,
    or clip all beyond `percentile` at either end. After an error they are as they were.
    """
    check_percentile(percentile)
    model = _module(model)
    found, modes = _simulated(model), [(x, x.training) for x in model.modules()]
    if isinstance(batches, fc.Tensor | np.ndarray):
        raise DTypeError("calibrate takes several batches: put a single one in a list")
    observers = {name: Observer(f"the input of the layer {name!r}", percentile) for name in found}
    try:
        model.eval()
        for name, layer in found.items():
            layer._observer = observers[name]
        total = len(batches) if isinstance(batches, Sized) else None
        with fc.no_grad(), progress("Calibrating", total) as advance:
            for number, batch in enumerate(batches):
                _run_batch(model, batch, number)
                advance(1)
    finally:
        for layer in found.values():
            layer._observer = None
        for module, training in modes:
            module.training = training
    seen = {name: observer for name, observer in observers.items() if observer.has_values}
    if not seen:
        raise InvalidArgumentError("the calibration data is empty: no layer has seen a value")
    for name, observer in seen.items():
        ends = found[name].input_range
        ends[...] = fc.asarray(observer.range(), dtype=ends.dtype, device=ends.device)


def _norms(model: nn.Module, fuse: Iterable[tuple[str, str]]) -> dict[int, nn.BatchNorm]:
    """The batch norm to fold into each layer. One that is used in two places is left alone."""
    modules = named_modules(model)
    places = [id(x) for x in modules.values()]
    norms = {
        id(layer): norm
        for chain in modules.values()
        if isinstance(chain, nn.Sequential) and type(chain).forward is nn.Sequential.forward
        for layer, norm in itertools.pairwise(map(unwrapped, chain._layers))
        if isinstance(layer, layers.SimulatedConv2d)
        and type(norm) is nn.BatchNorm
        and places.count(id(layer)) == places.count(id(norm)) == 1
    }
    for pair in fuse:
        if isinstance(pair, str) or len(pair) != 2:
            raise InvalidArgumentError(f"fuse takes pairs of names, and {pair!r} is none")
        layer, norm = (_find(modules, name) for name in pair)
        if not isinstance(layer, layers.Simulated) or type(norm) is not nn.BatchNorm:
            raise InvalidArgumentError(f"{pair!r} is not a prepared layer and a BatchNorm")
        if norm.running_mean.shape != layer.weight.shape[:1]:
            raise InvalidArgumentError(f"the modules {pair!r} differ in their number of channels")
        if any((key == id(layer)) != (other is norm) for key, other in norms.items()):
            raise InvalidArgumentError(f"one of {pair!r} would be fused with two modules")
        norms[id(layer)] = norm
    return norms


def convert(model: nn.Module, /, *, fuse: Iterable[tuple[str, str]] = ()) -> nn.Module:
    """A copy of a prepared model for inference, with layers that run on integer kernels.

    A BatchNorm is folded into the Conv2d before it in a Sequential. `fuse` names further pairs of
    a layer and the BatchNorm that alone reads its result.
    """
    model = copy.deepcopy(_module(model))
    found, norms = _simulated(model), _norms(model, fuse)
    new: dict[int, nn.Module] = {id(norm): layers.Folded() for norm in norms.values()}
    for name, layer in found.items():
        new[id(layer)] = _INTEGER[type(layer)](name, layer, norms.get(id(layer)))
    return _substituted(model, new).eval()
