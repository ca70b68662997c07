"""What `import torch` does by itself. Each case needs a process of its own."""

import sys
from pathlib import Path

import pytest
from support import ROOT, SAMPLED, device_sdk, free_port, python, run, scaffolds

HERE = Path(__file__).parent
unsampled = pytest.mark.skipif(SAMPLED, reason="not in the sample")
#: The plugin "ram", with four devices.
CARDS = {
    "DEVICE_SDK_PLUGINS": ROOT / "tests/runtime/broken_devices.py",
    "PYTHONPATH": ROOT / "examples",
    "DEVICE_SDK_FALLBACK": "allow",
}


@pytest.mark.parametrize("variables", [{}, {"DEVICE_SDK_TORCH": ""}])
def test_without_the_variable_the_entry_point_loads_nothing(variables):
    source = """
import logging, sys
from importlib.metadata import entry_points
(point,) = entry_points(group="torch.backends", name="device_sdk")
before = set(sys.modules)
point.load()()
print(*set(sys.modules) - before)
"""
    done = python(source, env=variables)
    assert (done.stdout, done.stderr) == ("device_sdk_torch\n", "")


def test_not_even_a_broken_sdk_raises():
    source = """
import sys, device_sdk_torch
sys.modules["device_sdk"] = None
device_sdk_torch.load_from_environment()
"""
    done = python(source, env={"DEVICE_SDK_TORCH": "custom_cpu"})
    assert "PyTorch cannot use the plugin custom_cpu: " in done.stderr


@pytest.mark.heavy
def test_ranks_and_spawned_workers_have_the_device_and_open_only_what_they_use():
    variables = CARDS | {"DEVICE_SDK_TORCH": "ram", "BROKEN": "0"}
    torchrun = (sys.executable, "-P", "-m", "torch.distributed.run", "--master-addr=127.0.0.1")
    torchrun += (f"--master-port={free_port()}",)
    ranks = 1 if SAMPLED else 2
    done = run(*torchrun, f"--nproc-per-node={ranks}", HERE / "rank.py", env=variables)
    assert sorted(done.stdout.split()) == ["ram:1", "ram:2"][:ranks]
    assert "on fire" not in done.stderr


@pytest.mark.heavy
@unsampled
def test_an_index_and_an_alias_and_a_later_register():
    source = """
from framework_core.bridges.torch import register
assert register("ram:2") == "acme"  # whose own `import torch` has registered it
import torch
print(torch.ones(1, device="acme").device)
"""
    variables = {"DEVICE_SDK_TORCH": "ram:2", "DEVICE_SDK_TORCH_ALIAS": "acme", "BROKEN": ""}
    assert python(source, env=CARDS | variables).stdout == "acme:2\n"


FAILING = """
import sys, pytest, torch
name, reason = sys.argv[1:]
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
for ask in (
    lambda: torch.ones(1, device=name),
    lambda: model.to(name),
    lambda: getattr(torch.ones(1), name)(),
    getattr(torch, name).current_device,
):
    with pytest.raises(RuntimeError, match=f"{name} is not available: .*{reason}"):
        ask()
assert not torch.accelerator.is_available() and not getattr(torch, name).is_available()
optimizer = torch.optim.AdamW(model.parameters())
for x in torch.utils.data.DataLoader(torch.ones(2, 2), pin_memory=True):
    with torch.random.fork_rng(), torch.profiler.profile():
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
    optimizer.step()
from torch.nn.attention.flex_attention import create_mask
assert create_mask(lambda b, h, q, k: q >= k, 1, 1, 2, 2).is_cpu
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("target", "name", "reason"),
    [
        ("acme2", "acme_two", "there is no plugin named"),
        pytest.param("/nowhere/libacme.so", "acme", "does not exist", marks=unsampled),
        pytest.param("custom_cpu:7", "custom_cpu", "custom_cpu:7", marks=unsampled),
    ],
)
def test_a_failure_waits_until_the_device_is_asked_for(target, name, reason):
    done = python(FAILING, name, reason, env={"DEVICE_SDK_TORCH": target})
    assert f"PyTorch cannot use the plugin {target}: " in done.stderr


@pytest.mark.heavy
@unsampled
def test_a_missing_compiler_is_such_a_failure(tmp_path):
    variables = {"DEVICE_SDK_TORCH": "custom_cpu", "DEVICE_SDK_CACHE_DIR": tmp_path, "CXX": "none"}
    python(FAILING, "custom_cpu", "compiler", env=variables)


@pytest.mark.heavy
@unsampled
@pytest.mark.parametrize("target", ["cuda", "not a name"])
def test_a_name_that_pytorch_cannot_have_leaves_it_as_it_was(target):
    source = "import torch; assert torch._C._get_privateuse1_backend_name() == 'privateuseone'"
    done = python(source, env={"DEVICE_SDK_TORCH": target})
    assert f"cannot use the plugin {target}: " in done.stderr


@pytest.mark.heavy
@unsampled
def test_a_scaffolded_package_switches_itself_on(tmp_path):
    vendor, project = scaffolds.VendorEnvironment(tmp_path / "venv"), tmp_path / "acme"
    device_sdk("new", "acme", "--language", "python", "--output-dir", tmp_path)
    settings = project / "pyproject.toml"
    settings.write_text(scaffolds.with_torch_entry(settings.read_text()))
    vendor.run("pip", "install", project)

    def outcome(source, *arguments, **variables):
        done = run(vendor.python, "-P", "-c", source, *arguments, env=variables)
        assert "cannot use" not in done.stderr
        return done.stdout.strip()

    doubling = "import torch; print(torch.ones(1, device='acme') * 2)"
    assert outcome(doubling) == "tensor([2.], device='acme:0')"
    owner = "import torch; print(torch._C._get_privateuse1_backend_name())"
    assert outcome(owner, DEVICE_SDK_TORCH="custom_cpu") == "custom_cpu"
    assert outcome(owner, DEVICE_SDK_TORCH="") == "privateuseone"
    (vendor.site / "device_sdk_acme" / "driver.py").write_text("raise OSError('no driver here')")
    outcome(FAILING, "acme", "no driver here")
