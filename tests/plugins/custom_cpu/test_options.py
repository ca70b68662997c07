import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, building, cpus, run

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
    with pytest.raises(device_sdk.InvalidArgumentError, match='avx2 or portable, not "neon"'):
        create_plugin(simd="neon")


def test_the_default_path_is_the_best_that_the_cpu_has(create_plugin):
    assert create_plugin().describe(0).name.startswith(f"CPU ({cpus.instruction_sets()[-1]},")


@pytest.mark.parametrize("name", cpus.FLAGS)
def test_an_instruction_set_is_used_if_the_cpu_has_it_and_else_refused(create_plugin, name):
    if name in (usable := cpus.instruction_sets()):
        assert create_plugin(simd=name).describe(0).name.startswith(f"CPU ({name},")
        return
    with pytest.raises(device_sdk.InvalidArgumentError, match=f"{name} needs .*={usable[-1]}$"):
        create_plugin(simd=name)


def test_two_instances_keep_their_own_options(create_plugin):
    first, second = create_plugin(simd="portable", threads=1), create_plugin(threads=5)
    assert first.describe(0).name == "CPU (portable, 1 thread)"
    assert second.describe(0).name.endswith(", 5 threads)")


def test_each_device_has_an_identity_that_other_instances_share(create_plugin):
    many = create_plugin(devices=64)
    assert len({many.describe(index).uuid for index in range(many.device_count)}) == 64
    assert create_plugin().describe(0).uuid == many.describe(0).uuid


def threads_in(name):
    return int(re.search(r"(\d+) thread", name)[1])


V1, V2 = "sys/fs/cgroup/cpu", "sys/fs/cgroup"
PERIOD = {f"{V1}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/", {f"{V2}/cpu.max": "max 100000"}, 64),
        ("0::/", {f"{V2}/cpu.max": "250000 100000"}, 3),
        ("0::/", {f"{V2}/cpu.max": "1000 100000"}, 1),
        ("0::/", {f"{V2}/cpu.max": "9900000 100000"}, 64),
        ("0::/a/b", {f"{V2}/a/cpu.max": "2000 1000", f"{V2}/a/b/cpu.max": "5000 1000"}, 2),
        ("0::/a/b", {f"{V2}/a/b/cpu.max": "5000 1000", f"{V2}/c/cpu.max": "1000 1000"}, 5),
        ("3:cpu,cpuacct:/docker/f00\n0::/", PERIOD | {f"{V1}/cpu.cfs_quota_us": "400000"}, 4),
        ("3:cpu,cpuacct:/", PERIOD | {f"{V1}/cpu.cfs_quota_us": "-1"}, 64),
        ("3:cpuset:/", PERIOD | {f"{V1}/cpu.cfs_quota_us": "400000"}, 64),
        (None, {}, 64),
    ],
)
def test_the_default_thread_count_follows_the_cgroups(count_cpus, tmp_path, groups, files, threads):
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert run(count_cpus, cwd=tmp_path, status=None).returncode == threads


@pytest.fixture(scope="module")
def count_cpus(tmp_path_factory):
    program = tmp_path_factory.mktemp("cpus") / "count_cpus"
    source = Path(__file__).with_name("count_cpus.c")
    building.build("cc", "-D_GNU_SOURCE", f"-I{ROOT}/plugins/custom_cpu", source, "-o", program)
    return program


def test_the_default_thread_count_follows_the_affinity_mask(create_plugin):
    allowed = os.sched_getaffinity(0)
    assert 1 <= threads_in(create_plugin().describe(0).name) <= len(allowed)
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
