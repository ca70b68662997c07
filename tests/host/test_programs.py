"""Building and running a program, and asking how a call would run."""

import numpy as np
import pytest

from device_sdk import porting
from device_sdk.host import Array, InvalidArgumentError, Layout, get_device, transfer
from device_sdk.host.backends import Backend, parse_target
from device_sdk.host.programs import ProgramBuilder, Value, route

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", ["custom_cpu", "opencl_gpu"])
def test_a_program_takes_new_arrays_and_numbers_and_writes_in_place(name, optimize):
    device = get_device(name)
    x = transfer.from_host(Array, device, X)
    builder = ProgramBuilder(device, [x, 0.0], varying=[0], optimize=optimize)
    matrix, factor = builder.arguments
    (scaled,) = builder.call("multiply", [matrix.permute((1, 0)), factor])
    builder.call("add", [matrix[0], 1], outs=[matrix[0]])
    program = builder.finish([scaled])
    for number in (2.0, -3.0):
        y = transfer.from_host(Array, device, X + number)
        (result,) = program.run(Array, (y, number))
        assert transfer.read(result).tolist() == ((X + number).T * number).tolist()
        assert transfer.read(y).tolist() == (X + number + [[1], [0]]).tolist()
    assert not program.falls_back


def test_a_program_is_stale_once_a_tool_starts():
    program = ProgramBuilder(get_device(), []).finish([])
    assert (program.run(Array, ()), program.is_stale) == ((), False)
    with porting.coverage():
        assert program.is_stale


@pytest.mark.parametrize(
    ("name", "dtype", "expected"), [("argmax", "f4", "kernel"), ("exp", "c8", "host")]
)
def test_the_route_of_a_call(name, dtype, expected):
    operand = Value(Layout(np.dtype(dtype), (4,)), 0)
    attributes = {"axis": 0} if name == "argmax" else {}
    assert route(get_device("custom_cpu"), name, [operand], attributes) == expected


def test_a_target_names_a_backend_and_perhaps_a_device():
    device = get_device("custom_cpu")
    backend = Backend.of(device)
    assert parse_target("custom_cpu") == (backend, None)
    assert parse_target("custom_cpu:0") == (backend, 0)
    assert backend.open([0]) is device
    assert backend in Backend.started()
    assert Backend.find("opencl_gpu") != backend
    with pytest.raises(InvalidArgumentError, match="is not a device"):
        parse_target("custom_cpu:first")


@pytest.mark.parametrize("other", [X[:1], X.astype("f8"), 2.0, "elsewhere"], ids=str)
def test_an_argument_unlike_its_example_is_refused(other):
    device = get_device("custom_cpu")
    builder = ProgramBuilder(device, [transfer.from_host(Array, device, X)], varying=[0])
    program = builder.finish(builder.call("negative", builder.arguments))
    if isinstance(other, str):
        other = transfer.from_host(Array, get_device("opencl_gpu"), X)
    elif isinstance(other, np.ndarray):
        other = transfer.from_host(Array, device, other)
    with pytest.raises(InvalidArgumentError, match="argument 0 must have"):
        program.run(Array, (other,))
