"""Each function of the standard, called the same way on this namespace and on NumPy's."""

import math

import numpy as np
import pytest
from support import python, sample
from support.tensors import assert_same, counting

import device_sdk
import framework_core as fc

_rng = np.random.default_rng(0)
DATA = {
    "x": _rng.standard_normal((3, 4, 5)).astype("float32"),
    "y": _rng.standard_normal((4, 5)).astype("float32"),
    "p": _rng.uniform(0.1, 0.9, 7).astype("float32"),
    "s": np.array([np.nan, -np.inf, -2.5, -0.0, 0.0, 0.5, 1.5, np.inf], "float32"),
    "t": np.array([-1, 0, 0, 0, 0.5, 2, np.inf, np.nan, np.nan], "float32"),
    "i": _rng.integers(-3, 4, (4, 5)).astype("int32"),
    "n": np.array([2, 0, 3, 0]),
    "b": _rng.random((4, 5)) < 0.5,
    "z": np.array([3 + 4j, -1.5 - 2.5j, 0, 2j, 3 + 4j, 3 - 4j], "complex64"),
    "e": np.zeros((0, 3), "float32"),
    "o": np.array(2.5, "float32"),
}

# The text is both the test's name and its body. With NumPy as `xp` it gives the expected value.
ON_DEVICE = """
    arange(5); arange(2, 11, 3); arange(5, 0, -2); arange(3, 1); arange(0, 1, 0.25)
    arange(3, dtype=float32); arange(250, 256, dtype=uint8); linspace(0, 1, 7); linspace(0, 2j, 3)
    linspace(1, 2, 4, endpoint=False, dtype=float32); linspace(1, 2, 0)
    eye(3); eye(2, 5, k=1); eye(5, 2, k=-2, dtype=bool); eye(2, k=7); eye(0)
    full((2, 3), 7); full(2, True); full((), 1.5); full(2, o); zeros((2, 0)); ones(3, dtype=int8)
    zeros_like(i); ones_like(x, dtype=int32); full_like(y, 2); empty_like(e); empty((0, 2))
    tril(x); triu(x, k=1); tril(b, k=-1); triu(i, k=-99); tril(e)
    meshgrid(p, s, n); meshgrid(p, n, indexing="ij"); meshgrid(p); astype(x, int32)
    tan(x); sinh(s); cosh(s); asinh(s); acosh(1 / p); atanh(p); log2(p); log10(p); tanh(s)
    hypot(x, y); hypot(s, s[:, None]); logaddexp(x, y); logaddexp(s, s[:, None]); signbit(s)
    copysign(s, s[:, None]); copysign(2.0, s); copysign(x, -0.0); square(i); reciprocal(x)
    positive(x); sign(s); sign(i); sign(z); real(z); imag(z); conj(z); real(x); imag(x); conj(x)
    signbit(sign(s[1:])); round(z)
    round(s); floor(s); ceil(s); trunc(s); floor(i); ceil(i); trunc(i); round(i)
    isnan(s); isinf(s); isfinite(s); isnan(i); isinf(i); isfinite(i); isnan(z); isfinite(z)
    isinf(z); logical_and(b, i); logical_or(b, False); logical_xor(True, b); logical_not(i)
    clip(x, -0.5, y); clip(i, max=1); clip(s, min=0); clip(i, -2**40, 2**40); clip(i, -0.5, 0.5)
    where(b, y, 0); where(b, 1, i); log2(2.0 ** arange(-60, 60)) == arange(-60, 60)
    log10(asarray([1e-5, 10, 1e3, 1e15])) == asarray([-5, 1, 3, 15])
    reshape(x, (-1, 4)); reshape(x.mT, (60,)); permute_dims(x, (2, 0, -2)); moveaxis(x, 0, -1)
    moveaxis(x, (0, 1), (2, 0)); broadcast_to(y, (2, 4, 5)); broadcast_arrays(x, y, o)
    expand_dims(y, (0, -1)); squeeze(x[:1, :, :1], (0, 2)); flip(x); flip(x, axis=1); flip(o)
    unstack(x, axis=1); concat([y, i], axis=1); concat([x, y], axis=None); concat([e, e])
    stack([y, y * 2], axis=-1); roll(x, 7); roll(x, (1, -2), axis=(0, 2)); roll(e, 1, axis=0)
    roll(x, 1, axis=(0, 1)); tile(y, (2, 1, 3)); tile(x, (2,)); tile(o, ()); tile(y, (0, 2))
    repeat(y, 2); repeat(x, 3, axis=1); repeat(y, n, axis=0); repeat(y, n[:1], axis=1)
    repeat(y, n * 0, axis=0); take(x, n, axis=1); take(p, -n); take_along_axis(y, i, axis=1)
    nonzero(i); nonzero(e); count_nonzero(i, axis=0); count_nonzero(s)
    sum(x, axis=(0, 2)); sum(b); sum(e, axis=0); prod(i, axis=1, keepdims=True); mean(i); mean(o)
    var(x); var(x, axis=1, correction=1); std(x, axis=(0, 1), keepdims=True); var(i); var(z)
    var(x + 1000, axis=0) > 0; max(x, axis=0); min(i); any(b, axis=1); all(i); all(e)
    argmax(x); argmin(x, axis=1, keepdims=True); cumulative_sum(p, include_initial=True)
    cumulative_sum(i, axis=0); cumulative_prod(p); cumulative_prod(i, axis=1)
    cumulative_prod(x, axis=0, include_initial=True); cumulative_prod(e, axis=0)
    diff(x); diff(i, axis=0, n=2); diff(b); diff(y, prepend=y, append=y[:, :1]); diff(n, append=0)
    diff(p, n=9); matmul(x, y.T); matrix_transpose(x); tensordot(x, y); tensordot(p, s, axes=0)
    tensordot(x, y, axes=([2, 1], [-1, 0])); vecdot(x, y); vecdot(x, y, axis=-2); vecdot(i, i)
    searchsorted(t, s); searchsorted(t, s, side="right"); searchsorted(t[:0], y)
    searchsorted(t, 0.25); searchsorted(flip(t), y, sorter=arange(8, -1, -1))
    isin(i, n); isin(s, t, invert=True); isin(2, n); isin(i, 3); isin(y, e)
"""
WITH_A_HOST_OP = """
    asin(p); acos(p); atan(s); atan2(x, y); nextafter(s, s[:, None]); exp(z); sinh(z); vecdot(z, z)
    sort(x, axis=1); sort(i); sort(flip(t)); argsort(i, stable=True); argsort(flip(t), stable=True)
    unique_all(i); unique_all(flip(t)); unique_all(z); unique_all(o); unique_all(e)
    unique_counts(b); unique_inverse(i); sort(unique_values(i)); isin(y, x); isin(y, stack([y, -y]))
"""


