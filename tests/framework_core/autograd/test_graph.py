import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import python
from support.gradients import leaf

import framework_core as fc
from device_sdk import DTypeError, InvalidArgumentError
from framework_core.autograd import AutogradError


def test_gradients_accumulate_over_uses_and_calls():
    x = leaf([1, 2])
    y = x * x
    fc.sum(y + y * x).backward()
    assert x.grad.tolist() == [5, 16]
    fc.sum(x).backward()
    assert x.grad.tolist() == [6, 17]
    x.grad = None
    x.backward(fc.asarray([3.0, 4.0]))
    assert x.grad.tolist() == [3, 4]
    assert y.grad is None


def test_each_gradient_has_dense_memory_of_its_own():
    a, b, seed = leaf([1, 2]), leaf([3, 4]), fc.ones(2)
    (a + b).backward(seed)
    a.grad *= 5
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([5, 5], [1, 1], [1, 1])
    c = leaf([1, 2])
    fc.sum(c).backward()
    c.grad[0] = 9
    assert c.grad.tolist() == [9, 1]


def test_a_gradient_has_its_leafs_dtype():
    narrow, wide = leaf([1, 2], np.float16), leaf([[3], [4]])
    fc.sum(narrow * wide).backward()
    assert (narrow.grad.dtype, narrow.grad.tolist()) == (fc.float16, [7, 7])


def test_no_grad_and_detach_stop_recording():
    x = leaf([1, 2])
    with fc.no_grad():
        view, product = x[0], x * 2
        with fc.no_grad():
            pass
        assert not (x + 1).requires_grad
    assert not any(t.requires_grad for t in (view, product, x.detach(), x > 0, fc.floor(x)))
    assert not fc.no_grad()(lambda: x * 2)().requires_grad
    fc.sum(x * x.detach() * view).backward()
    assert x.grad.tolist() == [1, 2]


def test_recording_resumes_after_an_error():
    x = leaf([1, 2])
    with pytest.raises(InvalidArgumentError, match="broadcast"):
        x + fc.ones(3)
    with pytest.raises(ZeroDivisionError), fc.no_grad():
        _ = 1 / 0
    assert (x + 1).requires_grad


def test_no_grad_holds_for_one_thread():
    x = leaf([1.0])
    with fc.no_grad(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (x * 2).requires_grad).result()


def test_threads_add_to_one_gradient_at_once():
    x, start = leaf([1.0]), threading.Barrier(3)

    def differentiate(factor):
        start.wait()
        for _ in range(200):
            (x * x * factor).backward()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(differentiate, (1, 2, 3)))
    assert x.grad.item() == 200 * 2 * (1 + 2 + 3)


def test_a_second_backward_needs_the_graph_retained():
    x = leaf(3.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(AutogradError, match="retain_graph"):
        y.backward()


def test_misuse_is_named():
    x = leaf([1, 2])
    with pytest.raises(AutogradError, match="needs a gradient"):
        (x * 2).backward()
    with pytest.raises(AutogradError, match="requires gradients"):
        fc.ones(()).backward()
    with pytest.raises(InvalidArgumentError, match=r"float64\[3\].*float64\[2\]"):
        x.backward(fc.ones(3))
    with pytest.raises(DTypeError, match="ndarray"):
        x.grad = np.ones(2)
    with pytest.raises(DTypeError, match=r"int64\[2\]"):
        fc.arange(2).requires_grad = True
    with pytest.raises(AutogradError, match="detach"):
        (x * 2).requires_grad = False


def test_a_frozen_leaf_is_a_constant():
    x, w = leaf(2.0), leaf(3.0)
    w.requires_grad = False
    (x * w).backward()
    assert (x.grad.item(), w.grad) == (3, None)


def test_a_deep_copy_of_a_leaf_is_another_leaf():
    x = leaf(2.0)
    twin = copy.deepcopy(x)
    (twin * twin).backward()
    assert (x.grad, twin.grad.item()) == (None, 4)


def test_gradients_come_back_from_another_device(spy):
    x = leaf([[1, 2], [3, 4]])
    moved = x.T.to_device(spy().create().device(0))
    fc.sum(moved[0] * moved[0]).backward()
    assert x.grad.device is x.device
    assert x.grad.tolist() == [[2, 0], [6, 0]]


DEEP = """
import sys, threading
import framework_core as fc

def main():
    x = fc.zeros(2)
    x.requires_grad = True
    y = x
    for _ in range(10_000):
        y = y + x
    for _ in range(3_000):
        y[0] += 1
    fc.sum(y).backward()
    del y
    print(x.grad.tolist())

assert "framework_core.autograd.rules" not in sys.modules
threading.stack_size(1024 * 1024)
threading.Thread(target=main).start()
"""


def test_a_deep_graph_runs_and_is_freed_on_a_small_stack():
    assert python(DEEP).stdout.strip() == "[10001.0, 10001.0]"


def test_memory_is_freed_without_the_cycle_collector():
    x = leaf(np.ones(1000))
    gc.collect()
    gc.disable()
    try:
        before = x.device.memory_stats().allocated
        y = fc.exp(x)
        z = fc.zeros(1000)
        z[:500] = z[500:] * y[:500]
        z *= z
        loss = fc.sum(z)
        del y, z
        assert x.device.memory_stats().allocated > before + 8000
        del loss
        assert x.device.memory_stats().allocated == before

        loss = fc.sum(fc.tanh(fc.exp(x)))
        loss.backward()
        x.grad = None
        assert x.device.memory_stats().allocated < before + 8000  # though the loss lives on
    finally:
        gc.enable()
