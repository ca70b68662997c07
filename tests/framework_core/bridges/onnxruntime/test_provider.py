"""ONNX Runtime keeps what is registered with it, so the checks run in processes of their own."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import ROOT, SAMPLED, building, manual, models, offline, python, run

from framework_core.bridges.onnxruntime import api

CHECKS = Path(__file__).with_name("registered")
SESSION = """
import atexit, sys, threading, numpy as np, onnxruntime as ort
from support import models
from framework_core.bridges import onnxruntime as bridge
feed = {"ids": np.ones((2, 3), np.int64)}
def new(): return bridge.session(models.tiny_encoder(), sys.argv[1])
"""


def check(*subjects, only="", **variables):
    files = [CHECKS / f"check_{subject}.py" for subject in subjects]
    variables["PYTHONPATH"] = f"{CHECKS}:{variables.get('PYTHONPATH', '')}".rstrip(":")
    command = sys.executable, "-P", "-m", "pytest", "-qs", "-p", "no:cacheprovider"
    print(run(*command, *files, "-k", only, env=variables, timeout=3000).stdout)


def test_what_people_do_with_a_session():
    check("sessions", "claiming", "caches", "contexts", only="not opencl_gpu")


@pytest.mark.heavy
def test_the_same_on_opencl():
    check("sessions", *["caches"] * (not SAMPLED), only="opencl_gpu")


@pytest.mark.heavy
def test_onnxs_node_tests():
    check("node_cases")


@pytest.mark.heavy
@pytest.mark.timeout(600 if SAMPLED else 3000)
def test_real_models():
    check("models")


@pytest.mark.heavy
@pytest.mark.timeout(600 if SAMPLED else 3000)
def test_real_clients(tmp_path):
    models.smollm("int4")  # while there is a network
    check("clients", **offline.variables(tmp_path))


@pytest.mark.heavy
def test_the_pages_examples_run(tmp_path):
    from PIL import Image, ImageDraw, ImageFont

    model = models.parsed("""(int64[batch, length] input_ids) => (float[batch, length] y) {
        x = Cast<to = 1>(input_ids) y = Softmax(x) }""")
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "ids.npy", np.arange(128)[None])
    (tmp_path / "smollm2").symlink_to(models.smollm("int4"))
    image = Image.new("RGB", (480, 160), "white")
    ImageDraw.Draw(image).text(
        (20, 20), "Write a backend once", "black", ImageFont.load_default(30)
    )
    image.save(tmp_path / "page.png")
    done = python(manual.program("onnxruntime.md"), cwd=tmp_path, env=offline.variables(tmp_path))
    assert "Tuesday, Wednesday" in done.stdout
    assert "Write a backend once" in done.stdout


def exits(source, device="custom_cpu"):
    return python(SESSION + source, device, env={"PYTHONPATH": ROOT / "tests"}, timeout=120)


@pytest.mark.parametrize(
    "device", ["custom_cpu", pytest.param("opencl_gpu", marks=pytest.mark.heavy)]
)
def test_python_exits_quietly_with_sessions_and_device_memory_alive(device):
    source = """
session = new()
value = ort.OrtValue.ortvalue_from_numpy(feed["ids"], *bridge.memory_of(sys.argv[1]))
session.cycle = ort.kept = session, value, session.io_binding()
atexit.register(lambda: print(session.run(None, feed)[0].shape))"""
    done = exits(source, device)
    assert (done.stdout, done.stderr) == ("(2, 3, 8)\n", "")


def test_a_run_that_comes_too_late_or_is_under_way_at_exit_gets_an_error():
    source = """
def serve():
    try:
        while session.run(None, feed):
            started.set()
    except Exception as error:
        print(error)
import device_sdk.host
atexit.register(lambda: (thread.join(), serve()))  # which runs after the provider has closed
session, started = new(), threading.Event()
(thread := threading.Thread(target=serve, daemon=True)).start()
started.wait()"""
    assert exits(source).stdout.count("the provider needs Python, which is exiting") == 2


def test_the_library_alone_says_that_it_needs_python():
    source = "import sys, onnxruntime as o; o.register_execution_provider_library('x', sys.argv[1])"
    assert "needs Python in the process" in python(source, api.LIBRARY, status=1).stderr


def test_a_runtime_without_our_version_of_the_api_is_refused(tmp_path):
    (tmp_path / "old.c").write_text("""
        #include <stdio.h>
        #include "api.h"
        OrtStatus *CreateEpFactories(const char *, const OrtApiBase *, const void *, void *, size_t,
                                     size_t *);
        static OrtStatus *status(OrtErrorCode code, const char *text) {
          puts(text);
          return (OrtStatus *)stdout;
        }
        static const OrtApi table = {.CreateStatus = status};
        static const OrtApi *get(uint32_t version) { return version <= 26 ? &table : NULL; }
        static const char *release(void) { return "1.26.0"; }
        int main(void) {
          size_t count = 1;
          OrtApiBase base = {get, release};
          return !CreateEpFactories("x", &base, NULL, NULL, 4, &count) + count;
        }""")
    building.build("cc", f"-I{api.HEADERS[0].parent}", "old.c", api.LIBRARY, cwd=tmp_path)
    assert "ONNX Runtime 1.26.0 has no version of the C API" in run(tmp_path / "a.out").stdout
