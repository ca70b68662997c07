"""A small transformer of ordinary modules, the annotations that shard it, and its training."""

import numpy as np

import framework_core as fc
from framework_core import functional, nn, optim, random
from framework_core.distributed import Replicate, Shard, shard_module

#: Three ranks divide neither the heads, the hidden width nor the length; two not the batch.
BATCH, LENGTH, WIDTH, HEADS, HIDDEN, WORDS = 3, 7, 24, 4, 40, 11
DROPOUT = 0.1


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, dropout=dropout)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.norm1(x), causal=True))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        self.embedding, self.block = nn.Embedding(WORDS, WIDTH), Block(dropout)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, words):
        return self.head(self.block(self.embedding(words)))


def shard_block(block, mesh, *, sequence=True):
    """Megatron's scheme along the mesh's last axis. An axis before that shards the batch."""
    others = len(mesh.shape) - 1
    depth = WIDTH // HEADS
    weights = {
        "attention.in_proj_*": Shard(0, blocks=3, unit=depth),
        "attention.out_proj.weight": Shard(1, unit=depth),
        "mlp.0.*": Shard(0),
        "mlp.2.weight": Shard(1),
    }
    inside = [*[Shard(0)] * others, Replicate()]
    between = [*[Shard(0)] * others, Shard(1) if sequence else Replicate()]
    shard_module(
        block,
        mesh,
        {name: [*[Replicate()] * others, placement] for name, placement in weights.items()},
        inputs={"attention": inside, "mlp": inside},
        outputs={"attention": between, "mlp": between},
    )
    return between


def build(mesh=None, dropout=0.0):
    """The model and its optimiser: plain, or sharded by annotations alone."""
    random.seed(3)
    model = Transformer(dropout)
    if mesh is not None:
        between = shard_block(model.block, mesh)
        by_word = [*[Replicate()] * (len(mesh.shape) - 1), Shard(0)]
        shard_module(model, mesh, {"embedding.weight": by_word}, outputs={"embedding": between})
    return model, optim.AdamW(model.named_parameters(), 0.01)


def words_at(step):
    """Each word is to be followed by the one three further on."""
    first = np.random.default_rng(step).integers(0, WORDS, (BATCH, 1))
    return fc.asarray((first + 3 * np.arange(LENGTH + 1)) % WORDS)


def loss_at(model, step):
    return loss_on(model, words_at(step))


def loss_on(model, words):
    return functional.cross_entropy(model(words[:, :-1]), words[:, 1:])


def update(model, optimizer, words):
    optimizer.zero_grad()
    loss = loss_on(model, words)
    loss.backward()
    optim.clip_grad_norm(model.parameters(), 1.0)
    optimizer.step()
    return loss


def train(model, optimizer, steps, update=update):
    return [update(model, optimizer, words_at(step)).item() for step in steps]


def parts(model, optimizer):
    return {"model": model, "optimizer": optimizer, "generator": random.default_generator}