def _calls(table):
    return [call.strip() for call in table.replace("\n", ";").split(";") if call.strip()]


def _compare(call):
    tensors = {name: fc.asarray(array) for name, array in DATA.items()}
    with np.errstate(all="ignore"):
        expected = eval(call, vars(np) | DATA)
    tolerance = 0.0 if "nextafter" in call else 4e-6
    assert_same(eval(call, vars(fc) | tensors), expected, rtol=tolerance, atol=tolerance)
    for name, array in DATA.items():
        assert_same(tensors[name], array)


@pytest.mark.parametrize("call", _calls(ON_DEVICE))
def test_a_function_gives_numpys_result_without_fallback(call):
    _compare(call)


@pytest.mark.heavy
def test_the_functions_need_no_fallback_on_opencl(monkeypatch):
    monkeypatch.setenv("DEVICE_SDK_DEVICE", "opencl_gpu")
    for call in sample(_calls(ON_DEVICE), 12):
        print(call)
        _compare(call)


@pytest.mark.parametrize("call", _calls(WITH_A_HOST_OP))
def test_a_rare_function_gives_numpys_result_through_the_host(call):
    with fc.fallback("allow"):
        _compare(call)


def test_a_descending_sort_is_stable():
    values = [1.0, 0.0, math.nan, -0.0, 1.0]
    with fc.fallback("allow"):
        assert fc.argsort(fc.asarray(values), descending=True).tolist() == [2, 0, 4, 1, 3]
        ordered = fc.sort(fc.asarray(values), descending=True)
        assert fc.sort(fc.asarray([1, 3, 2]), descending=True).tolist() == [3, 2, 1]
    assert fc.signbit(ordered).tolist()[3:] == [False, True]


def test_arange_reaches_the_ends_of_64_bits():
    top = range(2**64 - 1, 0, -(2**63) - 5)
    assert fc.arange(top.start, top.stop, top.step, dtype=fc.uint64).tolist() == list(top)
    assert fc.arange(2**70, 2**72, 2**71, dtype=fc.float64).tolist() == [2.0**70, 3 * 2.0**70]


def test_half_types_are_rounded_once():
    values = np.full(600, 300, "float16") * np.tile(np.float16([1, -1]), 300)
    assert_same(fc.std(fc.asarray(values)), np.float16(300))
    x = fc.asarray([300.0, 300.0, 1 / 256], dtype=fc.float16)
    assert fc.cumulative_prod(x).tolist() == [300, math.inf, np.float16(90000 / 256)]


def test_the_variance_without_degrees_of_freedom_is_nan():
    assert math.isnan(fc.var(fc.asarray([1.0, 2.0]), correction=2))


def test_clip_keeps_the_dtype_of_its_operand():
    assert_same(fc.clip(fc.ones(2, dtype=fc.float32), fc.zeros(2)), np.ones(2, "float32"))


