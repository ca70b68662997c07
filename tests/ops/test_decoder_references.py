"""The references of the ops for language models, against formulas in PyTorch."""

import numpy as np
import pytest

from device_sdk import InvalidArgumentError, dtypes
from device_sdk.ops import CATALOGUE, gating, grouped_attention, nbits, rotary
from device_sdk.ops.sampling import Draw

FAMILIES = (gating, grouped_attention, nbits, rotary)


def peers(torch):
    functional = torch.nn.functional
    gates = {"gelu_tanh": lambda x: functional.gelu(x, approximate="tanh")}

    def matrix(weight, scales, zeros, bits, group_size, input_bits=0):
        columns = torch.arange(weight.shape[1] * 8 // bits)
        stored = (weight[:, columns * bits // 8].long() >> columns * bits % 8) % 2**bits
        middle = 2 ** (bits - 1) if zeros is None else zeros[:, columns // group_size]
        return (stored.double() - middle) * scales[:, columns // group_size]

    def plus(y, *others):
        return y + sum(x for x in others if x is not None)

    def gated(x, gate, up, down, residual, activation):
        activated = (gates.get(activation) or getattr(functional, activation))(x @ gate)
        return plus(activated * (x @ up) @ down, residual)

    def gated_nbits(x, *rest, activation, **how):
        matrices = (matrix(*rest[i : i + 3], **how).T for i in (0, 3, 6))
        return gated(x, *matrices, rest[9], activation)

    def rotary(x, cos, sin, interleaved):
        head, tail = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        if interleaved:
            turned = torch.stack((-head[..., 1::2], head[..., ::2]), -1).flatten(-2)
        else:
            turned = torch.cat((-head.chunk(2, -1)[1], head.chunk(2, -1)[0]), -1)
        return torch.cat((head * cos + turned * sin, tail), -1)

    def attention(query, key, value, lengths, mask, sinks, scale, causal, window, softcap):
        out = query.new_zeros((*query.shape[:3], value.shape[3]))
        for b, i, h in np.ndindex(*query.shape[:3]):
            n = key.shape[2] if lengths is None else int(lengths[b].clamp(0, key.shape[2]))
            stop = max(n - query.shape[1] + i + 1, 0) if causal else n
            seen, g = (
                slice(max(stop - window, 0) if window else 0, stop),
                h * key.shape[1] // query.shape[2],
            )
            scores = key[b, g, seen] @ query[b, i, h] * (scale or query.shape[3] ** -0.5)
            scores = (scores / softcap).tanh() * softcap if softcap else scores
            scores = scores if mask is None else scores + mask[b, h, i, seen]
            logits = scores if sinks is None else torch.cat((scores, sinks[h, None]))
            out[b, i, h] = logits.softmax(0)[: len(scores)].nan_to_num() @ value[b, g, seen]
        return out

    return {
        "linear_nbits": lambda x, *rest, **how: plus(x @ matrix(*rest[:3], **how).T, *rest[3:]),
        "take_nbits": lambda table, at, *rest, **how: matrix(table, *rest, **how)[at.long()],
        "gated_feed_forward": gated,
        "gated_feed_forward_nbits": gated_nbits,
        "rotary_embedding": rotary,
        "grouped_attention": attention,
    }


@pytest.mark.heavy
@pytest.mark.parametrize("name", [op.name for family in FAMILIES for op in family.OPS])
def test_the_reference_agrees_with_pytorch(name):
    import torch

    op, peer = CATALOGUE[name], peers(torch)[name]
    for turn in range(30):
        draw = Draw([turn], "small", ("plain", "special", "wide")[turn % 3], turn // 3)
        operands, keywords = op.sample(draw, dtypes.float64)
        expected = peer(*(x if x is None else torch.tensor(x) for x in operands), **keywords)
        np.testing.assert_allclose(*op.evaluate(*operands, **keywords), expected, 1e-9, 1e-10)


X, BYTES, SCALES = np.zeros((1, 32), "f4"), np.zeros((2, 16), "u1"), np.zeros((2, 1), "f4")
HEADS = np.zeros((1, 3, 3, 4), "f4")


@pytest.mark.parametrize(
    ("name", "operands", "keywords", "message"),
    [
        ("linear_nbits", (X, BYTES, SCALES), {"bits": 3}, "bits must be 4 or 8"),
        ("linear_nbits", (X, BYTES, SCALES), {"group_size": 24}, "a power of 2"),
        ("linear_nbits", (X, BYTES, SCALES), {"group_size": 64}, "groups of 64"),
        ("linear_nbits", (X, BYTES, SCALES), {"group_size": 16}, r"must be \[2, 2\]"),
        ("linear_nbits", (X, BYTES, SCALES), {"input_bits": 4}, "0 or 8"),
        ("linear_nbits", (X[:, :8], BYTES, SCALES), {}, "8 and 32 differ"),
        ("gated_feed_forward", (X, X.T, X.T, SCALES), {}, "down h to n"),
        ("rotary_embedding", (X, X[:, :3], X[:, :3]), {}, "an even r"),
        ("grouped_attention", (HEADS, HEADS[:, :2], HEADS[:, :2]), {}, "do not divide"),
        ("grouped_attention", (HEADS, HEADS, HEADS), {"window": 2}, "with causal"),
    ],
)
def test_a_mistaken_call_is_explained(name, operands, keywords, message):
    with pytest.raises(InvalidArgumentError, match=message):
        CATALOGUE[name].evaluate(*operands, **keywords)
