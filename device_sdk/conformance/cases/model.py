"""The cases of `check --model`: a model's own calls and subgraphs.

The model runs once with the references in place of the device, so that a wrong kernel spoils no
later operand. Each launch is saved as a replay file, and a case is some of the nodes of one file.
"""

import dataclasses
import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk.compiler import dispatch, observers
from device_sdk.compiler.steps import Selection, Step
from device_sdk.conformance.cases.replay import finding_in
from device_sdk.conformance.harness import graph_diagnosis
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.dtypes import HostArray
from device_sdk.errors import DeviceError, Error, InvalidArgumentError, UnsupportedError
from device_sdk.ops import CATALOGUE
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device
from device_sdk.runtime.fallback import fallback
from device_sdk.verify import replay, replay_file
from device_sdk.verify.replay import Snapshot
from device_sdk.verify.subgraph import Subgraph

AREA, PLAN_CASE = "model", "model/plan"
#: Modules with `run(path, device, shapes, inputs)` and `files_of(path)`, named for a file's suffix.
RUNNERS = "device_sdk.model_runners"
_WINDOW, _STEP = 8, 4  # nodes. A bound through a whole network is too loose to show much.
_REPEATS = 16  # of one call with other values, as in equal layers


class Request(NamedTuple):
    """What the runner asks to be recorded, and the folder for that."""

    path: str
    shapes: Mapping[str, str]
    inputs: Mapping[str, str]
    folder: str
    quick: bool
    on_host: bool = False  # so that the plugin prepares and compiles nothing


class Part(NamedTuple):
    """What one case runs."""

    file: str
    start: int
    stop: int
    ops: Sequence[str]
    values: str  # "real"; "drawn" for other activations; "redrawn" for other weights too
    save_as: str = ""  # the replay file that the runner wants of a failure
    survives: bool = True  # whether the plugin did, so that the case may run again


def _structure(graph: Subgraph) -> str:
    """Equal for the same call in another layer."""
    nodes = tuple(node._replace(origin="") for node in graph.nodes)
    return dataclasses.replace(graph, nodes=nodes).text()


def _ranges(count: int) -> Iterator[range]:
    """Each node, runs of them that overlap, and all."""
    yield from (range(start, start + 1) for start in range(count))
    if count > _WINDOW:
        starts = range(0, count - _WINDOW + _STEP, _STEP)
        yield from (range(start, min(start + _WINDOW, count)) for start in starts)
    if count > 1:
        yield range(count)


class _Recorder:
    """Observes a device's programs."""

    def __init__(self, device: Device, request: Request) -> None:
        self._device, self._request, self._files = device, request, 0
        self._seen: Counter[str] = Counter()
        self._numbers: Counter[str] = Counter()
        self.cases: dict[str, Part] = {}

    def _observes(self, device: Device) -> bool:
        return device == self._device

    def _observe(
        self, device: Device, steps: Sequence[Step], selections: Sequence[Selection]
    ) -> list[Step]:
        return [
            x._replace(action=functools.partial(self._compute, x))
            if x.is_launch or (x.op and x.fallback)
            else x
            for x in steps
        ]

    def _compute(self, step: Step, *operands: Any) -> None:
        graph, inputs = snapshot = replay.record(step, operands)
        self._add(snapshot)
        wanted, results = {x.value for x in graph.outputs}, dict[int, HostArray]()
        for defined, (_, values) in zip(graph.results, graph.trace(inputs), strict=True):
            results |= {v: x for v, x in zip(defined, values, strict=True) if v in wanted}
        for output, array in zip(graph.outputs, operands[len(step.inputs) :], strict=True):
            transfer.write(array, results[output.value])

    def _add(self, snapshot: Snapshot) -> None:
        graph, path = snapshot.graph, Path(self._request.folder, f"{self._files}.replay")
        count = len(self.cases)
        for positions in _ranges(len(graph.nodes)):
            part = graph.part(positions)[0]
            self._seen[key := _structure(part)] += 1
            if part.outputs and self._seen[key] <= (1 if self._request.quick else _REPEATS):
                ops = list(dict.fromkeys(node.op.name for node in part.nodes))
                name = ops[0] if len(positions) == 1 else "graph"
                kinds = ("real", "drawn", "redrawn")[: 3 if self._seen[key] == 1 else 1]
                if not any(x.constant for x in part.inputs):
                    kinds = kinds[:2]
                for kind in kinds:
                    case = f"{AREA}/{name}/{self._numbers[name]}/{kind}"
                    self.cases[case] = Part(str(path), positions.start, positions.stop, ops, kind)
                self._numbers[name] += 1
        if len(self.cases) > count:
            self._files += 1
            try:
                replay_file.save(path, *snapshot)
            except InvalidArgumentError as error:  # it is past a limit of the format
                path.with_suffix(".reason").write_text(str(error))


def runner_of(path: str) -> Any:
    known = {point.name: point for point in entry_points(group=RUNNERS)}
    point = known.get(Path(path).suffix.lstrip(".").lower()) or known.get("onnx")
    if point is None:
        raise UnsupportedError(f"{path}: no installed package can run such a model")
    return point.load()


