"""Matrix products and Einsum."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import framework_core as fc
from device_sdk.host import Layout, dtypes
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.onnx.context import Context, Lowering

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"


def _matmul(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    return op.matmul(a, b)


def _gemm(ctx: Context, a: Tensor, b: Tensor, c: Tensor | None = None) -> Any:
    require(b.ndim == 2, "B must be a matrix")
    a, b = a.mT if ctx["transA"] and a.ndim > 1 else a, b.mT if ctx["transB"] else b
    alpha, beta = ctx["alpha"], ctx["beta"]
    dtype, c = a.dtype, None if beta == 0 else c
    is_bias = c is not None and c.shape in (b.shape[1:], (1, b.shape[1]))
    if alpha != 1 or (c is not None and (beta != 1 or not is_bias)):
        # In a half type the product might overflow before it is scaled, or before C is added.
        a, b, c = widened(a), widened(b), None if c is None else widened(c)
    c = c if c is None or beta == 1 else c * beta
    if c is not None and is_bias and alpha == 1 and dtype in dtypes.FLOATS:
        return ctx.cast(op.linear(a, b, fc.reshape(c, c.size)), dtype)
    y = a @ b if alpha == 1 else a @ b * alpha
    return ctx.cast(y if c is None else y + fc.broadcast_to(c, y.shape), dtype)


class _Factor(NamedTuple):
    """A tensor with a label for each axis. The axes under an ellipsis are "-1", "-2" and so on."""

    x: Tensor
    labels: list[str]

    def keeping(self, needed: set[str]) -> "_Factor":
        """Summed over all other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Factor(op.sum(self.x, axes=axes), kept) if axes else self

    def arranged(self, extents: dict[str, int], *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        shape = [math.prod(extents[label] for label in group) for group in groups]
        return fc.reshape(fc.permute_dims(self.x, order), shape)


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    require(hidden >= 0 if dots else hidden == 0, f"the term {term!r} does not fit {rank} axes")
    return [*before, *map(str, range(-hidden, 0)), *after]


def _diagonal(x: Tensor, labels: list[str], extents: dict[str, int]) -> _Factor:
    """Broadcast to the labels' extents, with one axis for a label that is repeated."""
    x = fc.broadcast_to(x, [extents[label] for label in labels])
    strides = dict.fromkeys(labels, 0)
    for label, stride in zip(labels, x._layout.strides, strict=True):
        strides[label] += stride
    layout = Layout(x.dtype, tuple(extents[label] for label in strides), tuple(strides.values()))
    return _Factor(x._view(layout), list(strides))


def _contracted(a: _Factor, b: _Factor, needed: set[str], extents: dict[str, int]) -> _Factor:
    a, b = a.keeping(needed | set(b.labels)), b.keeping(needed | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([s for s in shared if (s in needed) == wanted] for wanted in (True, False))
    rows, columns = ([label for label in f.labels if label not in shared] for f in (a, b))
    y = a.arranged(extents, batch, rows, inner) @ b.arranged(extents, batch, inner, columns)
    labels = [*batch, *rows, *columns]
    return _Factor(fc.reshape(y, [extents[label] for label in labels]), labels)


def _einsum(ctx: Context, *inputs: Any) -> Any:
    """Contracts from left to right, with one batched matrix product for each operand."""
    equation = ctx["equation"].replace(" ", "")
    require(re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", equation), "the equation is malformed")
    left, arrow, right = equation.partition("->")
    require(left.count(",") + 1 == len(inputs), "the equation needs one term for each input")
    terms = [_labels(term, x.ndim) for term, x in zip(left.split(","), inputs, strict=True)]
    extents: dict[str, int] = {}
    for labels, x in zip(terms, inputs, strict=True):
        for label, n in zip(labels, x.shape, strict=True):
            (extents[label],) = fc.broadcast_shapes(extents.get(label, 1), n)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    hidden = sum(not label.isalpha() for label in extents) if "..." in right else 0
    result = _labels(right, len(right.replace("...", "")) + hidden)
    require(len(extents.keys() & result) == len(result), "an output label is new or repeated")
    dtype, sets = inputs[0].dtype, [set(labels) for labels in terms]
    if len(inputs) > 2 or (len(inputs) == 2 and (sets[0] ^ sets[1]) - set(result)):  # several steps
        inputs = tuple(map(ctx.widened, inputs))
    factors = [_diagonal(ctx.tensor(x), t, extents) for x, t in zip(inputs, terms, strict=True)]
    product = factors[0]
    for i, factor in enumerate(factors[1:], 2):
        product = _contracted(product, factor, set(result).union(*terms[i:]), extents)
    y = product.keeping(set(result)).arranged(extents, *([label] for label in result))
    return ctx.cast(y, dtype)


LOWERINGS: dict[str, Lowering] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
