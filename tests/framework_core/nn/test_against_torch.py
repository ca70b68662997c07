"""Modules, losses and optimisers against PyTorch's, forward and backward."""

import numpy as np
import pytest
from support import sample

import framework_core as fc
from framework_core import amp, nn, optim, random

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.set_num_threads(1)
    return torch


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(ours, theirs, what="", tolerance=2e-5):
    expected = theirs.detach().numpy()
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), what
    scale = max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(ours.numpy(), expected, rtol=0, atol=tolerance * scale, err_msg=what)


def share_weights(torch, ours, theirs):
    """Gives both the same random state, which also shows that their names and shapes agree."""
    state = {name: x.numpy() for name, x in theirs.state_dict().items()}
    for seed, (name, x) in enumerate(state.items()):
        if x.dtype.kind == "f":
            values = normal(*x.shape, seed=seed) * 0.4
            state[name] = np.abs(values) + 0.5 if name.endswith("var") else values
    ours.load_state_dict(state)
    theirs.load_state_dict({name: torch.tensor(x) for name, x in state.items()})


def compare(torch, ours, theirs, inputs, device, call=None, their_call=None):
    share_weights(torch, ours.to(device), theirs)
    mine, others = [fc.asarray(x, device=device) for x in inputs], list(map(torch.tensor, inputs))
    floats = [i for i, x in enumerate(inputs) if x.dtype.kind == "f"]
    for i in floats:
        mine[i].requires_grad = others[i].requires_grad = True
    y, expected = (call or ours)(*mine), (their_call or theirs)(*others)
    assert_close(y, expected, "the result")
    weights = normal(*y.shape, seed=9)
    y.backward(fc.asarray(weights, device=device))
    expected.backward(torch.tensor(weights))
    for i in floats:
        assert_close(mine[i].grad, others[i].grad, f"the gradient of input {i}")
    assert list(ours.named_parameters()) == [name for name, _ in theirs.named_parameters()]
    for x, (name, twin) in zip(ours.parameters(), theirs.named_parameters(), strict=True):
        assert_close(x.grad, twin.grad, f"the gradient of {name}")
    for name, twin in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], twin, name)


def same(name, *settings, **keywords):
    return lambda library: getattr(library, name)(*settings, **keywords)


def either(ours, theirs):
    return lambda library: ours(library) if library is nn else theirs(library)


def evaluating(make):
    return lambda library: make(library).eval()


IMAGES, ROWS, OTHER_ROWS = normal(3, 4, 9, 8), normal(5, 7) * 2, normal(5, 7, seed=1)
LABELS = np.array([0, 6, 2, 2, 5])
BATCH_NORM = either(same("BatchNorm", 4), same("BatchNorm2d", 4))
CASES = {
    "Linear": (same("Linear", 8, 5), IMAGES),
    "Linear without bias": (same("Linear", 7, 3, bias=False), ROWS[0]),
    "Conv2d": (same("Conv2d", 4, 5, 3), IMAGES),
    "Conv2d with everything": (
        same("Conv2d", 4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        IMAGES,
    ),
    "Conv2d depthwise": (same("Conv2d", 4, 4, 3, stride=3, groups=4, bias=False), IMAGES),
    "MaxPool2d": (same("MaxPool2d", 2), IMAGES),
    "MaxPool2d with ties": (same("MaxPool2d", 3, stride=2, padding=1, dilation=2), IMAGES.round()),
    "AvgPool2d": (same("AvgPool2d", 3, stride=2, padding=1), IMAGES),
    "AvgPool2d of pixels": (same("AvgPool2d", (2, 3), padding=1, count_include_pad=False), IMAGES),
    "BatchNorm": (BATCH_NORM, IMAGES * 2 + 5),
    "BatchNorm evaluating": (evaluating(BATCH_NORM), IMAGES),
    "BatchNorm of rows": (
        either(*(same(n, 7, affine=False, momentum=0.3) for n in ("BatchNorm", "BatchNorm1d"))),
        ROWS,
    ),
    "LayerNorm": (same("LayerNorm", 8), IMAGES),
    "LayerNorm of two axes": (same("LayerNorm", (9, 8)), IMAGES),
    "Embedding": (same("Embedding", 7, 3), np.stack([LABELS, LABELS[::-1]])),
    "Dropout evaluating": (evaluating(same("Dropout", 0.5)), ROWS),
    "Flatten": (same("Flatten"), IMAGES),
    **{
        n: (same(n), ROWS.round()) for n in ("ReLU", "LeakyReLU", "GELU", "SiLU", "Sigmoid", "Tanh")
    },
    "Softmax": (either(same("Softmax", axis=0), same("Softmax", dim=0)), ROWS),
    "CrossEntropyLoss": (same("CrossEntropyLoss"), ROWS * 30, LABELS),
    "CrossEntropyLoss with everything": (
        same("CrossEntropyLoss", ignore_index=-100, label_smoothing=0.2),
        ROWS,
        np.array([0, -100, 2, 2, 5]),
    ),
    "CrossEntropyLoss of each": (same("CrossEntropyLoss", reduction="none"), ROWS, LABELS),
    "BCEWithLogitsLoss": (
        same("BCEWithLogitsLoss"),
        ROWS.round() * 30,
        np.abs(np.tanh(OTHER_ROWS)),
    ),
    "MSELoss": (same("MSELoss"), ROWS, OTHER_ROWS),
    "L1Loss": (same("L1Loss", reduction="sum"), ROWS, OTHER_ROWS),
    "HuberLoss": (same("HuberLoss", delta=2.0), ROWS.round(), OTHER_ROWS.round()),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "custom_cpu") for name in CASES] + [(name, "opencl_gpu") for name in sample(CASES, 3)],
)
def test_module_matches(torch, name, device):
    make, *inputs = CASES[name]
    compare(torch, make(nn), make(torch.nn), inputs, device)


