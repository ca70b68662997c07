"""What a plugin declares in its tables: its options, kernels, compiler and ops."""

from collections.abc import Mapping
from typing import NamedTuple

from device_sdk import _native
from device_sdk.errors import UnsupportedError, suggestion
from device_sdk.ops import CATALOGUE
from device_sdk.ops.definition import OpDef
from device_sdk.ops.expression import Pattern

_THREADING = ("serialised", "concurrent", "dedicated")
_OpTable = tuple[Mapping[str, OpDef], tuple[Pattern, ...]]


class OptionSpec(NamedTuple):
    key: str
    help: str
    per_device: bool


class Kernel(NamedTuple):
    position: int
    op: str
    version: int
    accepts: int
    alignment: int


class Compiler(NamedTuple):
    """What a plugin's graph table declares."""

    flags: int
    accepts: int
    alignment: int
    max_nodes: int  # 0 for no limit
    max_operands: int
    loads: bool
    is_symbolic: bool = False  # whether it has the table for symbolic extents

    @property
    def takes_views(self) -> bool:
        return not self.flags & 1

    @property
    def inner_copies(self) -> bool:
        return bool(self.flags & 8)


class PluginTables(_native.Plugin):
    """All that planning needs of a plugin. Its extensions are empty until it has been created."""

    def __init__(self, table_address: int) -> None:
        self.table_address = table_address
        self.name, self.version, self.abi, threads, specs = self._core()
        self.threading = _THREADING[threads]
        self.option_specs = {spec[0]: OptionSpec(*spec) for spec in specs}
        self.features: frozenset[str] = frozenset()
        self.kernels: dict[tuple[str, int], list[Kernel]] = {}
        self.compiler: Compiler | None = None
        self._op_table: _OpTable | None = None

    def __str__(self) -> str:
        return self.name

    def _read_extensions(self) -> None:
        declared = self._compiler()
        self.compiler = Compiler._make(declared) if declared else None
        features: dict[str, object] = {
            **self._features(),
            "ops": self._extension("dsdk.op", 1),
            "graph": self.compiler,
            "symbolic": self.compiler and self.compiler.is_symbolic,
            "profiler": self._extension("dsdk.profiler", 1),
            "collectives": self._extension("dsdk.collective", 1),
        }
        self.features = frozenset(name for name, present in features.items() if present)
        for kernel in map(Kernel._make, self._kernels()):
            self.kernels.setdefault((kernel.op, kernel.version), []).append(kernel)

    def _custom(self) -> _OpTable:
        """Read on first use, since that needs cffi. A mistake in the table is a PluginLoadError."""
        if "ops" in self.features and self._op_table is None:
            from device_sdk.custom import definitions

            self._op_table = definitions.read(self)
        return self._op_table or ({}, ())

    def custom_ops(self) -> Mapping[str, OpDef]:
        """The plugin's own ops, by full name."""
        return self._custom()[0]

    def patterns(self) -> tuple[Pattern, ...]:
        """The plugin's fusion patterns, in the order in which they are tried."""
        return self._custom()[1]

    def op(self, name: str) -> OpDef:
        """An op of the catalogue, or one of this plugin's own by its full name."""
        found = CATALOGUE.get(name) or self.custom_ops().get(name)
        if found is None:
            hint = suggestion(name, self.custom_ops() if "." in name else CATALOGUE)
            if "." in name and (owner := name.partition(".")[0]) != self.name:
                hint = f"Its operands must be on a device of {owner}."
            raise UnsupportedError(f"{self} has no op {name!r}. {hint}")
        return found
