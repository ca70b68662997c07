"""A toy framework on device_sdk.host alone: tensors, gradients and a compiler, for any plugin.

python examples/toy_framework.py [DEVICE]
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from device_sdk.host import Array, Device, get_device, ops, transfer, views
from device_sdk.host.interception import RECORDING, intercepting, set_interceptor, tracing
from device_sdk.host.programs import ProgramBuilder


class Tensor(Array):
    """The host's array with this framework's own interface."""

    @property
    def T(self) -> "Tensor":
        return self._view(views.permute(self._layout, (1, 0)))

    def numpy(self) -> np.ndarray:
        return transfer.read(self)


def tensor(values: Any, device: Device) -> Tensor:
    return transfer.from_host(Tensor, device, np.asarray(values, np.float32))


# Eager ops. The host finds a kernel, the plugin's compiler or a decomposition for each call.

OPS = {name: ops.bind(name, Tensor) for name in ops.CATALOGUE}
for method, name in {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "matmul": "matmul",
}.items():
    ops.bind_operator(Tensor, method, name, arithmetic=True)


# Gradients. The interceptor gets each op that has a tracked operand, and notes it on the result.

GRADIENTS: dict[str, Callable[..., Sequence[Any]]] = {
    "subtract": lambda g, a, b: (g, g * -1),
    "multiply": lambda g, a, b: (g * b, g * a),
    "matmul": lambda g, a, b: (g @ b.T, a.T @ g),
    "sum": lambda g, x: (g._view(views.broadcast_to(g._layout, x.shape)),),
}


def record(name: str, operands: Sequence[Any], keywords: dict[str, Any], flags: int) -> Tensor:
    result: Tensor = OPS[name](*operands, **keywords)
    result._tracker = name, operands
    return result


set_interceptor(Tensor, record)


def gradient(y: Tensor, x: Tensor, seed: Tensor) -> Any:
    """Of the elements of `y`, weighted by `seed`. No operand may have been broadcast."""
    if y is x:
        return seed
    if getattr(y, "_tracker", None) is None:
        return 0
    name, operands = y._tracker
    with intercepting(RECORDING, 0):
        shares = zip(operands, GRADIENTS[name](seed, *operands), strict=True)
        return sum(gradient(operand, x, share) for operand, share in shares)


# A compiler. A tracer takes the device's place, and hands each call to a program builder.


class Tracer:
    def __init__(self, examples: Sequence[Tensor]) -> None:
        self.builder = ProgramBuilder(examples[0].device, examples, varying=range(len(examples)))
        self.fakes: list[Tensor] = []  # kept, since a block's number lasts only as long as it does
        self.values: dict[int, Any] = {}
        self.inputs = [self.fake(examples[0].device, value) for value in self.builder.arguments]

    def fake(self, device: Device, value: Any) -> Tensor:
        self.fakes.append(x := Tensor._fake(device, value.layout))
        self.values[x._block] = value
        return x

    def value(self, x: Any) -> Any:
        return self.values[x._block].viewed(x._layout, x._offset) if isinstance(x, Array) else x

    def call(
        self, name: str, device: Device, operands: Any, outs: Any, keywords: Any, kind: type
    ) -> Tensor:
        attributes = {key: x for key, x in keywords.items() if key not in ("out", "device")}
        (result,) = self.builder.call(name, [self.value(x) for x in operands], attributes)
        return self.fake(device, result)


def compiled(function: Callable[..., Any], *examples: Tensor) -> Callable[..., Any]:
    """For a function that reads only its arguments, which are dense tensors like `examples`."""
    tracer = Tracer(examples)
    with tracing(tracer):
        results = function(*tracer.inputs)
    program = tracer.builder.finish([tracer.value(x) for x in results])
    return lambda *arguments: program.run(Tensor, arguments)


def step(weight: Tensor, x: Tensor, y: Tensor, one: Tensor) -> tuple[Tensor, Tensor]:
    """One step of gradient descent on a least-squares fit."""
    weight._tracker = "leaf"
    error = x @ weight - y
    loss = OPS["sum"](error * error)
    slope = gradient(loss, weight, one)
    weight._tracker = None
    return weight - slope * 0.005, loss


def main(name: str | None = None) -> None:
    device = get_device(name)
    inputs = np.random.default_rng(0).standard_normal((64, 3))
    data = [tensor(values, device) for values in (inputs, inputs @ [[2], [-3], [0.5]], 1)]
    weight = tensor(np.zeros((3, 1)), device)
    weight, loss = step(weight, *data)
    print(f"an eager step on {device}: loss {loss.numpy():.1f}")
    fast_step = compiled(step, weight, *data)
    for _ in range(50):
        weight, loss = fast_step(weight, *data)
    print("50 compiled steps: weight", weight.numpy().ravel().round(3).tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
