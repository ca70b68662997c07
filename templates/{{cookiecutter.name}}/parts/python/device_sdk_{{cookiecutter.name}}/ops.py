"""The ops that the device takes. A new one is a row of `OPS`."""

import numpy as np
from device_sdk import UnsupportedError
from device_sdk.plugin import Accepts, Call

# What the card runs for each: a function of the op's inputs, with its attributes as keywords.
OPS = {
    "dsdk.copy": lambda x: x,
    "dsdk.exp": np.exp,
    "dsdk.sqrt": np.sqrt,
    "dsdk.add": np.add,
    "dsdk.subtract": np.subtract,
    "dsdk.multiply": np.multiply,
    "dsdk.divide": np.divide,
    "dsdk.maximum": np.maximum,
    "dsdk.sum": lambda x, axes: x.sum(tuple(axes), keepdims=True),
    "dsdk.max": lambda x, axes: x.max(tuple(axes), keepdims=True),
    "dsdk.matmul": np.matmul,
}

# The operands that the card takes as they are. The host adapts the rest with dsdk.copy.
ACCEPTS = Accepts.STRIDES | Accepts.NEGATIVE_STRIDES | Accepts.OFFSETS | Accepts.SCALARS


def check(call: Call) -> None:
    """Declines what the card cannot run. Users see the reason."""
    if call.op not in OPS:
        raise UnsupportedError("the card has no function for it")
    if None in call.inputs:
        raise UnsupportedError("optional inputs must be present")
    if call.op != "dsdk.copy" and call.inputs[0].dtype != np.float32:
        raise UnsupportedError("only float32 is supported")
