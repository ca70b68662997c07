"""Two ranks each take half of every batch, and must end with the weights of one CPU."""

import sys

import tiny
import torch
from torch.nn.functional import smooth_l1_loss
from torch.utils.data import DataLoader

HALVES = DataLoader(tiny.loader().dataset, 2)


def trained(model, optimizer, loader, backward):
    for x, y in loader:
        optimizer.zero_grad()
        backward(smooth_l1_loss(model(x), y))
        optimizer.step()


def with_optimizer():
    model = tiny.network()
    return model, torch.optim.SGD(model.parameters(), 0.5)


def check(model, rank):
    expected, optimizer = with_optimizer()
    trained(expected, optimizer, tiny.loader(), torch.Tensor.backward)
    assert {x.device for x in model.parameters()} == {torch.device(tiny.NAME, rank)}
    tiny.close(list(model.parameters()), list(expected.parameters()))
    print(f"right:{rank}\n", end="", flush=True)


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, *rest = accelerator.prepare(*with_optimizer(), HALVES)
    trained(model, *rest, accelerator.backward)
    rank = accelerator.process_index
    assert accelerator.gather(torch.tensor([rank], device=tiny.NAME)).tolist() == [0, 1]
    accelerator.wait_for_everyone()
    check(model, rank)
    accelerator.end_training()


def fabric():
    from lightning import Fabric

    fabric = Fabric(devices=2)
    fabric.launch()
    model, optimizer = fabric.setup(*with_optimizer())
    trained(model, optimizer, fabric.setup_dataloaders(HALVES), fabric.backward)
    check(model, fabric.global_rank)


def lightning():
    from lightning import LightningModule, Trainer

    class Regression(LightningModule):
        def training_step(self, batch):
            self.log(
                "loss", loss := smooth_l1_loss(self.network(batch[0]), batch[1]), sync_dist=True
            )
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

        def on_train_end(self):
            check(self, self.global_rank)

    model = Regression()
    model.network = tiny.network()
    data = HALVES.dataset
    trainer = Trainer(devices=2, max_epochs=1, logger=False, enable_progress_bar=False)
    order = torch.utils.data.DistributedSampler(data, 2, trainer.global_rank, shuffle=False)
    trainer.fit(model, DataLoader(data, 2, sampler=order))


if __name__ == "__main__":
    {"accelerate": accelerate, "fabric": fabric, "lightning": lightning}[sys.argv[1]]()
