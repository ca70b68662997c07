"""What users do with tensors besides calling ops, on a mesh of one axis."""

import copy
import gc
import random as choices

import numpy as np
import pytest
from common import counted, noting, scattered
from support.gradients import leaf

import framework_core as fc
from framework_core import distributed, functional, nn, optim, random
from framework_core.autograd import AutogradError
from framework_core.distributed import (
    Mesh,
    Partial,
    Replicate,
    Shard,
    shard_module,
    shard_tensor,
)

VALUES = np.arange(35, dtype=np.float32).reshape(7, 5) % 11 - 4
equal = np.testing.assert_array_equal


def sharded(mesh, placement, values=VALUES):
    return shard_tensor(fc.asarray(values), mesh, [placement])


def check_each_change_of_placement_makes_its_one_collective(mesh):
    for source, target, expected in (
        (Shard(0), Replicate(), ["all_gather"]),
        (Shard(0), Shard(1), ["all_to_all"]),
        (Partial(), Replicate(), ["all_reduce"]),
        (Partial(), Shard(1), ["reduce_scatter"]),
        (Replicate(), Shard(1), []),
        (Replicate(), Partial(), []),
        (Shard(1), Shard(-1), []),
    ):
        x = sharded(mesh, source)
        with counted() as calls:
            shard_tensor(x, mesh, [target])
        assert [name for name, _ in calls] == expected * (mesh.shape != (1,)), (source, target)


def check_products_and_long_attention_match_plain_tensors(mesh):
    def attend(x):
        long = fc.tile(x[None], (1, 160, 1))
        return functional.attention(long, long, long, causal=True)

    for function in (lambda x: fc.prod(x, axis=0), lambda x: fc.cumulative_prod(x, axis=1), attend):
        plain = leaf(VALUES / 4, np.float32)
        fc.sum(expected := function(plain)).backward()
        for placement in (Shard(0), Shard(1)):
            x = sharded(mesh, placement, VALUES / 4)
            x.requires_grad = True
            fc.sum(result := function(x)).backward()
            np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
            np.testing.assert_allclose(x.grad.numpy(), plain.grad.numpy(), rtol=1e-3, atol=1e-3)


def check_local_work_stays_local(mesh):
    x, weights = sharded(mesh, Shard(0)), fc.asarray(VALUES.T)
    with counted() as calls:
        results = [
            fc.exp(x) + fc.asarray(VALUES),
            functional.softmax(x) @ weights,
            fc.concat([x, x * 2], axis=1),
            fc.zeros_like(x),
            fc.reshape(x.T[1:4].T, (7, 3, 1)),
            functional.dropout(x),
            fc.max(x, axis=1),
            copy.deepcopy(x),
        ]
        x[:, 1:3] *= 2
    assert calls == []
    assert {y.placements for y in (x, *results)} == {(Shard(0),)}


def check_terms_are_added_up_once(mesh):
    y = sharded(mesh, Shard(1)) @ sharded(mesh, Shard(0), VALUES.T)
    with counted() as calls:
        y = y + y
        assert y.placements == (Partial(),)
        equal((y * y.T).local().numpy(), (2 * VALUES @ VALUES.T) ** 2)
    assert len(calls) == (mesh.shape != (1,))


def check_one_rank_alone_can_read_a_loss(mesh):
    loss = fc.sum(sharded(mesh, Shard(0)))
    with counted() as calls:
        assert f"{loss:.1f}" == f"{VALUES.sum():.1f}"
    assert calls == []


def check_values_leave_as_a_plain_tensors_do(mesh):
    x = sharded(mesh, Shard(1))
    for values in (np.asarray(x), np.from_dlpack(x), x.tolist(), x.gather().numpy()):
        equal(values, VALUES)
    assert type(x.gather()) is fc.Tensor
    assert (x[6, 4].item(), len(x), 6.0 in x) == (VALUES[6, 4], 7, True)
    assert repr(x[:2, :]) == (
        "ShardedTensor([[-4., -3., -2., -1.,  0.],\n"
        "               [ 1.,  2.,  3.,  4.,  5.]], "
        f"dtype=float32, device='{x.device}', mesh={mesh}, placements=[Shard(1)])"
    )
    with pytest.raises(BufferError, match="gather"):
        np.asarray(x, copy=False)


