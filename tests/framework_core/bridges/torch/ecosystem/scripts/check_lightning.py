import importlib
import pickle

import lightning
import pytest
import tiny
import torch
from lightning.pytorch.utilities.memory import is_oom_error
from tiny import NAME, close, places

PRECISIONS = [("32", torch.float32), ("16-mixed", torch.float16), ("bf16-mixed", torch.bfloat16)]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def fitted(folder, package=lightning, epochs=1, checkpoint=None, **how):
    class Regression(package.LightningModule):
        def training_step(self, batch):
            assert places(self) == {self.device.type}
            loss = torch.nn.functional.smooth_l1_loss(self.network(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True)
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.05)

    model = Regression()
    model.network, model.losses = tiny.network(), []
    seen = tiny.products(model)
    trainer = package.Trainer(default_root_dir=folder, max_epochs=epochs, **QUIET, **how)
    trainer.fit(model, tiny.loader(), ckpt_path=checkpoint)
    return model.losses, seen


@pytest.mark.parametrize(("precision", "dtype"), PRECISIONS)
def test_the_trainer_follows_the_cpu(tmp_path, precision, dtype):
    losses, seen = fitted(tmp_path, precision=precision)
    close(losses, tiny.plain_losses(), dtype)
    assert seen == {(NAME, dtype)}


def test_its_profiler_records_the_device(tmp_path):
    profiler = lightning.pytorch.profilers.PyTorchProfiler(export_to_chrome=False)
    fitted(tmp_path, epochs=2, profiler=profiler)
    assert sum(event.device_time_total for event in profiler.function_events) > 0


def test_the_older_package_resumes(tmp_path):
    package = importlib.import_module("pytorch_lightning")
    fitted(tmp_path, package, accelerator="gpu", devices=[0])
    (checkpoint,) = tmp_path.rglob("*.ckpt")
    losses, seen = fitted(tmp_path, package, 2, checkpoint, accelerator=NAME, devices="1")
    close(losses, tiny.plain_losses(epochs=2)[4:])
    assert seen == {(NAME, torch.float32)}


def test_the_cpu_can_still_be_asked_for(tmp_path):
    _, seen = fitted(tmp_path, accelerator="cpu", precision="bf16-mixed")
    assert seen == {("cpu", torch.bfloat16)}


@pytest.mark.parametrize(("precision", "dtype"), PRECISIONS[::2])
@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric_follows_the_cpu(package, precision, dtype):
    fabric = importlib.import_module(package).Fabric(precision=precision)
    network, losses = tiny.network(), []
    seen = tiny.products(network)
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), 0.05))
    for x, y in fabric.setup_dataloaders(tiny.loader()):
        optimizer.zero_grad()
        fabric.backward(loss := torch.nn.functional.smooth_l1_loss(model(x), y))
        optimizer.step()
        losses.append(loss.item())
    close(losses, tiny.plain_losses(), dtype)
    assert (places(model), seen) == ({NAME}, {(NAME, dtype)})
    assert type(pickle.loads(pickle.dumps(fabric.accelerator))) is type(fabric.accelerator)


@pytest.mark.parametrize("devices", [99, [0, 0], "0,99", -2])
def test_devices_that_are_not_there_are_refused(devices):
    with pytest.raises(ValueError, match=f"does not fit {NAME}"):
        lightning.Trainer(accelerator=NAME, devices=devices, **QUIET)


def test_the_batch_size_finder_knows_the_devices_error():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.empty(2**45, device=NAME)
    assert is_oom_error(caught.value)
    assert not is_oom_error(RuntimeError(f"{NAME} is on fire"))
