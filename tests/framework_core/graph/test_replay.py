"""Models and training steps, as people write them, are traced once and then replayed."""

import abc
import dataclasses
import enum
import functools
import math
import types
import typing

import numpy as np
import pytest

import framework_core as fc
from framework_core import amp, functional, nn, optim, random

CASES = []
case = CASES.append
X = np.random.default_rng(0).normal(size=(5, 2, 3, 4)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 4
    heads: int = 2
    activation: str = "gelu"

    @property
    def scale(self):
        return 1 / math.sqrt(self.width)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.norm = nn.LayerNorm(config.width)
        self.attention = nn.MultiheadAttention(config.width, config.heads)
        self.feed = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 4))

    def forward(self, x, mask=None):
        if x.ndim != 3:
            raise ValueError(f"{type(self).__name__} got {x.shape}")
        if mask is not None:
            x = x * mask
        x = x + self.attention(self.norm(x), causal=True) * self.config.scale
        return x + getattr(functional, self.config.activation)(self.feed(x))


class Transformer(nn.Module):
    def __init__(self, depth=2):
        self.blocks = [Block(Config()) for _ in range(depth)]
        self.positions = np.sin(np.arange(32, dtype=np.float32)).reshape(8, 4)

    def forward(self, x):
        x = x + fc.asarray(self.positions[: x.shape[1]], device=x.device)
        for block in self.blocks:
            x = block(x)
        return x


def training(model, optimizer):
    def step(x):
        model.train()
        optimizer.zero_grad()
        loss = functional.mse_loss(model(x), x)
        loss = loss + 1e-3 * sum(fc.sum(p * p) for p in model.parameters())
        loss.backward()
        optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.step()
        optimizer.learning_rate *= 0.9
        return loss.detach()

    model.train()
    return step


@case
def transformer():
    return Transformer()


@case
def transformer_step():
    model = Transformer(1)
    return training(model, optim.AdamW(model.named_parameters(), epsilon=1e-3))


@case
def convolution_before_attention_with_dropout():
    convolution, attention = nn.Conv2d(2, 2, 1), nn.MultiheadAttention(4, 2, dropout=0.5)
    return lambda x: attention(convolution(x[None])[0])


@case
def own_optimizer():
    class Sign(optim.Optimizer):
        def new_state(self, parameter):
            return {"mean": fc.zeros_like(parameter)}

        def update(self, value, grad, state):
            state["mean"] += grad
            value -= self.learning_rate * state["mean"]

    model = nn.Linear(4, 4)
    return training(model, Sign(model.parameters(), 0.1))


@case
def trainer_with_a_scaler_and_an_average():
    class Trainer:
        def __init__(self):
            self.model, self.scaler, self.history = nn.Linear(4, 4), amp.LossScaler(8), []
            self.optimizer = optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
            self.average = {k: fc.zeros_like(p) for k, p in self.model.named_parameters().items()}
            self.rng, self.criterion = np.random.default_rng(), nn.HuberLoss()

        def step(self, x):
            self.optimizer.zero_grad()
            with amp.autocast(fc.bfloat16):
                loss = self.criterion(fc.astype(self.model(x), x.dtype), x)
            self.scaler.scale(loss).backward()
            self.scaler.unscale(self.optimizer)
            self.optimizer.step()
            with fc.no_grad():
                for name, p in self.model.named_parameters().items():
                    self.average[name] += 0.1 * (p - self.average[name])
            return loss

    return Trainer().step


@case
def layers_by_computed_names():
    class Numbered(nn.Module):
        def __init__(self):
            for i in range(2):
                setattr(self, f"layer{i}", nn.Sequential(nn.Linear(4, 4), nn.ReLU()))

        def forward(self, x):
            for i in range(2):
                x = getattr(self, f"layer{i}")(x)
            return x

    return Numbered()


@case
def inheritance_and_enumerations():
    class Mode(enum.Enum):
        SUM, MEAN = range(2)

    class Base(nn.Module, abc.ABC):
        @abc.abstractmethod
        def pool(self, x): ...

        def forward(self, x):
            return self.pool(x)

    class Pool(Base):
        mode = Mode.MEAN

        def pool(self, x):
            if self.mode is Mode.SUM or self.mode == Mode.SUM or self.mode.name == "SUM":
                return fc.sum(x)
            return fc.mean(x) * self.mode.value

        @fc.no_grad()
        def forward(self, x):
            return super().forward(x) if isinstance(x, fc.Tensor) else None

    return Pool()


@case
def structured_results():
    class Pair(typing.NamedTuple):
        first: object
        second: object

    @dataclasses.dataclass(frozen=True)
    class Output:
        value: object

    def f(x):
        halves = Pair(*fc.unstack(x))
        return {"out": Output(halves.first * halves.second)}["out"].value

    return f


@case
def decorators_and_partials():
    def doubled(function):
        @functools.wraps(function)
        def wrapper(*arguments, **keywords):
            return 2 * function(*arguments, **keywords)

        return wrapper

    settings = types.SimpleNamespace(axis=-1)
    return doubled(functools.partial(lambda x, s: functional.softmax(x, axis=s.axis), s=settings))


@case
def array_api_and_numpy_constants():
    def f(x):
        xp = x.__array_namespace__()
        weights = np.exp(-np.arange(4) / np.sqrt(x.shape[-1])).astype(np.float32)
        noise = random.normal(x.shape) + fc.asarray(np.triu(np.ones((3, 4), dtype=np.float32)))
        return xp.exp(x) * xp.asarray(weights) * np.pi + noise

    return f


@case
def an_import_within():
    def f(x):
        import math

        from framework_core import functional

        return functional.relu(x) * math.sqrt(2)

    return f


@case
def the_gradient_of_an_input():
    layer = nn.Linear(4, 4)

    def f(x):
        for p in layer.parameters():
            p.grad = None
        x = x.detach()
        x.requires_grad = True
        fc.sum(fc.tanh(layer(x))).backward()
        return x.grad

    return f


@pytest.mark.parametrize("make", CASES)
def test_it_is_traced_once(make):
    results = []
    for capture in (lambda f: f, fc.to_static):
        random.seed(0)
        f = capture(make())
        results.append([f(fc.asarray(x)).numpy() for x in X])
    assert f.trace_count == 1, f.trace_reason
    np.testing.assert_allclose(results[1], results[0], rtol=1e-3, atol=1e-4)
