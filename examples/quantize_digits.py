"""Takes the CNN of train_digits.py to int8, by calibration and by quantisation-aware training.

python examples/quantize_digits.py --device opencl_gpu --precision float16

Both results run on integer kernels, without host fallback.
"""

import argparse
import sys

from train_digits import BATCH_SIZE, count_correct, digits, train, train_step

import device_sdk
import framework_core as fc
from framework_core import amp, optim, quantization
from framework_core.data import DataLoader

LEARNING_RATE = 2e-4
EPOCHS = 2


def calibrated(model, loader):
    prepared = quantization.prepare(model)
    quantization.calibrate(prepared, (images for images, _ in loader))
    return quantization.convert(prepared)


def fine_tuned(model, loader, precision):
    prepared = quantization.prepare(model).train()
    optimizer = optim.AdamW(prepared.named_parameters(), LEARNING_RATE)
    half = None if precision == "float32" else precision
    scaler = amp.LossScaler() if precision == "float16" else None
    for _ in range(EPOCHS):
        for images, labels in loader:
            train_step(prepared, optimizer, images, labels, half, scaler)
    return quantization.convert(prepared)


def compare(device, precision, seed):
    model, _ = train(device, precision, seed=seed)
    training, held_out = digits()
    loader = DataLoader(training, BATCH_SIZE, shuffle=True, device=device)
    versions = {
        "float": model,
        "post-training": calibrated(model, loader),
        "quantisation-aware": fine_tuned(model, loader, precision),
    }
    for name, version in versions.items():
        correct = count_correct(version, DataLoader(held_out, BATCH_SIZE, device=device), None)
        print(f"{name}: {correct / len(held_out):.2%} ({correct} of {len(held_out)})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device")
    parser.add_argument(
        "--precision", choices=("float32", "float16", "bfloat16"), default="float32"
    )
    parser.add_argument("--seed", type=int, default=0)
    try:
        with fc.fallback("error"):
            compare(**vars(parser.parse_args()))
    except device_sdk.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
