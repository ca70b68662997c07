"""The ops that take another way for large tensors give the CPU's results."""

import pytest
import torch
from bridged import DEVICE, agrees, close, gradients
from support import sample
from torch.nn import functional as F

from device_sdk.profiler import profile
from framework_core.bridges.torch.large_tensors import LARGE

UPDATES = {
    "add": lambda x, a, b: torch._foreach_add_(x, 0.25),
    "add a list": lambda x, a, b: torch._foreach_add_(x, a),
    "add a scaled list": lambda x, a, b: torch._foreach_add_(x, a, alpha=-2),
    "add itself": lambda x, a, b: torch._foreach_add_(x, x, alpha=3),
    "add broadcasts": lambda x, a, b: torch._foreach_add_(x, [y[:1] for y in a]),
    "multiply": lambda x, a, b: torch._foreach_mul_(x, 0.9),
    "multiply by infinity": lambda x, a, b: torch._foreach_mul_(x, torch.inf),
    "divide": lambda x, a, b: torch._foreach_div_(x, [0.0, -0.0, 3, 0.7]),
    "lerp": lambda x, a, b: torch._foreach_lerp_(x, a, 0.1),
    "lerp to the end": lambda x, a, b: torch._foreach_lerp_(x, a, 1.0),
    "addcmul": lambda x, a, b: torch._foreach_addcmul_(x, a, a, 0.01),
    "addcmul by one": lambda x, a, b: torch._foreach_addcmul_(x, a, b),
    "addcdiv": lambda x, a, b: torch._foreach_addcdiv_(x, a, b, [0.5, 1, -2, 3]),
    "scale into": lambda x, a, b: [
        torch.mul(*pair, out=y) for y, *pair in zip(x, a, [0.3, 2] * 2, strict=True)
    ],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", sample(UPDATES, 3))
def test_updates_in_place(name, dtype):
    def update(*wholes):
        """Of a dense tensor at an offset, a transposed one, a strided one and a small one."""
        lists = [[x[1, 1:], x[2].view(2, -1).t(), x[3:].view(-1)[::2], x[0, :5]] for x in wholes]
        before = wholes[0]._version
        UPDATES[name](*lists)
        assert wholes[0]._version > before
        return wholes

    agrees(
        update,
        *(torch.rand(5, LARGE + 2).add(1).to(dtype) for _ in "xab"),
        atol=1e-5,
        rtol=1e-5 if dtype == torch.float32 else 2e-2,
    )


def test_mistakes_are_refused_as_on_the_cpu():
    x = torch.ones(LARGE, device=DEVICE)
    with pytest.raises(RuntimeError, match="same number"):
        torch._foreach_add_([x], [x, x])
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch._foreach_mul_([x.int()], 0.5)


@pytest.mark.parametrize("activation", [F.gelu, lambda x: F.gelu(x, approximate="tanh")])
def test_the_gradient_of_gelu(activation):
    for rows in sample((1, 2), 1):
        x = torch.randn(rows, LARGE)
        expected, moved = gradients(activation, x), x.to(DEVICE)
        for _ in range(10):  # past the call that is recorded
            close(gradients(activation, moved), expected)


def test_an_update_is_one_launch():
    x, a = (torch.ones(LARGE, device=DEVICE) for _ in "xa")
    with profile() as found:
        torch._foreach_addcmul_([x], [a], [a], 2)
        torch.accelerator.synchronize()
    assert len([event for event in found.events if event.kind == "launch"]) == 1
    assert set(x.tolist()) == {3}
