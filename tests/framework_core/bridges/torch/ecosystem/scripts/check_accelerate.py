import pytest
import tiny
import torch
from accelerate import Accelerator, find_executable_batch_size, load_checkpoint_and_dispatch
from accelerate.utils import get_max_memory
from safetensors.torch import save_model
from tiny import NAME, close, places


def prepared(accelerator):
    model = tiny.network()
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.05), tiny.loader())


def epoch(accelerator, model, optimizer, loader):
    losses = []
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := torch.nn.functional.smooth_l1_loss(model(x), y))
        optimizer.step()
        losses.append(accelerator.gather(loss).item())
    return losses


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("no", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)],
)
def test_a_loop_follows_the_cpu(precision, dtype):
    accelerator = Accelerator(mixed_precision=precision)
    model, *rest = prepared(accelerator)
    seen = tiny.products(model)
    close(epoch(accelerator, model, *rest), tiny.plain_losses(), dtype)
    assert (places(model), seen) == ({NAME}, {(NAME, dtype)})


def test_the_cpu_can_still_be_asked_for():
    assert places(prepared(Accelerator(cpu=True))[0]) == {"cpu"}


def test_a_saved_state_is_restored(tmp_path):
    accelerator = Accelerator()
    parts = prepared(accelerator)
    epoch(accelerator, *parts)
    accelerator.save_state(tmp_path)
    expected = epoch(accelerator, *parts), torch.rand(2, device=NAME).tolist()
    accelerator.load_state(tmp_path)
    assert (epoch(accelerator, *parts), torch.rand(2, device=NAME).tolist()) == expected


@pytest.mark.parametrize("device_map", ["auto", {"0": 0, "1": 0, "2": "cpu"}], ids=str)
def test_a_checkpoint_is_dispatched(tmp_path, device_map):
    save_model(theirs := tiny.network(), file := str(tmp_path / "model.safetensors"))
    ours = load_checkpoint_and_dispatch(tiny.network().to("meta"), file, device_map)
    seen = tiny.products(ours)
    close(ours(torch.ones(4, device=NAME)), theirs(torch.ones(4)))
    assert seen == {(NAME, torch.float32)}


def test_a_device_that_does_not_report_its_capacity_is_used(monkeypatch):
    def refuse(index):
        raise NotImplementedError("the plugin does not report its capacity")

    monkeypatch.setattr(torch.accelerator, "get_memory_info", refuse)
    assert get_max_memory()[0] > 2**40


def test_a_batch_that_does_not_fit_is_made_smaller():
    @find_executable_batch_size(starting_batch_size=10)
    def fitting(size):
        torch.empty(2**45 if size > 8 else 1, device=NAME)
        return size

    assert fitting() == 8
