"""Programs as whole graphs: to_static, static programs and predictors, against Paddle's CPU."""

import collections
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bridged import DEVICE, NAME, SAMPLED, assert_same, on, paddle

from device_sdk import OutOfMemoryError, fallback, porting
from framework_core.bridges.paddle.graphs import tapes, weights

nn, F, Spec = paddle.nn, paddle.nn.functional, paddle.static.InputSpec
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def static(function, *specs):
    return paddle.jit.to_static(function, input_spec=list(specs) or None, full_graph=True)


@pytest.fixture
def ran(monkeypatch):
    """Each graph that runs, after the passes; and None for a tape that runs kernel by kernel."""
    seen, run, interpret = [], tapes.Executable.run, tapes.Tape.interpret

    def run_graph(self, *arguments):
        results = run(self, *arguments)
        seen.append(self._compiled.graph)
        return results

    monkeypatch.setattr(tapes.Executable, "run", run_graph)
    monkeypatch.setattr(tapes.Tape, "interpret", lambda *x: seen.append(None) or interpret(*x))
    return seen


def ops_of(graph):
    return collections.Counter(x.name.removeprefix("dsdk.") for x in graph)


def agree(script, *arguments):
    """Runs a generator of tensors on the device and on the CPU."""
    ours, theirs = (
        on(place, lambda: [np.array(x) for x in script(*arguments)]) for place in (NAME, "cpu")
    )
    assert_same(ours, theirs)


def seeded(model, seed=0):
    rng = np.random.default_rng(seed)
    for name, x in model.state_dict().items():
        low = 0.5 if "variance" in name else -0.3
        x.set_value(rng.uniform(low, low + 0.6, x.shape).astype("float32"))
    return model


class Encoder(nn.Layer):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(64, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=dropout, activation="gelu")

    def forward(self, ids):
        return self.layer(self.words(ids) + self.places(paddle.arange(paddle.shape(ids)[1])))


def convolutional():
    layers = [nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.Conv2D(8, 8, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(8, 4))


def saved(make, spec, path, seed=0):
    def export():
        model = seeded(make(), seed)
        model.eval()
        paddle.jit.save(model, str(path), [spec])

    on("cpu", export)
    return path


def predictor(path, place=NAME):
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    if place != "cpu":
        config.enable_custom_device(place)
    return paddle.inference.create_predictor(config)


def predict(model, x):
    model.get_input_handle(model.get_input_names()[0]).copy_from_cpu(x)
    model.run()
    return [model.get_output_handle(name).copy_to_cpu() for name in model.get_output_names()]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return saved(Encoder, Spec([None, None], "int64"), tmp_path_factory.mktemp("encoder") / "m")


def test_a_predictor_is_one_graph_whose_only_tensor_input_is_the_feed(encoder, ran):
    ours, theirs = predictor(encoder), predictor(encoder, "cpu")
    ran.clear()
    for _ in range(3):
        ids = RNG.integers(0, 50, (2, 7))
        assert_same(predict(ours, ids), predict(theirs, ids))
    assert ran == [ran[0]] * 3
    assert [x.type.shape for x in ran[0].inputs if x.type is not int] == [(2, 7)]
    assert NAME != "custom_cpu" or {"attention", "feed_forward"} <= set(ops_of(ran[0]))


def test_a_predictor_folds_batch_norm_and_fuses_relu(tmp_path, ran):
    path, x = saved(convolutional, Spec([None, 3, 9, 9]), tmp_path / "m"), normal(2, 3, 9, 9)
    ours = predictor(path)
    ran.clear()
    assert_same(predict(ours, x), predict(predictor(path, "cpu"), x))
    (graph,) = ran
    if NAME == "custom_cpu":
        assert ops_of(graph)["fused_conv2d"] == 2
        assert not {"batch_norm", "where", "relu"} & set(ops_of(graph))


def test_shapes_that_keep_changing_stop_being_compiled_until_they_come_again(encoder, ran):
    ours, theirs = predictor(encoder), predictor(encoder, "cpu")
    ran.clear()
    for length in (*range(2, 10), 9, 9):
        ids = RNG.integers(0, 50, (1, length))
        assert_same(predict(ours, ids), predict(theirs, ids))
    assert [x is not None for x in ran] == [True] * 4 + [False] * 4 + [True] * 2


def test_predictors_and_their_clones_keep_their_own_weights_on_many_threads(encoder, tmp_path, ran):
    paths = [encoder, saved(Encoder, Spec([None, None], "int64"), tmp_path / "m", seed=1)]
    batches = RNG.integers(0, 50, (10, 2, 5))
    expected = [
        [predict(cpu, x)[0] for x in batches] for cpu in [predictor(x, "cpu") for x in paths]
    ]
    models = [predictor(path) for path in paths]
    models += [x.clone() for x in models]
    ran.clear()
    predict(models[0], batches[0]), predict(models[1], batches[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda model: [predict(model, x)[0] for x in batches], models))
    for ours, theirs in zip(found, expected * 2, strict=True):
        assert_same(ours, theirs)
    assert None not in ran
    assert len(set(ran)) == 4  # Paddle uploads the parameters again for a clone


def test_a_deleted_predictor_frees_its_memory(encoder):
    def used():
        gc.collect()
        paddle.device.synchronize()
        return DEVICE.memory_stats().allocated

    before, model = used(), predictor(encoder)
    predict(model, RNG.integers(0, 50, (3, 11)))
    assert used() > before
    del model
    assert used() == before


def test_a_bad_index_raises_and_the_predictor_goes_on(encoder):
    ours, ids = predictor(encoder), RNG.integers(0, 50, (1, 4))
    with pytest.raises(IndexError, match="take"):
        predict(ours, ids + 50)
    with pytest.raises(IndexError, match=r"take|embedding"):
        predict(ours, np.zeros((1, 65), "int64"))  # the positions are known before it runs
    assert_same(predict(ours, ids), predict(predictor(encoder, "cpu"), ids))


def test_a_training_step_is_one_graph_forward_and_one_backward(ran):
    model = Encoder(dropout=0.1)
    forward, optimizer = static(model), paddle.optimizer.SGD(0.1, model.parameters())
    ran.clear()
    for _ in range(5):
        forward(paddle.to_tensor(RNG.integers(0, 50, (2, 6)))).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert None not in ran
    assert ran == ran[:2] * 5


def test_random_kernels_draw_in_a_graph_what_they_draw_eagerly(ran):
    def noisy(x):
        return F.dropout(x * 2, 0.5) + 1

    x, draws = paddle.ones([64]), []
    for function in (noisy, static(noisy)):
        paddle.seed(3)
        draws.append([function(x).tolist() for _ in range(3)])
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]
    assert ran == [ran[0]] * 3
    assert ran[0] is not None


