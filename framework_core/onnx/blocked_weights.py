"""Makes a MatMulNBits of each product whose weight is dequantised from 4 bits, or from blocks of 8.

The weight's bytes are rearranged on their way to the device, so it is held once, and packed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from device_sdk.host import HostArray
from framework_core.onnx.library import Opsets, full_name
from framework_core.onnx.reader import Contents, Source
from framework_core.onnx.schemas import MICROSOFT

_BITS: dict[int, int] = {
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.INT8: 8,
    TensorProto.UINT8: 8,
}
_SIGNED = (TensorProto.INT4, TensorProto.INT8)
_SCALES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_MIN_GROUP, _MAX_GROUP = 16, 256


def _attribute(node: NodeProto, name: str, default: Any) -> Any:
    """None for one whose value is not known yet."""
    for found in node.attribute:
        if found.name == name:
            return None if found.ref_attr_name else helper.get_attribute_value(found)
    return default


def _paired(low: HostArray, high: HostArray) -> HostArray:
    return low & 15 | high << 4


def _transposed(rows: HostArray) -> HostArray:
    """Of a matrix with two elements in each byte, and an even number of rows."""
    even, odd = rows[0::2].T, rows[1::2].T
    both = np.stack([_paired(even, odd), _paired(even >> 4, odd >> 4)], axis=1)
    return both.reshape(2 * len(even), -1)


def _rows(data: HostArray, count: int, length: int) -> HostArray:
    """4-bit elements, with each row starting on a byte. A row's odd half byte is undefined."""
    if length % 2 == 0:
        return data.reshape(count, -1)
    data = np.append(data, np.uint8(0))
    rows = np.empty((count, length // 2 + 1), np.uint8)
    for first, stream in enumerate((data, _paired(data[:-1] >> 4, data[1:]))):
        windows = np.lib.stride_tricks.sliding_window_view(stream, rows.shape[1])
        rows[first::2] = windows[first * length // 2 :: length][: len(rows[first::2])]
    return rows


class _Matrix(NamedTuple):
    """The inputs of a DequantizeLinear. `inner` is the axis that the products sum over."""

    tensors: Sequence[TensorProto]
    inner: int
    block: int  # how many weights along that axis share a scale

    @property
    def attributes(self) -> dict[str, int]:
        """A row that is one block may be cut into any groups."""
        weight, k = self.tensors[0], self.tensors[0].dims[self.inner]
        group = math.gcd(self.block, _MAX_GROUP)
        group = max(group, _MIN_GROUP) if self.block >= k else group
        n, bits = weight.dims[1 - self.inner], _BITS[weight.data_type]
        return {"K": k, "N": n, "bits": bits, "block_size": group}

    def operands(self, source: Source) -> Iterator[HostArray]:
        """Those of MatMulNBits, whose integers are unsigned, and whose zero point defaults to the
        middle of their range."""
        weight, scales, *zero_points = self.tensors
        k, n, bits, group = self.attributes.values()
        groups, is_signed = -(-k // group), weight.data_type in _SIGNED

        def by_group(values: HostArray) -> HostArray:
            if values.ndim < 2:
                return np.broadcast_to(values.reshape(-1, 1), (n, groups))
            blocks = np.arange(groups) * group // self.block
            return (values if self.inner else values.T)[:, blocks]

        rows = source.contents(weight).stored().array().view(np.uint8)
        rows = _rows(rows, *weight.dims) if bits == 4 else rows.reshape(weight.dims)
        if self.inner == 0:
            rows = _transposed(np.pad(rows, ((0, k % 2), (0, 0))))[:n] if bits == 4 else rows.T
        rows = rows ^ np.uint8(is_signed * (0x88 if bits == 4 else 0x80))
        yield np.pad(rows, ((0, 0), (0, groups * group * bits // 8 - rows.shape[1])))
        yield by_group(source.array(scales))
        zeros = (
            source.array(zero_points[0]).astype(np.int16) if zero_points else np.zeros(1, np.int16)
        )
        zeros = by_group((zeros + (is_signed << bits - 1)).astype(np.uint8))
        if (zeros != 1 << bits - 1).any():
            zeros = np.pad(zeros, ((0, 0), (0, groups % 2 * (bits == 4))))
            yield _paired(zeros[:, 0::2], zeros[:, 1::2]) if bits == 4 else zeros


def _matrix(node: NodeProto, inner: int, weights: Mapping[str, TensorProto]) -> _Matrix | None:
    """If MatMulNBits can stand for this DequantizeLinear. One that is not valid is left alone."""
    names = [*node.input[:2], *filter(None, node.input[2:])]
    if len(names) not in (2, 3) or not weights.keys() >= set(names):
        return None
    weight, scales, *zeros = tensors = [weights[name] for name in names]
    axis, block = _attribute(node, "axis", 1), _attribute(node, "block_size", 0)
    if (
        weight.data_type not in _BITS
        or len(weight.dims) != 2
        or min(weight.dims) < 1
        or scales.data_type not in _SCALES
        or _attribute(node, "output_dtype", 0) not in (0, scales.data_type)
        or any((x.data_type, x.dims) != (weight.data_type, scales.dims) for x in zeros)
        or axis not in range(-2, 2)
        or not isinstance(block, int)
    ):
        return None
    k, n = weight.dims[inner], weight.dims[1 - inner]
    if block > 0:
        fits = axis % 2 == inner and scales.dims == [-(-k // block), n][:: -1 if inner else 1]
    else:  # with 8 bits, that is a case for the integer products
        per_column = axis % 2 != inner and scales.dims == [n]
        fits = _BITS[weight.data_type] == 4 and (per_column or scales.dims in ([], [1]))
    matrix = _Matrix(tensors, inner, min(block, k) if block > 0 else k)
    return matrix if fits and matrix.attributes["block_size"] >= _MIN_GROUP else None


def _inner_axis(node: NodeProto, name: str) -> int | None:
    """If the node is a plain product with `name` on its right, the axis that it sums over."""
    if len(node.output) != 1 or node.input[1:2] != [name] or [*node.input].count(name) > 1:
        return None
    if full_name(node) == "MatMul" and len(node.input) == 2:
        return 0
    plain = {"alpha": 1, "beta": 1, "transA": 0}
    if full_name(node) == "Gemm" and all(_attribute(node, *x) == x[1] for x in plain.items()):
        return int(bool(_attribute(node, "transB", 0)))
    return None


def _reads(graph: GraphProto) -> Iterator[str]:
    yield from (info.name for info in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _reads(attribute.g)


class Rewritten:
    """A graph's nodes and initializers, with such products replaced. The proto is not changed."""

    def __init__(self, graph: GraphProto, opsets: Opsets) -> None:
        self._graph, self._protos = graph, list(graph.node)
        self._replaced: dict[int, list[NodeProto]] = {}
        self._matrices: list[tuple[list[str], _Matrix]] = []
        self._uses: Counter[str] = Counter()
        found = [i for i, x in enumerate(self._protos) if full_name(x) == "DequantizeLinear"]
        if not found or opsets.get(MICROSOFT, 1) != 1:
            return
        given = {info.name for info in graph.input}
        self._weights = {x.name: x for x in graph.initializer if x.name not in given}
        self._uses.update(_reads(graph))
        self._readers = defaultdict(list)
        for i, node in enumerate(self._protos):
            for name in node.input:
                self._readers[name].append(i)
        for i in found:
            self._fuse(i)

    def _products(self, i: int, flipped: bool) -> dict[int, int | None]:
        """The nodes that use a node's result, each with its inner axis, or None if it is no
        product. A Transpose has -1, and is followed."""
        node = self._protos[i]
        if len(node.output) != 1 or self._uses[name := node.output[0]] != len(self._readers[name]):
            return {i: None}
        found: dict[int, int | None] = {}
        for j in self._readers[name]:
            reader = self._protos[j]
            flips = full_name(reader) == "Transpose" and _attribute(reader, "perm", [1, 0]) == [
                1,
                0,
            ]
            if flips and not flipped:
                found |= {j: -1} | self._products(j, True)
            else:
                axis = _inner_axis(reader, name)
                found[j] = None if axis is None else axis ^ flipped
        return found

    def _fuse(self, i: int) -> None:
        node, readers = self._protos[i], self._products(i, False)
        axes = set(readers.values()) - {-1}
        if axes not in ({0}, {1}) or not (matrix := _matrix(node, int(1 in axes), self._weights)):
            return
        names = [f"{node.output[0]}\0{part}" for part in ("weight", "scales", "zero points")]
        self._matrices.append((names, matrix))
        self._uses.subtract(node.input)
        self._replaced[i] = []
        for j, axis in readers.items():
            self._replaced[j] = [] if axis == -1 else _nbits(self._protos[j], j, names, matrix)

    def nodes(self) -> Iterator[tuple[int, NodeProto]]:
        """Each with the position of the node that it stands for."""
        for i, node in enumerate(self._protos):
            yield from ((i, each) for each in self._replaced.get(i, (node,)))

    def initializers(self, source: Source) -> Iterator[tuple[str, Contents | None]]:
        """None stands for an optional input that is left out."""
        for tensor in self._graph.initializer:
            if self._uses.get(tensor.name) != 0:
                yield tensor.name, source.contents(tensor)
        for sparse in self._graph.sparse_initializer:
            yield sparse.values.name, source.contents(sparse)
        for names, matrix in self._matrices:
            operands = map(Contents.of, matrix.operands(source))
            yield from ((name, next(operands, None)) for name in names)


def _nbits(node: NodeProto, position: int, names: list[str], matrix: _Matrix) -> list[NodeProto]:
    added = [*filter(None, node.input[2:])]
    outputs = [f"{names[0]}\0{position}"] if added else node.output
    inputs, attributes = [node.input[0], *names], matrix.attributes
    nodes = [
        helper.make_node(
            "MatMulNBits", inputs, outputs, node.name, None, MICROSOFT, None, **attributes
        )
    ]
    if added:
        nodes.append(helper.make_node("Add", [*outputs, *added], node.output, node.name))
    return nodes
