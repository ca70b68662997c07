"""Each reader gives a result or a clear error for any input, within a cap on time and memory."""

import contextlib
import functools
import io as memory_io
import json
import os
import zipfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from device_sdk_opencl_gpu.kernels import products, tuning
from device_sdk_opencl_gpu.runtime.cache import Cache
from formats import making
from formats.making import SAMPLES
from formats.mutating import encoded, reworded, spoil, zipped
from support import SAMPLED, fuzzing
from support.vendor import Vendor

import device_sdk as sdk
import framework_core as fc
from device_sdk.cli.common import by_name
from device_sdk.compiler import binary_cache, dispatch
from device_sdk.conformance import config
from device_sdk.ops import CATALOGUE
from device_sdk.ops.sampling import Draw
from device_sdk.runtime import discovery
from device_sdk.verify import propagation, replay_file
from device_sdk.verify.compare import NumericProfile
from device_sdk.verify.replay import NeedsFallback, launch
from device_sdk.verify.subgraph import Subgraph
from framework_core import io
from framework_core.commands import inputs
from framework_core.io import npy
from framework_core.onnx import TensorSpec
from framework_core.quantization.samples import Samples

DESCRIPTIONS = ("f4", "f8", "f2", "i8", "u1", "b1", "c8", "V0", "V2", "U3", "O", "M8", "f16")
SMALL = 1 << 20  # elements, beyond which a valid input is not run


