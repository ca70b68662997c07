"""Results, memory formats and errors are those of PyTorch's CPU."""

import math

import pytest
import torch
from bridged import DEVICE, MODULE, agrees, close, compiled, gradients
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import device_sdk as sdk

# Half precision. Each has a step that float16 cannot hold, and a result that it can.

WIDE_STEPS = {
    "addmm": lambda x: torch.addmm(x[:, :4], x, x.t(), alpha=1 / 64),
    "addmm_cancelling": lambda x: torch.addmm(x[:, :4], x, x.t(), beta=-6000),
    "addmv": lambda x: torch.addmv(x[:, 0], x, x[0], alpha=1 / 64),
    "baddbmm": lambda x: torch.baddbmm(x[:, :4], x[None], x.t()[None], beta=0, alpha=1 / 64),
    "addbmm": lambda x: torch.addbmm(x[:, :4], x[None], x.t()[None], alpha=1 / 64),
    "addr": lambda x: torch.addr(x, x[:, 0] * 8, x[0], alpha=1 / 64),
    "addcmul": lambda x: torch.addcmul(x, x * 8, x, value=1 / 64),
    "add": lambda x: torch.add(x * -600, x, alpha=1000),
    "index_add": lambda x: (x * -600).index_add(0, torch.arange(4, device=x.device), x, alpha=1000),
    "lerp": lambda x: torch.lerp(x * -600, x * 600, 0.25),
    "mean": lambda x: (x * 100).mean(),
    "mean_to_half": lambda x: (x.float() * 1000).tril().mean(dtype=x.dtype),
    "scatter_mean": lambda x: x.scatter_reduce(1, x.long() * 0, x * 100, "mean"),
    "norm": lambda x: x.norm(),
    "std": lambda x: (x * 100).tril().std(),
    "mse_loss": lambda x: F.mse_loss(x, -x),
    "nll_loss": lambda x: F.nll_loss(x * 600, x[:, 0].long() * 0),
    "avg_pool": lambda x: F.avg_pool2d(x[None] * 600, 3),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x[None] * 600, (3, 5)),
    "transposed": lambda x: F.conv_transpose1d(x[None] * 2, x[:, :1, None], x[0, :1] * -600),
}


