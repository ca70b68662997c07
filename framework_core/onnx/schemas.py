"""Schemas for the operators of ONNX Runtime, which the onnx package does not know."""

from typing import Any

from onnx import helper
from onnx.defs import OpSchema

MICROSOFT = "com.microsoft"
INT, INTS = OpSchema.AttrType.INT, OpSchema.AttrType.INTS
FLOAT, FLOATS = OpSchema.AttrType.FLOAT, OpSchema.AttrType.FLOATS
STRING, STRINGS = OpSchema.AttrType.STRING, OpSchema.AttrType.STRINGS


def _formal(names: str) -> list[OpSchema.FormalParameter]:
    options = OpSchema.FormalParameterOption
    marks = {"?": options.Optional, "*": options.Variadic}
    return [
        OpSchema.FormalParameter(
            name.rstrip("?*"), "tensor(float)", param_option=marks.get(name[-1], options.Single)
        )
        for name in names.split()
    ]


def schema(name: str, inputs: str, attributes: dict[str, Any], outputs: str = "y") -> OpSchema:
    """`name` starts with the domain, if any. In `inputs` and `outputs`, ? marks an optional one and
    * any number. An attribute is given by its default, or else by its type and whether it is
    required."""
    domain, _, kind = name.rpartition(".")
    declared = [
        OpSchema.Attribute(key, given[0], required=given[1])
        if isinstance(given, tuple)
        else OpSchema.Attribute(key, helper.make_attribute(key, given))
        for key, given in attributes.items()
    ]
    return OpSchema(
        kind, domain, 1, inputs=_formal(inputs), outputs=_formal(outputs), attributes=declared
    )
