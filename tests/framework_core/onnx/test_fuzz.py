"""A damaged or senseless model gives a result or one of our errors, in bounded time and memory."""

import contextlib
import functools
import itertools
import math
import os
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from support import SAMPLED, fuzzing, onnx_mutations, quantizing

import device_sdk as sdk
from framework_core.onnx import OptionalSpec, TensorSpec, load
from framework_core.onnx.model import to_numpy
from framework_core.onnx.operators import control
from framework_core.quantization import quantize_onnx

SOUND, FLOAT = onnx_mutations.sound_models(), onnx_mutations.float_models()
LAYER = "(float[n, 3] rows) => (float[n, 3] product) { product = MatMul(rows, weight) }"
ENV = {"DEVICE_SDK_OPTIONS": "custom_cpu.memory_limit=67108864", "DEVICE_SDK_FALLBACK": "allow"}


def made_up(specs):
    """Inputs as they are declared, if those are small."""
    feed = {}
    for name, spec in specs.items():
        if not isinstance(spec, TensorSpec):
            feed[name] = (
                None
                if isinstance(spec, OptionalSpec)
                else [*made_up({0: spec.element}).values()] * 2
            )
            continue
        shape = [n if isinstance(n, int) else 2 for n in spec.shape or ()]
        if len(shape) <= 32 and math.prod(n or 1 for n in shape) <= 2**14:
            feed[name] = (np.arange(math.prod(shape)) % 3).astype(spec.dtype).reshape(shape)
    return feed


@contextlib.contextmanager
def running():
    """A model is a program: it may ask for endless iterations, or more memory than there is."""
    iterations, body = itertools.count(), control._Body.__call__

    def counted(*arguments):
        if next(iterations) > 100:
            raise sdk.UnsupportedError("the test gives up on this loop")
        return body(*arguments)

    with mock.patch.object(control._Body, "__call__", counted):
        try:
            yield
        except sdk.OutOfMemoryError as error:
            raise sdk.UnsupportedError(str(error)) from None


def saved(data, folder):
    (folder / "weights").write_bytes(bytes(range(256)) * 32)
    (folder / "model.onnx").write_bytes(data)
    return folder / "model.onnx"


def load_and_run(data, rng, folder):
    model = load(saved(data, folder), optimize=rng.random() < 0.6)
    with running():
        for result in model.run(made_up(model.inputs)).values():
            to_numpy(result)


def damage_bytes(rng, folder):
    load_and_run(fuzzing.damaged(rng.choice(SOUND).SerializeToString(), rng), rng, folder)


def mutate(rng, folder):
    load_and_run(onnx_mutations.mutated(rng.choice(SOUND), rng).SerializeToString(), rng, folder)


def mutate_and_quantize(rng, folder):
    sound = rng.choice(FLOAT)
    data = onnx_mutations.mutated(sound, rng).SerializeToString()
    data = fuzzing.damaged(sound.SerializeToString(), rng) if rng.random() < 0.3 else data
    path = saved(data, folder)
    try:
        feed = made_up(load(path).inputs)
    except sdk.Error:
        feed = made_up(load(sound).inputs)
    with running():
        quantize_onnx(path, feed, folder / "out.onnx", percentile=rng.choice([None, 99.0]))
        load(folder / "out.onnx").run(feed)


@functools.cache
def operator_files():
    return sorted(Path(os.environ["OPERATOR_MODELS"]).iterdir())


def operator_model(rng):
    return onnx.load(rng.choice(sorted(rng.choice(operator_files()).iterdir())))


def quantize_operator(rng, folder):
    """Beside a layer, and often in an old opset or with no shapes, which onnx then works on."""
    model, layer = operator_model(rng), quantizing.weighted(LAYER, weight=(3, 3)).graph
    for field in ("input", "output", "node", "initializer"):
        getattr(model.graph, field).extend(getattr(layer, field))
    if rng.random() < 0.6:
        model.opset_import[0].version = rng.randrange(7, 13)
    if rng.random() < 0.5:
        model.graph.output[0].type.tensor_type.ClearField("shape")
    path = saved(onnx_mutations.mutated(model, rng).SerializeToString(), folder)
    with running():
        quantize_onnx(path, {"rows": np.ones((2, 3), "f4")}, folder / "out.onnx")


def mutate_operator(rng, folder):
    model = operator_model(rng)
    inputs = {info.name for info in model.graph.input}
    fed = [x.name for x in model.graph.initializer if x.name in inputs and rng.random() < 0.5]
    model = onnx_mutations.mutated(model, rng)
    loaded = load(saved(model.SerializeToString(), folder), optimize=rng.random() < 0.6)
    feed = made_up(loaded.inputs)
    for tensor in (x for x in model.graph.initializer if x.name in fed and not x.data_location):
        feed[tensor.name] = onnx.numpy_helper.to_array(tensor)
    with running():
        for result in loaded.run(feed).values():
            to_numpy(result)


def save_operator_models(folder):
    """The onnx package's small test of each operator, with its inputs as initializers too."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        model, (inputs, _) = onnx.ModelProto(), case.data_sets[0]
        model.CopyFrom(case.model)
        inputs = [
            onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in inputs
        ]
        pairs = zip(model.graph.input, inputs, strict=False)
        arrays = {info.name: x for info, x in pairs if info.type.HasField("tensor_type")}
        small = all(
            isinstance(x, np.ndarray | np.generic) and x.size < 2000 for x in arrays.values()
        )
        if small and len(model.graph.node) == 1:
            for name, x in arrays.items():
                model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
            with contextlib.suppress(sdk.UnsupportedError):
                load(model)
                (own := folder / model.graph.node[0].op_type).mkdir(exist_ok=True)
                onnx.save(model, own / f"{case.name}.onnx")


def check(counts):
    """The changes are neither all harmless nor all fatal."""
    assert min(counts["result"], counts["InvalidArgumentError"]) > counts.total() / 20, counts


@pytest.mark.parametrize("model", SOUND, ids=range(len(SOUND)))
def test_the_models_that_are_changed_are_sound(model):
    loaded = load(model, optimize=False)
    assert all(x.numpy().size for x in loaded.run(made_up(loaded.inputs)).values())


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("target", "few", "many"),
    [(damage_bytes, 150, 3000), (mutate, 150, 2000), (mutate_and_quantize, 40, 400)],
)
def test_a_changed_model_gives_a_result_or_a_clear_error(target, few, many):
    check(fuzzing.fuzz(target, range(few if SAMPLED else many), env=ENV))


if not SAMPLED:  # making the models takes longer than all the rest

    @pytest.mark.heavy
    def test_each_operator_gives_a_result_or_a_clear_error(tmp_path):
        save_operator_models(tmp_path)
        env = ENV | {"OPERATOR_MODELS": tmp_path}
        for target, count in ((mutate_operator, 6000), (quantize_operator, 1500)):
            check(fuzzing.fuzz(target, range(count), env=env))
