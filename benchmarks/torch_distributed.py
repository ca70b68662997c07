"""torch.distributed on custom_cpu against PyTorch's CPU with gloo, between two ranks that divide
the cores. Each call is timed to its completion, on rank 0's clock."""

import copy
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
from harness import THREADS, race, report
from torch import nn

RANKS, ROUNDS = 2, 7
LARGE_BYTES = 64 << 20


def all_reduce(places):
    own = torch.full([LARGE_BYTES // 4], dist.get_rank() + 1.0)
    tensors = {name: own.to(device, copy=True) for name, (device, _) in places.items()}

    def summing(name):
        return lambda: (
            dist.all_reduce(tensors[name], group=places[name][1]),
            tensors[name][0].item(),
        )

    timings = race({name: summing(name) for name in places}, calls=3, rounds=ROUNDS)
    for x in tensors.values():
        assert (x.cpu() == 3 * 2.0 ** (4 * ROUNDS - 1)).all()
    return timings


def ddp(places, model, x, y):
    losses = {name: [] for name in places}

    def training(name):
        device, group = places[name]
        replica = nn.parallel.DistributedDataParallel(
            copy.deepcopy(model).to(device), process_group=group
        )
        optimizer = torch.optim.AdamW(replica.parameters(), lr=1e-4)
        inputs, targets = x.to(device), y.to(device)
        last = [*replica.parameters()][-1]

        def step():
            loss = nn.functional.cross_entropy(replica(inputs).flatten(0, -2), targets.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[name].append(loss.item())
            last.detach()[0].item()  # which the optimiser writes last

        for _ in range(9):  # DDP reorders its buckets, and the bridge records calls that repeat
            step()
        return step

    timings = race({name: training(name) for name in places}, calls=2, rounds=ROUNDS)
    torch.testing.assert_close(*losses.values(), atol=2e-3, rtol=0)
    return timings


def transformer():
    def layer():
        return nn.TransformerEncoderLayer(384, 12, 1536, 0.0, "gelu", batch_first=True)

    model = nn.Sequential(nn.Embedding(1000, 384), layer(), layer(), nn.Linear(384, 1000))
    return model, *torch.randint(1000, (2, 8, 64))


def perceptron():
    hidden = (nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(4))
    model = nn.Sequential(*hidden, nn.Linear(1024, 10))
    return model, torch.randn(128, 1024), torch.randint(10, (128,))


def run_rank(folder: str) -> None:
    rank = int(os.environ["LOCAL_RANK"])
    dist.init_process_group("device_sdk", f"file://{folder}/store", rank=rank, world_size=RANKS)
    places = {"custom_cpu": ("custom_cpu", None), "gloo": ("cpu", dist.new_group(backend="gloo"))}
    torch.manual_seed(dist.get_rank())
    results = [
        ("all-reduce of 64 MiB", all_reduce(places), 0.7),
        ("DDP step, 2 transformer layers of width 384", ddp(places, *transformer()), 1.0),
        ("DDP step, 4 linear layers of width 1,024", ddp(places, *perceptron()), 1.0),
    ]
    for work, timings, target in results * (dist.get_rank() == 0):
        report(f"{work}, {RANKS} ranks", timings, time_at_most=target)
    dist.destroy_process_group()


def start_ranks() -> None:
    variables = {
        "DEVICE_SDK_TORCH": "custom_cpu",
        "DEVICE_SDK_FALLBACK": "error",
        "GLOO_SOCKET_IFNAME": "lo",
        "LOCAL_WORLD_SIZE": str(RANKS),
        "OMP_NUM_THREADS": str(max(THREADS // RANKS, 1)),
    }
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, __file__, folder
        ranks = [
            subprocess.Popen(command, env=os.environ | variables | {"LOCAL_RANK": str(rank)})
            for rank in range(RANKS)
        ]
        statuses = [rank.wait() for rank in ranks]
    sys.exit(any(statuses))


if __name__ == "__main__":
    run_rank(sys.argv[1]) if sys.argv[1:] else start_ranks()
