"""Under torchrun, uses the device after its rank's number, here and in a spawned loader worker."""

import os

import torch

DEVICE = f"ram:{int(os.environ['LOCAL_RANK']) + 1}"


def doubled(value):
    return (torch.tensor(value, device=DEVICE) * 2).item()


if __name__ == "__main__":
    how = {"collate_fn": doubled, "num_workers": 1, "multiprocessing_context": "spawn"}
    assert list(torch.utils.data.DataLoader([1, 2], batch_size=None, **how)) == [2, 4]
    print(f"{torch.ones(1, device=DEVICE).device}\n", end="")
