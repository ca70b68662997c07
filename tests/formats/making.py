"""What the samples in v1/ were made from. Running this file writes those that are missing.

A sample is never made again: it stands for the files that users have kept.
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
from support import ROOT, device_sdk
from support.mpi import mpiexec

import framework_core as fc
from device_sdk._native import Layout
from device_sdk.conformance import cases
from device_sdk.ops import CATALOGUE
from device_sdk.verify import replay_file
from device_sdk.verify.subgraph import Input, Node, Output, Read, Subgraph
from framework_core import amp, functional, io, nn, optim, quantization, random
from framework_core.data import DataLoader

SAMPLES = Path(__file__).with_name("v1")
PLUGIN = Path(__file__).with_name("faulty_plugin.py")


def waves(*shape):
    """Values that depend on no library's random numbers."""
    return np.sin(np.arange(1, 1 + np.prod(shape)) ** 2).reshape(shape).astype(np.float32)


IMAGES = waves(10, 1, 4, 4)


class EveryLayer(nn.Module):
    def __init__(self):
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm(4), nn.Dropout(0.25))
        self.places, self.norm = nn.Embedding(4, 4), nn.LayerNorm(4)
        self.attention, self.head = nn.MultiheadAttention(4, 2), nn.Linear(4, 2)

    def forward(self, images):
        x = fc.reshape(self.stem(images), (-1, 4, 4)) + self.places(fc.arange(4))
        return self.head(self.attention(self.norm(x)))


def training(seed):
    random.seed(seed)
    model = EveryLayer()
    named = model.named_parameters()
    rest = {name: x for name, x in named.items() if not name.startswith("stem.")}
    return {
        "model": model,
        # With a small epsilon, Adam would magnify the rounding noise of a gradient that is zero.
        "adam": optim.AdamW(rest, 0.02, epsilon=1e-3),
        "sgd": optim.SGD(model.stem.parameters(), 0.05, momentum=0.9),
        "scaler": amp.LossScaler(2**8, growth_interval=3),
        "loader": DataLoader(list(IMAGES), 4, shuffle=True),
        "generator": random.default_generator,
    }


def train(steps, model, adam, sgd, scaler, loader, generator, after=lambda step: None):
    batches = (x for _ in itertools.count() for x in loader)
    for step, batch in enumerate(itertools.islice(batches, steps), 1):
        adam.zero_grad(), sgd.zero_grad()
        scaler.scale(fc.mean((model(batch) - 1) ** 2)).backward()
        scaler.step(adam, sgd)
        adam.learning_rate *= 0.9
        after(step)


class Classifier(nn.Module):
    def __init__(self):
        self.stem, self.head = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm(2)), nn.Linear(8, 3)

    def forward(self, images):
        return self.head(fc.reshape(self.stem(images), (-1, 8)))


def quantized(seed):
    """A model after a step of quantisation-aware training, and its integer form."""
    random.seed(seed)
    prepared = quantization.prepare(Classifier())
    functional.cross_entropy(prepared(fc.asarray(IMAGES)), fc.arange(10) % 3).backward()
    optim.SGD(prepared.parameters(), 0.1).step()
    prepared.eval()
    return {"prepared": prepared, "converted": quantization.convert(prepared)}


def perceptron(mesh=None):
    """Neither two ranks nor three divide its width."""
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    model.load_state_dict({name: waves(*x.shape) for name, x in model.state_dict().items()})
    if mesh is not None:
        from framework_core.distributed import Shard, shard_module

        shard_module(model, mesh, {"0.*": [Shard(0)], "1.weight": [Shard(1)]})
    return {"model": model, "optimizer": optim.SGD(model.named_parameters(), 0.1, momentum=0.5)}


def descend(model, optimizer):
    optimizer.zero_grad()
    fc.sum(model(fc.asarray(waves(4, 3)))).backward()
    optimizer.step()


def on_ranks(count, statements, *arguments):
    """Runs them with `parts`, the sharded perceptron."""
    start = """
import sys
from formats import making
from framework_core import distributed, io
from framework_core.distributed import Mesh
distributed.init()
parts = making.perceptron(Mesh(distributed.world_size()))
"""
    mpiexec(count, start + statements, *arguments)


