"""Acts on another package's module once the user has imported it, and never imports it."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def _notify(name: str) -> None:
    if (module := sys.modules.get(name)) is None:  # its import failed, and may be tried again
        return
    for callback in _waiting.pop(name, ()):
        try:
            callback(module)
        except Exception as error:  # a release that we do not know must still work on its own
            logging.getLogger(__name__).warning(
                "This release of %s may not use the plugin: %r", name, error
            )


class _WatchedSpec(ModuleSpec):
    """Python clears this flag when a module has run.

    A wrapped loader would not do: the module may be the one that is importing PyTorch just now.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_initializing" and not value:
            _notify(self.name)
        super().__setattr__(name, value)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _waiting:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.__class__ = _WatchedSpec
                    return spec
        return None


@functools.cache
def _start_watching() -> None:
    sys.meta_path.insert(0, _Finder())


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Calls back once, with the whole module: now, or before its importer gets it."""
    _waiting.setdefault(name, []).append(callback)
    if (module := sys.modules.get(name)) is None:
        _start_watching()
    elif module.__spec__ and getattr(module.__spec__, "_initializing", False):
        module.__spec__.__class__ = _WatchedSpec
    else:
        _notify(name)


def replace_everywhere(original: Any, replacement: object) -> None:
    """Also in each module that has taken the function or class with `from ... import`."""
    for module in list(sys.modules.values()):
        if inspect.getattr_static(module, original.__name__, None) is original:
            setattr(module, original.__name__, replacement)
