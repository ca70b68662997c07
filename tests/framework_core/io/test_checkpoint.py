import hashlib
import itertools
import json
import os

import numpy as np
import pytest
import safetensors.numpy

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


def test_a_flipped_bit_anywhere_is_noticed_and_changes_nothing(tmp_path):
    io.save(tmp_path / "a", model=nn.Linear(2, 2), generator=random.Generator(1))
    sound = (tmp_path / "a").read_bytes()
    model = nn.Linear(2, 2)
    before = model.weight.tolist()
    for position, bit in itertools.product(range(len(sound)), (1, 16)):
        damaged = bytearray(sound)
        damaged[position] ^= bit
        (tmp_path / "a").write_bytes(damaged)
        with pytest.raises(io.CheckpointError):
            io.load(tmp_path / "a", model=model)
    assert model.weight.tolist() == before


def test_the_checksum_is_as_documented_and_survives_the_safetensors_package(tmp_path):
    io.save(tmp_path / "a", generator=random.Generator(7))
    with safetensors.safe_open(tmp_path / "a", "np") as file:
        metadata = file.metadata()
    digests = [hashlib.sha256(n.to_bytes(8, "little")).hexdigest() for n in (0, 7)]
    tensors = {
        f"generator.{k}": ["U64", [], x] for k, x in zip(("counter", "key"), digests, strict=True)
    }
    text = json.dumps([{"framework_core.checkpoint": "1"}, tensors]).replace(" ", "")
    expected = f"sha256-of-contents:{hashlib.sha256(text.encode()).hexdigest()}"
    assert metadata["framework_core.checksum"] == expected
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(tmp_path / "a"), tmp_path / "b", metadata
    )
    io.load(tmp_path / "b", generator=(generator := random.Generator(0)))
    assert generator.key == 7


def test_a_checkpoint_can_be_edited_with_read_and_write(tmp_path):
    io.save(tmp_path / "a", model=(model := nn.Linear(1, 1)))
    tensors, metadata = io.read(tmp_path / "a")
    tensors["model.bias"][...] = 5
    io.write(tmp_path / "a", tensors, metadata | {"note": "edited"})
    io.load(tmp_path / "a", model=model)
    assert model.bias.tolist() == [5]


def test_a_pipe_gets_the_same_bytes_as_a_file(tmp_path):
    reading, writing = os.pipe()
    for path in (tmp_path / "a", f"/dev/fd/{writing}"):
        io.save(path, generator=random.Generator(7))
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert pipe.read() == (tmp_path / "a").read_bytes()
