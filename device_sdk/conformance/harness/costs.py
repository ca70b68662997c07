"""What it costs to test a call, so that a search can spend a fixed budget on any op.

The unit is one element of an operand, for which drawing, moving and judging take some 25 ns.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from device_sdk._native import Layout
from device_sdk.ops.definition import OpDef, Signature
from device_sdk.ops.evaluation import Types
from device_sdk.ops.values import Value

_OUTPUT = 3  # an element that is judged
_PRODUCT = 1 / 24  # a multiplication and an addition, on a slow device
_CUSTOM = 6  # its bound is worked out with intervals

Terms = dict[tuple[str, int], float]


class _Work(Types):
    """Follows decompositions to the end. What they hold, the reference holds too."""

    def __init__(self, custom: Mapping[str, OpDef]) -> None:
        super().__init__(custom)
        self.terms: Terms = {}
        self._seen: Counter[str] = Counter()

    def note(self, name: str, cost: float) -> None:
        self._seen[name] += 1
        self.terms[name, self._seen[name]] = cost

    def _apply(self, op: OpDef, signature: Signature, inputs: list[Value | None]) -> list[Value]:
        size = signature.outputs[0].size
        if op.name == "matmul" and inputs[0]:
            self.note("products", size * inputs[0].shape[-1] * _PRODUCT)
        if op.decomposition and not op.elementwise:
            op.decomposition(self, *inputs, **signature.attributes)
        elif op.name not in ("copy", "cast"):
            self.note(op.name, size / 2)
        return super()._apply(op, signature, inputs)


def terms_of(
    op: OpDef,
    operands: Sequence[Layout | None],
    keywords: Mapping[str, Any],
    custom: Mapping[str, OpDef],
) -> Terms:
    """The parts of a call's cost. Each is about a product of extents."""
    work = _Work(custom)
    results = work._call(op, [x and Value(x) for x in operands], keywords)
    for x in filter(None, operands):
        work.note("input", x.size)
    for result in results if isinstance(results, tuple) else (results,):
        work.note("output", _OUTPUT * math.prod(result.shape))
    return {key: cost * (_CUSTOM if op.kind == "custom" else 1) for key, cost in work.terms.items()}
