"""One launch of a real program, taken out of it: to be judged, and saved for `check --replay`.

calls, inputs = replay.record(step, operands)        # before the launch
finding = replay.judge(device, calls, inputs, outputs)
if finding:
    calls, inputs, finding = replay.narrow(device, calls, inputs) or (calls, inputs, finding)
    replay.save(path, calls, inputs)
"""

from collections.abc import Sequence
from typing import Any

from device_sdk._native import Array
from device_sdk.compiler import host_steps
from device_sdk.compiler.steps import Step
from device_sdk.conformance import propagation, replaying
from device_sdk.conformance.compare import Profile
from device_sdk.conformance.propagation import Finding
from device_sdk.conformance.replay_file import load, save
from device_sdk.conformance.subgraph import Subgraph
from device_sdk.dtypes import HostArray
from device_sdk.ops.values import IDENTICAL
from device_sdk.runtime import transfer
from device_sdk.runtime.device import Device

__all__ = ["Finding", "Subgraph", "judge", "load", "narrow", "record", "save"]


def record(step: Step, operands: Sequence[Any]) -> tuple[Subgraph, list[HostArray]]:
    """A kernel's or a partition's step, and its inputs' values now.

    `operands` are what a program gives a step: its inputs and then its outputs, each an array,
    the bytes of a scalar, or None.
    """
    count = len(step.inputs)

    def is_same(first: int, second: int) -> bool:
        a, b = operands[first], operands[second]
        return isinstance(a, Array) and isinstance(b, Array) and a._relation(b) == IDENTICAL

    if step.op:  # a kernel may be given the same elements as several arguments
        firsts = (next((j for j in range(i) if is_same(i, j)), i) for i in range(count))
        step = step._replace(inputs=[step.inputs[first] for first in firsts])
    graph = Subgraph.of_step(step, lambda output, given: is_same(count + output, given))
    positions = Subgraph.positions_in(step)
    fetched = [
        host_steps.fetch(operands[position], x.layout)
        for position, x in zip(positions, graph.inputs, strict=True)
    ]
    return graph, [x for x in fetched if x is not None]


def _profile(device: Device) -> Profile:
    return Profile(device.info.flushes_subnormals, device.info.matmul_fraction_bits)


def judge(
    device: Device,
    calls: Subgraph,
    inputs: Sequence[HostArray],
    outputs: Sequence[Array | HostArray],
) -> Finding | None:
    """The first of the step's outputs that is out of bounds, once the launch is queued."""
    values = [transfer.read(x) if isinstance(x, Array) else x for x in outputs]
    return propagation.judge(calls, inputs, values, _profile(device))


def narrow(
    device: Device, calls: Subgraph, inputs: Sequence[HostArray]
) -> tuple[Subgraph, list[HostArray], Finding] | None:
    """The first node of a partition that is wrong when it is compiled by itself, if one is.

    It plans and launches each node in turn, for at most 20 seconds.
    """
    return replaying.narrow(device, calls, inputs, _profile(device))
