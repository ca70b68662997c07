"""A Llama of stock transformers reaches the catalogue's ops for language models."""

import copy

import pytest
import torch
import transformers
from bridged import DEVICE, close, compiled

from device_sdk import porting

SIZES = {"vocab_size": 50, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2}


def llama(dtype):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))
    model = model.eval().to(dtype)
    return model, copy.deepcopy(model).to(DEVICE)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_compiled_layers_are_fused(dtype, tolerance):
    (model, moved), ids = llama(dtype), torch.randint(50, (2, 5))
    mask = torch.tensor([[0, 1, 1, 1, 1], [1] * 5])
    with torch.no_grad(), porting.coverage() as report:
        logits = compiled(moved)(ids.to(DEVICE), mask.to(DEVICE), use_cache=False).logits
    close(logits, model(ids, mask).logits, rtol=0, atol=tolerance)
    calls = {each.op: each.calls for each in report.ops}
    fused = {"rms_norm": 3, "rotary_embedding": 2, "grouped_attention": 1, "gated_feed_forward": 1}
    assert {name: calls.get(name) for name in fused} == fused


def test_generate_gives_the_cpus_tokens():
    (model, moved), ids = llama(torch.float32), torch.randint(3, 50, (1, 5))
    options = {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": False}
    close(moved.generate(ids.to(DEVICE), **options), model.generate(ids, **options))
