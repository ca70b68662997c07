"""Defaults on a simulated device that has no float64."""

import numpy as np
import pytest
from support import interpreter

import framework_core as fc
from device_sdk import UnsupportedError
from device_sdk.ops import PRIMITIVES
from device_sdk.plugin import DeviceInfo, DeviceType, Kernel
from framework_core import nn, optim


def prepare(device, call):
    tensors = [x for x in (*call.inputs, *call.outputs) if x is not None]
    if call.op != "dsdk.copy" and any(x.dtype in (fc.float64, fc.complex128) for x in tensors):
        raise UnsupportedError("no float64")
    return interpreter.prepare(device, call)


@pytest.fixture(scope="module")
def device():
    info = DeviceInfo("single", type=DeviceType.SIMULATED, has_float64=False)
    kernels = [Kernel(f"dsdk.{op}", prepare, accepts=interpreter.ANYTHING) for op in PRIMITIVES]
    return interpreter.create(kernels=kernels, discover=lambda self, config: [info])


@pytest.fixture
def without_fallback(device):
    before = device.fallback_counts()
    yield device
    assert device.fallback_counts() == before


EXPRESSIONS = {
    "zeros": lambda xp, on: xp.zeros(3, **on),
    "ones": lambda xp, on: xp.ones(3, **on),
    "empty": lambda xp, on: xp.empty(0, **on),
    "full": lambda xp, on: xp.full(3, 0.1, **on),
    "eye": lambda xp, on: xp.eye(3, **on),
    "arange": lambda xp, on: xp.arange(0, 1, 0.25, **on),
    "linspace": lambda xp, on: xp.linspace(0, 1, 4, **on),
    "a number": lambda xp, on: xp.asarray(0.1, **on),
    "a list": lambda xp, on: xp.asarray([[1, 0.1], (2, True)], **on),
    "an empty list": lambda xp, on: xp.asarray([], **on),
    "a quotient": lambda xp, on: xp.arange(3, **on) / 3,
    "a scaled integer": lambda xp, on: 0.1 * xp.arange(3, **on),
    "a mixed product": lambda xp, on: xp.arange(3, **on) * xp.ones(3, dtype=xp.float32, **on),
    "a root": lambda xp, on: xp.sqrt(xp.arange(3, **on)),
    "a choice": lambda xp, on: xp.where(xp.arange(3, **on) > 0.5, 0.1, 2.0),
    "a mean": lambda xp, on: xp.mean(xp.arange(4, **on)),
    "a deviation": lambda xp, on: xp.std(xp.arange(4, **on)),
    "a join": lambda xp, on: xp.concat([xp.arange(2, **on), xp.ones(2, **on)]),
    "a sign": lambda xp, on: xp.copysign(xp.arange(3, **on), -1),
    "a dot product": lambda xp, on: xp.vecdot(xp.arange(3, **on), xp.ones(3, **on)),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_float32_stands_where_numpy_has_float64(without_fallback, name):
    expected = EXPRESSIONS[name](np, {})
    actual = EXPRESSIONS[name](fc, {"device": without_fallback})
    assert (expected.dtype, actual.dtype) == (np.float64, np.float32)
    np.testing.assert_allclose(actual.numpy(), expected, 1e-6)


def test_the_namespace_states_the_defaults(device):
    defaults = fc.__array_namespace_info__().default_dtypes
    assert list(defaults(device=device).values()) == [fc.float32, fc.complex64, fc.int64, fc.int64]
    assert defaults(device="custom_cpu")["real floating"] == fc.float64
    assert fc.asarray([1j], device=device).dtype == fc.complex64
    assert fc.result_type(fc.arange(3, device=device), 0.5) == fc.float32


def test_float64_that_is_asked_for_is_kept(device):
    given = np.array([0.1])
    for x in (given, [given[0]], [given]):
        assert fc.asarray(x, device=device).dtype == fc.float64
    assert fc.full(1, 0.1, dtype=fc.float64, device=device).item() == 0.1
    assert fc.result_type(fc.arange(3, device=device), fc.float64) == fc.float64


def test_a_captured_graph_has_the_same_dtypes(without_fallback):
    function = fc.to_static(lambda x: x / 4 + fc.ones(3, device=x.device))
    result = function(fc.arange(3, device=without_fallback))
    assert (result.dtype, result.tolist()) == (fc.float32, [1, 1.25, 1.5])


def test_training_needs_no_float64(without_fallback):
    layer = nn.Linear(2, 1, device=without_fallback)
    optimizer = optim.AdamW(layer.parameters(), 0.1)
    x, losses = fc.asarray([[0.0, 1.0], [1.0, 0.5]], device=without_fallback), []
    for _ in range(20):
        loss = fc.mean((layer(x)[:, 0] - fc.arange(2, device=x.device) * 3) ** 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
