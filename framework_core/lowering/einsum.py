"""Einsum contracts from left to right, with one batched matrix product for each operand."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from device_sdk.host import Layout, Shape, views
from framework_core.array_api.creation import zeros
from framework_core.array_api.manipulation import broadcast_to, permute_dims, reshape
from framework_core.core.formula import sum_to
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"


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
        return reshape(permute_dims(self.x, order), shape)


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    require(hidden >= 0 if dots else hidden == 0, f"the term {term!r} does not fit {rank} axes")
    return [*before, *map(str, range(-hidden, 0)), *after]


def _diagonal(x: Tensor, labels: list[str], extents: dict[str, int]) -> _Factor:
    """Broadcast to the labels' extents, with one axis for a label that is repeated."""
    x = broadcast_to(x, [extents[label] for label in labels])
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
    return _Factor(reshape(y, [extents[label] for label in labels]), labels)


class Equation:
    """An equation for operands of these shapes."""

    def __init__(self, text: str, shapes: Sequence[Shape]) -> None:
        text = text.replace(" ", "")
        require(re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text), "the equation is malformed")
        left, arrow, right = text.partition("->")
        require(left.count(",") + 1 == len(shapes), "the equation needs one term for each input")
        self._terms = [_labels(t, len(s)) for t, s in zip(left.split(","), shapes, strict=True)]
        self._shapes, extents = shapes, dict[str, int]()
        for labels, shape in zip(self._terms, shapes, strict=True):
            for label, n in zip(labels, shape, strict=True):
                (extents[label],) = views.broadcast_shapes((extents.get(label, 1),), (n,))
        if not arrow:
            right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
        hidden = sum(not label.isalpha() for label in extents) if "..." in right else 0
        result = _labels(right, len(right.replace("...", "")) + hidden)
        require(len(extents.keys() & result) == len(result), "an output label is new or repeated")
        self._extents, self._result = extents, result

    @property
    def rounds_twice(self) -> bool:
        """Whether it takes several steps, between which a half type would be rounded."""
        sets = [set(labels) for labels in self._terms]
        return len(sets) > 2 or (len(sets) == 2 and bool((sets[0] ^ sets[1]) - set(self._result)))

    def _product(
        self, operands: Sequence[Tensor], terms: Sequence[list[str]], kept: Sequence[str]
    ) -> Tensor:
        """With an axis for each of the labels `kept`, which is 1 long if no operand has it."""
        extents = self._extents
        product, *others = (_diagonal(x, t, extents) for x, t in zip(operands, terms, strict=True))
        for i, factor in enumerate(others, 2):
            product = _contracted(product, factor, set(kept).union(*terms[i:]), extents)
        groups = ([label] if label in product.labels else [] for label in kept)
        return product.keeping(set(kept)).arranged(extents, *groups)

    def evaluate(self, operands: Sequence[Tensor]) -> Tensor:
        return self._product(operands, self._terms, self._result)

    def gradient(self, g: Tensor, operands: Sequence[Tensor], which: int) -> Tensor:
        """That of one operand, whose own values are not read."""
        others = [i for i in range(len(operands)) if i != which]
        terms = [self._result, *(self._terms[i] for i in others)]
        labels, shape = self._terms[which], self._shapes[which]
        own = dict(zip(labels, shape, strict=True))
        found = self._product([g, *(operands[i] for i in others)], terms, list(own))
        spread = broadcast_to(found, [self._extents[label] for label in own])
        found = sum_to(spread, tuple(own.values()))
        if len(own) == len(labels):
            return found
        result = zeros(shape, dtype=g.dtype, device=g.device)
        _diagonal(result, labels, own).x[...] = found
        return result
