"""One training step of the digits CNN on custom_cpu, against PyTorch's CPU in eager mode."""

import sys
from pathlib import Path

import numpy as np
import torch
from harness import THREADS, race, report

import framework_core as fc
from framework_core import optim, random

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from train_digits import BATCH_SIZE, LEARNING_RATE, digits, make_model, train_step

STEPS = 50


def twin_of(model):
    """The same network with the same weights."""
    twin = torch.nn.Sequential(
        torch.nn.Conv2d(1, 16, 3, padding=1, bias=False),
        torch.nn.BatchNorm2d(16),
        torch.nn.ReLU(),
        torch.nn.Conv2d(16, 32, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Dropout(0.25),
        torch.nn.Linear(32 * 4 * 4, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, 10),
    )
    twin.load_state_dict({name: torch.tensor(x.numpy()) for name, x in model.state_dict().items()})
    return twin


def steps():
    """Our step and PyTorch's: forward, backward, AdamW, and reading the loss."""
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    batch = [np.stack(column) for column in zip(*digits()[0][:BATCH_SIZE], strict=True)]
    images, labels = (fc.asarray(x, device="custom_cpu") for x in batch)
    torch_images, torch_labels = map(torch.tensor, batch)
    model = make_model("custom_cpu")
    twin = twin_of(model)
    expected = twin.eval()(torch_images).detach().numpy()
    np.testing.assert_allclose(model.eval()(images).numpy(), expected, atol=1e-5)
    optimizer = optim.AdamW(model.train().parameters(), LEARNING_RATE)
    torch_optimizer = torch.optim.AdamW(twin.train().parameters(), LEARNING_RATE)

    def ours():
        return train_step(model, optimizer, images, labels).item()

    def theirs():
        torch_optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(twin(torch_images), torch_labels)
        loss.backward()
        torch_optimizer.step()
        return loss.item()

    return {"custom_cpu": ours, "PyTorch": theirs}


def main() -> None:
    timings = race(steps(), calls=STEPS)
    report(f"training step of the digits CNN, batch {BATCH_SIZE}", timings, time_at_most=1.5)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
