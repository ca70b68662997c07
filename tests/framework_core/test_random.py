import math

import numpy as np
import pytest

import framework_core as fc
from device_sdk import DTypeError, InvalidArgumentError, dtypes
from framework_core import random


def test_the_first_block_is_philoxs_known_answer():
    # From the test vectors of Random123, for a zero key and counter.
    assert random.Generator(0).bits(4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_calls_continue_one_sequence_from_whole_blocks():
    whole, generator = random.Generator(2**64 - 1).bits(12).tolist(), random.Generator(2**64 - 1)
    assert generator.bits(5).tolist() == whole[:5]
    assert generator.bits((0, 3)).shape == (0, 3)
    state = generator.state_dict()
    assert generator.bits((2, 2)).tolist() == [whole[8:10], whole[10:]]
    restored = random.Generator()
    restored.load_state_dict(state)
    assert restored.bits(4).tolist() == whole[8:]


def test_seed_restarts_the_default_generator():
    draws = []
    for seed in (1, 1, 2):
        random.seed(seed)
        draws.append(random.normal(3).tolist())
    assert draws[0] == draws[1] != draws[2]


def distance(values, distribution):
    """Kolmogorov and Smirnov's statistic, which passes 1.95 once in a thousand times."""
    expected = np.array([distribution(x) for x in np.sort(values.astype(np.float64))])
    return np.abs(expected - np.arange(len(values)) / len(values)).max() * math.sqrt(len(values))


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_values_have_their_distribution(dtype):
    generator = random.Generator(3)
    uniform = random.uniform(5000, dtype=dtype, generator=generator).numpy()
    normal = random.normal(5000, dtype=dtype, generator=generator).numpy()
    assert uniform.dtype == normal.dtype == dtype
    assert 0 <= uniform.min() < uniform.max() < 1
    assert distance(uniform, lambda x: x) < 1.95
    assert distance(normal, lambda x: (1 + math.erf(x / math.sqrt(2))) / 2) < 1.95
    assert random.normal((), dtype=dtype).shape == ()


@pytest.mark.parametrize("probability", [0, 0.1, 1])
def test_bernoulli_has_its_probability(probability):
    values = random.bernoulli(10_000, probability, generator=random.Generator(0)).numpy()
    assert values.mean() == pytest.approx(probability, abs=0.01 if probability % 1 else 0)


@pytest.mark.heavy
def test_devices_agree():
    def draws(device):
        source = {"device": device, "generator": random.Generator(5)}
        exact = [random.uniform(99, dtype=dtype, **source) for dtype in dtypes.FLOATS]
        exact.append(random.bernoulli(99, 0.3, **source))
        return [x.numpy().tobytes() for x in exact], random.normal(99, **source).numpy()

    (exact, normal), (other_exact, other_normal) = draws("custom_cpu"), draws("opencl_gpu")
    assert exact == other_exact
    np.testing.assert_allclose(normal, other_normal, atol=1e-5)


def test_bad_arguments_are_named():
    with pytest.raises(InvalidArgumentError, match="seed"):
        random.seed(-1)
    with pytest.raises(DTypeError, match="int32"):
        random.uniform(2, dtype=fc.int32)
    with pytest.raises(InvalidArgumentError, match="probability"):
        random.bernoulli(2, math.nan)
