"""A simulated device with a real compiler's habits: int64 in 32 bits, and NaN and infinities lost.

As a plugin's file it takes the option `declares`.
"""

import functools
import sys
from collections import deque
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))

from device_sdk import dtypes
from device_sdk.ops import CATALOGUE, PRIMITIVES
from device_sdk.plugin import DeviceInfo, DeviceType, Kernel, Option, Plugin
from support import interpreter

LAYERS = ("linear", "fused_conv2d")
DROPS_NAN = ("maximum", "minimum", "relu", "max", "min", "argmax", "max_pool2d", "softmax", "pow")
DROPS_INFINITY = ("gelu", "max_pool2d")
HONEST = {"narrows_int64": True, "drops_nan": DROPS_NAN, "drops_infinity": DROPS_INFINITY}
PROFILES = {
    "honest": HONEST,
    "nothing": {},
    "too_much": HONEST | {"drops_nan": (*DROPS_NAN, "tanh"), "flushes_subnormals": True},
    "misspelt": {"drops_nan": ("maximun",)},
}
CLAIMED = {*PRIMITIVES, *DROPS_NAN, *DROPS_INFINITY, *LAYERS, "conv2d", "take", "layer_norm"}


def narrowed(x):
    if x is None or x.dtype not in (np.int64, np.uint64):
        return x
    return x.astype(np.int32).astype(x.dtype)


def replaced(x, mask, number):
    return np.where(mask, np.array(number, x.dtype), x)


def reference(name, inputs, attributes):
    return CATALOGUE[name].compute(inputs, attributes)


@np.errstate(all="ignore")
def faulty(name, inputs, attributes):
    x = inputs[0] if inputs else None
    if x is None or x.dtype not in dtypes.FLOATS:
        return reference(name, inputs, attributes)
    if name in LAYERS and (activation := attributes["activation"]) in ("relu", "gelu"):
        late = inputs[3] if name == "linear" else None
        early = [*inputs[:3], None if name == "linear" else inputs[3]]
        (y,) = reference(name, early, {**attributes, "activation": "none"})
        (y,) = faulty(activation, [y], {})
        return [y if late is None else y + dtypes.widen(late)]
    if name in ("maximum", "minimum"):  # as x86 does: the second operand, if they are unordered
        a, b = map(dtypes.widen, inputs)
        return [np.where(a > b if name == "maximum" else a < b, a, b)]
    if name == "gelu":
        return reference(name, [replaced(x, np.isinf(x), np.nan)], {})
    if name == "max_pool2d":
        x = replaced(x, np.isnan(x) | (x == -np.inf), dtypes.finfo(x.dtype).min)
    elif name in ("relu", "pow"):
        x = replaced(x, np.isnan(x), 0)
    elif name in DROPS_NAN:
        x = replaced(x, np.isnan(x), np.inf if name == "min" else -np.inf)
    return reference(name, [x, *inputs[1:]], attributes)


def compute(call, inputs):
    results = faulty(call.op.removeprefix("dsdk."), [*map(narrowed, inputs)], call.attributes)
    pairs = zip(results, call.outputs, strict=True)
    return [narrowed(dtypes.convert(x, out.dtype)) for x, out in pairs]


def compiler(claimed=CLAIMED, kind=interpreter.Interpreter):
    def group(call):
        return 0 if call.op.removeprefix("dsdk.") in claimed else None

    return kind(group, instead=compute, views=True)


def kernels(names=CLAIMED):
    prepare = functools.partial(interpreter.prepare, instead=compute)
    return [Kernel(f"dsdk.{name}", prepare, accepts=interpreter.ANYTHING) for name in sorted(names)]


def info(profile):
    return DeviceInfo("NumPy", type=DeviceType.SIMULATED, **profile)


def create(route, names=CLAIMED, profile=HONEST):
    """An open device, and its compiler if it has one."""
    kinds = {"compiler": interpreter.Interpreter, "symbolic": interpreter.SymbolicInterpreter}
    own = compiler(names, kinds[route]) if route in kinds else None
    members = {"kernels": () if own else kernels(names), "discover": lambda *_: [info(profile)]}
    return interpreter.create(own, **members), own


class Deviant(Plugin):
    name, version = "deviant", "1"
    device_class = interpreter.Memory
    options = (Option("declares", "one of PROFILES"),)
    compiler = compiler()

    def discover(self, config):
        return [info(PROFILES[config.options.get("declares", "honest")])]


Deviant.compiler.graphs = deque(maxlen=0)  # a record of them would be a leak
plugin = Deviant
