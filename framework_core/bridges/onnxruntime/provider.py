"""The provider of one session: what it claims, and how it compiles and runs that."""

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from device_sdk.host import (
    Device,
    DType,
    InvalidArgumentError,
    Shape,
    UnsupportedError,
    bridging,
)
from device_sdk.host.backends import Backend
from framework_core.bridges.onnxruntime import contexts, partitioning, probing, profiling, tensors
from framework_core.bridges.onnxruntime.api import Api, ffi, lib, strings
from framework_core.bridges.onnxruntime.contexts import Precompiled
from framework_core.bridges.onnxruntime.graphs import Graph, Node
from framework_core.bridges.onnxruntime.partitions import Partition
from framework_core.core.tensor import Tensor
from framework_core.onnx.packed import PackedTensor

#: After a plugin's name, it makes that of its provider.
SUFFIX = "_ExecutionProvider"
_providers: "weakref.WeakValueDictionary[int, Provider]" = weakref.WeakValueDictionary()
_MAX_NAMED = 10  # nodes in one error


def _set_apart(graph: Graph) -> set[int]:
    """The nodes that are taken, or compiled. ONNX Runtime refuses one whose maker is absent."""
    nodes = enumerate(graph.nodes)
    return {i for i, x in nodes if x.is_taken or contexts.maker_of(x.proto) is not None}


class Kernel:
    """A partition in the place of a fused node, whose inputs and outputs have another order."""

    def __init__(
        self,
        provider: "Provider",
        name: str,
        partition: Partition,
        compiled: Precompiled,
        inputs: Sequence[int],
        outputs: Sequence[int | None],
    ) -> None:
        self._provider, self._name, self._partition = provider, name, partition
        self._compiled, self._inputs, self._outputs = compiled, inputs, outputs
        self._count = max(inputs, default=-1) + 1

    def compute(self, context: Any) -> None:
        api, partition = self._provider.api, self._partition
        described = ffi.new("dsdk_ort_tensor[]", self._count + 1)
        api.check(lib.dsdk_ort_inputs(api.table, context, self._count, described))
        inputs, made = [tensors.view(described[i]) for i in self._inputs], described + self._count

        def output(position: int, dtype: DType, shape: Shape, spare: Tensor | None) -> Any:
            if (index := self._outputs[position]) is None:
                return tensors.scratch(partition.device, dtype, shape)
            offer = (0, 0) if spare is None else (spare._give_address(), spare._layout.high)
            asked = index, shape, len(shape), *offer
            api.check(lib.dsdk_ort_output(api.table, context, *asked, made))
            if (found := tensors.dtype_of(made.type)) != dtype:
                raise InvalidArgumentError(f"an output is {dtype}, not {found}")
            if spare is not None and made.address == offer[0]:
                return spare
            target = tensors.view(made)
            return target.data if type(target) is PackedTensor else target

        profilers = tuple(self._provider.profilers)
        if not (profilers or self._compiled.binaries):
            return partition.run(inputs, output)
        with self._compiled.in_use(), contextlib.ExitStack() as stack:
            if profilers:
                stack.enter_context(profiling.recording(partition.device, self._name, profilers))
            partition.run(inputs, output)


