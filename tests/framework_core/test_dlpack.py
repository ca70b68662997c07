import gc
import time
import weakref

import numpy as np
import pytest
from support import python
from support.tensors import assert_same, counting

import device_sdk
import framework_core as fc
from device_sdk import dtypes


class Foreign:
    """Another library's array, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Legacy(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("device", ["custom_cpu", "opencl_gpu"])
@pytest.mark.parametrize("wrap", [Foreign, Legacy])
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_and_layout_survives_a_round_trip(dtype, wrap, device):
    values = counting(3, 4, dtype=dtype)
    x = fc.asarray(values, device=device)
    for key in (np.s_[...], np.s_[1:, ::2], np.s_[::-1], np.s_[:0], np.s_[1, 2]):
        assert_same(fc.from_dlpack(wrap(x[key]), device=device), values[key])


def test_an_export_waits_for_queued_work_and_shares_memory():
    x = fc.zeros((512, 512))
    for _ in range(20):
        x += 1
    shared = np.from_dlpack(x[1:, 1::2].T)
    assert (shared == 20).all()
    shared[0, 2] = -1
    np.asarray(x, copy=False)[0, 0] = -2
    np.from_dlpack(x, copy=True)[0, 0] = -3
    assert (x[3, 1].item(), x[0, 0].item()) == (-1, -2)


def test_an_export_keeps_the_memory_until_its_consumer_lets_go():
    device = device_sdk.get_device()
    gc.collect()
    before = device.memory_stats().allocated
    shared = np.from_dlpack(fc.full(1000, 7))
    fc.zeros(1000, dtype=fc.int64).numpy()
    assert (shared == 7).all()
    del shared
    assert device.memory_stats().allocated == before


@pytest.mark.parametrize("start", range(0, 16, 3))
@pytest.mark.parametrize("step", [1, 2, -3])
def test_an_import_shares_memory_at_any_offset_and_stride(start, step):
    source = counting(40, dtype="float32")
    expected = source.copy()
    x = fc.from_dlpack(Foreign(source[start:][::step]), copy=False)
    x *= 2
    fc.asarray(source, copy=False)[0] = -1
    fc.synchronize()
    expected[start:][::step] *= 2
    expected[0] = -1
    np.testing.assert_array_equal(source, expected)


def test_an_import_keeps_its_source_alive_and_then_lets_go():
    source = np.ones(100_000)
    alive = weakref.ref(source)
    x = fc.from_dlpack(Foreign(source))
    del source
    assert alive() is not None
    assert fc.sum(x).item() == 100_000
    del x
    deadline = time.monotonic() + 10
    while alive() is not None and time.monotonic() < deadline:
        fc.synchronize()
    assert alive() is None


def test_memory_that_cannot_be_shared_is_copied_or_refused():
    read_only = np.ones(4)
    read_only.flags.writeable = False
    for source, device, reason in [
        (read_only, None, "read-only"),
        (np.ones(4, ">f8"), None, "cannot hold"),
        (np.zeros(33, "uint8")[1:].view("float64"), None, "not aligned"),
        (np.ones(4), "opencl_gpu", "cannot import"),
    ]:
        before = source.tolist()
        x = fc.from_dlpack(source, device=device)
        assert x.tolist() == before
        x[...] = 5
        assert (x.tolist(), source.tolist()) == ([5] * 4, before)
        with pytest.raises(BufferError, match=reason):
            fc.from_dlpack(source, device=device, copy=False)
    with pytest.raises(BufferError, match="cannot map"):
        np.from_dlpack(fc.ones(2, device="opencl_gpu"), copy=False)


def test_a_constant_tensor_is_never_exported_as_writable():
    x = fc.ones(3)
    x._freeze()
    np.from_dlpack(x)[0] = 5
    assert not np.from_dlpack(x, copy=False).flags.writeable
    assert x.tolist() == [1, 1, 1]


def test_a_request_that_cannot_be_met_is_an_error():
    for keywords in ({"stream": 1}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError, match="host"):
            fc.ones(1).__dlpack__(**keywords)
    with pytest.raises(AttributeError, match="use asarray"):
        fc.from_dlpack([1])


def test_the_process_exits_cleanly_while_memory_is_shared():
    source = """if True:
        import atexit
        atexit.register(lambda: print(exported.sum()))  # runs after the plugins are closed
        import numpy as np, framework_core as fc
        imported = fc.from_dlpack(np.ones(1 << 20))
        exported = np.from_dlpack(imported + 1)
        imported += 1
    """
    done = python(source)
    assert (done.stdout, done.stderr) == ("2097152.0\n", "")


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64"])
def test_pytorch_shares_memory_in_both_directions(name):
    import torch

    theirs = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    ours = fc.from_dlpack(theirs.T[1:])
    assert ours.dtype == fc.asarray(theirs).dtype == getattr(fc, name)
    ours += 1
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs.T[1:].data_ptr())
    assert theirs[0].tolist() == [0, 2, 3, 4]
    assert torch.equal(torch.from_dlpack(fc.flip(ours)), back.flip(0, 1))
    with pytest.raises(device_sdk.Error, match="detach"):
        fc.asarray(torch.ones(1, requires_grad=True))


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(("target", "source"), [np.s_[1:, :-1], np.s_[:-1, 1:], np.s_[:, ::-1]])
def test_two_imports_of_the_same_memory_are_known_to_overlap(exported, target, source):
    expected = np.arange(999, dtype=np.float32)
    own = fc.asarray(expected)
    memory = np.from_dlpack(own) if exported else expected.copy()
    x = own[target] if exported else fc.from_dlpack(memory[target])
    x += fc.from_dlpack(memory[source])
    expected[target] += expected[source]
    fc.synchronize()
    assert memory.tolist() == expected.tolist()


@pytest.mark.parametrize("wrap", [lambda f: f, fc.to_static], ids=["eager", "captured"])
@pytest.mark.parametrize("shared", ["imported", "exported before", "exported after"])
def test_another_librarys_write_does_not_change_a_gradient(shared, wrap):
    weight, memory = fc.ones(2), np.array([2.0, 3.0])
    weight.requires_grad = True
    x = fc.from_dlpack(memory) if shared == "imported" else fc.asarray(memory)
    memory = np.from_dlpack(x) if shared == "exported before" else memory
    y = wrap(lambda x: fc.sum(weight * x))(x[::-1])
    memory = np.from_dlpack(x) if shared == "exported after" else memory
    assert y.item() == 5
    memory[:] = 0
    y.backward()
    assert (x.tolist(), weight.grad.tolist()) == ([0, 0], [3, 2])
