"""What people do with a device."""

import copy
import gc
import io
import math
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from bridged import DEVICE, HEADS, LAYERS, MODULE, agrees, attend, close, gradients, network, train
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import device_sdk as sdk
from device_sdk import porting, profiler
from framework_core.bridges.torch import backend

# Views, writes and storages.

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x.unsqueeze(1),
    lambda x: x.diagonal(0, 0, -1).unsqueeze(0),
]
WRITES = [
    lambda x: x.tanh_(),
    lambda x: x.add_(x.flip(0), alpha=2),
    lambda x: x.fill_(3),
    lambda x: x.copy_(torch.arange(x.shape[-1])),
    lambda x: x.masked_fill_(x > 0, -1),
    lambda x: torch.mul(x, 2, out=x),
    lambda x: x.__setitem__(x < 0, 5.0),
    lambda x: x.polygamma_(2),  # on the CPU
]


@given(st.lists(st.sampled_from(VIEWS), max_size=3), st.sampled_from(WRITES))
def test_a_write_through_any_view_changes_just_those_elements(views, write):
    def change(base):
        x = base
        for view in views:
            x = view(x)
        write(x)
        return base

    with sdk.fallback("allow"):
        agrees(change, torch.linspace(-0.9, 0.9, 60).view(3, 4, 5))


DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32]
OPERANDS = st.one_of(
    st.sampled_from([True, 2, 0.5]),
    st.builds(
        lambda dtype, shape: torch.full(shape, 3).to(dtype),
        st.sampled_from(DTYPES),
        st.sampled_from([(), (2,)]),
    ),
)


@given(st.sampled_from(["add", "mul", "div", "lt", "pow"]), st.sampled_from(DTYPES), OPERANDS)
def test_dtypes_promote_as_in_pytorch(name, dtype, other):
    x = torch.tensor([1, 5]).to(dtype)
    try:
        expected = getattr(torch, name)(x, other)
    except RuntimeError:
        return
    moved = other.to(DEVICE) if isinstance(other, torch.Tensor) and other.ndim else other
    with sdk.fallback("allow"):
        close(getattr(torch, name)(x.to(DEVICE), moved), expected)


def test_results_never_share_memory_with_operands():
    x = torch.arange(4, device=DEVICE)
    for result in (x.ceil(), x.flip(0), x.roll(0), F.pad(x, (0, 0)), x.cumprod(0), x.sum(0)):
        result.fill_(9)
    assert x.tolist() == [0, 1, 2, 3]


def test_elementwise_ops_keep_the_memory_format():
    x = torch.randn(2, 3, 4, 5).to(DEVICE, memory_format=torch.channels_last)
    assert (x.relu() + 1).is_contiguous(memory_format=torch.channels_last)


def test_older_views_follow_a_storage_that_grows():
    x = torch.arange(4.0, device=DEVICE)
    view = x[1:3]
    x.resize_(100_000)[2] = 7
    assert view.tolist() == [1, 7]
    out = torch.empty(0, device=DEVICE)
    assert torch.add(view, 1, out=out).tolist() == out.tolist() == [2, 8]


@pytest.mark.parametrize("place", [DEVICE, "cpu"], ids=str)
def test_a_storage_swaps_its_bytes(place):
    x = torch.tensor([1, 0x01020304], dtype=torch.int32, device=place)
    x.untyped_storage().byteswap(x.dtype)
    assert x.tolist() == [0x01000000, 0x04030201]


def test_a_storage_that_has_shrunk_is_an_error_to_read():
    x = torch.ones(1000, device=DEVICE)
    x.untyped_storage().resize_(0)
    for use in (x.cpu, x.sum):
        with pytest.raises((sdk.Error, RuntimeError)):
            use()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn, torch.uint16, torch.bool])
def test_any_dtype_travels_both_ways(dtype):
    x = torch.arange(6).view(2, 3).to(dtype)
    assert x.to(DEVICE).t().cpu().tolist() == x.t().tolist()


def test_conjugate_views_and_high_ranks_fall_back():
    with sdk.fallback("allow"):
        agrees(lambda x: x.conj() * x + x.conj().imag, torch.randn(3, dtype=torch.complex64))
        agrees(lambda x: x + 1, torch.randn([1] * 18 + [2]))


def test_tensors_print_copy_and_pickle():
    x = torch.tensor([[1.5, -2.0]], device=DEVICE)
    assert repr(x) == f"tensor([[ 1.5000, -2.0000]], device='{DEVICE}:0')"
    assert "..." in str(torch.zeros(5000, device=DEVICE))
    base, view = copy.deepcopy((x, x[0, 1:]))
    view += 1
    assert (base.tolist(), x.tolist()) == ([[1.5, -1]], [[1.5, -2]])
    assert pickle.loads(pickle.dumps(x)).device == x.device


