"""A plugin with ten simulated devices, whose compiler gives binaries and notes what it does."""

import functools
import os

from support import interpreter

from device_sdk.plugin import DeviceInfo, DeviceType, Executable, Kernel, Option, Plugin


def note(event):
    if path := os.environ.get("SIMULATED_LOG"):
        with open(path, "a") as log:  # noqa: PTH123
            print(event, file=log)


class Storing(interpreter.Interpreter):
    def compile(self, device, graph, compilation):
        note("compile")
        compilation.store(b"binary")
        return super().compile(device, graph, compilation)

    def load(self, device, graph, binary):
        assert binary == b"binary"
        note("load")
        return Executable(functools.partial(self.launch, graph))


class Symbolic(interpreter.SymbolicInterpreter):
    def compile(self, device, graph, compilation):
        note("compile")
        compilation.store(b"binary")
        return super().compile(device, graph, compilation)

    def load(self, device, graph, binary):
        note("load")
        return super().compile(device, graph, None)


class plugin(Plugin):
    name, version, device_class = "simulated", "1", interpreter.Memory
    options = (
        Option("lacks", "the ops that the compiler declines"),
        Option("symbolic", "1 to compile once for all extents"),
        Option("pads", "1 for a kernel that copies, with which the host pads to buckets"),
    )

    def discover(self, config):
        lacks = {f"dsdk.{name}" for name in config.options.get("lacks", "").split()}
        kind = Symbolic if config.options.get("symbolic") == "1" else Storing
        self.compiler = kind(lambda call: None if call.op in lacks else 0)
        if config.options.get("pads") == "1":
            self.kernels = [Kernel("dsdk.copy", interpreter.prepare, accepts=interpreter.ANYTHING)]
            self.compiler = kind(inner_copies=True)
        driver = os.environ.get("SIMULATED_DRIVER", "1")
        return [DeviceInfo("NumPy", type=DeviceType.SIMULATED, driver_version=driver)] * 10
