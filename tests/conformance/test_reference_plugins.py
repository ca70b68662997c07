"""The reference plugins pass the whole suite, with nothing declared."""

import pytest
from support import SAMPLED, cpus, sample

from device_sdk import conformance
from device_sdk.ops import CATALOGUE

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3000)]
OPTIONS = {
    "custom_cpu": [{}, {"simd": "portable", "devices": "2"}],
    "opencl_gpu": [{}, {"variant": "gpu"}],
}


@pytest.mark.parametrize("seed", [1] if SAMPLED else range(10))
@pytest.mark.parametrize("plugin", ["custom_cpu"] if SAMPLED else OPTIONS)
def test_a_full_run_has_no_failure(plugin, seed):
    """In a sampled run, the OpenCL plugin's own tests cover it."""
    ops = ["graph", *sample(CATALOGUE, 16)] if SAMPLED else []
    report = conformance.check(plugin, ops=ops, seed=seed, options=OPTIONS[plugin][seed % 2])
    assert report.to_json()["failures"] == []
    assert report.ok
    assert SAMPLED or report.levels == ("memory", "kernels", "fused", "graph")
    assert report.passed >= (2000 if SAMPLED else 20_000)


@pytest.mark.parametrize("simd", cpus.instruction_sets())
def test_custom_cpu_is_certified_for_each_instruction_set(simd):
    ops = ["matmul", "integer_matmul", *sample(CATALOGUE, 4)] if SAMPLED else []
    report = conformance.check("custom_cpu", ops=ops, quick=SAMPLED, options={"simd": simd})
    assert report.to_json()["failures"] == []
    assert report.passed >= (200 if SAMPLED else 20_000)


@pytest.mark.skipif(SAMPLED, reason="not in the sample")
def test_custom_cpu_past_two_to_the_31_elements():
    ops = ["memory", "copy", "add", "argmax"]
    report = conformance.check("custom_cpu", ops=ops, quick=True, huge=True, jobs=1)
    assert report.to_json()["failures"] == []
    assert any(r.case.endswith("int8/49") and r.status == "passed" for r in report._results)
