"""ONNX Runtime's fused products and convolutions, against ONNX Runtime.

Quantised weights are uint8 or small, since its products of uint8 and int8 saturate without VNNI.
"""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.nodes import agree, both, floats, random_bytes

flags, f32, u8 = st.booleans(), np.float32, np.uint8


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *[(name, None) for name in ("Relu", "Tanh", "Sigmoid")],
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
@pytest.mark.parametrize("added", [[], [floats(4), floats(2, 4, 3, 3)]])
def test_fused_conv(activation, parameters, added):
    window = {"group": 2, "strides": [2, 2], "pads": [1, 1, 1, 0]}
    inputs = [floats(2, 4, 5, 6), floats(4, 2, 3, 3), *added]
    agree("FusedConv", inputs, activation=activation, activation_params=parameters, **window)


@pytest.mark.parametrize(
    ("activation", "names"),
    [
        *[(name, "") for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")],
        *[(name, "alpha") for name in ("LeakyRelu", "Elu", "ThresholdedRelu")],
        *[(name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")],
        ("Selu", "alpha gamma"),
    ],
)
def test_fused_gemm(activation, names):
    parameters = {f"activation_{name}": 0.3 + i for i, name in enumerate(names.split())}
    inputs = [floats(3, 4), floats(5, 4), floats(5)]
    agree("FusedGemm", inputs, activation=activation, transB=1, alpha=0.5, **parameters)


@pytest.mark.parametrize("chosen", list(itertools.product((0, 1), repeat=4)))
def test_fused_matmul(chosen):
    names = "transA", "transB", "transBatchA", "transBatchB"
    inputs = [floats(3, 3, 3, 3), floats(3, 3, 3, 3, seed=1)]
    agree("FusedMatMul", inputs, fed=2, alpha=0.3, **dict(zip(names, chosen, strict=True)))


def test_fused_matmul_does_not_transpose_a_vector():
    agree("FusedMatMul", [floats(4), floats(2, 5, 4)], transA=1, transB=1)


@pytest.mark.parametrize(
    ("stack", "columns"), [((), ()), ((), (5,)), ((2,), ()), ((2,), (2, 1, 5))]
)
def test_products_with_quantised_weights(stack, columns):
    b, scale, zero = random_bytes(*stack, 8, 5), np.abs(floats(*columns)), random_bytes(*columns)
    agree("DynamicQuantizeMatMul", [floats(2, 3, 8), b, scale, zero, floats(5)])
    agree("DynamicQuantizeMatMul", [floats(2, 3, 8), b, scale])
    agree(
        "MatMulIntegerToFloat", [random_bytes(2, 3, 8), b, f32(0.1), scale, u8(7), zero, floats(5)]
    )


@settings(max_examples=12)
@given(st.sampled_from(["forward", "reverse", "bidirectional"]), flags, flags, flags)
def test_dynamic_quantize_lstm(direction, per_channel, signed, complete):
    count = 1 + (direction == "bidirectional")
    w, r = random_bytes(count, 5, 12), random_bytes(count, 3, 12)
    shape = (count, 12) if per_channel else (count,)
    qparams = [
        np.abs(floats(*shape)) / 100,
        np.full(shape, 0 if signed else 125, "ui"[signed] + "1"),
    ]
    w, r = (x.view(np.int8) // 2 if signed else x for x in (w, r))
    states = [floats(count, 1, 3, seed=i) for i in range(2)]
    optional = [floats(count, 24), np.int32([4]), *states, floats(count, 9)]
    inputs = [floats(4, 1, 5), w, r, *(optional if complete else [None] * 5), *qparams * 2]
    agree("DynamicQuantizeLSTM", inputs, "y h c", direction=direction, hidden_size=3)


def test_quantised_images_with_their_channels_last():
    x, window = random_bytes(2, 5, 6, 4), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}
    agree("NhwcMaxPool", [x], **window)
    inputs = [x, f32(0.02), u8(99), random_bytes(3, 4, 3, 2), f32(0.01), u8(128), f32(0.1), u8(90)]
    for pair in both("QLinearConv", inputs, channels_last=1, **window):
        np.testing.assert_allclose(*pair, atol=1)


def test_quantising_to_16_bits():
    qparams = f32([0.01, 0.02, 1e-5]), np.uint16([9, 30000, 500])
    agree("QuantizeLinear", [floats(2, 3), *qparams], axis=1, tolerance=0)
    agree("DequantizeLinear", [random_bytes(2, 6).view(np.uint16), *qparams], axis=1)
