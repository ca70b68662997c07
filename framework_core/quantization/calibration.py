"""Runs the samples through a network: for the ranges, and then for the errors."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from device_sdk.host import Error, HostArray, UnsupportedError
from framework_core.core.tensor import Tensor
from framework_core.onnx import Model
from framework_core.quantization.network import Network, kind, rewired
from framework_core.quantization.observer import Observer
from framework_core.quantization.plan import Plan
from framework_core.quantization.products import Product
from framework_core.quantization.progress import progress
from framework_core.quantization.qdq import Writer
from framework_core.quantization.report import LayerReport
from framework_core.quantization.samples import Samples

#: A batch has at most so many samples, and so many bytes of recorded tensors unless one has more.
_BATCH, _BATCH_BYTES = 64, 2**25
_EFFECT_SAMPLES = 16

Arrays = Mapping[str, HostArray]


def _run(model: Model, values: Arrays, numbers: range) -> dict[str, HostArray]:
    try:
        results = model.run({name: values[name] for name in model.inputs})
        for name in (name for name, x in results.items() if not isinstance(x, Tensor)):
            raise UnsupportedError(f"the output {name!r} is not a tensor of a plain type")
        return {name: tensor.numpy() for name, tensor in results.items()}
    except Error as error:
        last = f" to {numbers[-1]}" * (len(numbers) > 1)
        error.args = (f"the model fails on calibration sample {numbers[0]}{last}: {error}",)
        raise


def _float_input(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


class _RelativeError:
    """Elements that are not finite in the float model, such as masked scores, do not count."""

    def __init__(self) -> None:
        self._noise = self._signal = 0.0

    def add(self, actual: HostArray, expected: HostArray) -> None:
        if actual.shape != expected.shape:
            self._noise = math.nan
            return
        if not (finite := np.isfinite(expected)).all():
            actual, expected = actual[finite], expected[finite]
        wide = expected.astype(np.float64)
        self._noise += float(np.square(actual.astype(np.float64) - wide).sum())
        self._signal += float(np.square(wide).sum())

    def relative(self) -> float:
        if not self._signal:
            return self._noise and self._noise * math.inf
        return math.sqrt(self._noise / self._signal)


class Calibrator:
    def __init__(self, network: Network, plan: Plan, samples: Samples) -> None:
        self._network, self._plan, self._samples = network, plan, samples
        recorded = [n for x in plan.layers for n in (*self._varying(x), x.output)]
        self._float = network.load(network.nodes, [*recorded, *network.outputs])
        numbers, feed = next(samples.batches(1))
        size = sum(x.nbytes for x in _run(self._float, feed, numbers).values())
        self._batch = min(max(_BATCH_BYTES // max(size, 1), 1), _BATCH)

    def _varying(self, layer: Product) -> list[str]:
        names = dict.fromkeys(layer.node.input)
        return [name for name in names if name and not self._network.is_constant(name)]

    def _batches(self, title: str) -> Iterator[tuple[range, Arrays, Arrays]]:
        """The samples' numbers, the inputs, and the float model's tensors."""
        with progress(title, self._samples.count) as advance:
            for numbers, feed in self._samples.batches(self._batch):
                yield numbers, feed, _run(self._float, feed, numbers)
                advance(len(numbers))

    def ranges(self, percentile: float | None) -> dict[str, tuple[float, float]]:
        observers = {
            name: Observer(f"on the calibration data, the tensor {name!r}", percentile)
            for name in self._plan.calibrated()
        }
        for _, _, tensors in self._batches("Calibrating"):
            for name, observer in observers.items():
                observer.add(tensors[name])
        return {name: observer.range() for name, observer in observers.items()}

    def _alone(self, writer: Writer, layer: Product, fixed: Sequence[NodeProto]) -> Model:
        nodes, result = writer.alone(layer)
        inputs = [_float_input(name) for name in self._varying(layer)]
        return self._network.load([*fixed, *nodes], [result], inputs)

    def _with_noise_inputs(self) -> tuple[Model, dict[str, str]]:
        """The float model with an input for each layer, which is added to the layer's result."""
        network = self._network
        noises = {x.output: network.fresh("noise") for x in self._plan.layers}
        nodes = []
        for node in network.nodes:
            nodes.append(node := rewired(node, node.input))
            if node.output and (result := node.output[0]) in noises:
                node.output[0] = network.fresh("undisturbed")
                nodes.append(helper.make_node("Add", [node.output[0], noises[result]], [result]))
        inputs = [*network.inputs, *map(_float_input, noises.values())]
        return network.load(nodes, network.outputs, inputs), noises

    def _results_alone(
        self, parts: Sequence[Model], numbers: range, expected: Arrays
    ) -> Iterator[tuple[Product, HostArray]]:
        """Each layer, and its result when it alone is quantised."""
        for layer, part in zip(self._plan.layers, parts, strict=True):
            (result,) = _run(part, expected, numbers).values()
            yield layer, result

    def _effects(self, parts: Sequence[Model]) -> dict[str, float]:
        """This takes a run of the model for each layer, so it uses only the first samples."""
        model, noises = self._with_noise_inputs()
        quiet = dict.fromkeys(noises.values(), np.zeros((), np.float32))
        layers, outputs = self._plan.layers, self._network.outputs
        differences: dict[tuple[str, str], _RelativeError] = defaultdict(_RelativeError)
        size = self._samples.fixed_batch or min(self._batch, _EFFECT_SAMPLES)
        count = math.ceil(min(self._samples.count, _EFFECT_SAMPLES) / size)
        with progress("Ranking layers", count * len(layers)) as advance:
            for numbers, feed in itertools.islice(self._samples.batches(size), count):
                expected = _run(self._float, feed, numbers)
                for layer, result in self._results_alone(parts, numbers, expected):
                    noise = {noises[layer.output]: result - expected[layer.output]}
                    for name, actual in _run(model, feed | quiet | noise, numbers).items():
                        differences[layer.name, name].add(actual, expected[name])
                    advance(1)
        # An output whose shape has changed says nothing of how far its values have.
        errors = {x.name: [differences[x.name, n].relative() for n in outputs] for x in layers}
        return {name: float(np.fmax.reduce(each)) for name, each in errors.items()}

    def errors(
        self, writer: Writer, nodes: Sequence[NodeProto], rounded: Mapping[str, str]
    ) -> tuple[dict[str, LayerReport], dict[str, float]]:
        """Of the layers and of the outputs. `nodes` and `rounded` are the writer's model."""
        network, layers = self._network, self._plan.layers
        fixed = [node for node in network.nodes if any(map(network.is_constant, node.output))]
        parts = [self._alone(writer, layer, fixed) for layer in layers]
        effects = self._effects(parts)
        compared = {n: rounded.get(n, n) for n in (*(x.output for x in layers), *network.outputs)}
        whole = network.load(nodes, list(compared.values()))
        alone: dict[str, _RelativeError] = defaultdict(_RelativeError)
        total: dict[str, _RelativeError] = defaultdict(_RelativeError)
        for numbers, feed, expected in self._batches("Measuring errors"):
            actual = _run(whole, feed, numbers)
            for name, counterpart in compared.items():
                total[name].add(actual[counterpart], expected[name])
            for layer, result in self._results_alone(parts, numbers, expected):
                alone[layer.output].add(result, expected[layer.output])
        by_layer = {
            x.name: LayerReport(
                operator=kind(x.node),
                alone=alone[x.output].relative(),
                accumulated=total[x.output].relative(),
                effect=effects[x.name],
            )
            for x in layers
        }
        return by_layer, {name: total[name].relative() for name in network.outputs}
