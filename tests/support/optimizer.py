"""A simulated device whose compiler claims every op, and optimises as real ones do.

It is sound, unless the option `bug` names one of `BUGS`. With `fuses=yes` it keeps intermediates in
double precision and combines constants, as a compiler may.
"""

import os
import pickle
import runpy
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from device_sdk import UnsupportedError, dtypes
from device_sdk.conformance.harness.graph_terms import term
from device_sdk.ops import CATALOGUE
from device_sdk.plugin import Accepts, Compiler, Executable, Option

RamPlugin = runpy.run_path(Path(__file__).parents[2] / "examples" / "memory_plugin.py")["plugin"]

#: Wrong rewrites: the case that must catch each, a pattern, and what is computed in its place.
#: Inner nodes of a pattern have one reader, but for `exp`. Capitals and numbers match constants.
REWRITES = {
    "quotients regrouped": ("pairs", "a / b / c", lambda a, b, c: a / (b / c)),
    "sums regrouped": ("pairs", "a + b + c", lambda a, b, c: a + (b + c)),
    "a difference cancels": ("rewrites", "a - a", np.zeros_like),
    "a divisor is factored": ("rewrites", "a / b + a / c", lambda a, b, c: a / (b + c)),
    "exp undoes log": ("pairs", "exp(log(a))", lambda a: a),
    "the root of a square": ("rewrites", "sqrt(a * a)", lambda a: a),
    "a negated difference": ("pairs", "-(a - b)", lambda a, b: b - a),
    "not less": ("idioms", "~(a < b)", lambda a, b: a >= b),
    "times zero": ("identities", "a * 0", np.zeros_like),
    "zero minus": ("identities", "0 - a", lambda a: -a),
    "a power of a half": ("identities", "a ** 0.5", np.sqrt),
    "subtrahends joined": ("identities", "a - B - C", lambda a, B, C: a - (B - C)),
    "a bias joins the scale": ("identities", "(a + B) * C", lambda a, B, C: a * C + B),
    "a swapped epilogue": ("pairs", "c - a @ b", lambda a, b, c: a @ b - c),
    "max and a negative scale": (
        "idioms",
        "max(a * B)",
        lambda a, B: (a.max(-1) * B[..., 0])[..., None],
    ),
    "softmax on any axis": (
        "idioms",
        "exp(a) / sum(exp(a))",
        lambda a: np.exp(a) / np.exp(a).sum(-1, keepdims=True),
    ),
    "a transpose is dropped": (
        "transposes",
        "copy(a) @ b",
        lambda a, b: np.ravel(a, "K").reshape(a.shape) @ b,
    ),
    "casts cancel": ("casts", "cast(cast(a))", lambda a: a),
    "relu before a pool's bias": ("neighbours", "relu(avg_pool2d(a))", None),
    "a fused product loses its depth": (
        "sizes",
        "maximum(a @ B + C, D)",
        lambda a, B, C, D: np.maximum(a[..., :4096] @ B[..., :4096, :] + C, D),
    ),
}
#: Every bug, and the case that must catch it.
BUGS = {name: case for name, (case, *_) in REWRITES.items()} | {
    "an epilogue overwrites an output": "fusions",
    "a bias is taken for a row": "fusions",
    "a constant is judged by its first element": "identities",
    "a constant close to one is one": "identities",
    "merging ignores the order of operands": "duplicates",
    "merging ignores attributes": "duplicates",
    "merging ignores a view's offset": "duplicates",
    "constants are merged by their ends": "duplicates",
    "outputs are written at once": "placements",
    "a mutable weight is packed once": "idioms",
    "value ids have 8 bits": "deep",
    "reader counts have 8 bits": "wide",
    "a view keeps no buffer alive": "tangles",
    "the key omits the wiring": "twins",
    "the key omits strides": "twins",
    "the key omits the constants": "twins",
    "the key covers 64 nodes": "twins",
    "every 257th launch is lost": "long_run",
    "an input is bound again only if its memory changes": "slices",
    "each launch leaks": "leaks",
    "each executable leaks": "leaks",
    "a binary's length has 16 bits": "large_binary",
    "it crashes on a product of products": "pairs",
    "it crashes in a sine of a quotient": "more_pairs",
}
COMMUTATIVE = ("add", "multiply", "equal")
#: NumPy's own routines for these round otherwise than the references do.
IN_SINGLE_PRECISION = ("exp", "log", "tanh", "sin", "cos", "matmul", "sum", "cumsum", "softmax")


