"""Whatever code does with symbolic integers, it would do with any values that meet the guards."""

import copy
import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from device_sdk import InvalidArgumentError
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.symbolic import expressions
from device_sdk.symbolic.integers import Symbols, SymInt, common_factor, quotient, same
from device_sdk.symbolic.recipes import Recipe, substitute

FUNCTIONS = (
    *(operator.add, operator.sub, operator.mul) * 3,
    *(operator.floordiv, operator.mod) * 2,
    min,
    max,
    lambda a, b: a if a == b else abs(a) + 1,
    lambda a, b: a + 1 if a != b else b * 2,
    lambda a, b: -a if a > b else b,
    lambda a, b: a if b else 7,
    lambda a, b: int(a) + b,
    lambda a, b: a + 1 if a / 2 > b - 0.5 else b,
    lambda a, b: a + math.floor(abs(b) ** 0.5),
    lambda a, b: a + (b in {2, 3, 5}),
)
VALUES = st.tuples(*[st.integers(1, 6)] * 3)
STEPS = st.lists(st.tuples(st.sampled_from(FUNCTIONS), *[st.integers(0, 30)] * 2), max_size=7)
ALL = [(a, b, c) for a in range(1, 7) for b in range(1, 7) for c in (1, 2, 4, 5)]


def computed(steps, values):
    numbers = [*values, 0, 1, 2, -3, 4]
    for function, i, j in steps:
        try:
            numbers.append(function(numbers[i % len(numbers)], numbers[j % len(numbers)]))
        except ZeroDivisionError:
            numbers.append(99)
    return tuple(numbers)


def traced(function, examples):
    """The symbols, what the function gives for them, and that at other values or None."""
    symbols = Symbols()
    result = function([symbols.new(name, n) for name, n in zip("abc", examples, strict=True)])
    recipe = Recipe(symbols, 3)
    recipe.check_guards()
    return symbols, result, recipe.finish(result)


@settings(max_examples=150)
@given(STEPS, VALUES)
def test_results_hold_wherever_the_guards_do(steps, examples):
    *_, at = traced(lambda values: computed(steps, values), examples)
    assert at(examples) == computed(steps, examples)
    for values in ALL:
        assert at(values) in (None, computed(steps, values))


@settings(max_examples=50)
@given(STEPS, VALUES)
def test_the_abis_table_gives_the_same_values(steps, examples):
    symbols, numbers, at = traced(lambda values: computed(steps, values), examples)
    table = expressions.Expressions(symbols, numbers)
    positions = np.frombuffer(table.numbers(numbers), np.uint32)
    for values in filter(at, ALL):
        found = expressions.evaluate([values[x.position] for x in table.symbols], table.table)
        assert tuple(found[i] for i in positions) == computed(steps, values)


ENDS = st.sampled_from([None, 0, 1, 2, 5, -1, -2, -9, 2**63 - 1, "b", "-b"])
KEYS = st.one_of(
    st.tuples(ENDS, ENDS, st.sampled_from([None, 1, 2, 3, -1, -2])), st.integers(-2, 1)
)


@settings(max_examples=150)
@given(st.lists(KEYS, max_size=3), st.permutations(range(3)), st.booleans(), VALUES)
def test_a_symbolic_view_is_numpys_wherever_the_guards_hold(keys, order, flat, examples):
    def key(values):
        ends = {"b": values[1], "-b": -values[1]}
        return tuple(k if type(k) is int else slice(*(ends.get(x, x) for x in k)) for k in keys)

    def view(values):
        layout = views.permute(Layout(np.dtype(np.int32), (values[0] + 1, 2, values[2] + 1)), order)
        layout, offset = views.index(layout, key(values))
        merged = views.reshape(layout, (-1,)) if flat else None
        return merged or layout, offset

    *_, at = traced(view, examples)
    for values in (examples, *filter(at, ALL[::5])):
        whole = np.arange(2 * (values[0] + 1) * (values[2] + 1), dtype=np.int32)
        expected = whole.reshape(values[0] + 1, 2, -1).transpose(order)[key(values)]
        actual = views.host_view(whole, *at(values))
        assert actual.shape in (expected.shape, (expected.size,))
        assert actual.ravel().tolist() == expected.ravel().tolist()


