"""Fourier transforms against NumPy, and the signal operators against ONNX Runtime."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import nodes
from support.nodes import floats

import device_sdk as sdk

agree, run = (functools.partial(f, domain="") for f in (nodes.agree, nodes.run))
brief, flags, i64 = settings(max_examples=20), st.booleans(), np.int64


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]


# One product, two, a prime, twice a prime, and factors that are split again.
@pytest.mark.parametrize("n", [1, 2, 20, 256, 400, 257, 2 * 263, 2**17])
@pytest.mark.parametrize(("parts", "dtype"), [(1, np.float32), (2, np.float64)])
def test_a_transform_of_any_length_is_as_exact_as_its_type(n, parts, dtype):
    x = floats(2, n, parts).astype(dtype)
    for inverse, transform in enumerate((np.fft.fft, np.fft.ifft)):
        (y,), expected = run("DFT", [x], inverse=inverse), transform(as_complex(x))
        assert y.dtype == dtype
        assert (
            np.abs(as_complex(y) - expected).max() < 16 * np.finfo(dtype).eps * abs(expected).max()
        )


@brief
@given(st.integers(2, 9), st.none() | st.integers(1, 12), st.sampled_from([0, 1, -2]), flags)
def test_one_sided_transforms_cut_and_pad_as_numpys_do(n, length, axis, inverse):
    x = floats(n, n + 1, 3, 1 + inverse)
    transform = np.fft.irfft if inverse else np.fft.rfft
    signal = as_complex(x) if inverse else x[..., 0]
    (y,) = run("DFT", [x, length and i64(length), i64(axis)], inverse=inverse, onesided=1)
    assert y.shape[-1] == 2 - inverse
    np.testing.assert_allclose(as_complex(y), transform(signal, length, axis % 4), atol=1e-5)


@pytest.mark.parametrize("attributes", [{}, {"axis": 2, "onesided": 1}, {"inverse": 1}])
def test_the_axis_is_an_attribute_in_opset_17(attributes):
    agree("DFT", [floats(2, 6, 5, 1), i64(8)], opset=17, **attributes)


@brief
@given(st.integers(1, 9), st.sampled_from([4, 7, 20]), flags, flags, flags)
def test_stft(step, length, windowed, onesided, flat):
    x = floats(2, 41) if flat else floats(2, 41, 1)
    last = [floats(length)] if windowed else [None, i64(length)]
    agree("STFT", [x, i64(step), *last], onesided=onesided)


def test_stft_of_a_complex_signal():
    x, window = floats(2, 30, 2), floats(8)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), 8, 1)[:, ::3]
    (y,) = run("STFT", [x, i64(3), window], onesided=0)
    np.testing.assert_allclose(as_complex(y), np.fft.fft(frames * window), atol=1e-5)


def test_a_bin_that_cancels_still_has_a_phase():
    """Kokoro divides the two parts, and one NaN would spoil its whole utterance."""
    (y,) = run("STFT", [np.ones((1, 20, 1), np.float32), i64(5), None, i64(20)])
    assert y[0, 0, -1, 0] == 0 < abs(y[0, 0, -1, 1]) < 1e-12


@pytest.mark.parametrize(
    "given", [(8, 16, 8192, 0, 4096), (80, 400, 16000, 0, 8000), (40, 511, 22050, 125.5, 7600)]
)
def test_mel_weights(given):
    agree("MelWeightMatrix", [*map(i64, given[:3]), *map(np.float32, given[3:])], tolerance=1e-7)


@pytest.mark.parametrize("kind", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(kind, periodic):
    agree(kind, [i64(400)], periodic=periodic)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "text"),
    [
        ("DFT", [floats(1, 4, 3)], {}, "last axis must have 1 element"),
        ("DFT", [floats(1, 4, 2), None, i64(-1)], {}, "cannot be transformed"),
        ("DFT", [floats(1, 4, 2), i64(0)], {}, "dft_length must be positive"),
        ("DFT", [floats(1, 4, 2)], {"onesided": 1}, "needs a real input"),
        ("DFT", [floats(1, 4, 2), i64(2**40)], {}, "taps|memory|bytes"),
        ("STFT", [floats(1, 9, 1), i64(0), floats(4)], {}, "frame_step must be positive"),
        ("STFT", [floats(1, 9, 1), i64(1), floats(4), i64(5)], {}, "a vector of 5"),
        ("STFT", [floats(1, 3, 1), i64(1), floats(4)], {}, "longer than the signal"),
        ("MelWeightMatrix", [*map(i64, (4, 16, 100)), *np.float32([0, 90])], {}, "half the sample"),
    ],
)
def test_bad_input_is_named(kind, inputs, attributes, text):
    with pytest.raises(sdk.Error, match=text):
        run(kind, inputs, **attributes)
