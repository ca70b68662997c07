from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.gradients import leaf

import framework_core as fc
from device_sdk import DTypeError, dtypes
from framework_core import amp, functional, nn, optim


@pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
def test_autocast_narrows_products_and_widens_fragile_ops(half):
    x, double = leaf([[1 + 2**-12, 2]], np.float32), fc.ones((2, 2))
    with amp.autocast(half):
        y = x @ x.T
        assert (y.dtype, y.item()) == (half, 5)
        assert (y + y).dtype == half
        assert fc.exp(y).dtype == functional.softmax(y).dtype == (x + x).dtype == fc.float32
        assert (double @ double).dtype == fc.float64
        with fc.no_grad():
            assert ((x @ x.T).dtype, (x @ x.T).requires_grad) == (half, False)
        with amp.autocast(None):
            assert (x @ x.T).dtype == fc.float32
        assert (x.detach() @ x.detach().T).dtype == half
        y.backward()
    assert (x.grad.dtype, x.grad.tolist()) == (fc.float32, [[2, 4]])
    assert (x @ x.T).dtype == fc.float32


def test_autocast_holds_for_one_thread_and_spares_writes():
    x = fc.ones((2, 2), dtype=fc.float32)
    with amp.autocast(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (x @ x).dtype).result() == fc.float32
        x @= x
    assert x.tolist() == [[2, 2], [2, 2]]


def test_autocast_takes_only_half_types():
    with pytest.raises(DTypeError, match="float32"), amp.autocast(fc.float32):
        pass


def test_a_transformer_layer_runs_under_autocast():
    attention, norm = nn.MultiheadAttention(8, 2, dropout=0.1), nn.LayerNorm(8)
    x = leaf(np.random.default_rng(0).standard_normal((2, 3, 8)), np.float32)
    with amp.autocast():
        for _ in range(2):
            y = attention(norm(x), mask=fc.asarray([True, True, False]))
            assert y.dtype == fc.float16
            fc.sum(x + y).backward()
            attention.eval()
    assert all(np.isfinite(p.grad.numpy()).all() for p in attention.parameters())


def scaled_step(scaler, w, weight):
    """The loss is `weight` times w, through a float16 product. The learning rate is 1."""
    optimizer = optim.SGD([w], 1.0)
    optimizer.zero_grad()
    with amp.autocast():
        loss = fc.sum(w @ fc.ones(1, dtype=fc.float32)) * weight
    scaler.scale(loss).backward()
    return scaler.step(optimizer)


@pytest.mark.parametrize(("factor", "expected"), [(1, 0), (2**16, -(2**-28))])
def test_scaling_saves_a_gradient_that_float16_would_lose(factor, expected):
    w = leaf([0.0], np.float32)
    assert scaled_step(amp.LossScaler(factor), w, 2**-28)
    assert w.item() == expected


def test_overflow_skips_the_step_and_good_steps_raise_the_factor():
    w, scaler = leaf([0.0], np.float32), amp.LossScaler(2**17, growth_interval=2)
    history = [(scaled_step(scaler, w, 1.0), np.log2(scaler.factor), w.item()) for _ in range(5)]
    assert history == [
        (False, 16, 0),
        (False, 15, 0),
        (True, 15, -1),
        (True, 16, -2),
        (False, 15, -2),
    ]


def test_gradients_are_unscaled_once():
    w, other, scaler = leaf([0.0]), leaf([0.0]), amp.LossScaler()
    optimizer = optim.SGD([w], 1.0)
    scaler.scale(w * 3).backward()
    scaler.unscale(optimizer)
    scaler.unscale(optimizer)
    scaler.scale(other * 5).backward()
    scaler.step(optimizer, optim.SGD([other], 1.0))
    assert (w.item(), other.item()) == (-3, -5)


@pytest.mark.parametrize("capture", [lambda f: f, fc.to_static])
@pytest.mark.parametrize("unscales", [True, False])
def test_a_captured_pass_is_unscaled_once_as_the_factor_changes(capture, unscales):
    w = leaf([1.0])
    optimizer, scaler = optim.SGD([w], 0.125), amp.LossScaler(4, growth_interval=1)

    @capture
    def gradients(x):
        optimizer.zero_grad()
        scaler.scale(fc.sum(w * x)).backward()
        if unscales:
            scaler.unscale(optimizer)

    for x in (1, 1, np.inf, 2, 2):
        gradients(fc.asarray([x], dtype=w.dtype))
        assert scaler.step(optimizer) == np.isfinite(x)
    assert (w.item(), scaler.factor) == (0.25, 32)
    assert getattr(gradients, "trace_count", 1) == 1


def test_a_gradient_that_is_replaced_after_unscale_is_not_unscaled_again():
    w = leaf([1.0])
    optimizer, scaler = optim.SGD([w], 1.0), amp.LossScaler(8)
    scaler.scale(fc.sum(w * 3)).backward()
    scaler.unscale(optimizer)
    w.grad = fc.clip(w.grad, -0.5, 0.5)
    scaler.step(optimizer)
    assert w.item() == 0.5


def test_each_optimizer_unscales_by_the_factor_of_the_loss():
    a, b, scaler = leaf([1.0]), leaf([1.0]), amp.LossScaler(8, growth_interval=1)
    scaler.scale(fc.sum(a + b)).backward()
    for w in (a, b):
        scaler.step(optim.SGD([w], 1.0))
    assert (a.item(), b.item()) == (0, 0)
