"""Run on every rank: `replicas.py DEVICE FOLDER SCENARIO...`. Rank 0 names those that passed."""

import copy
import gc
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import framework_core as fc
from device_sdk import CaptureError, DTypeError, InvalidArgumentError, profiler
from framework_core import amp, distributed, functional, graph, io, nn, optim, quantization, random
from framework_core.autograd.graph import Edge, Node
from framework_core.data import DataLoader
from framework_core.distributed.data_parallel import DataParallel

DEVICE, FOLDER = distributed.init(sys.argv[1], timeout=120), Path(sys.argv[2])
RANK, SIZE = distributed.rank(), distributed.world_size()
MEAN = (SIZE + 1) / 2  # of rank + 1

POINTS = np.random.default_rng(0).standard_normal((96, 6), np.float32)
LABELS = (POINTS[:, 0] > 0) + 2 * (POINTS[:, 1] + POINTS[:, 2] > 0)


def network(seed):
    random.seed(seed)
    return nn.Sequential(
        nn.Linear(6, 24),
        nn.Tanh(),
        nn.Linear(24, 24),
        nn.LayerNorm(24),
        nn.ReLU(),
        nn.Linear(24, 4),
    )


def loader(ranks=1, rank=0):
    samples = list(zip(POINTS, LABELS.tolist(), strict=True))
    return DataLoader(samples, 24 // ranks, shuffle=True, seed=5, rank=rank, world_size=ranks)


def plain_step(model, optimizer, x, labels):
    loss = functional.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    return loss


def losses_of(model, batches, step=plain_step, epochs=5):
    optimizer, losses = optim.SGD(model.named_parameters(), 0.1, momentum=0.9), []
    for _ in range(epochs):
        for x, labels in batches:
            optimizer.zero_grad()
            losses.append(step(model, optimizer, x, labels).item())
    return np.array(losses)


def everywhere(values, group=None):
    return distributed.all_gather(fc.asarray(values), group=group).numpy()


def assert_replicated(model, group=None):
    for name, x in model.state_dict().items():
        copies = everywhere(x, group)
        assert (copies == copies[0]).all(), name


def follows_one_process(model, step=plain_step, epochs=2):
    expected = losses_of(network(0), loader(), epochs=epochs)
    own = losses_of(model, loader(SIZE, RANK), step, epochs)
    np.testing.assert_allclose(everywhere(own.astype(np.float32)).mean(0), expected, 0, 1e-4)
    assert_replicated(model)
    assert np.abs(own - expected).max() > 1e-2  # this rank did see other data
    return expected


class Weights(nn.Module):
    def __init__(self, **dtypes):
        for name, dtype in dtypes.items():
            setattr(self, name, x := fc.ones((3,), dtype=dtype))
            x.requires_grad = True


def loss_on(*parameters, factor=RANK + 1.0):
    """Its gradient is `factor`, once for each time that a parameter is given."""
    return sum(fc.sum(fc.astype(x, fc.float32) * factor) for x in parameters)


def assert_grad(x, value, tolerance=1e-6):
    assert x.grad.dtype == x.dtype
    np.testing.assert_allclose(x.grad.numpy().astype(float), np.full(x.shape, value), tolerance)


def training():
    expected = follows_one_process(DataParallel(network(RANK), bucket_bytes=512), epochs=5)
    assert expected[-1] < expected[0] / 2


def accumulation():
    def step(model, optimizer, x, labels):
        def part(rows):
            loss = functional.cross_entropy(model(x[rows]), labels[rows]) / 2
            loss.backward()
            return loss

        with model.accumulating():
            first = part(slice(0, None, 2))
        second = part(slice(1, None, 2))
        optimizer.step()
        return first + second

    follows_one_process(DataParallel(network(RANK)), step)
    model = DataParallel(plain := Weights(a=fc.float32, b=fc.float32))
    with model.accumulating():
        for _ in range(RANK + 1):  # unequal counts would hang, if these communicated
            loss_on(plain.a, factor=1.0).backward()
    assert_grad(plain.a, RANK + 1)
    loss_on(plain.b).backward()
    assert_grad(plain.a, MEAN)
    loss_on(plain.b).backward()
    assert_grad(plain.a, MEAN)
    assert_grad(plain.b, 2 * MEAN)


def unused_and_shared():
    plain = Weights(**dict.fromkeys(("twice", "by_one", "by_none", "sliced"), fc.float32))
    plain.alias, plain.empty = plain.twice, fc.ones((0, 2))
    plain.empty.requires_grad = True
    model, outside = DataParallel(plain, bucket_bytes=1), Weights(x=fc.float32).x
    for user in (SIZE - 1, 0):
        optim.SGD(model.parameters(), 0.1).zero_grad()
        used = [plain.twice, plain.sliced[1:], plain.sliced[:1], plain.empty, plain.alias]
        used = used[:: -1 if RANK % 2 else 1] + [plain.by_one] * (user == RANK)
        outside.grad = None
        loss_on(*used, outside).backward()
        assert_grad(plain.twice, 2 * MEAN)
        assert_grad(plain.sliced, MEAN)
        assert_grad(plain.by_one, (user + 1) / SIZE)
        assert_grad(outside, RANK + 1)
        assert plain.by_none.grad is None


def mixed_dtypes():
    plain = Weights(a=fc.float16, b=fc.float32, c=fc.bfloat16, d=fc.float16, e=fc.float64)
    model = DataParallel(plain)
    (loss_on(plain.a, plain.b, plain.c, plain.e) + loss_on(plain.d, factor=60000.0)).backward()
    for x, tolerance in zip(model.parameters(), (2e-3, 1e-6, 2e-2, None, 1e-12), strict=True):
        assert_grad(x, MEAN if tolerance else 60000, tolerance or 2e-3)


def loss_scaling():
    """One rank's overflow makes every rank skip the step."""
    model = DataParallel(plain := Weights(a=fc.float16))
    optimizer, scaler = optim.SGD(model.parameters(), 0.25), amp.LossScaler(1024)
    for factor, stepped in ((1000.0 if RANK == 1 else 1.0, False), (RANK + 1.0, True)):
        optimizer.zero_grad()
        with amp.autocast():
            scaler.scale(loss_on(plain.a, factor=factor)).backward()
        assert (scaler.step(optimizer), scaler.factor) == (stepped, 512)
    np.testing.assert_allclose(plain.a.numpy(), 1 - MEAN / 4, atol=2e-3)


def sub_group():
    group = distributed.new_group([SIZE - 1, 0])
    plain = Weights(a=fc.float32)
    plain.buffer = fc.asarray([RANK])
    if group.rank < 0:
        with pytest.raises(InvalidArgumentError):
            DataParallel(plain, group=group)
        return
    model = DataParallel(plain, group=group)
    assert model.module.buffer.tolist() == [group.ranks[0]]
    loss_on(plain.a).backward()
    assert_grad(plain.a, MEAN)


def checkpoints():
    plain = nn.Sequential(network(RANK), nn.BatchNorm(4))
    plain(fc.asarray(POINTS + RANK))
    model, fresh = DataParallel(plain), nn.Sequential(network(9), nn.BatchNorm(4))
    assert_replicated(model)
    assert list(model.named_parameters()) == list(fresh.named_parameters())
    assert list(nn.Sequential(model).state_dict()) == list(nn.Sequential(fresh).state_dict())
    io.save(path := FOLDER / f"model{RANK}.safetensors", model=model)
    io.load(path, model=fresh)
    x = fc.asarray(POINTS)
    np.testing.assert_array_equal(fresh.eval()(x).numpy(), model.eval()(x).numpy())
    assert not plain.training


def changing_parameters():
    model = DataParallel(plain := Weights(a=fc.float32, b=fc.float32))
    plain.b.requires_grad = False
    loss_on(plain.a, plain.b).backward()
    plain.b.requires_grad = True
    twin = copy.deepcopy(model.to(dtype=fc.float64))
    for each in (plain, twin.module):
        loss_on(each.b).backward()
        assert_grad(each.b, MEAN)
    del model
    loss_on(plain.a).backward()
    assert_grad(plain.a, RANK + 1)


def quantization_aware():
    wrapped = DataParallel(network(RANK))
    for wrong in (wrapped, fc.to_static(wrapped), nn.Sequential(wrapped)):
        with pytest.raises(DTypeError, match="would not average"):
            quantization.prepare(wrong)
    model = DataParallel(quantization.prepare(wrapped.module))
    losses_of(model, loader(SIZE, RANK), epochs=1)
    for name, x in model.named_parameters().items():
        copies = everywhere(x.detach())
        assert (copies == copies[0]).all(), name
    assert (model.parameters()[0].numpy() != wrapped.parameters()[0].numpy()).any()


def captured():
    follows_one_process(DataParallel(fc.to_static(network(RANK))))
    follows_one_process(static := fc.to_static(DataParallel(network(RANK))))
    assert static.trace_count == 1
    model = DataParallel(network(RANK))

    @fc.to_static
    def gradients(x, labels):
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        return loss

    update = fc.to_static(lambda optimizer: optimizer.step())

    def step(model, optimizer, x, labels):
        with model.accumulating():
            loss = gradients(x, labels)
        model.average_gradients()
        update(optimizer)
        return loss

    follows_one_process(model, step)
    assert (gradients.trace_count, update.trace_count) == (1, 1)


def _whole_step(model, optimizer, x, labels):
    optimizer.zero_grad()
    return plain_step(model, optimizer, x, labels)


def _in_halves(model, optimizer, x, labels):
    optimizer.zero_grad()
    half = x.shape[0] // 2
    with model.accumulating():
        first = functional.cross_entropy(model(x[:half]), labels[:half]) / 2
        first.backward()
    second = functional.cross_entropy(model(x[half:]), labels[half:]) / 2
    second.backward()
    optimizer.step()
    return first + second


def captured_step():
    """Twenty steps, from one trace. Small buckets start while the backward pass goes on."""
    for function, axes in ((_whole_step, None), (_in_halves, None), (_whole_step, {"x": [0]})):
        step = fc.to_static(function, dynamic_axes=axes and {"x": {0: "n"}, "labels": {0: "n"}})
        model = DataParallel(network(RANK), bucket_bytes=1024)
        gc.collect()  # an earlier replica that ends meanwhile would cost a trace
        follows_one_process(model, step, epochs=5)
        assert step.trace_count == 1, step.trace_reason
    optimizer = optim.SGD(model.parameters(), 0.1)
    given = model, optimizer, *next(iter(loader(SIZE, RANK)))
    names = [op.name for op in fc.to_static(_whole_step).graph(*given)]
    assert names.count("collective.start_all_reduce") == names.count("collective.wait") > 1
    between = names[names.index("collective.start_all_reduce") : names.index("collective.wait")]
    assert {"dsdk.matmul", "dsdk.linear"} & set(between), between


def captured_with_unused_parameters():
    model = DataParallel(Weights(a=fc.float32, b=fc.float32))
    a, b = model.parameters()

    @fc.to_static
    def step(uses_both):
        a.grad = b.grad = None
        (loss_on(a, b) if uses_both else loss_on(a)).backward()

    for _ in range(2):
        step(False)
        assert_grad(a, MEAN)
        assert b.grad is None
    assert step.trace_count == 1, step.trace_reason
    if RANK:
        with pytest.raises(CaptureError, match="another rank has one"):
            step(False)
    else:
        step(True)
        assert_grad(b, 1 / SIZE)


def unlike_models():
    with pytest.raises(InvalidArgumentError, match="ranks 0 and 1 have different models"):
        DataParallel(nn.Linear(2, 6) if RANK else nn.Linear(3, 4))
    plain = Weights(a=fc.float32)
    plain.table = fc.asarray([float(RANK > 0)])
    graph.freeze(plain.table)
    if RANK:
        with pytest.raises(InvalidArgumentError, match="table is frozen"):
            DataParallel(plain)
    else:
        DataParallel(plain)


class Visit(Node):
    """Calls `action` when the backward pass comes by."""

    def __init__(self, x, result, action):
        super().__init__("visit", result)
        self.edge, self.action = Edge.of(x, "visit"), action

    def backward(self, gradient, retain):
        self.action()
        return [(self.edge, gradient)]

    def targets(self):
        return [self.edge.target]


def visited(x, action):
    result = x.detach() * 1.0
    result._tracker = Visit(x, result, action)
    return result


def failing_pass():
    """Buckets that have started change no gradient, and the ranks go on."""
    model = DataParallel(plain := Weights(a=fc.float32, b=fc.float32), bucket_bytes=1)
    with pytest.raises(ZeroDivisionError):
        loss_on(visited(plain.a, lambda: 1 / 0), plain.b).backward()
    assert [x.grad for x in model.parameters()] == [None, None]
    loss_on(plain.a, plain.b).backward()
    assert_grad(plain.b, MEAN)


def overlap():
    """The other ranks hold back until rank 0's device is through its backward pass.

    So rank 0's first all-reduce is open for all that time, unless it holds the pass up.
    """
    model, x = DataParallel(network(RANK), bucket_bytes=512), fc.asarray(POINTS)
    x.requires_grad = True
    fc.sum(model(x)).backward()
    signal, stream = FOLDER / "through", DEVICE.current_stream()

    def pause():
        stream.synchronize()
        time.sleep(0.3)

    def through():
        with profiler.annotate("through"):
            stream.synchronize()
        signal.touch()

    head, tail = model.module[:2], model.module[2:]
    if RANK:
        while not signal.exists():
            time.sleep(0.01)
        fc.sum(model(x)).backward()
        return
    loss = fc.sum(tail(visited(head(visited(x, through)), pause)))
    with profiler.profile() as profile:
        loss.backward()
        DEVICE.synchronize()
    events = sorted(profile.events, key=lambda event: event.start)
    first = next(e for e in events if e.name == "all_reduce" and e.kind in ("collective", "range"))
    end = next(e for e in events if e.name == "through").end
    products = [e for e in events if e.kind == "kernel" and e.name in ("matmul", "linear")]
    within = [e for e in products if first.start < e.start and e.end < first.end]
    assert first.start < end < first.end, (first, end)
    assert len(within) >= 2, (first, products)  # the first layer's, at least
    assert first.kind == "range" or first.stream not in {e.stream for e in products}


with fc.fallback("error"):
    for scenario in sys.argv[3:]:
        globals()[scenario]()
        distributed.barrier()
        if RANK == 0:
            print(scenario, flush=True)
