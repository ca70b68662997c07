"""torch.compile gives what eager mode gives on the CPU."""

import copy
import gc
import random

import pytest
import torch
from bridged import DEVICE, LAYERS, close, compiled, gradients, network, train
from support import SAMPLED
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import device_sdk as sdk
from device_sdk import porting


def launches(function, *inputs):
    function(*inputs)
    with porting.coverage() as found:
        function(*inputs)
    return str(found)


def test_compiled_training_follows_the_cpu():
    model, x = network(), torch.randn(4, 1, 6, 6)
    ours = copy.deepcopy(model).to(DEVICE)
    actual = train(ours, torch.optim.SGD, x.to(DEVICE), compiled(ours, fullgraph=True))
    close(actual, train(model, torch.optim.SGD, x))


@pytest.mark.parametrize("how", [{}, {"mode": "reduce-overhead"}, {"backend": "inductor"}])
def test_with_no_backend_named_the_devices_graphs_reach_its_compiler(how):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)), torch.randn(3, 4)
    expected = gradients(model, x)
    run = torch.compile(model.to(DEVICE), **how)
    close(gradients(run, x.to(DEVICE)), expected)
    with torch.no_grad():
        assert "feed_forward" in launches(run, x.to(DEVICE))


def test_with_no_backend_named_only_the_cpus_graphs_reach_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda module, _, config_patches, **rest: seen.append(config_patches) or module,
    )
    torch.compiler.reset()
    run, x = torch.compile(lambda x: x.sin() + 1, options={"max_autotune": True}), torch.randn(3)
    close(run(x.to(DEVICE)), x.sin() + 1)
    close(torch.compile(lambda x: (x.to(DEVICE) * 2).cpu())(x), x * 2)
    assert not seen
    run(x)
    assert seen == [{"max_autotune": True}]


