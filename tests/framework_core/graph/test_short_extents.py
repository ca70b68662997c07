"""Random functions at extents of 1 to 6, where expressions come to 0 or 1 and equal one another."""

import random

import numpy as np
import pytest
from support import SAMPLED, toolchain

import device_sdk as sdk
import framework_core as fc

#: Each takes `a` to another array of rank 2. `x` is [n, 3], and `y` is [m, 3].
STEPS = (
    "a[a.shape[0] // 2 :]",
    "a[: a.shape[0] // 2]",
    "a[: n % 3]",
    "a[: n * m]",
    "a[: n - m]",
    "a[1:]",
    "a[::2]",
    "a[::-3]",
    "a[-1:]",
    "a[:2]",
    "a[:, 1:2]",
    "a + x",
    "y * a",
    "a - x[::2]",
    "a + y[m // 2 :]",
    "a + x if n < 2 else a + y",
    "xp.where(x[::2] > 0, a, y)",
    "xp.broadcast_to(a, (m, 3))",
    "xp.concat([a, y])",
    "xp.squeeze(a, axis=0)[None]",
    "xp.reshape(a.T, (-1, a.shape[0]))",
    "xp.reshape(a[::-1], (1, -1))",
    "xp.sum(a[None] * y[:, None], axis=1)",
    "xp.sum(a[:, None] @ (y[:, :, None] * y[:, None]), axis=1)",
    "xp.mean(a, axis=0, keepdims=True)",
    "xp.cumulative_sum(a, axis=0)",
    "xp.tril(a)",
    "a @ x.T @ x",
    "a.T",
    "assigned(xp, y, a)",
)


def assigned(xp, target, a):
    result = target * 2
    result[:] = a
    return result


def function_of(steps):
    lines = ["n, m, a = x.shape[0], y.shape[0], x", *(f"a = {x}" for x in steps), "return a * 2"]
    names = {"assigned": assigned}
    exec("def function(xp, x, y):\n    " + "\n    ".join(lines), names)
    return names["function"]


def leaf(array, device, requires_grad):
    x = fc.asarray(array, device=device)
    x.requires_grad = requires_grad
    return x


def gradients_of(leaves):
    """A leaf of which no element was used may have none."""
    return np.concat([np.zeros(x.shape) if x.grad is None else x.grad.numpy() for x in leaves])


def check(steps, pairs, device=None, *, gradients=False):
    """Counts the pairs of extents at which NumPy has an answer, and those that reuse a trace."""
    function, answered, reused = function_of(steps), 0, 0
    static = fc.to_static(lambda x, y: function(fc, x, y), dynamic_axes={"x": [0], "y": [0]})
    for pair in pairs:
        arrays = [np.random.default_rng(pair).normal(size=(n, 3)).astype("f4") for n in pair]
        given = [leaf(x, device, gradients) for x in arrays]
        try:
            expected = function(np, *arrays)
        except ValueError:
            with pytest.raises(sdk.Error):
                static(*given)
            continue
        close = {"rtol": 1e-3, "atol": 1e-3, "err_msg": f"{steps} at {pair}"}
        before, result = static.trace_count, static(*given)
        answered, reused = answered + 1, reused + (static.trace_count == before)
        np.testing.assert_allclose(result.detach().numpy(), expected, strict=True, **close)
        if gradients:
            eager = [leaf(x, device, gradients) for x in arrays]
            for value in (result, function(fc, *eager)):
                fc.sum(fc.sin(value)).backward()
            np.testing.assert_allclose(gradients_of(given), gradients_of(eager), **close)
    return answered, reused


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        ("a[a.shape[0] // 2 :]", "y * a"),
        ("a[::2]", "xp.broadcast_to(a, (m, 3))"),
        ("a[::2]", "assigned(xp, y, a)"),
        ("xp.where(x[::2] > 0, a[n // 2 :], y)",),
        ("a + y if n < 2 else a[:1] + y",),
    ],
)
def test_an_expression_that_comes_to_one_is_broadcast(steps, gradients):
    assert check(steps, [(2, 5), (2, 3), (1, 4)], gradients=gradients)[0] == 3


@pytest.mark.parametrize("dynamic_axes", [None, {0: [0]}])
@pytest.mark.parametrize(
    ("function", "keeps"),
    [
        (lambda x: x[:0], False),
        (lambda x: x[:0], True),
        (lambda x: (x * x)[:0], False),
        (lambda x: x[:0] @ x.T @ x, False),
        (lambda x: (x[:0] * 2).T, True),
    ],
)
def test_an_empty_result_passes_on_a_gradient_of_zeros(function, keeps, dynamic_axes):
    kept = []
    static = fc.to_static(
        (lambda x: kept.append(function(x))) if keeps else function, dynamic_axes=dynamic_axes
    )
    for _ in range(2):
        x = leaf(np.ones((2, 3), "f4"), None, True)
        result = static(x)
        fc.sum(kept[-1] if keeps else result).backward()
        assert x.grad.tolist() == [[0, 0, 0]] * 2
    assert static.trace_count == (2 if keeps else 1)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the mean of nothing
@pytest.mark.parametrize("route", ["kernels", "gradients", "onnx"])
def test_random_functions_give_numpys_answers(route):
    device = toolchain.create(toolchain.OnOnnxRuntime()) if route == "onnx" else None
    counts = []
    for seed in range(25 if SAMPLED else 400):
        rng = random.Random(seed)
        steps = rng.choices(STEPS, k=rng.randint(2, 4))
        pairs = [(rng.randint(1, 6), rng.randint(1, 6)) for _ in range(10)]
        counts.append(check(steps, pairs, device, gradients=route == "gradients"))
    answered, reused = np.mean(counts, axis=0)
    assert answered > 5
    assert reused > 0.2 * answered  # so the guards were put to use
