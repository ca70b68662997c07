"""The op catalogue, and functions that run its ops at once."""

from device_sdk._native import Array, Op
from device_sdk.compiler.dispatch import Mode, make_op, trim
from device_sdk.ops import CATALOGUE
from device_sdk.ops.attention import block_rows, default_scale, is_one_block
from device_sdk.ops.definition import OpDef, Operand, Signature
from device_sdk.ops.evaluation import decompose
from device_sdk.ops.gating import GATES
from device_sdk.ops.indexing import check_indices
from device_sdk.ops.labels import Axes, Labels
from device_sdk.ops.products import ACTIVATIONS
from device_sdk.ops.quantization import saturated
from device_sdk.value_checks import Check

__all__ = [
    "ACTIVATIONS",
    "CATALOGUE",
    "GATES",
    "Axes",
    "Check",
    "Labels",
    "Op",
    "OpDef",
    "Operand",
    "Signature",
    "bind",
    "bind_operator",
    "block_rows",
    "check_indices",
    "decompose",
    "default_scale",
    "is_one_block",
    "saturated",
    "trim",
]


def bind(name: str, kind: type[Array]) -> Op:
    """The function `op(*operands, out=None, device=None, **attributes)`, which gives `kind`.

    A custom op is looked up in the plugin of the device on which it is called.
    """
    return make_op(name, kind)


def bind_operator(kind: type[Array], method: str, name: str, *, arithmetic: bool = False) -> None:
    """Makes an op the special method `__METHOD__` of a class.

    With `arithmetic` it also becomes the reflected method and the one that works in place.
    """
    modes = {"": Mode.OPERATOR} | ({"r": Mode.REFLECTED, "i": Mode.IN_PLACE} if arithmetic else {})
    for prefix, mode in modes.items():
        setattr(kind, f"__{prefix}{method}__", make_op(name, kind, mode))
