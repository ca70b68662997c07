"""opencl_gpu against PyTorch's CUDA, in float32 with TF32 off. `gpu_machine.py` runs it.

The models have MiniLM's and ResNet-50's layers and random weights. PyTorch exports them to ONNX,
and their times include the copies from and to the host. If the OpenCL device is a CPU, PyTorch runs
on the CPU too, and no target applies.
"""

import io
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from harness import race, report
from torch import nn
from torch.nn import functional

import device_sdk
import framework_core as fc
import framework_core.onnx


class EncoderLayer(nn.Module):
    def __init__(self, width=384, heads=12):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = (
            project(x).reshape(*x.shape[:2], self.heads, -1).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        x = self.first_norm(x + self.out(mixed))
        return self.second_norm(x + self.down(functional.gelu(self.up(x))))


def convolution(inputs, outputs, size, stride=1):
    """Batch normalisation is folded into a convolution's weights and bias for inference."""
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(),
            convolution(width, width, 3, stride),
            nn.ReLU(),
            convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return functional.relu(self.body(x) + self.shortcut(x))


def minilm():
    model = nn.Sequential(nn.Embedding(30522, 384), *(EncoderLayer() for _ in range(6)))
    return model, [torch.randint(30522, (rows, 128)) for rows in (1, 8)]


def resnet():
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    for layer in model.modules():  # by default the signal fades, and the biases decide the output
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return model, [torch.randn(rows, 3, 224, 224) for rows in (1, 8)]


def exported(module, example):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # the newer exporter needs more packages
        torch.onnx.export(module, (example,), file, opset_version=17, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def require_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * theirs.std())


def whole_model(make, device, peer):
    module, examples = make()
    for x in examples if peer == "cuda" else examples[:1]:
        model = framework_core.onnx.load(exported(module.cpu().eval(), x), device)
        module.to(peer)

        def ours(model=model, x=x):
            return model.run(dict.fromkeys(model.inputs, x.numpy()))[model.outputs[0]].numpy()

        def theirs(x=x):
            return module(x.to(peer)).cpu().numpy()

        require_close(ours(), theirs())
        timings = race({"opencl_gpu": ours, "PyTorch": theirs}, calls=10 if peer == "cuda" else 1)
        report(f"{make.__name__}-sized, {'x'.join(map(str, x.shape))}", timings)


def matmul(size, device, peer):
    """A turn queues several products and then waits, so that launches do not count."""
    a, b = torch.randn(2, size, size)
    x, y = (fc.asarray(matrix.numpy(), device=device) for matrix in (a, b))
    p, q, calls = a.to(peer), b.to(peer), 10 if peer == "cuda" else 1
    require_close((x @ y).numpy(), (p @ q).cpu().numpy())

    def turn(left, right, wait):
        for _ in range(calls):
            left @ right
        wait()

    timings = race(
        {
            "opencl_gpu": lambda: turn(x, y, device.synchronize),
            "PyTorch": lambda: turn(p, q, getattr(torch, peer).synchronize),
        }
    )
    for timing in timings.values():
        timing.rounds[:] = [seconds / calls for seconds in timing.rounds]
    report(f"float32 matmul of {size}", timings, rate_at_least=0.7 if peer == "cuda" else None)
    rates = (f"{name} {2 * size**3 / t.median / 1e9:.0f}" for name, t in timings.items())
    print(f"    GFLOP/s: {', '.join(rates)}")


def main(work):
    if work == "tuned_matmul":  # the tiles that it keeps must not reach the other jobs
        os.environ["DEVICE_SDK_CACHE_DIR"] = str(Path(os.environ["DEVICE_SDK_CACHE_DIR"], "tuned"))
        device_sdk.configure("opencl_gpu", tune="on")
    device = device_sdk.get_device("opencl_gpu")
    peer = "cuda" if device.info.type == "gpu" else "cpu"
    if peer == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA device.")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    where = torch.cuda.get_device_name() if peer == "cuda" else "the CPU"
    print(f"{device} is {device.info.name}. PyTorch {torch.__version__} runs on {where}.")
    if work.endswith("matmul"):
        for size in (1024, 2048, 4096, 8192) if peer == "cuda" else (512,):
            matmul(size, device, peer)
    else:
        whole_model({"minilm": minilm, "resnet": resnet}[work], device, peer)


if __name__ == "__main__":
    with fc.fallback("error"), torch.no_grad():
        main(sys.argv[1])
