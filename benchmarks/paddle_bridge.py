"""Stock Paddle on custom_cpu, against Paddle's own CPU with the same number of threads."""

import importlib
import os

import numpy as np
from harness import THREADS, race, report

import framework_core as fc
from framework_core.bridges import paddle as bridge

PLACES = {"custom_cpu": "custom_cpu", "Paddle's CPU": "cpu"}
_OPS = 2000  # in one timed call


def small_op(paddle, place):
    x = paddle.to_tensor(np.arange(16, dtype="float32"), place=place)

    def run():
        for _ in range(_OPS - 1):
            x + x
        return (x + x).numpy()

    return run


def resnet(paddle, place):
    paddle.set_device("cpu")
    paddle.seed(0)
    model = paddle.vision.models.resnet18()
    model.to(place).eval()
    image = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype("float32")

    def run():
        paddle.set_device(place)
        with paddle.no_grad():
            return model(paddle.to_tensor(image)).numpy()

    return run


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = str(THREADS)  # Paddle's default is one
    bridge.register("custom_cpu")
    paddle = importlib.import_module("paddle")
    for work, make, calls, target in (
        (f"{_OPS} adds of 16 floats", small_op, 5, 4),
        ("ResNet-18 forward, 1x3x224x224", resnet, 3, 1),
    ):
        contenders = {name: make(paddle, place) for name, place in PLACES.items()}
        ours, theirs = (run() for run in contenders.values())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
        report(f"Paddle, {work}", race(contenders, calls=calls), time_at_most=target)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
