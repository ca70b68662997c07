"""Finds the Python state that a call can read or change, before the line that would do so runs.

Python code can reach only what it names, and what those values hold. A `Reach` is told of each line
that is about to run for the first time. It follows that line's names, and notes every place on the
way with its value. Whatever is neither plain data, nor Python code that can be followed in the same
way, nor on the allowlist is an obstacle.

Two rules decide what code reaches. A chain from a global, an enclosing variable or `self`, such as
`self.layer.weight`, is followed exactly. The value at its end *escapes*: any code may get hold of
it. So each attribute name that is applied to an unknown value is looked up on all that has escaped.
"""

import abc
import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from device_sdk.host import Device
from device_sdk.host.backends import default_device
from framework_core import optim, random
from framework_core.autograd import composite as custom_gradients
from framework_core.autograd import engine
from framework_core.core import custom, dlpack, hooks
from framework_core.core.per_call import changing, per_call
from framework_core.core.tensor import Tensor
from framework_core.graph import allowlist
from framework_core.graph.bytecode import Use, listing
from framework_core.graph.guards import ABSENT, Live, Places, Series, Slot
from framework_core.graph.introspection import (
    C_METHODS,
    CONTEXT,
    defines,
    has_attribute_hooks,
    has_hidden_state,
    is_a,
    is_heap_type,
    is_method_in_c,
    is_special,
    members_of,
    slot_value,
)
from framework_core.nn import module as modules

#: Comparing more than this on every call would cost more than tracing again.
MAX_ITEMS, MAX_ARRAY_BYTES, MAX_STEPS = 16_384, 1 << 20, 1_000_000

Path = tuple[str, ...]
#: A function's variables that are known: for each name a cell, or the object that `self` is.
Variables = Mapping[str, Any]

#: Attributes of functions and classes that can be assigned, but are in no `__dict__`.
_TITLES = ("__name__", "__qualname__")


def _has_titles(x: Any) -> bool:
    return type(x) is types.FunctionType or (is_a(x, type) and is_heap_type(x))


def _array_contents(x: Any) -> tuple[Any, ...]:
    return x.dtype, x.shape, x.strides, x.tobytes()


