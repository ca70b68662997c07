"""Trains one small classifier on several ranks.

mpiexec -n 2 python examples/train_data_parallel.py [DEVICE]
"""

import sys

import numpy as np

from framework_core import distributed, functional, nn, optim, random
from framework_core.data import DataLoader

distributed.init(sys.argv[1] if len(sys.argv) > 1 else None)
rank, ranks = distributed.rank(), distributed.world_size()

points = np.random.default_rng(0).standard_normal((480, 2), np.float32)
samples = [(point, int(point[0] * point[1] > 0)) for point in points]
loader = DataLoader(samples, max(48 // ranks, 1), shuffle=True, seed=0, rank=rank, world_size=ranks)

random.seed(0)
model = distributed.DataParallel(nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)))
optimizer = optim.AdamW(model.named_parameters(), learning_rate=0.02)

for epoch in range(5):
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()  # each gradient is now the mean over the ranks
        optimizer.step()
    total = loss.detach()
    distributed.all_reduce(total)
    if rank == 0:
        print(f"epoch {epoch}: loss {total.item() / ranks:.6f}")
