"""From a call to a kernel, a decomposition or the host."""

import struct
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import python

import device_sdk as sdk
import framework_core as fc
from device_sdk import dtypes
from device_sdk.abi import C
from device_sdk.compiler import dispatch
from framework_core.core.tensor import ops

X = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_a_cached_call_makes_one_call_into_the_plugin(spy):
    watched = spy()
    x = fc.asarray(X, device=watched.create().device())
    x + x, x * 2.0
    watched.calls.clear()
    x + x
    assert (x * 3.0).size
    assert watched.calls == ["launch", "launch"]


def test_without_its_kernel_a_composite_is_decomposed(spy):
    watched = spy(without=["dsdk.softmax"])
    x = fc.asarray(X, device=watched.create().device())
    np.testing.assert_allclose(ops.softmax(x).numpy(), softmax(X), rtol=1e-5)
    assert watched.calls.count("launch") == 5
    assert x.device.fallback_counts() == {}


@pytest.fixture
def lacking(spy):
    """A device that can neither run softmax nor decompose it."""
    return (
        spy(without=["dsdk.softmax", "dsdk.exp", "dsdk.graph", "dsdk.symbolic"]).create().device()
    )


def test_fallback_is_counted_and_warned_about_once(lacking):
    x = fc.asarray(X, device=lacking)
    with fc.fallback("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (4, 4, 2):
            np.testing.assert_allclose(ops.softmax(x[:rows]).numpy(), softmax(X[:rows]), rtol=1e-6)
    (warning,) = caught
    assert warning.category is sdk.FallbackWarning
    assert warning.filename == __file__
    assert "softmax(float32[4,6]): its decomposition needs exp" in str(warning.message)
    assert lacking.fallback_counts() == {"softmax": 3}


def test_strict_mode_is_an_error_even_for_a_cached_call(lacking):
    x = fc.asarray(X, device=lacking)
    with fc.fallback("allow"):
        fc.exp(x)
    with pytest.raises(
        sdk.UnsupportedError, match=r"(?s)no kernel for exp\(float32\[4,6\]\).*is off"
    ):
        fc.exp(x)
    assert lacking.fallback_counts() == {"exp": 1}


def test_the_plugins_reason_for_declining_is_shown(spy, scaffolded):
    x = fc.asarray(X.astype(float), device=spy(scaffolded).create().device())
    with pytest.raises(sdk.UnsupportedError, match='"only float32'):
        x + x


def test_the_policy_and_forced_ops_come_from_the_environment():
    source = """
import framework_core as fc
x = fc.asarray([0.0, 1.0])
print(fc.exp(x).tolist()[0], x.device.fallback_counts())
fc.nextafter(x, x)
"""
    env = {"DEVICE_SDK_FALLBACK": "Error", "DEVICE_SDK_FORCE_HOST": "exp, matmul"}
    done = python(source, env=env, status=1)
    assert done.stdout == "1.0 {'exp': 1}\n"
    assert "no kernel for nextafter" in done.stderr
    done = python(source, env={"DEVICE_SDK_FORCE_HOST": "expp"}, status=1)
    assert "Did you mean 'exp'" in done.stderr
    with pytest.raises(ValueError, match="allow, warn or error"), fc.fallback("strict"):
        pass


def test_a_dense_only_kernel_gets_dense_operands_through_the_plugins_copy(spy, scaffolded):
    seen = []

    def hook(slot, arguments, proceed):
        if slot == "launch" and arguments[1].input_count == 2:
            call = arguments[1]
            for t in (call.inputs[0], call.inputs[1], call.outputs[0]):
                seen.append((t.flags, t.offset % 64, t.strides[1], t.strides[0] - t.shape[1]))
        return proceed()

    x = fc.asarray(X, device=spy(scaffolded, hook=hook).create().device())
    expected = X.copy()
    for array in (x, expected):
        array.T[1:, ::-1] += array[0, 1:, None] * 2.0
        array[1:] -= array[:-1]
    np.testing.assert_array_equal(x.numpy(), expected)
    assert set(seen) == {(0, 0, 1, 0)}


def test_adapting_through_host_memory_counts_as_fallback(spy, scaffolded):
    x = fc.asarray(X, device=spy(scaffolded, without=["dsdk.copy"]).create().device())
    with pytest.raises(sdk.UnsupportedError, match="no kernel for copy"):
        x.T @ x
    with fc.fallback("allow"):
        np.testing.assert_allclose((x.T @ x).numpy(), X.T @ X, atol=1e-5)
    assert x.device.fallback_counts() == {"copy": 1}


def stripped(flags):
    def edit(table):
        if hasattr(table, "accepts"):
            table.accepts &= ~flags

    return edit


def test_the_host_checks_indices_for_a_kernel_that_does_not(spy):
    watched = spy(edit=stripped(C.DSDK_ACCEPTS_BAD_INDICES))
    x = fc.asarray(X, device=watched.create().device())
    with pytest.raises(IndexError, match="index -5 is out of range for an axis of 4"):
        fc.take(x, fc.asarray([0, -5], device=x.device), axis=0)
    assert "launch" not in watched.calls


def test_the_host_stands_in_for_empty_operands_and_scalars(spy):
    device = spy(edit=stripped(C.DSDK_ACCEPTS_EMPTY | C.DSDK_ACCEPTS_SCALARS)).create().device()
    nothing = fc.asarray(np.empty((2, 0)), device=device)
    assert (nothing @ nothing.T).tolist() == [[0, 0], [0, 0]]
    assert fc.prod(nothing, axis=1).tolist() == [1, 1]
    assert (fc.full(3, 2.5, device=device) - 1).tolist() == [1.5] * 3


def test_a_32_bit_device_is_given_no_huge_operand(spy):
    def hook(slot, arguments, proceed):
        result = proceed()
        if slot == "describe_device":
            arguments[2].index_bits = 32
        return result

    one = fc.asarray([1.0], device=spy(hook=hook).create().device())
    with pytest.raises(sdk.UnsupportedError, match="32 bits"):
        fc.sum(fc.broadcast_to(one, (2**31,)))


def test_keywords_are_compared_bitwise(spy):
    seen = []

    def hook(slot, arguments, proceed):
        if slot == "prepare":
            seen.append(struct.pack("d", arguments[1].attributes[0].float_value))
        return proceed()

    x = fc.asarray(X, device=spy(hook=hook).create().device())
    values = (0.0, -0.0, 1e-7, np.nextafter(1e-7, 1))
    for epsilon in values * 2:
        ops.layer_norm(x, epsilon=epsilon)
    assert seen == [struct.pack("d", value) for value in values]


def test_executables_are_cached_within_a_bound_and_released(spy, monkeypatch):
    monkeypatch.setattr(dispatch, "CACHE_SIZE", 10)
    dispatch.clear_cache()
    watched = spy()
    x = fc.asarray(np.zeros(100), device=watched.create().device())
    for size in range(1, 100):
        fc.exp(x[:size])
    x.device.synchronize()
    assert watched.live["prepare"] == 10


@given(st.floats(width=32), st.sampled_from(dtypes.FLOATS))
def test_a_float_scalar_is_rounded_as_numpy_rounds_it(value, dtype):
    with np.errstate(all="ignore"):
        expected = np.array(value, np.float32).astype(dtype).astype(float)
    actual = fc.full((), value, dtype=dtype).numpy().astype(float)
    np.testing.assert_array_equal(actual, expected)
    assert np.signbit(actual) == np.signbit(value)


@pytest.mark.parametrize("dtype", dtypes.INTEGERS, ids=str)
def test_an_integer_scalar_must_fit(dtype):
    info = np.iinfo(dtype)
    zero = fc.zeros((), dtype=dtype)
    assert [(zero + n).item() for n in (info.min, info.max)] == [info.min, info.max]
    for outside in (info.min - 1, info.max + 1, 10**400):
        with pytest.raises(OverflowError, match=f"does not fit {dtype}"):
            zero + outside


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda x: x + x.T, ValueError, r"add\(float32\[4,6\], float32\[6,4\]\).*broadcast"),
        (lambda x: x @ x, ValueError, "inner extents 6 and 4"),
        (lambda x: x & x, TypeError, "not defined for float32"),
        (lambda x: ops.softmax(x, axis=2), IndexError, "axis 2"),
        (lambda x: ops.softmax(x, axes=1), TypeError, "axes"),
        (lambda x: ops.softmax(x, axis=object()), TypeError, "not a valid value"),
        (lambda x: ops.add(x, X), TypeError, "asarray"),
        (lambda x: ops.add(x), TypeError, "operand b is missing"),
        (lambda x: ops.add(x, x, out=x[0]), ValueError, "cannot be written"),
        (lambda x: ops.add(x, x, out=fc.broadcast_to(x[0], x.shape)), ValueError, "repeats"),
        (lambda x: ops.add(*[x] * 40), sdk.UnsupportedError, "too many"),
    ],
)
def test_a_wrong_call_names_the_op_and_the_cause(call, kind, text):
    with pytest.raises(kind, match=text) as raised:
        call(fc.asarray(X))
    assert isinstance(raised.value, sdk.Error)
