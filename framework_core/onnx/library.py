"""Finds what a node stands for: an operator that is lowered here, or a function."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx.version_converter
from onnx import FunctionProto, NodeProto
from onnx.defs import OpSchema

from device_sdk.host import DType, InvalidArgumentError, Shape, UnsupportedError
from framework_core.onnx.operators import OPERATORS, SCHEMAS

OLDEST_OPSET, NEWEST_OPSET = 7, min(29, onnx.defs.onnx_opset_version())
_MAX_NODES, _MAX_DEPTH = 1_000_000, 64
#: A small file must not unfold into hours of work: it may expand to so many nodes, and so many more
#: for each that it holds. In a function, every `_NODE_BYTES` count as a node too.
_SPARE_NODES, _GROWTH, _NODE_BYTES = 100_000, 100, 256

#: The standard's functions whose bodies depend on the inputs' types. No body exists at load, so
#: only those are admitted that are known to be made of supported operators.
TYPED_FUNCTIONS = frozenset(
    """CausalConvWithState Celu CenterCropPad GeGLU GroupedMatMul LinearAttention LogCumSumExp
    NegativeLogLikelihoodLoss Pack SoftmaxCrossEntropyLoss Unpack
    ai.onnx.preview.FlexAttention""".split()  # noqa: SIM905
)

#: Operators of several steps, whose outputs have the first input's type. If that is a half type,
#: they run in float32, so that nothing overflows or is rounded on the way.
IN_FLOAT32 = frozenset(
    """AffineGrid Celu Col2Im Elu GRU GeGLU GroupNormalization GroupedMatMul HardSigmoid
    HardSwish InstanceNormalization LSTM LeakyRelu LogCumSumExp Mean Mish NegativeLogLikelihoodLoss
    RNN ReduceSumSquare Selu SoftmaxCrossEntropyLoss Softsign Sum SwiGLU Swish
    ai.onnx.preview.FlexAttention""".split()  # noqa: SIM905
)

#: What the onnx package raises for a model that it cannot process.
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.defs.SchemaError,
    onnx.version_converter.ConvertError,
    RuntimeError,
    ValueError,
    IndexError,
)

Opsets = Mapping[str, int]
InputType = tuple[DType, Shape] | None


class Definition(NamedTuple):
    """A model's own function has no schema. An operator and a typed function have no body."""

    schema: OpSchema | None
    body: FunctionProto | None = None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def full_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else str(node.op_type)


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> Opsets:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def opsets_in(body: FunctionProto, outer: Opsets) -> Opsets:
    return ChainMap(opsets_of(body), outer)  # type: ignore[arg-type]


def _schema(kind: str, domain: str, opset: int) -> OpSchema | None:
    if own := SCHEMAS.get(f"{domain}.{kind}" if domain else kind):
        return own if opset == 1 or not domain else None
    if (domain, kind) == ("", "LayerNormalization"):  # which ONNX Runtime writes in any opset
        opset = max(opset, 17)
    try:
        return onnx.defs.get_schema(kind, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # the latter for a damaged name or version
        return None


def _closest(versions: Sequence[int], opset: int) -> int:
    """A body states its own opset, so a newer one than the model's serves too."""
    return max((version for version in versions if version <= opset), default=min(versions))


@functools.lru_cache(maxsize=1024)
def _standard(name: str, kind: str, domain: str, opset: int) -> Definition | None:
    schema = _schema(kind, domain, opset)
    if schema is None:
        return None
    if not domain and opset < OLDEST_OPSET:
        later = _schema(kind, domain, OLDEST_OPSET)
        if later is None or later.since_version != schema.since_version:
            return None
    if name in OPERATORS or name == "Constant":
        return Definition(schema)
    if versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(_closest(versions, opset))  # type: ignore[attr-defined]
        return Definition(schema, FunctionProto.FromString(data))
    return Definition(schema) if name in TYPED_FUNCTIONS else None


def typed_body(
    node: NodeProto, schema: OpSchema, opset: int, inputs: Iterable[InputType]
) -> FunctionProto:
    helper = onnx.helper
    types = [
        helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x[0]), x[1])
        if x
        else onnx.TypeProto()
        for x in inputs
    ]
    undefined = "the operator is not defined for these inputs and attributes"
    try:
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            _closest(schema.context_dependent_function_opset_versions, opset),  # type: ignore[attr-defined]
            node.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    except ONNX_ERRORS as error:
        raise InvalidArgumentError(f"{undefined}: {error}") from None
    if not data:
        raise InvalidArgumentError(undefined)
    body: FunctionProto = FunctionProto.FromString(data)
    return body


class Library:
    """The standard's operators, and one model's functions."""

    def __init__(self, functions: Iterable[FunctionProto] = ()) -> None:
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}

    def find(self, node: NodeProto, opsets: Opsets) -> Definition | None:
        domain = _domain(node.domain)
        if function := self._functions.get((domain, node.op_type, node.overload)):
            return Definition(None, function)
        return _standard(full_name(node), node.op_type, domain, opsets.get(domain, 0))

    def check_supported(self, nodes: Iterable[NodeProto], opsets: Opsets) -> None:
        """Refuses unsupported operators, all in one error, and functions that expand endlessly."""
        missing: set[str] = set()
        sizes: dict[int, int | None] = {}  # of bodies; None while one is being counted
        written = 0

        def count(nodes: Iterable[NodeProto], opsets: Opsets, depth: int) -> int:
            nonlocal written
            check_depth(depth)
            if (opset := opsets.get("", 0)) > NEWEST_OPSET:
                raise UnsupportedError(f"opset {opset} is newer than {NEWEST_OPSET}")
            total = 0
            for node in nodes:
                written += 1
                graphs = [a.g for a in node.attribute if a.HasField("g")]
                total += 1 + sum(count(graph.node, opsets, depth + 1) for graph in graphs)
                if (definition := self.find(node, opsets)) is None:
                    known = _standard(full_name(node), node.op_type, "", NEWEST_OPSET)
                    missing.add(full_name(node) + (f" in opset {opset}" if known else ""))
                elif (body := definition.body) is not None:
                    if id(body) not in sizes:
                        sizes[id(body)] = None
                        inner = count(body.node, opsets_in(body, opsets), depth + 1)
                        sizes[id(body)] = inner + _copied_bytes(body) // _NODE_BYTES
                    if (size := sizes[id(body)]) is None:
                        raise InvalidArgumentError(f"the function {full_name(node)} is recursive")
                    total += size
            return total

        total = count(nodes, opsets, 0)
        if missing:
            raise UnsupportedError(f"unsupported ONNX operators: {', '.join(sorted(missing))}")
        if total > (limit := min(_MAX_NODES, _SPARE_NODES + _GROWTH * written)):
            raise UnsupportedError(f"the model expands to more than {limit:,} nodes")


def _copied_bytes(body: FunctionProto) -> int:
    """What each call takes anew. Calls share the values of Constant nodes."""
    shared = sum(node.ByteSize() for node in body.node if node.op_type == "Constant")
    return int(body.ByteSize() - shared)


def check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise UnsupportedError(f"functions and subgraphs are nested more than {_MAX_DEPTH} deep")
