"""Uses the new op in the way that the argument names. Expected values are worked out by hand."""

import dataclasses
import sys

import numpy as np
from support.gradients import leaf

import framework_core as fc
from device_sdk.ops import CATALOGUE
from framework_core import amp, distributed
from framework_core.core.tensor import ops
from framework_core.distributed import Mesh, Replicate, Shard, shard_tensor

# With an epsilon of 11, the rows' lengths are 6 and 4.
X, GAIN, WEIGHTS = np.array([[3.0, 4], [1, -2]]), np.array([2.0, -1]), np.array([[1.0, 2], [3, 4]])
Y = [[1, -2 / 3], [1 / 2, 1 / 2]]
# With u = WEIGHTS * GAIN and the length r, it is u / r - x (u . x) / r^3.
OF_X = [[2 / 6 + 6 / 216, -2 / 6 + 8 / 216], [6 / 4 - 14 / 64, -4 / 4 + 28 / 64]]
OF_GAIN = [3 / 6 + 3 / 4, 8 / 6 - 8 / 4]


def step(x, gain):
    x.grad = gain.grad = None
    y = ops.unit_rows(x, gain, epsilon=11)
    y.backward(fc.asarray(WEIGHTS))
    return y.detach(), x.grad, gain.grad


def check(results):
    for found, expected in zip(results, (Y, OF_X, OF_GAIN), strict=True):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-13)


def eagerly():
    y = ops.unit_rows(fc.asarray(X), fc.asarray(GAIN), epsilon=11)
    np.testing.assert_allclose(y.numpy(), Y, rtol=1e-13)
    with amp.autocast():
        halves = (fc.asarray(x, dtype=fc.float16) for x in (X, GAIN))
        assert ops.unit_rows(*halves).dtype == fc.float32


def differentiated():
    check(step(leaf(X), leaf(GAIN)))


def captured():
    x, gain = leaf(X), leaf(GAIN)
    whole = fc.to_static(step)
    forward = fc.to_static(lambda x, gain: ops.unit_rows(x, gain, epsilon=11))
    for _ in range(2):
        check(whole(x, gain))
        x.grad = gain.grad = None
        y = forward(x, gain)
        y.backward(fc.asarray(WEIGHTS))
        check((y, x.grad, gain.grad))
    assert "dsdk.unit_rows" in str(forward.graph(x, gain))


def sharded():
    mesh = Mesh([2])
    for labelled, axis in ((True, 0), (True, 1), (False, 0)):
        if not labelled:  # the default, which gathers
            CATALOGUE["unit_rows"] = dataclasses.replace(CATALOGUE["unit_rows"], labels=None)
            distributed.sharding.planning.plan.cache_clear()
        x = shard_tensor(fc.asarray(X), mesh, [Shard(axis)])
        x.requires_grad = True
        results = step(x, leaf(GAIN))
        check(results)
        assert results[0].placements == (Shard(0) if labelled and axis == 0 else Replicate(),)
        assert x.grad.placements == (Shard(axis),)


if __name__ == "__main__":
    distributed.init("custom_cpu")
    with fc.fallback("error"):
        globals()[sys.argv[1]]()
