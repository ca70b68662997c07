"""Attention's gradients, and attention with dropout, in memory that is linear in the length.

The weights [..., queries, keys] are never whole. They are computed for a block of queries at a
time, and the backward pass computes them again.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol

from device_sdk.host import Layout, Shape, dtypes, views
from device_sdk.host.ops import block_rows, default_scale, is_one_block
from framework_core.core.formula import sum_to, widened, zeros
from framework_core.core.tensor import Tensor
from framework_core.core.tensor import ops as o
from framework_core.lowering.random import check_probability, chosen, rescaled

#: A causal block skips the keys that none of its queries sees, in steps of this part of the length.
#: Finer steps would save little, and each size of block has its own plans and cached memory.
_CAUSAL_STEPS = 4
_ALL = slice(None)


class Dropout(NamedTuple):
    """The Philox key and first counter, as 0-d uint64 tensors, give the same draws each time."""

    probability: float
    key: Tensor
    counter: Tensor


class Generator(Protocol):
    def _reserve(self, blocks: int) -> tuple[int, int]: ...


class _Block(NamedTuple):
    rows: slice
    keys: slice
    shape: Shape  # of its weights
    counter: int  # how many Philox counters the blocks before it use


def _split(
    query: Shape, key: Shape, value: Shape, causal: bool, whole: bool
) -> tuple[Shape, list[_Block], int]:
    """The leading axes, the blocks, and how many Philox counters they use."""
    batch = views.broadcast_shapes(query[:-2], key[:-2], value[:-2])
    queries, keys = query[-2], key[-2]
    if whole or is_one_block(batch, queries, keys, query[-1]):
        return (
            batch,
            [_Block(_ALL, _ALL, (*batch, queries, keys), 0)],
            _counters(batch, queries * keys),
        )
    height = block_rows(batch, keys, query[-1])
    step = height * math.ceil(queries / (height * _CAUSAL_STEPS))
    blocks, counter = [], 0
    for start in range(0, queries, height):
        stop = min(start + height, queries)
        seen = min(math.ceil(stop / step) * step, keys) if causal else keys
        blocks.append(
            _Block(slice(start, stop), slice(seen), (*batch, stop - start, seen), counter)
        )
        counter += _counters(batch, (stop - start) * seen)
    return batch, blocks, counter


def _counters(batch: Shape, weights: int) -> int:
    return (math.prod(batch) * weights + 3) // 4


class Attention:
    """One call's operands. Half types are computed in float32, and the results stay in it.

    With `whole`, all the queries are one block.
    """

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        *,
        scale: float | None,
        causal: bool,
        whole: bool = False,
    ) -> None:
        self._query, self._key, self._value = map(widened, (query, key, value))
        self._mask = None if mask is None else mask[(None,) * max(2 - mask.ndim, 0)]
        self._scale = default_scale(query.shape[-1]) if scale is None else scale
        self._causal = causal
        self._batch, self._blocks, self._counters = _split(
            query.shape, key.shape, value.shape, causal, whole
        )

    def draw(self, probability: float, generator: Generator) -> Dropout:
        """Takes from the generator all that this call's dropout needs."""
        check_probability(probability)
        key, counter = (
            o.copy(x, shape=(), dtype=dtypes.uint64, device=self._query.device)
            for x in generator._reserve(self._counters)
        )
        return Dropout(probability, key, counter)

    def _weights(self, query: Tensor, key: Tensor) -> Iterator[tuple[_Block, Tensor]]:
        """Each block with its softmax. One of the two operands has been scaled."""
        last = self._blocks[-1].rows.start or 0
        if self._causal:  # every block's triangle is a window on this band
            rows, columns = (
                o.iota(length=n, dtype=dtypes.int32, device=query.device)
                for n in (self._blocks[0].shape[-2], last + key.shape[-2])
            )
            band = columns <= (rows + last if last else rows)[:, None]
        for block in reversed(self._blocks):
            scores = _window(query, block.rows) @ _window(key, block.keys).mT
            if self._mask is not None:
                scores = scores + _window(self._mask, block.rows, block.keys)
            if self._causal:
                shift, (height, width) = last - (block.rows.start or 0), block.shape[-2:]
                visible = band[:height, shift : shift + width] if last else band
                scores = o.where(visible, scores, -math.inf)
            scores = o.softmax(scores)
            yield block, scores

    def _dropping(self, block: _Block, dropout: Dropout | None) -> Callable[[Tensor], Any]:
        """What zeroes a block's dropped weights. It does not scale the others."""
        if dropout is None:
            return lambda x: x
        counter = dropout.counter + block.counter if block.counter else dropout.counter
        bits = o.random_bits(dropout.key, counter, length=math.prod(block.shape))
        dropped = chosen(bits._view(Layout(bits.dtype, block.shape)), dropout.probability)
        return lambda x: o.where(dropped, 0.0, x)

    def with_dropout(self, dropout: Dropout) -> Tensor:
        result = _Total((*self._batch, self._query.shape[-2], self._value.shape[-1]))
        # The gradients scale the query instead. Were the steps the same, a captured training step
        # would merge them, and so keep every block's weights from here to there.
        for block, weights in self._weights(self._query, self._key * self._scale):
            weights = self._dropping(block, dropout)(weights)
            result.add(weights @ _window(self._value, block.keys), block.rows)
        return rescaled(result.value, dropout.probability)  # which is smaller than the weights

    def gradients(
        self, g: Tensor, wanted: Collection[int], dropout: Dropout | None = None
    ) -> list[Any]:
        """Those of the query, key, value and mask, with None at a position that is not wanted."""
        query, key, value = self._query * self._scale, self._key, self._value
        g = rescaled(widened(g), dropout.probability) if dropout else widened(g)
        of_query, of_key, of_value, of_mask = totals = [
            _Total(x.shape) if x is not None and position in wanted else None
            for position, x in enumerate((query, key, value, self._mask))
        ]
        for block, weights in self._weights(query, key):
            drop, part = self._dropping(block, dropout), _window(g, block.rows)
            if of_value:
                of_value.add(drop(weights).mT @ part, block.keys)
            if of_query or of_key or of_mask:
                of_scores = drop(part @ _window(value, block.keys).mT)
                of_scores = of_scores - o.sum(of_scores * weights, axes=-1, keepdims=True)
                of_scores = of_scores * weights
                if of_query:
                    of_query.add(of_scores @ _window(key, block.keys) * self._scale, block.rows)
                if of_key:
                    of_key.add(of_scores.mT @ _window(query, block.rows), block.keys)
                if of_mask:
                    of_mask.add(of_scores, block.rows, block.keys)
                del of_scores
        return [total and total.value for total in totals]


def blind_queries(mask: Tensor) -> Tensor:
    """Those that see no key. Frameworks give 0 for them, and the catalogue gives NaN."""
    blind: Tensor = o.max(mask, axes=-1, keepdims=True) == -math.inf
    return blind


def _window(x: Tensor, rows: slice, columns: slice = _ALL) -> Tensor:
    """Part of the last two axes. An axis that is broadcast stays whole."""
    if rows is columns is _ALL:
        return x
    height, width = x.shape[-2:]
    return x[..., _ALL if height == 1 else rows, _ALL if width == 1 else columns]


class _Total:
    """A sum to which each block adds a window."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.value: Any = None

    def add(self, part: Tensor, rows: slice, columns: slice = _ALL) -> None:
        if self.value is None:
            height, width = self._shape[-2:]
            if height in (1, part.shape[-2]) and width in (1, part.shape[-1]):
                self.value = sum_to(part, self._shape)
                return
            self.value = zeros(self._shape, part)
        window = _window(self.value, rows, columns)
        o.add(window, sum_to(part, window.shape), out=window)
