import numpy as np
import pytest
from support.gradients import leaf

import framework_core as fc
from device_sdk import DTypeError, InvalidArgumentError
from device_sdk.compiler import dispatch
from framework_core import nn, optim
from framework_core.autograd import AutogradError


def descend(optimizer, x):
    """One step on x^2 / 2, whose gradient is x."""
    optimizer.zero_grad()
    fc.sum(x * x * 0.5).backward()
    optimizer.step()


def test_sgd_keeps_its_momentum():
    x = leaf([1.0])
    optimizer = optim.SGD([x], 0.1, momentum=0.5)
    descend(optimizer, x)
    descend(optimizer, x)
    assert x.item() == pytest.approx(0.9 - 0.1 * (0.5 + 0.9))


def test_adamw_is_the_algorithm_of_the_paper():
    value, mean, square = np.array([1.0, -3e-3]), 0, 0
    x = leaf(value)
    optimizer = optim.AdamW([x], 0.1, epsilon=1e-3, weight_decay=0.2)
    for t in range(1, 6):
        descend(optimizer, x)
        mean, square = 0.9 * mean + 0.1 * value, 0.999 * square + 0.001 * value**2
        change = mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-3)
        value = value - 0.1 * (change + 0.2 * value)
    np.testing.assert_allclose(x.numpy(), value)


def test_half_parameters_survive_tiny_and_zero_gradients():
    x = leaf([1e-4, 0], np.float16)
    descend(optim.AdamW([x], 0.5), x)
    np.testing.assert_allclose(x.numpy(), [-0.5, 0], atol=1e-3)


def test_a_schedule_plans_nothing_anew():
    x = leaf([1.0, 2.0])
    optimizer = optim.AdamW([x])
    descend(optimizer, x)
    planned = set(dispatch._programs)
    for step in range(3):
        optimizer.learning_rate = 0.1 / (step + 1)
        descend(optimizer, x)
    assert set(dispatch._programs) == planned


@pytest.mark.parametrize(("limit", "factor"), [(1, 0.2), (10, 1)])
def test_clipping_scales_all_gradients_alike(limit, factor):
    a, b = leaf([3.0]), leaf([4.0], np.float16)
    (a * 3 + b * 4).backward()
    assert optim.clip_grad_norm([a, b], limit).item() == 5
    assert (a.grad.item(), b.grad.item()) == pytest.approx((3 * factor, 4 * factor), rel=1e-3)


def test_an_optimizer_of_replaced_parameters_says_so():
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters(), 0.1)
    model.to(dtype=fc.float64)(fc.ones(1)).backward()
    with pytest.raises(AutogradError, match="moved"):
        optimizer.step()


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda x: optim.SGD(x, 0.1), DTypeError, "list"),
        (lambda x: optim.SGD([], 0.1), InvalidArgumentError, "no parameters"),
        (lambda x: optim.SGD([x, x], 0.1), InvalidArgumentError, "same tensor"),
        (lambda x: optim.SGD({"w": x * 2}, 0.1), InvalidArgumentError, "w is not a leaf"),
        (lambda x: optim.SGD([x], -1), InvalidArgumentError, "learning_rate"),
        (lambda x: optim.AdamW([x], betas=(0.9, 1)), InvalidArgumentError, "beta"),
    ],
)
def test_bad_arguments_are_named(make, error, text):
    with pytest.raises(error, match=text):
        make(leaf([1.0]))


def test_a_layer_that_was_converted_later_is_not_left_untrained():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer = optim.SGD([*first.parameters(), *second.parameters()], 0.1)
    second.to(dtype=fc.float64)
    fc.sum(second(fc.astype(first(fc.ones(2, dtype=fc.float32)), fc.float64))).backward()
    with pytest.raises(AutogradError, match="parameter 2 would never be trained"):
        optimizer.step()
