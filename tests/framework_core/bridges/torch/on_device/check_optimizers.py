"""Optimisers with `fused=True` stay on the device, and follow the CPU's plain ones."""

import pytest
import torch
from bridged import DEVICE, close
from torch import optim

import device_sdk as sdk
from framework_core.bridges.torch import optimizers

KINDS = [
    (optim.AdamW, {}),
    (optim.AdamW, {"amsgrad": True, "maximize": True, "weight_decay": 0}),
    (optim.Adam, {"weight_decay": 0.1, "betas": (0.0, 0.9)}),
    (optim.SGD, {"weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.SGD, {"momentum": 0.5, "dampening": 0.3, "maximize": True}),
    (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
]


@pytest.fixture(autouse=True)
def strict():
    with sdk.fallback("error"):
        yield


def parameters(device, dtype=torch.float32):
    torch.manual_seed(0)
    found = [
        torch.randn(shape).to(device, dtype) for shape in [(3, 5), (), (0,), (2, 3, 2, 2), (8,)]
    ]
    found[3:] = found[3].to(memory_format=torch.channels_last), found[4][::2]
    return [x.requires_grad_() for x in found]


def trained(kind, given, overflows=None, lr=0.05, **how):
    optimizer = kind(given, lr=lr, **how)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(given[0].device.type, 64.0, enabled=overflows is not None)
    for step in range(5):
        optimizer.zero_grad()
        loss = sum((x * (step + 1)).sin().sum() for x in given)
        scaler.scale(loss * (torch.inf if step in (overflows or ()) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return given, [x.grad for x in given], optimizer.state_dict()["state"], scaler.get_scale()


@pytest.mark.parametrize("overflows", [None, (2,)])
@pytest.mark.parametrize(("kind", "how"), KINDS)
def test_parameters_gradients_and_state_follow_the_cpu(kind, how, overflows):
    actual = trained(kind, parameters(DEVICE), overflows, fused=True, **how)
    close(actual, trained(kind, parameters("cpu"), overflows, **how), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("kind", "how"), [KINDS[0], KINDS[4]])
def test_an_overflow_in_the_first_step_leaves_no_trace(kind, how):
    actual = trained(kind, parameters(DEVICE), (0,), fused=True, **how)
    close(actual, trained(kind, parameters("cpu"), (0,), **how), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("where", ["cpu", DEVICE])
def test_the_rate_may_be_a_tensor(where):
    actual = trained(
        optim.AdamW, parameters(DEVICE), lr=torch.tensor(0.05, device=where), fused=True
    )
    close(actual, trained(optim.AdamW, parameters("cpu")), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 1e-2), (torch.float64, 1e-12)])
def test_other_dtypes_follow_the_cpus_fused_kernel(dtype, bound):
    actual, expected = (
        trained(optim.AdamW, parameters(x, dtype)[:2], fused=True)[0] for x in (DEVICE, "cpu")
    )
    close(actual, expected, rtol=bound, atol=bound)


def test_one_graph_serves_all_sizes_and_rates():
    before = optimizers._update_flat.trace_count
    given = [torch.ones(n, 3, device=DEVICE, requires_grad=True) for n in range(2, 9)]
    trained(optim.Adam, given, fused=True, amsgrad=True)
    assert optimizers._update_flat.trace_count == before + 1


def test_a_state_of_another_shape_is_refused():
    x, short = torch.ones(4, device=DEVICE), torch.ones(3, device=DEVICE)
    how = {"lr_decay": 0.0, "weight_decay": 0.0, "eps": 0.0, "maximize": False}
    with pytest.raises(RuntimeError, match="parameter's shape"):
        torch._fused_adagrad_([x], [x.clone()], [short], [short[0]], lr=0.1, **how)
