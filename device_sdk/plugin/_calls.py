"""Reads the C description of a call."""

from collections.abc import Sequence
from typing import Any

from device_sdk import dtypes
from device_sdk.abi import C, ffi
from device_sdk.errors import UnsupportedError
from device_sdk.plugin._callbacks import text_of
from device_sdk.plugin._kernels import Call, Tensor


def read_call(
    call: Any, op: str, op_version: int, *, outputs: bool = True, expressions: Sequence[int] = ()
) -> Call:
    """`expressions` has what stands for each of those of a symbolic graph."""
    inputs = (call.inputs[i] for i in range(call.input_count))
    attributes = (call.attributes[i] for i in range(call.attribute_count))
    return Call(
        op,
        tuple(read_tensor(x, expressions) if x else None for x in inputs),
        tuple(
            read_tensor(call.outputs[i], expressions) for i in range(call.output_count * outputs)
        ),
        {text_of(attribute.name): _value(attribute, expressions) for attribute in attributes},
        op_version=op_version,
    )


def read_ints(pointer: Any, count: int) -> tuple[int, ...]:
    return tuple(ffi.unpack(pointer, count)) if count else ()


def read_dtype(dtype: Any) -> dtypes.DType:
    code, bits, lanes = dtype.code, dtype.bits, dtype.lanes
    if (code, bits) not in dtypes.BY_CODE or lanes != 1:
        raise UnsupportedError(f"the dtype with code {code}, {bits} bits, {lanes} lanes is unknown")
    return dtypes.BY_CODE[code, bits]


def read_tensor(tensor: Any, expressions: Sequence[int] = ()) -> Tensor:
    rank = tensor.rank
    if expressions:
        integers = tuple(expressions[number] for number in read_ints(tensor.expressions, 2 * rank))
    else:
        integers = read_ints(tensor.shape, rank) + read_ints(tensor.strides, rank)
    return Tensor(
        read_dtype(tensor.dtype),
        integers[:rank],
        integers[rank:],
        tensor.alignment,
        is_scalar=bool(tensor.flags & C.DSDK_TENSOR_SCALAR),
        is_constant=bool(tensor.flags & C.DSDK_TENSOR_CONSTANT),
    )


def _value(attribute: Any, expressions: Sequence[int]) -> Any:
    if expressions and (numbers := attribute.expressions):
        if attribute.type == C.DSDK_ATTRIBUTE_INT:
            return expressions[numbers[0]]
        return tuple(expressions[number] for number in read_ints(numbers, attribute.int_count))
    if attribute.type == C.DSDK_ATTRIBUTE_INT:
        return attribute.int_value
    if attribute.type == C.DSDK_ATTRIBUTE_FLOAT:
        return attribute.float_value
    if attribute.type == C.DSDK_ATTRIBUTE_STRING:
        return text_of(attribute.string_value)
    if attribute.type == C.DSDK_ATTRIBUTE_INTS:
        return read_ints(attribute.ints, attribute.int_count)
    raise UnsupportedError(f"the attribute {text_of(attribute.name)} has an unknown type")
