"""Calls in which Paddle itself reaches for the device's memory, generator or slots."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bridged import DEVICE, NAME, assert_same, on, paddle
from check_kernels import as_program
from paddle.distributed.fleet.utils import recompute

from device_sdk import fallback

F = paddle.nn.functional
X = np.arange(1, 7, dtype="float32").reshape(2, 3)


@pytest.fixture
def checking_for_nan():
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    yield
    paddle.set_flags({"FLAGS_check_nan_inf": False})


@pytest.mark.usefixtures("checking_for_nan")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_check_for_nan_names_the_op_that_made_one(dtype):
    x = paddle.to_tensor(X).astype(dtype)
    x.stop_gradient = False
    assert (x.T[1:] * 2).astype("int32").tolist() == [[4, 10], [6, 12]]
    assert x[:0].exp().shape == [0, 3]
    with pytest.raises(RuntimeError, match=r"num_nan=6.*op=log"):
        paddle.log(-x)
    with pytest.raises(RuntimeError, match="op=sqrt_grad"):
        (x - x).sqrt().sum().backward()


@pytest.mark.usefixtures("checking_for_nan")
def test_the_check_for_nan_works_in_a_program():
    assert_same(as_program("a * 2", [(X, False)]), [X * 2])
    with pytest.raises(RuntimeError, match="num_nan=6"):
        as_program("P.log(-a)", [(X, False)])


@pytest.mark.parametrize(
    ("copies", "fills", "alignment"), [(True, False, -1), (True, False, 64), (False, True, -1)]
)
def test_coalesced_tensors_share_one_buffer_as_on_the_cpu(copies, fills, alignment):
    def run():
        inputs = [paddle.to_tensor(X), paddle.to_tensor(X[0] * 2)]
        parts, whole = paddle._C_ops.coalesce_tensor(
            inputs, paddle.float32, copies, fills, False, 1.5, alignment > 0, alignment, -1, [], []
        )
        whole.scale_(2)
        offset = parts[1].data_ptr() - whole.data_ptr()
        return [*(x.numpy() for x in parts), np.array([offset, *whole.shape])]

    assert_same(run(), on("cpu", run))


@pytest.mark.parametrize("dtype", ["float32", "int64", "complex64"])
@pytest.mark.parametrize(("source", "target"), [("cpu", NAME), (NAME, "cpu")])
def test_a_copy_between_the_cpu_and_the_device_may_have_a_view_at_either_end(source, target, dtype):
    x, y = (paddle.to_tensor(X.astype(dtype), place=place) for place in (source, target))
    y[:, 0].copy_(x[:, 2])
    y[:, 1].copy_(x[0, :2])
    y[0, 1:].copy_(x[:, 1])
    assert y.tolist() == [[3, 2, 5], [6, 2, 6]]
    assert y.place.is_cpu_place() == (target == "cpu")


def test_an_op_in_place_on_a_view_on_the_cpu_may_take_an_operand_on_the_device():
    x = paddle.to_tensor(X, place="cpu")
    x[:, 1].add_(paddle.ones([2]))
    assert x.tolist() == [[1, 3, 3], [4, 6, 6]]


def test_set_makes_a_tensor_share_anothers_memory():
    x, y = paddle.zeros([1]), paddle.to_tensor(X)
    x.set_(y)
    y.scale_(2)
    np.testing.assert_array_equal(x.numpy(), X * 2)


@pytest.mark.parametrize("place", ["cpu", NAME])
def test_paddles_profiler_runs(place, tmp_path):
    with paddle.profiler.Profiler(on_trace_ready=lambda p: p.export(str(tmp_path / "trace"))):
        on(place, lambda: paddle.tanh(paddle.to_tensor(X)).numpy())
    assert "tanh" in (tmp_path / "trace").read_text()


@pytest.mark.parametrize("is_static", [False, True])
def test_paddles_profiler_has_the_devices_kernels_within_the_step(is_static, tmp_path):
    def step(x):
        return paddle.tanh(x @ x)

    x, path = paddle.ones([256, 256]), tmp_path / "trace"
    function = paddle.jit.to_static(step, full_graph=True) if is_static else step
    function(x).numpy()
    profiler = paddle.profiler.Profiler(on_trace_ready=lambda p: p.export(str(path)))
    with profiler, paddle.profiler.RecordEvent("step"):
        function(x).numpy()
    profiler.summary()
    events = json.loads(path.read_text())["traceEvents"]
    (span,) = (x for x in events if x.get("name", "").startswith("step["))
    kernels = [x for x in events if x.get("cat") == "Kernel"]
    assert sum(x["dur"] for x in kernels) > 0
    assert is_static or any("matmul" in x["name"] for x in kernels)
    assert all(span["ts"] <= x["ts"] <= span["ts"] + span["dur"] for x in kernels)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_amp_computes_in_the_half_type(dtype, level):
    layer = paddle.nn.Linear(X.shape[-1], 3, bias_attr=False)
    layer = paddle.amp.decorate(layer, level=level, dtype=dtype)
    with fallback("allow"), paddle.amp.auto_cast(level=level, dtype=dtype):
        y = layer(paddle.to_tensor(X))
        y.sum().backward()
        assert y.dtype == getattr(paddle, dtype)
        found, weight, gradient = (
            x.astype("float32").numpy() for x in (y, layer.weight, layer.weight.grad)
        )
    np.testing.assert_allclose(found, X @ weight, atol=0.02 * np.abs(X).sum(-1).max())
    np.testing.assert_allclose(gradient[:, 0], X.sum(0), atol=0.02 * np.abs(X).sum(0).max())


def test_empty_cache_gives_memory_back():
    paddle.ones([2**20]).numpy()
    paddle.device.synchronize()
    before = DEVICE.memory_stats().reserved
    paddle.device.empty_cache()
    assert paddle.device.memory_reserved() == DEVICE.memory_stats().reserved <= before - 2**22


LSTM = paddle.nn.LSTM(2, 8, num_layers=2, dropout=0.5)
SAMPLERS = {
    "poisson": lambda: paddle.poisson(paddle.full([32], 9.0)),
    "randperm": lambda: paddle.randperm(32),
    "multinomial": lambda: paddle.multinomial(paddle.ones([32]), 32),
    "exponential": lambda: paddle.ones([32]).exponential_(),
    "gumbel_softmax": lambda: F.gumbel_softmax(paddle.ones([32])),
    "rrelu": lambda: F.rrelu(-paddle.ones([32])),
    "standard_gamma": lambda: paddle.standard_gamma(paddle.ones([32])),
    "binomial": lambda: paddle.binomial(paddle.full([32], 20), paddle.full([32], 0.5)),
    "dirichlet": lambda: paddle.distribution.Dirichlet(paddle.ones([32])).sample(),
    "fractional_max_pool2d": lambda: F.fractional_max_pool2d(
        paddle.arange(97.0).reshape([1, 1, 1, 97]), (1, 60)
    ),
    "lstm": lambda: LSTM(paddle.ones([1, 4, 2]))[0],
    "uniform": lambda: paddle.rand([32]),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_follows_the_devices_state_and_leaves_the_cpus_alone(name):
    draw = lambda: SAMPLERS[name]().tolist()  # noqa: E731
    paddle.seed(3)
    expected = on("cpu", lambda: paddle.rand([4]).tolist())
    paddle.seed(3)
    state = paddle.get_rng_state()
    with fallback("allow"):
        first, second = draw(), draw()
        paddle.set_rng_state(state)
        assert [draw(), draw()] == [first, second]
    assert first != second
    assert on("cpu", lambda: paddle.rand([4]).tolist()) == expected


def test_recompute_draws_the_same_numbers_again():
    x = paddle.ones([64])
    x.stop_gradient = False
    with fallback("allow"):
        y = recompute(lambda a: F.dropout(a) * paddle.poisson(paddle.full([64], 9.0)), x)
        y.sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())


def test_a_failure_stays_with_the_values_that_depend_on_it():
    x = paddle.to_tensor(X)
    is_queued = True
    try:
        bad = paddle.gather(x, paddle.to_tensor([2])) + 1
    except IndexError:  # a plugin without streams, or whose indices the host checks
        is_queued = False
    assert (x + paddle.to_tensor(X)).tolist() == (X * 2).tolist()
    assert_same(as_program("a * 2", [(X, False)]), [X * 2])
    gc.collect(0)  # an executor's destructor waits
    for read in (lambda: bad, lambda: bad.T.cpu(), lambda: bad.sum(), lambda: bad.lgamma()):
        if is_queued:
            with fallback("allow"), pytest.raises(IndexError):
                read().numpy()


def test_threads_get_their_own_answers_and_their_own_failures():
    table = paddle.arange(50, dtype="float32")[:, None]

    def serve(request):
        paddle.set_device(NAME)
        try:
            return (F.embedding(paddle.to_tensor([request]), table) * 2).item()
        except IndexError:
            return None

    requests = np.random.default_rng(0).integers(0, 65, 600).tolist()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(serve, requests)) == [2 * i if i < 50 else None for i in requests]
