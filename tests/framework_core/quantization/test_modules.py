import numpy as np
import pytest
from support import python
from support.quantizing import distance, normal, products

import device_sdk as sdk
import framework_core as fc
from framework_core import amp, functional, graph, io, nn, optim, random
from framework_core.quantization import calibrate, convert, fake_quantize, prepare


def cnn():
    random.seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, stride=2, groups=2, bias=False),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    with fc.no_grad():
        model[1].weight[...] = fc.asarray(np.float32([1.5, -2, 0, 0.3]))
        model[1].bias[...] = fc.asarray(np.float32([0.1, 0.2, 0.3, -0.1]))
    return model


class Block(nn.Module):
    def __init__(self):
        self.layers = {"conv": nn.Conv2d(2, 2, 1), "norm": nn.BatchNorm(2)}
        self.attention = nn.MultiheadAttention(6, 2)
        self.heads = [nn.Linear(6, 6)] * 2

    def forward(self, x, gain=1.0):
        x = self.attention(x + self.layers["norm"](self.layers["conv"](x)))
        return self.heads[1](self.heads[0](x)) * gain


@pytest.fixture
def x():
    return fc.asarray(normal(16, 2, 6, 6))


def stepper(model, half=None):
    optimizer = optim.SGD(model.named_parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        with amp.autocast(half):
            loss = functional.mse_loss(model(x), x[:, 0, 0, :3])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def test_fake_quantization_rounds_to_even_and_stops_gradients_where_it_clips():
    x = fc.asarray(np.float32([0.25, 0.75, -0.25, 1.2, 1.3, -1.7, -1.8, np.inf]))
    x.requires_grad = True
    y = fake_quantize(x, 0.5, 3, low=0, high=5)
    y.backward(fc.full(8, 2.0, dtype=fc.float32))
    assert y.tolist() == [0, 1, 0, 1, 1, -1.5, -1.5, 1]
    assert x.grad.tolist() == [2, 2, 2, 2, 0, 2, 0, 0]


def test_prepare_copies_and_keeps_the_names_of_the_state(x):
    model = cnn()
    before = {name: value.numpy() for name, value in model.state_dict().items()}
    prepared = prepare(model)
    assert prepared.state_dict().keys() - before == {f"{i}.input_range" for i in (0, 3, 5)}
    assert list(prepared.named_parameters()) == list(model.named_parameters())
    stepper(prepared)(x)
    np.testing.assert_equal({name: v.numpy() for name, v in model.state_dict().items()}, before)


def test_ranges_follow_training_batches_that_are_finite():
    layer = prepare(nn.Linear(2, 1), momentum=0.25)
    for batch in ([-1, 3], [-5, 7], [np.inf, 0], [np.nan, 0]):
        layer(fc.asarray(np.float32([batch])))
    layer.eval()(fc.asarray(np.float32([[-99, 99]])))
    assert layer.input_range.tolist() == [-2, 4]


def test_integer_layers_compute_what_training_simulated(x):
    prepared = prepare(cnn())
    step = stepper(prepared)
    losses = [step(x).item() for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    converted = convert(prepared)
    assert not any(isinstance(module, nn.BatchNorm) for module in converted.modules())
    assert converted.parameters() == []
    assert distance(converted(x), prepared.eval()(x).detach()) < 1e-3
    graph.freeze(converted)
    static = fc.to_static(converted)
    assert products([static.graph(x)]) == [*["quantized_conv2d"] * 2, "quantized_linear"]
    assert "dsdk.relu" not in str(static.graph(x))
    assert distance(static(x), converted(x)) < 1e-3


@pytest.mark.parametrize("percentile", [None, 99.99])
def test_calibration_needs_no_training(x, percentile):
    model = cnn()
    prepared = prepare(model)
    calibrate(prepared, [x[:8], (x[8:],)], percentile=percentile)
    assert prepared.training
    assert prepared[1].num_batches_tracked.item() == 0
    assert prepared[0].input_range.tolist() == [x.numpy().min(), x.numpy().max()]
    assert 1e-4 < distance(convert(prepared)(x), model.eval()(x).detach()) < 0.02


def test_layers_in_containers_shared_ones_and_named_pairs(x):
    random.seed(1)
    model = Block()
    model(x * 3 + 1)
    prepared = prepare(model, skip=["attention"])
    calibrate(prepared, [{"x": x, "gain": 2.0}])
    converted = convert(prepared, fuse=[("layers.conv", "layers.norm")])
    assert converted.heads[0] is converted.heads[1]
    assert type(converted.attention.out_proj) is nn.Linear
    assert {name for name in converted.state_dict() if name.endswith("codes")} == {
        "layers.conv.weight_codes",
        "heads.0.weight_codes",
        "heads.1.weight_codes",
    }
    assert not any("running" in name for name in converted.state_dict())
    assert distance(converted(x), model.eval()(x).detach()) < 0.02


def test_a_convolution_that_is_used_twice_keeps_its_batch_norm(x):
    conv = nn.Conv2d(2, 2, 1)
    prepared = prepare(nn.Sequential(conv, nn.BatchNorm(2), conv))
    prepared(x * 3)
    assert distance(convert(prepared)(x).detach(), prepared.eval()(x).detach()) < 1e-3


@pytest.mark.parametrize("half", [fc.float16, fc.bfloat16])
def test_training_with_mixed_precision(x, half):
    prepared = prepare(cnn())
    step = stepper(prepared, half)
    losses = [step(x).item() for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    assert {value.dtype for value in prepared.parameters()} == {fc.float32}
    with amp.autocast(half):
        simulated, actual = prepared.eval()(x), convert(prepared)(x)
    assert simulated.dtype == half
    assert distance(actual, simulated.detach()) < 0.03


def test_a_captured_step_equals_an_eager_one(x):
    eager, captured = prepare(cnn()), prepare(cnn())
    steps = stepper(eager), fc.to_static(stepper(captured))
    for factor in (1, 2, 3):
        assert steps[1](x * factor).item() == pytest.approx(steps[0](x * factor).item(), rel=1e-3)
    assert steps[1].trace_count == 1
    for name, value in eager.state_dict().items():
        np.testing.assert_allclose(captured.state_dict()[name], value, atol=1e-3, err_msg=name)


def test_checkpoints_hold_the_ranges_and_the_codes(x, tmp_path):
    first, second = prepare(cnn()), prepare(cnn())
    stepper(first)(x * 2)
    io.save(tmp_path / "trained", model=first)
    io.load(tmp_path / "trained", model=second)
    assert stepper(first)(x).item() == stepper(second)(x).item()
    stepper(first)(x)
    io.save(tmp_path / "int8", model=convert(first))
    io.load(tmp_path / "int8", model=(restored := convert(second)))
    assert restored(x).tolist() == convert(first)(x).tolist()
    assert io.read(tmp_path / "int8")[0]["model.0.weight_codes"].dtype == np.int8


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: prepare(Block(), skip=["atention"]), "Did you mean 'attention'"),
        (lambda x: prepare(prepare(cnn())), "already prepared"),
        (lambda x: prepare(nn.ReLU()), "no Linear or Conv2d"),
        (lambda x: prepare(functional.relu), "must be a module"),
        (lambda x: prepare(cnn(), momentum=2), "from 0 to 1"),
        (lambda x: convert(cnn()), "use what `prepare` returns"),
        (lambda x: convert(prepare(cnn())), "'0' has seen no input"),
        (lambda x: convert(prepare(cnn()), fuse=["0", "1"]), "pairs of names"),
        (lambda x: convert(prepare(cnn()), fuse=[("0", "2")]), "not a prepared layer and a Batch"),
        (lambda x: convert(prepare(cnn()), fuse=[("5", "1")]), "number of channels"),
        (lambda x: convert(prepare(cnn()), fuse=[("3", "1")]), "fused with two"),
        (lambda x: calibrate(prepare(cnn()), []), "is empty"),
        (lambda x: calibrate(prepare(cnn()), x), "put a single one in a list"),
        (lambda x: calibrate(prepare(cnn()), [x.numpy()]), "not a tensor"),
        (lambda x: calibrate(prepare(cnn()), [(x, x)]), "batch 0 does not suit"),
        (lambda x: calibrate(prepare(cnn()), [x, x / 0]), "layer '0' holds NaN or infinity"),
        (lambda x: fake_quantize(x, 0.0), "must be positive"),
        (lambda x: fake_quantize(x > 0, 1.0), "must hold floats"),
    ],
)
def test_misuse_is_named(x, misuse, message):
    with pytest.raises(sdk.Error, match=message):
        misuse(x)


@pytest.mark.heavy
def test_modules_need_no_onnx():
    source = """if True:
        import sys
        sys.modules["onnx"] = None
        from framework_core import nn, quantization
        quantization.prepare(nn.Linear(2, 2))
        quantization.quantize_onnx
    """
    assert 'needs the "onnx" extra' in python(source, status=1).stderr.splitlines()[-1]
