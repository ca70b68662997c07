import os

import numpy as np
import pytest

import device_sdk
import framework_core as fc


@pytest.mark.parametrize("key", ["devices", "threads", "memory_limit"])
@pytest.mark.parametrize("value", ["0", "-1", "", "two", "2x", " 2", "1.5", str(2**63), "9" * 30])
def test_a_bad_count_is_refused_with_its_range(create_plugin, key, value):
    with pytest.raises(device_sdk.InvalidArgumentError, match=f'{key} .* from 1 to .*"{value}"'):
        create_plugin(**{key: value})


@pytest.mark.parametrize(("key", "limit"), [("devices", 64), ("threads", 1024)])
def test_the_help_states_the_limit_that_is_enforced(create_plugin, key, limit):
    assert f"from 1 to {limit} " in create_plugin().option_specs[key].help
    with pytest.raises(device_sdk.InvalidArgumentError, match=f"from 1 to {limit},"):
        create_plugin(**{key: limit + 1})


def test_an_unknown_instruction_set_is_refused_with_the_choices(create_plugin):
    with pytest.raises(device_sdk.InvalidArgumentError, match='auto, avx2 or portable, not "neon"'):
        create_plugin(simd="neon")


def test_the_default_path_is_the_best_that_the_cpu_has(create_plugin, has_avx2):
    assert ("avx2" if has_avx2 else "portable") in create_plugin().describe(0).name


def test_two_instances_keep_their_own_options(create_plugin):
    first, second = create_plugin(simd="portable", threads=1), create_plugin(threads=5)
    assert first.describe(0).name == "CPU (portable, 1 thread)"
    assert second.describe(0).name.endswith(", 5 threads)")


def test_each_device_has_an_identity_that_other_instances_share(create_plugin):
    many = create_plugin(devices=64)
    assert len({many.describe(index).uuid for index in range(many.device_count)}) == 64
    assert create_plugin().describe(0).uuid == many.describe(0).uuid


def test_the_default_thread_count_follows_the_affinity_mask(create_plugin):
    allowed = os.sched_getaffinity(0)
    assert f", {len(allowed)} thread" in create_plugin().describe(0).name
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert create_plugin().describe(0).name.endswith(", 1 thread)")
    finally:
        os.sched_setaffinity(0, allowed)


def test_the_memory_limit_holds_for_each_device_apart(create_plugin):
    plugin = create_plugin(devices=2, memory_limit=3 << 20)
    first, second = plugin.device(0), plugin.device(1)
    values = np.ones(2 << 20, np.uint8)
    held = fc.asarray(values, device=first)
    assert first.memory_capacity() == (1 << 20, 3 << 20)
    with pytest.raises(device_sdk.OutOfMemoryError, match="memory_limit"):
        fc.asarray(values, device=first)
    assert fc.asarray(values, device=second).numpy().all()
    del held
    assert fc.asarray(values, device=first).numpy().all()
