"""On a simulated device that narrows int64 and loses NaN, users still get NumPy's results."""

import numpy as np
import pytest
from support import deviant

import device_sdk
import framework_core as fc
from device_sdk import UnsupportedError, porting
from device_sdk._native import Array
from device_sdk.host.programs import ProgramBuilder
from device_sdk.ops import CATALOGUE
from device_sdk.ops.sampling import Draw
from device_sdk.runtime import transfer
from device_sdk.verify import compare

NAN, INF = np.nan, np.inf
routes = pytest.mark.parametrize("route", ["kernels", "compiler"])


def floats(*values):
    return np.array(values, np.float32)


class Ops:
    """Calls ops by name, on a program's values or, without a builder, on NumPy's arrays."""

    def __init__(self, builder=None):
        self.builder = builder

    def __getattr__(self, name):
        def call(*operands, **keywords):
            if self.builder:
                return self.builder.call(name, operands, keywords)[0]
            return CATALOGUE[name].evaluate(*operands, **keywords)[0]

        return call


class Compiled:
    """`function(ops, *inputs, *weights)` as one program."""

    def __init__(self, device, function, inputs, weights=(), optimize=True):
        self.device, self.function, self.weights = device, function, weights
        self.frozen = self.uploaded(weights)
        for x in self.frozen:
            x._freeze()
        builder = ProgramBuilder(device, [*self.uploaded(inputs), *self.frozen], optimize=optimize)
        self.program = builder.finish(function(Ops(builder), *builder.arguments))

    def uploaded(self, arrays):
        return [
            transfer.from_host(Array, self.device, x) if isinstance(x, np.ndarray) else x
            for x in arrays
        ]

    def __call__(self, *inputs):
        results = self.program.run(Array, (*self.uploaded(inputs), *self.frozen))
        return [*map(transfer.read, results)]

    def check(self, *inputs):
        for ours, expected in zip(
            self(*inputs), self.function(Ops(), *inputs, *self.weights), strict=True
        ):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)
            else:
                np.testing.assert_array_equal(ours, expected)

    @property
    def checks(self):
        return sum(not step.op and not step.nodes for step in self.program._plan.steps)


@routes
def test_the_simulated_device_is_really_wrong_unless_it_declares_so(route):
    device, _ = deviant.create(route, profile={})
    assert fc.maximum(fc.asarray(floats(NAN), device=device), 1).item() == 1
    assert (fc.asarray([2**40], device=device) + 1).item() == 1


@routes
@pytest.mark.parametrize("name", sorted({*deviant.DROPS_NAN, *deviant.LAYERS, "gelu", "clip"}))
def test_an_op_that_loses_nan_or_infinity_is_restored_on_the_device(route, name):
    device, op = deviant.create(route)[0], CATALOGUE[name]
    for turn in range(8):
        values = "special" if turn else "plain"
        operands, keywords = op.sample(Draw([turn], "small", values, turn), np.dtype(np.float32))
        operands = [x if x is None else np.asarray(x) for x in operands]
        run = Compiled(
            device,
            lambda o, *x, own=keywords: [getattr(o, name)(*x, **own)],
            operands,
            (),
            turn % 2,
        )
        with device_sdk.fallback("allow" if name == "pow" else "error"):
            (result,) = run(*operands)
        signature, inputs = op.lower(operands, keywords)
        shaped = result.reshape(signature.outputs[0].shape)
        assert not compare.check(op, signature, inputs, [shaped], compare.NumericProfile(factor=4))


@routes
def test_an_op_without_a_rewrite_leaves_the_device_only_for_a_nan(route):
    device, _ = deviant.create(route)
    assert (fc.asarray(floats(2), device=device) ** 3).item() == 8
    with pytest.raises(UnsupportedError, match="drops_nan: pow"):
        fc.asarray(floats(NAN), device=device) ** 3


def test_a_device_that_lacks_the_ops_of_the_rewrite_is_checked_instead():
    device, _ = deviant.create("kernels", names=["maximum"])
    a, b = (fc.asarray(floats(x), device=device) for x in (NAN, 1))
    assert fc.maximum(b, b).item() == 1
    with device_sdk.fallback("allow"):
        assert np.isnan(fc.maximum(a, b).item())


