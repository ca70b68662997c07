import itertools

import numpy as np
import pytest

import framework_core as fc
from framework_core import amp, io, nn, optim, random
from framework_core.data import DataLoader

SAMPLES = list(np.random.default_rng(0).standard_normal((12, 3), np.float32))
OPTIMISERS = [optim.AdamW, lambda parameters: optim.SGD(parameters, 0.01, momentum=0.9)]


def start(seed, make_optimizer=optim.AdamW, width=4):
    random.seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm(width), nn.Dropout(0.2))
    return {
        "model": model,
        "optimizer": make_optimizer(model.named_parameters()),
        "scaler": amp.LossScaler(2**18, growth_interval=2),
        "loader": DataLoader(SAMPLES, 4, shuffle=True),
        "generator": random.default_generator,
    }


def advance(steps, model, optimizer, scaler, loader, generator):
    for batch in itertools.islice((x for _ in itertools.count() for x in loader), steps):
        optimizer.zero_grad()
        with amp.autocast():
            loss = fc.mean((model(batch) - 1) ** 2)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        optimizer.learning_rate *= 0.9


@pytest.mark.parametrize("make_optimizer", OPTIMISERS)
def test_a_run_resumed_within_an_epoch_equals_an_unbroken_one(tmp_path, make_optimizer):
    parts = start(0, make_optimizer)
    advance(14, **parts)
    io.save(tmp_path / "unbroken", **parts)
    parts = start(0, make_optimizer)
    advance(7, **parts)
    io.save(tmp_path / "half", **parts)
    parts = start(1, make_optimizer)
    io.load(tmp_path / "half", **parts)
    advance(7, **parts)
    io.save(tmp_path / "resumed", **parts)
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()
    weights = [io.read(tmp_path / name)[0]["model.0.weight"] for name in ("half", "resumed")]
    assert (weights[0] != weights[1]).all()


def test_one_part_can_be_loaded_alone(tmp_path):
    saved, model = start(0), start(1)["model"]
    io.save(tmp_path / "a", **saved)
    io.load(tmp_path / "a", model=model)
    assert model[0].weight.tolist() == saved["model"][0].weight.tolist()


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"width": 5}, r"'model.0.weight' is float32\[4,3\], not float32\[5,3\]"),
        ({"make_optimizer": OPTIMISERS[1]}, "'optimizer.0.weight.velocity' is missing"),
        ({"make_optimizer": lambda p: optim.SGD(p, 0.1)}, "'optimizer.0.*' is not expected"),
    ],
)
def test_a_mismatch_names_the_tensor_and_changes_nothing(tmp_path, changes, text):
    io.save(tmp_path / "a", **start(0))
    parts = start(1, **changes)
    io.save(tmp_path / "before", **parts)
    with pytest.raises(io.CheckpointError, match=text):
        io.load(tmp_path / "a", **parts)
    io.save(tmp_path / "after", **parts)
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


@pytest.mark.parametrize(
    ("metadata", "text"), [({}, "no checkpoint"), ({"framework_core.checkpoint": "2"}, "version 2")]
)
def test_other_files_and_versions_are_refused(tmp_path, metadata, text):
    io.write(tmp_path / "a", {}, metadata)
    with pytest.raises(io.CheckpointError, match=text):
        io.load(tmp_path / "a", model=nn.ReLU())
