import copy
import math

import numpy as np
import pytest
from support.gradients import leaf

import framework_core as fc
from device_sdk import DTypeError, InvalidArgumentError
from framework_core import functional, nn, random
from framework_core.io import CheckpointError


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


class Nested(nn.Module):
    def __init__(self):
        self.embedding = nn.Embedding(5, 2)
        self.blocks = [nn.Sequential(nn.Linear(2, 2), fc.tanh, nn.Dropout())]
        self.heads = {"a": nn.Linear(2, 5, bias=False)}
        self.heads["a"].weight = self.embedding.weight
        self.heads["a"].owner = self
        self.pair = (leaf([1.0], np.float32), fc.arange(2))
        self._cache = fc.ones(1)


def test_state_is_found_through_containers_and_shared_parameters_count_once():
    model = Nested()
    parameters = ["embedding.weight", "blocks.0.0.weight", "blocks.0.0.bias", "pair.0"]
    assert list(model.named_parameters()) == parameters
    assert sorted(model.state_dict()) == sorted([*parameters, "heads.a.weight", "pair.1"])
    assert not model.eval().blocks[0][2].training
    assert model.train().blocks[0][2].training


def test_moving_keeps_values_sharing_and_integers(spy):
    model, device = Nested(), spy().create().device(0)
    before = model.embedding.weight.numpy()
    model.to(device, dtype=fc.float64)
    assert model.heads["a"].weight is model.embedding.weight
    assert {(x.device, x.dtype) for x in model.parameters()} == {(device, fc.float64)}
    assert len(model.parameters()) == 4
    assert (model.pair[1].dtype, model._cache.device) == (fc.int64, device)
    np.testing.assert_array_equal(model.embedding.weight.numpy(), before)


def test_a_deep_copy_trains_apart():
    model = nn.Linear(2, 1)
    twin = copy.deepcopy(model)
    twin(fc.ones(2, dtype=fc.float32)).backward()
    assert (model.weight.grad, twin.weight.grad.tolist()) == (None, [[1, 1]])


def test_a_state_that_does_not_fit_changes_nothing():
    model = nn.Linear(2, 3)
    before = model.weight.numpy()
    state = {"weight": np.zeros((3, 2), np.float32), "bias": np.zeros(4, np.float32)}
    with pytest.raises(CheckpointError, match=r"'bias' is float32\[4\], not float32\[3\]"):
        model.load_state_dict(state)
    np.testing.assert_array_equal(model.weight.numpy(), before)


def test_repr_shows_structure_and_settings():
    assert repr(nn.Sequential(nn.Linear(2, 3), nn.LeakyReLU(slope=0.2))) == (
        "Sequential(\n  0: Linear(weight=[3, 2], bias=[3])\n  1: LeakyReLU(slope=0.2)\n)"
    )
    assert repr(Nested()).startswith("Nested(")


def test_dropout_zeroes_its_share_and_keeps_the_mean():
    x = leaf(np.ones(20_000))
    y = nn.Dropout(0.25)(x)
    fc.sum(y).backward()
    assert set(y.tolist()) == {0, 4 / 3}
    assert np.mean(y.numpy() == 0) == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())
    assert nn.Dropout(0.25)(x).tolist() != y.tolist()
    assert not nn.Dropout(1.0)(x).numpy().any()
    assert nn.Dropout(0.25).eval()(x) is x


def test_batch_norm_follows_the_batch_and_then_its_running_statistics():
    values = np.random.default_rng(0).normal(1000, 2, (6, 3, 5))
    layer = nn.BatchNorm(3, momentum=0.5, dtype=fc.float64)
    mean, variance = values.mean((0, 2))[:, None], values.var((0, 2))[:, None]
    y = layer(leaf(values))
    np.testing.assert_allclose(y.numpy(), (values - mean) / np.sqrt(variance + 1e-5))
    expected = (values - mean / 2) / np.sqrt((1 + variance * 30 / 29) / 2 + 1e-5)
    np.testing.assert_allclose(layer.eval()(fc.asarray(values)).numpy(), expected)
    assert not layer.running_mean.requires_grad