@pytest.mark.parametrize("name", WIDE_STEPS)
def test_a_half_result_is_rounded_once(name):
    x = torch.full((4, 64), 100.0, dtype=torch.float64)
    expected = WIDE_STEPS[name](x).half()
    assert expected.isfinite().all()
    close(WIDE_STEPS[name](x.to(DEVICE, torch.float16)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_type_falls_back_through_float32(dtype):
    x = torch.tensor([0.5, 2.0], dtype=dtype)
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.special.bessel_j0(x)
    with sdk.fallback("allow"):
        close(torch.special.bessel_j0(x.to(DEVICE)), torch.special.bessel_j0(x.float()).to(dtype))
        assert torch._standard_gamma(x.to(DEVICE)).dtype == dtype


@pytest.mark.parametrize("values", [[0, 1e30, 1e30, 1e30], [1e30, 1e30, 1e-30, 1e-30]])
def test_a_running_product_has_no_overflow_of_its_own(values):
    agrees(lambda x: x.cumprod(0), torch.tensor(values))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("values", [[-3.0, -0.5, -0.25, 0.0, 0.5, 2.0], []])
@pytest.mark.parametrize(
    ("loss", "how"),
    [(F.huber_loss, {"delta": 0.5}), (F.smooth_l1_loss, {"beta": 0.5}), (F.smooth_l1_loss, {})],
)
def test_robust_losses_have_their_gradients_on_the_device(loss, how, values, reduction):
    def slopes(x, y):
        return gradients(lambda *given: loss(*given, reduction=reduction, **how), x, y)[1]

    with sdk.fallback("error"):
        agrees(slopes, torch.tensor(values), torch.zeros(len(values)))


def test_pooling_chooses_the_first_of_the_largest_and_the_last_nan():
    x = torch.tensor([[1, math.nan, math.nan, 2, 3, 5, 5, 4]])
    agrees(lambda x: F.max_pool1d(x, 4, return_indices=True), x, equal_nan=True)


# Nearest interpolation.


def with_gradient(function, x):
    """The gradient that comes in has the result's strides, and whole values."""
    y = function(x := x.detach().requires_grad_())
    weights = torch.empty_like(y).copy_(torch.arange(y.numel()).view(y.shape) % 5)
    return y.detach(), torch.autograd.grad(y, x, weights)[0]


@given(
    st.sampled_from(["nearest", "nearest-exact"]),
    st.sampled_from([(1, 1, 3), (1, 2, 26), (1, 1, 3, 14), (1, 4, 3, 82), (1, 4, 2, 3, 6)]),
    st.sampled_from([1.1, 2.1, 1.7, 0.6, 7 / 3, 46, 41, 150]),
    st.booleans(),
)
def test_nearest_interpolation_takes_the_cpus_elements(mode, shape, size, channels_last):
    x = torch.arange(float(math.prod(shape))).view(shape)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    how = {"size": (*shape[2:-1], size)} if isinstance(size, int) else {"scale_factor": size}
    agrees(lambda x: with_gradient(lambda x: F.interpolate(x, mode=mode, **how), x), x)


# Values that the CPU refuses.

REFUSED = {
    "floor_divide": (lambda t: t(4) // t(2, 0), "ZeroDivisionError"),
    "by_a_number": (lambda t: t(4) % 0, "ZeroDivisionError"),
    "of_a_number": (lambda t: 4 % t(0), "ZeroDivisionError"),
    "fmod_in_place": (lambda t: t(4).fmod_(t(0)), "ZeroDivisionError"),
    "truncated": (lambda t: t(4).div(t(0)[0], rounding_mode="trunc"), "ZeroDivisionError"),
    "negative_power": (lambda t: t(4) ** -1, "negative integer powers"),
    "bernoulli": (lambda t: t(0.5, 1.5).bernoulli(), "p_in|between 0 and 1"),
    "bernoulli_of_nan": (lambda t: t(0.0).bernoulli_(t(math.nan)), "p_in|between 0 and 1"),
    "bce_input": (lambda t: F.binary_cross_entropy(t(1.5), t(1.0)), "input should be between"),
    "bce_target": (lambda t: F.binary_cross_entropy(t(0.5), t(-1.0)), "target should be between"),
    "normal": (lambda t: torch.normal(0.0, t(1.0, -1.0)), "std >= 0"),
    "negative_weight": (lambda t: t(1.0, -1.0).multinomial(1), "element < 0"),
    "no_weight": (lambda t: t(0.0, 0.0).multinomial(1), "sum of probabilities"),
    "quantile": (lambda t: t(1.0, 2.0).nanquantile(t(-1.0)), "in the range"),
    "one_hot": (lambda t: F.one_hot(t(-1), 3), "negative"),
    "large_class": (lambda t: F.one_hot(t(3), 3), "smaller|out of range"),
    "target": (lambda t: F.nll_loss(t(1.0, 2.0)[None], t(-1)), "out of"),
    "gather": (lambda t: t(1, 2).gather(0, t(2)), "out of"),
    "index_copy": (lambda t: t(1, 2).index_copy(0, t(-1), t(5)), "out of"),
    "unpool": (lambda t: F.max_unpool1d(t(1.0, 1.0)[:, None], t(2, 0)[:, None], 2), "index"),
    "fill": (lambda t: t(1.0, 2.0).fill_(1e40), "overflow"),
    "masked_fill": (lambda t: t(1.0).half().masked_fill(t(True), -1e9), "overflow"),
    "clamp": (lambda t: t(1.0).half().clamp(max=1e9), "overflow"),
    "alpha": (lambda t: t(1.0).add(t(1.0), alpha=1e40), "overflow"),
    "nan_as_integer": (lambda t: t(1).masked_fill(t(True), math.nan), "overflow"),
    "slope": (lambda t: F.leaky_relu(t(-1.0), 1e40), "overflow"),
    "uniform": (lambda t: t(1.0).half().uniform_(0, 1e6), "out of bounds"),
    "beta": (lambda t: F.smooth_l1_loss(t(1.0), t(1.0), beta=-1), "negative values"),
    "pad": (lambda t: F.pad(t(1.0).half(), (1, 1), value=1e9), "overflow"),
    "reflection": (lambda t: F.pad(t(1.0, 2.0)[None], (0, 2), "reflect"), "Padding size"),
    "label_dtype": (lambda t: F.nll_loss(t(1.0)[None], t(0).int()), "Long"),
    "class_weight": (lambda t: F.nll_loss(t(1.0)[None], t(0), t(1.0).double()), "Double"),
    "short_index": (lambda t: t(1.0)[t(0).short()], "used as indices"),
    "layer_norm": (lambda t: F.layer_norm(t(1.0), (1,), t(1.0).double()), "mixed dtype"),
    "group_norm": (lambda t: F.group_norm(t(1.0, 2.0)[:, None], 1, t(1.0).double()), "mixed dtype"),
    "batch_norm": (lambda t: F.batch_norm(t(1.0)[None], *[t(1.0).double()] * 2), "mixed dtype"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_value_that_the_cpu_refuses_raises_as_it_does(name):
    work, words = REFUSED[name]
    with pytest.raises((RuntimeError, IndexError), match=words) as on_cpu:
        work(lambda *values: torch.tensor(values))
    with pytest.raises(on_cpu.type, match=words):
        work(lambda *values: torch.tensor(values, device=DEVICE)).tolist()


@pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_an_empty_loss_has_a_gradient(mode):
    x = torch.ones(0)
    actual = gradients(mode(F.mse_loss), x.to(DEVICE), x.to(DEVICE))
    close(actual, gradients(F.mse_loss, x, x), equal_nan=True)


def test_labels_may_be_bytes():
    labels = torch.tensor([2, 0], dtype=torch.uint8)
    with sdk.fallback("allow"):
        agrees(lambda *x: gradients(F.cross_entropy, *x), torch.randn(2, 3), labels)


WITH_OUT = {
    "aminmax": lambda x, out: torch.aminmax(x, dim=0, out=(x[0].clone(), out)),
    "gather": lambda x, out: torch.gather(x, 0, x.long(), out=out),
    "index_select": lambda x, out: torch.index_select(x, 0, x[0].long(), out=out),
    "multinomial": lambda x, out: torch.multinomial(x, 1, out=out),
    "argmax": lambda x, out: torch.argmax(x, 0, out=out),
    "mm": lambda x, out: torch.mm(x, x, out=out),
    "neg": lambda x, out: torch.neg(x, out=out),
    "norm": lambda x, out: torch.linalg.vector_norm(x, out=out),
}


@pytest.mark.parametrize("name", WITH_OUT)
def test_an_output_of_a_dtype_that_the_cpu_refuses_raises(name):
    for device in ("cpu", DEVICE):
        x = torch.ones(2, 2, device=device)
        with sdk.fallback("error"), pytest.raises(RuntimeError, match=r"(?i)double|same .*type"):
            WITH_OUT[name](x, x.new_empty(0, dtype=torch.float64))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: torch.add(x, x, out=out),
        lambda x, out: torch.lt(x, 2, out=out),
        lambda x, out: torch.cat([x, x], out=out),
        lambda x, out: torch.sum(x, 0, out=out),
        lambda x, out: torch.var(x, 0, out=out),
    ],
)
def test_an_op_that_casts_to_its_output_does_so_on_the_device(call):
    with sdk.fallback("error"):
        agrees(call, torch.arange(4.0), torch.empty(0, dtype=torch.float16))


def test_waiting_for_the_device_names_the_refused_value():
    x = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    x // x
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        MODULE.synchronize()


def test_values_at_the_edge_are_accepted():
    edges = torch.tensor([0.0, 1.0])
    agrees(lambda x: (x.bernoulli(), F.binary_cross_entropy(x, x.flip(0), x + 1)), edges)
    agrees(lambda x: (torch.normal(x, x * 0), x.long()[:0] // x.long()[:1], x // 0 > 0), edges)
    agrees(
        lambda x: (torch.where(x > 0, x.half(), -1e9), x.half().masked_fill(x > 0, -math.inf)),
        edges,
    )


# Random numbers.


@pytest.mark.parametrize(
    "draw",
    [
        torch.poisson,
        torch._standard_gamma,
        lambda x: x.clone().cauchy_(),
        lambda x: F.rrelu(-x, training=True),
        lambda x: torch.normal(x, x),
    ],
)
def test_every_sampler_follows_the_devices_state_alone(draw):
    x = torch.full((16,), 9.0, device=DEVICE)
    state, on_cpu = MODULE.get_rng_state(), torch.get_rng_state()
    with sdk.fallback("allow"):
        first, second = draw(x).tolist(), draw(x).tolist()
        MODULE.set_rng_state(state)
        assert draw(x).tolist() == first != second
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_normal_with_tensors_takes_a_generator():
    mean = torch.full((20_000,), 3.0, device=DEVICE)
    first, second = (
        torch.normal(mean, mean - 1, generator=torch.Generator(DEVICE).manual_seed(1)) for _ in "ab"
    )
    assert torch.equal(first, second)
    assert (first.mean().item(), first.std().item()) == pytest.approx((3, 2), abs=0.06)


# Memory formats.


def channels(x):
    return torch.ones(x.shape[1], device=x.device)


def kernel(x):
    return torch.ones(4, 4, 3, 3, device=x.device)


FORMATS = {
    "conv": lambda x: F.conv2d(x, kernel(x)),
    "conv_by_its_weight": lambda x: F.conv2d(
        x.contiguous(), kernel(x).contiguous(memory_format=torch.channels_last)
    ),
    "transposed": lambda x: F.conv_transpose2d(x, kernel(x), channels(x), 2),
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "adaptive_avg": lambda x: F.adaptive_avg_pool2d(x, (2, 4)),
    "adaptive_max": lambda x: F.adaptive_max_pool2d(x, (5, 3)),
    "batch_norm": lambda x: F.batch_norm(x, channels(x), channels(x)),
    "batch_norm_training": lambda x: F.batch_norm(x, None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 2),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 1, 2, 0)),
    "reflect": lambda x: F.pad(x, (1, 1, 2, 0), "reflect"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(torch.cat([x, x], 1), 2),
    "activations": lambda x: F.softplus(F.leaky_relu(x.relu() - 1)),
    "broadcast_first": lambda x: channels(x)[:, None, None] * x,
    "where": lambda x: torch.where(x > 0, x, 0.0),
    "flip": lambda x: x.flip(3).roll(1, 2),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", FORMATS)
def test_channels_last_is_kept_where_the_cpu_keeps_it(name, batch):
    x = torch.randn(batch, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    with sdk.fallback("allow" if name == "bilinear" else "error"):  # its gradient
        actual = with_gradient(FORMATS[name], x.to(DEVICE))
    expected = with_gradient(FORMATS[name], x)
    close(actual, expected, atol=1e-4, rtol=1e-4)
    # Off the CPU, PyTorch's own derivative of group norm makes its operands contiguous.
    for pair in list(zip(actual, expected, strict=True))[: 1 if name == "group_norm" else 2]:
        assert len(set(map(torch._prims_common.suggest_memory_format, pair))) == 1


@given(st.lists(st.tuples(st.permutations(range(3)), st.integers(0, 3)), min_size=2, max_size=2))
def test_an_elementwise_result_has_the_cpus_strides(layouts):
    a, b = (
        torch.empty_permuted([1 if n == dropped else 2 + n for n in range(3)], order).zero_()
        for order, dropped in layouts
    )
    for function in (torch.add, torch.xlogy):
        expected, actual = function(a, b), function(a.to(DEVICE), b.to(DEVICE))
        assert actual.squeeze().stride() == expected.squeeze().stride()


def test_an_output_that_is_resized_takes_the_results_format():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    agrees(lambda x: torch.neg(x, out=x.new_empty(0)), x, check_stride=True)
