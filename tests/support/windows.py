"""Convolutions and poolings on a device, against the catalogue's references.

The values are small whole numbers, so every order of summation gives the same result.
"""

import numpy as np
from hypothesis import strategies as st

import framework_core as fc
from device_sdk.ops import CATALOGUE
from framework_core.core.tensor import ops

#: Past the blocks, bands, tiles and shares of both plugins: x, the weight, and the keywords.
LAYERS = [
    ((1, 70, 7, 7), (200, 70, 3, 3), {"padding": 1}),  # a last panel of one column
    ((1, 300, 14, 14), (20, 300, 1, 1), {}),
    ((1, 300, 1, 1), (20, 300, 1, 1), {}),
    ((1, 40, 9, 9), (5, 40, 1, 1), {}),
    ((1, 3, 45, 50), (14, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((1, 2, 20, 20), (3, 2, 18, 17), {"padding": 1}),  # more taps than a block has terms
    ((2, 1, 9, 20), (7, 1, 3, 20), {}),  # one window across, as in a text classifier
    ((2, 2, 15, 4), (3, 2, 9, 2), {"dilation": (2, 1), "padding": (1, 0)}),
    ((64, 4, 8, 8), (8, 4, 3, 3), {"padding": 1}),
    ((37, 6, 5, 3), (9, 2, 2, 2), {"groups": 3}),
    ((6, 32, 48, 48), (4, 16, 7, 7), {"stride": 2, "padding": 3, "groups": 2}),
    ((2, 3, 37, 70), (5, 3, 4, 4), {"stride": 4, "dilation": (1, 6)}),
    ((2, 19, 70, 130), (19, 1, 3, 3), {"padding": (1, 2, 0, 1), "groups": 19}),
    ((1, 2, 60, 900), (2, 1, 2, 2), {"stride": (7, 2), "padding": (20, 0), "groups": 2}),
]
POOLS = [
    ((3, 7, 70, 130), {"kernel_size": 3, "stride": 2, "padding": 1}),
    ((1, 2, 41, 900), {"kernel_size": 2, "stride": (9, 3)}),  # rows in no window
    ((1, 2, 30, 400), {"kernel_size": (5, 2), "stride": 1, "padding": (4, 0, 3, 1)}),
    ((2, 300, 7, 7), {"kernel_size": 7}),
]


def whole_numbers(shape, dtype):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def check(device, name, operands, channels_last, constant=None, **keywords):
    """Returns a gradient for the result. `constant` is the position of an operand to freeze."""

    def place(x):
        if not channels_last or x.ndim != 4:
            return fc.asarray(x, device=device)
        stored = fc.asarray(x.transpose(0, 2, 3, 1).copy(), device=device)
        return fc.permute_dims(stored, (0, 3, 1, 2))

    (expected,) = CATALOGUE[name].evaluate(*operands, **keywords)
    out = place(np.full_like(expected, np.nan))
    given = [*map(place, operands)]
    if constant is not None:
        given[constant] = fc.asarray(operands[constant], device=device)
        given[constant]._freeze()
    actual = getattr(ops, name)(*given, out=out, **keywords).numpy()
    tolerance = 8 * np.finfo(expected.dtype).eps if name.startswith("avg") else 0
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name)
    return whole_numbers(expected.shape, expected.dtype)


def check_convolution(device, layer, dtype=np.float32, channels_last=False):
    shape, filters, keywords = layer
    x, weight, bias = (whole_numbers(s, dtype) for s in (shape, filters, filters[:1]))
    grad = check(device, "conv2d", [x, weight, bias], channels_last, **keywords)
    check(
        device,
        "fused_conv2d",
        [x, weight, bias, grad],
        channels_last,
        activation="relu",
        **keywords,
    )
    for name, operands, size in [
        ("conv2d_input_grad", [grad, weight], {"input_size": shape[2:]}),
        ("conv2d_weight_grad", [x, grad], {"kernel_size": filters[2:]}),
    ]:
        check(device, name, operands, channels_last, **size, **keywords)


def check_pooling(device, pool, dtype=np.float32, channels_last=False):
    shape, keywords = pool
    x = whole_numbers(shape, dtype)
    grad = check(device, "max_pool2d", [x], channels_last, **keywords)
    check(device, "max_pool2d_grad", [x, grad], channels_last, **keywords)
    keywords = {**keywords, "count_include_pad": False}
    check(device, "avg_pool2d", [x], channels_last, **keywords)
    check(device, "avg_pool2d_grad", [grad], channels_last, input_size=shape[2:], **keywords)


@st.composite
def layers(draw):
    """With strides and dilations that share factors with each other and with a vector's length."""

    def several(count, low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(count))

    kernel, stride, dilation = several(2, 1, 4), several(2, 1, 9), several(2, 1, 6)
    padding, (batch, groups, channels, filters) = several(4, 0, 5), several(4, 1, 3)
    size = [
        max((kernel[axis] - 1) * dilation[axis] - sum(padding[axis::2]), 0) + more
        for axis, more in enumerate(several(2, 1, 40))
    ]
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (batch, groups * channels, *size), (groups * filters, channels, *kernel), keywords
