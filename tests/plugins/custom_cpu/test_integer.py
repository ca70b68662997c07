"""The 8-bit kernels where conformance does not reach: across blocks, and with constant weights."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import windows
from support.layouts import LAYOUTS, place
from support.packing import frozen, packed_bytes

import framework_core as fc
from device_sdk.ops import CATALOGUE
from framework_core.core.tensor import ops

BYTES = (np.int8, np.uint8)
any_device = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)

LAYERS = [
    *windows.LAYERS,
    ((3, 70, 9, 11), (70, 1, 3, 3), {"padding": 1, "groups": 70}),
    ((2, 30, 6, 5), (90, 1, 2, 3), {"padding": 2, "dilation": 2, "groups": 30}),
    ((2, 3, 6, 5), (51, 1, 3, 3), {"groups": 3}),  # enough filters for a panel
    ((2, 72, 5, 7), (140, 36, 1, 1), {"groups": 2}),
]


def draw(rng, shape, dtype):
    return rng.integers(0, 256, shape).astype(dtype)


def weights(rng, shape, dtype, kind):
    """Values that take one narrow step, or sometimes up to four, or the wide form."""
    values = rng.integers(-128, 128, shape)
    if kind != "full":
        outliers = rng.random(shape) < (0.003 if kind == "outliers" else 0)
        values = np.where(outliers, np.where(values < 0, -128, 127), values // 4)
    return (values + 128 * (dtype == np.uint8)).astype(dtype)


def on(device, *arrays):
    return [None if x is None else fc.asarray(x, device=device) for x in arrays]


def product(a, b, a_zero=0, b_zero=0):
    return ((a.astype(float) - a_zero) @ (b.astype(float) - b_zero)).astype(np.int64)


@pytest.mark.parametrize("kind", ["small", "outliers", "full"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_constant_weight_serves_every_number_of_rows_and_zero_point(device, layout, kind):
    rng = np.random.default_rng(0)
    for a_type, b_type in zip(BYTES, BYTES[::-1], strict=True):
        b = weights(rng, (531, 150), b_type, kind)
        weight, sizes = frozen(b, device, layout), set()
        for m in (1, 18, 71):
            a, zeros = (
                draw(rng, (2, m, 531), a_type),
                [draw(rng, (), a_type), draw(rng, 150, b_type)],
            )
            y = ops.integer_matmul(place(a, layout, device), weight, *on(device, *zeros))
            np.testing.assert_array_equal(y.numpy(), product(a, b, *zeros))
            sizes.add(packed_bytes(device))
        assert len(sizes) == 1


@pytest.mark.parametrize("kind", ["small", "full"])
def test_without_vnni_only_small_weights_are_kept_in_8_bits(device, kind):
    b = weights(np.random.default_rng(0), (512, 128), np.int8, kind)
    weight = frozen(b, device)
    ops.integer_matmul(*on(device, np.ones((1, 512), np.uint8)), weight)
    path = device.info.name
    is_narrow = kind == "small" and "portable" not in path
    size = 1 if is_narrow or "vnni" in path or "bf16" in path else 2
    assert size <= packed_bytes(device) / b.size < size + 0.1


@any_device
@given(
    st.lists(
        st.sampled_from([-128, -127, -65, -64, -33, -1, 0, 1, 32, 33, 64, 65, 127]),
        min_size=8,
        max_size=8,
    ),
    st.integers(0, 39),
)
def test_no_partial_sum_saturates(device, terms, column):
    """Every choice of 0 or 255 meets one step of large weights, among enough small ones."""
    b = np.ones((64, 40), np.int8)
    b[8:16, column] = terms
    a = np.tile(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 255, 8)
    y = ops.integer_matmul(*on(device, a), frozen(b, device))
    np.testing.assert_array_equal(y.numpy(), product(a, b))


@pytest.mark.parametrize("value", [-128, -32, 32, 127])
@pytest.mark.heavy
def test_long_sums_wrap(device, value):
    a, b = np.full((2, 270_001), 255, np.uint8), np.full((270_001, 16), value, np.int8)
    y = ops.integer_matmul(*on(device, a), frozen(b, device))
    np.testing.assert_array_equal(y.numpy(), np.int64(270_001 * 255 * value).astype(np.int32))


def test_each_view_of_a_constant_has_its_own_copy(device):
    rng = np.random.default_rng(0)
    a, b = draw(rng, (3, 64), np.uint8), draw(rng, (2, 64, 64), np.int8)
    weight = frozen(b, device)
    for index in (0, 1, np.s_[:], np.s_[0, :, 3:], np.s_[0, ::-1]):
        y = ops.integer_matmul(*on(device, a), weight[index])
        np.testing.assert_array_equal(y.numpy(), product(a, b[index]))


def test_without_room_for_a_copy_the_result_is_the_same(create_plugin):
    rng, device = np.random.default_rng(0), create_plugin(memory_limit=3 << 19).device(0)
    a, b = draw(rng, (5, 512), np.uint8), weights(rng, (512, 2048), np.int8, "small")
    weight = frozen(b, device)
    np.testing.assert_array_equal(ops.integer_matmul(*on(device, a), weight).numpy(), product(a, b))
    assert packed_bytes(device) < b.size / 100


def check_layer(device, name, x, weight, kind, keywords):
    """Scales are powers of two, so each output has one right value, ties included."""
    rng = np.random.default_rng(x + weight)
    x_type, weight_type = rng.choice(BYTES, 2)
    channels = weight[0] if name == "conv2d" else weight[1]
    factors = [draw(rng, x, x_type), weights(rng, weight, weight_type, kind or "full")]
    factors += [draw(rng, (), x_type), draw(rng, channels, weight_type)]
    given = on(device, *factors)
    if kind:
        given[1]._freeze()
    integer = "integer_conv2d" if name == "conv2d" else "integer_matmul"
    (sums,) = CATALOGUE[integer].evaluate(*factors, **keywords)
    np.testing.assert_array_equal(getattr(ops, integer)(*given, **keywords).numpy(), sums)

    scales = np.exp2(rng.integers(-9, -6, channels)).astype(np.float32)
    bias = rng.integers(-9, 9, channels).astype(np.float32)
    residual = rng.integers(-9, 9, sums.shape).astype(np.float32)
    by_channel = np.s_[:, None, None] if name == "conv2d" else np.s_[:]
    y = (
        np.maximum(sums.astype(np.float32) * scales[by_channel] / 2 + bias[by_channel], 0)
        + residual
    )
    given += on(device, np.float32(0.5), scales, bias, residual)
    layer, keywords = getattr(ops, f"quantized_{name}"), {**keywords, "activation": "relu"}
    np.testing.assert_array_equal(layer(*given, **keywords).numpy(), y)
    levels = layer(*given, *on(device, np.float32(2), np.int8(-101)), **keywords)
    np.testing.assert_array_equal(levels.numpy(), np.clip(np.rint(y / 2) - 101, -128, 127))


@pytest.mark.parametrize("kind", [None, "outliers"])
@pytest.mark.parametrize(("m", "k", "n"), [(300, 70, 131), (37, 7000, 17), (130, 3, 5)])
def test_linear_layers_that_cross_blocks(device, m, k, n, kind):
    check_layer(device, "linear", (m, k), (k, n), kind, {})


@pytest.mark.parametrize("kind", [None, "outliers"])
@pytest.mark.parametrize(("x", "weight", "keywords"), LAYERS)
@pytest.mark.heavy
def test_convolutions_that_cross_blocks(device, x, weight, keywords, kind):
    check_layer(device, "conv2d", x, weight, kind, keywords)


@any_device
@given(windows.layers(), st.sampled_from([None, "small", "full"]))
def test_any_geometry(device, layer, kind):
    x, weight, keywords = layer
    check_layer(device, "conv2d", tuple(x), tuple(weight), kind, keywords)


@pytest.mark.parametrize("scale", [0.1, 1 / 3, 0.0234375, 7e-35, 3e33, -0.7])
def test_quantize_rounds_the_true_quotient_beside_every_tie(device, scale):
    scale = np.float32(scale)
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * scale
    near = (ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    x = np.random.default_rng(0).integers(-99, 99, (near.size, 64)).astype(np.float32) * scale
    x[:, 5] = near.ravel()  # each among values that are far from a tie
    levels = ops.quantize(*on(device, x, scale, np.uint8(120)))
    np.testing.assert_array_equal(levels.numpy(), np.clip(np.rint(x / scale) + 120, 0, 255))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dynamic_quantize_gathers_the_range_of_every_thread(device, layout):
    x = np.random.default_rng(0).standard_normal((301, 517), np.float32)
    x[0, 0], x[-1, -1] = 12.0, -20.0
    scale = np.float32(32) / np.float32(255)
    out, found, zero = (y.numpy() for y in ops.dynamic_quantize(place(x, layout, device)))
    assert (found, zero) == (scale, 159)
    np.testing.assert_array_equal(out, np.clip(np.rint(x / scale) + 159, 0, 255))
    x[150, 3] = np.nan
    assert np.isnan(ops.dynamic_quantize(place(x, layout, device))[1].numpy())
