"""Division and square root on a simulated device that rounds them as badly as it may, or worse."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest
from device_sdk_opencl_gpu.kernels import sources
from device_sdk_opencl_gpu.runtime import programs
from plugins.opencl_gpu.driver import Driver

from device_sdk import dtypes
from plugins.opencl_gpu import cases, int8_cases

f32 = dtypes.float32
#: Moves a finite result by 1 to 16 ulps, either way, as its own bits decide.
SLOPPY = """
#if IS_FLOAT
INLINE value_v sloppy(value_v x) {
  mask_v error = AS(int, AS(uint, x) * 2654435761u + 0x71234567u) >> 27;
  error += error >= 0 ? (mask_v)1 : (mask_v)0;
  return (fabs(x) > 1e-37f) & (fabs(x) < 1e38f) ? AS(float, AS(int, x) + error) : x;
}
#endif
"""


def sloppy_driver(rounds_correctly):
    driver, text = Driver(variant="cpu"), sources.text
    profile = driver.device.profile
    driver.device.profile = dataclasses.replace(profile, rounds_correctly=rounds_correctly)

    def altered(file):
        if file != "division.cl":
            return text(file)
        source = text(file).replace("return a / b;", "return sloppy(a / b);")
        return SLOPPY + source.replace("return sqrt(x);", "return sloppy(sqrt(x));")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "text", altered)
        sources.instance.cache_clear()
        yield driver
    sources.instance.cache_clear()


@pytest.fixture(scope="class")
def sloppy():
    yield from sloppy_driver(False)


@pytest.fixture
def lying():
    yield from sloppy_driver(True)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def floats(seed, count=2**20):
    """Any bits; then with short significands, whose quotients are often exact or ties."""
    rng = np.random.default_rng(seed)
    bits = rng.integers(0, 2**32, count, np.uint32)
    bits[::2] &= np.uint32(0xFFFFFFFF) << rng.integers(15, 24, count // 2, np.uint32)
    bits[::5] &= 0x81FFFFFF  # subnormal, or nearly
    bits[::7] |= 0x007FFFF0
    return bits.view(f32)


def test_the_simulated_device_truncates_wrongly_if_it_is_trusted(lying):
    whole = np.arange(1, 100, dtype=f32)
    assert (np.trunc(lying.run("divide", [41 * whole, f32.type(41)], whole * 0)) != whole).any()
    assert (lying.run("sqrt", [whole * whole], whole * 0) != whole).all()


def test_correct_rounding_is_asked_for_where_the_device_offers_it(tmp_path, monkeypatch):
    asked, build = [], programs.cl.Program.build

    def recording(program, options, **keywords):
        asked.append("-cl-fp32-correctly-rounded-divide-sqrt" in options)
        return build(program, options, **keywords)

    device = Driver().device
    monkeypatch.setattr(programs.cl.Program, "build", recording)
    for offered in (True, False):
        monkeypatch.setattr(programs, "rounds_correctly", lambda device, offered=offered: offered)
        programs.build(device.context, "kernel void f(global int *x) { *x = 0; }", device.cache)
    assert asked == [True, False]


class TestWithoutCorrectRounding:
    def test_a_quotient_has_the_bits_of_ieee_754(self, sloppy):
        a, b = floats(0), np.random.default_rng(1).permutation(floats(2))
        with np.errstate(all="ignore"):
            assert_same_bits(sloppy.run("divide", [a, b], np.empty_like(a)), a / b)

    def test_a_root_has_the_bits_of_ieee_754(self, sloppy):
        every_eighth = np.arange(0x3F800000, 0x40800000, 8, np.uint32).view(f32)  # from 1 to 4
        x = np.concatenate([floats(3), every_eighth, np.arange(4096, dtype=f32) ** 2])
        with np.errstate(all="ignore"):
            assert_same_bits(sloppy.run("sqrt", [x], np.empty_like(x)), np.sqrt(x))

    def test_a_chain_truncates_whole_quotients(self, sloppy):
        a, b = np.array([[41, 82, 123, 47], [41, 41, 41, 47]], f32)
        out = np.zeros(4, f32)
        sloppy.run_graph([a, b], [("divide", (0, 1), f32), ("trunc", (2,), f32)], {3: out})
        assert out.tolist() == [1, 2, 3, 1]

    def test_floor_division_is_exact_up_to_2_to_the_24(self, sloppy):
        a, b = np.random.default_rng(4).integers(1, [[2**24], [8]], (2, 5000))
        for op, expected in [("floor_divide", a // b), ("remainder", a % b)]:
            cases.check(sloppy, op, [a.astype(f32), b.astype(f32)], expected, f32)

    def test_quantize_rounds_ties_to_even(self, sloppy):
        scale, x = f32.type(41), np.arange(-255, 255, dtype=f32) * 20.5
        expected = np.array([round(Fraction(n, 2)) for n in range(-255, 255)])
        inputs = [x, np.array(scale), None]
        cases.check(sloppy, "quantize", inputs, expected, np.dtype("int8"), axis=0)

    def test_quantize_near_ties_with_scales_of_every_size(self, sloppy):
        int8_cases.check_ties(sloppy)

    def test_equal_values_are_their_own_mean(self, sloppy):
        values = np.arange(1, 50, dtype=f32)[:, None]
        x = np.repeat(values, 41, 1)
        cases.check(sloppy, "mean", [x], values, f32, axes=(1,))
        cases.check(sloppy, "layer_norm", [x, None, None], x * 0, f32, epsilon=1e-12)
        cases.check(sloppy, "softmax", [values], values * 0 + 1, f32, axis=1)
