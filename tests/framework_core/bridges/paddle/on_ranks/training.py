"""Each form of parallelism follows the loss of plain layers on Paddle's CPU."""

import functools

import numpy as np
from ranks import RANK, SIZE, STEPS, assert_follows, dist, on_cpu, paddle, values

nn, fleet = paddle.nn, dist.fleet
parallel = fleet.meta_parallel
BATCH, LENGTH, WORDS, WIDTH, HIDDEN, BLOCKS = 12, 4, 12, 8, 24, 4


def part(array, axis, group):
    return array if group is None else np.split(array, group.nranks, axis)[group.rank].copy()


def linear(seed, rows, columns, group=None, axis=None):
    """With the same weights however it is split."""
    weight, bias = values(seed, rows, columns), values(seed, columns)
    if group is None:
        layer = nn.Linear(rows, columns)
    elif axis == 0:
        layer = parallel.RowParallelLinear(rows, columns, input_is_parallel=True)
    else:
        layer = parallel.ColumnParallelLinear(rows, columns, has_bias=True, gather_output=False)
    layer.weight.set_value(part(weight, axis, group))
    layer.bias.set_value(part(bias, 0, group if axis else None))
    return layer


def embedding(group=None):
    layer = (parallel.VocabParallelEmbedding if group else nn.Embedding)(WORDS, WIDTH)
    layer.weight.set_value(part(values(0, WORDS, WIDTH), 0, group))
    return layer


class Block(nn.Layer):
    def __init__(self, seed, group=None):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = linear(seed, WIDTH, HIDDEN, group, 1)
        self.down = linear(seed + 10, HIDDEN, WIDTH, group, 0)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def layers(group=None):
    blocks = (Block(seed, group) for seed in range(1, BLOCKS + 1))
    return [embedding(group), *blocks, linear(20, WIDTH, WORDS, group, 1)]


def batch_at(step, group=None):
    first = np.random.default_rng(step).integers(0, WORDS, (BATCH, 1))
    words = part((first + 5 * np.arange(LENGTH + 1)) % WORDS, 0, group)
    return paddle.to_tensor(words[:, :-1]), paddle.to_tensor(words[:, 1:])


def criterion(group=None):
    if group is None:
        return nn.CrossEntropyLoss()
    split = parallel.ParallelCrossEntropy()
    return lambda logits, labels: split(logits, labels.unsqueeze(-1)).mean()


def optimizer_of(model):
    """Momentum and clipping both show a gradient of the wrong size, which Adam would hide."""
    clip = nn.ClipGradByGlobalNorm(1.5)
    return paddle.optimizer.Momentum(0.05, parameters=model.parameters(), grad_clip=clip)


def _adam(model):
    """`shard_optimizer` takes no Momentum. With this epsilon, the size of a gradient shows."""
    return paddle.optimizer.AdamW(0.05, epsilon=0.01, parameters=model.parameters())


