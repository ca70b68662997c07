"""Runs unmodified transformers models with real weights against the CPU.

python models.py PLUGIN CHECK...
"""

import copy
import functools
import sys

import torch
import transformers

from framework_core.bridges.torch import backend, register

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sits on the mat.", "Plugins bring new hardware to old frameworks.", "Hello"]


@functools.cache
def encoder():
    tokens = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = dict(tokens(SENTENCES, padding=True, return_tensors="pt"))
    return transformers.AutoModel.from_pretrained(MINILM), batch


def moved(batch, device):
    return {name: x.to(device) for name, x in batch.items()}


def embed(model, batch):
    mask = batch["attention_mask"][..., None]
    mean = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
    return torch.nn.functional.normalize(mean)


def close(name, actual, expected, bound):
    error = (actual.cpu() - expected).abs().max().item()
    print(f"{name}: largest error {error:.2g}", flush=True)
    assert error <= bound


@torch.no_grad()
def minilm(device, prepare=lambda model: model):
    model, batch = encoder()
    actual = embed(prepare(copy.deepcopy(model).to(device)), moved(batch, device))
    close("MiniLM", actual, embed(model, batch), 1e-4)


def compiled(model):
    return torch.compile(model, backend=backend)


def minilm_compiled(device):
    minilm(device, compiled)


def distilgpt2(device):
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    batch = dict(tokens("The quick brown fox", return_tensors="pt"))
    how = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": tokens.eos_token_id}
    how |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**batch, **how)
    actual = model.to(device).generate(**moved(batch, device), **how)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    close("distilgpt2", torch.stack(actual.logits), torch.stack(expected.logits), 2e-3)


@torch.no_grad()
def resnet(device):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    expected = model(image).logits
    close("ResNet-50", model.to(device)(image.to(device)).logits, expected, 1e-3)


def finetune(device, prepare=lambda model: model):
    """Dropout is off, because a device draws other numbers than the CPU."""

    def losses(model, batch):
        optimizer, history = torch.optim.AdamW(model.parameters(), lr=1e-5), []
        for _ in range(10):
            vectors = embed(model, batch)
            wanted = torch.tensor([1, 2, 0], device=vectors.device)
            loss = torch.nn.functional.cross_entropy(vectors[:, :3] * 20, wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append(loss.item())
        return torch.tensor(history)

    model, batch = encoder()
    expected = losses(copy.deepcopy(model), batch)
    assert expected[-1] < expected[0] / 2
    actual = losses(prepare(copy.deepcopy(model).to(device)), moved(batch, device))
    close(f"losses from {expected[0]:.3f} to {expected[-1]:.3f}", actual, expected, 1e-3)


def finetune_compiled(device):
    finetune(device, compiled)


if __name__ == "__main__":
    device = register(sys.argv[1])
    for check in sys.argv[2:]:
        globals()[check](device)
    # Where the policy allows the host for ops that the plugin lacks, PyTorch's CPU still has none.
    assert not any("aten" in name for name in torch.get_device_module(device).fallback_counts())