def test_the_usual_arithmetic_of_shapes_leaves_no_guard():
    symbols = Symbols()
    b, past, new = (symbols.new(name, 12) for name in ("batch", "past", "new"))
    layout = Layout(np.dtype(np.float32), (b, past + new, 12 * 32))
    heads = views.permute(views.reshape(layout, (b, -1, 12, 32)), (0, 2, 1, 3))
    last, offset = views.index(heads, np.s_[:, :, past:])
    spread = views.broadcast_to(last, views.broadcast_shapes((b, 1, 1, 32), last.shape))
    assert repr((spread.shape, offset)) == "((batch, 12, new, 32), 1536*past)"
    assert not symbols.guards
    assert {(x.min, x.max) for x in symbols.symbols} == {(1, 2**62)}
    assert same(quotient(layout.size, past + new), 384 * b)
    assert quotient(past + 1, 2) is None
    assert common_factor(offset + 64) == 64


def test_an_equality_makes_two_extents_one():
    symbols = Symbols()
    past, new, total = map(symbols.new, ("past", "new", "total"), (5, 2, 7))
    before = [Layout(np.dtype(np.int8), (n,)) for n in (total, past + new)]
    assert before[0] != before[1]
    assert 3 * total == 3 * (past + new)
    assert before[0] == before[1]
    assert repr(total - new) == "past"


def test_a_comparison_with_a_number_becomes_a_bound():
    symbols = Symbols()
    n = symbols.new("n", 9)
    assert 4 <= 2 * n + 1 < 1026
    assert (symbols.symbols[0].min, symbols.symbols[0].max, symbols.guards) == (2, 512, {})


@pytest.mark.parametrize(
    "use",
    [
        lambda n: len(range(n)),
        lambda n: len([0] * n),
        lambda n: np.ones((n, 2)).shape[0],
        lambda n: int(np.prod((n, 1))),
        lambda n: math.sqrt(n) ** 2,
        lambda n: float(n / 1),
        lambda n: round(n * 1.01),
        lambda n: int(f"{n:d}"),
        lambda n: {9: 9}.get(n),
        lambda n: pickle.loads(pickle.dumps(n)),
        lambda n: n.bit_length() + 5,
        lambda n: (np.arange(12) < n).sum(),
    ],
)
def test_whatever_needs_a_number_pins_the_symbol(use):
    _, result, at = traced(lambda values: use(values[0]), (9, 2, 2))
    assert result == 9
    assert (at((9, 3, 3)), at((10, 2, 2))) == (9, None)


def test_floats_follow_the_symbols():
    def function(values):
        a, b, c = values
        return (1 / a, a / (b + c) - 0.5, -(b**-0.5), 2.0**c, abs(1.5 - a) * b)

    symbols, _, at = traced(function, (2, 3, 4))
    assert not symbols.guards
    assert [at(values) for values in ALL] == [function(values) for values in ALL]


def test_a_closed_symbol_is_its_example_except_in_a_recipe():
    symbols = Symbols()
    n = copy.deepcopy(symbols.new("n", 9) * 2)
    symbols.close()
    assert (type(n), type(n + 1), f"{n}", substitute((n,), symbols, [4])) == (
        SymInt,
        int,
        "18",
        (8,),
    )


def test_names_become_distinct_identifiers():
    symbols = Symbols()
    names = [repr(symbols.new(name, 2)) for name in ("past + new", "past___new", "1", "", "é")]
    assert len(set(names)) == 5
    assert all(name.isidentifier() and name.isascii() for name in names)
    with pytest.raises(InvalidArgumentError, match="n is 0, but must be from 1"):
        symbols.new("n", 0)