class Reach:
    """All that `roots` can reach by the lines that have been announced so far."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.places: Places = {}
        self.obstacle = ""  # the first reason why there can be no proof
        self.seen: dict[int, Any] = {}  # every object that was met
        #: The attributes of the instances among them, each with a copy.
        self.instances: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.compares_tensors = False  # by `is` or `id`, for all that is known
        #: The rest are by the id of a code object. The functions that it may be running for:
        self.frames: dict[int, list[tuple[Any, Variables]]] = {}
        self._ran: dict[int, tuple[types.CodeType, list[Use]]] = {}
        self._dismissed: set[int] = set()
        self._waiting: dict[int, list[tuple[Any, ...]]] = collections.defaultdict(list)
        self._escaped: dict[int, tuple[Any, str]] = {}
        self._names: set[str] = set()  # which are applied to unknown values
        #: The escaped values that have an attribute, by its name; and under "", the modules.
        self._having: dict[str, list[tuple[Any, str]]] = collections.defaultdict(list)
        self._stored: set[str] = set()
        self._beyond: dict[str, set[str]] = collections.defaultdict(set)  # what follows, in chains
        self._done: set[tuple[Any, ...]] = set()
        self._has_hooks: Callable[[Any], bool] = functools.cache(has_attribute_hooks)
        self._is_opaque: Callable[[Any], bool] = functools.cache(has_hidden_state)
        self._array_bytes = self._steps = 0
        self._has_numpy = self._takes_any_name = False
        self._work: collections.deque[tuple[Any, ...]] = collections.deque()
        for root in (*roots, Tensor):
            named = is_a(root, types.FunctionType | type)
            self._escape(root, root.__name__ if named else type(root).__name__)
        self._when(default_device.__code__, self._ambient, default_device, "the default device")
        # As they are before the call, which may change them for a while.
        self._when(engine.backward.__code__, self._pass_settings, engine.pass_settings())
        self._when(custom_gradients.record.__code__, self._custom_gradients)
        self._when(dlpack._imported.__code__, self._block, "it shares a NumPy array's memory")
        self._when(optim.AdamW.new_state.__code__, self._block, "it makes an optimiser")
        self._search()

    def enter(self, code: types.CodeType) -> None:
        """This code is about to run for the first time."""
        self._ran[id(code)] = code, []
        if steps := self._waiting.pop(id(code), None):
            self._work += steps
            self._search()

    def dismiss(self, code: types.CodeType) -> None:
        """Its lines will not be announced. If it is reached after all, all of them count."""
        self._dismissed.add(id(code))

    def advance(self, code: types.CodeType, uses: list[Use]) -> None:
        """Likewise for some of its uses."""
        self._ran[id(code)][1].extend(uses)
        for function, variables in self.frames.get(id(code), ()):
            self._work.append((self._uses, function, code, variables, uses))
        self._search()

    def _when(self, code: types.CodeType, *step: Any) -> None:
        (self._work if id(code) in self._ran else self._waiting[id(code)]).append(step)

    def _search(self) -> None:
        while self._work and self._steps < MAX_STEPS:
            self._steps += 1
            step, *arguments = self._work.popleft()
            try:
                step(*arguments)
            except Exception as error:  # as when another thread is changing a container
                self._block(f"its state cannot be read ({error})")
        if self._work:
            self._work.clear()
            self._block("it reaches too many Python objects to compare")
        if self._has_numpy and (exits := self._names & allowlist.NUMPY_EXITS):
            self._block(f"it may use .{min(exits)} of a NumPy array")

    def _ambient(self, read: Callable[[], Any], label: str) -> None:
        self._series(read, "", Live(lambda f: (f(),), read), label, by_equality=True)

    def _pass_settings(self, settings: object) -> None:
        view = Live(lambda module: (module.pass_settings(),), engine)
        label = "what DataParallel averages"
        self.places[id(engine), "", None] = Series(view, True, engine, (settings,), label)

    def _custom_gradients(self) -> None:
        for name, op in list(custom._known.items()):
            self._follow(op, ("_gradient",), name)

    def _block(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _refuse(self, label: str) -> None:
        self._block(f"it uses {label}, which may have effects or state that cannot be compared")

    def _is_new(self, *key: Any) -> bool:
        return key not in self._done and not self._done.add(key)  # type: ignore[func-returns-value]

    # Places.

    def _read(self, read: Any, holder: Any, name: Any, label: str) -> Any:
        """What the place held when it was first read."""
        if (place := self.places.get(key := (id(holder), name))) is None:
            place = self.places[key] = Slot(read, holder, name, read(holder, name, ABSENT), label)
            self.seen[id(place.value)] = place.value
        return place.value

    def _series(
        self, holder: Any, part: str, view: Iterable[Any], label: str, *, by_equality: bool = False
    ) -> tuple[Any, ...]:
        if (key := (id(holder), part, None)) not in self.places:
            self.places[key] = Series(view, by_equality, holder, tuple(view), label)
        values: tuple[Any, ...] = self.places[key].values
        return values

    def _own_attribute(self, x: Any, name: str, label: str) -> Any:
        """An instance's. That it lacks one is covered by the guard on its names."""
        if self._is_new("instance", id(x)):
            self.seen[id(x)] = x
            if is_heap_type(type(x)):
                self._read(getattr, x, "__class__", f"the class of {label}")
            if (members := members_of(x)) is not None:
                self._read(getattr, x, "__dict__", f"the attributes of {label}")
                self._series(
                    members,
                    "names",
                    dict.keys(members),
                    f"an attribute of {label}",
                    by_equality=True,
                )
                self.instances.append((members, dict.copy(members)))
        members = members_of(x)
        if members is None or not dict.__contains__(members, name):
            return ABSENT
        return self._read(dict.get, members, name, f"an attribute of {label}, {name}")

    def _class_attributes(self, kind: type, name: str) -> list[Any]:
        """From every base, because `super` may reach any of them."""
        found = []
        for k in kind.__mro__:
            if allowlist.is_inert(k) or not is_heap_type(k):
                continue
            own, label = vars(k), f"an attribute of the class {k.__name__}"
            if self._is_new("class", id(k)):
                self.seen[id(k)] = k
                self._read(getattr, k, "__bases__", label)
                is_ours = allowlist.is_library(k.__module__)  # which trusted code may call
                self._series(k, "names", own.values() if is_ours else own, label, by_equality=True)
            if name in own:
                value = own[name]
                found.append(value)
                if not (allowlist.is_library(k.__module__) and callable(value)):
                    slot = Slot(types.MappingProxyType.get, own, name, value, f"{label}, {name}")
                    self.places.setdefault((id(k), "class", name), slot)
                self.seen[id(value)] = value
        return found

    # Values.

    def _escape(self, x: Any, label: str) -> None:
        if type(x) in allowlist.PLAIN or x is ABSENT or id(x) in self._escaped:
            return
        self.seen[id(x)], self._escaped[id(x)] = x, (x, label)
        self._work.append((self._open, x, label))

    def _free(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._names:
                self._names.add(name)
                self._work.append((self._apply_name, name))

    def _apply_name(self, name: str) -> None:
        if not allowlist.is_safe_name(name):
            self._refuse(f".{name}")
        elif name in ("format", "format_map"):  # whose fields may name any attribute
            self._take_any_name()
        elif name == "__class__":
            self._open_classes()
        elif name[0] != "_" and callable(getattr(Device, name, None)):
            self._refuse(f".{name}")  # any tensor leads to its device
        elif name == "__array_namespace__":
            self._escape(hooks.namespace, "framework_core")
        for x, label in (*self._having.pop(name, ()), *self._having[""]):
            self._follow(x, (name,), label)

    def _attribute_names(self, x: Any, label: str, *, private: bool) -> list[str]:
        """Of a class or an instance, which are guarded to stay those.

        `private` includes the names that this library's classes keep to themselves.
        """
        kinds = [*x.__mro__, *type(x).__mro__] if is_a(x, type) else type(x).__mro__
        holders = [(k, vars(k)) for k in kinds if is_heap_type(k) and not allowlist.is_inert(k)]
        if is_a(x, type):
            self._class_attributes(x, "")
        else:
            self._own_attribute(x, "", label)
            holders.append((type(x), members_of(x) or {}))
        self._class_attributes(type(x), "")
        return [
            name
            for kind, names in holders
            for name in names
            if type(name) is str
            and (private or not name.startswith("_") or not allowlist.is_library(kind.__module__))
        ]

    def _expose(self, x: Any, label: str) -> None:
        """To the names that are applied to unknown values, now or later."""
        if hasattr(type(x), "_captured") or is_a(x, types.ModuleType):
            self._having[""].append((x, label))
            names = set(self._names)
        else:
            names = set(self._attribute_names(x, label, private=True))
            names.update(_TITLES if _has_titles(x) else ())
        for name in names:
            if name in self._names:
                self._work.append((self._follow, x, (name,), label))
            elif name:
                self._having[name].append((x, label))

    def _has_attributes(self, x: Any) -> bool:
        kind = type(x)
        is_bare = kind in (dict, list, tuple, Tensor, np.ndarray, CONTEXT) or is_a(x, Device)
        return not is_bare and not allowlist.is_pure(x)

    def _take_any_name(self) -> None:
        if not self._takes_any_name:
            self._takes_any_name = True
            for x, label in list(self._escaped.values()):
                self._work.append((self._open_wide, x, label))

    def _open_classes(self) -> None:
        if self._is_new("classes"):
            for x, _ in list(self._escaped.values()):
                self._escape_class(x)

    def _escape_class(self, x: Any) -> None:
        if is_heap_type(type(x)) and not is_a(x, (type, Device, CONTEXT)):
            self._escape(type(x), type(x).__name__)

    def _open_wide(self, x: Any, label: str) -> None:
        """For an attribute whose name is computed."""
        if not self._has_attributes(x) or not self._is_new("wide", id(x)):
            return
        if hasattr(type(x), "_captured"):
            return self._open_wide(x._captured, label)
        if is_a(x, types.ModuleType):
            if not allowlist.is_library(x.__name__) or "__all__" not in vars(x):
                return self._refuse(f"any attribute of {label}")
            names = list(x.__all__)
        else:
            names = self._attribute_names(x, label, private=False)
        for name in names:
            if not is_special(name) and name != "_abc_impl":
                self._follow(x, (name,), label)

    def _open(self, x: Any, label: str) -> None:
        """Accounts for all that code can do with a value without naming an attribute."""
        kind = type(x)
        if x is getattr or x is hasattr:
            return self._take_any_name()
        if x is id:
            self.compares_tensors = True
            return self._block("it uses id, which differs from call to call")
        if x is type:
            return self._open_classes()
        if allowlist.is_pure(x) or x is super or kind is object:
            self._has_numpy |= allowlist.is_numpy(x)
            return None
        if is_a(x, Tensor):
            for name in ("_tracker", "_constant"):
                self._read(getattr, x, name, f"whether {label} requires gradients or is frozen")
        elif kind is np.ndarray:
            self._array(x, label)
        elif kind is types.FunctionType:
            self._function(x, ABSENT)
        elif kind is types.MethodType:
            self._member(x.__func__, x.__self__, (), type(x.__self__).__name__, label)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType, *C_METHODS):
            self._builtin(x, label)
        elif kind in (staticmethod, classmethod):
            self._escape(x.__func__, label)
        elif kind is CONTEXT:
            for name in ("func", "args", "kwds"):
                self._escape(vars(x).get(name), label)
        elif kind is slice:
            self._escape((x.start, x.stop, x.step), label)
        elif hasattr(kind, "_captured"):
            self._escape(x._captured, label)
        elif is_a(x, type):
            self._class(x, label)
        elif not is_a(x, (types.ModuleType, Device, types.UnionType)):
            self._instance(x, label)
        if self._has_attributes(x):
            self._expose(x, label)
        if self._takes_any_name:
            self._open_wide(x, label)
        if ("classes",) in self._done:
            self._escape_class(x)

    def _array(self, x: Any, label: str) -> None:
        self._has_numpy = True
        if x.dtype.hasobject:
            self._refuse(label)
        elif self._array_bytes + x.nbytes > MAX_ARRAY_BYTES:
            self._block(f"{label} is too large to compare: make it a tensor")
        else:
            self._array_bytes += x.nbytes
            self._series(x, "", Live(_array_contents, x), label, by_equality=True)

    def _builtin(self, x: Any, label: str) -> None:
        owner = x.__objclass__ if is_a(x, C_METHODS) else x.__self__
        is_safe = allowlist.is_safe_name(x.__name__) and x.__name__ not in allowlist.NUMPY_EXITS
        if owner is None or is_a(owner, types.ModuleType) or not is_safe:
            self._refuse(label)
        else:
            self._free([x.__name__])
            self._escape(owner, label)

    def _special_methods(self, kind: type, receiver: Any, label: str) -> None:
        if self._is_new("special", id(kind), id(receiver)):
            self._class_attributes(kind, "")
            names = {
                n
                for k in kind.__mro__
                for n, x in vars(k).items()
                if is_special(n) and (callable(x) or is_a(x, classmethod | property))
            }
            for name in names:
                for found in self._class_attributes(kind, name):
                    if name not in allowlist.DECLARATIONS:
                        self._member(found, receiver, (), label, f"{label}.{name}")

    def _class(self, kind: type, label: str) -> None:
        if is_a(kind, abc.ABCMeta):  # whose `register` changes what `isinstance` says
            for check in (abc.ABCMeta.__instancecheck__, abc.ABCMeta.__subclasscheck__):
                what = "which classes are registered with an abstract class"
                self._when(check.__code__, self._ambient, abc.get_cache_token, what)
        if allowlist.is_inert(kind):
            self._has_numpy |= allowlist.is_numpy(kind)
        elif not issubclass(kind, Tensor | Device) and self._is_opaque(kind):
            self._refuse(label)
        elif not issubclass(kind, Device):
            self._special_methods(kind, ABSENT, label)
            self._special_methods(type(kind), kind, label)

    def _instance(self, x: Any, label: str) -> None:
        if self._is_opaque(type(x)) or is_a(x, (np.ndarray, BaseException)):
            return self._refuse(label)
        if type(x) not in (tuple, frozenset, *allowlist.CONTAINERS):
            self._own_attribute(x, "", label)
            self._special_methods(type(x), x, label)
        for key, item in self._items(x, label):
            self._escape(item, f"{label}[{key}]")
        if is_a(x, types.SimpleNamespace):  # whose `==` and `repr` read every attribute, in C
            for name in list(members_of(x) or ()):
                self._escape(self._own_attribute(x, name, label), f"{label}.{name}")
        if is_a(x, functools.partial):
            self._escape((x.func, x.args, x.keywords), label)
        elif is_a(x, collections.defaultdict):
            self._escape(self._read(getattr, x, "default_factory", label), label)
        elif is_a(x, modules.Module):
            self._when(modules._walk.__code__, self._structure, x, label)

    def _items(self, x: Any, label: str) -> list[tuple[Any, Any]]:
        """Of a container, without running a subclass's methods. A dict's keys are among them."""
        base: Any = next((k for k in (tuple, frozenset, *allowlist.CONTAINERS) if is_a(x, k)), None)
        if base is None:
            return []
        if base in (tuple, frozenset):
            return list(enumerate(base.__iter__(x)))
        if base.__len__(x) > MAX_ITEMS:
            self._block(f"{label} has too many items to compare")
            return []
        items = self._series(x, "items", x if type(x) is base else Live(base.__iter__, x), label)
        if not issubclass(base, dict):
            return list(enumerate(items))
        values = self._series(x, "values", dict.values(x), label)
        keys = [repr(key) if type(key) in (int, str) else "..." for key in dict.keys(x)]
        return [*(("...", key) for key in items), *zip(keys, values, strict=False)]

    def _structure(self, x: Any, label: str) -> None:
        """What a search for a module's parameters looks at."""
        if not self._is_new("structure", id(x)):
            return
        if hasattr(type(x), "_captured"):
            self._structure(x._captured, label)
        elif is_a(x, modules.Module | Tensor):
            self._escape(x, label)
            for name in list(members_of(x) or ()):
                self._work.append(
                    (self._structure, self._own_attribute(x, name, label), f"{label}.{name}")
                )
        elif is_a(x, dict | list | tuple):
            for key, item in self._items(x, label):
                if type(item) not in allowlist.PLAIN:
                    self._work.append((self._structure, item, f"{label}[{key}]"))

    # Attributes.

    def _follow(self, x: Any, path: Path, label: str, escapes: bool = True) -> Any:
        """Takes attributes in turn. Returns the last one's value, if it is simply stored."""
        if x is ABSENT or not path:
            if escapes:
                self._escape(x, label)
            return x
        name, rest, kind = path[0], path[1:], type(x)
        if hasattr(kind, "_captured"):
            if name in vars(x) or hasattr(kind, name):
                self._refuse(f"{label}.{name}")
            return self._follow(x._captured, path, label, escapes)
        if is_a(x, types.ModuleType):
            return self._module_attribute(x, path, label, escapes)
        if is_a(x, Device) and callable(getattr(kind, name, None)) and name[0] != "_":
            self._refuse(f"{label}.{name}")
        if not escapes and not rest and is_method_in_c(kind, name):
            return ABSENT
        is_class = is_a(x, type)
        if name in _TITLES and _has_titles(x):
            field = vars(type if is_class else kind)[name]
            self._read(slot_value, x, field, f"the name of {label}")
        is_plain = kind is types.FunctionType or is_class or not self._is_opaque(kind)
        if not is_plain or allowlist.is_pure(x) or not allowlist.is_safe_name(name):
            return self._unknown(x, path, label)
        own = ABSENT if is_class else self._own_attribute(x, name, label)
        found = self._class_attributes(x if is_class else kind, name)
        inner = f"{label}.{name}"
        for member in found:
            self._member(member, ABSENT if is_class else x, rest, label, inner, x, escapes)
        if is_class:
            for member in self._class_attributes(kind, name):
                self._member(member, x, rest, label, inner)
        if (own is ABSENT and not found) or self._has_hooks(kind):
            self._unknown(x, path, label)
        value = self._follow(own, rest, inner, escapes)
        return ABSENT if found else value

    def _unknown(self, x: Any, path: Path, label: str) -> Any:
        """A built-in class or a special method provides the attribute."""
        self._escape(x, label)
        self._free(path)
        return ABSENT

    def _module_attribute(self, x: Any, path: Path, label: str, escapes: bool) -> Any:
        name = path[0]
        if type(x) is not types.ModuleType or not allowlist.is_safe_name(name):
            self._refuse(f"{label}.{name}")
        value = self._read(dict.get, vars(x), name, f"{label}.{name}")
        if value is ABSENT:
            self._follow(self._read(dict.get, vars(x), "__getattr__", label), (), label)
            self._free(path[1:])
        return self._follow(value, path[1:], f"{label}.{name}", escapes)

    def _member(
        self,
        member: Any,
        receiver: Any,
        rest: Path,
        owner: str,
        label: str,
        source: Any = ABSENT,
        escapes: bool = True,
    ) -> None:
        """What a class holds under a name, as `receiver` gets it. That is absent for the class."""
        kind = type(member)
        if hasattr(kind, "_captured"):
            if rest:
                self._refuse(label)
            member, kind = member._captured, type(member._captured)
        if kind is types.FunctionType:
            self._function(member, receiver, owner)
            if rest:
                self._follow(member, rest, label)
        elif kind is property:
            for function in (member.fget, member.fset, member.fdel):
                self._member(function, receiver, (), owner, label)
            self._free(rest)
        elif kind is staticmethod:
            self._follow(member.__func__, rest, label, escapes)
        elif kind is classmethod:
            known = source if receiver is ABSENT else receiver
            known = known if known is ABSENT or is_a(known, type) else type(known)
            self._member(member.__func__, ABSENT, rest, owner, label)
            self._escape(known, owner)
        elif kind is types.MemberDescriptorType and receiver is not ABSENT:
            value = self._read(slot_value, receiver, member, label)
            self._follow(value, rest, label, escapes)
            if value is ABSENT:
                self._unknown(receiver, rest, owner)
        elif kind in allowlist.ACCESSORS:
            self._unknown(receiver, rest, owner)
        else:
            self._follow(member, rest, label, escapes)
            if kind not in allowlist.PLAIN and (
                callable(member) or defines(kind, "__get__", "__set__")
            ):
                self._escape(member, label)
                self._unknown(source if receiver is ABSENT else receiver, rest, owner)

    # Code.

    def _function(self, function: Any, receiver: Any, owner: str = "") -> None:
        if self._is_new("function", id(function), id(receiver)):
            self._when(function.__code__, self._called, function, receiver, owner)

    def _called(self, function: Any, receiver: Any, owner: str) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        name = function.__qualname__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.seen.update((id(x), x) for x in (function, *cells.values()))
        if allowlist.is_trusted(module, code):
            self._escape(receiver, owner)
            return self._trusted(function, cells)
        if not allowlist.is_examined(module, code):
            return self._refuse(f"{module}.{name}")
        self._read(getattr, function, "__code__", f"the code of {name}")
        for part in ("__defaults__", "__kwdefaults__"):
            label = f"a default argument of {name}"
            self._escape(self._read(getattr, function, part, label), label)
        if receiver is not ABSENT:
            if code.co_argcount and code.co_varnames[0] not in listing(code).assigned:
                cells[code.co_varnames[0]] = receiver, owner
            if not code.co_argcount or "super" in code.co_names or code.co_varnames[0] not in cells:
                self._escape(receiver, owner)
        self._frame(function, code, cells)

    def _trusted(self, function: Any, cells: Variables) -> None:
        """It may wrap the user's function, and users may replace the public names that it uses."""
        for name, cell in cells.items():
            if is_a(value := cell.cell_contents, (types.FunctionType, CONTEXT)):
                self._escape(value, name)
        names = function.__globals__
        for use in listing(function.__code__).uses:
            if use.scope == "global":
                value = names.get(use.name)
                if (
                    is_a(value, types.ModuleType)
                    and use.path
                    and value.__name__ in allowlist.PUBLIC
                ):
                    if not is_a(vars(value).get(use.path[0]), types.ModuleType):
                        self._follow(value, use.path[:1], use.name)
                elif names["__name__"] in allowlist.PUBLIC and use.name in names["__all__"]:
                    self._public(self._read(dict.get, names, use.name, use.name), use.name)

    def _public(self, x: Any, label: str) -> None:
        """What trusted code finds under a name that users may replace."""
        if type(x) is random.Generator:
            # It is handed to no other code. If it escaped, any `getattr` with a computed name
            # would guard its counter, which every draw changes.
            self._attribute_names(x, label, private=False)
        else:
            self._escape(x, label)

    def _frame(self, function: Any, code: types.CodeType, variables: Variables) -> None:
        """For a function's own code, or code that is defined within it."""
        self.frames.setdefault(id(code), []).append((function, variables))
        uses = listing(code).uses if id(code) in self._dismissed else self._ran[id(code)][1]
        self._uses(function, code, variables, uses)
        for inner in code.co_consts:
            if type(inner) is types.CodeType:
                known = {name: variables[name] for name in inner.co_freevars if name in variables}
                self._when(inner, self._frame, function, inner, known)

    def _uses(
        self, function: Any, code: types.CodeType, variables: Variables, uses: list[Use]
    ) -> None:
        for use in uses:
            self._use(function, code, variables, use)

    def _use(self, function: Any, code: types.CodeType, variables: Variables, use: Use) -> None:
        if use.scope == "unknown":
            return self._block(f"{code.co_filename}:{use.line} has the instruction {use.name}")
        if use.scope == "identity":
            return self._identity(function, variables, use.arguments or [])
        if use.path[-1:] == ("__setattr__",) and code.co_filename == "<string>":
            use = Use("constant", None, None, arguments=use.arguments)  # in a frozen dataclass
        root, label = self._root(function, variables, use)
        if root is id and allowlist.is_library(function.__module__):  # which only finds duplicates
            root = ABSENT
        callee = self._chain(root, use, label, escapes=not use.arguments)
        given = list(use.arguments or ())
        if callee is per_call or callee is changing:  # which calls them anew on every call
            for x in given:
                value, name = self._root(function, variables, x)
                self._chain(value, x, name, escapes=False)
            return None
        if callee is getattr or callee is hasattr:
            if len(given) > 1 and self._reflect(function, variables, *given[:2]):
                given = given[1:]
            else:
                self._escape(callee, label)
        elif use.arguments:
            self._chain(root, use, label, escapes=True)
        for x in given:
            self._use(function, code, variables, x)

    def _identity(self, function: Any, variables: Variables, operands: list[Use]) -> None:
        """An `is` lets nothing escape, and is about no tensor if one side is something else."""
        may_be_tensors = allowlist.is_foreign(function.__globals__.get("__name__"))
        for x in operands:
            root, label = self._root(function, variables, x)
            value = self._chain(root, x, label, escapes=False)
            is_other = value is not ABSENT and value is not None and not is_a(value, Tensor)
            if is_other or x.scope == "constant" or x.path[-1:] in (("dtype",), ("device",)):
                may_be_tensors = False
        self.compares_tensors |= may_be_tensors

    def _reflect(self, function: Any, variables: Variables, target: Use, name: Use) -> bool:
        """Follows `getattr(x, name)` exactly, if that is possible."""
        root, label = self._root(function, variables, target)
        if name.scope == "constant" and type(name.name) is str and name.name:
            longer = Use(target.scope, target.name, target.line, (*target.path, name.name))
            self._chain(root, longer, label, escapes=True)
            return True
        value = ABSENT if target.path else self._chain(root, target, label, escapes=True)
        if value is not ABSENT:
            self._open_wide(value, label)
        return value is not ABSENT

    def _root(self, function: Any, variables: Variables, use: Use) -> tuple[Any, str]:
        name = use.name
        if use.scope == "global":
            value = self._read(dict.get, function.__globals__, name, name)
            if value is ABSENT:
                value = self._read(dict.get, function.__builtins__, name, name)
            return value, name
        if use.scope == "import":
            for part in (name, name.partition(".")[0]):
                if (module := self._read(dict.get, sys.modules, part, part)) is ABSENT:
                    self._block(f"it imports {part}")
                self._escape(module, part)
        if use.scope != "variable" or name not in variables:
            return ABSENT, ""
        if type(known := variables[name]) is tuple:
            return known
        return self._read(getattr, known, "cell_contents", name), name

    def _chain(self, root: Any, use: Use, label: str, *, escapes: bool) -> Any:
        """Where a link is assigned during the call, what follows it applies to unknown values."""
        links = [*([use.name] if root is not ABSENT or use.scope == "global" else []), *use.path]
        if use.stores and links and links[-1] not in self._stored:
            self._stored.add(links[-1])
            self._free(self._beyond[links[-1]])
        for position, link in enumerate(links[:-1]):
            self._beyond[link].update(links[position + 1 :])
            if link in self._stored:
                self._free(links[position + 1 :])
        if root is ABSENT:
            self._free(use.path)
        return self._follow(root, use.path, label, escapes)
