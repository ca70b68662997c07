"""Turns protos into graphs: checks nodes, numbers values, and puts functions' bodies in line.

Nothing that it returns refers to the model's proto, which may hold a copy of every weight.
"""

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.defs import OpSchema

from device_sdk.host import Device, InvalidArgumentError, UnsupportedError, transfer
from device_sdk.host.arguments import suggestion
from framework_core.core.tensor import Tensor
from framework_core.lowering.checks import require
from framework_core.onnx import library, reader
from framework_core.onnx.blocked_weights import Rewritten
from framework_core.onnx.context import HOST_LIMIT, Context, Operator, Value
from framework_core.onnx.graph import ABSENT, Graph, Node, labelled
from framework_core.onnx.library import Library
from framework_core.onnx.operators import OPERATORS, WIDEN
from framework_core.onnx.packed import BITS, PackedTensor
from framework_core.onnx.schemas import MICROSOFT
from framework_core.onnx.specs import spec_of

_TYPE_ATTRIBUTES = (
    "to",
    "dtype",
    "output_dtype",
    "output_datatype",
    "precision",
    "softmax_precision",
    "stash_type",
)
_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
_MAX_SCALES = 8  # so many floats may be a shape's factors

Attributes = Mapping[str, AttributeProto]


@dataclass(frozen=True)
class _Scope:
    opsets: library.Opsets
    names: ChainMap[str, int] = field(default_factory=ChainMap)
    attributes: Attributes | None = None  # of the enclosing function's call
    label: str = ""
    depth: int = 0
    nodes: list[Node] = field(default_factory=list)  # of the graph that is being built

    def read(self, name: str) -> int:
        require(not name or name in self.names, f"it reads {name!r}, which nothing before it makes")
        return self.names[name] if name else ABSENT


def _given(node: NodeProto, scope: _Scope) -> Attributes:
    """A reference to an attribute that the function's caller left out is left out too."""
    given = {a.name: a for a in node.attribute}
    require(len(given) == len(node.attribute), "two attributes have the same name")
    for name, target in [(a.name, a.ref_attr_name) for a in given.values() if a.ref_attr_name]:
        if scope.attributes is None:
            raise InvalidArgumentError(f"the attribute {name} is a reference outside any function")
        del given[name]
        if target in scope.attributes:
            given[name] = scope.attributes[target]
    return given


def _checked(node: NodeProto, given: Attributes, schema: OpSchema) -> Attributes:
    """The attributes with their defaults, if the node fits its schema."""
    for what, names, least, most in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        require(least <= len(names) <= most, f"it cannot have {len(names)} {what}")
    formal = schema.attributes
    for name, attribute in given.items():
        if name not in formal:
            raise InvalidArgumentError(
                f"it has no attribute {name!r}. {suggestion(str(name), formal)}"
            )
        kind: Any = formal[name].type
        require(attribute.type == int(kind), f"the attribute {name} must be of type {kind.name}")
    for name, spec in formal.items():
        require(name in given or not spec.required, f"the attribute {name} is missing")
    defaults = {name: spec.default_value for name, spec in formal.items()}
    return {**{name: value for name, value in defaults.items() if value.type}, **given}


def _resolved(proto: NodeProto, inputs: Sequence[int], attributes: Attributes) -> NodeProto:
    """A copy that has these attributes, and names only the inputs that are present."""
    names = [name if slot else "" for name, slot in zip(proto.input, inputs, strict=True)]
    node = NodeProto(op_type=proto.op_type, domain=proto.domain, input=names, output=proto.output)
    for name, attribute in attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
    return node


