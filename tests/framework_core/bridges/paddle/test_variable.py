"""DEVICE_SDK_PADDLE, with which a script needs no call of `register`."""

import pytest
from support import SAMPLED, python

OURS = (
    "import sys; print(*sorted(x for x in sys.modules if x.startswith(('device_', 'framework_'))))"
)


def test_python_starts_with_nothing_of_the_sdk_loaded():
    assert python(OURS).stdout == "\n"
    assert python(OURS, env={"DEVICE_SDK_PADDLE": "custom_cpu"}).stdout == "device_sdk_paddle\n"


def test_a_plugin_that_fails_stops_the_import_but_not_a_search(tmp_path):
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle" / "__init__.py").touch()
    source = "import importlib.util as u; print(u.find_spec('paddle').origin); import paddle"
    done = python(source, env={"DEVICE_SDK_PADDLE": "acme", "PYTHONPATH": tmp_path}, status=1)
    assert done.stdout.strip() == str(tmp_path / "paddle" / "__init__.py")
    assert "there is no plugin named 'acme'" in done.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(
    "first",
    ["from paddle.nn import Linear"]
    + ["from framework_core.bridges.paddle import register; register('custom_cpu')"]
    * (not SAMPLED),
)
def test_the_plugin_is_paddles_default_device(first):
    source = f"{first}\nimport paddle\nx = paddle.ones([1]) + 1\nprint(x.place, x.tolist())"
    done = python(source, env={"DEVICE_SDK_PADDLE": "custom_cpu", "DEVICE_SDK_FALLBACK": "error"})
    assert done.stdout == "Place(custom_cpu:0) [2.0]\n"
