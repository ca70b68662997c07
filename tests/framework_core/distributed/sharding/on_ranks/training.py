"""The annotated transformer: its losses, its collectives and its checkpoints."""

import collections
import math
from pathlib import Path

import numpy as np
import pytest
from common import counted
from support import transformer
from support.transformer import BATCH, DROPOUT, HIDDEN, LENGTH, WIDTH

import framework_core as fc
from device_sdk.host import files
from framework_core import amp, distributed, io, optim, random
from framework_core.distributed import shard_tensor


def losses(mesh, steps):
    model, optimizer = transformer.build(mesh, DROPOUT)
    before = {name: x.placements for name, x in model.named_parameters().items()}
    result = transformer.train(model, optimizer, range(int(steps)))
    for name, x in model.named_parameters().items():
        state = optimizer.state_dict()[f"{name}.square"]
        assert x.placements == x.grad.placements == state.placements == before[name], name
    return result


def _pass(mesh, sequence, dropout):
    """The collectives of one block's forward pass, backward pass and update."""
    block = transformer.Block(dropout)
    between = transformer.shard_block(block, mesh, sequence=sequence)
    optimizer = optim.AdamW(block.parameters())
    x, seed = (shard_tensor(random.normal((BATCH, LENGTH, WIDTH)), mesh, between) for _ in "xg")
    x.requires_grad = True
    with counted() as forward:
        y = block(x)
    with counted() as backward:
        y.backward(seed)
    with counted() as update:
        optimizer.step()
    assert y.placements == x.grad.placements == tuple(between)
    assert block.mlp[0].weight.local().shape[0] <= math.ceil(HIDDEN / mesh.shape[-1])
    assert update == []
    return forward, backward, [x.local().size for x in block.parameters()]


def collectives(mesh):
    """Megatron's: two all-reduces each way, which sequence parallelism splits into halves."""
    ranks, has_batch_axis = mesh.shape[-1], len(mesh.shape) > 1
    rows = (
        len(np.array_split(range(BATCH), mesh.shape[0])[mesh.position[0]])
        if has_batch_axis
        else BATCH
    )
    shard = rows * math.ceil(LENGTH / ranks) * WIDTH
    halves = [("all_gather", shard), ("reduce_scatter", shard * ranks)] * 2
    wholes = [("all_reduce", rows * LENGTH * WIDTH)] * 2
    for sequence, dropout in ((True, 0.0), (True, DROPOUT), (False, 0.0)):
        forward, backward, sizes = _pass(mesh, sequence, dropout)
        expected = halves if sequence else wholes
        assert forward == expected, forward
        assert backward[: len(expected)] == expected, backward
        # Then each gradient is summed over the batch, and the norms' over the sequence.
        sums = sizes * has_batch_axis + [WIDTH] * 4 * sequence
        rest = collections.Counter(backward[len(expected) :])
        assert rest == collections.Counter(("all_reduce", size) for size in sums), rest
    return "ok"


def _half_losses(mesh, dtype):
    (model, optimizer), scaler = transformer.build(mesh), amp.LossScaler(2.0**20)
    history = []
    for step in range(6):
        optimizer.zero_grad()
        with amp.autocast(dtype):
            loss = transformer.loss_at(model, step)
        scaler.scale(loss).backward()
        history.append((loss.item(), scaler.step(optimizer)))
    return np.array(history)


def autocast(mesh):
    """The first steps overflow, and every rank skips them."""
    actual, expected = (_half_losses(each, fc.float16) for each in (mesh, None))
    assert set(actual[:, 1]) == {0, 1}, actual
    np.testing.assert_allclose(actual, expected, atol=0.02)
    return float(np.abs(actual - expected).max())


def save(mesh, path):
    model, optimizer = transformer.build(mesh, DROPOUT)
    transformer.train(model, optimizer, range(3))
    state, written, replacing = transformer.parts(model, optimizer), [], files.replacing
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "replacing", lambda path: written.append(path) or replacing(path))
        io.save(path, **state)
    assert Path(path).exists()
    assert len(written) == (distributed.rank() == 0)
    with pytest.raises(io.CheckpointError, match="cannot write"):
        io.save(Path(path) / "within a file", **state)
    return transformer.train(model, optimizer, range(3, 6))


def resume(mesh, path):
    model, optimizer = transformer.build(mesh, DROPOUT)
    before = [x.placements for x in model.parameters()]
    with counted() as calls:
        io.load(path, **transformer.parts(model, optimizer))
    assert (calls, [x.placements for x in model.parameters()]) == ([], before)
    return transformer.train(model, optimizer, range(3, 6))


JOBS = {job.__name__: job for job in (losses, collectives, autocast, save, resume)}