class Provider:
    """ONNX Runtime goes on without a provider that fails while it is created or asked what it
    claims. So such a failure is kept, every node is claimed, and compiling them raises it."""

    def __init__(self, api: Api, name: str, entries: Mapping[str, str], logger: Any) -> None:
        self.api, self._name, self._entries, self._logger = api, name, entries, logger
        self.profilers: set[profiling.Profiler] = set()
        self.device: Device
        self._failure: Exception | None = None
        self._left: list[tuple[str, str, str]] = []  # operators, labels and reasons, not yet told
        self._within: dict[str, str] = {}  # the reasons of nodes with subgraphs, by label
        self._saves = entries.get("ep.context_enable") == "1"
        self._extents: list[dict[str, int]] = []
        self._unread: list[str] = []  # further inputs of the next EPContext node
        self._has_device_memory = self._has_compiled = False
        _providers[id(self)] = self

    def open(self, plugin: Backend, index: int, *, has_device_memory: bool) -> Device | None:
        prefix = f"ep.{self._name.lower()}."
        entries = self._entries.items()
        options = {key.removeprefix(prefix): x for key, x in entries if key.startswith(prefix)}
        self._has_device_memory = has_device_memory
        try:
            self._extents = contexts.parse_extents(options.pop(contexts.EXTENTS, ""))
            self.device = plugin.open_with(index, options)
        except Exception as error:
            self._failure = error
            return None
        return self.device

    def _log(self, message: str, level: int = lib.ORT_LOGGING_LEVEL_INFO) -> None:
        line = f"{self.device}: {message}".encode()
        self.api.Logger_LogMessage(self._logger, level, line, b"provider.py", 0, b"device-sdk")

    # Claiming.

    def claim(self, handle: Any, support: Any) -> None:
        """It is asked about each subgraph, then about the graph, and again if that has changed."""
        groups: list[tuple[list[Any], bool]] = []
        try:
            if self._failure is None:
                groups = self._claimed(handle)
        except Exception as error:
            self._failure = error
        if self._failure is not None:
            nodes = self.api.items("Graph_GetNodes", handle)
            groups = [([x], False) for x in nodes if not self.api.text("Node_GetEpName", x)][:1]
        for nodes, drops_constants in groups:
            options = ffi.new("OrtNodeFusionOptions *", [lib.DSDK_ORT_API_VERSION, drops_constants])
            self.api.EpGraphSupportInfo_AddNodesToFuse(support, nodes, len(nodes), options)

    def _claimed(self, handle: Any) -> list[tuple[list[Any], bool]]:
        """The nodes of each partition, and whether it keeps its own copy of the constants."""
        parent = self.api.get("Graph_GetParentNode", handle)
        # ONNX Runtime saves only the partitions of its last pass over the main graph. The other
        # nodes stay as they are, and are claimed when the saved model is loaded.
        if self._saves and (parent or self._has_compiled):
            return []
        owner = Graph(self.api, handle, [parent]) if parent else None
        if owner and not self._obstacles(owner):
            return []  # it will be claimed whole
        graph = Graph(self.api, handle)
        self._refuse_foreign_contexts(graph)
        nodes, reasons = graph.nodes, self._obstacles(graph)
        groups, at_borders = partitioning.partition(graph, {*reasons, *_set_apart(graph)})
        left = [
            (nodes[i], self._within.get(nodes[i].label, reason))
            for i, reason in sorted((reasons | at_borders).items())
        ]
        if owner and left:  # its node is told as the fallback
            self._within[owner.nodes[0].label] = f"it holds the {left[0][0].label}: {left[0][1]}"
        elif not owner:
            if self._saves:
                self._prepare_saving(handle, graph, groups, left)
            self._left = [(node.proto.op_type, node.label, reason) for node, reason in left]
        self._log(f"claims {sum(map(len, groups))} of {len(nodes)} nodes, in {len(groups)} parts")
        for node, reason in left:
            self._log(f"leaves the {node.label}: {reason}")
        claimed = [([nodes[i].handle for i in group], True) for group in groups]
        own = (x for x in nodes if contexts.maker_of(x.proto) == self._name)
        return claimed + [
            ([x.handle], graph.constants.keys().isdisjoint(contexts.inputs_of(x.proto)))
            for x in own
        ]

    def _prepare_saving(
        self, handle: Any, graph: Graph, groups: list[list[int]], left: list[tuple[Node, str]]
    ) -> None:
        contexts.check_extents(self._extents, graph.types)
        if not (groups or _set_apart(graph)) and len(self._in_session()) == 1:
            raise UnsupportedError(  # ONNX Runtime would succeed, and write no file
                f"there is nothing to save: {self.device} takes no node outside control flow. "
                f"It leaves the {left[0][0].label}: {left[0][1]}"
            )
        for node, _ in left:
            if any(a.HasField("g") for a in node.proto.attribute):
                message = f"nothing inside the {node.label} is compiled ahead"
                self._log(message, lib.ORT_LOGGING_LEVEL_WARNING)
        # ONNX Runtime loses an initializer that only subgraphs read, unless a node names it too.
        stored = graph.names(self.api.items("Graph_GetInitializers", handle))
        inner = {name for node, _ in left for name in node.reads}
        inner.difference_update(name for node, _ in left for name in node.proto.input)
        self._unread = sorted(inner.intersection(stored))

    def _in_session(self) -> set[str]:
        """The names of the SDK's providers in this session, which share a logger."""
        return {x._name for x in _providers.copy().values() if x._logger == self._logger}

    def _refuse_foreign_contexts(self, graph: Graph) -> None:
        """ONNX Runtime would fail too, but not say why."""
        present = self._in_session()
        for node in graph.nodes:
            maker = contexts.maker_of(node.proto) or ""
            if maker.endswith(SUFFIX) and maker not in present:
                raise UnsupportedError(
                    f"the {node.label} was compiled by {maker}, and {self._name} cannot run it: "
                    "use that provider, or the original model"
                )

    def _obstacles(self, graph: Graph) -> dict[int, str]:
        reasons = {i: node.obstacle for i, node in enumerate(graph.nodes) if node.obstacle}
        return reasons | probing.obstacles(self.device, graph, {*reasons, *_set_apart(graph)})

    def start(self) -> None:
        """Raises a failure that was kept, and treats the nodes that were left as fallbacks."""
        if self._failure is not None:
            raise self._failure
        refusals = []
        for kind, label, reason in self._left:
            try:
                with bridging.foreign_fallback(self.device, kind, f"the {label}", reason):
                    pass
            except UnsupportedError as error:
                refusals.append(str(error).rpartition("\n"))
        if refusals:
            lines = [first for first, _, _ in refusals[:_MAX_NAMED]]
            more = len(refusals) - len(lines)
            lines += [f"The same holds for {more} more nodes."] * bool(more)
            raise UnsupportedError("\n".join([*lines, refusals[0][2]]))
        self._left = []

    # Compiling.

    def compile(self, handle: Any, fused: Any, context_node: Any) -> Kernel:
        api = self.api
        if self._failure is not None or not api.get("Graph_GetParentNode", handle):
            self.start()
            self._has_compiled = True
        graph, name = Graph(api, handle), api.text("Node_GetName", fused)
        sides = ("Inputs", "Outputs")
        given, wanted = (graph.names(api.items(f"Node_Get{side}", fused)) for side in sides)
        if contexts.maker_of((first := graph.nodes[0]).proto) is not None:
            inputs, outputs = contexts.inputs_of(first.proto), [*first.proto.output]
            partition, compiled = self._loaded(first, self._model_path(handle))
        else:
            inputs, outputs = [x for x in given if x not in graph.constants], wanted
            opsets = [onnx.helper.make_opsetid(*pair) for pair in sorted(graph.opsets.items())]
            proto = graph.proto(graph.nodes, inputs, outputs)
            model = onnx.ModelProto(graph=proto, opset_import=opsets)
            partition, compiled = Partition(self.device, model, graph.weights), Precompiled()
            if self._saves:
                unread, self._unread = [x for x in self._unread if x not in inputs], []
                beside = self._destination(handle)
                compiled = self._precompiled(partition)
                attributes = contexts.save(
                    self.device, self._name, model, graph.weights, compiled, beside, len(unread)
                )
                context_node[0] = self._context_node(fused, inputs + unread, outputs, attributes)
        positions = [wanted.index(x) if x in wanted else None for x in outputs]
        return Kernel(self, name, partition, compiled, [*map(given.index, inputs)], positions)

    def _model_path(self, handle: Any) -> str:
        path = ffi.string(self.api.get("Graph_GetModelPath", handle) or ffi.new("char[]", 1))
        return os.fsdecode(path) or self._entries.get("ep.context_file_path", "")

    def _loaded(self, node: Node, model_path: str) -> tuple[Partition, Precompiled]:
        if self._saves:
            raise InvalidArgumentError("this is an EPContext model already: compile its original")
        partition, compiled, differences = contexts.load(self.device, node.proto, model_path)
        if differences:
            stale = f"the {node.label} was compiled for another {' and another '.join(differences)}"
            if self._entries.get("session.disable_model_compile") == "1":
                raise UnsupportedError(f"{stale}, and session.disable_model_compile is set")
            self._log(f"{stale}, and is compiled again", lib.ORT_LOGGING_LEVEL_WARNING)
        return partition, compiled

    def _destination(self, handle: Any) -> Path | None:
        """The path of the model that is being saved, unless it embeds its partitions."""
        if self._entries.get("ep.context_embed_mode") == "1":
            return None
        if path := self._entries.get("ep.context_file_path"):
            return Path(path)
        if path := self._model_path(handle):
            return Path(path).with_name(f"{Path(path).stem}_ctx.onnx")
        raise InvalidArgumentError("an EPContext model needs a path, unless it embeds its data")

    def _precompiled(self, partition: Partition) -> Precompiled:
        if not Backend.of(self.device).has_compiler:
            return Precompiled()
        on_host = not self._has_device_memory
        compiled, errors = contexts.compile_ahead(partition, self._extents, on_host=on_host)
        for error in errors:
            message = f"a partition is left to compile when it runs: {error}"
            self._log(message, lib.ORT_LOGGING_LEVEL_WARNING)
        return compiled

    def _context_node(
        self, fused: Any, inputs: list[str], outputs: list[str], given: Mapping[str, bytes | int]
    ) -> Any:
        api = self.api
        attributes = [
            api.get("CreateOpAttr", key.encode(), x, len(x), lib.ORT_OP_ATTR_STRING)
            if isinstance(x, bytes)
            else api.get(
                "CreateOpAttr", key.encode(), ffi.new("int64_t *", x), 1, lib.ORT_OP_ATTR_INT
            )
            for key, x in given.items()
        ]
        kind = contexts.KIND.encode(), contexts.DOMAIN.encode(), api.get("Node_GetName", fused)
        reads, writes = (strings([x.encode() for x in names]) for names in (inputs, outputs))
        lists = reads, len(reads), writes, len(writes), attributes, len(attributes)
        return api.get("CreateNode", *kind, *lists)  # which takes the attributes over
