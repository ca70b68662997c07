"""Registers the plugin that TORCH_TEST_PLUGIN names, and holds what the checks share."""

import os

import torch
from torch import nn
from torch.nn import functional as F

import device_sdk as sdk
from framework_core.bridges.torch import backend, register

sdk.configure("custom_cpu", devices=2)
DEVICE = torch.device(register(os.environ.get("TORCH_TEST_PLUGIN", "custom_cpu")))
MODULE = torch.get_device_module(DEVICE)


def close(actual, expected, **bounds):
    torch.testing.assert_close(actual, expected, check_device=False, **bounds)


def agrees(function, *inputs, **bounds):
    actual = function(*(x.to(DEVICE, copy=True) for x in inputs))
    close(actual, function(*(x.clone() for x in inputs)), **bounds)


def gradients(function, *inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs)
    weights = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result)
    wanted = [x for x in inputs if x.requires_grad]
    return result.detach(), torch.autograd.grad(result, wanted, weights)


def compiled(function, **how):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **how)


BLIND = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
IMAGE, HEADS = (2, 4, 7, 6), [(2, 2, 3, 4)] * 3
attend = F.scaled_dot_product_attention
LAYERS = {
    "conv1d": (lambda x, w: F.conv1d(x, w, stride=2, padding=1), [(2, 3, 9), (4, 3, 3)]),
    "conv2d": (lambda *x: F.conv2d(*x, padding=(1, 0), groups=2), [IMAGE, (6, 2, 3, 2), (6,)]),
    "transposed": (lambda *x: F.conv_transpose2d(*x, 2, 1, 1), [IMAGE, (4, 2, 3, 3), (2,)]),
    "conv3d": (lambda *x: F.conv3d(*x, 2, 1, groups=2), [(2, 4, 5, 4, 3), (6, 2, 3, 2, 2), (6,)]),
    "transposed3d": (lambda *x: F.conv_transpose3d(*x, None, 2, 1, 1), [(2, 2, 3, 2, 3)] * 2),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), [IMAGE]),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), [IMAGE]),
    "avg_pool_ceil": (lambda x: F.avg_pool2d(x, 2, ceil_mode=True), [IMAGE]),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), [IMAGE]),
    "layer_norm": (lambda x, *p: F.layer_norm(x, (7, 6), *p), [IMAGE, (7, 6), (7, 6)]),
    "rms_norm": (
        lambda x, w: F.rms_norm(x, (7, 6), w) + F.rms_norm(x, (6,), eps=1),
        [IMAGE, (7, 6)],
    ),
    "batch_norm": (lambda x, *p: F.batch_norm(x, None, None, *p, True), [IMAGE, (4,), (4,)]),
    "group_norm": (lambda x, *p: F.group_norm(x, 2, *p), [IMAGE, (4,), (4,)]),
    "causal": (lambda *x: attend(*x, is_causal=True, scale=0.3), HEADS),
    "blind_query": (lambda *x: attend(*x, BLIND.to(x[0].device)), HEADS),
    "learnt_mask": (attend, [*HEADS, (3, 3)]),
    "grouped_heads": (
        lambda *x: attend(*x, BLIND.to(x[0].device), enable_gqa=True),
        [(2, 6, 3, 4), *HEADS[1:]],
    ),
    "grouped_causal": (
        lambda *x: attend(*x, is_causal=True, enable_gqa=True),
        [(2, 6, 3, 4), *HEADS[1:]],
    ),
    "grouped_causal_with_more_keys": (
        lambda *x: attend(*x, is_causal=True, enable_gqa=True),
        [(2, 6, 2, 4), *HEADS[1:]],
    ),
    "gelu": (lambda x: F.gelu(x) * F.gelu(x, approximate="tanh").softmax(1), [IMAGE]),
    "indexing": (lambda x: x[[0, 0, 1], :, [1, 1, 2]].cumsum(1).amax(2), [IMAGE]),
    "loss": (lambda x: F.cross_entropy(x, torch.tensor([2, -100, 0], device=x.device)), [(3, 4)]),
}


def network():
    layers = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))


def train(model, optimizer, x, run=None):
    optimizer = optimizer(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        (run or model)(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()
