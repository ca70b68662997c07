"""The KV cache grows in place, and every past that a caller holds keeps its values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import decoders

import device_sdk as sdk
import framework_core as fc
from framework_core.onnx import kv_cache, load

PROMPT = [[3, 1, 4, 1, 5]]


@pytest.fixture(params=[True, False], ids=["length as operand", "length in shapes"], autouse=True)
def either_way(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(kv_cache, "takes_length_as_operand", lambda *_: False)


def pair(precision="fp32", device=None, optimize=True, **attention):
    proto = decoders.tiny_decoder(precision, **attention)
    peer = decoders.session(proto)
    return decoders.Decoder(load(proto, device, optimize=optimize)), decoders.Decoder(peer)


@pytest.fixture(scope="module")
def models():
    return pair()


def close(actual, expected):
    for a, b in zip([actual[0], *actual[1]], [expected[0], *expected[1]], strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-4)


def arrays(past):
    return [np.asarray(x) for x in past]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "int4"},
        {"optimize": False},
        {"local_window_size": 3, "softcap": 2.0},
        pytest.param({"device": "opencl_gpu"}, marks=pytest.mark.heavy),
        pytest.param({"device": "opencl_gpu", "precision": "int4"}, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_decoding_follows_onnx_runtime(options):
    (ours, theirs), past, other = pair(**options), None, None
    for ids in (PROMPT, [[9]], [[2]], [[6, 5, 3]], [[5]]):
        actual, expected = ours(ids, past), theirs(ids, other)
        close(actual, expected)
        past, other = actual[1], expected[1]


def test_a_token_costs_no_copy_and_no_compilation():
    (ours, theirs), blocks, past = pair(), set(), None
    tokens = []
    for _ in range(300):
        found, past = ours.greedy(tokens[-1:] or PROMPT[0], 1, past)
        tokens += found
        blocks |= {x._bytes for x in past}
    assert len(blocks) == 2  # it has outgrown its first buffer
    assert ours.model._cache.graph._segments[0].compile_count <= 2
    assert tokens[:40] == theirs.greedy(PROMPT[0], 40)[0]
    close(ours([tokens[-1:]], past), theirs([tokens[-1:]], arrays(past)))
    np.testing.assert_allclose(past[-1], theirs([PROMPT[0] + tokens[:-1]])[1][-1], 1e-3, 1e-3)
    before = fc.get_device().memory_stats().allocated
    later = ours([[1]], ours([[2]], past)[1])[1]
    assert later[0]._block != past[0]._block  # that past had been continued already
    del later
    assert fc.get_device().memory_stats().allocated <= before


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.integers(1, 3)), max_size=8))
def test_any_past_can_be_continued_again_or_cut_short(models, steps):
    ours, theirs = models
    held = [(ours(PROMPT)[1], theirs(PROMPT)[1])]
    for number, (which, dropped, count) in enumerate(steps):
        past, other = (
            [x[:, :, : x.shape[2] - dropped] for x in xs] for xs in held[which % len(held)]
        )
        ids = [[number + n for n in range(count)]]
        actual, expected = ours(ids, past), theirs(ids, other)
        close(actual, expected)
        held.append((actual[1], expected[1]))
    for past, other in held:
        close((0, past), (0, other))


def test_beams_can_be_reordered(models):
    ours, theirs = models
    prompts, order = [[1, 2, 3], [4, 5, 6], [7, 8, 9]], np.array([2, 2, 0])
    past, other = ours(prompts)[1], theirs(prompts)[1]
    past, other = [fc.take(x, fc.asarray(order), axis=0) for x in past], [x[order] for x in other]
    for _ in range(2):
        actual, expected = ours([[1], [2], [3]], past), theirs([[1], [2], [3]], other)
        close(actual, expected)
        past, other = actual[1], expected[1]


def test_pasts_that_are_swapped_or_mixed_are_taken_as_given(models):
    ours, theirs = models
    first, second = ours(PROMPT)[1], ours([[8, 7, 6, 5, 4]])[1]
    for past in (first[::-1], [*first[:2], *second[2:]]):
        close(ours([[1]], past), theirs([[1]], arrays(past)))


@pytest.mark.parametrize("mask", [[[1, 1, 1, 0, 0, 0]], [[1] * 4]], ids=["padded", "shorter"])
def test_a_step_that_overwrites_rows_leaves_its_past_alone(models, mask):
    ours, theirs = models
    past, mask = ours(PROMPT)[1], np.array(mask)
    before = arrays(past)
    np.testing.assert_allclose(ours([[7]], past, mask)[0], theirs([[7]], before, mask)[0], 0, 1e-4)
    np.testing.assert_array_equal(arrays(past), before)


def test_a_mask_on_the_device_serves_too(models):
    ours, theirs = models
    past = ours(PROMPT)[1]
    actual = ours([[7]], past, fc.ones((1, 6), dtype=fc.int64))
    close(actual, theirs([[7]], arrays(past)))
    assert actual[1][0]._block == past[0]._block


def test_a_present_cannot_be_written(models):
    key = models[0](PROMPT)[1][0]
    before = key.numpy()
    for write in (
        lambda x: x.__setitem__(..., 0),
        lambda x: x[0, 1].detach().__iadd__(1),
        lambda x: x.__setitem__(0, np.zeros(x.shape[1:], np.float32)),
        fc.to_static(lambda x: x.__imul__(2)),
    ):
        with pytest.raises(sdk.InvalidArgumentError, match="read-only"):
            write(key)
    assert not np.asarray(key, copy=False).flags.writeable
    np.from_dlpack(key)[...] = 0
    fc.asarray(key, copy=True)[...] = 0
    np.testing.assert_array_equal(key.numpy(), before)


def test_a_step_that_fails_loses_nothing(models):
    ours, theirs = models
    past = ours(PROMPT)[1]
    _, *failed = ours.model.run(ours.feed([[decoders.VOCABULARY]], past)).values()
    with pytest.raises(IndexError):
        failed[0].numpy()
    close(ours([[7]], past), theirs([[7]], theirs(PROMPT)[1]))
    for _ in range(2):  # first it is continued in place, and then copied
        with pytest.raises(IndexError):
            ours([[7]], failed)
    with pytest.raises(sdk.InvalidArgumentError, match="5 past tokens and 1 new"):
        ours([[7]], past, np.ones((1, 9), np.int64))
    with pytest.raises(sdk.InvalidArgumentError):
        ours([[7], [8]], past, np.ones((1, 6), np.int64))


def test_threads_continue_one_past_at_once(models):
    ours, theirs = models
    past = ours(PROMPT)[1]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda token: ours.greedy([token], 6, past)[0], range(8)))
    assert found == [theirs.greedy([token], 6, arrays(past))[0] for token in range(8)]
