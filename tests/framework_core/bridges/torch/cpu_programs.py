"""Runs CPU programs before and after `register`, with a plugin whose first device is broken."""

import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import device_sdk as sdk
from framework_core.bridges.torch import register

PADDING = torch.tensor([[False, False, True], [False] * 3])


@torch.no_grad()
def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    return model(torch.randn(2, 3, 8), src_key_padding_mask=PADDING).tolist()


def data_parallel():
    model = nn.DataParallel(nn.Linear(2, 2))
    return model(torch.ones(3, 2)).tolist(), model.module.weight.device


def process_group():
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        dist.all_reduce(total := model(torch.ones(2)).detach())
        dist.barrier()
        dcp.save(model.state_dict(), checkpoint_id=folder)
        configuration = dist.get_backend(), "cpu:gloo" in dist.get_backend_config().split(",")
        dist.destroy_process_group()
    return total.tolist(), configuration


def random_numbers():
    with torch.random.fork_rng():
        inner = checkpoint(nn.functional.dropout, torch.ones(9), use_reentrant=False)
    return inner.tolist(), torch.rand(3).tolist()


def autocast():
    with torch.autocast("cpu"):
        return repr(nn.Linear(2, 2)(torch.ones(2)))


def loader():
    with warnings.catch_warnings(action="ignore"):  # that there is nothing to pin for
        batches = torch.utils.data.DataLoader(torch.arange(4), 2, shuffle=True, pin_memory=True)
        return [batch.tolist() for batch in batches]


def profile():
    with torch.profiler.profile() as found:
        torch.ones(2).sin()
    return sorted(event.key for event in found.key_averages())


def compiled():
    torch.compiler.reset()
    return torch.compile(lambda x: x.sin() + torch.rand(2), backend="aot_eager")(
        torch.ones(2)
    ).tolist()


def flex_mask():
    return create_block_mask(lambda b, h, q, k: q >= k, None, None, 4, 4).kv_indices.device


def outcomes():
    found = {}
    for program in (
        encoder,
        data_parallel,
        process_group,
        random_numbers,
        autocast,
        loader,
        profile,
        compiled,
        flex_mask,
    ):
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            found[program.__name__] = program(), {str(each.message) for each in caught}
    return found


def slope(value, device="cpu"):
    x = torch.tensor(float(value), device=device, requires_grad=True)
    (x * x).backward()
    return x.grad.item()


def slopes_in_a_forked_worker():
    how = {"collate_fn": slope, "num_workers": 1, "multiprocessing_context": "fork"}
    return list(torch.utils.data.DataLoader([1, 2], batch_size=None, timeout=300, **how))


def main():
    before = outcomes()  # with no backward pass, the first of which fixes autograd's threads
    with pytest.warns(RuntimeWarning, match="Using ram:1"):
        name = register("ram")
    for program, (result, warned) in outcomes().items():
        assert result == before[program][0], (program, result, before[program][0])
        assert warned <= before[program][1], (program, warned)
    assert torch.get_device_module() is torch.get_device_module(name)
    assert slope(3) == 6
    assert slopes_in_a_forked_worker() == [2, 4]

    with pytest.raises(RuntimeError, match="ram:0 cannot be opened: card 0 is on fire"):
        torch.ones(1, device=f"{name}:0")
    with sdk.fallback("allow"):  # the plugin has no kernels
        assert slope(3, name) == slope(3, f"{name}:3") == 6
    assert torch.ones(1, device=name).device.index == 1
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert slopes_in_a_forked_worker() == [2, 4]


if __name__ == "__main__":
    main()