class Loader:
    """Without a `source`, constants stay on the host, so that it can work during a trace."""

    def __init__(
        self,
        functions: Library,
        device: Device,
        source: reader.Source | None,
        optimize: bool,
        uploader: transfer.Uploader | None = None,
    ) -> None:
        self._library, self._device = functions, device
        self._source = source or reader.Source()
        self._uploader = uploader or transfer.Uploader(device)
        self._optimize, self._upload = optimize, source is not None
        self._slots = itertools.count(ABSENT + 1)
        self._constants: dict[int, Any] = {}
        self._shared: dict[tuple[int, str, object], tuple[AttributeProto, Any]] = {}

    def model(self, proto: GraphProto, opsets: library.Opsets) -> Graph:
        return self._graph(proto, _Scope(opsets))

    def _constant(self, values: reader.Contents, slot: int | None = None) -> int:
        limit = HOST_LIMIT if values.dtype.kind in "iub" else _MAX_SCALES * (len(values.shape) < 2)
        slot = slot or next(self._slots)
        stored = values.stored()
        data: Value
        if math.prod(values.shape) <= limit or not self._upload:
            data = stored.array()
        else:
            data = self._uploader.array(Tensor, *stored)
            data._freeze()
        is_packed = values.dtype in BITS
        self._constants[slot] = (
            PackedTensor(data, values.dtype, values.shape) if is_packed else data
        )
        return slot

    def _graph(self, proto: GraphProto, outer: _Scope) -> Graph:
        scope = replace(outer, names=outer.names.new_child(), depth=outer.depth + 1, nodes=[])
        for info in (*proto.input, *proto.output):
            require(
                isinstance(info.name, str), f"the name {info.name!r} is damaged: it is not UTF-8"
            )
        inputs = {info.name: next(self._slots) for info in proto.input}
        require(len(inputs) == len(proto.input), "two inputs have the same name")
        scope.names.update(inputs)
        rewritten = Rewritten(proto, scope.opsets)
        for name, values in rewritten.initializers(self._source):
            scope.names[name] = (
                ABSENT if values is None else self._constant(values, inputs.get(name))
            )
        self._add_nodes(rewritten.nodes(), replace(scope, opsets={MICROSOFT: 1, **scope.opsets}))
        outputs = self._outputs([info.name for info in proto.output], scope)
        declared = [
            spec_of(info, "output") if info.type.tensor_type.elem_type else None
            for info in proto.output
        ]
        slots = list(inputs.values())
        return Graph(scope.nodes, slots, outputs, self._constants, self._optimize, declared)

    def _outputs(self, names: Sequence[str], scope: _Scope) -> list[int]:
        for name in names:
            require(scope.names.get(name), f"nothing makes the output {name!r}")
        return [scope.names[name] for name in names]

    def _add_nodes(self, protos: Iterable[tuple[int, NodeProto]], scope: _Scope) -> None:
        library.check_depth(scope.depth)
        for number, proto in protos:
            label = f"node {proto.name or number} ({proto.op_type})"
            with labelled(label):
                inputs = [scope.read(name) for name in proto.input]
                inner = replace(scope, label=_shortened(scope.label + label))
                widens = library.full_name(proto) in library.IN_FLOAT32
                outputs = (self._in_float32 if widens else self._node)(proto, inputs, inner)
                require(len(outputs) >= len(proto.output), "it has too many outputs")
            scope.names.update(pair for pair in zip(proto.output, outputs, strict=False) if pair[0])

    def _in_float32(self, proto: NodeProto, inputs: list[int], scope: _Scope) -> list[int]:
        """As `_node`, between casts that do nothing unless there is a half type."""

        def cast(operator: Operator, *operands: int) -> int:
            ctx, slot = Context(self._device, 1, {}, 1), next(self._slots)
            scope.nodes.append(Node(scope.label, operator, ctx, operands, [slot]))
            return slot

        outputs = self._node(proto, [x and cast(WIDEN, x) for x in inputs], scope)
        return [
            cast(OPERATORS["CastLike"], slot, inputs[0]) if name else slot
            for name, slot in zip(proto.output, outputs, strict=False)
        ]

    def _node(self, proto: NodeProto, inputs: list[int], scope: _Scope) -> list[int]:
        """Appends to the scope's nodes, and returns the outputs."""
        definition, given = self._library.find(proto, scope.opsets), _given(proto, scope)
        assert definition is not None, "check_supported refuses it"
        schema, body = definition
        if schema is not None:
            for spec, slot in zip(schema.inputs, inputs, strict=False):
                optional = spec.option == OpSchema.FormalParameterOption.Optional
                require(slot or optional, f"the input {spec.name} is missing")
        complete = given if schema is None else _checked(proto, given, schema)
        if body is not None:
            return self._inline(body, inputs, complete, scope)
        assert schema is not None
        if (name := library.full_name(proto)) == "Constant":
            require(len(complete) == 1, "it must have exactly one value")
            return [self._once(self._literal, *next(iter(complete.items())))]
        if name in library.TYPED_FUNCTIONS:
            operator = self._typed(_resolved(proto, inputs, complete), schema, scope.opsets)
            attributes = {}
        else:
            inner = replace(scope, label="")
            attributes = {
                key: self._graph(a.g, inner)
                if a.type == AttributeProto.GRAPH
                else self._once(self._attribute, key, a)
                for key, a in complete.items()
            }
            operator = OPERATORS[name]
        wanted = max((i + 1 for i, name in enumerate(proto.output) if name), default=1)
        ctx = Context(self._device, schema.since_version, attributes, wanted)
        if name in (
            "Split",
            "Scan",
            "Loop",
            "If",
            "SequenceMap",
        ):  # whose unnamed outputs count too
            ctx = replace(ctx, output_count=len(proto.output))
        outputs = [next(self._slots) for _ in proto.output]
        scope.nodes.append(Node(scope.label, operator, ctx, inputs, outputs[: ctx.output_count]))
        return outputs

    def _once(
        self, read: Callable[[str, AttributeProto], Any], name: str, attribute: AttributeProto
    ) -> Any:
        """The calls of a function share what they read. An attribute is kept, for its identity."""
        if (key := (id(attribute), name, read)) not in self._shared:
            self._shared[key] = attribute, read(name, attribute)
        return self._shared[key][1]

    def _literal(self, name: str, attribute: AttributeProto) -> int:
        """The value of a Constant node."""
        if "string" in name:
            raise UnsupportedError("strings are not supported")
        value = onnx.helper.get_attribute_value(attribute)
        if name in _LITERALS:
            return self._constant(reader.Contents.of(np.asarray(value, _LITERALS[name])))
        return self._constant(self._source.contents(value))

    def _attribute(self, name: str, attribute: AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if name in _TYPE_ATTRIBUTES:
            return (
                reader.dtype_of(value, f"the attribute {name}") if value or name == "to" else None
            )
        if isinstance(value, onnx.TypeProto):  # an empty optional needs no type
            return None
        if isinstance(value, onnx.TensorProto):
            require(math.prod(value.dims) == 1, f"the attribute {name} must hold one value")
            return self._source.array(value)
        return tuple(map(_decoded, value)) if isinstance(value, list) else _decoded(value)

    def _inline(
        self, body: FunctionProto, inputs: Sequence[int], given: Attributes, outer: _Scope
    ) -> list[int]:
        require(len(inputs) <= len(body.input), f"it cannot have {len(inputs)} inputs")
        attributes = {**{a.name: a for a in body.attribute_proto}, **given}
        if self._upload and any(a.HasField("g") for a in attributes.values()):
            raise UnsupportedError("a graph as a function's attribute is not supported")
        padded = itertools.chain(inputs, itertools.repeat(ABSENT))
        names = ChainMap(dict(zip(body.input, padded, strict=False)))
        opsets = library.opsets_in(body, outer.opsets)
        label = outer.label and f"{outer.label}: "
        scope = _Scope(opsets, names, attributes, label, outer.depth + 1, outer.nodes)
        self._add_nodes(enumerate(body.node), scope)
        return self._outputs(body.output, scope)

    def _typed(self, node: NodeProto, schema: OpSchema, opsets: library.Opsets) -> Operator:
        """An operator that expands the function once the types of its inputs are known."""
        device, optimize = self._device, self._optimize

        @functools.lru_cache(maxsize=16)
        def expanded(*types: library.InputType) -> Graph:
            loader = Loader(Library(), device, None, optimize)
            body = library.typed_body(node, schema, opsets.get(schema.domain, 0), types)
            return loader._function(body, node, opsets)

        def run(ctx: Context, *given: Value | None) -> tuple[Value, ...]:
            graph = expanded(*(None if x is None else (x.dtype, x.shape) for x in given))
            return tuple(graph({}, *(x for x in given if x is not None)))

        return Operator(run)

    def _function(self, body: FunctionProto, node: NodeProto, opsets: library.Opsets) -> Graph:
        """A graph from the node's inputs that are present to its outputs."""
        self._library.check_supported(body.node, library.opsets_in(body, opsets))
        inputs = [next(self._slots) if name else ABSENT for name in node.input]
        # A body makes only the outputs that its caller names. The others stand for nothing.
        wanted = [inner for inner, name in zip(body.output, node.output, strict=False) if name]
        body.output[:] = wanted
        scope, attributes = _Scope(opsets), {a.name: a for a in node.attribute}
        made = iter(self._inline(body, inputs, attributes, scope))
        nothing = self._constant(reader.Contents.of(np.zeros(0, bool)))
        outputs = [next(made) if name else nothing for name in node.output]
        return Graph(scope.nodes, [*filter(None, inputs)], outputs, self._constants, self._optimize)


def _shortened(label: str) -> str:
    return label if len(label) <= 400 else f"{label[:200]}...{label[-197:]}"


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
