"""What a tensor's methods need of the code that is built on tensors. That code fills these in."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

#: The Array API namespace.
namespace: ModuleType

#: Indexing with arrays and masks.
getitem: Callable[[Any, Any], Any]
setitem: Callable[[Any, Any, Any], None]

#: Sharing memory with other libraries.
export_dlpack: Callable[..., Any]
map_to_host: Callable[[Any], Any]

#: Autograd is loaded when a tensor first requires gradients. Only then are the other three set.
load_autograd: Callable[[], None]
backward: Callable[[Any, Any, bool], None]
#: These make the nodes of a copy to another device, and of a step with a rule of its own.
record_move: Callable[[Any, Any], Any]
record_step: Callable[..., Any]
