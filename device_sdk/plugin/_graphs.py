"""A graph compiler, and the graphs that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from device_sdk.errors import UnsupportedError
from device_sdk.plugin._kernels import Accepts, Call, Executable, Tensor


@dataclass(frozen=True)
class Node:
    """One use of an op. Values are numbered: the graph's inputs, then each node's outputs in turn.

    A value is stored as the tensor that defines it says. A node reads a graph's input just as that
    is described. It may read another node's output through a view: then its tensor in `call` has a
    shape and strides of its own, and an offset.
    """

    call: Call
    inputs: tuple[int | None, ...]  # each input's value; None for an absent one
    outputs: tuple[int, ...]
    offsets: tuple[int, ...]  # for each input, the bytes from its value's first element to its own


@dataclass(frozen=True)
class Constant:
    """An input whose elements are the same at every launch. No queued work writes them."""

    id: int  # within a process one id means one view of one allocation, in whichever graph
    memory: Any  # what `Device.allocate` returned; None if it is empty
    offset: int  # in bytes


class Symbol(NamedTuple):
    """An extent that each use of a symbolic graph chooses anew."""

    name: str  # an identifier, which no other symbol of the graph has
    min: int  # at least 1
    max: int  # huge if nothing bounds it
    value: int  # what stands for it in the graph's extents


@dataclass(frozen=True)
class Graph:
    """Claimed nodes of one group, each after those that it reads.

    If it has symbols, any extent, stride, offset or integer attribute may be an expression of them.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]  # as each launch will have them; input i is value i
    outputs: tuple[Tensor, ...]  # likewise
    results: tuple[int, ...]  # each output's value; no value appears twice
    # For each output, the input that is the very same elements, or None. Only with
    # `Accepts.ALIASING`. Every node must see the input as it was before the launch.
    aliases: tuple[int | None, ...]
    constants: tuple[Constant | None, ...]  # for each input
    symbols: tuple[Symbol, ...] = ()  # none, unless the compiler is `symbolic`

    @property
    def values(self) -> tuple[Tensor, ...]:
        """The tensor that defines each value."""
        return (*self.inputs, *(out for node in self.nodes for out in node.call.outputs))


#: Gives the value of any integer of a symbolic graph, or of an expression of those.
Evaluate: TypeAlias = Callable[[int], int]


@dataclass(frozen=True)
class SymbolicExecutable:
    """A compiled graph that has symbols.

    For each set of their values the host calls `specialize(evaluate)`, which should be quick. After
    `UnsupportedError` from it, the host compiles a static graph for those extents.
    """

    specialize: Callable[[Evaluate], Executable]
    _: KW_ONLY
    release: Callable[[], object] | None = None  # called once, after that of each specialisation


class Compilation(Protocol):
    """The host's side of one compilation. Any thread may call it, until `compile` returns."""

    def progress(self, fraction: float) -> None:
        """`fraction` goes from 0 to 1. Raises `KeyboardInterrupt` if the user has cancelled."""

    def store(self, binary: bytes) -> None:
        """Has the host keep `binary` on disk, for `Compiler.load`."""


class Compiler(ABC):
    """In a captured graph, claimed nodes are compiled together.

    An op that stands alone takes a kernel if it has one, and else a graph of its own.
    """

    # As for a kernel, and true of every node but dsdk.copy: the host adapts the others' operands
    # with that, so it comes with any strides and offsets, or from a scalar, and `claim` decides.
    accepts: Accepts = Accepts.DENSE
    alignment: int = 0
    views: bool = True  # whether a node may read another's output through a view
    inner_copies: bool = False  # whether copies of views, and writes into parts, stay in a graph
    max_nodes: int = 0  # of one graph; 0 for no limit
    max_operands: int = 0  # inputs and outputs of a graph of several nodes; 0 for no limit
    symbolic: bool = False  # whether it also takes graphs that have symbols

    @abstractmethod
    def claim(self, device: Any, call: Call) -> int:
        """The node's group, from 0 to 2**64 - 1: only nodes of one group share a graph.

        To decline, raise `UnsupportedError` with the reason. The host caches the answer.
        """

    @abstractmethod
    def compile(
        self, device: Any, graph: Graph, compilation: Compilation
    ) -> Executable | SymbolicExecutable:
        """What is launched as a kernel's executable is, with the graph's inputs and outputs.

        For a graph that has symbols, it is a `SymbolicExecutable`. After `UnsupportedError` the
        host tries a static graph, and then smaller ones.
        """

    def load(self, device: Any, graph: Graph, binary: bytes) -> Executable | SymbolicExecutable:
        """In place of `compile`, from the intact binary that it stored for an equal graph.

        Constants have the same contents, but other ids and memory. After `UnsupportedError` the
        host compiles again.
        """
        raise UnsupportedError("the compiler cannot load a binary")

    def _loads(self) -> bool:
        return type(self).load is not Compiler.load
