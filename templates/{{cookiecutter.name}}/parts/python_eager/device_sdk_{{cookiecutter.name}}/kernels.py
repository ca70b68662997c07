"""A kernel for each op in `OPS`."""

import functools

from device_sdk.plugin import Call, Executable, Kernel, Launch

from .driver import View
from .ops import ACCEPTS, OPS, check
from .runtime import CardDevice


def prepare(device: CardDevice, call: Call) -> Executable:
    """Sees dtypes, shapes, strides and attributes. The host caches the result."""
    check(call)
    function = functools.partial(OPS[call.op], **call.attributes)
    layouts = [(x.dtype, x.shape, x.strides) for x in (*call.inputs, *call.outputs)]

    def launch(given: Launch[int]) -> None:
        places = (*given.inputs, *given.outputs)
        *inputs, out = (View(*at, *layout) for at, layout in zip(places, layouts, strict=True))
        device.card.run(function, inputs, out)

    return Executable(launch)


KERNELS = [Kernel(op, prepare, accepts=ACCEPTS) for op in OPS]
