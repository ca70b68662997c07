"""MiniLM from transformers on custom_cpu, against PyTorch's CPU with the same number of threads."""

import copy
import time

import torch
import transformers
from harness import THREADS, race, report

import device_sdk
from framework_core.bridges.torch import backend, register


def processor_time(function, calls=5) -> float:
    """Of all threads, the least of several calls. A busy machine moves it less than the clock."""
    times = []
    for _ in range(calls):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    device = register("custom_cpu")
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    moved = copy.deepcopy(model).to(device)
    ids = torch.randint(1000, 20000, (8, 128), generator=torch.Generator().manual_seed(0))

    def runner(model, device):
        given = ids.to(device)
        mask = torch.ones_like(given)
        return lambda: model(given, mask).last_hidden_state.cpu()

    contenders = {
        "eager": runner(moved, device),
        "compiled": runner(torch.compile(moved, backend=backend), device),
        "PyTorch's CPU": runner(model, "cpu"),
    }
    *_, peer = contenders
    for function in contenders.values():
        torch.testing.assert_close(function(), contenders[peer](), rtol=0, atol=1e-4)
    timings = race(contenders, calls=2)
    spent = {name: processor_time(function) for name, function in contenders.items()}
    for name, target in (("eager", 1.3), ("compiled", 0.9)):
        pair = {"custom_cpu": timings[name], peer: timings[peer]}
        report(f"MiniLM 8x128 through PyTorch, {name}", pair, time_at_most=target)
        print(f"    {spent[name] / spent[peer]:.2f}x the processor time")


if __name__ == "__main__":
    with device_sdk.fallback("error"), torch.no_grad():
        main()