def check_the_namespace_agrees_with_numpy(mesh):
    def assigned(xp, x):
        x = x * 1
        x[x > 3] = 0.5
        x[xp.asarray([4, 0]), 1:] = x[:2, :4]
        return x

    functions = (
        lambda xp, x: x[x > 0],
        lambda xp, x: x[xp.asarray([6, -1, 0]), xp.asarray([1, 2, 4])],
        lambda xp, x: xp.stack(xp.nonzero(x)),
        lambda xp, x: xp.roll(xp.flip(x), 2, axis=0),
        lambda xp, x: xp.tile(xp.tril(x), (2, 1)),
        lambda xp, x: xp.repeat(x, 2, axis=1),
        lambda xp, x: xp.var(x, axis=0),
        lambda xp, x: xp.argmax(x),
        lambda xp, x: xp.unique_values(x) if xp is fc else np.unique(x),
        lambda xp, x: xp.diff(x, axis=0),
        lambda xp, x: xp.tensordot(x, x, axes=2),
        lambda xp, x: xp.imag(xp.conj(x * (1 + 2j))),
        lambda xp, x: xp.full_like(x, 3, dtype=xp.int32),
        lambda xp, x: xp.sum(x[:0], axis=0) + x[3],
        lambda xp, x: xp.mean(xp.astype(xp.abs(x) * 8000, xp.float16)),
        assigned,
    )
    for number, function in enumerate(functions):
        for seed in range(3):
            x = scattered(choices.Random(seed + 3 * number), VALUES, mesh)
            with noting((number, x.placements)), fc.fallback("allow"):  # sorting, complex numbers
                np.testing.assert_allclose(function(fc, x).numpy(), function(np, VALUES), 1e-5)


def check_an_empty_tensor_can_be_sharded(mesh):
    x = sharded(mesh, Shard(1), VALUES[:0])
    assert (x.shape, x.placements, x.numpy().shape) == ((0, 5), (Shard(1),), (0, 5))
    assert "shape=(0, 5)" in repr(x)
    equal(
        (x.T @ shard_tensor(x, mesh, [Shard(0)]) + sharded(mesh, Shard(0))[0]).numpy()[2], VALUES[0]
    )


def check_a_plain_leaf_gets_a_plain_gradient(mesh):
    w = leaf(np.ones(5), np.float32)
    fc.sum((sharded(mesh, Shard(0)) * w).gather()).backward()
    fc.sum(sharded(mesh, Shard(0)) * w).backward()
    assert type(w.grad) is fc.Tensor
    equal(w.grad.numpy(), 2 * VALUES.sum(0))


def check_autograd_sees_a_write_to_what_it_saved(mesh):
    x = sharded(mesh, Shard(0))
    x.requires_grad = True
    y = fc.exp(x)
    loss = fc.sum(y)
    with fc.no_grad():
        y[0] = 0.0
    with pytest.raises(AutogradError, match="changed in place"):
        loss.backward()


def check_random_numbers_are_those_of_one_process(mesh):
    random.seed(distributed.rank())
    Mesh(mesh.shape)
    expected = functional.dropout(fc.asarray(VALUES), generator=random.Generator(0)).numpy()
    equal(functional.dropout(sharded(mesh, Shard(1))).numpy(), expected)


def check_tensors_of_different_meshes_mix(mesh):
    other = shard_tensor(fc.asarray(VALUES), Mesh([1, *mesh.shape]), [Partial(), Shard(1)])
    x = sharded(mesh, Shard(0))
    x += other
    equal((other * x).numpy(), 2 * VALUES**2)


def check_a_convolutional_network_trains_on_a_sharded_batch(mesh):
    images, histories = np.random.default_rng(0).standard_normal((5, 2, 6, 6), np.float32), []
    for is_sharded in (False, True):
        random.seed(distributed.rank() if is_sharded else 0)  # rank 0's weights are taken
        layers = (
            nn.Conv2d(2, 3, 3),
            nn.BatchNorm(3),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(12, 1),
        )
        model = nn.Sequential(*layers)
        if is_sharded:
            model = copy.deepcopy(shard_module(model, mesh, inputs={"": [Shard(0)]}))
            assert "inputs=[Shard(0)]" in repr(model)
        optimizer = optim.SGD(model.parameters(), 0.02, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            fc.mean(model(fc.asarray(images)) ** 2).backward()
            optimizer.step()
        histories.append(model.state_dict())
    for name, expected in histories[0].items():
        np.testing.assert_allclose(histories[1][name].numpy(), expected.numpy(), atol=1e-5)


def check_a_module_keeps_its_placements_in_another_dtype(mesh):
    layer = shard_module(nn.Linear(5, 6), mesh, {"weight": [Shard(0)]}).to(dtype=fc.float64)
    fc.sum(layer(fc.astype(fc.asarray(VALUES), fc.float64))).backward()
    assert layer.weight.placements == layer.weight.grad.placements == (Shard(0),)
    equal(layer.weight.grad.numpy(), np.tile(VALUES.sum(0), (6, 1)))


def check_a_rank_holds_only_its_share_and_frees_it(mesh):
    device = fc.asarray(0).device

    def used():
        gc.collect()
        fc.synchronize(device)
        return device.memory_stats().allocated

    before, size = used(), 12 << 16
    x = fc.exp(shard_tensor(fc.zeros(size, dtype=fc.float32), mesh, [Shard(0)]))
    assert 1 <= (used() - before) / (4 * size / mesh.shape[0]) <= 1.125
    del x
    assert used() == before


def behaviour(mesh):
    checks = [function for name, function in globals().items() if name.startswith("check_")]
    for check in checks:
        check(mesh)
    return len(checks)


JOBS = {"behaviour": behaviour}
