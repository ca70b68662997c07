"""Which axes of an op's operands and of its result go together, as in Einstein's notation.

Axes with one label can be split alike, and the op then run on each part. An axis labelled None is
never split. Splitting a label that the result lacks gives terms, whose sum is the result; a
reduction names its own way to `combine` them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

Axes: TypeAlias = Sequence[int | str | None]


class Labels(NamedTuple):
    """An operand's labels end at its last axis, as in broadcasting; further ones are ignored."""

    operands: Sequence[Axes]
    result: Axes
    added: Sequence[int] = ()  # operands that are added to a split sum, so to one term only


#: From the ranks of the caller's operands and of the result, and the caller's keywords.
Labeler: TypeAlias = Callable[..., Labels]


def einsum(
    text: str, added: Sequence[int] = (), whole: Callable[..., str] = lambda **_: ""
) -> Labeler:
    """Labels such as "*k kn -> *n". "." is never split, and "*" is the result's other axes.

    `whole(**keywords)` gives the letters that a call cannot split either.
    """
    *operands, _, result = text.split()

    def labeler(ranks: Sequence[int], rank: int, **keywords: Any) -> Labels:
        meanings: dict[str, Axes] = {letter: [None] for letter in "." + whole(**keywords)}
        meanings["*"] = range(rank - len(result) + 1)
        *given, made = (
            [label for letter in word for label in meanings.get(letter, letter)]
            for word in (*operands, result)
        )
        return Labels(given, made, added)

    return labeler


def all_but(rank: int, axis: int, label: str | None = None) -> Axes:
    return [label if a == axis % rank else a for a in range(rank)]


def along_axis(ranks: Sequence[int], rank: int, axis: int = -1) -> Labels:
    """For an op that keeps the rank, and needs all of one axis."""
    return Labels([all_but(rank, axis)] * len(ranks), all_but(rank, axis))
