"""A process can register one plugin with Paddle, so the checks in on_device/ run in their own."""

import re
import signal
import sys
from pathlib import Path

import pytest
from support import ROOT, SAMPLED, manual, python, run, scaffolds

from device_sdk import UnsupportedError
from framework_core.bridges.paddle import kernels

CHECKS = Path(__file__).with_name("on_device")
REGISTER = "from framework_core.bridges import paddle as bridge\nbridge.register('custom_cpu')\n"
RUNS = [
    (plugin, checks)
    for plugin in ("custom_cpu", "opencl_gpu", "scaffolded")
    for checks in ("kernels values", "models graphs", "behaviour hooks")
    if not SAMPLED or plugin == "custom_cpu"
]


@pytest.mark.heavy
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("plugin", "checks"), RUNS)
def test_paddle_runs_on_a_plugin_and_exits_cleanly(plugin, checks, request):
    is_new = plugin == "scaffolded"
    variables = {
        "PADDLE_TEST_PLUGIN": request.getfixturevalue(plugin) if is_new else plugin,
        "DEVICE_SDK_FALLBACK": "allow" if is_new else "error",
        "MALLOC_PERTURB_": "165",  # so that no unwritten result is 0 by luck
    }
    options = ["-q", "-s", "-c", "/dev/null", "--rootdir=.", "--noconftest", "-pno:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, *(f"check_{x}.py" for x in checks.split())]
    print(run(*command, env=variables, cwd=CHECKS, timeout=1700).stdout)


@pytest.mark.heavy
def test_the_validation_layer_names_a_faulty_kernel_under_paddle_and_the_exit_is_clean():
    source = """
import numpy as np
from support import interpreter
from device_sdk.ops import CATALOGUE
from framework_core.bridges import paddle as bridge

compute = interpreter.compute
def faulty(call, inputs):
    if call.op == "dsdk.cos":
        raise RuntimeError("the cosine unit is on fire")
    results = compute(call, inputs)
    if call.op == "dsdk.sin":
        return [results[0] * np.float32(1.001)]
    return results
interpreter.compute = faulty
prepare = interpreter.prepare
idle = interpreter.Executable(lambda on: None)
interpreter.prepare = lambda device, call: idle if call.op == "dsdk.exp" else prepare(device, call)
bridge.register(interpreter.create(kernels=CATALOGUE))

import paddle
from device_sdk import porting
x = paddle.to_tensor([1.0, 2.0])
def attempt(function):
    try:
        function(x).numpy()
    except RuntimeError as error:
        print(" ".join(str(error).split()))
attempt(paddle.cos)
attempt(paddle.exp)
with porting.compare(folder=None):
    attempt(paddle.sin)
print((x + x).tolist())
"""
    done = python(source, env={"DEVICE_SDK_VALIDATE": "1", "PYTHONPATH": CHECKS.parents[3]})
    failed, unwritten, wrong, after = done.stdout.splitlines()
    assert "the cosine unit is on fire" in failed
    assert "validation: exp(float32[2]) did not write" in unwritten
    assert "sin is wrong" in wrong
    assert f"at <string>:{source.splitlines().index('        function(x).numpy()') + 1}" in wrong
    assert after == "[2.0, 4.0]"


@pytest.mark.heavy
@pytest.mark.parametrize("graphs", [True, False])
def test_a_compiler_gets_a_model_as_one_graph(graphs, tmp_path):
    library = scaffolds.build(tmp_path, "acme_ipu", "ipu")
    source = f"""
import numpy as np
from framework_core.bridges import paddle as bridge
name = bridge.register({str(library)!r}, graphs={graphs})
import paddle
paddle.set_device("cpu")
nn, path = paddle.nn, {str(tmp_path / "model")!r}
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 4))
x = paddle.randn([3, 8])
paddle.jit.save(model, path, [paddle.static.InputSpec([None, 8])])
config = paddle.inference.Config(path + ".json", path + ".pdiparams")
config.enable_custom_device(name)
predictor = paddle.inference.create_predictor(config)
for _ in range(3):
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x.numpy())
    predictor.run()
    y = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
np.testing.assert_allclose(y, model(x).numpy(), atol=1e-5)
"""
    variables = {"DEVICE_SDK_LOG": "debug", "DEVICE_SDK_FALLBACK": "error"}
    log = python(source, env=variables, timeout=300).stderr
    compiled = re.findall(r"graph\((.*)\) was compiled", log)
    if graphs:
        assert compiled == ["matmul, add, tanh"]
    else:
        assert [x for x in compiled if "matmul" in x] == ["matmul"] * 3


@pytest.mark.heavy
def test_the_exit_is_clean_with_live_tensors_and_a_child_is_left_alone():
    source = f"""{REGISTER}
import os, paddle, device_sdk
x, stream, event = paddle.ones([512, 512]), paddle.device.Stream(), paddle.device.Event()
with paddle.device.stream_guard(stream):
    y = x @ x
event.record(stream)
assert "CUSTOM_DEVICE_ROOT" not in os.environ
try:
    bridge.register("opencl_gpu")
except device_sdk.UnsupportedError as error:
    print(error)
"""
    done = python(source)
    assert "custom_cpu is registered with Paddle" in done.stdout
    assert "Error" not in done.stderr


@pytest.mark.heavy
def test_an_executors_own_thread_never_enters_a_python_plugin():
    """Paddle joins that thread while it holds the GIL."""
    source = """
import gc, threading, numpy as np
from support.spy import Spy
from device_sdk.runtime.discovery import registry
from framework_core.bridges import paddle as bridge
threads = set()
def note(slot, arguments, proceed):
    threads.add(threading.current_thread().name)
    return proceed()
spy = Spy(registry.find("custom_cpu").require().table_address, hook=note)
name = bridge.register(spy.create().device())
import paddle
paddle.enable_static()
for _ in range(20):
    with paddle.static.program_guard(program := paddle.static.Program()):
        y = paddle.static.data("x", [4], "float32")
        for _ in range(10):
            y = y + y
    executor = paddle.static.Executor(paddle.CustomPlace(name, 0))
    (result,) = executor.run(program, {"x": np.ones(4, "float32")}, [y])
    del executor
    gc.collect(0)
print(result.tolist(), threads - {"device-sdk compiler"} == {"MainThread"})
"""
    done = python(source, env={"PYTHONPATH": CHECKS.parents[3]}, timeout=300)
    assert done.stdout == f"{[1024.0] * 4} True\n"


@pytest.mark.heavy
def test_each_card_of_a_plugin_is_a_device(tmp_path):
    source = """
import sys
from framework_core.bridges import paddle as bridge
name = bridge.register(sys.argv[1])
import paddle
x = paddle.to_tensor([1.0, 2.0], place=f"{name}:1") * 2
y = x.to(f"{name}:0") + 1
print(x.place, y.place, y.tolist())
"""
    output = python(source, scaffolds.build(tmp_path, "acme_mlu", "mlu")).stdout
    assert output == "Place(acme_mlu:1) Place(acme_mlu:0) [3.0, 5.0]\n"


@pytest.mark.heavy
@pytest.mark.parametrize(("selected", "default"), [("", 1), ("3", 3)][: 1 if SAMPLED else 2])
def test_a_broken_card_fails_only_when_it_is_used(selected, default):
    source = """
from framework_core.bridges import paddle as bridge
bridge.register("ram")
import paddle
paddle.seed(1)
print(paddle.get_device(), (paddle.ones([1]) * 2).tolist())
for index in (0, 2, 2, 3):
    try:
        print((paddle.to_tensor([1.0], place=f"ram:{index}") * 2).place)
    except RuntimeError as error:
        print(f"card {index} is on fire" in str(error))
"""
    variables = {
        "BROKEN": "02",
        "DEVICE_SDK_PLUGINS": ROOT / "tests" / "runtime" / "broken_devices.py",
        "DEVICE_SDK_FALLBACK": "allow",
        "PYTHONPATH": ROOT / "examples",
    } | ({"FLAGS_selected_rams": selected} if selected else {})
    output = python(source, env=variables).stdout
    assert output == f"ram:{default} [2.0]\nTrue\nTrue\nTrue\nPlace(ram:3)\n"


@pytest.mark.heavy
def test_registering_changes_no_flag_and_nothing_on_the_cpu():
    source = """
import os, paddle
paddle.set_device("cpu")
paddle.seed(1)
flags = paddle.base.core.globals()
print(sorted((key, str(flags[key])) for key in flags.keys()))
print(sorted(item for item in os.environ.items() if item[0].startswith("FLAGS_")))
layer = paddle.nn.TransformerEncoderLayer(8, 2, 16)
samples = paddle.io.TensorDataset([paddle.rand([4, 3, 8]).numpy()])  # a tensor crashes a worker
for (x,) in paddle.io.DataLoader(samples, batch_size=2, num_workers=1):
    with paddle.profiler.Profiler(on_trace_ready=lambda _: None):
        layer(x).square().sum().backward()
    print(x.place, layer.linear1.weight.grad.tolist())
"""
    flags = {"FLAGS_use_system_allocator": "0", "FLAGS_allocator_strategy": "naive_best_fit"}
    on_device = "assert (paddle.to_tensor([2.0], place='custom_cpu') * 2).tolist() == [4]"
    expected = python(source, env=flags).stdout
    assert python(REGISTER + source + on_device, env=flags).stdout == expected


@pytest.mark.heavy
def test_a_program_of_the_old_ir_follows_the_cpu():
    source = f"""{REGISTER}
import numpy as np, paddle
paddle.enable_static()
x = paddle.static.data("x", [2, 1, 3])
x.stop_gradient = False
ys = [x.squeeze(1), x.unsqueeze([0, -1]), x.reshape([3, 2]), x.flatten(), x.transpose([2, 0, 1])]
fetched = paddle.static.gradients([y * y for y in ys], x)
values = np.arange(6, dtype="float32").reshape(2, 1, 3)
executor = paddle.static.Executor(paddle.CustomPlace("custom_cpu", 0))
(got,) = executor.run(None, {{"x": values}}, fetched)
np.testing.assert_array_equal(got, values * 10, strict=True)
try:
    executor.run(None, {{"x": values * np.nan}}, fetched)
except RuntimeError as error:
    print(error)
"""
    flags = {"FLAGS_enable_pir_api": "0", "FLAGS_check_nan_inf": "1"}
    assert "num_nan=6" in python(source, env=flags).stdout


@pytest.mark.heavy
def test_ctrl_c_is_a_keyboard_interrupt_in_any_call_and_ends_a_busy_process():
    source = f"""{REGISTER}
import os, signal, threading, paddle
signal.signal(signal.SIGINT, signal.default_int_handler)
def press():
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
def spin():
    while True:
        paddle.ones([2]).exp()
def interrupt(call):
    try:
        press(), call()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
interrupt(spin)
a = paddle.full([4096, 4096], 1 / 4096)
for _ in range(900):  # many minutes of work
    b = a @ a
last = b[0, 0]
interrupt(paddle.device.synchronize)
interrupt(last.numpy)
press(), last.item()
"""
    assert python(source, status=-signal.SIGINT, timeout=100).stdout == "interrupted\n" * 3


@pytest.mark.heavy
def test_the_pages_examples_run():
    output = python(manual.program("paddle.md")).stdout
    assert output.startswith("custom_cpu:0\n")
    assert "paddle.lgamma" in output


@pytest.mark.parametrize(
    ("before", "variables", "message"),
    [
        ("import sys; sys.modules['paddle'] = sys", {}, "Call register before `import paddle`"),
        ("", {"VERSION": "2.6.2"}, "tested with paddlepaddle 3.3, and this is paddlepaddle 2.6.2"),
        ("", {"CXX": "absent++"}, "needs a C++ compiler, but CXX names absent++"),
    ],
)
def test_what_stands_in_the_way_of_registering_is_explained(tmp_path, before, variables, message):
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle" / "__init__.py").touch()
    (tmp_path / "paddlepaddle-0.dist-info").mkdir()
    metadata = f"Name: paddlepaddle\nVersion: {variables.get('VERSION', '3.3.1')}\n"
    (tmp_path / "paddlepaddle-0.dist-info" / "METADATA").write_text(metadata)
    variables = {**variables, "PYTHONPATH": tmp_path, "DEVICE_SDK_CACHE_DIR": tmp_path}
    assert message in python(f"{before}\n{REGISTER}", env=variables, status=1).stderr


def test_a_kernel_whose_arguments_have_changed_is_refused():
    with pytest.raises(UnsupportedError, match="kernel scale has 5 arguments, and the bridge's 4"):
        list(kernels.entries([("scale", "float32", 5, 0)]))
