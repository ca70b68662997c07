"""Trains a small transformer with Paddle's fleet, in any data, tensor and pipeline parallel layout.

    python -m paddle.distributed.launch --nproc_per_node 2 train_paddle_parallel.py --tensor 2

Apart from `register`, it is an ordinary Paddle script. It prints what `device-sdk tune` reads.
"""

import argparse
import contextlib
import time

import numpy as np

from framework_core.bridges import paddle as bridge

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--device", default="custom_cpu")
DEFAULTS = {"tensor": 1, "pipeline": 1, "micro-batch": 4, "recompute": 0, "batch": 16, "steps": 20}
for option, default in (DEFAULTS | {"layers": 2, "heads": 4, "width": 64, "length": 32}).items():
    parser.add_argument(f"--{option}", type=int, default=default)
given = parser.parse_args()
bridge.register(given.device)

import paddle  # noqa: E402
from paddle import nn  # noqa: E402
from paddle.distributed import fleet  # noqa: E402
from paddle.distributed.fleet import meta_parallel as parallel  # noqa: E402
from paddle.distributed.fleet.utils import hybrid_parallel_util, recompute  # noqa: E402

WORDS = 64


class Block(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        split = {"has_bias": True, "gather_output": False}
        joined = {"has_bias": True, "input_is_parallel": True}
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = parallel.ColumnParallelLinear(width, 3 * width, **split)
        self.out = parallel.RowParallelLinear(width, width, **joined)
        self.up = parallel.ColumnParallelLinear(width, 4 * width, **split)
        self.down = parallel.RowParallelLinear(4 * width, width, **joined)

    def layers(self, x: paddle.Tensor) -> paddle.Tensor:
        (batch, length, _), depth = x.shape, given.width // given.heads
        heads = self.qkv(self.norm1(x)).reshape([batch, length, -1, 3 * depth])
        q, k, v = heads.transpose([0, 2, 1, 3]).split(3, axis=-1)
        mask = paddle.triu(paddle.full([length, length], -1e4), 1)
        weights = nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) * depth**-0.5 + mask)
        x = x + self.out((weights @ v).transpose([0, 2, 1, 3]).reshape([batch, length, -1]))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return recompute(self.layers, x) if given.recompute else self.layers(x)


data = paddle.distributed.get_world_size() // (given.tensor * given.pipeline)
accumulation = given.batch // (data * given.micro_batch)
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {
    "dp_degree": data,
    "mp_degree": given.tensor,
    "pp_degree": given.pipeline,
}
strategy.pipeline_configs = {
    "accumulate_steps": accumulation,
    "micro_batch_size": given.micro_batch,
}
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()
paddle.seed(0)

layers = [
    parallel.LayerDesc(parallel.VocabParallelEmbedding, WORDS, given.width),
    *(parallel.LayerDesc(Block, given.width) for _ in range(given.layers)),
    parallel.LayerDesc(nn.Linear, given.width, WORDS),
]
criterion = nn.CrossEntropyLoss()
if given.pipeline > 1:
    model = parallel.PipelineLayer(
        layers, topology=groups.topology(), loss_fn=criterion, seg_method="layer:Block"
    )
else:
    model = nn.Sequential(*(each.build_layer() for each in layers))
optimizer = fleet.distributed_optimizer(paddle.optimizer.AdamW(3e-3, parameters=model.parameters()))
model = fleet.distributed_model(model)


def train(inputs: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
    if given.pipeline > 1:
        return model.train_batch([inputs, labels], optimizer)
    is_replicated, total = isinstance(model, paddle.DataParallel), paddle.zeros([])
    with model.no_sync() if is_replicated else contextlib.nullcontext():
        for x, y in zip(inputs.split(accumulation), labels.split(accumulation), strict=True):
            loss = criterion(model(x), y) / accumulation
            loss.backward()
            total += loss.detach()
    if is_replicated:  # otherwise fleet's optimiser does this
        hybrid_parallel_util.fused_allreduce_gradients(model.parameters(), groups)
    optimizer.step()
    optimizer.clear_grad()
    return total


for step in range(given.steps):
    # Each word is to be followed by the one three further on.
    first = np.random.default_rng(step).integers(0, WORDS, (data, given.batch // data, 1))
    words = (first[groups.get_data_parallel_rank()] + 3 * np.arange(given.length + 1)) % WORDS
    start = time.perf_counter()
    loss = train(paddle.to_tensor(words[:, :-1]), paddle.to_tensor(words[:, 1:])).item()
    paddle.device.synchronize()
    print(f"step {step} loss {loss:.4f} step_time {time.perf_counter() - start:.5f}")
print("peak_memory", paddle.device.max_memory_allocated())
