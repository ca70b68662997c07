"""What PyTorch's operator samples leave out: tails, ties, NaN, long signals and distributions."""

import math

import pytest
import torch
from bridged import DEVICE, agrees, close, compiled, gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions, special
from torch.nn import functional as F

import device_sdk as sdk

EDGES = torch.tensor([0.0, -0.0, 0.5, 1, -1, 2, -2, 3, math.inf, -math.inf, math.nan])
SIZES = torch.logspace(-30, 30, 601)
LINE = torch.cat([torch.linspace(-12, 12, 4001) + 1e-3, SIZES, -SIZES[:300], EDGES])
FRACTIONS = torch.cat([torch.linspace(0, 1, 2001), SIZES[:300], 1 - SIZES[220:300], EDGES])
#: Few distinct values, so that there are ties.
ROWS = st.lists(
    st.lists(st.sampled_from([0.0, 1.0, 2.0, -3.0, math.nan]), min_size=3, max_size=3),
    min_size=1,
    max_size=6,
).map(torch.tensor)


@pytest.fixture(autouse=True)
def strict():
    with sdk.fallback("error"):
        yield


@pytest.mark.parametrize(
    ("function", "x", "absolute"),
    [
        (torch.erfc, LINE, 0),
        (special.erfcx, LINE, 0),
        (torch.erfinv, torch.cat([FRACTIONS, -FRACTIONS]), 0),
        (special.ndtri, FRACTIONS, 0),
        (special.log_ndtr, LINE[LINE.abs() < 1e18], 1e-11),
        (torch.lgamma, LINE[~(LINE < 0)], 0),
        (torch.lgamma, LINE, 1e-6),  # whose terms cancel at the roots below 0
        (torch.digamma, LINE, 2e-6),
    ],
)
def test_a_special_function_is_near_its_value_in_float64(function, x, absolute):
    expected = function(x.double()).float()
    close(function(x.to(DEVICE)), expected, rtol=3e-6, atol=absolute + 1e-37, equal_nan=True)


@settings(max_examples=25)
@given(ROWS)
def test_ties_and_nan_are_treated_as_on_the_cpu(x):
    def compute(x):
        whole = x.nan_to_num(5)
        scattered = [
            x[:2].scatter_reduce(0, whole.long() % len(x[:2]), x, how, include_self=with_self)
            for how in ("amax", "amin", "prod")
            for with_self in (False, True)
        ]
        every = {"return_inverse": True, "return_counts": True}
        return (
            (*x.cummax(0), *x.cummin(0), *x.median(0), x.nanmedian(0).values, x.nanmedian()),
            (*whole.mode(0), x.kthvalue(2, 1).values, *scattered),
            (whole.unique(dim=0, **every), whole.unique_consecutive(**every)),
            (torch.searchsorted(whole.sort().values, x, right=True), x.histc(4, -3, 2)),
            (whole.abs().long().flatten().bincount(), x.nonzero_static(size=7)),
        )

    agrees(compute, x, equal_nan=True)


@pytest.mark.parametrize("length", [1, 400, 521])
def test_fourier_transforms_and_their_gradients_match_the_cpus(length):
    def compute(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        return torch.fft.irfft(spectrum * spectrum.conj() * 0.5, length)

    x = torch.randn(2, length)
    agrees(lambda x: torch.fft.ifft2(torch.fft.fft(x) * x).abs(), x, rtol=1e-4, atol=1e-4)
    with sdk.fallback("allow"):  # autograd adds complex gradients
        agrees(lambda x: gradients(compute, x), x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "how",
    [
        {"mode": "bilinear", "size": (3, 11), "antialias": True},
        {"mode": "bicubic", "scale_factor": 0.6, "antialias": True},
        {"mode": "bicubic", "size": (1, 4), "antialias": True, "align_corners": True},
        {"mode": "bilinear", "scale_factor": 1.7},
        {"mode": "bicubic", "size": (12, 4), "align_corners": True},
    ],
)
def test_interpolation_and_its_gradient_match_the_cpus(how):
    agrees(lambda x: gradients(lambda x: F.interpolate(x, **how), x), torch.randn(2, 3, 8, 7))


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda x: x.cauchy_(1, 2), distributions.Cauchy(1.0, 2.0).cdf),
        (lambda x: x.log_normal_(1, 0.5), distributions.LogNormal(1.0, 0.5).cdf),
        (lambda x: x.geometric_(0.3), lambda k: 1 - 0.7 ** k.floor()),
        (lambda x: F.rrelu(x.fill_(-1), 1, 5, True).neg(), lambda x: (x - 1) / 4),
    ],
)
def test_draws_follow_their_distribution(draw, law):
    drawn, points = draw(torch.empty(20_000, device=DEVICE)).cpu(), torch.tensor([1.0, 2, 3, 4.5])
    close((drawn[:, None] <= points).float().mean(0), law(points), atol=0.015, rtol=0)


def test_a_normalised_weight_has_the_cpus_gradients():
    v, gain = torch.randn(4, 3, 2), torch.randn(4, 1, 1)
    agrees(lambda *x: gradients(torch._weight_norm, *x), v, gain)
    agrees(
        lambda *x: gradients(lambda *x: torch._weight_norm(*x, 2), *x),
        v.permute(2, 1, 0).contiguous(),
        gain.view(1, 1, 4),
    )


def test_they_are_compiled_too():
    def compute(x):
        pooled, places = F.adaptive_max_pool2d(x.erfc()[None], (2, 3), return_indices=True)
        largest = x.scatter_reduce(0, (x > 0).long(), x, "amax")
        bags = F.embedding_bag((x > 0).long(), x)
        return bags, pooled, places, largest.cummax(1)[1], x.median(0)[0], torch.fft.rfft(x).abs()

    run = compiled(compute, dynamic=True)
    for x in (torch.randn(5, 7), torch.randn(6, 4)):
        close(run(x.to(DEVICE)), compute(x))
