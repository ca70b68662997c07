"""A language model's KV cache, in each of the ways in which a client can hold it."""

import types

import numpy as np
import onnxruntime as ort
import pytest
from sessions import PLUGINS, SIMULATED, bridge, errors, on_cpu, options, whole
from support import decoders
from support.decoders import DEPTH, GROUPS, Decoder

from device_sdk import profiler
from device_sdk.host.backends import Backend
from framework_core.bridges.onnxruntime import caches, registration

MODEL, CAPACITY = decoders.tiny_decoder(layers=1), 600
PEER = Decoder(on_cpu(MODEL))
STEPS = [[[3, 1, 4]], [[1]], [[5]], [[9, 2]], [[6]]]
ROW = GROUPS * DEPTH * 4  # the bytes of one token in one cache


class Client:
    """Binds `past` and `present` to one buffer, whose unused rows hold NaN."""

    def __init__(self, session, place, batch=1):
        self.session, self.mask = session, np.ones((batch, 0), np.int64)
        self.caches = [
            ort.OrtValue.ortvalue_from_numpy(
                np.full((batch, GROUPS, CAPACITY, DEPTH), np.nan, np.float32), *place
            )
            for _ in PEER.pasts
        ]

    def __call__(self, ids, mask=None, presents=None):
        ids, binding = np.array(ids), self.session.io_binding()
        mask = np.hstack([self.mask, np.ones_like(ids) if mask is None else mask])
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", mask)
        binding.bind_output("logits")
        presents = presents or self.caches
        for i, (past, present) in enumerate(zip(PEER.pasts, PEER.outputs[1:], strict=True)):
            binding.bind_ortvalue_input(past, self.caches[i])
            binding.bind_ortvalue_output(present, presents[i])
        self.session.run_with_iobinding(binding)
        self.mask, self.caches = mask, presents
        return binding.get_outputs()[0].numpy()


def follow(client, steps=STEPS):
    past = None
    for ids in steps:
        expected, past = PEER(ids, past)
        np.testing.assert_allclose(client(ids), expected, atol=1e-4)
    for cache, expected in zip(client.caches, past, strict=True):
        rows = expected.shape[2]
        np.testing.assert_allclose(cache.numpy()[:, :, :rows], expected, atol=1e-4)
        assert np.isnan(cache.numpy()[:, :, rows:]).all()


def copied(profile):
    return sum(x.bytes for x in profile.events if x.kind == "copy call")


@pytest.mark.parametrize("device", PLUGINS)
def test_a_cache_that_is_bound_in_place_is_never_copied(device):
    follow(client := Client(whole(MODEL, device), bridge.memory_of(device)))
    client([[2]])
    with profiler.profile(device) as profile:
        client([[2]])
    assert 0 < copied(profile) < 2 * ROW
    levels = [x.value for x in profile.events if x.kind in ("launch", "memory")]
    assert max(levels) - min(levels) < CAPACITY * ROW / 4


def test_it_works_without_whole_buffer_attention(monkeypatch):
    monkeypatch.setattr(caches.kv_cache, "takes_length_as_operand", lambda *_: False)
    follow(Client(whole(MODEL), bridge.memory_of("custom_cpu")))


def test_a_compiler_of_fixed_shapes_compiles_nothing_for_a_further_token(tmp_path, monkeypatch):
    client = Client(whole(MODEL, SIMULATED), bridge.memory_of(SIMULATED))
    follow(client, STEPS[:2])
    monkeypatch.setenv("SIMULATED_LOG", str(tmp_path / "log"))
    client([[2]])
    assert not (tmp_path / "log").exists()


@pytest.fixture(scope="module")
def without_device_memory():
    """Makes sessions as onnxruntime-genai gets them, on a further entry for the same device."""
    runtime = types.ModuleType("client")
    runtime.register_execution_provider_library = ort.register_execution_provider_library
    registration.register(Backend.find("custom_cpu"), runtime, has_device_memory=False)
    provider = bridge.register("custom_cpu")
    entries = [x for x in ort.get_ep_devices() if x.ep_name == provider]
    given = options(whole=True)
    given.add_provider_for_devices(
        [x for x in entries if x.memory_info(ort.OrtDeviceMemoryType.DEFAULT) is None], {}
    )
    return ort.InferenceSession(MODEL.SerializeToString(), given)


