"""Trains a small CNN on scikit-learn's 8x8 digits, on any plugin and without host fallback.

python examples/train_digits.py --device opencl_gpu --precision float16

With --checkpoint it saves after every epoch, and carries on from that file if it exists.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import device_sdk
import framework_core as fc
from framework_core import amp, functional, io, nn, optim, random
from framework_core.data import DataLoader

BATCH_SIZE = 64
LEARNING_RATE = 3e-3
DECAY = 0.85  # of the learning rate, after each epoch


def digits():
    """(image, label) pairs to train on, and a quarter of them held out."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    pairs = list(zip(images, labels, strict=True))
    return train_test_split(pairs, test_size=0.25, stratify=labels, random_state=0)


def make_model(device):
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    ).to(device)


def train_step(model, optimizer, images, labels, half=None, scaler=None):
    optimizer.zero_grad()
    with amp.autocast(half):
        loss = functional.cross_entropy(model(images), labels)
    if scaler is None:
        loss.backward()
        optimizer.step()
    else:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    return loss.detach()


@fc.no_grad()
def count_correct(model, loader, half):
    with amp.autocast(half):
        return int(sum(fc.sum(fc.argmax(model(x), axis=1) == labels) for x, labels in loader))


def train(device, precision="float32", epochs=10, seed=0, checkpoint=None):
    """Returns the model and its accuracy on the held-out images."""
    random.seed(seed)
    training, held_out = digits()
    loader = DataLoader(training, BATCH_SIZE, shuffle=True, workers=1, device=device)
    model = make_model(device)
    optimizer = optim.AdamW(model.named_parameters(), LEARNING_RATE)
    half = None if precision == "float32" else precision
    parts = {
        "model": model,
        "optimizer": optimizer,
        "loader": loader,
        "generator": random.default_generator,
    }
    if precision == "float16":  # bfloat16 has the range of float32
        parts["scaler"] = amp.LossScaler()
    if checkpoint and checkpoint.exists():
        io.load(checkpoint, **parts)
        print(f"resuming after epoch {loader.epoch}")

    while loader.epoch < epochs:
        optimizer.learning_rate = LEARNING_RATE * DECAY**loader.epoch
        losses = [train_step(model, optimizer, *b, half, parts.get("scaler")) for b in loader]
        print(f"epoch {loader.epoch}: loss {fc.mean(fc.stack(losses)):.4f}", flush=True)
        if checkpoint:
            io.save(checkpoint, **parts)

    correct = count_correct(model.eval(), DataLoader(held_out, BATCH_SIZE, device=device), half)
    print(f"held-out accuracy: {correct / len(held_out):.2%} ({correct} of {len(held_out)})")
    return model, correct / len(held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device")
    parser.add_argument(
        "--precision", choices=("float32", "float16", "bfloat16"), default="float32"
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, metavar="FILE")
    try:
        with fc.fallback("error"):
            train(**vars(parser.parse_args()))
    except device_sdk.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