@pytest.mark.parametrize("device", ["custom_cpu", *sample(["opencl_gpu"], 0)])
@pytest.mark.parametrize("form", ["self", "causal", "cross", "float mask", "dropout"])
def test_attention_matches(torch, form, device):
    # So small a probability drops nothing, but takes the path that keeps the weights.
    ours = nn.MultiheadAttention(8, 2, dropout=1e-12 * (form == "dropout"), bias=form != "cross")
    theirs = torch.nn.MultiheadAttention(8, 2, bias=form != "cross", batch_first=True)
    inputs, keywords, their_keywords = [normal(3, 5, 8)], {}, {}
    if form in ("causal", "dropout"):
        keywords = {"causal": True}
        their_keywords = {"attn_mask": torch.tensor(~np.tri(5, dtype=bool))}
    elif form == "cross":
        inputs += [normal(3, 4, 8), normal(3, 4, 8, seed=1)]
        visible = np.arange(4) < np.array([[4], [1], [3]])
        keywords = {"mask": fc.asarray(visible[:, None, None], device=device)}
        their_keywords = {"key_padding_mask": torch.tensor(~visible)}
    elif form == "float mask":
        keywords = {"mask": fc.asarray(normal(5, 5), device=device)}
        their_keywords = {"attn_mask": torch.tensor(normal(5, 5))}
    compare(
        torch,
        ours,
        theirs,
        inputs,
        device,
        lambda *x: ours(*x, **keywords),
        lambda *x: theirs(*(x * 3)[:3], **their_keywords)[0],
    )


def perceptrons(torch):
    models = [n.Sequential(n.Linear(7, 6), n.Tanh(), n.Linear(6, 7)) for n in (nn, torch.nn)]
    share_weights(torch, *models)
    return models


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.5, 0.9), "weight_decay": 0.3}),
    ],
)
def test_optimizer_follows_the_same_path(torch, name, settings):
    ours, theirs = perceptrons(torch)
    optimizer = getattr(optim, name)(ours.parameters(), 0.05, **settings)
    twin = getattr(torch.optim, name)(theirs.parameters(), 0.05, **settings)
    for step in range(12):
        optimizer.learning_rate = twin.param_groups[0]["lr"] = 0.05 * 0.9**step
        optimizer.zero_grad()
        twin.zero_grad()
        layers = slice(None if step % 3 else 2)  # at times the last layer gets no gradient
        y, expected = (
            ours[layers](fc.asarray(ROWS)),
            theirs[layers](torch.tensor(ROWS)),
        )
        fc.sum(y * y).backward()
        (expected * expected).sum().backward()
        norm = optim.clip_grad_norm(ours.parameters(), 20.0)
        assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 20.0))
        optimizer.step()
        twin.step()
    for x, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(x, expected)


def test_autocast_gives_the_same_gradients(torch):
    ours, theirs = perceptrons(torch)
    with amp.autocast(fc.bfloat16):
        loss = nn.CrossEntropyLoss()(ours(fc.asarray(ROWS)), fc.asarray(LABELS))
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.nn.CrossEntropyLoss()(theirs(torch.tensor(ROWS)), torch.tensor(LABELS))
    loss.backward()
    expected.backward()
    assert_close(loss, expected, tolerance=2**-8)
    for x, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(x.grad, twin.grad, tolerance=2**-8)


def test_gains_and_default_weights_are_the_same(torch):
    for activation in ("linear", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        assert nn.init.gain(activation) == pytest.approx(torch.nn.init.calculate_gain(activation))
    random.seed(0)
    torch.manual_seed(0)
    for make in (
        same("Linear", 300, 2000),
        same("Conv2d", 8, 2000, 3, groups=2),
        same("Embedding", 100, 100),
        same("MultiheadAttention", 96, 4),
    ):
        for x, twin in zip(make(nn).parameters(), make(torch.nn).parameters(), strict=True):
            assert x.numpy().std() == pytest.approx(twin.std().item(), rel=0.05)
