"""Seeded random programs over the Array API, with views and writes. NumPy runs them too."""

import random

import numpy as np

SHAPES = ((4, 6), (6, 4), (4, 4), (2, 4, 6), (6,), (4, 1), ())


def softmax(xp, x):
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def standardised(xp, x):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred**2, axis=-1, keepdims=True) + 0.5)


def write(target, key, value):
    target[key] = value
    return target


def add_in_place(xp, a, b, k):
    a += xp.asarray(b, copy=True) if xp is np else b
    return a


def scale_in_place(xp, a, b, k):
    a *= 0.5
    return a


# Each keeps values near 1 and is continuous, so that rounding stays small.
STEPS = (
    lambda xp, a, b, k: (a + b) * 0.5,
    lambda xp, a, b, k: xp.tanh(a * b),
    lambda xp, a, b, k: a - xp.maximum(a, b),
    lambda xp, a, b, k: xp.where(a < b, a, b),
    lambda xp, a, b, k: a * 1 + 0.25,
    lambda xp, a, b, k: xp.sin(a) / 2,
    lambda xp, a, b, k: xp.tanh(a @ b * 0.25 + k / 8),
    lambda xp, a, b, k: xp.maximum(a @ b.mT / 4 + b[..., 0], 0.0),
    lambda xp, a, b, k: softmax(xp, a),
    lambda xp, a, b, k: standardised(xp, a),
    lambda xp, a, b, k: xp.mean(a, axis=k % 2 - 1, keepdims=k > 3),
    lambda xp, a, b, k: xp.cumulative_sum(a, axis=-1) / 4,
    lambda xp, a, b, k: xp.concat([a, b], axis=-(k % 2))[..., :6],
    lambda xp, a, b, k: xp.astype(xp.astype(a, xp.float64) * 0.75, xp.float32),
    lambda xp, a, b, k: xp.asarray(a, copy=True),
    lambda xp, a, b, k: xp.full_like(a, k / 4),
    lambda xp, a, b, k: xp.asarray(np.full(a.shape, k / 8, np.float32), device=a.device) + b,
    lambda xp, a, b, k: a.mT,
    lambda xp, a, b, k: a[k % 2 :: 1 + k // 4, ...],
    lambda xp, a, b, k: a[..., ::-1],
    lambda xp, a, b, k: a[k % 2, ...],
    lambda xp, a, b, k: a[None, ...] if a.ndim < 3 else a,
    lambda xp, a, b, k: xp.reshape(a, (-1, 4), copy=True),
    lambda xp, a, b, k: write(a, ..., b),
    lambda xp, a, b, k: write(a, (..., slice(1, None)), a[..., :-1]),
    lambda xp, a, b, k: write(a, (k % 2, ...), k / 4),
    add_in_place,
    scale_in_place,
)


class Program:
    """`program(xp, *arguments)` also reads and writes `state`, and reads `weights`."""

    def __init__(self, seed, length=24):
        rng = random.Random(seed)
        self.shapes = [rng.choice(SHAPES[:4] if i < 4 else SHAPES) for i in range(7)]
        self.layouts = [rng.randrange(3) for _ in self.shapes]
        pool = self.arrays(0)
        for weight in pool[5:]:
            weight.flags.writeable = False
        self.steps = []
        while len(self.steps) < length:
            recent = rng.choice((len(pool), 3))
            step = (
                rng.choice(STEPS),
                -1 - rng.randrange(recent),
                rng.randrange(len(pool)),
                rng.randrange(8),
            )
            function, a, b, k = step
            try:
                result = np.asarray(function(np, pool[a], pool[b], k))
            except (ValueError, IndexError):
                continue
            # NumPy drops leading axes in an assignment, and reduces a 0-d array along an axis.
            if (
                result.size
                and (pool[a].ndim or function in STEPS[:6])
                and result.dtype == np.float32
            ):
                pool.append(result)
                self.steps.append(step)
        self.results = [-1, *(rng.randrange(len(pool)) for _ in range(3))]

    def arrays(self, seed):
        """Three arguments, two tensors of state and two weights."""
        rng = np.random.default_rng(seed)
        return [np.asarray(rng.uniform(-1, 1, shape), np.float32) for shape in self.shapes]

    def placed(self, xp, values, position, device):
        """Dense, reversed, or with gaps and an offset."""
        kind = self.layouts[position] if values.ndim else 0
        if kind == 0:
            return xp.asarray(values, device=device, copy=True)
        if kind == 1:
            return xp.asarray(values[::-1], device=device, copy=True)[::-1]
        return xp.asarray(np.stack([values * 0, values], -1), device=device)[..., 1]

    def run(self, xp, pool):
        pool = list(pool)
        for function, a, b, k in self.steps:
            pool.append(xp.asarray(function(xp, pool[a], pool[b], k)))
        return [pool[position] for position in self.results]
