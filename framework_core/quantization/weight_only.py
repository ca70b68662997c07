"""Stores an ONNX model's matrices in 4 or 8 bits, in groups. Activations stay float."""

import contextlib
import copy
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from device_sdk.host import HostArray, InvalidArgumentError, UnsupportedError, files
from device_sdk.host.arguments import suggestion
from framework_core.io.safetensors import PathLike
from framework_core.onnx import reader
from framework_core.onnx.operators.nbits import INT8_ACCURACY
from framework_core.onnx.schemas import MICROSOFT
from framework_core.quantization import preprocessing
from framework_core.quantization.network import attribute, kind, names_in, subgraphs
from framework_core.quantization.progress import progress
from framework_core.quantization.report import WeightReport

#: The sizes of group that ONNX Runtime's kernels take.
GROUP_SIZES = (16, 32, 64, 128, 256)
#: How far past the integers' range a group's largest weight may fall, as a share of that range.
_STRETCHES = (1.0, 0.92, 0.96, 1.04, 1.08, 1.12)
_ELEMENTS = 1 << 18  # that are rounded at a time
_SMALL = 1024  # bytes of a tensor that stays in the model's own file


def _rounded(groups: HostArray, bits: int, dtype: np.dtype) -> tuple[HostArray, HostArray]:
    """Signed integers for each row of `groups`, and the scale that leaves the least squared error.

    The range has one more negative integer than positive ones, so a scale's sign gives that one
    to the largest weight.
    """
    half = 2 ** (bits - 1)
    peak = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)

    def integers(scales: HostArray) -> HostArray:
        ratio = np.divide(groups, scales, out=np.zeros_like(groups), where=scales != 0)
        return np.asarray(np.rint(ratio).clip(-half, half - 1))

    def dot(a: HostArray, b: HostArray) -> HostArray:
        return np.asarray(np.einsum("ij,ij->i", a, b)[:, None])

    best, most = np.zeros_like(peak), np.zeros_like(peak)
    for stretch in _STRETCHES:
        steps = integers(peak / (-half * stretch))
        product = dot(steps, groups)
        fitted = product / np.maximum(dot(steps, steps), 1)  # by least squares
        best, most = np.where(fitted * product > most, (fitted, fitted * product), (best, most))
    scales = best.astype(dtype)
    return integers(scales.astype(groups.dtype)), scales


