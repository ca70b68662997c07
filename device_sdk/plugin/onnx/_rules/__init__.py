"""How each op of the catalogue is written in ONNX. The host decomposes those that are not here."""

from device_sdk.plugin.onnx._rules import axes, elementwise, layers, quantized
from device_sdk.plugin.onnx._rules.rule import Rule

RULES: dict[str, Rule] = {
    f"dsdk.{name}": rule
    for family in (elementwise, axes, layers, quantized)
    for name, rule in family.RULES.items()
}
