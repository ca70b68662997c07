"""Whatever PyTorch can ask of a device gives an answer or an exception, and the process lives."""

import contextlib
import io
import os
import pickle
import signal
import tempfile
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from bridged import DEVICE, MODULE, close

import device_sdk as sdk

pytestmark = pytest.mark.filterwarnings("ignore")


def tensor():
    return torch.arange(4.0, device=DEVICE)


OWNERS = {
    "accelerator": lambda: torch.accelerator,
    "memory": lambda: torch.accelerator.memory,
    "module": lambda: MODULE,
    "stream": lambda: torch.Stream(DEVICE),
    "event": lambda: torch.Event(DEVICE, enable_timing=True),
    "recorded_event": lambda: torch.Stream(f"{DEVICE}:1").record_event(),
    "generator": lambda: torch.Generator(DEVICE),
    "storage": lambda: tensor().untyped_storage(),
    "typed_storage": lambda: tensor().storage(),
    "pinned_storage": lambda: torch.ones(4).pin_memory().untyped_storage(),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_every_public_method_survives_any_of_these_arguments(owner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = [OWNERS[name]() for name in ("stream", "event", "recorded_event", "generator")]
    arguments = [0, 1, -1, 99, DEVICE, torch.float32, tensor(), tensor().untyped_storage(), *others]
    answered = set()
    with MODULE.device(0), MODULE.stream(MODULE.current_stream()), sdk.fallback("allow"):
        for name in (name for name in dir(OWNERS[owner]()) if not name.startswith("_")):
            for given in [(), *zip(arguments)]:
                with contextlib.suppress(Exception):
                    getattr(OWNERS[owner](), name)(*given)
                    answered.add(name)
        for index in reversed(range(MODULE.device_count())):
            MODULE.set_stream(torch.Stream(0, index, MODULE.current_stream().device_type))
    assert len(answered) >= 4
    assert (tensor() + 1).tolist() == [1, 2, 3, 4]


def test_the_host_allocator_keeps_pinned_tensors_when_its_cache_is_emptied():
    x = torch.arange(3).pin_memory()
    torch.accelerator.empty_host_cache()
    assert (x.is_pinned(), x.tolist()) == (True, [0, 1, 2])


WAITS = {
    "device": lambda: torch.accelerator.synchronize(),
    "stream": lambda: MODULE.current_stream().synchronize(),
    "event": lambda: MODULE.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_ends_a_wait_before_the_work_ends(name):
    x = torch.ones(1024, 1024, device=DEVICE)
    for _ in range(25 * len(os.sched_getaffinity(0))):  # several slices of waiting on any CPU
        x @ x
    interrupt = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        interrupt.start(), WAITS[name]()
    assert not MODULE.current_stream().query()
    MODULE.synchronize()


def test_the_device_names_its_dtypes():
    dtypes = torch.accelerator.get_device_capability()["supported_dtypes"]
    assert {torch.bfloat16, torch.int64} <= set(dtypes)
    assert torch.qint8 not in dtypes


def test_the_old_file_format_holds_the_values():
    with tempfile.TemporaryFile() as on_disk:
        for file in (io.BytesIO(), on_disk):
            torch.save(tensor(), file, _use_new_zipfile_serialization=False)
            file.seek(0)
            close(torch.load(file, weights_only=False), torch.arange(4.0))


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="later releases of PyTorch lack it")
def test_a_saved_script_module_holds_the_values():
    layer, file = torch.nn.Linear(4, 2).to(DEVICE), io.BytesIO()
    torch.jit.save(torch.jit.trace(layer, tensor()), file)
    file.seek(0)
    close(torch.jit.load(file, map_location="cpu")(tensor().cpu()), layer(tensor()))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.numpy(),
        lambda x: x.apply_(abs),
        lambda x: torch.from_dlpack(x).cpu(),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).cpu(),
        lambda x: x._lazy_clone().add_(1),
        lambda x: x.share_memory_(),
        lambda x: pickle.loads(ForkingPickler.dumps(x)),
        lambda x: torch.asarray(x.untyped_storage(), dtype=x.dtype).cpu(),
        lambda x: torch.tensor(x.untyped_storage()),
        lambda x: torch.ones(4).set_(x.untyped_storage()).sum(),
        lambda x: torch.Generator(DEVICE).set_state(x.byte().repeat(4)),
        lambda x: torch.set_rng_state(x.byte()),
        lambda x: torch.ops.aten.range.out_(0, 3, out=x),
        lambda x: x.to_sparse(),
        lambda x: x.to_mkldnn(),
        lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor([x, x[:2]]).to_padded_tensor(0),
        lambda x: torch.nn.utils.rnn.pack_padded_sequence(x[:, None], x[1:2].long()),
        lambda x: x.tensor_split(x[:1].long()),
        lambda x: x.record_stream(torch.Stream(DEVICE)),
        lambda x: torch.Stream(77, 0, MODULE.current_stream().device_type).synchronize(),
        lambda x: torch.Stream(0, 77, MODULE.current_stream().device_type).__enter__(),
        lambda x: torch.accelerator.Graph().capture_begin(),
    ],
)
def test_a_use_that_could_read_through_the_pointer_leaves_the_tensor_whole(use):
    x = tensor()
    with contextlib.suppress(Exception), sdk.fallback("allow"):
        use(x)
    assert x.tolist() == [0, 1, 2, 3]


def test_pytorchs_profiler_sees_the_ops():
    with torch.profiler.profile(profile_memory=True) as profile:
        tensor().sin().cpu()
    assert "aten::sin" in profile.key_averages().table()
