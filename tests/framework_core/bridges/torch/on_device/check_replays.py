"""A call that repeats is launched by the shim, and does all that its kernel in Python would."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from bridged import DEVICE, LAYERS, agrees, close, compiled, gradients
from torch.nn import functional as F

import device_sdk as sdk
from device_sdk import porting

TIMES = 12  # more than it takes for a call to be recorded


def python_calls(function):
    """How often the bridge's kernels are entered in one more call, after it has become usual."""
    for _ in range(TIMES):
        function()
    files = []
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(file.endswith("kernels.py") for file in files)


def always_agrees(function, *shapes, dtype=torch.float32):
    for _ in range(TIMES):
        agrees(function, *(torch.randn(shape, dtype=dtype) for shape in shapes))


CALLS = {
    "broadcast": lambda x: x * x[0] + 2,
    "transposed": lambda x: x.T.exp() - x,
    "cast": lambda x: x.to(torch.bfloat16).float(),
    "cat": lambda x: torch.cat([-x[:, 2:], x[:, :2]], -1),
    "product": lambda x: F.linear(x, x, x[1]),
    "two results": lambda x: torch.max(x, 1),
    "in place": lambda x: x.clone().mul_(0.5).add_(x, alpha=3),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_usual_call_needs_no_python(name):
    x = torch.randn(4, 4, device=DEVICE)
    assert python_calls(lambda: CALLS[name](x)) == 0
    always_agrees(CALLS[name], (4, 4))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients_repeat_exactly(name):
    function, shapes = LAYERS[name]
    inputs = [torch.randn(shape, device=DEVICE) for shape in shapes]
    first = gradients(function, *inputs)
    for _ in range(TIMES):
        gradients(function, *map(torch.randn_like, inputs))
    close(gradients(function, *inputs), first, rtol=0, atol=0, check_stride=True)


def test_calls_that_differ_in_little_are_told_apart():
    variants = [
        *(lambda x, n=n: x + n for n in (1, 1.0, True, 2, torch.tensor(3), torch.tensor(4.0))),
        *(lambda x, n=n: torch.ones_like(x).div(n).signbit() for n in (0.0, -0.0)),
        *(lambda x, n=n: x[:8] * x[n : n + 8] for n in (0, 1, 2, 16)),
        *(lambda x, n=n: x[n : n + 8] - x[n : n + 8].clone() for n in (0, 1, 3)),
        *(lambda x, n=n: x.view(4, 6).sum(n) for n in (0, 1, (0, 1))),
    ]
    for _ in range(TIMES):
        for variant in variants:
            agrees(variant, torch.randint(9, (24,)))


def test_the_default_dtype_is_heeded():
    x = torch.arange(4, device=DEVICE)
    python_calls(x.exp)
    torch.set_default_dtype(torch.float64)
    try:
        assert x.exp().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_random_calls_draw_anew():
    x = torch.ones(1, 1, 64, 4, device=DEVICE).cumsum(2)
    for draw in (lambda: F.dropout(x), lambda: torch.empty_like(x).uniform_(), x.clone().normal_):
        assert len({draw().sum().item() for _ in range(TIMES)}) > TIMES - 3


def test_a_bad_index_is_still_reported():
    x, index = torch.ones(3, device=DEVICE), torch.tensor([1], device=DEVICE)
    python_calls(lambda: x.gather(0, index))
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|out of bounds"):
        x.gather(0, index + 5).cpu()
    assert x.gather(0, index).item() == 1


def test_a_storage_that_has_shrunk_is_not_read():
    x = torch.ones(4096, device=DEVICE)
    python_calls(x.neg)
    x.untyped_storage().resize_(16)
    with pytest.raises(sdk.InvalidArgumentError, match="not within an allocation"):
        torch.ops.aten._copy_from(x, torch.empty_like(x))
    with pytest.raises((sdk.Error, RuntimeError)):
        x.neg()


def test_tools_see_calls_that_were_recorded_before_them():
    x = torch.ones(5, device=DEVICE)
    python_calls(x.cos)
    with porting.coverage() as report:
        for _ in range(TIMES):
            x.cos()
    assert [(each.op, each.calls) for each in report.ops] == [("cos", TIMES)]


def test_fallbacks_are_counted_every_time():
    x = torch.ones(3, device=DEVICE)
    before = sum(torch.get_device_module(DEVICE).fallback_counts().values())
    with sdk.fallback("allow"):
        for _ in range(TIMES):
            x * 1j
    assert sum(torch.get_device_module(DEVICE).fallback_counts().values()) >= before + TIMES


def test_a_compiled_model_sees_replayed_writes_to_its_weights():
    layer, x = torch.nn.Linear(3, 3, bias=False).to(DEVICE), torch.ones(1, 3, device=DEVICE)
    fast = compiled(layer)
    with torch.no_grad():
        for _ in range(TIMES):
            layer.weight.data.add_(1)
            close(fast(x), layer(x))


def test_threads_replay_and_record_at_once():
    def work(seed):
        x = torch.full((7,), float(seed), device=DEVICE)
        for step in range(9000 if seed == 0 else 300):  # the first fills the table of calls
            y = x * 2 + (step if seed == 0 else 1)
        return y[0].item()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, range(3))) == [8999, 3, 5]