@routes
def test_int64_stays_on_the_device_for_as_long_as_it_fits(route):
    device, _ = deviant.create(route)
    a, b = (fc.asarray(x, device=device) for x in ([2**31 - 1, 0, -(2**31)], [0, 2**31 - 1, 0]))
    assert (a + b).tolist() == [2**31 - 1, 2**31 - 1, -(2**31)]
    for wide in (
        lambda: a + 1,
        lambda: b * b,
        lambda: b + 2**40,
        lambda: fc.sum(fc.abs(b) * 1 + a),
    ):
        with pytest.raises(UnsupportedError, match="int64 in 32 bits"):
            wide()
    with device_sdk.fallback("allow"), porting.coverage(device) as report:
        a += 2**40
    assert a.tolist() == [2**40 + 2**31 - 1, 2**40, 2**40 - 2**31]
    assert device.fallback_counts() == {"add": 1}
    assert any(x.route == "host" and "32 bits" in x.reason for x in report.ops)


@routes
def test_an_index_whose_low_bits_are_valid_is_still_out_of_range(route):
    device, _ = deviant.create(route)
    with pytest.raises(IndexError, match=str(2**32)):
        fc.take(fc.asarray(floats(1, 2), device=device), fc.asarray([2**32], device=device)).item()


@routes
def test_integers_whose_range_is_known_when_planning_are_not_checked(route):
    def function(o, x, small, table):
        positions = o.add(o.argmax(small, axis=0), o.iota(length=3, dtype=np.int64))
        return [o.multiply(o.add(positions, table), o.cast(o.less(x, 0.0), dtype=np.int64))]

    inputs = floats(1, -1, -2), np.array([3, 9, 1], np.int8)
    run = Compiled(deviant.create(route)[0], function, inputs, [np.array([5, 6, 2**20])])
    run.check(*inputs)
    assert run.checks == 0