@pytest.mark.parametrize(("start", "target"), [(DEVICE, None), (DEVICE, "cpu"), ("cpu", DEVICE)])
def test_save_and_load_follow_map_location(start, target):
    state, file = nn.BatchNorm1d(3).state_dict() | {"t": torch.randn(2, 3).t()}, io.BytesIO()
    torch.save({name: x.to(start) for name, x in state.items()}, file)
    file.seek(0)
    loaded = torch.load(file, map_location=target)
    assert {x.device.type for x in loaded.values()} == {torch.device(target or start).type}
    close(dict(loaded), dict(state))


def test_moving_a_model_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for device in (DEVICE, torch.device("cpu"), DEVICE):
        before = weight.tolist()
        model.to(device)(torch.ones(2, device=device)).sum().backward()
        optimizer.step()
        assert model[0].weight is model[1].weight is weight
        assert weight.device.type == weight.grad.device.type == device.type
        assert weight.tolist() != before


def test_a_loader_pins_memory_and_copies_without_blocking():
    (batch,) = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=4, pin_memory=True)
    assert batch.is_pinned()
    assert not torch.ones(1).is_pinned()
    assert batch.to(DEVICE, non_blocking=True).to("cpu", non_blocking=True).tolist() == [0, 1, 2, 3]


# Errors and the fallback.


def test_mistakes_raise_pytorchs_own_errors_even_in_strict_mode():
    x = torch.ones(2, 3, device=DEVICE)
    for mistake, message in [
        (lambda: x @ x, "cannot be multiplied"),
        (lambda: x + x.t(), "must match the size"),
        (lambda: x + torch.ones(2, 3), "same device"),
        (lambda: x @ x.t().half(), "same dtype"),
        (lambda: x.long().add_(0.5), "can't be cast"),
        (lambda: x[0].add_(x), "broadcast shape"),
        (lambda: x[:1].expand(2, 3).add_(1), "single memory location"),
        (lambda: torch.ones(1, device=f"{DEVICE}:99"), "there is no"),
        (lambda: x.normal_(generator=torch.Generator()), "device type for generator"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            mistake()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**50, device=DEVICE)


@pytest.mark.parametrize("index", [-1, 3])
def test_an_embedding_out_of_range_raises(index):
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([index], device=DEVICE), torch.ones(3, 2, device=DEVICE)).cpu()


def test_a_fallback_is_counted_warned_of_and_refused_in_strict_mode():
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(sdk.UnsupportedError, match=r"aten\.i0.*float32\[2\]"):
        x.i0()
    with sdk.fallback("warn"), pytest.warns(sdk.FallbackWarning) as warned:
        close(x.i0(), torch.ones(2).i0())
    assert warned[0].filename == __file__
    assert MODULE.fallback_counts()["aten.i0.out"] == 1


def test_strict_mode_holds_in_a_backward_pass():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    with sdk.fallback("allow"):
        y = x.digamma().sum()
    with pytest.raises(sdk.UnsupportedError, match="polygamma"):
        y.backward()


def test_an_exception_in_a_backward_hook_reaches_the_caller():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (x * 2).sum().backward()


# Training.


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_the_cpus(name):
    function, shapes = LAYERS[name]
    agrees(lambda *x: gradients(function, *x), *map(torch.randn, shapes), atol=1e-4, rtol=1e-4)


LONG, SHARED = (2, 4, 600, 8), (2, 2, 520, 8)
LONG_ATTENTION = {
    "causal_groups": (
        lambda *x: attend(*x, is_causal=True, enable_gqa=True),
        [LONG, SHARED, SHARED],
    ),
    "learnt_mask": (lambda *x: attend(*x, enable_gqa=True), [LONG, SHARED, SHARED, (4, 1, 520)]),
    "three_axes": (lambda x: attend(*[x.transpose(0, 1)] * 3, scale=0.2), [(600, 4, 8)]),
}


