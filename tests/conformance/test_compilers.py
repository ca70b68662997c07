"""The suite passes an optimising compiler, catches each of its bugs, and shrinks what it finds."""

import pytest
from support import SAMPLED, optimizer, sample

from device_sdk import conformance

TARGET = optimizer.__file__
EVERYDAY = ("the key omits the wiring",)


def failure_with(bug):
    case = f"graph/{optimizer.BUGS[bug]}"
    (failure,) = conformance.check(TARGET, case=case, options={"bug": bug}).to_json()["failures"]
    return failure


def nodes_in(failure):
    """The ops of the graph that a failure lists."""
    lines = next(text for text in failure["details"] if " = input " in text).splitlines()
    calls = [line.split(" = ")[1] for line in lines if " = " in line and " = input " not in line]
    return [call.partition("(")[0] for call in calls]


@pytest.mark.heavy
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("seed", [1] if SAMPLED else range(10))
def test_a_sound_compiler_passes_whether_or_not_it_fuses(seed):
    options = {"fuses": "yes" if seed % 2 else "no"}
    report = conformance.check(TARGET, ops=["graph"], quick=SAMPLED, seed=seed, options=options)
    assert report.to_json()["failures"] == []
    assert report.passed >= 30


@pytest.mark.parametrize(
    "bug",
    [
        *EVERYDAY,
        *(pytest.param(bug, marks=pytest.mark.heavy) for bug in sample(optimizer.BUGS, 5)),
    ],
)
def test_the_bug_is_caught(bug):
    failure = failure_with(bug)
    assert (failure["fault"] == "a crash") == ("crashes" in bug), failure
    if bug.startswith("the key"):
        assert any("It follows a graph that differs in" in text for text in failure["details"])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("bug", "ops"),
    [
        ("quotients regrouped", ["divide", "divide"]),
        ("an epilogue overwrites an output", ["matmul", "add"]),
        ("it crashes on a product of products", ["matmul", "matmul"]),
    ],
)
def test_a_failure_among_hundreds_of_nodes_is_shrunk_to_those_that_matter(bug, ops):
    assert nodes_in(failure_with(bug)) == ops
