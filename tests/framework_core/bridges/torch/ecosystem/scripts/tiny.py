"""What the scripts share. None imports the SDK: DEVICE_SDK_TORCH alone gives them the device."""

import os

import torch
from torch import nn

NAME = os.environ["DEVICE_SDK_TORCH"]
TEXTS = ["a chip runs the model", "not well", "the model runs slowly", "fast"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
#: How near a loss stays to the CPU's in float32, by the dtype that products are computed in.
BOUNDS = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def places(model):
    return {parameter.device.type for parameter in model.parameters()}


def close(actual, expected, dtype=torch.float32):
    bound = BOUNDS[dtype]
    torch.testing.assert_close(actual, expected, rtol=bound, atol=bound, check_device=False)


def products(model):
    """A set that fills with the device type and dtype of each linear layer's result."""
    seen = set()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, __, y: seen.add((y.device.type, y.dtype)))
    return seen


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 2))


def loader():
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :2] * 2), 4)


def plain_losses(epochs=1):
    """The CPU's, with no library. This loss's gradients fit float16 under the default scale."""
    model, losses = network(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    for x, y in list(loader()) * epochs:
        optimizer.zero_grad()
        (loss := nn.functional.smooth_l1_loss(model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def save_tokenizer(folder):
    from transformers import BertTokenizer

    BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)


def save_model(folder, kind, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "num_hidden_layers": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    kind(kind.config_class(**sizes, **settings)).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)
