import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from device_sdk_custom_cpu import library_path
from support import SAMPLED

from device_sdk import conformance

ROOT = Path(__file__).parents[3]
CMAKE = Path(sys.executable).with_name("cmake")


def run(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def symbols(library, which):
    return run("nm", "--dynamic", "--format=just-symbols", which, library).split()


def test_the_library_exports_one_symbol_and_imports_none_from_the_host():
    assert symbols(library_path(), "--defined-only") == ["dsdk_plugin_entry"]
    imported = symbols(library_path(), "--undefined-only")
    assert not [name for name in imported if name.startswith(("dsdk", "Py", "_Py"))]


@pytest.mark.heavy
@pytest.mark.parametrize("compiler", ["clang"] if SAMPLED else ["gcc", "clang"])
def test_a_copy_builds_with_only_the_header_and_passes_conformance(tmp_path, compiler):
    source, build = tmp_path / "source", tmp_path / "build"
    shutil.copytree(ROOT / "plugins/custom_cpu", source, ignore=shutil.ignore_patterns("build"))
    shutil.copy(ROOT / "device_sdk/include/device_sdk.h", tmp_path)
    settings = f"-DDSDK_INCLUDE_DIR={tmp_path}", "-DDSDK_WERROR=ON"
    settings += ("-DCMAKE_BUILD_TYPE=None",) * SAMPLED  # unoptimised, which builds much sooner
    run(CMAKE, "-S", source, "-B", build, *settings, CC=compiler)
    run(CMAKE, "--build", build, "--parallel", "2")
    library = build / "libcustom_cpu.so"
    assert symbols(library, "--defined-only") == ["dsdk_plugin_entry"]
    run(
        Path(sys.executable).with_name("device-sdk"),
        "check",
        library,
        "--quick",
        *["--ops", "linear,add"] * SAMPLED,
    )


@pytest.mark.heavy
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the paths are x86's")
@pytest.mark.skipif(SAMPLED, reason="not in the sample")
def test_avx512_passes_conformance_when_it_is_emulated(tmp_path):
    """So a CPU with only AVX2 checks every path. The build asks for AVX2 in place of any set."""
    run(
        CMAKE,
        "-S",
        ROOT / "plugins/custom_cpu",
        "-B",
        tmp_path,
        "-DCMAKE_BUILD_TYPE=None",
        f"-DAVX512_FLAGS=-Wno-psabi;-include;{Path(__file__).with_name('emulation.h')}",
        "-DVNNI_FLAGS=",
        "-DBF16_FLAGS=",
        CFLAGS="'-D__builtin_cpu_supports(set)=__builtin_cpu_supports(\"avx2\")'",
    )
    run(CMAKE, "--build", tmp_path, "--parallel", "2")
    library = tmp_path / "libcustom_cpu.so"
    assert "%zmm" not in run("objdump", "--disassemble", library)
    for simd, ops in (
        ("avx512", []),
        ("avx512_bf16", ["linear", "matmul", "integer_matmul", "linear_nbits"]),
    ):
        report = conformance.check(library, ops=ops, quick=True, options={"simd": simd})
        assert report.to_json()["failures"] == []
        assert report.passed > 50