def checkpoint(rng, folder):
    data = (SAMPLES / "training.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    match rng.randrange(4):
        case 0:
            data = fuzzing.damaged(data, rng)
        case 1:  # the counters and settings, which come first
            data = (
                data[:start] + fuzzing.damaged(data[start : start + 136], rng) + data[start + 136 :]
            )
        case _:
            spoil(header := json.loads(data[8:start]), rng)
            text = json.dumps(header).encode()
            data = len(text).to_bytes(8, "little") + text + data[start:]
    (folder / "a").write_bytes(data)
    parts = making.training(seed=1)
    io.load(folder / "a", **parts)
    making.train(2, **parts)
    io.save(folder / "a", **parts)


def replay(rng, folder):
    """The sample partition, or one call of any op. What is accepted also runs."""
    path, device = SAMPLES / "partition.replay", sdk.get_device("custom_cpu")
    if rng.random() < 0.6:
        op = rng.choice([op for op in CATALOGUE.values() if op.attributes or rng.random() < 0.2])
        drawn = op.sample(Draw([rng.getrandbits(32)], "small", "plain"), rng.choice(op.dtypes))
        operands = [np.asarray(x) if isinstance(x, np.generic) else x for x in drawn.operands]
        signature, values = op.lower(operands, drawn.keywords)
        calls = Subgraph.of_call(op, signature, compiled=False)
        replay_file.save(path := folder / "sound", calls, [x for x in values if x is not None])
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if rng.random() < 0.8:
        manifest = json.loads(members["replay.json"])
        attributes = rng.choice(manifest["nodes"])["attributes"]
        spoil(attributes if attributes and rng.random() < 0.4 else manifest, rng)
        members["replay.json"] = json.dumps(manifest)
    else:
        name = rng.choice(list(members))
        members[name] = fuzzing.damaged(members[name], rng)
    (folder / "a").write_bytes(zipped(members, rng))
    calls, values = replay_file.load(folder / "a", device._plugin.op)
    if any(max(x.size, x.high - x.low) > SMALL for x in calls.layouts):
        return "large"
    with contextlib.suppress(NeedsFallback):
        outputs = launch(device, calls, values)
        return "wrong" if propagation.judge(calls, values, outputs, NumericProfile()) else "result"
    return "declined"


def configuration(rng, folder):
    text = (SAMPLES / "conformance.toml").read_text()
    names = ("op", "case", "dtypes", "reason", "factor", "ulps", "level", "version", "wider_bound")
    if rng.random() < 0.25:
        data = fuzzing.damaged(text.encode(rng.choice(("utf-8", "utf-16"))), rng)
    else:
        data = encoded(reworded(text, rng, names))
    (folder / "a").write_bytes(data)
    config.read(folder / "a", rng.choice((None, {"ram.twice": ["float32"]})))


def _npy(rng):
    buffer, x = memory_io.BytesIO(), making.waves(4, 3)
    np.lib.format.write_array(buffer, rng.choice((x, np.asfortranarray(x))), (2, 0))
    data = buffer.getvalue()
    if rng.random() < 0.3:
        return fuzzing.damaged(data, rng)
    text = encoded(reworded(data[12:128].decode().strip(), rng, DESCRIPTIONS))
    return data[:8] + len(text).to_bytes(4, "little") + text + data[128:] * (rng.random() < 0.9)


def array(rng, folder):
    (folder / "a").write_bytes(_npy(rng))
    assert npy.read(str(folder / "a")).nbytes <= (folder / "a").stat().st_size


def calibration(rng, folder):
    (folder / "a").write_bytes(zipped({"x.npy": _npy(rng)}, rng))
    with contextlib.ExitStack() as stack:
        samples = Samples(folder / "a", {"x": TensorSpec(fc.float32, ("batch", 3))}, stack)
        assert sum(len(feed["x"]) for _, feed in samples.batches(3)) == samples.count


def shape(rng, folder):
    text = reworded(rng.choice(("x=2x3", "x=(2, 0, 3)", "x=")), rng)
    with mock.patch.object(inputs, "_GENERATED_LIMIT", SMALL):
        for name, value in by_name("--shape", [text]).items():
            inputs._generate_input(
                name if name.isascii() else "y", TensorSpec(fc.float32, None), value
            )


def variables(rng, folder):
    name, text = rng.choice(
        [
            *[("OPTIONS", "threads=1,custom_cpu.threads=2, custom_cpu:0.threads=1")] * 2,
            *[("OPTIONS", "custom_cpu.threads=1")] * 2,
            ("DEVICE", "custom_cpu:0"),
            ("PLUGINS", "~absent/a.so:b.py"),
            ("FALLBACK", "allow"),
            ("FORCE_HOST", "exp, dsdk.add,acme.swish"),
            ("VALIDATE", "1"),
            ("LOG", "debug"),
        ]
    )
    # A variable holds no NUL, and at most 128 KiB.
    value = os.fsdecode(encoded(reworded(text, rng)).replace(b"\0", b"")[: 1 << 17])
    registry = discovery.Registry()
    own = discovery.Source.of_file(_library())
    with (
        mock.patch.dict(os.environ, {f"DEVICE_SDK_{name}": value}),
        mock.patch.object(discovery, "registry", registry),
        mock.patch.object(discovery, "_entry_points", return_value=[own]),
        contextlib.chdir(folder),
        sdk.fallback("allow") if name == "FORCE_HOST" else contextlib.nullcontext(),
    ):
        try:
            dispatch.clear_cache()
            zero = fc.exp(fc.asarray([-200.0], dtype=fc.float32))
            assert fc.nextafter(zero, zero).tolist() == [0]
        finally:
            if own.plugin:
                own.plugin.close()


@functools.cache
def _library():
    return discovery.registry.find("custom_cpu").locate()


OPS = (
    (
        "x[..., k], w[n, k], bias[n]?, beta=1.0 -> out[..., n]",
        "t = add(matmul(x, transpose(w, axes=(1, 0))), bias);"
        "multiply(t, sigmoid(multiply(t, beta)))",
    ),
    (
        'x[m, k], w[?, 4], parts=2, mode="a"|"b" -> out[m, k // 2], total[]: float32',
        "chunk(x, parts=parts, index=1), sum(expand_dims(w, axis=0), axes=(0, 1, 2))",
    ),
    ("x, w, axis=-1 -> out", "where(less(x, 0.5), softmax(x, axis=axis), add(w, pow(2, 3)))"),
)
PATTERN = ("multiply(x, sigmoid(x))", "divide(x, add(1, exp(negative(x))))")


def custom_op(rng, folder):
    texts = [*rng.choice(OPS), "float32 float64", *PATTERN]
    at = rng.choice((0, 0, 0, 1, 1, 1, 1, 2, 3, 4))
    texts[at] = reworded(texts[at], rng, (*CATALOGUE, "chunk", "transpose", "expand_dims"))
    signature, decomposition, names, match, replacement = map(encoded, texts)
    fields = {"signature": signature, "decomposition": decomposition, "dtypes": names}
    patterns = [{"match": match, "replacement": replacement}]
    plugin = Vendor([{"name": "acme.f", **fields}], patterns).plugin
    try:
        x = fc.asarray(making.waves(4, 4), device=plugin.device())
        layouts = plugin.op("acme.f").signature([x._layout] * 2, {}).outputs
        if any(layout.size > SMALL for layout in layouts):
            return "large"
        with sdk.fallback("allow"):
            fc.custom_op("acme.f")(x, x)
        fc.synchronize(x.device)
    finally:
        plugin.close()
    return "result"


def _tamper(folder, rng):
    """Mostly damages one of two entries under `folder`, or puts something else in its place."""
    first, second = rng.sample(sorted(p for p in folder.rglob("*") if p.is_file()), 2)
    match rng.randrange(7):
        case 0:
            first.write_bytes(second.read_bytes())
        case 1:
            first.unlink()
            rng.choice((os.mkdir, os.mkfifo))(first)
        case 2:
            os.truncate(first, 1 << 36)
        case 3 | 4 | 5:
            first.write_bytes(fuzzing.damaged(first.read_bytes(), rng))


def cached_binary(rng, folder):
    """An entry reads as it was written, or as absent."""
    cache, entries = Cache(folder, "driver", None), {key: rng.randbytes(90) for key in "ab"}
    store, kind = rng.choice(((cache, "programs"), (binary_cache, "acme")))
    with mock.patch.dict(os.environ, DEVICE_SDK_CACHE_DIR=str(folder)):
        for key, data in entries.items():
            store.write(kind, key, data)
        _tamper(folder, rng)
        found = {key: store.read(kind, key) for key in entries}
    assert all(found[key] in (None, data) for key, data in entries.items())
    return "ignored" if None in found.values() else "result"


def tuning_result(rng, folder):
    """As if another release had written it, with a sound digest."""
    profile = SimpleNamespace(variant=rng.choice(("cpu", "gpu")))
    tiles = products.DEFAULT_TILES[profile.variant]._asdict()
    spoil(tiles, rng)
    entry = json.dumps(tiles).encode()
    entry = fuzzing.damaged(entry, rng) if rng.random() < 0.2 else entry
    device = SimpleNamespace(profile=profile, cache=SimpleNamespace(read=lambda *_: entry))
    tuning.choose_tiles(device, "off")
    assert all(type(n) is int and 0 < n <= 512 for n in device.tuned_tiles or ())
    return "result" if device.tuned_tiles else "ignored"


#: How many seeds each gets in a whole run.
TARGETS = {
    checkpoint: 600,
    replay: 2000,
    configuration: 2000,
    array: 3000,
    calibration: 3000,
    shape: 2000,
    variables: 1000,
    custom_op: 3000,
    cached_binary: 500,
    tuning_result: 500,
}


def any_reader(rng, folder):
    """All in one process, since starting one costs more than a sample of cases."""
    target = rng.choices(list(TARGETS), list(TARGETS.values()))[0]
    try:
        return f"{target.__name__} {target(rng, folder) or 'result'}"
    except sdk.Error as error:
        if isinstance(error, MemoryError) or not str(error):
            raise
        return f"{target.__name__} refused"


@pytest.mark.heavy
@pytest.mark.parametrize("target", [any_reader] if SAMPLED else TARGETS, ids=lambda f: f.__name__)
def test_any_input_gives_a_result_or_a_clear_error(target):
    counts = fuzzing.fuzz(target, range(TARGETS.get(target, 200)))
    assert any("result" in outcome for outcome in counts), counts
    assert len(counts) > (len(TARGETS) if SAMPLED else 1), counts
