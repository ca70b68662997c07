"""The host's side of the op extension: a plugin's own ops and fusion patterns.

`table` reads what the plugin declares, and `definitions` makes catalogue entries of it: the rule
from `signature`, the samples from `samples`, the reference from `functions` or the decomposition,
and the bound from `tolerance`.
"""

import weakref
from typing import NamedTuple

from device_sdk.custom import definitions, table
from device_sdk.errors import InvalidArgumentError, PluginLoadError
from device_sdk.ops.definition import OpDef
from device_sdk.ops.expression import Pattern


class _Extension(NamedTuple):
    ops: dict[str, OpDef]
    patterns: tuple[Pattern, ...]


_read: weakref.WeakKeyDictionary[table.Owner, _Extension] = weakref.WeakKeyDictionary()


def _extension(plugin: table.Owner) -> _Extension:
    if plugin not in _read:
        try:
            declared, texts = table.read(plugin)
            ops = definitions.define_ops(plugin.name, declared)
            _read.setdefault(plugin, _Extension(ops, definitions.define_patterns(texts, ops)))
        except InvalidArgumentError as error:
            raise PluginLoadError(f"the op table of {plugin} is wrong: {error}") from None
    return _read[plugin]


def ops_of(plugin: table.Owner) -> dict[str, OpDef]:
    """The plugin's ops by full name. A mistake in its table is a PluginLoadError."""
    return _extension(plugin).ops


def patterns_of(plugin: table.Owner) -> tuple[Pattern, ...]:
    """The plugin's fusion patterns, in the order in which they are tried."""
    return _extension(plugin).patterns