UNARY = ("negative", "abs", "bitwise_invert", "relu", "sign")
BINARY = (
    *("add", "subtract", "multiply", "maximum", "minimum", "floor_divide", "remainder"),
    *("bitwise_and", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift", "pow", "matmul"),
)


def random_function(seed, dtype):
    def function(o, *values):
        rng, values = np.random.default_rng(seed), list(values)
        whole = dtype == np.int64
        for _ in range(8):
            a, b = (values[i] for i in rng.integers(len(values), size=2))
            match rng.integers(7):
                case 0:
                    y = getattr(o, rng.choice(UNARY if whole else ("relu", "gelu", "tanh")))(a)
                case 1:
                    name = rng.choice(("sum", "max", "min"))
                    y = o.add(getattr(o, name)(a, axes=0, keepdims=True), b)
                case 2:
                    y = o.where(o.less(a, b), a, int(rng.choice((0, 7, 2**33))))
                case 3 if whole:
                    y = o.cast(
                        o.multiply(o.cast(o.remainder(a, 999), dtype=np.float32), 2.0**24),
                        dtype=dtype,
                    )
                case 3:
                    y = o.add(o.cast(o.argmax(a, axis=0), dtype=dtype), o.softmax(b, axis=1))
                case _:
                    y = getattr(o, rng.choice(BINARY if whole else BINARY[:5]))(a, b)
            values.append(y)
        return values[-3:]

    return function


@routes
@pytest.mark.parametrize("dtype", [np.int64, np.float32])
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_agree_with_numpy(route, dtype, seed):
    rng = np.random.default_rng(seed)

    def draw(bits):
        if dtype == np.int64:
            return rng.integers(-(2**bits), 2**bits, (3, 3))
        odd = rng.choice(floats(NAN, INF, -INF, 3e38), (3, 3))
        return np.where(
            rng.random((3, 3)) < bits / 150, odd, rng.integers(-4, 5, (3, 3)).astype(dtype)
        )

    device = deviant.create(route)[0]
    run = Compiled(device, random_function(seed, dtype), [draw(1), draw(1)], [draw(3)], seed % 4)
    with device_sdk.fallback("allow"), np.errstate(all="ignore"):
        for bits in (0, 3, 15, 30, 31, 45, 2):
            run.check(draw(bits), draw(bits))


def convolutional(o, x, *weights):
    x = o.max_pool2d(o.fused_conv2d(x, weights[0], padding=1, activation="relu"), kernel_size=2)
    for weight in weights[1:]:
        x = o.fused_conv2d(x, weight, None, x, padding=1, activation="relu")
    return [x]


@pytest.fixture
def network():
    rng = np.random.default_rng(0)
    weights = list(rng.normal(0, 0.2, (40, 4, 4, 3, 3)).astype(np.float32))
    image = rng.normal(size=(1, 4, 8, 8)).astype(np.float32)
    device, compiler = deviant.create("compiler")
    return Compiled(device, convolutional, [image], weights), compiler, image


def test_a_deep_network_keeps_its_fused_layers_and_is_measured_in_a_few_places(network):
    run, compiler, image = network
    run.check(image)
    (graph,) = compiler.graphs
    names = [node.call.op for node in graph.nodes]
    assert (names.count("dsdk.fused_conv2d"), compiler.launches) == (40, 1)
    assert 1 < names.count("dsdk.sum") <= 5
    assert "dsdk.where" not in names


@pytest.mark.parametrize("pixel", [NAN, INF, 3e38])
def test_a_nan_that_enters_a_network_or_arises_in_it_comes_out(network, pixel):
    run, compiler, image = network
    odd = image.copy()
    odd[0, :, :4, :4] = pixel
    assert np.isnan(run(odd)[0]).any()
    run.check(odd)
    before = compiler.launches
    run.check(image)
    assert (compiler.launches - before, len(compiler.graphs)) == (1, 2)


def test_a_launch_whose_results_are_always_made_again_is_given_up(network):
    run, compiler, image = network
    for _ in range(5):
        run(image * NAN)
    assert compiler.launches == 3 + 5
    run.check(image)


def encoder(o, ids, mask, table, weight):
    x = o.take(table, ids, axis=0)
    hidden = o.multiply(o.cast(o.subtract(1, mask), dtype=np.float32), -3.4028234e38)
    for _ in range(4):
        x = o.layer_norm(x)
        x = o.matmul(o.softmax(o.add(o.matmul(x, o.layer_norm(x)), hidden), axis=1), x)
        x = o.linear(x, weight, activation="gelu")
    return [x]


def test_an_encoder_is_one_unchanged_graph_whose_tokens_are_checked_at_launch():
    table, weight = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
    ids, mask = np.array([0, 3, 1, 1]), np.array([1, 1, 1, 0])
    device, compiler = deviant.create("compiler")
    run = Compiled(device, encoder, [ids, mask], [table, weight])
    run.check(ids, mask)
    (graph,) = compiler.graphs
    assert (len(graph.nodes), len(graph.outputs), compiler.launches) == (4 + 4 * 7, 1, 1)
    with device_sdk.fallback("allow"):
        run.check(ids, mask + 2**32)


def test_a_captured_function_that_updates_its_arguments_stays_right():
    device, _ = deviant.create("compiler")

    @fc.to_static
    def step(count, x, by):
        count += by
        count *= 2
        for _ in range(4):
            x[...] = fc.maximum(x, 0) - 1
        return count + 1

    count, x = fc.asarray([1], device=device), fc.asarray(floats(NAN, 9), device=device)
    expected = 1
    with device_sdk.fallback("allow"):
        for by in (1, 2, 2**30, 1, -(2**32), 2**40):
            expected = (expected + by) * 2
            assert step(count, x, fc.asarray(by, device=device)).item() == expected + 1
    np.testing.assert_array_equal(np.asarray(x), [NAN, -1])


def test_a_compiler_that_refuses_large_graphs_is_still_checked():
    device, compiler = deviant.create("compiler")
    compile_whole = compiler.compile

    def picky(device, graph, compilation):
        if len(graph.nodes) > 6:
            raise UnsupportedError("too large")
        return compile_whole(device, graph, compilation)

    compiler.compile = picky
    weights = list(np.full((9, 1, 1, 3, 3), 0.1, np.float32))
    image = np.ones((1, 1, 4, 4), np.float32)
    run = Compiled(device, convolutional, [image], weights)
    run.check(image)
    run.check(image * NAN)


@pytest.mark.parametrize("route", ["kernels", "compiler", "symbolic"])
def test_one_trace_serves_every_length_on_the_fast_path_and_on_the_slow_one(route):
    device, compiler = deviant.create(route)
    weight = np.full((2, 2), 0.5, np.float32)
    frozen = fc.asarray(weight, device=device)

    def function(xp, ids, x, weight):
        for _ in range(8):
            x = xp.maximum(x @ weight, 0)
        return xp.cumulative_sum(ids[1:]) + ids.shape[0], x

    axes = {"ids": {0: "n"}, "x": {0: "n"}}
    captured = fc.to_static(lambda ids, x: function(fc, ids, x, frozen), dynamic_axes=axes)

    def agrees(length, token, feature):
        inputs = np.full(length, token), np.ones((length, 2), np.float32)
        inputs[1][-1] = feature
        results = captured(*(fc.asarray(x, device=device) for x in inputs))
        for ours, expected in zip(results, function(np, *inputs, weight), strict=True):
            np.testing.assert_array_equal(ours.numpy(), expected)

    for length in (5, 9, 300):
        agrees(length, 7, 2)
    if route == "symbolic":
        assert (len(compiler.symbolic_graphs), compiler.launches) == (1, 3)
    agrees(6, 7, NAN)
    agrees(7, 2**20, 2)
    with device_sdk.fallback("allow"):
        agrees(5000, 2**20, NAN)  # which only at this length is too much
        agrees(4, 2**40, 2)
    assert captured.trace_count == 1