@pytest.mark.parametrize("name", LONG_ATTENTION)
@pytest.mark.parametrize("compiled", [False, True])
def test_long_attention_stays_whole_and_has_the_cpus_gradients(name, compiled):
    function, shapes = LONG_ATTENTION[name]
    inputs = list(map(torch.randn, shapes))
    given = [x.to(DEVICE).requires_grad_() for x in inputs]
    node = function(*given).grad_fn
    if "Squeeze" in node.name():  # later releases of PyTorch add a batch axis to three
        node = node.next_functions[0][0]
    assert "Overrideable" in node.name()
    ours = torch.compile(function, backend=backend) if compiled else function
    close(gradients(ours, *given), gradients(function, *inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_long_attention_drops_the_same_weights_in_both_passes(compiled):
    def dropping(query, key, value):
        return attend(query, key, value, dropout_p=0.25)

    inputs = torch.randn(1, 4, 600, 8), torch.randn(1, 4, 520, 8), torch.eye(520).repeat(1, 4, 1, 1)
    ours = torch.compile(dropping, backend=backend) if compiled else dropping
    actual = gradients(ours, *(x.to(DEVICE) for x in inputs))
    kept = actual[0].cpu() != 0  # since the values are the identity
    assert abs(kept.float().mean() - 0.75) < 0.01
    expected = gradients(lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75 @ v, *inputs)
    close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_float32_mask_is_not_rounded_for_half_attention():
    mask = torch.tensor([[1e5, 1e5 + 1, 0]] * 3)
    agrees(lambda x, m: attend(x, x, x, m), torch.randn(HEADS[0]).half(), mask, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad"])
def test_optimizers_follow_the_cpu(name):
    model, optimizer = network(), getattr(torch.optim, name)
    agrees(
        lambda x: train(copy.deepcopy(model).to(x.device), optimizer, x),
        torch.randn(4, 1, 6, 6),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_match_the_cpu(kind):
    model = kind(3, 4, bidirectional=True)
    agrees(
        lambda x: gradients(lambda x: copy.deepcopy(model).to(x.device)(x)[0], x),
        torch.randn(3, 2, 3),
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padding", [[False, False, True], [False, True, False]])
@pytest.mark.parametrize(("first", "mode"), [(False, torch.inference_mode), (True, torch.no_grad)])
def test_a_transformer_encoder_with_padding_matches_the_cpu(padding, first, mode):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=first)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=not first).eval()

    @mode()
    def encode(x, mask):
        result = copy.deepcopy(model).to(x.device)(x, src_key_padding_mask=mask)
        assert type(result) is torch.Tensor
        return result

    agrees(encode, torch.randn(2, 3, 8), torch.tensor([padding, [False] * 3]))


@torch.no_grad()
@pytest.mark.parametrize("averaged", [True, False])
def test_attention_in_inference_gives_the_cpus_weights(averaged):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def attend(x, padding, mask):
        masks = {"key_padding_mask": padding, "attn_mask": mask}
        return copy.deepcopy(layer).to(x.device)(x, x, x, **masks, average_attn_weights=averaged)

    padding = torch.tensor([[False, False, True], [False] * 3])
    agrees(attend, torch.randn(2, 3, 8), padding, torch.ones(3, 3).triu(1).bool())


def test_a_gradient_scaler_skips_and_grows_as_on_the_cpu():
    def history(x):
        weight = torch.ones(1, device=x.device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        scaler, seen = torch.amp.GradScaler(x.device.type, 4.0, growth_interval=2), []
        for factor in x:
            optimizer.zero_grad()
            scaler.scale(weight * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((weight.item(), scaler.get_scale()))
        return torch.tensor(seen)

    agrees(history, torch.tensor([1, math.inf, 2, 3, 1]))


def test_autocast_computes_products_in_half_and_keeps_float32_gradients():
    layer, x = nn.Linear(8, 4).to(DEVICE), torch.randn(3, 8, device=DEVICE)
    scaler, optimizer = torch.amp.GradScaler(DEVICE.type, 4.0), torch.optim.SGD(layer.parameters())
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = layer(x)
        loss = y.softmax(-1)[:, 0].sum()
    assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    close(y.float(), layer(x), atol=0.03, rtol=0.03)
    (expected,) = torch.autograd.grad(layer(x).softmax(-1)[:, 0].sum(), layer.weight)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    close(layer.weight.grad, expected, atol=0.03, rtol=0.03)


# Random numbers.


def test_seeds_generators_and_forks_repeat_their_numbers():
    def draw(**how):
        with sdk.fallback("allow"):
            return [f(9, device=DEVICE, **how).tolist() for f in (torch.randn, torch.randperm)]

    first = draw()
    with torch.random.fork_rng([0], device_type=DEVICE.type):
        second = draw()
    assert first[0] != second[0]
    assert first[1] != second[1]
    assert draw() == second
    assert draw(generator=torch.Generator(DEVICE).manual_seed(0)) == first
    torch.manual_seed(0)
    assert draw() == first


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda x: x.uniform_(1, 3), 2, 1 / 3),
        (lambda x: x.normal_(1, 2), 1, 4),
        (lambda x: x.exponential_(2), 0.5, 0.25),
        (lambda x: x.bernoulli_(0.2), 0.2, 0.16),
        (lambda x: x.random_(-2, 3), 0, 2),
        (lambda x: F.dropout(x, 0.2), 1, 0.25),
        (lambda x: x.new_tensor([1, 0, 3]).multinomial(len(x), True), 1.5, 0.75),
        (lambda x: x.new_tensor([1, 0, 3]).expand(len(x), 3).multinomial(1), 1.5, 0.75),
    ],
)
def test_distributions_have_their_moments(draw, mean, variance):
    values = draw(torch.ones(20_000, device=DEVICE)).cpu().double()
    assert values.mean() == pytest.approx(mean, abs=4 * math.sqrt(variance / len(values)))
    assert values.var() == pytest.approx(variance, rel=0.08)


def test_checkpointing_replays_dropout():
    from torch.utils.checkpoint import checkpoint

    x = torch.ones(50, device=DEVICE, requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    close(x.grad, y)


# Devices, streams and memory.


def test_memory_statistics_follow_tensors():
    gc.collect()
    before = MODULE.memory_allocated()
    MODULE.reset_peak_memory_stats()
    x = torch.ones(2**18, device=DEVICE) + 1
    assert MODULE.memory_allocated() == before + 2**20
    del x
    MODULE.synchronize()
    reserved = MODULE.memory_reserved()
    MODULE.empty_cache()
    assert MODULE.memory_reserved() <= reserved - 2**20
    assert (MODULE.memory_allocated(), MODULE.max_memory_allocated()) == (before, before + 2**21)


def test_streams_and_events_order_work():
    side, ours = torch.Stream(DEVICE), sdk.get_device("custom_cpu")
    default = ours.current_stream()
    with side:
        assert ours.current_stream() != default
        x = torch.ones(200, 200, device=DEVICE, requires_grad=True)
        (x @ x).sum().backward()
        event = side.record_event()
    assert ours.current_stream() == default
    MODULE.current_stream().wait_event(event)
    assert x.grad.min().item() == 400
    event.synchronize()
    assert event.query()


def test_timed_events_measure_the_time_between_them():
    start, end = (torch.Event(DEVICE, enable_timing=True) for _ in range(2))
    start.record()
    time.sleep(0.01)
    end.record()
    assert start.elapsed_time(end) >= 10


def test_several_devices():
    assert MODULE.device_count() == 2
    with MODULE.device(1):
        x = torch.arange(3.0, device=DEVICE, requires_grad=True)
    assert (x.device.index, MODULE.current_device(), (x + 1).device.index) == (1, 0, 1)
    (x.to(f"{DEVICE}:0") ** 2).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == (x.device, [0, 2, 4])
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3, device=DEVICE)


def test_threads_share_a_device():
    results = {}

    def work(n):
        x = torch.full((64,), float(n), device=DEVICE, requires_grad=True)
        for _ in range(20):
            (x * x).sum().backward()
        results[n] = x.grad[0].item()

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == {n: 40 * n for n in range(4)}


@pytest.mark.parametrize(
    "add",
    [
        lambda x, index, one: x.index_add_(0, index, one),
        lambda x, index, one: x.scatter_add_(0, index, one),
        lambda x, index, one: x.index_put_((index,), one, accumulate=True),
        lambda x, index, one: x.__setitem__(index, x[index] + one),
        lambda x, index, one: x.index_copy_(0, index, x[index] + one),
    ],
)
def test_threads_write_their_own_elements_of_one_tensor(add):
    x, one = torch.zeros(4, device=DEVICE), torch.ones(1, device=DEVICE)

    def work(n):
        index = torch.tensor([n], device=DEVICE)
        for _ in range(50):
            add(x, index, one)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert x.tolist() == [50] * 4


# The tools.


def test_the_tools_see_pytorchs_work():
    layer, x = nn.Linear(4, 4).to(DEVICE), torch.rand(2, 4, device=DEVICE)

    def step():
        with sdk.fallback("allow"):
            layer(x).i0().sum().backward()

    with profiler.profile(sdk.get_device("custom_cpu")) as profile:
        step()
    with porting.coverage() as coverage:
        step()
    for report in (profile.table(), str(coverage)):
        assert all(name in report for name in ("linear", "matmul", "aten.i0"))
    with porting.compare(folder=None) as comparison:
        step()
    assert comparison.checked >= 4