def pack(matrix: HostArray, bits: int, group_size: int) -> tuple[HostArray, HostArray, float]:
    """MatMulNBits' B and scales for a matrix [n, k], and their relative error."""
    (n, k), count = matrix.shape, -(-matrix.shape[1] // group_size)
    packed = np.empty((n, count, group_size * bits // 8), np.uint8)
    scales, height, lost, total = np.empty((n, count), matrix.dtype), _ELEMENTS // k + 1, 0.0, 0.0
    for start in range(0, n, height):
        rows = slice(start, start + height)
        padded = np.pad(matrix[rows].astype(np.float64), ((0, 0), (0, count * group_size - k)))
        groups = padded.reshape(-1, group_size)
        steps, factors = _rounded(groups, bits, matrix.dtype)
        lost += float(np.square(steps * factors - groups).sum())
        total += float(np.square(groups).sum())
        stored = (steps + 2 ** (bits - 1)).astype(np.uint8).reshape(len(padded), count, -1)
        packed[rows] = stored if bits == 8 else stored[..., ::2] | stored[..., 1::2] << 4
        scales[rows] = factors.reshape(-1, count)
    return packed, scales, (lost / total) ** 0.5 if total else 0.0


class _Rewriter:
    """Replaces products by MatMulNBits, and look-ups in their matrices by GatherBlockQuantized."""

    def __init__(self, graph: GraphProto, source: reader.Source, bits: int, size: int) -> None:
        self._graph, self._source = graph, source
        self._packing = {"bits": bits, "block_size": size}
        self._initializers = {x.name: x for x in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._taken = names_in(graph)
        #: For each initializer, and whether its rows are the outputs: B, the scales and the error.
        self._packed: dict[tuple[str, bool], tuple[str, str, float]] = {}
        self.added: list[TensorProto] = []

    def _fresh(self, wish: str) -> str:
        while wish in self._taken:
            wish += "_"
        self._taken.add(wish)
        return wish

    def _constant(self, wish: str, values: HostArray) -> str:
        self.added.append(numpy_helper.from_array(values, self._fresh(wish)))
        return str(self.added[-1].name)

    def _stored(self, name: str, by_rows: bool) -> tuple[str, bool]:
        """The same matrix, from before the Transpose that makes it, if one does."""
        maker = self._makers.get(name)
        if maker and kind(maker) == "Transpose" and attribute(maker, "perm", [1, 0]) == [1, 0]:
            return "".join(maker.input[:1]), not by_rows
        return name, by_rows

    def matrix_of(self, node: NodeProto) -> tuple[str, bool] | str:
        """A product's initializer and whether its rows are the outputs, or why it stays float."""
        name, by_rows = self._stored("".join(node.input[1:2]), bool(attribute(node, "transB", 0)))
        if (tensor := self._initializers.get(name)) is None:
            return "the second factor is not an initializer"
        if len(tensor.dims) != 2 or min(tensor.dims) < 1:
            return "the weight is empty or not a matrix"
        if tensor.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
            return "the weight is neither float32 nor float16"
        factors = [attribute(node, key, 1) for key in ("alpha", "beta")]
        if attribute(node, "transA", 0) or factors != [1, 1]:
            return "it has transA, alpha or beta"
        return name, by_rows

    def product(self, node: NodeProto, matrix: tuple[str, bool]) -> tuple[list[NodeProto], float]:
        name, by_rows = matrix
        if matrix not in self._packed:
            values = self._source.array(self._initializers[name])
            if not np.isfinite(values).all():
                raise InvalidArgumentError(f"the weight {name!r} holds NaN or infinity")
            b, scales, error = pack(values if by_rows else values.T, *self._packing.values())
            names = self._constant(f"{name}_packed", b), self._constant(f"{name}_scales", scales)
            self._packed[matrix] = *names, error
        (*operands, error), bias = self._packed[matrix], "".join(node.input[2:])
        n, k = self._initializers[name].dims[:: 1 if by_rows else -1]
        output = [self._fresh(f"{node.name}_product")] if bias else node.output
        sizes = {"K": k, "N": n, "accuracy_level": INT8_ACCURACY, **self._packing}
        inputs = [node.input[0], *map(str, operands)]
        made = [helper.make_node("MatMulNBits", inputs, output, node.name, "", MICROSOFT, **sizes)]
        return made + [helper.make_node("Add", [*output, bias], node.output)] * bool(bias), error

    def lookup(self, node: NodeProto) -> list[NodeProto] | None:
        """For an embedding that is tied to a product, so that the float table can go."""
        name, by_rows = matrix = self._stored("".join(node.input[:1]), True)
        if kind(node) != "Gather" or attribute(node, "axis", 0) or matrix not in self._packed:
            return None
        b, scales, _ = self._packed[matrix]
        n, k = self._initializers[name].dims[:: 1 if by_rows else -1]
        if k % self._packing["block_size"]:
            return None
        shape = self._constant(f"{b}_shape", np.array([n, k * self._packing["bits"] // 8]))
        inputs = [table := self._fresh(f"{b}_rows"), *node.input[1:], scales]
        rows = helper.make_node("GatherBlockQuantized", inputs, node.output, node.name)
        rows.attribute.extend(helper.make_attribute(*item) for item in self._packing.items())
        rows.domain = MICROSOFT
        return [helper.make_node("Reshape", [b, shape], [table]), rows]


def _drop_unused(graph: GraphProto, nodes: list[NodeProto], added: list[TensorProto]) -> None:
    """Gives the graph these nodes, less the transposes and weights that nothing reads any more."""

    def read() -> set[str]:
        inner = set().union(*map(names_in, subgraphs(nodes)))
        return inner | {x.name for x in graph.output} | {x for node in nodes for x in node.input}

    needed = read()
    nodes = [x for x in nodes if kind(x) != "Transpose" or needed.intersection(x.output)]
    needed, made = read(), {name for node in nodes for name in node.output}
    dropped = {x.name for x in graph.initializer} - needed
    kept = {
        "node": nodes,
        "initializer": [x for x in graph.initializer if x.name in needed] + added,
        "input": [x for x in graph.input if x.name not in dropped],
        "value_info": [x for x in graph.value_info if x.name in made],
    }
    for field, items in kept.items():
        graph.ClearField(field)
        getattr(graph, field).extend(items)


def _write(proto: ModelProto, source: reader.Source, path: Path, beside: Path) -> None:
    """Past what one message holds, the weights go into the file `beside`."""
    for tensor in list(preprocessing.external_tensors(proto)):
        tensor.CopyFrom(numpy_helper.from_array(source.array(tensor), tensor.name))
    large = [x for x in proto.graph.initializer if len(x.raw_data) > _SMALL]
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(files.replacing(path))
        if sum(len(x.raw_data) for x in large) > preprocessing.MESSAGE_LIMIT:
            data = stack.enter_context(files.replacing(beside))
            for tensor in large:
                place = data.tell(), data.write(tensor.raw_data)
                onnx.external_data_helper.set_external_data(tensor, beside.name, *place)
                tensor.ClearField("raw_data")
        file.write(proto.SerializeToString())


def quantize_weights(
    model: reader.ModelLike,
    /,
    output: PathLike,
    *,
    bits: int = 4,
    group_size: int = 32,
    skip: Iterable[str] = (),
) -> WeightReport:
    """Writes a model whose MatMul and Gemm weights have `bits`, and a scale for each group.

    It needs no calibration. `skip` names layers or weights that stay float.
    """
    if bits not in (4, 8) or group_size not in GROUP_SIZES:
        sizes = ", ".join(map(str, GROUP_SIZES))
        raise InvalidArgumentError(f"the bits must be 4 or 8, and the group size one of {sizes}")
    skip, path = {skip} if isinstance(skip, str) else set(skip), files.expanded(output)
    beside, is_file = path.with_name(f"{path.name}.data"), isinstance(model, str | os.PathLike)
    for each in (path, beside):
        sources = reader.files_of(files.expanded(model)) if is_file else ()
        preprocessing.check_output(each, sources)
    with reader.open_model(model, lazy=False) as (given, source):
        proto = copy.deepcopy(given) if given is model else given
    preprocessing.check_text(proto)
    preprocessing.check_names(graph := proto.graph)
    for name in skip - (known := names_in(graph)):
        hint = suggestion(name, known)
        raise InvalidArgumentError(f"cannot skip {name!r}: the model has no such name. {hint}")

    rewriter, uses = _Rewriter(graph, source, bits, group_size), Counter(x.name for x in graph.node)
    replaced: dict[int, list[NodeProto]] = {}
    errors, skipped, left = {}, [], Counter[str]()
    products = [(i, x) for i, x in enumerate(graph.node) if kind(x) in ("MatMul", "Gemm")]
    with progress("Rounding weights", len(products)) as advance:
        for position, node in products:
            if not node.name or uses[node.name] > 1:
                node.name = f"{node.op_type}_{position}"
            if isinstance(matrix := rewriter.matrix_of(node), str):
                left[f"{node.op_type}: {matrix}"] += 1
            elif skip.isdisjoint((node.name, matrix[0], *node.input, *node.output)):
                replaced[position], errors[node.name] = rewriter.product(node, matrix)
            else:
                skipped.append(node.name)
            advance(1)
    inner = [x for body in (*subgraphs(graph.node), *proto.functions) for x in body.node]
    left.update(f"{kind(x)}: in a subgraph or function" for x in inner if kind(x) == "MatMul")
    notes = [f"{count} {why}" for why, count in left.items()]
    if not errors:
        reasons = "every layer is skipped" if skipped else "; ".join(notes)
        raise UnsupportedError(f"there is nothing to quantise: {reasons or 'no MatMul or Gemm'}")

    nodes: list[NodeProto] = []
    for position, node in enumerate(graph.node):
        lookup = None if node.name in skip else rewriter.lookup(node)
        nodes += replaced.get(position) or lookup or [node]
    _drop_unused(graph, nodes, rewriter.added)
    if all(entry.domain != MICROSOFT for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    proto.ir_version = max(proto.ir_version, 4)  # before which an initializer had to be an input
    try:
        _write(proto, source, path, beside)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None
    left_in_float = tuple(f"Left in float: {line}" for line in notes)
    return WeightReport(layers=errors, skipped=tuple(skipped), notes=left_in_float)
