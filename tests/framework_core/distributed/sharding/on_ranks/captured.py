"""Sharded tensors under `to_static`."""

import random
import types

import numpy as np
import pytest
from behaviour import VALUES, equal, sharded
from common import noting, random_placements, scattered
from properties import seeds
from support import transformer
from support.programs import Program

import framework_core as fc
from device_sdk import CaptureError
from framework_core.autograd import AutogradError
from framework_core.distributed import Partial, Replicate, Shard, shard_tensor


def captured_losses(mesh, steps):
    """With the whole step captured, and then with only the model."""
    step = fc.to_static(transformer.update)
    whole = transformer.train(
        *transformer.build(mesh, transformer.DROPOUT), range(int(steps)), step
    )
    assert step.trace_count == 1, step.trace_reason
    model, optimizer = transformer.build(mesh, transformer.DROPOUT)
    model = fc.to_static(model)
    losses = transformer.train(model, optimizer, range(int(steps)))
    assert model.trace_count == 1, model.trace_reason
    return whole, losses


def captured_programs(mesh, count):
    """Views and writes. The second call has other values, and the same placements."""
    for seed in seeds(count):
        program = Program(seed)
        static = fc.to_static(lambda pool, run=program.run: run(fc, pool))
        for call in range(2):
            arrays, rng = program.arrays(seed + call), random.Random(seed)
            pool = [
                scattered(rng, x, mesh) if rng.random() < 0.8 else fc.asarray(x) for x in arrays
            ]
            with noting(seed):
                actual = [*static(pool), *pool]
                for x, wanted in zip(actual, [*program.run(np, arrays), *arrays], strict=True):
                    np.testing.assert_allclose(x.numpy(), wanted, 1e-4, 1e-4)
    return len(seeds(count))


def captured_gradients(mesh, count):
    """Any placements, and any choice of the results. The slope of the roots is infinite at 0."""
    for seed in seeds(count):
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        shapes = (3, 5), (5, 4), (3, 4), (3, 5)
        of_x, of_w, of_y, of_roots = (random_placements(rng, n, mesh.shape) for n in shapes)

        @fc.to_static
        def both(x, w, of_y=of_y, of_roots=of_roots):
            return shard_tensor(x @ w, mesh, of_y), shard_tensor(fc.sqrt(x), mesh, of_roots)

        for uses_roots in (False, True):
            a, b = (numbers.integers(uses_roots, 3, n).astype(np.float32) for n in shapes[:2])
            leaf, w = fc.asarray(a), shard_tensor(fc.asarray(b), mesh, of_w)
            leaf.requires_grad = w.requires_grad = True
            with noting(seed):
                y, roots = both(shard_tensor(leaf, mesh, of_x), w)
                (fc.sum(y * y) + (fc.sum(roots) if uses_roots else 0)).backward()
                slopes = 0.5 / np.sqrt(a) if uses_roots else 0
                np.testing.assert_allclose(leaf.grad.numpy(), 2 * a @ b @ b.T + slopes, 1e-5)
                np.testing.assert_allclose(w.grad.numpy(), 2 * a.T @ a @ b, 1e-5)
        assert both.trace_count == 1, both.trace_reason
    return len(seeds(count))


def check_placements_are_part_of_the_signature(mesh):
    double = fc.to_static(lambda x: x + x)
    for placement in [Shard(0), Shard(1), Partial(), Replicate()] * 2:
        y = double(sharded(mesh, placement))
        assert y.placements == (placement,)
        equal(y.numpy(), 2 * VALUES)
    assert double.trace_count == 4


def check_results_share_memory_as_they_do_eagerly(mesh):
    state = sharded(mesh, Shard(0))
    function = fc.to_static(lambda x: (x.T, state[1:], y := x + 1, y[:, 1:]))
    for value in (5, 6):
        x = sharded(mesh, Shard(1))
        of_argument, of_state, y, of_y = function(x)
        of_argument[...] = of_state[...] = of_y[...] = value
        assert (x.numpy() == value).all()
        assert (state.numpy()[1:] == value).all()
        equal(y.numpy(), np.where(np.arange(5), value, VALUES + 1))


def check_a_partial_sum_in_the_state_may_be_added_up_between_calls(mesh):
    total = sharded(mesh, Partial())
    add = fc.to_static(lambda x: fc.abs(total.__iadd__(x)))
    for count in range(2, 6):
        equal(add(fc.asarray(VALUES)).numpy(), count * abs(VALUES))
        if count == 3:
            fc.abs(total)
    assert (total.placements, add.trace_count) == ((Replicate(),), 2)


def check_a_refused_call_leaves_its_state_whole(mesh):
    total = sharded(mesh, Partial())
    with pytest.raises(CaptureError, match="not known while"):
        fc.to_static(lambda: fc.abs(total).numpy())()
    equal(total.numpy(), VALUES)


def check_a_tensor_that_is_kept_has_values_and_gradients(mesh):
    kept, x = types.SimpleNamespace(), sharded(mesh, Shard(0))
    x.requires_grad = True

    @fc.to_static
    def keep(x):
        kept.square = x * x
        kept.row = kept.square[1]

    for count in (1, 2):
        keep(x)
        equal(kept.row.numpy(), VALUES[1] ** 2)
        fc.sum(kept.square).backward()
        equal(x.grad.numpy(), 2 * count * VALUES)


def check_gradients_accumulate_in_a_captured_pass(mesh):
    x = sharded(mesh, Shard(1))
    x.requires_grad = True
    step = fc.to_static(lambda scale: fc.sum(x * scale).backward())
    for count in range(1, 5):
        step(fc.asarray(VALUES))
        assert x.grad.placements == (Shard(1),)
        equal(x.grad.numpy(), count * VALUES)
    assert step.trace_count == 2


def check_autograd_sees_a_replays_write(mesh):
    x, factor = sharded(mesh, Shard(0)), sharded(mesh, Shard(0))
    x.requires_grad = True
    change = fc.to_static(lambda: factor.__iadd__(1))
    change()
    loss = fc.sum(x * factor)
    change()
    with pytest.raises(AutogradError, match="changed in place"):
        loss.backward()


def check_each_length_is_traced_by_itself(mesh):
    weight = sharded(mesh, Shard(1))
    weight.requires_grad = True

    def product(x):
        return shard_tensor(x, mesh, [Shard(0)]) * weight[: x.shape[0]] + x / x.shape[0]

    product = fc.to_static(product, dynamic_axes={"x": [0]})
    for length in (3, 5, 3):
        x = fc.asarray(part := VALUES[:length])
        x.requires_grad = True
        y = product(x)
        fc.sum(y).backward()
        np.testing.assert_allclose(y.numpy(), part * part + part / length, 1e-6)
        np.testing.assert_allclose(x.grad.numpy(), part + 1 / length, 1e-6)
    assert product.trace_count == 2


def capture(mesh):
    checks = [function for name, function in globals().items() if name.startswith("check_")]
    for check in checks:
        check(mesh)
    return len(checks)


JOBS = {x.__name__: x for x in (captured_losses, captured_programs, captured_gradients, capture)}
