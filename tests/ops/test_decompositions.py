"""On a device with only the primitives, every composite runs within its own bound."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import sample

from device_sdk import dtypes
from device_sdk.conformance import cases
from device_sdk.conformance.cases import kernels
from device_sdk.conformance.harness.kernel_tests import KernelTest
from device_sdk.ops import CATALOGUE, PRIMITIVES
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.plugin import Plugin
from device_sdk.verify.compare import NumericProfile


@pytest.fixture(scope="module")
def device():
    plugin = Plugin(registry.find("custom_cpu").require().table_address).create({})
    plugin.kernels = {k: v for k, v in plugin.kernels.items() if k[0][5:] in PRIMITIVES}
    plugin.compiler = None
    yield plugin.device()
    plugin.close()


COMPOSITES = [name for name, op in CATALOGUE.items() if op.decomposition]
RUNS = [(name, True) for name in COMPOSITES]
RUNS += [pytest.param(name, False, marks=pytest.mark.heavy) for name in sample(COMPOSITES, 8)]


@pytest.mark.parametrize(("name", "quick"), RUNS)
def test_a_decomposition_conforms(device, name, quick):
    routes = set()
    for number, case in enumerate(cases.select([name], quick=quick)):
        if np.dtype(cases.cell_of(case)[1]) in dtypes.COMPLEX:
            continue
        context = SimpleNamespace(device=device, case=case, stall_copies=1)
        context.profile = lambda op, dtype: NumericProfile(False, 0)
        context.entropy = lambda number=number: [number]
        outcome = kernels.run(context, KernelTest(kernels.params_of(context), device))
        assert outcome.failure is None, f"{case}: {outcome.failure.message}"
        routes.add(outcome.route)
    assert routes - {"trivial"} == {"decomposition"}