def test_a_layer_can_run_twice_before_backward():
    layer, x = nn.BatchNorm(2, dtype=fc.float64), leaf([[1, 2], [3, 5]])
    fc.sum(layer(x) + layer(x)).backward()
    assert layer.bias.grad.tolist() == [4, 4]


def test_cross_entropy_takes_leading_axes_and_narrow_labels():
    logits = np.random.default_rng(0).standard_normal((2, 3, 200))
    labels = np.array([[0, 199, 2], [255, 1, 1]], np.uint8)
    picked = np.take_along_axis(logits, labels[..., None] % 200, -1)[..., 0]
    losses = np.log(np.exp(logits).sum(-1)) - picked
    loss = functional.cross_entropy(fc.asarray(logits), fc.asarray(labels), ignore_index=255)
    assert loss.item() == pytest.approx(losses[labels != 255].mean())


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_outside_the_classes_is_an_error(label):
    with pytest.raises(IndexError):
        functional.cross_entropy(fc.zeros((2, 3)), fc.asarray([0, label])).item()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), InvalidArgumentError, "2 groups"),
        (lambda: nn.Linear(2, 2, dtype=fc.int32), DTypeError, "int32"),
        (lambda: nn.Linear(2, 2)(np.ones(2)), DTypeError, "asarray"),
        (lambda: nn.MultiheadAttention(8, 3), InvalidArgumentError, "3 heads"),
        (lambda: nn.Dropout(1.5), InvalidArgumentError, "probability"),
        (lambda: nn.Sequential(nn.ReLU), DTypeError, "layer 0"),
        (lambda: nn.MaxPool2d(), DTypeError, "kernel_size"),
        (lambda: nn.LayerNorm(4)(fc.ones((4, 1))), InvalidArgumentError, r"float64\[4,1\]"),
        (lambda: nn.BatchNorm(3)(fc.ones((1, 3))), InvalidArgumentError, "two values"),
        (lambda: nn.BatchNorm(3)(fc.ones((2, 1))), InvalidArgumentError, "channels"),
        (lambda: nn.MSELoss()(fc.ones((3, 1)), fc.ones(3)), InvalidArgumentError, "mse_loss"),
        (lambda: nn.L1Loss(reduction="avg")(fc.ones(3), fc.ones(3)), InvalidArgumentError, "avg"),
        (
            lambda: nn.CrossEntropyLoss()(fc.ones((2, 3)), fc.ones(2)),
            InvalidArgumentError,
            "integer",
        ),
        (lambda: nn.init.gain("swish"), InvalidArgumentError, "silu"),
        (lambda: nn.init.kaiming_normal(fc.ones(3)), InvalidArgumentError, "outputs, inputs"),
    ],
)
def test_misuse_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize(("mode", "fan"), [("fan_in", 20 * 9), ("fan_out", 60 * 9)])
@pytest.mark.parametrize("fill", [nn.init.kaiming_uniform, nn.init.kaiming_normal])
def test_kaiming_weights_have_the_deviation_of_the_paper(fill, mode, fan):
    weight = fill(nn.Conv2d(20, 60, 3).weight, "leaky_relu", slope=0.5, mode=mode)
    values = weight.numpy() / math.sqrt(2 / 1.25 / fan)
    assert weight.is_leaf
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.03)
    assert (np.abs(values).max() <= math.sqrt(3) + 1e-6) == (fill is nn.init.kaiming_uniform)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "gelu", "silu"])
def test_a_gain_restores_the_second_moment(activation):
    z = np.linspace(-10, 10, 4001)
    squares = getattr(functional, activation)(fc.asarray(z)).numpy() ** 2
    moment = np.trapezoid(squares * np.exp(-(z**2) / 2), z) / math.sqrt(math.tau)
    assert nn.init.gain(activation) == pytest.approx(moment**-0.5, abs=1e-4)


def test_attention_dropout_draws_from_a_replaced_default_generator(monkeypatch):
    layer, x, results = nn.MultiheadAttention(8, 2, dropout=0.5), random.normal((1, 4, 8)), []
    for seed in (1, 1, 2):
        monkeypatch.setattr(random, "default_generator", random.Generator(seed))
        results.append(layer(x).tolist())
    assert results[0] == results[1] != results[2]
