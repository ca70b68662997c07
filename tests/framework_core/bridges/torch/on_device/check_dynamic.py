"""`torch.compile(dynamic=True)`: one compilation of ours serves all the shapes of PyTorch's."""

import copy

import pytest
import torch
from bridged import DEVICE, LAYERS, close, compiled, gradients
from support import sample
from torch import nn
from torch.nn import functional as F

from framework_core.graph.cache import GraphCache


@pytest.fixture
def compilations(monkeypatch):
    seen = []
    monkeypatch.setattr(GraphCache, "_count", lambda cache: seen.append(cache))
    return seen


def counts_after(compilations, check, sizes):
    counts = []
    for size in sizes:
        check(size)
        counts.append(len(compilations))
    return counts


BATCHED = ("conv1d", "conv2d", "transposed", "max_pool", "avg_pool", "adaptive", "layer_norm")
BATCHED += ("batch_norm", "group_norm", "gelu", "indexing")


@pytest.mark.parametrize("name", sample(BATCHED, 1))
def test_a_layer_and_its_gradient_serve_every_batch(name, compilations):
    function, (shape, *others) = LAYERS[name]
    run = compiled(function, dynamic=True)

    def check(batch):
        inputs = [torch.randn(s) for s in ((batch, *shape[1:]), *others)]
        actual = gradients(run, *(x.to(DEVICE) for x in inputs))
        close(actual, gradients(function, *inputs), atol=1e-4, rtol=1e-4)

    first, *later = counts_after(compilations, check, (11, 13, 10))
    assert later == [first] * 2


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(64, 16)
        self.mixed, self.norm, self.out = nn.Linear(16, 48), nn.LayerNorm(16), nn.Linear(16, 20)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length, device=ids.device))
        heads = self.mixed(self.norm(x)).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        logits = self.out(F.gelu(x + attended.transpose(1, 2).reshape(batch, length, 16)))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) + x.mean()


@pytest.mark.parametrize("trains", sample([False, True], 1))
def test_a_decoder_serves_every_batch_and_length(trains, compilations):
    model = Decoder()
    placed = copy.deepcopy(model).to(DEVICE)
    run = compiled(placed, dynamic=True)

    def check(shape):
        ids = torch.randint(20, shape)
        with torch.set_grad_enabled(trains):
            losses = run(ids.to(DEVICE)), model(ids)
        close(*losses, atol=1e-4, rtol=1e-4)
        if trains:
            pairs = zip(losses, (placed, model), strict=True)
            close(
                *(torch.autograd.grad(x, [*m.parameters()]) for x, m in pairs), atol=1e-4, rtol=1e-4
            )

    counts = counts_after(compilations, check, [(3, 9), (5, 7), (4, 33), (3, 12), (7, 64)])
    assert counts == [1 + trains] * 5
