"""Mesa's rusticl on llvmpipe: a second compiler, without float64 or correctly rounded division."""

import json
import sys

import pytest
from support import SAMPLED, device_sdk, python, run, sample

from plugins.opencl_gpu import long_axes

pytestmark = pytest.mark.heavy


@pytest.fixture
def rusticl(tmp_path):
    """The variables of a process whose default device it is."""
    (tmp_path / "rusticl.icd").write_text("libRusticlOpenCL.so.1\n")
    return {
        "OCL_ICD_VENDORS": tmp_path,
        "RUSTICL_ENABLE": "llvmpipe",
        "LP_CL": "1",
        "DEVICE_SDK_OPTIONS": "opencl_gpu.device=rusticl",
        "DEVICE_SDK_DEVICE": "opencl_gpu",
        "DEVICE_SDK_FALLBACK": "error",
    }


@pytest.mark.timeout(1800)
def test_the_quick_check_finds_no_failure(rusticl, tmp_path):
    ops = [
        "profiler",
        "divide",
        "sqrt",
        *sample(["prod", "gather", "softmax", "cast", "quantize"], 1),
    ]
    chosen, path = ["--ops", ",".join(ops)] * SAMPLED, tmp_path / "report.json"
    device_sdk("check", "opencl_gpu", "--quick", "--json", path, *chosen, env=rusticl, timeout=1800)
    report = json.loads(path.read_text())
    assert "llvmpipe" in report["device"]["name"]
    assert report["failed"] == 0
    assert report["passed"] > (20 if SAMPLED else 1000)


def test_default_dtypes_stay_on_the_device(rusticl):
    script = "import framework_core as fc; x = fc.arange(3) / 2 + fc.ones(3); "
    output = python(script + "print(x.dtype, x.tolist())", env=rusticl).stdout
    assert output == "float32 [1.0, 1.5, 2.0]\n"


def test_widened_integers_keep_their_sign_and_their_sum(rusticl):
    script = """
import framework_core as fc
x = fc.asarray([-5, 0, 2, 9, -1], dtype=fc.int32)
y = fc.to_static(lambda x: abs(fc.astype(x, fc.int64)))(x)
print(y.tolist(), fc.sum(y).item())
"""
    assert python(script, env=rusticl).stdout == "[5, 0, 2, 9, 1] 17\n"


@pytest.mark.parametrize("name", ["index_gradient", *sample(list(long_axes.CASES)[1:], 1)])
def test_no_work_item_walks_a_long_axis(rusticl, name):
    """llvmpipe ends a work-item's loops after 65,535 turns, so one that did would be wrong."""
    run(sys.executable, "-P", long_axes.__file__, name, env=rusticl)
