"""A plugin around OpenVINO. It is tested on OpenVINO's CPU device, and has met no NPU."""

from device_sdk import PluginLoadError
from device_sdk.plugin import DeviceInfo, DeviceType, Option
from device_sdk.plugin.onnx import OnnxPlugin

PROFILE = {"has_float64": False, "narrows_int64": True, "flushes_subnormals": True}
NAN = "max min argmax argmin max_pool2d maximum minimum clip relu softmax log_softmax"
DROPS = {"drops_nan": NAN.split(), "drops_infinity": ("max", "min", "max_pool2d", "gelu", "pow")}


class OpenVINOPlugin(OnnxPlugin):
    name = "openvino"
    version = "0.1.0"
    options = (Option("device", "OpenVINO's device, such as GPU or NPU; CPU by default"),)

    def discover(self, config):
        from .compiler import OpenVINOCompiler, ov

        core, target = ov.Core(), config.options.get("device", "CPU")
        try:
            name = core.get_property(target, "FULL_DEVICE_NAME")
        except RuntimeError as error:
            raise PluginLoadError(f"OpenVINO has {core.available_devices}, no {target}") from error
        self.compiler = OpenVINOCompiler(core, target)
        kind = DeviceType.__members__.get(target.partition(".")[0], DeviceType.ACCELERATOR)
        return [DeviceInfo(name, type=kind, driver_version=ov.get_version(), **PROFILE, **DROPS)]
