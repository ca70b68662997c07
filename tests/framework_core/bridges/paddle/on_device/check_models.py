"""Whole models against Paddle's CPU: eager, to_static and paddle.inference."""

import gc

import numpy as np
import pytest
from bridged import (
    DEVICE,
    IS_COMPLETE,
    NAME,
    SAMPLED,
    assert_same,
    bridge,
    on,
    paddle,
    paddle_fallbacks,
)

nn, F = paddle.nn, paddle.nn.functional
RNG = np.random.default_rng(0)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 32), nn.Linear(32, 10)
        self.encoder = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu")

    def forward(self, ids):
        return self.head(self.encoder(self.embedding(ids)).mean(axis=1))


MODELS = {
    "LeNet": (paddle.vision.models.LeNet, RNG.normal(size=(16, 1, 28, 28)).astype("float32")),
    "transformer": (Classifier, RNG.integers(0, 50, (16, 12))),
}
LABELS = RNG.integers(0, 10, 16)


def weights_of(make):
    paddle.seed(1)
    return {name: x.numpy() for name, x in on("cpu", make).state_dict().items()}


def built(make, weights):
    model = make()
    model.set_state_dict(weights)
    return model


def trained(name, weights, optimizer, rate, is_static):
    make, inputs = MODELS[name]
    model, losses = built(make, weights), []
    clip = nn.ClipGradByGlobalNorm(5.0)
    optimizer = optimizer(rate, parameters=model.parameters(), grad_clip=clip)
    forward = paddle.jit.to_static(model, full_graph=True) if is_static else model
    for _ in range(20):
        loss = F.cross_entropy(forward(paddle.to_tensor(inputs)), paddle.to_tensor(LABELS))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return np.array(losses)


@pytest.fixture(autouse=True)
def nothing_falls_back():
    before, everything = paddle_fallbacks(), DEVICE.fallback_counts()
    yield
    assert paddle_fallbacks() == before
    assert not IS_COMPLETE or DEVICE.fallback_counts() == everything


@pytest.mark.parametrize("is_static", [False, True], ids=["eager", "to_static"])
@pytest.mark.parametrize(
    ("name", "optimizer", "rate"), [("LeNet", "Momentum", 0.002), ("transformer", "AdamW", 0.002)]
)
def test_twenty_steps_of_training_follow_the_cpu(name, optimizer, rate, is_static):
    arguments = (name, weights_of(MODELS[name][0]), getattr(paddle.optimizer, optimizer), rate)
    expected = on("cpu", trained, *arguments, False)
    before = bridge.kernel_counts()["relu_grad" if name == "LeNet" else "gelu_grad"]
    losses = on(NAME, trained, *arguments, is_static)
    print(f"{name}: the losses differ by at most {np.abs(losses - expected).max():.1e}")
    assert bridge.kernel_counts()["relu_grad" if name == "LeNet" else "gelu_grad"] >= before + 20
    assert expected[-1] < 0.8 * expected[0]
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("is_static", [False, True], ids=["eager", "to_static"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_a_recurrent_layer_and_its_gradients_match(kind, is_static, length):
    def make():
        return kind(3, 4, num_layers=2, direction="bidirect")

    def run(is_static):
        model, x = built(make, weights), paddle.to_tensor(inputs, stop_gradient=False)
        forward = paddle.jit.to_static(model, full_graph=True) if is_static else model
        y, last = forward(x, None, paddle.to_tensor([length, 2], "int32"))
        ((y * y).sum() + last[0].sum()).backward()
        gradients = [w.grad for w in model.parameters() if w.grad is not None]
        return [each.numpy() for each in (y, *last, x.grad, *gradients)]

    weights, inputs = weights_of(make), RNG.normal(size=(2, length, 3)).astype("float32")
    assert_same(run(is_static), on("cpu", run, False), 1e-3)


def test_dropout_between_recurrent_layers_has_the_gradient_of_its_own_mask():
    model, x = nn.GRU(3, 4, num_layers=3, dropout=0.4), RNG.normal(size=(2, 5, 3)).astype("float32")

    def loss(x):
        paddle.seed(4)
        return model(x)[0].sum()

    given, step = paddle.to_tensor(x, stop_gradient=False), np.sign(x) / 200
    loss(given).backward()
    above, below = (loss(paddle.to_tensor(x + each)).item() for each in (step, -step))
    assert (given.grad.numpy() * step).sum() == pytest.approx((above - below) / 2, rel=0.02)
    model.eval()
    assert loss(given).item() != pytest.approx(above, abs=abs(above - below) * 2)


@pytest.fixture(scope="module")
def resnet():
    """Its weights, an image, and the CPU's logits."""
    weights = weights_of(paddle.vision.models.resnet18)
    for name, x in weights.items():
        if x.ndim == 1:  # or every batch norm would be the identity
            weights[name] = x + RNG.uniform(-0.2, 0.2, x.shape).astype("float32")
    size = 64 if SAMPLED else 224
    image = RNG.normal(size=(1, 3, size, size)).astype("float32")
    return weights, image, on("cpu", classified, weights, image)


def classified(weights, image):
    model = built(paddle.vision.models.resnet18, weights)
    model.eval()
    with paddle.no_grad():
        return model(paddle.to_tensor(image)).numpy()


def assert_logits_match(logits, expected):
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"ResNet-18: the error is {error:.1e} of the largest logit")
    assert error < 1e-4


def test_resnet_matches_in_eager_mode(resnet):
    weights, image, expected = resnet
    assert_logits_match(classified(weights, image), expected)


def test_resnet_matches_through_paddle_inference(resnet, tmp_path):
    weights, image, expected = resnet

    def export():
        model = built(paddle.vision.models.resnet18, weights)
        model.eval()
        paddle.jit.save(model, str(tmp_path / "net"), [paddle.static.InputSpec([None, 3, -1, -1])])

    on("cpu", export)
    config = paddle.inference.Config(str(tmp_path / "net.json"), str(tmp_path / "net.pdiparams"))
    config.enable_custom_device(NAME)
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    before = bridge.kernel_counts()["conv2d"]
    for scale in (0, 1):
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(image * scale)
        predictor.run()
        logits = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    assert bridge.kernel_counts()["conv2d"] == before + 2 * 20
    assert_logits_match(logits, expected)


def test_memory_is_flat_over_a_thousand_steps():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4))
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    seen, steps = [], 100 if SAMPLED else 1000
    for step in range(1, steps + 1):
        x = paddle.to_tensor(RNG.normal(size=(4, 8)).astype("float32"))
        F.cross_entropy(model(x), paddle.arange(4)).backward()
        optimizer.step()
        optimizer.clear_grad()
        if step % (steps // 10) == 0:
            gc.collect()
            paddle.device.synchronize()
            memory = DEVICE.memory_stats()
            seen.append((memory.allocated, memory.reserved, paddle.device.memory_allocated()))
    print("allocated, reserved and Paddle's count:", seen[0], "to", seen[-1])
    assert seen[0][0] > 0
    assert all(now[::2] == seen[0][::2] and now[1] <= seen[0][1] for now in seen)
