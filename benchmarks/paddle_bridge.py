"""Stock Paddle on custom_cpu, against Paddle's own CPU with the same number of threads."""

import importlib
import os
import tempfile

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


def encoder(paddle):
    """MiniLM's shape."""
    nn = paddle.nn
    layer = nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu")
    model = nn.Sequential(nn.Embedding(30522, 384), nn.TransformerEncoder(layer, 6))
    return model, np.random.default_rng(0).integers(0, 30522, (1, 128))


def resnet50(paddle):
    image = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype("float32")
    return paddle.vision.models.resnet50(), image


def predictor(build):
    """On the CPU it has Paddle's default configuration, with oneDNN."""

    def make(paddle, place):
        paddle.set_device("cpu")
        paddle.seed(0)
        model, x = build(paddle)
        model.eval()
        with tempfile.TemporaryDirectory() as folder:
            spec = paddle.static.InputSpec([None, *x.shape[1:]], x.dtype.name)
            paddle.jit.save(model, f"{folder}/model", [spec])
            config = paddle.inference.Config(f"{folder}/model.json", f"{folder}/model.pdiparams")
            config.disable_glog_info()
            config.set_cpu_math_library_num_threads(THREADS)
            if place != "cpu":
                config.enable_custom_device(place)
            session = paddle.inference.create_predictor(config)
        (feed,), (fetch,) = session.get_input_names(), session.get_output_names()

        def run():
            session.get_input_handle(feed).copy_from_cpu(x)
            session.run()
            return session.get_output_handle(fetch).copy_to_cpu()

        return run

    return make


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = str(THREADS)  # Paddle's default is one
    bridge.register("custom_cpu")
    paddle = importlib.import_module("paddle")
    for work, make, calls, target in (
        (f"{_OPS} adds of 16 floats", small_op, 5, 4),
        ("ResNet-18 forward, 1x3x224x224", resnet, 3, 1),
        ("inference, a 6-layer encoder, 128 tokens", predictor(encoder), 5, 1),
        ("inference, ResNet-50, 1x3x224x224", predictor(resnet50), 3, 1),
    ):
        contenders = {name: make(paddle, place) for name, place in PLACES.items()}
        ours, theirs = (run() for run in contenders.values())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
        report(f"Paddle, {work}", race(contenders, calls=calls), time_at_most=target)


if __name__ == "__main__":
    with fc.fallback("error"):
        main()
