"""float32 convolution and pooling on custom_cpu, against PyTorch."""

import functools

import numpy as np
import torch
from harness import Timing, race, report
from torch.nn import functional, grad

import framework_core as fc
from framework_core.core.tensor import ops

#: A layer's channels, filters, image side, kernel side and stride, and how often a network has it.
DIGITS = {(1, 16, 8, 3, 1): 1, (16, 32, 8, 3, 1): 1, (32, 64, 4, 3, 1): 1}
RESNET_50 = {(3, 64, 224, 7, 2): 1, (64, 64, 56, 1, 1): 1}
for width, side, blocks in ((64, 56, 3), (128, 28, 4), (256, 14, 6), (512, 7, 3)):
    halves = width > 64
    RESNET_50[width, width, side, 3, 1] = blocks - halves
    RESNET_50[width, 4 * width, side, 1, 1] = blocks + (not halves)
    RESNET_50[4 * width, width, side, 1, 1] = blocks - 1
    if halves:
        RESNET_50[2 * width, width, 2 * side, 1, 1] = 1
        RESNET_50[width, width, 2 * side, 3, 2] = 1
        RESNET_50[2 * width, 4 * width, 2 * side, 1, 2] = 1
DEPTHWISE = {(32, 32, 112, 3, 1): 1, (144, 144, 56, 3, 2): 1, (576, 576, 14, 3, 1): 1}

rng = np.random.default_rng(0)


def draw(*shape, device):
    values = rng.standard_normal(shape, np.float32)
    return fc.asarray(values, device=device), torch.tensor(values)


def convolution(layer, batch, device, depthwise=False):
    """Our call and PyTorch's, for the layer and for each of its gradients."""
    channels, filters, side, kernel, stride = layer
    groups, out_side = channels if depthwise else 1, -(-side // stride)
    x, tx = draw(batch, channels, side, side, device=device)
    w, tw = draw(filters, channels // groups, kernel, kernel, device=device)
    b, tb = draw(filters, device=device)
    g, tg = draw(batch, filters, out_side, out_side, device=device)
    steps = {"stride": stride, "padding": kernel // 2, "groups": groups}
    return [
        (lambda: ops.conv2d(x, w, b, **steps), lambda: functional.conv2d(tx, tw, tb, **steps)),
        (
            lambda: ops.conv2d_input_grad(g, w, input_size=side, **steps),
            lambda: grad.conv2d_input(tx.shape, tw, tg, **steps),
        ),
        (
            lambda: ops.conv2d_weight_grad(x, g, kernel_size=kernel, **steps),
            lambda: grad.conv2d_weight(tx, tw.shape, tg, **steps),
        ),
    ]


def pooling(shape, kernel, stride, device):
    """The same for max_pool2d. PyTorch's gradient reuses the positions of the maxima."""
    steps = {"kernel_size": kernel, "stride": stride, "padding": (kernel - 1) // 2}
    x, tx = draw(*shape, device=device)
    ty = functional.max_pool2d(tx.requires_grad_(), **steps)
    g, tg = draw(*ty.shape, device=device)
    return [
        (lambda: ops.max_pool2d(x, **steps), lambda: functional.max_pool2d(tx.detach(), **steps)),
        (
            lambda: ops.max_pool2d_grad(x, g, **steps),
            lambda: torch.autograd.grad(ty, tx, tg, retain_graph=True)[0],
        ),
    ]


def forward_passes(layers, device, **kind):
    made = ((convolution(layer, 1, device, **kind)[0], count) for layer, count in layers.items())
    return [pair for pair, count in made for _ in range(count)]


def compare(work, pairs, repeats, device) -> None:
    for ours, theirs in pairs:
        expected = theirs().numpy()
        np.testing.assert_allclose(ours().numpy(), expected, atol=1e-5 * np.abs(expected).max())

    def run(side, wait):
        for pair in pairs * repeats:
            pair[side]()
        wait()

    contenders = {
        "custom_cpu": functools.partial(run, 0, device.synchronize),
        "PyTorch": functools.partial(run, 1, lambda: None),
    }
    timings = race(contenders)
    report(work, {name: Timing([s / repeats for s in t.rounds]) for name, t in timings.items()})


def main() -> None:
    device = fc.asarray(0, device="custom_cpu").device
    for batch in (32, 64):
        pairs = [pair for layer in DIGITS for pair in convolution(layer, batch, device)]
        compare(f"3 convolutions of 8x8 digits, with gradients, batch {batch}", pairs, 20, device)
    pairs = pooling((64, 32, 8, 8), 2, 2, device)
    compare("max_pool2d 2x2 of [64, 32, 8, 8], with its gradient", pairs, 100, device)
    compare("ResNet-50's 53 convolutions, batch 1", forward_passes(RESNET_50, device), 2, device)
    compare("ResNet-50's max_pool2d", pooling((1, 64, 112, 112), 3, 2, device)[:1], 20, device)
    pairs = forward_passes(DEPTHWISE, device, depthwise=True)
    compare("3 depthwise convolutions of MobileNetV2, batch 1", pairs, 20, device)
    pairs = convolution((128, 128, 28, 3, 2), 16, device)
    compare("128 to 128 channels, 3x3, stride 2, with gradients, batch 16", pairs, 2, device)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
