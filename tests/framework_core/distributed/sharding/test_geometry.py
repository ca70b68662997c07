"""Who holds what, for every rank at once, against arrays that name each element's owner."""

import itertools
import math

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from device_sdk import dtypes
from device_sdk import layout as views
from device_sdk._native import Layout
from device_sdk.ops import CATALOGUE
from framework_core.distributed import Partial, Replicate, Shard
from framework_core.distributed.sharding import geometry
from framework_core.distributed.sharding.placements import describe, resolve

MESHES = st.sampled_from([(2,), (3,), (2, 2), (3, 2), (2, 1, 2)])


@st.composite
def spreads(draw):
    mesh = draw(MESHES)
    shape = tuple(draw(st.lists(st.sampled_from([4, 6, 1, 2, 3, 7, 12]), min_size=1, max_size=3)))
    axes = st.integers(0, len(shape) - 1)
    placements = [draw(axes.map(Shard) | st.sampled_from([Replicate(), Partial()])) for _ in mesh]
    return mesh, shape, resolve(placements, shape, mesh)


def held(values, spread, position):
    for axis, extent in enumerate(values.shape):
        own = np.ones(extent, bool)
        for dim, split in geometry.splits(spread):
            if split.axis == axis:
                low, high = split.bounds[position[dim] :][:2]
                within = np.arange(extent) % split.bounds[-1]
                own &= (low <= within) & (within < high)
        values = values.compress(own, axis)
    return values


def draw_view(data, shape):
    layout, offset = Layout(dtypes.int64, shape), 0
    for _ in range(data.draw(st.integers(1, 2))):
        divisors = [n for n in range(1, layout.size + 1) if layout.size % n == 0]
        first = data.draw(st.sampled_from([None, *divisors]))
        layout = (first and views.reshape(layout, (first, -1))) or layout
        layout = views.permute(layout, data.draw(st.permutations(range(len(layout.shape)))))
        key = tuple(data.draw(st.just(slice(None)) | st.slices(n)) for n in layout.shape)
        layout, shift = views.index(layout, key)
        offset += shift
        assume(layout.size)
    return layout, offset


def check_view(mesh, shape, spread, view, offset):
    memory = np.arange(math.prod(shape)).reshape(shape)
    cuts = geometry.flattened(spread, Layout(memory.dtype, shape).strides)
    seen = geometry.seen_through(cuts, view, offset // 8)
    kept = tuple(new if new is geometry.WHOLE else old for old, new in zip(cuts, seen, strict=True))
    for position in np.ndindex(mesh):
        layout, start = geometry.local_view(kept, view, offset // 8, position)
        actual = views.host_view(held(memory.reshape(-1), kept, position), layout, start * 8)
        expected = held(views.host_view(memory, view, offset), seen, position)
        assert np.array_equal(actual, expected), (view, offset, position)


@given(spreads(), st.data())
def test_a_ranks_view_of_its_memory_holds_its_part_of_the_view(case, data):
    check_view(*case, *draw_view(data, case[1]))


def test_every_small_strided_view_holds_the_right_part():
    spread = resolve([Shard(1), Shard(0)], (3, 4), (2, 2))
    for shape, strides, start in itertools.product(
        itertools.product((2, 3), (2, 4)), itertools.product((-1, 1, 2, 4), repeat=2), range(12)
    ):
        view = Layout(dtypes.int64, shape, strides)
        if -view.low <= start * 8 <= 96 - view.high:
            check_view((2, 2), (3, 4), spread, view, start * 8)


@given(spreads())
def test_the_shards_cover_a_tensor_and_its_placements_say_how(case):
    mesh, shape, spread = case
    values = np.arange(math.prod(shape)).reshape(shape)
    parts = {position: held(values, spread, position) for position in np.ndindex(mesh)}
    assert all(x.shape == geometry.local_shape(shape, spread, at) for at, x in parts.items())
    copies = math.prod(mesh) // math.prod(mesh[dim] for dim, _ in geometry.splits(spread))
    assert set(np.bincount(np.concatenate([x.reshape(-1) for x in parts.values()]))) == {copies}
    assert resolve(describe(spread, shape, mesh), shape, mesh) == spread


def test_an_axis_sharded_twice_is_divided_by_the_first_mesh_axis_first():
    spread = resolve([Shard(0), Shard(0)], (12,), (2, 3))
    parts = [held(np.arange(12), spread, position) for position in np.ndindex(2, 3)]
    np.testing.assert_array_equal(parts, np.arange(12).reshape(6, 2))


def test_an_empty_tensor_can_be_sharded_twice_on_any_axis():
    for axis, expected in enumerate([(0, 8), (0, 2)]):
        spread = resolve([Shard(axis)] * 2, (0, 8), (2, 2))
        assert geometry.nests(spread)
        assert geometry.local_shape((0, 8), spread, (1, 1)) == expected


def test_only_ops_that_need_everything_lack_labels():
    gathered = {name for name, op in CATALOGUE.items() if not (op.labels or op.elementwise)}
    assert gathered == {"iota", "random_bits", "nonzero", "dynamic_quantize"}
