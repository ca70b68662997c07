"""Installed outside the checkout, the SDK scaffolds, and certifies, a plugin."""

import email
import re
import sys
import tarfile
import zipfile

import pytest
from support import ROOT, SAMPLED, building, device_sdk, manual, run, sample
from support.environments import Environment

from device_sdk import __version__

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist, and a wheel that is built from it and repaired by auditwheel.

    The sample's wheel comes from the checkout, where `make install` has left the object files.
    """
    folder = tmp_path_factory.mktemp("dist")
    hasty = ["--no-isolation", "--sdist", "--wheel"] * SAMPLED
    building.build(sys.executable, "-m", "build", *hasty, "--outdir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    building.build("auditwheel", "repair", "--wheel-dir", folder, built)
    built.unlink()
    return folder


def test_the_wheel_is_manylinux_and_has_the_packages_version(dist):
    (wheel,) = dist.glob("*.whl")
    assert re.fullmatch(rf"device_sdk-{__version__}-(cp\d+)-\1-manylinux.+", wheel.name)
    verdict = " ".join(building.build("auditwheel", "show", wheel).stdout.split())
    assert re.search(r'platform tag: "(manylinux\w+)"', verdict)[1] in wheel.name


def test_the_sdist_has_every_source(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    sources = ("CMakeLists.txt", "device_sdk*", "framework_core", "plugins", "templates")
    assert set(run("git", "ls-files", *sources, cwd=ROOT).stdout.splitlines()) - names == set()


def test_the_wheel_has_each_extra_that_the_manual_installs(dist):
    (wheel,) = dist.glob("*.whl")
    metadata = zipfile.ZipFile(wheel).read(f"device_sdk-{__version__}.dist-info/METADATA")
    wanted = {
        extra
        for page in manual.PAGES
        for command in manual.commands(page)
        for extra in manual.extras(command)
    }
    assert {"onnx", "mpi"} <= wanted
    assert wanted <= set(email.message_from_bytes(metadata).get_all("Provides-Extra"))


@pytest.mark.parametrize("machine", sample(["x86_64", "aarch64"], 1))
def test_cibuildwheel_selects_manylinux_for_each_cpython(machine):
    options = ("--platform", "linux", "--archs", machine, "--print-build-identifiers")
    selected = building.build("cibuildwheel", *options, cwd=ROOT).stdout.split()
    assert selected[0] == f"cp311-manylinux_{machine}"
    assert [x for x in selected if not re.fullmatch(rf"cp3\d\d-manylinux_{machine}", x)] == []


def test_the_wheel_holds_our_packages_and_no_others(dist):
    (wheel,) = dist.glob("*.whl")
    names = [name for name in zipfile.ZipFile(wheel).namelist() if not name.endswith("/")]
    packages = {name.partition("/")[0] for name in names if ".dist-info" not in name}
    plugins = {"device_sdk_custom_cpu", "device_sdk_opencl_gpu"}
    ours = {"device_sdk", "device_sdk_torch", "framework_core"}
    ours |= {"device_sdk_paddle", "device_sdk_paddle.pth"}
    assert packages == ours | plugins  # and no grafted library
    for name in (
        "device_sdk/include/device_sdk.h",
        "device_sdk/py.typed",
        "framework_core/py.typed",
        "framework_core/bridges/onnxruntime/libdevice_sdk_provider.so",
        "framework_core/bridges/onnxruntime/native/api.h",
    ):
        assert name in names
    shims = [*ROOT.glob("framework_core/bridges/*/shim/*"), ROOT / "device_sdk/host/bridge.h"]
    assert {str(file.relative_to(ROOT)) for file in shims} <= set(names)


@pytest.mark.parametrize("source", ["wheel"] if SAMPLED else ["wheel", "sdist", "git"])
def test_new_install_and_check(dist, tmp_path, source):
    environment = Environment(tmp_path / "venv")
    built = {"wheel": next(dist.glob("*.whl")), "sdist": next(dist.glob("*.tar.gz"))}
    environment.install(built.get(source, f"git+file://{ROOT}"))
    where = run(environment.python, "-c", "import device_sdk as d; print(d.__file__)", cwd=tmp_path)
    assert str(environment.site) in where.stdout

    command = environment.bin / "device-sdk"
    run(command, "new", "acme_npu", cwd=tmp_path)
    device_sdk("new", "acme_npu", "--output-dir", tmp_path / "from the checkout")
    run("diff", "-r", "acme_npu", "from the checkout/acme_npu", cwd=tmp_path)
    assert (tmp_path / "acme_npu" / ".github" / "workflows" / "ci.yml").exists()
    assert not list((tmp_path / "acme_npu").rglob("*.pyc"))
    run(command, "check", "custom_cpu", "--quick", "--ops", "exp", cwd=tmp_path)
    if SAMPLED:  # `make demo` builds, installs and certifies the same project
        return

    run(sys.executable, "-m", "pip", "wheel", "./acme_npu", cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")  # one: it depends on nothing
    assert "-py3-none-linux_" in wheel.name
    environment.install(wheel)
    assert "acme_npu:0  Simulated NPU" in run(command, "list", cwd=tmp_path).stdout
    run(command, "check", "acme_npu", "--quick", "--html", "report.html", cwd=tmp_path)
    run(command, "check", "custom_cpu", "--quick", "--ops", "matmul", cwd=tmp_path)
