"""Post-training quantisation of an ONNX model, from its file to the new one."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import numpy as np

from device_sdk.host import Device, InvalidArgumentError, UnsupportedError, files, get_device
from framework_core.io.safetensors import PathLike
from framework_core.onnx import reader
from framework_core.onnx.specs import spec_of
from framework_core.quantization import preprocessing
from framework_core.quantization.calibration import Calibrator
from framework_core.quantization.network import Network, names_in
from framework_core.quantization.observer import check_percentile
from framework_core.quantization.plan import Plan, make_plan
from framework_core.quantization.products import find_products
from framework_core.quantization.qdq import Writer
from framework_core.quantization.report import Report
from framework_core.quantization.samples import CalibrationData, Samples

_MAX_REPEATS = 1024  # of a sample, so that a declared extent cannot take any amount of memory


def _sources(model: object, calibration: object, device: Device) -> Iterator[PathLike]:
    if isinstance(model, str | os.PathLike):
        yield from reader.files_of(files.expanded(model))
    if isinstance(calibration, str | os.PathLike):
        yield files.expanded(calibration)
    yield from files.files_of(device)


def _check_batch(samples: Samples) -> None:
    if (size := samples.fixed_batch) and size > _MAX_REPEATS * samples.count:
        raise InvalidArgumentError(
            f"the model takes batches of {size:,}, and {samples.count:,} calibration samples are "
            f"too few to fill one: each is repeated at most {_MAX_REPEATS} times"
        )


def _check_layers(network: Network, plan: Plan, left: list[str]) -> None:
    if not plan.layers:
        reasons = ["every layer is skipped"] if plan.skipped else left
        listed = "; ".join(reasons) or "the model has no Conv, Gemm or MatMul"
        raise UnsupportedError(f"there is nothing to quantise: {listed}")
    for layer in plan.layers:
        values = (network.value(layer.node.input[1]), layer.bias(network))
        if not all(np.isfinite(x).all() for x in values if x is not None):
            raise InvalidArgumentError(f"the weights of {layer.name!r} hold NaN or infinity")


def quantize_onnx(
    model: reader.ModelLike,
    /,
    calibration: CalibrationData,
    output: PathLike,
    *,
    percentile: float | None = None,
    skip: Iterable[str] = (),
    signed_weights: bool = False,
    device: str | Device | None = None,
) -> Report:
    """Writes a float32 model to `output` as a QDQ model, and reports each layer's error.

    `calibration` is an .npz file or a dict, with the samples of each input along the first axis.
    Ranges are min-max, or clip all beyond `percentile` at either end. `skip` names layers and
    tensors that stay float. Weights are stored as uint8 around 128, or with `signed_weights` as
    int8 around 0. Calibration runs on `device`.
    """
    check_percentile(percentile)
    skip = [skip] if isinstance(skip, str) else list(skip)
    target, path = get_device(device), files.expanded(output)
    preprocessing.check_output(path, _sources(model, calibration, target))
    proto = preprocessing.read(model)
    known = names_in(proto.graph)
    network = Network(preprocessing.normalized(proto, target), target)
    del proto
    if not network.inputs:
        raise UnsupportedError("the model has no input to calibrate it with")
    with contextlib.ExitStack() as stack:
        specs = {info.name: spec_of(info, "input") for info in network.inputs}
        samples = Samples(calibration, specs, stack)
        _check_batch(samples)
        preprocessing.unflatten_softmaxes(network, next(samples.batches(1))[1])
        products, left = find_products(network)
        plan = make_plan(network, products, skip, known)
        _check_layers(network, plan, left)
        calibrator = Calibrator(network, plan, samples)
        ranges = calibrator.ranges(percentile)
        writer = Writer(network, plan, ranges, signed_weights)
        nodes, rounded = writer.model()
        layers, outputs = calibrator.errors(writer, nodes, rounded)
    try:
        with files.replacing(path) as file:
            file.write(network.export(nodes).SerializeToString())
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None
    used = {name for product in plan.skipped for name in (product.name, *product.aliases)}
    notes = (
        *(f"Left in float: {line}" for line in left),
        *(f"{name} is no part of a layer: it stays float" for name in skip if name not in used),
        *(f"{name} is 0 in every calibration sample" for name, x in ranges.items() if not any(x)),
    )
    skipped = tuple(x.name for x in plan.skipped)
    return Report(
        layers=layers, outputs=outputs, skipped=skipped, notes=notes, samples=samples.count
    )