def overwritten(x):
    return paddle.assign(x * 2 + 1, x)


UPDATES = {
    "set_value": lambda w: w.set_value(w.numpy() * 2),
    "upload": lambda w: w.copy_(paddle.to_tensor(w.numpy() * 2, place="cpu"), True),
    "copy": lambda w: w.copy_(w * 2, True),
    "in place": lambda w: w.scale_(2),
    "through a view": lambda w: w[0].scale_(2),
    "by a program": lambda w: static(overwritten)(w),
    "on the host": lambda w: w.lgamma_(),
}


@pytest.mark.parametrize("update", UPDATES)
def test_a_frozen_weight_that_is_written_to_takes_effect(update, ran):
    x = normal(2, 3, 9, 9)

    def script():
        model = seeded(convolutional())
        model.eval()
        forward = static(model)
        with paddle.no_grad(), fallback("allow"):
            for _ in range(3):
                yield forward(paddle.to_tensor(x))
            UPDATES[update](model[3].weight)
            yield forward(paddle.to_tensor(x))

    agree(script)
    assert len(ran[0].inputs) > len(ran[2].inputs) == 1
    assert len(ran[-1].inputs) == 2


def test_an_input_that_stays_the_same_is_not_folded_away(ran):
    forward, x = static(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), paddle.ones([2, 4])
    with paddle.no_grad():
        for _ in range(4):
            forward(x)
    assert [x.type.shape for x in ran[-1].inputs] == [(2, 4)]


def test_running_statistics_and_an_optimizer_are_updated_in_a_static_program(ran):
    x = normal(4, 3, 9, 9)

    def script():
        place = paddle.CPUPlace() if paddle.get_device() == "cpu" else paddle.CustomPlace(NAME, 0)
        paddle.enable_static()
        try:
            main, startup = paddle.static.Program(), paddle.static.Program()
            with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
                start = nn.initializer.Assign(x[:, :, :3, :3] / 4)
                norm = nn.BatchNorm2D(4)
                y = nn.Conv2D(3, 4, 3, weight_attr=start, bias_attr=False)(
                    paddle.static.data("x", x.shape)
                )
                loss = (F.relu(norm(y)) - 1).square().mean()
                paddle.optimizer.Adam(0.01).minimize(loss)
            executor = paddle.static.Executor(place)
            with paddle.static.scope_guard(scope := paddle.static.Scope()):
                executor.run(startup)
                ran[:] = ran if isinstance(place, paddle.CPUPlace) else []
                losses = [executor.run(main, {"x": x}, [loss])[0] for _ in range(5)]
                return [*losses, np.array(scope.find_var(norm._mean.name).get_tensor())]
        finally:
            paddle.disable_static()

    agree(script)
    assert len(ran) <= 2 * 5  # fetching the loss may cut a step in two
    assert None not in ran


