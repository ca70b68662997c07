"""A worker process: the only place where the plugin under test is loaded.

It reads lines of JSON from one pipe: its settings, then lists of tasks. It answers each task with
a line on another, so that what the plugin prints cannot get in the way.
"""

import dataclasses
import gc
import json
import os
import resource
import signal
import sys
import time
from typing import Any

from device_sdk.conformance import cases, config
from device_sdk.conformance.cases import abi, kernels, model, replay, searches, shrinking
from device_sdk.conformance.harness import ranks
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.kernel_tests import KernelTest
from device_sdk.conformance.harness.process import die_with
from device_sdk.conformance.harness.registry import CASES
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported, Result
from device_sdk.errors import Error
from device_sdk.ops import CATALOGUE
from device_sdk.runtime import loaded_files
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.fallback import fallback
from device_sdk.verify import replay_file


def _describe(context: Context) -> dict[str, Any]:
    """Opens the device, and says what the report should of it."""
    device = context.device
    plugin = device._plugin
    custom = context.custom_ops
    known = {(op.qualified_name, op.version) for op in (*CATALOGUE.values(), *custom.values())}
    return {
        "plugin": {
            "name": plugin.name,
            "version": plugin.version,
            "abi": "{}.{}".format(*plugin.abi),
            "origin": registry.find(plugin.name).origin,
            "threading": plugin.threading,
            "features": sorted(plugin.features),
            "kernels": sorted({name for name, _ in plugin.kernels}),
            "custom_ops": {name: [*map(str, op.dtypes)] for name, op in custom.items()},
        },
        "device": {"id": str(device), **dataclasses.asdict(device.info)},
        "options": device.options,
        "has_odd_table": not (plugin.kernels.keys() <= known and context.table_is_sound),
        "table_is_sound": context.table_is_sound,
    }


def _own_ops(context: Context) -> list[str]:
    """Those for which the plugin has a kernel, and those that its compiler claims."""
    ops = {**CATALOGUE, **context.custom_ops}
    return [name for name, op in ops.items() if searches.is_offered(context, op)]


def _variant(context: Context, result: Result) -> kernels.Outcome:
    params = kernels.params_of(context)
    result.core = params.dtype in kernels.CORE_DTYPES
    if kernels.cannot_run(context, params):
        raise CaseUnsupported("no kernel")
    test = KernelTest(params, context.device)
    result.core = kernels.is_core(test)
    return kernels.run(context, test)


def _kernel_case(context: Context, result: Result, *, shrink: bool) -> None:
    outcome = searches.run(context) if cases.is_search(context.case) else _variant(context, result)
    result.route = outcome if isinstance(outcome, str) else outcome.route
    if not isinstance(outcome, str) and outcome.failure:
        outcome = shrinking.shrink(context, outcome) if shrink else outcome
        assert outcome.failure
        fault = shrinking.likely_fault(outcome, shrunk=shrink)
        raise CaseFailed(outcome.failure.message, fault, tuple(shrinking.details(outcome)))


_FUNCTIONS = {case: entry.function for case, entry in CASES.items()}
_FUNCTIONS |= {cases.EXIT_CASE: abi.clean_exit, cases.REPLAY_CASE: replay.saved_launch}


def _run(context: Context, case: str, shrink: bool, carried: str) -> dict[str, Any]:
    result, start = Result(case, "passed"), time.perf_counter()
    function = _FUNCTIONS.get(case) or model.function_of(case)
    context.start(case, carried)
    context.shrinks, tainted = shrink, False
    try:
        function(context) if function else _kernel_case(context, result, shrink=shrink)
    except CaseUnsupported as declined:
        result.status, result.message = "unsupported", str(declined)
    except CaseFailed as failure:
        result.status, result.message = "failed", str(failure)
        result.fault, result.details = failure.fault, list(failure.details)
        tainted = function is not None and failure.taints_worker
    except Error as error:
        result.status, result.message, tainted = "failed", str(error), True
    if function and result.status == "failed":
        result.details.append(f"What must hold: {function.__doc__}")
    result.carry, result.route = context.carry, result.route or context.route
    result.needed = sorted(context.needed)
    result.seconds = round(time.perf_counter() - start, 5)
    return {"result": vars(result), "tainted": tainted}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the runner ends its workers
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as answers, fallback("error"):
        settings = json.loads(sys.stdin.readline())
        die_with(settings["parent"])
        if settings.get("leads_ranks") and (rank := ranks.fork(settings, answers.fileno())):
            ranks.follow(settings, rank, answers)
            return
        try:
            vendor = config.parse(settings["config"])
            context = Context(settings, vendor)
            if settings["describe"]:
                if settings["replay"]:  # a bad file is no fault of the plugin
                    replay_file.load(settings["replay"], context.device._plugin.op)
                description = _describe(context)
                if settings.get("lists_files"):
                    description["files"] = sorted(set(loaded_files.files_of(context.device)))
                print(json.dumps(description), file=answers)
                if settings.get("lists_ops"):
                    print(json.dumps({"own_ops": _own_ops(context)}), file=answers)
        except Error as error:
            print(json.dumps({"error": str(error), "class": type(error).__name__}), file=answers)
            return
        gc.freeze()
        for line in sys.stdin:
            for task in json.loads(line):
                print(json.dumps(_run(context, *task)), file=answers)


if __name__ == "__main__":
    main()
