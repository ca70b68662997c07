"""The base of layers and models."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any, Self

from device_sdk.host import Device, DTypeError, dtypes
from framework_core.core.tensor import Tensor, ops
from framework_core.io.state import Stateful


def unwrapped(value: Any) -> Any:
    """The module that `to_static` has wrapped, if this is one."""
    inner = getattr(value, "__wrapped__", None) if callable(value) else None
    return inner if isinstance(inner, Module) else value


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Module):
        return list(value._members().items())
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _walk(value: Any, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Everything within a module or a container, by dotted name. It follows no way back up."""
    above = (*above, id(value))
    for key, member in _items(value):
        item = unwrapped(member)
        if id(item) not in above:
            yield f"{prefix}{key}", item
            yield from _walk(item, f"{prefix}{key}.", above)


class Module(Stateful):
    """Subclass it, assign tensors and modules as attributes, and define `forward`.

    Attributes are searched through lists, tuples and dicts. Every tensor found is part of the
    state, and the leaves among them are the parameters. A tensor attribute that is no parameter
    stays out of the state if its name starts with an underscore.
    """

    training = True

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no forward")

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        return self.forward(*inputs, **keywords)

    def _members(self) -> dict[str, Any]:
        return {
            name: x
            for name, x in vars(self).items()
            if not (name.startswith("_") and isinstance(x, Tensor) and not x.is_leaf)
        }

    def _arrays(self) -> dict[str, Tensor]:
        return {name: x for name, x in _walk(self) if isinstance(x, Tensor)}

    def named_parameters(self) -> dict[str, Tensor]:
        """A parameter that several layers share appears once, under its first name."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, x in _walk(self):
            if isinstance(x, Tensor) and x.is_leaf:
                found.setdefault(id(x), (name, x))
        return dict(found.values())

    def parameters(self) -> list[Tensor]:
        return list(self.named_parameters().values())

    def modules(self) -> list["Module"]:
        """This module and all those within it."""
        inner = {id(x): x for _, x in _walk(self) if isinstance(x, Module)}
        return [self, *inner.values()]

    def train(self, training: bool = True) -> Self:
        for module in self.modules():
            module.training = training
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: str | Device | None = None, *, dtype: Any = None) -> Self:
        """Replaces every tensor by one on `device`, and floats by ones of `dtype`."""
        if dtype is not None and (dtype := dtypes.as_dtype(dtype)) not in dtypes.FLOATS:
            raise DTypeError(f"a module's dtype must be a float, not {dtype}")

        def converted(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            result = source = x.detach()
            if device is not None:
                result = result.to_device(device)
            if dtype is not None and x.dtype in dtypes.FLOATS and x.dtype != dtype:
                result = ops.cast(result, dtype=dtype)
            result.requires_grad = x.is_leaf
            if x.is_leaf and result is not source:
                x._tracker.is_replaced = True
            return x if result is source else result

        replaced(self, converted, {})
        return self

    def __repr__(self) -> str:
        members = [(name, x) for name, x in self._members().items() if not name.startswith("_")]
        inner = "".join(f"{name}: {x!r}\n" for name, x in members if callable(x))
        settings = [
            f"{name}={list(x.shape) if isinstance(x, Tensor) else x}"
            for name, x in members
            if name != "training" and (isinstance(x, int | float | str | tuple) or _is_leaf(x))
        ]
        body = f"\n{textwrap.indent(inner, '  ')}" if inner else ""
        return f"{type(self).__name__}({', '.join(settings)}{body})"


def _is_leaf(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_leaf


def named_modules(module: Module) -> dict[str, Module]:
    """Under every name that each has. The module's own is empty."""
    return {"": module} | {name: x for name, x in _walk(module) if isinstance(x, Module)}


def replaced(value: Any, convert: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """Puts what `convert` gives in the place of everything within a module or a container.

    `done` keeps what is shared so. It holds the originals, so that no id is used again.
    """
    if id(value) in done:
        return done[id(value)][1]
    module = unwrapped(value)
    if (substitute := convert(module)) is not module:
        done[id(value)] = value, substitute
        return substitute
    done[id(value)] = value, value
    holder = vars(module) if isinstance(module, Module) else value
    items = _items(holder)
    new = [replaced(item, convert, done) for _, item in items]
    changed = [(key, x) for (key, old), x in zip(items, new, strict=True) if x is not old]
    if changed and isinstance(value, tuple):
        done[id(value)] = value, getattr(value, "_make", tuple)(new)
    else:
        for key, x in changed:
            holder[key] = x
    return done[id(value)][1]


class Sequential(Module):
    """Calls modules, or any functions of one argument, in turn."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for position, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise DTypeError(f"layer {position} is {layer!r:.80}, not a module or a function")
        self._layers = layers

    def _members(self) -> dict[str, Any]:
        others = {name: x for name, x in super()._members().items() if name != "_layers"}
        return {str(position): layer for position, layer in enumerate(self._layers)} | others

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return Sequential(*self._layers[position])
        return self._layers[position]

    def forward(self, x: Any) -> Any:
        for layer in self._layers:
            x = layer(x)
        return x
