import numpy as np
import pytest
from support.quantizing import distance, normal

import framework_core as fc
from framework_core import nn, random
from framework_core.quantization import convert, fake_quantize, prepare

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture
def torch():
    import torch

    return torch


def assert_same_with_gradients(torch, values, ours, theirs):
    x, reference = fc.asarray(values), torch.tensor(values, requires_grad=True)
    x.requires_grad = True
    y, expected, gradient = ours(x), theirs(reference), normal(*values.shape, seed=9)
    y.backward(fc.asarray(gradient))
    expected.backward(torch.tensor(gradient))
    np.testing.assert_array_equal(y.detach(), expected.detach())
    np.testing.assert_array_equal(x.grad, reference.grad)
    assert 0 < np.count_nonzero(reference.grad) < values.size


@pytest.mark.parametrize(
    ("scale", "zero", "low", "high"), [(0.25, 0, -128, 127), (0.125, 37, 0, 255), (0.3, -2, -8, 7)]
)
def test_fake_quantization_for_a_tensor(torch, scale, zero, low, high):
    """Ties too, where the scale is a power of two: PyTorch multiplies by its reciprocal."""
    ties = np.arange(-300, 300, dtype=np.float32) / 8 * (scale != 0.3)
    assert_same_with_gradients(
        torch,
        np.concatenate([normal(1000) * 20, ties]),
        lambda x: fake_quantize(x, scale, zero, low=low, high=high),
        lambda x: torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high),
    )


def test_fake_quantization_for_each_channel(torch):
    scale, zero = np.float32([0.01, 0.5, 0.003]), np.int32([0, -100, 20])
    assert_same_with_gradients(
        torch,
        normal(4, 3, 50),
        lambda x: fake_quantize(x, fc.asarray(scale[:, None]), fc.asarray(zero[:, None])),
        lambda x: torch.fake_quantize_per_channel_affine(
            x, torch.tensor(scale), torch.tensor(zero), 1, -128, 127
        ),
    )


def test_a_convolution_with_batch_norm_trains_and_folds_as_pytorchs_fused_module(torch):
    from torch.ao import quantization as ao
    from torch.ao.nn.intrinsic.qat import ConvBn2d

    random.seed(0)
    ours = prepare(nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm(4)), momentum=0.1)
    weights = ao.FakeQuantize.with_args(
        observer=ao.MovingAveragePerChannelMinMaxObserver,
        averaging_constant=1,
        quant_min=-127,
        quant_max=127,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
    )
    fused = ConvBn2d(3, 4, 3, bias=False, qconfig=ao.QConfig(torch.nn.Identity, weights))
    theirs = torch.nn.Sequential(ao.FakeQuantize(averaging_constant=0.1), fused)
    gamma = np.float32([0.5, -2, 1, 3])
    with fc.no_grad(), torch.no_grad():
        ours[1].weight[...], fused.bn.weight[...] = fc.asarray(gamma), torch.tensor(gamma)
        fused.weight[...] = torch.tensor(ours[0].weight.detach().numpy())
    for seed in range(3):
        x, gradient = normal(8, 3, 6, 6, seed=seed) * (1 + seed), normal(8, 4, 4, 4, seed=seed)
        y, expected = ours(fc.asarray(x)), theirs(torch.tensor(x))
        y.backward(fc.asarray(gradient))
        expected.backward(torch.tensor(gradient))
        assert distance(y.detach(), expected.detach()) < 1e-5
        assert distance(ours[0].weight.grad, fused.weight.grad) < 1e-5
    theirs.eval()[0].disable_observer()
    assert distance(convert(ours)(fc.asarray(x)), theirs(torch.tensor(x)).detach()) < 1e-5
