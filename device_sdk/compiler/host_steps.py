"""The steps of a program that run in Python. Each is called with its inputs, then its outputs.

An operand is an array, None, or the bytes of a host scalar.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from device_sdk import dtypes
from device_sdk._native import Array, Layout
from device_sdk.dtypes import HostArray
from device_sdk.errors import OutOfRangeError
from device_sdk.ops.bounds import MOVED
from device_sdk.ops.definition import OpDef, Signature
from device_sdk.ops.indexing import check_indices
from device_sdk.runtime import transfer
from device_sdk.runtime.fallback import Fallback


def fetch(operand: Array | bytes | None, layout: Layout | None) -> HostArray | None:
    if operand is None or layout is None:
        return None
    if isinstance(operand, bytes):
        return np.broadcast_to(np.frombuffer(operand, layout.dtype)[0], layout.shape)
    return transfer.read(operand)


def _check(op: OpDef, device: object, indices: HostArray, extent: int) -> None:
    try:
        check_indices(indices, extent)
    except OutOfRangeError as error:
        raise OutOfRangeError(f"{device}: {op.name} failed: {error}") from None


@dataclass(frozen=True)
class CheckIndices:
    """Guards a kernel that does not look at its indices."""

    op: OpDef
    extent: int

    def __call__(self, indices: Array) -> None:
        _check(self.op, indices.device, transfer.read(indices), self.extent)


@dataclass(frozen=True)
class Reference:
    """Computes an op with NumPy."""

    op: OpDef
    signature: Signature
    fallback: Fallback

    def __call__(self, *operands: Any) -> None:
        op, signature = self.op, self.signature
        outputs = operands[len(op.inputs) :]
        device = outputs[0].device
        with self.fallback.running(device):
            inputs = [fetch(x, view) for x, view in zip(operands, signature.inputs, strict=False)]
            for spec, values in zip(op.inputs, inputs, strict=True):
                if spec.indexes and values is not None:
                    _check(op, device, values, signature.indexed_extent)
            if op.bound is MOVED:  # widening a whole table to take a row would be a waste
                results = [np.asarray(op.reference(*inputs, **signature.attributes))]
            else:
                results = op.compute(inputs, signature.attributes)
            for output, values in zip(outputs, results, strict=True):
                transfer.write(output, dtypes.convert(values, output.dtype))


class ByteCopy(Reference):
    """A copy with no kernel. It is no fallback where the memory operations can do it."""

    def __call__(self, *operands: Any) -> None:
        source, target = operands
        if not (target._layout.contiguous and self._by_memory_operation(source, target)):
            super().__call__(source, target)

    @staticmethod
    def _by_memory_operation(source: Array | bytes, target: Array) -> bool:
        if isinstance(source, Array):
            return source._layout.contiguous and target._copy_from(source)
        if target.size == 1:
            target._upload(source)
            return True
        return len(set(source)) == 1 and target._fill(source[0])