@pytest.mark.parametrize("name", ["blind_query", "layer_norm", "indexing", "loss"])
def test_compiled_gradients_match_the_cpus(name):
    function, shapes = LAYERS[name]
    inputs = [torch.randn(shape) for shape in shapes]
    actual = gradients(compiled(function), *(x.to(DEVICE) for x in inputs))
    close(actual, gradients(function, *inputs), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_compiled_inference_fuses_and_sees_every_change_of_a_weight():
    model = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)).to(DEVICE)
    x, run = torch.randn(2, 3, 4, device=DEVICE), torch.compile(model, backend="device_sdk")
    assert "feed_forward" in launches(run, x)
    weight = model[0].weight
    for change in (
        lambda: weight.mul_(2),
        lambda: weight.data[0].add_(1),
        lambda: weight.data.copy_(torch.randn(64, 4)),
        lambda: setattr(weight, "data", weight * -1),
    ):
        change()
        close(run(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize("freeze", [True, False])
def test_frozen_copies_are_optional_and_leave_with_their_model(freeze):
    def allocated():
        gc.collect()
        return sdk.get_device("custom_cpu").memory_stats().allocated / 2**20

    before = allocated()
    layer = nn.Linear(512, 512).to(DEVICE)
    compiled(layer, options={"freeze": freeze})(torch.ones(1, 512, device=DEVICE))
    assert allocated() - before == pytest.approx(1 + freeze, abs=0.1)
    layer.cpu()
    assert allocated() - before < 0.1


def test_compiled_code_follows_autocast():
    x, weight = torch.randn(3, 8, device=DEVICE), torch.randn(4, 8, device=DEVICE)

    def function(x, weight):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return F.linear(x, weight).relu()

    close(gradients(compiled(function), x, weight), gradients(function, x, weight))


def test_compiled_code_keeps_aliases_strides_and_mutations():
    def function(x, y):
        x[1:].mul_(2)
        return x[0], (y.t() + 1), y.clone(), y + 1, y + 1, y.flip(0), y.double()

    def use(function, x, y):
        results = function(x, y)
        for n, result in enumerate(results):
            result += n
        return x, y, results, [result.stride() for result in results]

    x, y = torch.randn(3, 2), torch.randn(2, 3)
    close(use(compiled(function), x.to(DEVICE), y.to(DEVICE)), use(function, x, y))


def test_compiled_code_takes_new_shapes_breaks_and_fallbacks():
    def function(x):
        y = (x.view(x.shape[0] * 2, -1) + 1).i0() * 2
        y = y.scatter_reduce(0, torch.zeros_like(y, dtype=torch.long), y, "amax") + x.cpu().sum()
        return y[y > 0].cos() if y.sum().item() > 0 else y

    run = compiled(function, dynamic=True)
    for rows in (2, 3):
        x = torch.rand(rows, 4)
        with sdk.fallback("allow"):
            close(run(x.to(DEVICE)), function(x))
    with pytest.raises(sdk.UnsupportedError, match="i0"):
        run(x.to(DEVICE))


def test_compiled_dropout_draws_anew_and_follows_the_seed():
    run, x = compiled(lambda x: F.dropout(x) + 1), torch.ones(64, device=DEVICE)
    first, second = run(x).tolist(), run(x).tolist()
    torch.manual_seed(0)
    assert run(x).tolist() == first != second


def test_compiled_code_may_seed():
    def function(x):
        torch.manual_seed(1)
        return x + torch.rand_like(x)

    x = torch.zeros(8, device=DEVICE)
    close(compiled(function)(x), function(x))


def test_a_view_follows_a_write_after_a_break():
    def function(x):
        y = x + 1
        tail = y[1:]
        torch._dynamo.graph_break()
        y.neg_()
        return tail * 2

    assert compiled(function)(torch.arange(3.0, device=DEVICE)).tolist() == [-4, -6]


# Each keeps the rank at 2, and takes extents of at least 2 to extents of at least 1.
VIEWS = [
    "{0}.t()",
    "{0}[-2:]",
    "{0}[:, ::2]",
    "{0}[0][None]",
    "{0}.diagonal()[None]",
    "{0}.detach()",
    "{0}.reshape(1, -1)",
    "{0}.contiguous()",
    "{0}.chunk(2, 1)[-1]",
    "{0}.unbind(1)[0][:, None]",
    "{0}.unfold(1, 1, 2)[..., 0]",
    "{0}.to(torch.float32)",
]
FRESH = [
    "{0} * 2",
    "{0} * 1",
    "{0} + {1}.sum()",
    "{0}.clone()",
    "{0}.flip(0)",
    "{0}.t().abs()",
    "{0}.cumsum(1)",
    "{0}.max(0, keepdim=True)[0]",
    "torch.cat([{0}, {0}])",
    "{0}.roll(0)",
    "torch.ones_like({0})",
    "{0}.where({0} > 2, -{0})",
    "{0}.cpu().to({0}.device, copy=True)",
]
WRITES = [
    "{0}.mul_(-2)",
    "{0}.add_({1}.max())",
    "{0}[0] = 7",
    "{0}[:, -1] += 1",
    "{0}.clamp_(max=3)",
    "{0}.copy_({0}.flip(1))",
]


def program(seed):
    """A function of `v0` and `v1` that returns some of its values, as text."""
    draw, names, lines = random.Random(seed), ["v0", "v1"], []
    for _ in range(10):
        kind = draw.choices([VIEWS, FRESH, WRITES, ["torch._dynamo.graph_break()"]], [4, 3, 3, 1])[
            0
        ]
        line = draw.choice(kind).format(draw.choice(names[-3:]), draw.choice(names))
        if kind in (VIEWS, FRESH):
            names.append(f"v{len(names)}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    returned = ", ".join(draw.choices(names[1:], k=4))
    return "\n    ".join(["def function(v0, v1):", *lines, f"return {returned}"])


def observed(function, device, seed):
    """All that three calls let their caller see: values, strides, and who shares which storage.

    The second has other sizes, and the third has inputs that share memory if the others did not.
    """
    seen = []
    for call, rows in enumerate((6, 8, 8)):
        base = torch.arange(5.0 * rows, device=device).view(-1, 5) % 7
        shared = (seed % 4 == 1) != (call == 2)
        inputs = base[1:], base[:-1] if shared else base[:-1].clone()
        if seed % 4 == 2:
            inputs = inputs[0], inputs[1].t()
        seen += [base, *inputs, *function(*inputs)]
    storages = [x.untyped_storage()._cdata for x in seen]
    places = [
        (
            storages.index(storage),
            x.storage_offset(),
            [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1],
        )
        for x, storage in zip(seen, storages, strict=True)
    ]
    values = [x.tolist() for x in seen]
    for n, x in enumerate(seen):
        x += n
    return places, values, [x.tolist() for x in seen]


@pytest.mark.parametrize("seed", range(4 if SAMPLED else 40))
def test_programs_with_views_writes_and_breaks_do_what_they_do_eagerly(seed):
    scope = {"torch": torch}
    exec(source := program(seed), scope)
    actual = observed(compiled(scope["function"]), DEVICE, seed)
    assert actual == observed(scope["function"], "cpu", seed), source


def through_unfold(x, y):
    x.unfold(0, 1, 2).add_(10)
    return x + y


def returning_a_view(x, y):
    return x.add_(y.sum())[::2]


def reading_after_the_write(x, y):
    x.data.mul_(2)
    return x + y


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [through_unfold, returning_a_view, reading_after_the_write])
def test_a_written_input_may_be_any_view_in_any_call(function, mode):
    @mode()
    def use(function, device):
        x = torch.arange(20.0, device=device)
        calls = [(x[1:6], x[:5].clone()), (x[3:9], x[:6].clone()), (x[2:8], x[4:10])]
        return [function(*inputs).tolist() for inputs in calls], x.tolist()

    assert use(compiled(function), DEVICE) == use(function, "cpu")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_that_writes_to_an_input_of_its_own_is_still_fused(mode):
    def function(cache, x, y):
        cache[0] = x[0]
        return F.linear(F.gelu(F.linear(x, y.t(), y[0])), y, y[:, 0])

    with mode():
        cache, x, y = (torch.ones(shape, device=DEVICE) for shape in ((2, 4), (6, 4), (4, 64)))
        y.mul_(2)
        assert "feed_forward" in launches(compiled(function), cache, x, y)


def test_gradients_flow_through_views_and_writes_across_a_break():
    def function(x):
        y = x * x
        row = y[0]
        torch._dynamo.graph_break()
        return (row * y).t()

    x = torch.randn(2, 3)
    close(gradients(compiled(function), x.to(DEVICE)), gradients(function, x))


@pytest.mark.parametrize(
    "noisy", [F.dropout, lambda x: x * torch.rand_like(x) * torch.empty_like(x).normal_()]
)
def test_checkpointing_differentiates_the_numbers_that_were_drawn(noisy):
    def function(x):
        return checkpoint(lambda x: noisy(x) * x, x, use_reentrant=False)

    x = torch.ones(64, device=DEVICE, requires_grad=True)
    y = compiled(function)(x)
    state = torch.get_device_module(DEVICE).get_rng_state()
    y.sum().backward()
    close(x.grad, 2 * y)
    assert len(set(y.tolist())) > 1
    assert torch.equal(torch.get_device_module(DEVICE).get_rng_state(), state)


def test_compiled_code_keeps_channels_last():
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)).eval()
    x = torch.randn(1, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        expected = model(x)
        close(compiled(model.to(DEVICE))(x.to(DEVICE)), expected, check_stride=True)


def test_compiled_code_raises_for_the_values_that_eager_code_refuses():
    run = compiled(lambda a, b: (a // b + 1, F.binary_cross_entropy(b / 2, a / 4)))
    a = torch.tensor([4, 2], device=DEVICE)
    assert run(a, a // 2)[0].tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(a, a * 0)[0].tolist()
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        run(a, a)[1].tolist()


@torch.no_grad()
def test_a_compiled_encoder_layer_matches_the_cpu():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    expected = layer(x)
    close(compiled(layer.to(DEVICE), fullgraph=True)(x.to(DEVICE)), expected)
