"""The host, custom_cpu and the template under ASan, UBSan and TSan."""

import platform

import pytest
from support import ROOT, SAMPLED, run, sample, stress
from support.environments import Environment

from device_sdk.conformance import cases
from device_sdk.ops import CATALOGUE

SANITIZERS = {"address,undefined": "libasan.so", "thread": "libtsan.so"}
SAMPLE = ("--quick", "--ops", ",".join([*cases.AREAS, "linear", *sample(CATALOGUE, 12)]))


def library(name):
    return run("cc", f"-print-file-name={name}").stdout.strip()


def sanitized_python(tmp_path, sanitizer):
    """Builds the project, and gives the start of a command that runs a module with it."""
    flags = f"-fsanitize={sanitizer} -fno-sanitize-recover=all -O1 -g"
    environment = Environment(tmp_path / "venv")
    settings = (f"build-dir={tmp_path / 'build'}", "cmake.build-type=None", "install.strip=false")
    environment.install(
        ROOT, "--no-build-isolation", *(f"-C{s}" for s in settings), env={"CFLAGS": flags}
    )
    runtime = SANITIZERS[sanitizer]
    for built in environment.site.rglob("*.so"):
        assert runtime in run("ldd", built).stdout

    # glibc frees the thread-local storage of a detached thread that has ended. It orders that after
    # the thread's destructors, such as PyTorch's, by a lock that TSan cannot see.
    (suppressions := tmp_path / "suppressions").write_text("race:_dl_deallocate_tls\n")
    # Reports go to files, so that none is lost in a worker process. CPython frees little at exit;
    # leaks are found by counting, in the conformance suite and in the tests of the runtime.
    common = f"log_path={tmp_path / 'report'}:allocator_may_return_null=1"
    env = {
        "LD_PRELOAD": f"{library(runtime)} {library('libstdc++.so')}",
        "ASAN_OPTIONS": f"{common}:detect_leaks=0:quarantine_size_mb=32",
        "UBSAN_OPTIONS": f"{common}:print_stacktrace=1",
        "TSAN_OPTIONS": f"{common}:suppressions={suppressions}",
        "OPENBLAS_NUM_THREADS": "1",
        "CFLAGS": flags,
    }
    # Older TSan runtimes cannot cope with the address randomisation of newer kernels.
    python = ("setarch", platform.machine(), "-R", "env", *(f"{k}={v}" for k, v in env.items()))
    return (*python, environment.python, "-P", "-m")


def assert_clean(tmp_path, outcomes):
    reports = [path.read_text() for path in tmp_path.glob("report.*")]
    # An impossible allocation, which the suite asks for, is logged as a warning.
    assert [text for text in reports if "SUMMARY" in text or "runtime error" in text] == []
    for outcome in outcomes:
        assert outcome.returncode == 0, outcome.stdout[-5000:] + outcome.stderr[-2000:]


@pytest.mark.heavy
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("sanitizer", ["address,undefined"] if SAMPLED else SANITIZERS)
def test_the_c_code_is_clean(tmp_path, sanitizer):
    python = sanitized_python(tmp_path, sanitizer)
    files = ("allocator", "streams", "faults")
    tests = [ROOT / "tests" / "runtime" / f"test_{name}.py" for name in files]
    tests += [ROOT / "tests" / "compiler"]
    if not SAMPLED:
        tests += [f"{ROOT}/tests/templates/test_new.py::test_the_scaffolded_plugin_is_certified"]
        tests += [ROOT / "tests" / "test_layout.py", ROOT / "tests" / "framework_core" / "autograd"]
        tests += [ROOT / "tests" / "plugins" / "custom_cpu" / "test_collectives.py"]
    tests += [ROOT / "tests" / "runtime" / "test_failures.py", ROOT / "tests" / "test_stress.py"]
    tests += [ROOT / "tests" / "profiler" / "test_session.py"]
    framework = ROOT / "tests" / "framework_core"
    tests += [framework / "graph" / "test_static.py", framework / "bridges" / "test_shared.py"]
    # GCC 12's sanitizers do not hold their allocator's lock across a fork, as glibc does. A child
    # that is forked while another thread allocates hangs in it.
    tests += ["-k", "not a_forked_child and not (opencl and (test_failures or test_stress))"]
    outcomes = [
        run(*python, "pytest", "-x", "-p", "no:cacheprovider", *tests, status=None, cwd=tmp_path)
    ]
    paths = ["auto"] if SAMPLED else ["auto", "portable"]
    for simd in paths:
        options = ("--option", "devices=2", "--option", f"simd={simd}", *SAMPLE * SAMPLED)
        command = (*python, "device_sdk", "check", "custom_cpu", *options)
        outcomes.append(run(*command, status=None, cwd=tmp_path, timeout=2400))
    assert_clean(tmp_path, outcomes)


@pytest.mark.heavy
@pytest.mark.timeout(3000)
@pytest.mark.skipif(SAMPLED, reason="not in the sample")
def test_eight_threads_on_one_model_have_no_race(tmp_path):
    python = sanitized_python(tmp_path, "thread")
    command = (*python, "support.stress", "custom_cpu", "10000", *stress.DOORS)
    env = {"PYTHONPATH": ROOT / "tests"}
    assert_clean(tmp_path, [run(*command, env=env, status=None, cwd=tmp_path, timeout=2400)])