def plan(context: Context) -> None:
    """The plugin prepares and compiles all that the model calls, without an error."""
    request, before = Request(*json.loads(context.carried)), os.environ["DEVICE_SDK_FORCE_HOST"]
    recorder = _Recorder(context.device, request)
    if request.on_host:
        os.environ["DEVICE_SDK_FORCE_HOST"] = ",".join((*CATALOGUE, *context.custom_ops))
    observers.active.append(recorder)
    try:
        with fallback("allow"):
            runner_of(request.path).run(request.path, context.device, *request[1:3])
    except DeviceError as error:
        raise CaseFailed(str(error), "a call failed") from None
    except (Error, OSError) as error:  # which is no fault of the plugin
        context.carry = json.dumps({"error": str(error)})
    else:
        context.carry = json.dumps({"cases": recorder.cases})
    finally:
        observers.active.remove(recorder)
        os.environ["DEVICE_SDK_FORCE_HOST"] = before
        dispatch.clear_cache()


@functools.lru_cache(maxsize=1)
def _loaded(context: Context, file: str) -> tuple[Subgraph, Sequence[HostArray]]:
    """A launch, and the values that its parts read."""
    if (reason := Path(file).with_suffix(".reason")).exists():
        raise CaseUnsupported(reason.read_text())
    graph, inputs = replay_file.load(file, context.device._plugin.op)
    return graph, graph.evaluate(inputs) if len(graph.nodes) > 1 else inputs


def _like(real: HostArray, rng: np.random.Generator) -> HostArray:
    """Other values with the same mean and spread. Those of a mask only change places."""
    if real.dtype in dtypes.INTEGERS and real.itemsize > 1:  # positions, or lengths
        return real
    wide = dtypes.widen(real)
    if real.dtype not in dtypes.FLOATS or not np.all(np.abs(wide) < 1e4):
        return rng.permutation(real.reshape(-1)).reshape(real.shape)
    values = wide.mean() + rng.standard_normal(real.shape, np.float32) * (wide.std() or 0.1)
    if np.all(wide >= 0):  # it may be a variance or a scale
        values = np.maximum(np.abs(values), wide.min())
    return dtypes.convert(np.asarray(values), real.dtype)


def _drawn(snapshot: Snapshot, rng: np.random.Generator, *, constants: bool) -> Snapshot:
    graph, arrays = snapshot.graph, list(snapshot.inputs)
    extents: dict[int, int] = {}
    for node in graph.nodes:
        for operand, x in zip(node.op.inputs, node.inputs, strict=True):
            if x and operand.indexes:
                extent = node.signature.indexed_extent
                extents[x.value] = min(extent, extents.get(x.value, extent))
    # Where indices repeat, a scatter's result is unspecified.
    scatters = any(node.op.name == "scatter" for node in graph.nodes)
    for value, (spec, real) in enumerate(zip(graph.inputs, snapshot.inputs, strict=True)):
        stored = np.asarray(real[tuple(slice(None if s else 1) for s in spec.layout.strides)])
        if stored.size > 1 and (constants or not spec.constant):
            if value in extents and not scatters:
                other = rng.integers(extents[value], size=stored.shape).astype(real.dtype)
            else:
                other = _like(stored, rng)
            layout = spec.layout  # whose elements may overlap, as windows do
            memory = np.zeros(layout.high - layout.low, np.uint8)
            arrays[value] = views.host_view(memory, layout, -layout.low)
            arrays[value][...] = other
    try:
        graph.evaluate(arrays)
    except Error as error:
        raise CaseUnsupported(f"other values do not suit it: {error}") from None
    return Snapshot(graph, arrays)


def part(context: Context) -> None:
    """The model's calls give results that are within their ops' bounds."""
    own = Part(*json.loads(context.carried))
    whole, values = _loaded(context, own.file)
    snapshot = Snapshot.of_part(whole, range(own.start, own.stop), values)
    if own.values != "real":
        rng = np.random.default_rng([context.seed, int(Path(own.file).stem), own.start, own.stop])
        snapshot = _drawn(snapshot, rng, constants=own.values == "redrawn")
    if own.save_as:
        replay_file.save(own.save_as, *snapshot)
        if own.survives:
            _shrink(context, snapshot, own.save_as)
    elif finding := finding_in(context, snapshot):
        failure = graph_diagnosis.as_it_is(snapshot, finding)
        failure.taints_worker = False
        raise failure


def _shrink(context: Context, snapshot: Snapshot, path: str) -> None:
    """Saves the smallest launch that goes wrong too, and fails as that does."""
    try:
        finding = finding_in(context, snapshot)
    except (CaseFailed, DeviceError):
        snapshot = (graph_diagnosis.shrunk_error(context, snapshot) or (snapshot,))[0]
    else:
        if finding and (smaller := graph_diagnosis.shrunk(context, snapshot, finding)):
            snapshot = smaller[0]
    replay_file.save(path, *snapshot)
    if finding := finding_in(context, snapshot):
        raise graph_diagnosis.blamed(context, snapshot, finding)


def function_of(case: str) -> Callable[[Context], None] | None:
    """None for a case of another area."""
    if case.partition("/")[0] != AREA:
        return None
    return plan if case.startswith(PLAN_CASE) else part
