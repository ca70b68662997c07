"""Data parallelism. The scenarios that need several ranks are in replicas.py."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLED, python
from support.mpi import mpiexec

import framework_core as fc
from device_sdk import InvalidArgumentError
from framework_core.autograd import engine, graph
from framework_core.data import DataLoader
from framework_core.distributed.buckets import arrange

SCRIPT = Path(__file__).with_name("replicas.py")
BRIEF = ["unused_and_shared", "failing_pass", "unlike_models", "quantization_aware"]
BRIEF += ["captured_with_unused_parameters"]
SCENARIOS = [
    *("training", "overlap", "accumulation", "mixed_dtypes", "loss_scaling", "sub_group"),
    *("checkpoints", "changing_parameters", "captured", "captured_step", *BRIEF),
]


def passed(device, ranks, scenarios, folder):
    return mpiexec(ranks, SCRIPT, device, folder, *scenarios).stdout.split()


def test_two_ranks_average_their_gradients(tmp_path):
    assert passed("custom_cpu", 2, BRIEF, tmp_path) == BRIEF


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("device", "ranks"),
    [("custom_cpu", 3), ("opencl_gpu", 2)]
    + [("custom_cpu", 2), ("custom_cpu", 4), ("opencl_gpu", 3), ("opencl_gpu", 4)] * (not SAMPLED),
)
def test_training_follows_one_process_and_overlaps_communication(device, ranks, tmp_path):
    scenarios = SCENARIOS if ranks == 3 else [*SCENARIOS[:2], "captured_step"]
    assert passed(device, ranks, scenarios, tmp_path) == scenarios


def test_one_rank_needs_no_mpiexec_and_bad_arguments_are_named():
    python("""if True:
        import pytest
        import framework_core as fc
        from device_sdk import DTypeError, InvalidArgumentError
        from framework_core import distributed, nn

        distributed.init("custom_cpu")
        model = distributed.DataParallel(nn.Linear(2, 1))
        fc.to_static(lambda x: fc.sum(model(x)).backward())(fc.ones((3, 2)))
        model.average_gradients()
        assert model.module.bias.grad.tolist() == [3]
        for wrong in (model, fc.to_static(model), len):
            with pytest.raises(DTypeError, match="takes a module"):
                distributed.DataParallel(wrong)
        with pytest.raises(InvalidArgumentError, match="bucket_bytes"):
            distributed.DataParallel(model.module, bucket_bytes=0)
    """)


def leaf(count, dtype=fc.float32):
    x = fc.ones((count,), dtype=dtype)
    x.requires_grad = True
    return x


@given(
    st.lists(
        st.tuples(st.integers(0, 300), st.sampled_from([fc.float16, fc.float32])), max_size=12
    ),
    st.integers(1, 2000),
)
def test_buckets_hold_each_parameter_once_and_fill_in_turn(specs, limit):
    parameters = [leaf(*spec) for spec in specs]
    position = {x._tracker: i for i, x in enumerate(parameters)}
    buckets = arrange(parameters, limit)
    held = [[position[x] for x in bucket.slots] for bucket in buckets]
    assert sorted(i for each in held for i in each) == list(range(len(specs)))
    assert [max(each) for each in held] == sorted(max(each) for each in held)
    for bucket, each in zip(buckets, held, strict=True):
        end = 0
        for (layout, offset), i in zip(bucket.slots.values(), each, strict=True):
            assert (layout.shape, layout.dtype) == (parameters[i].shape, parameters[i].dtype)
            assert offset >= end
            assert offset % bucket.device.info.alignment == 0
            end = offset + parameters[i].numpy().nbytes
        assert end <= bucket.bytes
        assert end <= limit or len(each) == 1


@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 99), st.booleans()), min_size=1, max_size=8
    )
)
def test_no_gradient_changes_after_its_last_step(steps):
    values = [leaf(2) for _ in range(3)]
    for a, b, in_place in steps:
        values.append(y := values[a % len(values)] * 0.5)
        other = values[b % (len(values) - 1)]
        if in_place:
            y[1:] += other[:1]
        else:
            values[-1] = y + other
    edge = graph.Edge.of(values[-1], "test")
    last, taken = engine.last_steps(edge.target), {}

    def take(node, totals):
        taken.update({x: totals.pop(x) for x in last if last[x] > node.time and x not in taken})

    rest = engine.flow_back(
        [(edge, graph.Gradient(fc.ones_like(values[0]), False))], True, before=take
    )
    values[-1].backward(fc.ones_like(values[0]))
    assert not rest.keys() & taken.keys()
    found = {x: total.value.tolist() for x, total in (rest | taken).items()}
    assert found == {x._tracker: x.grad.tolist() for x in values[:3] if x.grad is not None}


def epoch(loader):
    return [batch.tolist() for batch in loader]


@given(st.integers(0, 30), st.integers(1, 4), st.integers(1, 4), st.booleans(), st.booleans())
def test_the_ranks_shares_make_up_one_processs_batches(count, size, ranks, shuffle, drop_last):
    settings = {"shuffle": shuffle, "seed": 3, "drop_last": drop_last}
    whole = epoch(DataLoader(range(count), size * ranks, **settings))
    loaders = [
        DataLoader(range(count), size, rank=rank, world_size=ranks, **settings)
        for rank in range(ranks)
    ]
    assert {len(loader) for loader in loaders} == {len(whole)}
    order = [sample for batch in whole for sample in batch] * ranks
    for batch, *shares in zip(whole, *map(epoch, loaders), strict=True):
        assert np.array(shares).T.ravel().tolist() == batch + order[: -len(batch) % ranks]


def test_a_shared_loader_resumes_under_another_number_of_ranks():
    first = DataLoader(range(18), 3, rank=1, world_size=2)
    assert next(iter(first)).tolist() == [1, 3, 5]
    second = DataLoader(range(18), 2, rank=2, world_size=3)
    second.load_state_dict(first.state_dict())
    assert epoch(second) == [[8, 11], [14, 17]]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"rank": -1}, "rank must be"),
        ({"world_size": 0}, "world_size must be"),
        ({"world_size": 2, "shuffle": True}, "need a seed"),
    ],
)
def test_a_share_that_cannot_be_is_refused(settings, words):
    with pytest.raises(InvalidArgumentError, match=words):
        DataLoader(range(4), **settings)