@pytest.mark.parametrize(
    "call",
    _calls("""
        tile(y, (1,)); roll(y, 0); roll(y, (), axis=()); repeat(y, 1); positive(y); conj(y)
        diff(y, n=0); cumulative_prod(y[0, :1]); clip(y); astype(y, float32); meshgrid(y[0])[0]
    """),
)
def test_a_result_that_is_no_view_never_aliases_its_operand(call):
    y = fc.asarray(DATA["y"])
    eval(call, vars(fc) | {"y": y})[...] = 0
    assert_same(y, DATA["y"])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        ("reshape(y, (7,))", ValueError, r"^reshape\(float32\[4,5\]\): cannot reshape"),
        ("reshape(y.T, -1, copy=False)", ValueError, "without a copy"),
        ("stack([x, y])", ValueError, r"^stack\(float32\[3,4,5\], float32\[4,5\]\): the shapes"),
        ("concat([y, [1]])", TypeError, "list is not a tensor; use asarray"),
        ("concat([])", ValueError, "at least one"),
        ("var(y, axis=2)", IndexError, r"^var\(float32\[4,5\]\): axis 2 is out of range"),
        ("sum([1, 2])", TypeError, "^sum: list is not a tensor"),
        ("add(x, p)", ValueError, r"^add\(float32\[3,4,5\], float32\[7\]\): shapes"),
        ("bitwise_and(y, i)", TypeError, r"^bitwise_and\(float32\[4,5\], int32\[4,5\]\)"),
        ("tensordot(y, y, axes=1)", ValueError, "contracted extents"),
        ("vecdot(y, y[:, :1])", ValueError, "5 and 1 differ"),
        ("squeeze(y, 0)", ValueError, "not 1"),
        ("repeat(y, -n, axis=0)", ValueError, "negative"),
        ("repeat(y, p)", TypeError, "integers"),
        ("tile(y, (-1,))", ValueError, "-1 times"),
        ("cumulative_sum(y)", ValueError, "axis must be given"),
        ("max(e, axis=0)", ValueError, "no element"),
        ("arange(0, 1, 0)", ValueError, "step"),
        ("arange(0, inf)", ValueError, "finite"),
        ("arange(300, dtype=uint8)", OverflowError, "does not fit uint8"),
        ("arange('3')", TypeError, "not int or float"),
        ("zeros(-1)", ValueError, "^zeros"),
        ("tril(p)", ValueError, "matrices"),
        ("searchsorted(p, p, side='up')", ValueError, "left, right"),
        ("logical_and(b, 'yes')", TypeError, "str"),
        ("finfo(i)", TypeError, "not a floating"),
        ("iinfo(bool)", TypeError, "not an integer"),
        ("isdtype(int8, 'integer')", ValueError, "Did you mean"),
        ("x.__array_namespace__(api_version='1999.12')", ValueError, "2025.12"),
    ],
)
def test_an_error_names_the_call_and_the_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        eval(call, vars(fc) | {name: fc.asarray(array) for name, array in DATA.items()})
    assert isinstance(caught.value, device_sdk.Error)


def test_dtype_functions_answer_as_numpy_does():
    info = fc.__array_namespace_info__()
    assert info.dtypes() == np.__array_namespace_info__().dtypes()
    assert info.default_dtypes() == np.__array_namespace_info__().default_dtypes()
    for a in info.dtypes().values():
        for kind in ("bool", "integral", "numeric", ("real floating", "unsigned integer")):
            assert fc.isdtype(a, kind) == np.isdtype(a, kind)
        for b in info.dtypes().values():
            assert fc.can_cast(a, b) == np.can_cast(a, b)
            assert fc.result_type(fc.empty(0, dtype=a), b, 1.0) == np.result_type(a, b, 1.0)
    assert fc.finfo(fc.complex64) == fc.finfo(fc.float32)
    assert fc.finfo(fc.bfloat16).eps == 2**-7
    assert (fc.iinfo(fc.int8).min, fc.iinfo(fc.uint64).max) == (-128, 2**64 - 1)


def test_the_namespace_describes_itself():
    info = fc.__array_namespace_info__()
    assert fc.ones(1).__array_namespace__(api_version="2024.12") is fc
    assert {"custom_cpu:0", "opencl_gpu:0"} <= set(map(str, info.devices()))
    assert info.default_device() is fc.ones(1).device
    rank = info.capabilities()["max dimensions"]
    assert fc.tile(fc.ones((1,) * rank), (2,)).size == 2
    with pytest.raises(device_sdk.Error, match=str(rank)):
        fc.ones((1,) * (rank + 1))


def test_importing_the_namespace_loads_no_plugin_and_no_large_library():
    loaded = python("import sys, framework_core; print(*sys.modules)").stdout.split()
    assert not {"pyopencl", "onnx", "torch", "device_sdk_custom_cpu"} & set(loaded)


def test_gradients_flow_through_the_compositions():
    weights = fc.asarray(counting(5, dtype="float64"))

    def loss(x):
        y = fc.roll(fc.tile(x, (2,)), 1)[[0, 3, 3, 7, 2]] * fc.cumulative_prod(x)[-1]
        y[y > 1] = fc.std(x)
        return fc.vecdot(fc.copysign(y, -1.0), weights) + fc.sum(fc.diff(fc.repeat(x, 2)) ** 2)

    point = np.array([0.5, 1.7, -0.6, -2.0])
    x = fc.asarray(point)
    x.requires_grad = True
    loss(x).backward()
    steps = np.eye(4) * 1e-6
    slopes = [
        float(loss(fc.asarray(point + h)) - loss(fc.asarray(point - h))) / 2e-6 for h in steps
    ]
    assert_same(x.grad, np.array(slopes), rtol=1e-6)
