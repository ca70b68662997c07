"""What a captured function may use and still be replayed: code that is known to have no state.

Given the same arguments, all of it gives the same results, and it changes nothing but them. Other
Python code is examined (see `reach`), and any other C code makes a function unproven.
"""

import abc
import builtins
import cmath
import collections
import functools
import itertools
import math
import operator
import sys
import types
from typing import Any

import numpy as np

from device_sdk.host import Layout, dtypes
from device_sdk.host.ops import Op

#: Python code that is trusted without a look: all of a module, or the functions and classes named.
_TRUSTED: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(f"framework_core.{name}" for name in ("functional", "random", "graph.static")),
    **dict.fromkeys(("device_sdk.dtypes", "device_sdk.layout", "device_sdk.errors", "abc")),
    "contextlib": ("contextmanager", "ContextDecorator", "nullcontext"),
    "device_sdk.host.interception": ("intercepting", "interception_flags"),
    "device_sdk.profiler.spans": ("annotate", "_annotated"),  # a profile must not stop the replays
    "device_sdk.runtime.discovery": ("get_device",),
    "device_sdk.runtime.origins": ("located",),
    "framework_core": ("synchronize",),
    "framework_core.amp": ("autocast",),
    "framework_core.distributed.collectives": None,
    "framework_core.distributed.data_parallel": ("_average",),
    "framework_core.distributed.job": ("rank", "world_size"),
    "framework_core.distributed.operations": ("Pending",),
    "framework_core.distributed.sharding.annotations": ("from_local", "shard_tensor", "_placed"),
    "framework_core.distributed.sharding.placements": None,
    "framework_core.distributed.sharding.tensor": None,
    "framework_core.graph": ("to_static",),
    "framework_core.nn.module": ("_walk", "unwrapped"),
    "framework_core.onnx.model": ("Model",),
    "framework_core.optim": ("clip_grad_norm", "_private_state"),
    "typing": ("cast",),
}
_TRUSTED_PACKAGES = tuple(
    f"framework_core.{name}." for name in ("core", "array_api", "lowering", "autograd")
)
#: Those of them in which users replace names, such as `random.default_generator`.
PUBLIC = ("framework_core", "framework_core.functional", "framework_core.random")
#: The modules of the standard library whose Python code is worth examining.
_EXAMINED = frozenset(("argparse", "collections", "enum", "functools", "types"))

#: Immutable, and without references to anything that is not.
PLAIN = frozenset(
    (
        *(bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType),
        *(types.NotImplementedType, Layout, Op, type(dtypes.bfloat16), dtypes.bfloat16.type),
        *(kind for kind in np.sctypeDict.values() if kind not in (np.void, np.object_)),
        *(getattr(np.dtypes, name) for name in np.dtypes.__all__),
    )
)
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)
#: Classes written in C whose instances have no state but what `reach` reads.
_CLASSES = PLAIN | {
    *(object, tuple, frozenset, slice, types.SimpleNamespace, collections.defaultdict, *CONTAINERS),
    *(functools.partial, np.ndarray, np.dtype, np.generic, np.number, np.integer, np.floating),
    *(x for x in vars(builtins).values() if isinstance(x, type) and issubclass(x, BaseException)),
}


def _named(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


def _public(module: Any, but: str = "") -> list[Any]:
    return [x for name, x in vars(module).items() if name[0] != "_" and name not in but.split()]


#: By id. A class here may be called, but an instance that exists already may have state.
_CALLABLES = {
    id(x): x
    for x in (
        *_named(builtins, "abs all any bin callable chr divmod enumerate filter format hex"),
        *_named(builtins, "isinstance issubclass iter len map max min next oct ord pow repr"),
        *_named(builtins, "reversed round sorted sum zip"),
        *_public(math),
        *_public(cmath),
        *_public(itertools),
        *_public(operator, but="attrgetter methodcaller"),
        functools.reduce,
        *(x for x in vars(np).values() if isinstance(x, np.ufunc)),
        *_named(np, "all any arange argmax argmin argsort array asarray broadcast_to clip"),
        *_named(np, "concatenate cumprod cumsum diag expand_dims eye finfo full full_like iinfo"),
        *_named(
            np, "linspace max mean meshgrid min ones ones_like outer prod repeat reshape round"
        ),
        *_named(np, "sort stack std sum tile transpose tri tril triu where zeros zeros_like"),
    )
}
_SPECIAL_NAMES = frozenset(
    f"__{name}__"
    for name in """
    array_namespace call class contains copy enter eq exit getattr getitem iadd imul init isub iter
    itruediv len name new next post_init qualname setitem wrapped
    """.split()  # noqa: SIM905
)
#: Special methods that concern classes alone.
DECLARATIONS = frozenset(("__class_getitem__", "__init_subclass__", "__subclasshook__"))
#: What a class holds for its instances' fields.
ACCESSORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    type(vars(collections.namedtuple("_", "x"))["x"]),
)
#: Attributes of generators and NumPy arrays that lead to frames, files, addresses or other arrays.
_FRAME_NAMES = ("gi_", "cr_", "ag_")
NUMPY_EXITS = frozenset(("base", "ctypes", "dump", "flags", "setflags", "tofile"))


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_library(module: Any) -> bool:
    return _package(module) in ("framework_core", "device_sdk")


def _is_standard(module: Any) -> bool:
    return _package(module) in sys.stdlib_module_names or _package(module) in ("numpy", "ml_dtypes")


def is_numpy(x: Any) -> bool:
    return isinstance(x, np.ufunc) or getattr(x, "__module__", None) == "numpy"


def is_foreign(module: Any) -> bool:
    """Whether it is none of this library, its plugins, and what those are built on."""
    own = _package(module).startswith(("framework_core", "device_sdk", "namedtuple_"))
    return not own and not _is_standard(module) and _package(module) != "cffi"


def is_trusted(module: Any, code: types.CodeType) -> bool:
    if str(module).startswith(_TRUSTED_PACKAGES):
        return True
    names = _TRUSTED.get(module, ())
    return names is None or code.co_qualname.partition(".")[0] in names


def is_examined(module: Any, code: types.CodeType) -> bool:
    """The rest of the standard library and of NumPy is mostly about state, and is not searched."""
    is_own = not _is_standard(module) or _package(module) in _EXAMINED
    return is_own and not is_trusted(module, code)


def is_pure(x: Any) -> bool:
    return id(x) in _CALLABLES


def is_inert(kind: type) -> bool:
    """Whether nothing that a class itself defines needs a guard."""
    module = vars(kind).get("__module__")
    return (
        kind in _CLASSES
        or kind is abc.ABC
        or module == "numbers"
        or (kind.__name__, kind.__module__) in (("Generic", "typing"), ("Protocol", "typing"))
    )


def is_safe_name(name: str) -> bool:
    """Whether taking this attribute of any value stays within what that value is known to hold."""
    if name.startswith("__") and name.endswith("__"):
        return name in _SPECIAL_NAMES
    return not name.startswith(_FRAME_NAMES)
