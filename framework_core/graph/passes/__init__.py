"""The pass manager, and the passes in their order."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from device_sdk.host import InvalidArgumentError, files
from device_sdk.host.backends import Backend
from device_sdk.host.programs import is_validating
from framework_core.graph.ir import Graph
from framework_core.graph.passes import (
    decoders,
    fusions,
    integer_layers,
    integer_products,
    rewriting,
    simplify,
)
from framework_core.graph.passes.editing import remove_dead_code
from framework_core.graph.verify import InvalidGraphError, verify

_dumps = itertools.count()


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph], None]  # changes the graph in place


def _rewriting(name: str, rules: Callable[[], Iterable[rewriting.Rule]]) -> Pass:
    return Pass(name, lambda graph: rewriting.rewrite(graph, rules()))


def _plugin_patterns(graph: Graph) -> None:
    rewriting.rewrite(graph, map(rewriting.of_pattern, Backend.of(graph.device).patterns()))


#: A plugin's patterns see the graph as written, then with composites recognised, and then fused.
PASSES = (
    Pass("dead-code", remove_dead_code),
    Pass("constant-folding", simplify.fold_constants),
    Pass("common-subexpressions", simplify.merge_common_subexpressions),
    Pass("plugin-patterns", _plugin_patterns),
    _rewriting("identities", fusions.identities),
    Pass("integer-products", integer_products.use_integers),
    _rewriting("layer-norm-and-gelu", fusions.recognitions),
    _rewriting("rms-norm-and-rotary", decoders.recognitions),
    _rewriting("convolution-with-batch-norm", fusions.convolutions),
    Pass("plugin-patterns", _plugin_patterns),
    _rewriting("attention", fusions.attentions),
    _rewriting("repeated-heads", decoders.repeated_heads),
    _rewriting("gated-layers", decoders.gated_layers),
    Pass("integer-layers", integer_layers.fuse_layers),
    _rewriting("scale-into-matmul", lambda: (*fusions.scales(), *fusions.linears()[:1])),
    _rewriting("linear", fusions.linears),
    Pass("plugin-patterns", _plugin_patterns),
    _rewriting("feed-forward", fusions.feed_forwards),
    _rewriting("convolution-layers", fusions.convolution_layers),
    Pass("late-dequantize", integer_layers.dequantize_late),
)


def _dumper() -> Callable[[str, Graph], None] | None:
    """DEVICE_SDK_DUMP_IR is a folder, or "-" for standard error."""
    target = os.environ.get("DEVICE_SDK_DUMP_IR", "").strip()
    if not target:
        return None
    number, stages = next(_dumps), itertools.count()
    folder = files.expanded(target)

    def dump(name: str, graph: Graph) -> None:
        if target == "-":
            print(f"// graph {number}, after {name}\n{graph}", file=sys.stderr)
            return
        path = folder / f"{os.getpid()}-{number}-{next(stages):02}-{name}.ir"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(path, f"{graph}\n")
        except OSError as error:
            raise InvalidArgumentError(
                f"DEVICE_SDK_DUMP_IR: cannot write {path}: {error.strerror}"
            ) from None

    return dump


def optimize(graph: Graph, passes: Sequence[Pass] = PASSES) -> None:
    """Runs the passes. When dumping or validating, the graph is verified after each."""
    dump = _dumper()
    careful = dump is not None or is_validating()
    for name, run in (Pass("capture", lambda graph: None), *passes):
        effects = [op for op in graph if op.has_side_effects] if careful else []
        run(graph)
        if dump:
            dump(name, graph)
        if careful:
            try:
                verify(graph)
                if effects != [op for op in graph if op.has_side_effects]:
                    raise InvalidGraphError("its side effects have changed")
            except InvalidGraphError as error:
                raise InvalidGraphError(f"after the pass {name}: {error}") from None
