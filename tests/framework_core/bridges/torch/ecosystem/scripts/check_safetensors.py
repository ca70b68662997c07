import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from tiny import NAME, close

VALUES = {"a": np.arange(6, dtype=np.float32).reshape(3, 2), "b": np.array([True, False])}


@pytest.fixture
def file(tmp_path):
    safetensors.numpy.save_file(VALUES, tmp_path / "file", {"by": "NumPy"})
    return tmp_path / "file"


@pytest.mark.parametrize("device", [NAME, f"{NAME}:0", torch.device(NAME), 0], ids=repr)
def test_tensors_and_slices_arrive_on_the_device(file, device):
    loaded = load_file(file, device=device)
    with safe_open(file, framework="pt", device=device) as opened:
        assert isinstance(opened, safe_open)
        assert (opened.metadata(), opened.get_slice("a").get_shape()) == ({"by": "NumPy"}, [3, 2])
        found = [loaded["a"], loaded["b"], opened.get_tensor("a"), opened.get_slice("a")[1:, 0]]
    assert {x.device.type for x in found} == {NAME}
    a, b = VALUES.values()
    assert [x.tolist() for x in found] == [x.tolist() for x in (a, b, a, a[1:, 0])]


def test_other_devices_and_frameworks_are_as_before(file):
    assert load_file(file)["a"].is_cpu
    assert isinstance(safe_open(file, "np"), safe_open)
    with pytest.raises(SafetensorError, match="another is invalid"):
        load_file(file, device="another")
    with pytest.raises(SafetensorError, match="invalid"):
        safe_open(file, "np", device=NAME)


def test_a_model_is_saved_from_the_device_and_loaded_to_it(tmp_path):
    save_model(tiny.network().to(NAME), tmp_path / "model")
    model = tiny.network().to("meta").to_empty(device=NAME)
    load_model(model, tmp_path / "model", device=NAME)
    close(model.state_dict(), tiny.network().state_dict())
    shared = torch.ones(4, device=NAME)
    with pytest.raises(RuntimeError, match="share memory"):
        save_file({"whole": shared, "part": shared[1:]}, tmp_path / "shared")
