"""Views, failures, fallback, randomness, streams, threads and the SDK's tools."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bridged import DEVICE, NAME, assert_same, bridge, on, paddle, paddle_fallbacks
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import stats

import device_sdk as sdk
from device_sdk import porting, profiler

F = paddle.nn.functional
X = np.linspace(0.5, 3, 24, dtype="float32").reshape(4, 6)
IN_PLACE = {
    "tanh_": (lambda v: v.tanh_(), np.tanh),
    "add_": (lambda v: v.add_(v), lambda a: a + a),
    "scale_": (lambda v: v.scale_(2, 1), lambda a: a * 2 + 1),
    "fill_": (lambda v: v.fill_(7), lambda a: 7),
    "zero_": (lambda v: v.zero_(), lambda a: 0),
    "set": (lambda v: v.__setitem__(..., v * 3), lambda a: a * 3),
    "logit_, which falls back": (
        lambda v: v.scale_(0.25).logit_(),
        lambda a: np.log(a / (4 - a)),
    ),
}


@pytest.mark.parametrize("name", IN_PLACE)
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.tuples(st.slices(4), st.slices(6)), st.booleans())
def test_an_op_in_place_on_a_view_changes_just_that_part_of_its_base(name, key, transposed):
    if not X[key].size:
        key = np.s_[1:3, :]
    change, formula = IN_PLACE[name]
    x, expected = paddle.to_tensor(X), X.copy()
    expected[key] = formula(X[key])
    with sdk.fallback("allow"):
        change(x[key].T if transposed else x[key])
    np.testing.assert_allclose(x.numpy(), expected, 1e-5, 1e-6)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(hnp.basic_indices(X.shape, allow_newaxis=True))
def test_a_view_reads_as_numpys_does(key):
    expected = on("cpu", lambda: (paddle.to_tensor(X)[key] * 2).numpy())
    assert_same([(paddle.to_tensor(X)[key] * 2).numpy()], [expected])


def test_an_indexed_write_to_a_transposed_view_reaches_its_base():
    x, expected, rows = paddle.to_tensor(X), X.copy(), np.array([3, 0])
    x.T[paddle.to_tensor(rows), paddle.to_tensor(rows[::-1].copy())] = 9.0
    expected.T[rows, rows[::-1]] = 9.0
    np.testing.assert_array_equal(x.numpy(), expected)


def test_results_do_not_share_memory_with_inputs_or_each_other():
    x, y = (paddle.to_tensor(X, stop_gradient=False) for _ in range(2))
    (x + y).sum().backward()
    x.grad.detach().scale_(5)
    paddle.assign(x.detach()).zero_()
    assert_same([x.numpy(), y.grad.numpy()], [X, np.ones_like(X)])


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: F.embedding(i(4), x),
        lambda x, i: F.embedding(i(-1), x),
        lambda x, i: paddle.gather(x, i(4)),
        lambda x, i: x[1:, i(6)],
        lambda x, i: paddle.gather_nd(x, paddle.stack([i(0), i(6)], 1)),
        lambda x, i: F.cross_entropy(x[:1], i(-2)),
    ],
)
def test_an_index_out_of_range_raises_and_the_device_goes_on(call):
    x = paddle.to_tensor(X)
    with pytest.raises(IndexError):
        call(x, lambda value: paddle.to_tensor([value])).numpy()
    np.testing.assert_array_equal((x + x).numpy(), X + X)


def test_calls_that_paddles_cpu_refuses_are_refused():
    x = paddle.to_tensor(X)
    with pytest.raises(ValueError, match="below min"):
        paddle.clip(x, 3, 1)
    with sdk.fallback("allow"), pytest.raises(ValueError, match="type of data"):
        x.equal_(x)


def dynamic(x, i):
    y = x[i] * 2
    while y.sum() < 500:
        y = y * 2
    if y[0] > 3:
        y = y + x[i : i + 2].sum(0)
    return y, x[:, i], x.argmax(1, keepdim=True), paddle.zeros([paddle.shape(x)[0], 2]), x[::-1][i:]


def test_a_static_program_may_branch_loop_and_have_open_shapes():
    def run():
        specs = [paddle.static.InputSpec([None, 6]), paddle.static.InputSpec([], "int64")]
        function = paddle.jit.to_static(dynamic, input_spec=specs, full_graph=True)
        return [y.numpy() for y in function(paddle.to_tensor(X), paddle.to_tensor(1))]

    before = bridge.kernel_counts()["argmax"]
    results = run()
    assert bridge.kernel_counts()["argmax"] == before + 1
    expected = on("cpu", lambda: dynamic(paddle.to_tensor(X), paddle.to_tensor(1)))
    assert_same(results, [y.numpy() for y in expected])


def test_running_out_of_memory_is_a_memory_error():
    for make in (paddle.zeros, paddle.empty):
        with pytest.raises(MemoryError):
            make([2**21, 2**21])


def test_paddles_fallback_is_right_counted_and_warned_of_once():
    expected = on("cpu", lambda: paddle.lgamma(paddle.to_tensor(X)).numpy())
    with sdk.fallback("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [paddle.lgamma(paddle.to_tensor(X)) for _ in range(2)]
    assert [(w.category, w.filename) for w in caught] == [(sdk.FallbackWarning, __file__)]
    assert "lgamma(float32[4,6])" in str(caught[0].message)
    assert paddle_fallbacks()["paddle.lgamma"] == 2
    assert results[1].place.is_custom_place()
    np.testing.assert_array_equal(results[1].numpy(), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: paddle.lerp(x, x * x, x[0, :1]),
        lambda x: F.pixel_shuffle(x.reshape([1, 4, 1, 6]), 2),
        lambda x: F.adaptive_avg_pool2d(x.reshape([1, 1, 4, 6]), 3),
        lambda x: F.avg_pool2d(x.reshape([1, 1, 4, 6]), 3, 2, "SAME", exclusive=False),
        lambda x: F.avg_pool2d(x.reshape([1, 1, 4, 6]), 3, 1, [1, 2, 0, 1], exclusive=False),
        lambda x: paddle.linalg.multi_dot([x, x.T, x]),
        lambda x: paddle.add_n(paddle.meshgrid(x[0], x[1])),
        lambda x: paddle.kthvalue(x, 2)[0],
        lambda x: paddle.abs(paddle.fft.rfft(x)),
    ],
)
def test_kernels_of_any_signature_fall_back_with_their_gradients(call):
    def run():
        x = paddle.to_tensor(X, stop_gradient=False)
        y = call(x)
        (y * y).sum().backward()
        return y.numpy(), x.grad.numpy()

    before = paddle_fallbacks()
    with sdk.fallback("allow"):
        assert_same(run(), on("cpu", run), 1e-3)
    assert paddle_fallbacks() != before


def test_updates_that_scatter_does_not_use_have_no_gradient():
    updates = paddle.to_tensor(X, stop_gradient=False)
    paddle.scatter(paddle.to_tensor(X), paddle.to_tensor([2]), updates).sum().backward()
    np.testing.assert_array_equal(updates.grad.numpy(), [[1] * 6] + [[0] * 6] * 3)


def test_a_failure_of_paddles_cpu_kernel_reaches_the_caller():
    with sdk.fallback("allow"), pytest.raises(ValueError, match="Cholesky"):
        paddle.linalg.cholesky(-paddle.eye(2))


def digamma_twice(x):
    return paddle.digamma(x * 2) + 1


@pytest.mark.parametrize("is_static", [False, True], ids=["eager", "to_static"])
def test_strict_mode_forbids_paddles_fallback_and_coverage_lists_it(is_static):
    function = paddle.jit.to_static(digamma_twice, full_graph=True) if is_static else digamma_twice
    x = paddle.to_tensor(X)
    with sdk.fallback("allow"), porting.coverage() as report:
        function(x).numpy()
    routes = {op.op: (op.route, op.calls) for op in report.ops}
    assert routes["paddle.digamma"] == ("host", 1)
    assert routes["multiply"][1] == 1
    assert "paddle.digamma" in str(report)
    with sdk.fallback("error"), pytest.raises(NotImplementedError, match="Host fallback is off"):
        function(x)


def through_an_array(x):
    rows, i = [], paddle.zeros([], "int64")
    while i < paddle.full([], 4, "int64"):
        rows.append(x[i] * 2)
        i = i + 1
    return paddle.concat(rows)


def through_a_sparse_tensor(x):
    places = paddle.to_tensor([[0, 1, 2, 3, 4, 5]])
    return paddle.sparse.sin(paddle.sparse.sparse_coo_tensor(places, x[1], [6])).to_dense()


@pytest.mark.parametrize(
    ("function", "kernel", "expected"),
    [
        (through_an_array, "create_array", X.ravel() * 2),
        (through_a_sparse_tensor, "sparse_coo_tensor", np.sin(X[1])),
    ],
)
def test_a_program_that_leaves_dense_tensors_is_counted_or_forbidden(function, kernel, expected):
    program, x = paddle.jit.to_static(function, full_graph=True), paddle.to_tensor(X)
    with sdk.fallback("error"), pytest.raises(NotImplementedError, match=kernel):
        program(x)
    with sdk.fallback("allow"):
        assert_same([program(x).numpy()], [expected])
    assert paddle_fallbacks()[f"paddle.{kernel}"] == 1


def test_eager_mode_refuses_sparse_tensors():
    with sdk.fallback("allow"), pytest.raises(NotImplementedError, match="only dense"):
        paddle.to_tensor(X).to_sparse_coo(2)


def test_the_profiler_and_compare_see_the_ops_under_paddles():
    x = paddle.to_tensor(X)
    with sdk.fallback("allow"), profiler.profile() as profile:
        digamma_twice(x @ x.T).numpy()
    calls = {op.name: (op.calls, op.fallbacks) for op in profile.summary()}
    assert calls["matmul"][0] == 1
    assert calls["paddle.digamma"] == (1, 1)
    with porting.compare(folder=None) as comparison:
        (x + x).numpy()
    assert comparison.checked >= 1


def test_random_kernels_follow_the_seed_and_their_distributions():
    def draw(seed):
        paddle.seed(seed)
        n = [20000]
        draws = [paddle.uniform(n, min=1, max=3), paddle.normal(1.0, 2.0, n)]
        draws += [paddle.randint(-2, 3, n), paddle.bernoulli(paddle.full(n, 0.3))]
        draws += [F.dropout(paddle.ones(n), 0.25)]
        return [x.numpy() for x in draws]

    first, again, other = draw(1), draw(1), draw(2)
    assert_same(first, again, 0)
    assert not any(np.array_equal(a, b) for a, b in zip(first, other, strict=True))
    np.testing.assert_allclose([x.mean() for x in first], [2, 1, 0, 0.3, 1], atol=0.05)
    np.testing.assert_allclose([x.var() for x in first], [1 / 3, 4, 2, 0.21, 1 / 3], rtol=0.05)
    assert not np.array_equal(paddle.rand([8]).numpy(), paddle.rand([8]).numpy())


@pytest.mark.parametrize(("mean", "std", "a", "b"), [(1.0, 2.0, 0.0, 5.0), (0.0, 0.02, -2.0, 2.0)])
def test_a_truncated_normal_has_its_distribution(mean, std, a, b):
    paddle.seed(0)
    start = paddle.nn.initializer.TruncatedNormal(mean, std, a, b)
    drawn = paddle.create_parameter([50000], "float32", default_initializer=start).numpy()
    expected = stats.truncnorm((a - mean) / std, (b - mean) / std, mean, std)
    assert a <= drawn.min() < drawn.max() <= b
    assert stats.kstest(drawn, expected.cdf).pvalue > 0.01


def trained_table(kind, wrap=lambda layer: layer, sparse=True, **settings):
    start = paddle.nn.initializer.Assign(np.arange(10, dtype="float32").reshape(5, 2))
    table = paddle.nn.Embedding(5, 2, padding_idx=4, sparse=sparse, weight_attr=start)
    optimizer = getattr(paddle.optimizer, kind)(0.1, parameters=table.parameters(), **settings)
    run = wrap(table)
    for rows in ([0, 0, 1], [2, 4, 1], [3, 3, 3]):
        run(paddle.to_tensor(rows)).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return [table.weight.numpy()]


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "Adam", "AdamW"])
def test_a_sparse_embedding_trains_as_a_dense_one_does_on_the_cpu(kind):
    expected = on("cpu", lambda: trained_table(kind, sparse=False))
    assert_same(trained_table(kind), expected)
    assert_same(trained_table(kind, paddle.jit.to_static), expected)


def test_lazy_updates_of_a_sparse_embedding_are_refused_on_the_device_alone():
    with pytest.raises(sdk.UnsupportedError, match="Pass lazy_mode=False"):
        trained_table("Adam", lazy_mode=True)
    (lazy,) = on("cpu", lambda: trained_table("Adam", lazy_mode=True))
    assert 0.899 < lazy[0, 1] < 1  # one step from 1, and no momentum after it


def test_dropouts_gradient_uses_its_mask():
    x = paddle.ones([1000])
    x.stop_gradient = False
    (y := F.dropout(x, 0.5)).sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_train_with_a_master_copy(dtype):
    def run(dtype):
        layer = paddle.nn.Linear(6, 2)
        layer.set_state_dict({"weight": X[:2].T / 8, "bias": X[0, :2]})
        layer.to(dtype=dtype)
        optimizer = paddle.optimizer.AdamW(
            0.01, parameters=layer.parameters(), multi_precision=True
        )
        for _ in range(5):
            layer(paddle.to_tensor(X).astype(dtype)).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        assert layer.weight.dtype == getattr(paddle, dtype)
        return [layer.weight.astype("float32").numpy()]

    with sdk.fallback("allow"):
        assert_same(run(dtype), on("cpu", run, "float32"), 2e-2)


def test_streams_and_events_order_work():
    first, second = paddle.device.Stream(), paddle.device.Stream()
    with paddle.device.stream_guard(first):
        x = paddle.ones([256, 256])
        for _ in range(8):
            x = x @ x / 256
        event = first.record_event()
    second.wait_event(event)
    with paddle.device.stream_guard(second):
        y = x + 1
    second.synchronize()
    assert event.query()
    assert second.query()
    np.testing.assert_array_equal(y.numpy(), np.full((256, 256), 2, "float32"))


def test_paddles_memory_statistics_follow_tensors():
    before = paddle.device.memory_allocated()
    tensors = [paddle.zeros([1000]), paddle.to_tensor(np.zeros(500, "float32"))]
    paddle.device.synchronize()
    assert paddle.device.memory_allocated() == before + 6000
    assert paddle.device.memory_reserved() == DEVICE.memory_stats().reserved
    tensors.clear()
    assert paddle.device.memory_allocated() == before


def test_threads_can_allocate_and_compute_at_once():
    def work(k):
        paddle.set_device(NAME)
        return sum(
            (paddle.to_tensor(X * k) + paddle.empty([0]).sum()).sum().item() for _ in range(100)
        )

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            totals = list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_allclose(totals, X.sum() * 100 * np.arange(4), 1e-5)


def test_a_data_loader_and_a_checkpoint_work(tmp_path):
    rows = [(row,) for row in X]

    class Rows(paddle.io.Dataset):
        __len__, __getitem__ = lambda _: len(rows), lambda _, i: rows[i]

    batches = [batch[0] for batch in paddle.io.DataLoader(Rows(), batch_size=2)]
    paddle.save({"x": paddle.concat(batches)}, str(tmp_path / "state"))
    loaded = paddle.load(str(tmp_path / "state"))["x"]
    assert batches[0].place.is_custom_place()
    np.testing.assert_array_equal(loaded.numpy(), X)


def test_registering_again_is_harmless():
    assert bridge.register(NAME) == NAME
    assert paddle.get_device() == f"{NAME}:0"
