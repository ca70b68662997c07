"""Builds and uses the plugin that was written for ABI 1.0."""

import numpy as np

import framework_core as fc
from support import ROOT, building

FOLDER = ROOT / "tests" / "abi" / "v1_0"
SOURCES = {name: (FOLDER / name).read_text() for name in ("device_sdk.h", "plugin.c")}


def build(folder, sources=SOURCES):
    for name, text in sources.items():
        (folder / name).write_text(text)
    flags = ("-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Werror")
    building.build("cc", *flags, "plugin.c", "-o", "libfrozen.so", cwd=folder)
    return folder / "libfrozen.so"


def exercise(device, *, custom_ops=True):
    """Checks copies, kernels, a compiled graph and the custom ops."""
    values = np.arange(6, dtype=np.float32)
    x = fc.asarray(values, device=device)
    indices = fc.asarray([4, -1], device=device)
    assert (x[::-1] + x).tolist() == [5] * 6
    assert fc.take(x, indices).tolist() == [4, 5]
    assert (-x[1:]).tolist() == (-values[1:]).tolist()
    if custom_ops:
        assert fc.custom_op("frozen.scale")(x).tolist() == (3 * values).tolist()
        with fc.fallback("allow"):  # it has only a reference
            assert fc.custom_op("frozen.twice")(x).tolist() == values.repeat(2).tolist()