@dataclass
class Step:
    op: str
    attributes: dict
    reads: list  # of None, or of a value, an offset and a tensor
    value: int
    out: object
    function: object = None


def view(memory, offset, tensor):
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype, memory, offset, strides)


def seen(array, stored, offset, tensor):
    """A node's result through a view. It may be held in a wider dtype."""
    if (offset, tensor.shape, tensor.strides) == (0, stored.shape, stored.strides):
        return array
    flat, size = np.ascontiguousarray(array), array.itemsize
    start = offset // tensor.dtype.itemsize * size
    return np.ndarray(tensor.shape, flat.dtype, flat, start, [s * size for s in tensor.strides])


class Program:
    def __init__(self, graph, bug, fuses):
        self.bug, self.fuses, self.values = bug, fuses, graph.values
        self.inputs, self.outputs, self.results = graph.inputs, graph.outputs, graph.results
        self.constants = {
            value: view(x.memory, x.offset, graph.inputs[value]).copy()
            for value, x in enumerate(graph.constants)
            if x
        }
        self.steps = []
        for node in graph.nodes:
            rows = zip(node.inputs, node.offsets, node.call.inputs, strict=True)
            reads = [None if row[0] is None else row for row in rows]
            op, call = node.call.op.removeprefix("dsdk."), node.call
            self.steps.append(
                Step(op, dict(call.attributes), reads, node.outputs[0], call.outputs[0])
            )
        self.launches, self.packed, self.bound = 0, {}, {}
        self.merge()
        self.makers = {step.value: step for step in self.steps}
        self.readers = Counter(x[0] for step in self.steps for x in step.reads if x)
        for step in self.steps:
            self.rewrite(step)

    def merge(self):
        """Equal constants become one, and so do equal nodes."""
        bug, same, known = self.bug, {}, {}
        for value, x in self.constants.items():
            data = x.tobytes()
            data = data[:64] + data[-64:] if bug == "constants are merged by their ends" else data
            same[value] = known.setdefault((self.inputs[value], data), value)
        for step in self.steps:
            step.reads = [x and (same.get(x[0], x[0]), *x[1:]) for x in step.reads]
            reads = step.reads
            if bug == "merging ignores a view's offset":
                reads = [x and (x[0], x[2].shape, x[2].strides) for x in reads]
            is_unordered = step.op in COMMUTATIVE or bug == "merging ignores the order of operands"
            attributes = "" if bug == "merging ignores attributes" else repr(step.attributes)
            key = step.op, attributes, step.out, (frozenset if is_unordered else tuple)(reads)
            same[step.value] = known.setdefault(key, step.value)
        self.steps = [step for step in self.steps if same[step.value] == step.value]
        self.results = [same[value] for value in self.results]

    def match(self, pattern, read, bound):
        value, offset, tensor = read
        if not pattern.operands:
            if pattern.name.isalpha():
                fits = pattern.name.islower() or value in self.constants
                return fits and bound.setdefault(pattern.name, read) == read
            x = self.constants.get(value)
            if x is not None and self.bug == "a constant is judged by its first element":
                x = x.flat[0]
            test = np.isclose if self.bug == "a constant close to one is one" else np.equal
            return x is not None and np.all(test(dtypes.widen(np.asarray(x)), float(pattern.name)))
        step = self.makers.get(value)
        is_plain = (
            step
            and not offset
            and all(s in (0, t) for s, t in zip(tensor.strides, step.out.strides, strict=False))
        )
        is_private = value not in self.results and self.readers[value] <= 1 + (
            pattern.name == "exp"
        )
        return is_plain and is_private and self.matches(pattern, step, bound)

    def matches(self, pattern, step, bound):
        pairs = zip(pattern.operands, step.reads, strict=False)
        is_alike = step.op == pattern.name and not step.function
        return is_alike and all(self.match(x, read, bound) for x, read in pairs)

    def rewrite(self, step):
        rules = [("a * 1", lambda a: a)]
        if self.fuses:
            rules += [
                ("(a + B) * C", lambda a, B, C: a * C + B * C),
                ("a + B + C", lambda a, B, C: a + (B + C)),
                ("a * B * C", lambda a, B, C: a * (B * C)),
            ]
        rules += [REWRITES[self.bug][1:]] if self.bug in REWRITES else []
        for pattern, function in rules:
            if self.matches(term(pattern), step, bound := {}):
                if function is None:
                    pool = self.makers[step.reads[0][0]]
                    function = lambda a, p=pool: self.apply(p, [np.maximum(a, 0)])  # noqa: E731
                step.reads, step.function = (
                    [bound[name] for name in sorted(bound, key=str.lower)],
                    function,
                )

    def apply(self, step, operands):
        if step.function:
            return np.broadcast_to(step.function(*operands), step.out.shape)
        op = CATALOGUE[step.op]
        if step.out.dtype == dtypes.float32 and step.op in IN_SINGLE_PRECISION:
            return op.reference(*operands, **step.attributes)
        return op.compute(operands, step.attributes)[0]

    def run(self, given):
        bug, held, readers = self.bug, {}, self.readers.copy()
        self.launches += 1
        if bug == "every 257th launch is lost" and self.launches % 257 == 0:
            return
        if bug == "each launch leaks":
            LEAKED.append(bytearray(100))

        def place(value):
            is_narrow = bug == "value ids have 8 bits" and value >= len(self.inputs)
            return len(self.inputs) + value % 256 if is_narrow else value

        for value, (x, tensor) in enumerate(zip(given.inputs, self.inputs, strict=True)):
            if bug == "an input is bound again only if its memory changes" and not x.scalar:
                x = self.bound.setdefault((value, id(x.memory)), x)
            held[value] = view(x.scalar or x.memory, 0 if x.scalar else x.offset, tensor)
        held |= self.constants
        places = zip(self.results, given.outputs, self.outputs, strict=True)
        outputs = [(value, view(x.memory, x.offset, tensor)) for value, x, tensor in places]
        for step in self.steps:
            operands = [
                x and seen(held[place(x[0])], self.values[x[0]], *x[1:]) for x in step.reads
            ]
            maker = step.reads and step.reads[0] and self.makers.get(step.reads[0][0])
            is_epilogue = maker and maker.op == "matmul" and step.op == "add" and not step.function
            if is_epilogue and bug == "a bias is taken for a row" and 0 in operands[1].strides:
                operands[1] = np.resize(
                    np.ravel(operands[1][..., :1] if operands[1].strides[-1] == 0 else operands[1]),
                    step.out.shape[-1],
                )
            if (
                step.op == "matmul"
                and bug == "a mutable weight is packed once"
                and step.reads[1][0] < len(self.inputs)
            ):
                key = step.value, id(given.inputs[step.reads[1][0]].memory)
                operands[1] = self.packed.setdefault(key, operands[1].copy())
            is_sine = maker and (maker.op, step.op) == ("divide", "sin")
            if is_sine and bug == "it crashes in a sine of a quotient":
                os.abort()
            result = np.asarray(self.apply(step, operands))
            is_wide = self.fuses and step.out.dtype in dtypes.FLOATS and step.op != "cast"
            result = dtypes.convert(result, dtypes.float64 if is_wide else step.out.dtype)
            held[place(step.value)] = result.copy()
            if (
                is_epilogue
                and bug == "an epilogue overwrites an output"
                and readers[maker.value] == 1
            ):
                held[maker.value] = result
            for value, *_ in filter(None, step.reads):
                readers[value] -= 1
                self.release(value, held, readers, step)
            for value, out in outputs if bug == "outputs are written at once" else ():
                if value == step.value:
                    out[...] = dtypes.convert(result, out.dtype)
        for value, out in outputs:
            out[...] = dtypes.convert(held[place(value)], out.dtype)

    def release(self, value, held, readers, step):
        """Spoils a buffer that a faulty plan would use again too soon."""
        if value < len(self.inputs) or value in self.results or not readers[value]:
            return
        is_free = self.bug == "reader counts have 8 bits" and readers[value] % 256 == 0
        if self.bug == "a view keeps no buffer alive":
            later = [x for s in self.steps if s.value > step.value for x in s.reads if x]
            whole = self.values[value]
            is_free = not any(x[0] == value and x[2].strides == whole.strides for x in later)
        if is_free:
            held[value] = np.ones_like(held[value])


