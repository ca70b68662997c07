import numpy as np

import framework_core as fc
from framework_core.lowering import normalization

RNG = np.random.default_rng(0)
X, G = RNG.normal(size=(2, 2, 4, 5))
WEIGHT, BIAS = RNG.normal(size=(2, 4))


def group_norm(x, weight, bias):
    groups = x.reshape(2, 2, -1)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    return normal.reshape(x.shape) * weight[:, None] + bias[:, None]


def test_a_group_norm_of_halves_is_rounded_once():
    x, weight, bias = (each.astype(np.float16) for each in (X, WEIGHT, BIAS))
    y = normalization.group_norm(fc.asarray(x), 2, fc.asarray(weight), fc.asarray(bias), 1e-5)
    exact = group_norm(*(each.astype(np.float64) for each in (x, weight, bias)))
    np.testing.assert_array_equal(y.numpy(), exact.astype(np.float16), strict=True)


def test_a_group_norms_gradients_match_finite_differences():
    g, x, weight = (fc.asarray(each.astype(np.float32)) for each in (G, X, WEIGHT))
    for position, gradient in enumerate(normalization.group_norm_grad(g, x, 2, weight, 1e-5)):
        operands = [X, WEIGHT, BIAS]
        step = np.random.default_rng(position + 1).normal(size=operands[position].shape)
        operands[position] = operands[position] + step * 1e-6
        slope = ((group_norm(*operands) - group_norm(X, WEIGHT, BIAS)) * G).sum() / 1e-6
        np.testing.assert_allclose(gradient.numpy().ravel() @ step.ravel(), slope, rtol=1e-4)
