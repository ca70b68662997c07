"""The ways to launch a test: once, or as part of a history that a kernel's state could spoil."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from device_sdk import layout as views
from device_sdk._native import Array
from device_sdk.compiler.steps import Plan
from device_sdk.conformance.harness import layouts, stall, workspaces
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.kernel_tests import Failure, KernelTest
from device_sdk.conformance.harness.result import CaseUnsupported
from device_sdk.errors import OutOfRangeError
from device_sdk.runtime import transfer
from device_sdk.runtime.guard_bytes import Guarded
from device_sdk.verify.compare import NumericProfile


def profile_of(context: Context, test: KernelTest) -> NumericProfile:
    return context.profile(test.op, test.params.dtype)


def run_once(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    with workspaces.lent(plan, test.device, test.poison) as lent:
        plan.program.run(test.device, *test.arguments())
    if damage := next(filter(None, (workspace.damage() for workspace in lent)), ""):
        return Failure(f"it {damage}", fault="it needs a larger workspace than it asks for")
    return test.judge(profile_of(context, test))


def _again(context: Context, test: KernelTest, plan: Plan, history: str) -> Failure | None:
    for memory in test.outputs:
        memory.restore()
    failure = run_once(context, test, plan)
    return failure and failure.after(history)


def _repeated(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """An executable must not remember the handles, offsets or scalars of an earlier launch."""
    earlier = test.sibling(0)
    earlier.upload()
    plan.program.run(test.device, *earlier.arguments())
    return run_once(context, test, plan)


def _stalled(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """The operands arrive behind other work, on a second stream, so an early kernel reads zeros.

    A second launch follows at once, and overwrites whatever the first failed to copy.
    """
    later = test.sibling(0)
    later.upload()
    test.device.synchronize()

    def queue() -> None:
        for memory in test.memories:
            memory.restore()
        for each in (test, later):
            plan.program.run(test.device, *each.arguments())

    for memory in test.memories:
        memory.wipe()
    test.device.synchronize()
    with test.device.create_stream() as stream:
        stall.behind_copies(context, stream, queue)
        return test.judge(profile_of(context, test))


def _concurrent(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """Threads launch one executable on streams of their own."""

    def work(own: KernelTest) -> Failure | None:
        with test.device.create_stream():
            own.upload()
            arguments = own.arguments()
            for _ in range(6):
                plan.program.run(test.device, *arguments)
            return own.judge(profile_of(context, test))

    with ThreadPoolExecutor(2) as threads:
        failures = list(threads.map(work, [test, test.sibling(0)]))
    return next(filter(None, failures), None)


def _bad_index(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    try:
        plan.program.run(test.device, *test.arguments())
        test.device.synchronize()
    except OutOfRangeError:
        for memory in test.memories:
            memory.array._salvage()
        return test.damage()[1]
    return Failure("an index out of range was not reported as DSDK_INDEX_ERROR")


def _recovering(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """Good and bad indices take turns. Neither a verdict nor a part of a result may stay."""
    for number in range(2):
        if failure := _again(context, test, plan, "good indices, as after bad ones"):
            return failure
        bad = test.sibling(number, mode="bad_index")
        bad.upload()
        if failure := _bad_index(context, bad, plan):
            return failure.after("a bad index, after good ones")
    return _again(context, test, plan, "good indices after bad ones")


def _rewritten(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """One operand at a time gets new contents in the same memory: all of it, or one element."""
    if failure := run_once(context, test, plan):
        return failure
    fresh = test.sibling(0)
    rng = np.random.default_rng(test.params.entropy)
    given = [i for i, x in enumerate(test.inputs) if x and test.inputs.count(x) == 1]
    tensors = [i for i in given if not test.op.inputs[i].indexes and test.operands[i].size > 2]
    steps = [(i, False) for i in tensors[:2][-1:]] + [(i, True) for i in given]
    for position, whole in steps:
        memory, values = test.inputs[position], fresh.operands[position]
        assert memory
        if not whole:
            place, values = rng.integers(1, values.size - 1), test.operands[position].copy()
            values.flat[place] = fresh.operands[position].flat[place]
        test.operands[position] = layouts.store(memory, values)
        if rng.random() < 0.5 or not memory.whole._copy_from(_uploaded(test, memory)):
            memory.restore()
        name = test.op.inputs[position].name
        history = f"new contents in {'' if whole else 'one element of '}{name}"
        if failure := _again(context, test, plan, history):
            return failure
    return None


def _uploaded(test: KernelTest, memory: Guarded) -> Array:
    return transfer.from_host(Array, test.device, memory.image)


def _turned(test: KernelTest) -> KernelTest | None:
    """The same memory, with a square constant seen as its transpose, as tied weights are."""
    for position in test.constants:
        memory = copy.copy(test.inputs[position])
        assert memory
        shape, rank = memory.layout.shape, len(memory.layout.shape)
        if rank > 1 and shape[-1] == shape[-2] and not test.op.inputs[position].indexes:
            memory.layout = views.permute(memory.layout, (*range(rank - 2), rank - 1, rank - 2))
            memory.array = memory.array._view(memory.layout)
            turned = copy.copy(test)
            turned.inputs, turned.operands = list(test.inputs), list(test.operands)
            turned.inputs[position], turned.operands[position] = memory, np.array(memory.values)
            return turned
    return None


def _constant(context: Context, test: KernelTest, plan: Plan) -> Failure | None:
    """What a kernel keeps of a constant is for that view of that allocation, while it lives."""
    if failure := run_once(context, test, plan):
        return failure
    mixed = test.sibling(0)
    for position in test.constants:
        mixed.inputs[position] = test.inputs[position]
        mixed.operands[position] = test.operands[position]
    mixed.upload()
    if failure := _again(context, mixed, plan, "the same constants beside other operands"):
        return failure
    if turned := _turned(test):
        with contextlib.suppress(CaseUnsupported):
            if failure := _again(context, turned, turned.plan(), "another view of a constant"):
                return failure
    for number in (1, 3, 5):
        test.device.synchronize()
        test.device.empty_cache()  # so that the plugin hands out what it has just had back
        pair = [test.sibling(number + i) for i in range(1 + (number == 1))]
        shared = [x for each in pair for i in test.constants if (x := each.inputs[i]) and x.offset]
        Guarded.upload_together(test.device, shared)
        for each in pair:
            each.upload()
        for each in pair:
            if failure := _again(context, each, plan, "other constants, as earlier ones are freed"):
                return failure
        del pair, shared, each
    return _again(context, test, plan, "the first constants again")


def _long_run(
    burst: int, widths: Sequence[int], context: Context, test: KernelTest, plan: Plan
) -> Failure | None:
    """Bursts of launches with no wait, each on a number of streams. Some are behind a stall.

    Every result is checked. One that has the bytes of a judged result needs no reference.
    """
    device, tests = test.device, [test, *map(test.sibling, range(3 if burst > 100 else 1))]
    known = []
    for each in tests:
        each.upload()
        if failure := run_once(context, each, plan):
            return failure
        known.append([transfer.read_span(x.whole).tobytes() for x in each.outputs])
    rng, count = np.random.default_rng(test.params.entropy), len(test.inputs)
    given = [each.arguments()[:count] for each in tests]
    outputs = [[copy.copy(x).upload(device) for x in test.outputs] for _ in range(burst)]
    arrays = [[x.array for x in own] for own in outputs]
    streams = [device.current_stream(), device.create_stream(), device.create_stream()]
    seconds = 0.0  # that a burst takes to queue
    for number, width in enumerate(widths):
        order = rng.integers(len(tests), size=burst).tolist()
        device.synchronize()
        if number % 2:  # the whole burst waits, and then its streams start together
            stall.hold_back(device, 2 * seconds if width == 1 else min(seconds, 0.004))
            for stream in streams[1:width]:
                stream.wait(streams[0])
        start = time.thread_time()
        for place, which in enumerate(order):
            with streams[place % width]:
                plan.program.run(device, *given[which], *arrays[place])
        seconds = time.thread_time() - start
        device.synchronize()
        for place, (which, own) in enumerate(zip(order, outputs, strict=True)):
            if [transfer.read_span(x.whole).tobytes() for x in own] != known[which]:
                suspect: KernelTest = copy.copy(tests[which])
                suspect.outputs = own
                if failure := suspect.judge(profile_of(context, test)):
                    launch = len(tests) + number * burst + place + 1
                    return failure.after(f"launch {launch} of the executable, on {width} stream(s)")
        for memory in (x for own in outputs for x in own if number + 1 < len(widths)):
            memory.restore()
    return next(filter(None, (each.damage()[1] for each in tests)), None)


MODES: dict[str, Callable[[Context, KernelTest, Plan], Failure | None]] = {
    "": run_once,
    "frozen": run_once,
    "repeated": _repeated,
    "stalled": _stalled,
    "concurrent": _concurrent,
    "bad_index": _bad_index,
    "recovering": _recovering,
    "rewritten": _rewritten,
    "constant": _constant,
    "short_run": functools.partial(_long_run, 8, (2, 2, 3, 2)),
    "long_run": functools.partial(_long_run, 275, (1, 1, 2, 3)),
    "longer_run": functools.partial(_long_run, 1100, (1, 1, 2, 3)),
}