def test_of_a_cache_on_the_host_only_the_rows_in_use_travel(without_device_memory):
    follow(client := Client(without_device_memory, ("cpu",)))
    with profiler.profile("custom_cpu") as profile:
        client([[2]])
    assert copied(profile) < 2 * (256 + 4) * ROW


@pytest.fixture(params=["device", "host"])
def new_client(request, without_device_memory):
    if request.param == "host":
        return lambda batch=1: Client(without_device_memory, ("cpu",), batch)
    return lambda batch=1: Client(whole(MODEL), bridge.memory_of("custom_cpu"), batch)


def test_a_padded_batch_gives_what_the_cpu_gives(new_client):
    ours, theirs = new_client(2), Client(PEER.model, ("cpu",), 2)
    prompt = [[3, 1, 4, 1], [5, 9, 0, 0]], [[1, 1, 1, 1], [1, 1, 0, 0]]
    shown = np.array(prompt[1], bool)
    np.testing.assert_allclose(ours(*prompt)[shown], theirs(*prompt)[shown], atol=1e-4)
    for ids in ([[2], [6]], [[5], [3]]):
        np.testing.assert_allclose(ours(ids), theirs(ids), atol=1e-4)


def test_a_failed_step_leaves_the_cache_good_for_the_next(new_client):
    client = new_client()
    client(STEPS[0])
    with pytest.raises(RuntimeError, match=r"index|indices"):
        client([[decoders.VOCABULARY]])
    np.testing.assert_allclose(client([[1]]), PEER([[1]], PEER(STEPS[0])[1])[0], atol=1e-4)


@pytest.mark.parametrize("shortest", [CAPACITY, 5])
def test_a_full_cache_says_so(new_client, shortest):
    client = new_client(2)
    client.mask = (np.arange(CAPACITY) < np.array([[CAPACITY], [shortest]])).astype(np.int64)
    with pytest.raises(RuntimeError, match=r"KV cache is full.* 600 tokens.* needs 601"):
        client([[1], [2]])


def test_a_present_apart_from_its_past_leaves_that_as_it_was(new_client):
    client = new_client()
    client(STEPS[0])
    pasts, before = client.caches, [x.numpy().copy() for x in client.caches]
    client([[1]], presents=new_client().caches)
    np.testing.assert_array_equal([x.numpy() for x in pasts], before)
    np.testing.assert_allclose(client([[5]]), PEER([[3, 1, 4, 1, 5]])[0][:, -1:], atol=1e-4)


def test_presents_may_be_bound_to_each_others_pasts():
    client = Client(whole(MODEL), bridge.memory_of("custom_cpu"))
    for ids in STEPS[:3]:
        logits = client(ids, presents=client.caches[::-1])
    np.testing.assert_allclose(logits, PEER([[3, 1, 4, 1, 5]])[0][:, -1:], atol=1e-4)


def test_a_cache_that_grows_gives_the_cpus_values(without_device_memory):
    for session in (whole(MODEL), without_device_memory):
        ours, past, expected = Decoder(session), None, None
        for ids in STEPS:
            (logits, past), (right, expected) = ours(ids, past), PEER(ids, expected)
            np.testing.assert_allclose(logits, right, atol=1e-4)
            np.testing.assert_allclose(past, expected, atol=1e-4)


def test_a_mask_that_is_longer_than_the_past_and_the_new_tokens_is_refused():
    ours = Decoder(whole(MODEL))
    with pytest.raises(errors.InvalidArgument, match="total_sequence_length is 9"):
        ours([[1]], ours(STEPS[0])[1], np.ones((1, 9), np.int64))
