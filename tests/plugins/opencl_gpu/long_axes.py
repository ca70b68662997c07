"""Ops with one very long axis and few outputs, which tempt a kernel into one very long loop.

As a program, it checks the named cases on the default device. The values are small whole numbers,
so that sums are exact in any order, and the term that decides a maximum comes last.
"""

import sys

import numpy as np

import framework_core as fc
from framework_core import functional

#: Past 65,535 even for a work-group of 32 items with vectors of 4, in the ops that have such teams.
LONG, VERY_LONG = 2**19 + 5, 2**23 + 5
rng = np.random.default_rng(0)


def draw(*shape):
    x = rng.integers(-2, 3, shape).astype(np.float32)
    x.flat[-1] = 3
    return x


def same(actual, expected, tolerance=0):
    np.testing.assert_allclose(actual.numpy(), expected, tolerance, tolerance * 1e-3)


def gradient(function, x, seed):
    leaf = fc.asarray(x)
    leaf.requires_grad = True
    function(leaf).backward(fc.asarray(seed))
    return leaf.grad


def index_gradient():
    for targets in (1, 1000, LONG):
        indices, seed = rng.integers(0, targets, LONG), draw(LONG)
        actual = gradient(lambda x, at=indices: x[fc.asarray(at)], draw(targets), seed)
        same(actual, np.bincount(indices, seed, targets))


def reductions():
    x = draw(VERY_LONG)
    same(fc.sum(fc.asarray(x)), x.sum())
    same(fc.argmax(fc.asarray(x)), x.argmax())
    same(fc.cumulative_sum(fc.asarray(x[:LONG])), x[:LONG].cumsum())


def normalization():
    x = draw(VERY_LONG)
    wide = x.astype(np.float64)
    same(functional.softmax(fc.asarray(x)) * 1e6, np.exp(wide) / np.exp(wide).sum() * 1e6, 1e-4)
    same(functional.layer_norm(fc.asarray(x), epsilon=0), (wide - wide.mean()) / wide.std(), 1e-4)


def products():
    for side in (1, 5):
        a, b = draw(side, 2 * LONG), draw(2 * LONG, side)
        same(fc.asarray(a) @ fc.asarray(b), a @ b)
    x, weight = draw(1, 2, 600, 900), draw(1, 2, 600, 900)
    same(functional.conv2d(fc.asarray(x), fc.asarray(weight)), [[[[(x * weight).sum()]]]])


def attention():
    for queries in (1, 3):
        query, key, value = draw(queries, 2), draw(LONG, 2), draw(LONG, 3) + 3
        weights = np.exp(query.astype(np.float64) @ key.T)
        actual = functional.attention(*map(fc.asarray, (query, key, value)), scale=1)
        same(actual, weights @ value / weights.sum(1, keepdims=True), 1e-4)


def pooling():
    x, seed = draw(1, 1, 600, 900), np.ones((1, 1, 1, 1), np.float32)
    same(functional.avg_pool2d(fc.asarray(x), (600, 900)), seed * x.mean(dtype=np.float64), 1e-6)
    same(gradient(lambda x: functional.max_pool2d(x, (600, 900)), x, seed), x == 3)


CASES = {
    case.__name__: case
    for case in (index_gradient, reductions, normalization, products, attention, pooling)
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        CASES[name]()