def branching(x, limit):
    steps = paddle.zeros([], "int64")
    while x.abs().sum() < limit:
        x = x * 2 + 1 if x.sum() > 0 else x * 3 - 1
        steps += 1
    return x.tanh() + x, steps


def test_branches_and_loops_follow_their_values():
    inputs = [(normal(3), np.float32(limit)) for limit in (0, 40, 500, 40)]

    def script():
        function = static(branching)
        for pair in inputs:
            yield from function(*map(paddle.to_tensor, pair))

    agree(script)


def test_a_kernel_that_falls_back_or_reads_values_cuts_the_graph(ran):
    def function(x):
        y = paddle.lgamma(x.abs() + 1) * 2 + x
        return paddle.masked_select(y, y > 0).sum() * 2

    x = normal(3, 4)
    with fallback("allow"):
        agree(lambda: [static(function)(paddle.to_tensor(x))])
    assert len(ran) == 3
    with fallback("error"), pytest.raises(NotImplementedError, match="lgamma"):
        static(function)(paddle.to_tensor(x))


def test_the_default_translator_gives_graphs_too(ran):
    def script():
        model = seeded(Encoder())
        forward = paddle.jit.to_static(model)
        for ids in batches:
            y = forward(paddle.to_tensor(ids))
            (y * y[0]).mean().backward()
            yield from (y, model.words.weight.grad)
            model.clear_gradients()  # Paddle loses them when it first makes an axis dynamic

    batches = [RNG.integers(0, 50, (2, n)) for n in (3, 3, 5, 6)]
    agree(script)
    assert len(ran) == 2 * len(batches)
    assert None not in ran


def test_the_check_for_nan_names_the_kernel():
    def logarithm(x):
        return paddle.log(x - 2) * 3

    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        with pytest.raises(RuntimeError, match=r"op=.*log"):
            static(logarithm)(paddle.ones([3]))
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})


def test_a_program_does_without_frozen_copies_that_do_not_fit(encoder, monkeypatch, ran):
    def refuse(x):
        raise OutOfMemoryError("no room")

    monkeypatch.setattr(weights, "_frozen_copy", refuse)
    ours, ids = predictor(encoder), RNG.integers(0, 50, (2, 7))
    ran.clear()
    for _ in range(2):
        assert_same(predict(ours, ids), predict(predictor(encoder, "cpu"), ids))
    assert [x is not None for x in ran] == [False, True]


def test_compare_checks_a_graph_that_was_compiled_before_it_began(encoder):
    ours, ids = predictor(encoder), RNG.integers(0, 50, (2, 7))
    expected = predict(ours, ids)
    with porting.compare(folder=None), porting.coverage() as report:
        assert_same(predict(ours, ids), expected)
    assert "layer_norm" in str(report)


def test_a_bad_argument_raises_under_its_op():
    def clipped(x, k):
        return paddle.clip(x * 2 + 1, k, k - 1) * 2

    with pytest.raises(ValueError, match=r"(?s)clip: max.*pd_op.clip"):
        static(clipped)(paddle.ones([3]), paddle.ones([1]))


MOVES = (
    lambda a, b: a + b,
    lambda a, b: a * 0.5 - b,
    lambda a, b: paddle.tanh(a @ b),
    lambda a, b: a.T,
    lambda a, b: a.reshape([2, 8]).T.reshape([4, 4]),
    lambda a, b: paddle.flip(a, [0]),
    lambda a, b: paddle.concat([a[2:], b[:2]]),
    lambda a, b: a[:1].expand([4, 4]),
    lambda a, b: a[paddle.to_tensor([3, 1, 1, 0])],
    lambda a, b: paddle.static.setitem(a + 0, (slice(1, 3),), b[:2]),
    lambda a, b: paddle.assign(a),
    lambda a, b: F.softmax(a).unsqueeze(0).flatten(0, 1),
    lambda a, b: paddle.lgamma(a.abs() + 1),
)


@pytest.mark.parametrize("seed", range(6 if SAMPLED else 25))
def test_a_random_program_gives_the_cpus_results_and_gradients(seed):
    rng, given = random.Random(seed), [normal(4, 4), normal(4, 4)]
    lines = [(rng.choice(MOVES), rng.randrange(n), n - 1) for n in range(2, 12)]
    kept = rng.sample(range(2, 11), 2)

    @paddle.jit.not_to_static
    def evaluated(values):
        for move, i, j in lines:
            values.append(move(values[j], values[i]))
        return [values[i] for i in (*kept, -1)]

    def program(a, b):
        return evaluated([a, b])

    def script():
        function = static(program)
        for scale in (1, -1):
            tensors = [paddle.to_tensor(x * scale, stop_gradient=False) for x in given]
            results = function(*tensors)
            sum((x * x).mean() for x in results).backward()
            yield from (*results, *(x.grad for x in tensors if x.grad is not None))

    with fallback("allow"):
        agree(script)
