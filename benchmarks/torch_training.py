"""Recurrent layers and fused AdamW on custom_cpu, against PyTorch's CPU with as many threads."""

import copy
import functools

import torch
from harness import THREADS, race, report

import device_sdk
from framework_core.bridges.torch import register

#: The length, the batch, the width and the number of layers.
SIZES = ((100, 32, 256, 2), (35, 20, 200, 2), (100, 1, 128, 1))


def infer(layer, x):
    with torch.no_grad():
        return layer(x)[0].cpu()


def train(layer, x):
    layer.zero_grad()
    layer(x)[0].square().mean().backward()
    return layer.weight_hh_l0.grad.cpu()


def recurrent(device, kind, length, batch, width, layers) -> None:
    layer, x = kind(width, width, layers), torch.randn(length, batch, width)
    moved = copy.deepcopy(layer).to(device), x.to(device)
    for what, run in (("forward", infer), ("training", train)):
        torch.testing.assert_close(run(*moved), run(layer, x), rtol=1e-4, atol=1e-5)
        contenders = {
            "custom_cpu": functools.partial(run, *moved),
            "PyTorch's CPU": functools.partial(run, layer, x),
        }
        work = f"{kind.__name__} of {layers} x {width}, {length} steps of {batch}, {what}"
        report(work, race(contenders, calls=3, rounds=5), time_at_most=1.5)


def adamw(device) -> None:
    def stepper(where):
        shapes = [(30522, 384), *[(384, 384)] * 24, *[(1536, 384)] * 12, *[(384,)] * 60]
        given = [torch.zeros(shape, device=where, requires_grad=True) for shape in shapes]
        for x in given:
            x.grad = torch.ones_like(x)
        optimizer = torch.optim.AdamW(given, fused=True)
        return lambda: (optimizer.step(), given[-1].cpu())

    timings = race({"custom_cpu": stepper(device), "PyTorch's CPU": stepper("cpu")}, rounds=5)
    report("A step of fused AdamW on 22 million parameters", timings)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    name = register("custom_cpu")
    with device_sdk.fallback("error"):
        for module in (torch.nn.LSTM, torch.nn.GRU):
            for sizes in SIZES:
                recurrent(name, module, *sizes)
        adamw(name)