LEAKED = []


def key_of(graph, bug):
    def described(x):
        return x and (x.dtype, x.shape, bug == "the key omits strides" or x.strides, x.is_scalar)

    nodes = [
        (
            node.call.op,
            repr(node.call.attributes),
            bug == "the key omits the wiring" or node.inputs,
            node.offsets,
            *map(described, (*node.call.inputs, *node.call.outputs)),
        )
        for node in graph.nodes[: 64 if bug == "the key covers 64 nodes" else None]
    ]
    ids = [x and (bug == "the key omits the constants" or x.id) for x in graph.constants]
    return (*nodes, len(graph.nodes), *ids, graph.results, graph.aliases)


class Optimizer(Compiler):
    accepts = (
        Accepts.STRIDES
        | Accepts.NEGATIVE_STRIDES
        | Accepts.OFFSETS
        | Accepts.SCALARS
        | Accepts.ALIASING
    )

    def claim(self, device, call):
        kinds = {x.dtype for x in (*call.inputs, *call.outputs) if x}
        if len(call.outputs) > 1 or not kinds.isdisjoint(dtypes.COMPLEX):
            raise UnsupportedError("one real result only")
        return 0

    def compile(self, device, graph, compilation):
        compilation.progress(0)
        if device.bug == "it crashes on a product of products":
            products = {node.outputs[0] for node in graph.nodes if node.call.op == "dsdk.matmul"}
            if any(
                node.outputs[0] in products and products & {*node.inputs} for node in graph.nodes
            ):
                os.abort()
        if device.bug == "each executable leaks":
            LEAKED.append(graph)
        data = [
            x and view(x.memory, x.offset, t).copy()
            for x, t in zip(graph.constants, graph.inputs, strict=True)
        ]
        binary = pickle.dumps([x if x is None else x.tobytes() for x in data])
        compilation.store(binary)
        key = key_of(graph, device.bug)
        if not device.bug.startswith("the key"):
            device.cache.clear()
        if key not in device.cache:
            device.cache[key] = Program(graph, device.bug, device.fuses)
        return self.executable(device.cache[key])

    def load(self, device, graph, binary):
        program = Program(graph, device.bug, device.fuses)
        if device.bug == "a binary's length has 16 bits":
            room = len(binary) % 65536
            for x in program.constants.values():
                x.reshape(-1)[max(room, 0) // x.itemsize :] = 0
                room -= x.nbytes
        return self.executable(program)

    @staticmethod
    def executable(program):
        return Executable(np.errstate(all="ignore")(program.run))


class OptimizingPlugin(RamPlugin):
    name = "optimizer"
    options = (Option("bug", "One of BUGS."), Option("fuses", "yes, or no."))
    compiler = Optimizer()

    def open(self, index, config):
        device = super().open(index, config)
        device.bug, device.cache = config.options.get("bug", ""), {}
        device.fuses = config.options.get("fuses") == "yes"
        return device


plugin = OptimizingPlugin
