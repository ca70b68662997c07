"""What quantising a model did to it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """Errors are root mean squares, over that of the float result: 0.01 is 1%, or 40 dB."""

    operator: str
    alone: float  # with float inputs, and only this layer quantised
    accumulated: float  # in the quantised model
    effect: float  # on the worst output, with only this layer quantised; on a few samples


@dataclass(frozen=True, kw_only=True)
class Report:
    """Measured on the calibration samples. Print it."""

    #: The quantised layers in order, by the names that `skip` takes.
    layers: dict[str, LayerReport]
    #: The error of each output of the model. It is NaN where the shapes differ.
    outputs: dict[str, float]
    skipped: tuple[str, ...]
    notes: tuple[str, ...]
    samples: int

    def __str__(self) -> str:
        width = max(map(len, ("layer", *self.layers)))
        lines = [f"{'layer':<{width}}  operator    alone  accumulated   effect"]
        lines += [
            f"{name:<{width}}  {x.operator:<8}  {x.alone:7.2%}  {x.accumulated:11.2%}  "
            f"{x.effect:7.2%}"
            for name, x in self.layers.items()
        ]
        worst = sorted(self.layers, key=lambda name: -self.layers[name].effect)[:3]
        lines += [
            "",
            f"Errors are relative to the float model, over {self.samples} samples.",
            *(f"Output {name}: {error:.2%}" for name, error in self.outputs.items()),
            f"Largest effects on the output, to skip first: {', '.join(worst)}",
            *([f"Skipped: {', '.join(self.skipped)}"] if self.skipped else []),
            *self.notes,
        ]
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class WeightReport:
    """From `quantize_weights`. Print it."""

    #: The root-mean-square error of each layer's weights, over that of the weights themselves.
    layers: dict[str, float]
    skipped: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        width = max(map(len, ("layer", *self.layers)))
        lines = [f"{'layer':<{width}}  weight error"]
        lines += [f"{name:<{width}}  {error:12.2%}" for name, error in self.layers.items()]
        skipped = [f"Skipped: {', '.join(self.skipped)}"] if self.skipped else []
        return "\n".join([*lines, *skipped, *self.notes])