def train(model, optimizer, batches=batch_at, loss_of=None):
    losses = []
    for step in range(STEPS):
        words, labels = batches(step)
        loss = (loss_of or criterion())(model(words), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


@functools.cache
def expected(optimizer_of=optimizer_of):
    with on_cpu():
        model = nn.Sequential(*layers())
        return np.array(train(model, optimizer_of(model)))


def own_share(step):
    return batch_at(step, dist.get_group())


def data_parallel():
    model = paddle.DataParallel(nn.Sequential(*layers()))
    assert_follows(train(model, optimizer_of(model), own_share), expected())


def data_parallel_to_static():
    model = paddle.DataParallel(paddle.jit.to_static(nn.Sequential(*layers()), full_graph=True))
    assert_follows(train(model, optimizer_of(model), own_share), expected())


def _group_sharded(level):
    model = nn.Sequential(*layers())
    model, optimizer, _ = dist.sharding.group_sharded_parallel(
        model, optimizer_of(model), level, segment_size=32
    )
    assert_follows(train(model, optimizer, own_share), expected())


sharding_stage2 = functools.partial(_group_sharded, "os_g")
sharding_stage3 = functools.partial(_group_sharded, "p_g_os")


def hybrid_groups(data=1, tensor=1, pipeline=1, sharding=1):
    fleet.base.topology._HYBRID_PARALLEL_GROUP = None  # so that one launch can try several
    strategy = fleet.DistributedStrategy()
    degrees = {"dp": data, "mp": tensor, "pp": pipeline, "sharding": sharding}
    strategy.hybrid_configs = {f"{name}_degree": n for name, n in degrees.items()}
    strategy.pipeline_configs = {"accumulate_steps": 6 // data, "micro_batch_size": 2}
    fleet.init(is_collective=True, strategy=strategy)
    tracker = parallel.get_rng_state_tracker()
    tracker.reset()
    tracker.add("model_parallel_rng", 1 + RANK)
    return fleet.get_hybrid_communicate_group()


def _fleet(data=1, tensor=1, pipeline=1, sharding=1):
    groups = hybrid_groups(data, tensor, pipeline, sharding)
    split = groups.get_model_parallel_group() if tensor > 1 else None
    replicas = (
        groups.get_sharding_parallel_group() if sharding > 1 else groups.get_data_parallel_group()
    )
    batches = functools.partial(batch_at, group=replicas if replicas.nranks > 1 else None)
    if pipeline > 1:
        plain = parallel.PipelineLayer(
            layers(split), topology=groups.topology(), loss_fn=criterion(split)
        )
    else:
        plain = nn.Sequential(*layers(split))
    optimizer = fleet.distributed_optimizer(optimizer_of(plain))
    model = fleet.distributed_model(plain)
    if pipeline > 1:
        losses = [model.train_batch(list(batches(n)), optimizer).item() for n in range(STEPS)]
    else:
        losses = train(model, optimizer, batches, criterion(split))
    assert_follows(losses, expected())


tensor_parallel = functools.partial(_fleet, tensor=SIZE)
pipeline_parallel = functools.partial(_fleet, pipeline=SIZE)
sharding_stage1 = functools.partial(_fleet, sharding=SIZE)
tensor_and_pipeline = functools.partial(_fleet, tensor=2, pipeline=2)
data_and_pipeline = functools.partial(_fleet, data=2, pipeline=2)
data_and_tensor = functools.partial(_fleet, data=2, tensor=2)


def split_layers():
    """One that gathers its result, and the loss with ignored labels and in halves."""
    group = hybrid_groups(tensor=SIZE).get_model_parallel_group()
    labels = np.array([[0], [WORDS - 1], [-100], [5]])

    def outcome(group, dtype):
        first, last = (linear(n, WORDS, WORDS, group, 1) for n in (1, 2))
        first.gather_output = True
        x = paddle.to_tensor(values(0, 4, WORDS), stop_gradient=False)
        logits = 30 * last(first(x))
        if group is None:
            loss = nn.functional.cross_entropy(logits, paddle.to_tensor(labels), reduction="none")
        else:
            loss = parallel.ParallelCrossEntropy()(logits.astype(dtype), paddle.to_tensor(labels))
        loss.astype("float32").sum().backward()
        return np.concatenate([loss.astype("float32").numpy(), x.grad.numpy()], 1)

    with on_cpu():
        wanted = outcome(None, "float32")
    for dtype, tolerance in (("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 5e-2)):
        np.testing.assert_allclose(outcome(group, dtype), wanted, 0, tolerance * abs(wanted).max())


def tensor_parallel_to_static():
    group = hybrid_groups(tensor=SIZE).get_model_parallel_group()

    def traced(full_graph):
        model = nn.Sequential(*layers(group))
        model[-1].gather_output = True
        return paddle.jit.to_static(model, full_graph=full_graph)

    with np.testing.assert_raises_regex(Exception, "cannot train fleet's tensor-parallel"):
        traced(True)(batch_at(0)[0])
    model = traced(False)
    assert_follows(train(model, fleet.distributed_optimizer(optimizer_of(model))), expected())


def collectives_in_a_program():
    group = hybrid_groups(tensor=SIZE).get_model_parallel_group()
    model = nn.Sequential(*layers(group))
    model[-1].gather_output = True

    @paddle.jit.to_static(full_graph=True)
    def forward(words):
        logits = model(words)
        halves = (logits + RANK).astype("bfloat16")
        dist.all_reduce(halves, dist.ReduceOp.MAX)
        return logits, halves.astype("float32")

    for step in range(2):
        with on_cpu():
            wanted = nn.Sequential(*layers())(batch_at(step)[0]).numpy()
        with paddle.no_grad():
            logits, largest = forward(batch_at(step)[0])
        np.testing.assert_allclose(logits.numpy(), wanted, 0, 1e-4)
        np.testing.assert_allclose(largest.numpy(), wanted + SIZE - 1, 1e-2, 1e-4)


def _sharded(layer, mesh, placements):
    for name, x in list(layer.named_parameters(include_sublayers=False)):
        setattr(
            layer,
            name,
            dist.shard_tensor(x, mesh, placements.get(name) or [dist.Replicate()] * mesh.ndim),
        )


def _annotated():
    """Tensor parallelism along the mesh's last axis, and with four ranks data parallelism too."""
    shape = [2, 2] if SIZE == 4 else [SIZE]
    mesh = dist.ProcessMesh(np.arange(SIZE).reshape(shape), dim_names=["dp", "mp"][-len(shape) :])
    others, model = [dist.Replicate()] * (len(shape) - 1), nn.Sequential(*layers())
    for name, layer in model.named_sublayers():
        axes = {"up": {"weight": 1, "bias": 0}, "down": {"weight": 0}}.get(name.split(".")[-1], {})
        _sharded(layer, mesh, {key: [*others, dist.Shard(axis)] for key, axis in axes.items()})
    assert model[1].up.weight._local_shape == [WIDTH, HIDDEN // shape[-1]]
    rows = [*[dist.Shard(0)] * len(others), dist.Replicate()]
    return model, lambda step: [dist.shard_tensor(x, mesh, rows) for x in batch_at(step)]


def _whole_loss(logits, labels):
    mesh = logits.process_mesh
    return dist.reshard(criterion()(logits, labels), mesh, [dist.Replicate()] * mesh.ndim)


def shard_tensor():
    model, batches = _annotated()
    losses = train(model, dist.shard_optimizer(_adam(model)), batches, _whole_loss)
    assert_follows(losses, expected(_adam))
    dist.save_state_dict(model.state_dict(), "checkpoint")
    dist.barrier()
    fresh = _annotated()[0]
    np.testing.assert_array_equal(fresh[1].up.weight.numpy(), values(1, WIDTH, HIDDEN))
    dist.load_state_dict(fresh.state_dict(), "checkpoint")
    np.testing.assert_array_equal(fresh[1].up.weight.numpy(), model[1].up.weight.numpy())


def _as_a_program(model, optimizer, batches):
    inputs = [
        [dist.auto_parallel.static.dist_input_spec.DistributedInputSpec.from_dtensor(x, name)]
        for x, name in zip(batches(0), ("words", "labels"), strict=True)
    ]
    program = dist.to_static(model, None, criterion(), optimizer, input_spec=inputs)
    program.train()
    assert_follows([float(program(*batches(n))) for n in range(STEPS)], expected(_adam))


def shard_tensor_to_static():
    model, batches = _annotated()
    _as_a_program(model, _adam(model), batches)


def sharded_optimizer_to_static():
    mesh, model = dist.ProcessMesh(list(range(SIZE)), dim_names=["dp"]), nn.Sequential(*layers())
    for layer in model.sublayers():
        _sharded(layer, mesh, {})
    optimizer = dist.shard_optimizer(_adam(model), dist.ShardingStage1("dp", mesh))
    _as_a_program(
        model,
        optimizer,
        lambda n: [dist.shard_tensor(x, mesh, [dist.Shard(0)]) for x in batch_at(n)],
    )


def shard_tensor_in_stages():
    """The later layers are on another mesh, to which `reshard` moves the activations."""
    meshes = [dist.ProcessMesh(x.tolist(), dim_names=["mp"]) for x in np.split(np.arange(SIZE), 2)]
    model = nn.Sequential(*layers())
    for name, layer in model.named_sublayers():
        _sharded(layer, meshes[int(name[0]) >= 3], {})

    def forward(words):
        x = dist.reshard(model[:3](words), meshes[1], [dist.Replicate()])
        return model[3:](x)

    optimizer, losses = dist.shard_optimizer(_adam(model)), []
    for step in range(STEPS):
        pairs = zip(batch_at(step), meshes, strict=True)
        words, labels = (dist.shard_tensor(x, mesh, [dist.Replicate()]) for x, mesh in pairs)
        loss = criterion()(forward(words), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item() if RANK in meshes[1].process_ids else 0.0)
    assert_follows(2 * np.array(losses), expected(_adam))