def partition():
    """With a scalar, a constant, a view, an absent operand and each type of attribute."""
    x, weight, row = (Layout(fc.float32, shape) for shape in ((2, 3), (3, 3), (2, 1)))
    backwards, scalar = Layout(fc.float32, (2, 3), (3, -1)), Layout(fc.float32, (2, 3), (0, 0))
    inputs = (Input(backwards, 8), Input(scalar, scalar=True), Input(weight, constant=True))

    def node(name, reads, out, **attributes):
        op = CATALOGUE[name]
        reads = (*reads, *[None] * (len(op.inputs) - len(reads)))
        return Node(op, attributes, reads, (out,), f"layer {name}")

    nodes = (
        node("multiply", [Read(0, backwards), Read(1, scalar)], x),
        node("linear", [Read(3, x), Read(2, weight)], x, activation="relu"),
        node("layer_norm", [Read(4, x)], x, epsilon=0.25),
        node("softmax", [Read(5, x)], x, axis=1),
        node("sum", [Read(6, Layout(fc.float32, (2, 2), (3, 1)), 4)], row, axes=(1,)),
    )
    values = [waves(2, 3), np.full((2, 3), 0.5, np.float32), waves(3, 3)]
    return Subgraph(inputs, nodes, (Output(7), Output(5, 16))), values


def case_ids():
    """All that an id is made of. `variants` are by number."""
    named = [*cases.select(cases.AREAS, huge=True), cases.EXIT_CASE]
    return {
        "variants": [" ".join(variant).strip() for variant in cases.VARIANTS],
        "areas": {
            area: " ".join(case.partition("/")[2] for case in named if cases.group_of(case) == area)
            for area in cases.AREAS
        },
        "ops": {name: " ".join(map(str, op.dtypes)) for name, op in CATALOGUE.items()},
    }


def report(name, folder):
    """What a command writes today."""
    path = folder / "report.json"
    if name == "list":
        document = json.loads(
            device_sdk("list", "--json", env={"DEVICE_SDK_PLUGINS": PLUGIN}).stdout
        )
        return document | {"plugins": document["plugins"][:1]}
    if name == "check":
        flags = ("--quick", "--jobs", "1", "--config", SAMPLES / "conformance.toml")
        ops = "negative,abs,floor,ram.twice"
        device_sdk("check", PLUGIN, "--ops", ops, *flags, "--json", path, status=1)
    elif name == "bench":
        device_sdk("bench", PLUGIN, "--json", path)
    else:
        import onnx
        from support import models

        text = "(float[4] a) => (float[4] c) { b = Abs(a) e = Floor(b) c = Softmax(e) }"
        onnx.save(models.parsed(text), folder / "m.onnx")
        device_sdk("coverage", folder / "m.onnx", "--device", PLUGIN, "--json", path)
    return json.loads(path.read_text())


def _write_json(path, document):
    if "versions" in document:
        document["versions"]["platform"] = "Linux"
        del document["failures"][2:]  # the rest are like these, and long
    path.write_text(json.dumps(document, indent=1).replace(f"{ROOT}/", "") + "\n")


def _write_training(path):
    parts = training(0)
    train(8, **parts, after=lambda step: step == 4 and io.save(path, **parts))
    io.save(path.with_name("training-later.safetensors"), **parts)


def _write_quantized(path):
    parts = quantized(0)
    io.save(path, **parts)
    results = {name: model(fc.asarray(IMAGES)).detach() for name, model in parts.items()}
    io.write(path.with_name("quantised-results.safetensors"), results)


def _write_report(path):
    with tempfile.TemporaryDirectory() as folder:
        _write_json(path, report(path.stem, Path(folder)))


if __name__ == "__main__":
    writers = {
        "training.safetensors": _write_training,
        "quantised.safetensors": _write_quantized,
        "sharded.safetensors": lambda path: on_ranks(
            2, "making.descend(**parts); io.save(sys.argv[1], **parts)", path
        ),
        "partition.replay": lambda path: replay_file.save(path, *partition()),
        "case-ids.json": lambda path: _write_json(path, case_ids()),
        **{f"{name}.json": _write_report for name in ("check", "list", "coverage", "bench")},
    }
    for name, write in writers.items():
        if not (SAMPLES / name).exists():
            write(SAMPLES / name)
