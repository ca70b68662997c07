"""sort, argsort and top_k: sorting.cl."""

from device_sdk.plugin import Call, Executable
from device_sdk_opencl_gpu.kernels import sources, steps
from device_sdk_opencl_gpu.kernels.space import Space, axes_of, ceil_div, power_of_two, simplify
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice

_LEAST_BLOCK = 64  # entries that a work-group sorts; a large one takes two for each item
_STRETCH = {"gpu": 4, "cpu": 64}  # entries that an item merges after one bisection
_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def _prepare(device: OpenCLDevice, call: Call) -> Executable:
    (x,), out, axis = steps.required(call, 1), call.outputs[0], call.attributes["axis"]
    sources.require_real(device.profile, x.dtype)
    constants = {"LEAST_BLOCK": _LEAST_BLOCK} | ({"LONG_KEYS": 1} if x.dtype.itemsize == 8 else {})
    source = sources.Source(("merging.cl", "sorting.cl"), constants)
    program = sources.program(device, source, sources.unsigned(x.dtype), call)

    axes = axes_of(x.shape, x, out)
    (length, strides), wanted = axes.pop(axis), out.shape[axis]
    lines, stretch = Space(simplify(axes), 1), _STRETCH[device.profile.variant]
    block = max(2 * program.group, _LEAST_BLOCK)
    span = min(power_of_two(max(length, 2)), block)
    pitch = min(length, ceil_div(length, span) * wanted) if length > span else 0
    fraction_bits = _FRACTION_BITS.get(x.dtype.name, 0)
    plan = [*lines.fields(), length, wanted, *strides[:2], x.dtype.kind == "i", fraction_bits]
    plan += [call.attributes.get("largest", 0), steps.op_name(call) != "sort", stretch, pitch]

    operands = (0, steps.OUT, steps.WORKSPACE)
    items = ceil_div(lines.runs * ceil_div(length, span), block // span) * program.group
    made = [steps.step(program, "sort_blocks", items, operands, [*plan, span, 0])]
    while span < length:
        span *= 2
        runs = lines.runs * ceil_div(length, span) * ceil_div(min(span, wanted), stretch)
        fields = [*plan, span, len(made) % 2]
        made.append(steps.independent(program, "merge_lists", runs, operands, fields))
    entry_size = 2 * max(x.dtype.itemsize, program.index_dtype().itemsize)
    return steps.executable(device, call, made, 2 * lines.runs * pitch * entry_size)


KERNELS = dict.fromkeys(("sort", "argsort", "top_k"), _prepare)
