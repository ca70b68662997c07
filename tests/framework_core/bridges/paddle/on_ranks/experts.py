"""Paddle's mixture-of-experts layer, with two experts on each rank."""

import importlib

import numpy as np
from ranks import RANK, SIZE, STEPS, assert_follows, dist, equal, on_cpu, paddle, values
from training import WIDTH, linear

nn, moe = paddle.nn, importlib.import_module("paddle.incubate.distributed.models.moe")
utils = importlib.import_module("paddle.distributed.utils.moe_utils")
EACH, ROWS = 2, 12


def _experts(numbers):
    return nn.LayerList(
        nn.Sequential(linear(n, WIDTH, 16), nn.Tanh(), linear(n + 50, 16, WIDTH)) for n in numbers
    )


def _batch(step):
    x = values(step % 2, 1, ROWS, 3, WIDTH)[0]
    return x, np.sin(x[..., ::-1])


def _train(forward, parameters, share, synchronize=lambda: None):
    optimizer, losses = paddle.optimizer.Momentum(0.1, parameters=parameters), []
    for step in range(STEPS):
        x, target = (paddle.to_tensor(share(each).copy()) for each in _batch(step))
        x.stop_gradient = False
        loss = nn.functional.mse_loss(forward(x * 1), target)
        (loss * x.shape[0] / ROWS).backward()
        synchronize()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


def _expected():
    """Every expert on every token, weighted by the gate's two largest values."""
    experts, gate = _experts(range(EACH * SIZE)), linear(99, WIDTH, EACH * SIZE)

    def forward(x):
        scores = gate(x)
        chosen = (scores >= paddle.topk(scores, 2)[0][..., 1:]).astype("float32")
        return (paddle.stack([f(x) for f in experts], -1) * (scores * chosen).unsqueeze(-2)).sum(-1)

    return _train(forward, experts.parameters() + gate.parameters(), lambda x: x)


def _layer(gate):
    own = _experts(range(EACH * RANK, EACH * (RANK + 1)))
    layer = moe.MoELayer(WIDTH, own, gate, moe_group=dist.new_group(list(range(SIZE))))
    layer.gate.gate.set_state_dict(linear(99, WIDTH, EACH * SIZE).state_dict())
    return layer


def _trained(layer):
    def synchronize():
        for x in layer.gate.parameters():
            dist.all_reduce(x.grad)

    return _train(layer, layer.parameters(), lambda x: np.split(x, SIZE)[RANK], synchronize)


def mixture_of_experts():
    with on_cpu():
        expected = _expected()
    assert_follows(_trained(_layer({"type": "naive", "top_k": 2})), expected)


def gates_with_a_capacity():
    """They route at random, so there is no one loss to follow."""
    for gate in ({"type": "gshard", "top_k": 2}, {"type": "switch", "top_k": 1}):
        losses = _trained(_layer(gate))
        assert np.mean(losses[-4:]) < np.mean(losses[:4]), losses


def rows_reach_their_experts():
    """Some experts get none, and in the last round the last rank gets none at all."""
    group = dist.new_group(list(range(SIZE)))
    for seed in range(4):
        counts = np.random.default_rng(seed).integers(0, 3, (SIZE, SIZE, EACH))  # from, to, expert
        counts[:, -1] *= seed < 3
        rows = {
            (a, b, e): np.full((n, 2), 100 * a + 10 * b + e, "f4") + np.arange(n)[:, None] / 4
            for (a, b, e), n in np.ndenumerate(counts)
        }
        sent = np.concatenate([x for (a, _, _), x in rows.items() if a == RANK]).astype("f4")
        given = [paddle.to_tensor(x.flatten()) for x in (counts[RANK], counts[:, RANK])]
        x = paddle.to_tensor(sent, stop_gradient=False)
        received = utils.global_scatter(x, *given, group=group)
        (received * received / 2).sum().backward()
        equal(x.grad, sent)
        equal(
            received, np.concatenate([rows[a, RANK, e] for e in range(EACH) for a in range(SIZE)])
        )
        equal(utils.global_gather(received, *given, group=group), sent)


def routing():
    """Against loops over the tokens."""
    kernels = dist.models.moe.utils
    for seed in range(4):
        rng = np.random.default_rng(seed)
        chosen, room = rng.integers(-1, 6, (9, 2)), rng.integers(0, 4, 6)
        x, counts = paddle.to_tensor(chosen), np.bincount(chosen[chosen >= 0], minlength=6)
        equal(kernels._number_count(x, 6), counts)
        order = kernels._assign_pos(x, paddle.to_tensor(counts.cumsum())).numpy()
        assert sorted(order) == np.flatnonzero(chosen >= 0).tolist()
        assert chosen.flat[order].tolist() == sorted(chosen[chosen >= 0])

        left, pruned = room.copy(), chosen.copy()
        for at, expert in np.ndenumerate(chosen):
            left[expert] -= expert >= 0
            pruned[at] = expert if left[expert] >= 0 else -1
        equal(kernels._prune_gate_by_capacity(x, paddle.to_tensor(room), 3, 2), pruned)

        left, granted = room[:3].copy(), counts.copy()
        for at, wanted in enumerate(counts):
            granted[at] = min(wanted, left[at % 3])
            left[at % 3] -= granted[at]
        equal(kernels._limit_by_capacity(*map(paddle.to_tensor, (counts, room[:3])), 2), granted)

        weights, chances = rng.random((9, 2), "f4") / 2, rng.random(9, "f4")
        chosen[2 * weights[:, 1] < chances, 1] = -1
        equal(kernels._random_routing(x, *map(paddle.to_tensor, (weights, chances))), chosen)
