"""Rotary position embedding: rotary.cl."""

from device_sdk.plugin import Call, Executable
from device_sdk_opencl_gpu.kernels import sources, steps
from device_sdk_opencl_gpu.kernels.space import Axis, Space, axes_of, simplify
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice

_SOURCE = sources.Source(("rotary.cl",))


def _prepare(device: OpenCLDevice, call: Call) -> Executable:
    (x, cos, sin), out = steps.required(call, 3), call.outputs[0]
    program = sources.program(device, _SOURCE, x.dtype, call)
    *leading, last = axes_of(x.shape, x, out, cos, sin)
    rotated = cos.shape[-1]
    step, second = (2, 1) if call.attributes["interleaved"] else (1, rotated // 2)

    def apart(elements: int) -> tuple[int, ...]:
        return tuple(elements * stride for stride in last.strides)

    pairs, rest = (
        Space(simplify([*leading, axis]), program.width)
        for axis in (Axis(rotated // 2, apart(step)), Axis(last.extent - rotated, last.strides))
    )
    plan = [*pairs.fields(), *rest.fields(), *apart(second), *apart(rotated)]
    runs, operands = pairs.runs + rest.runs, (0, steps.OUT, 1, 2)
    return steps.executable(
        device, call, [steps.independent(program, "rotate_pairs", runs, operands, plan)]
    )


KERNELS = {"rotary_embedding": _prepare}
