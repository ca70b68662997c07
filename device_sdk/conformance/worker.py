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

from device_sdk.conformance import (
    cases,
    config,
    explain,
    kernel_cases,
    propagation,
    ranks,
    replay_file,
    replaying,
)
from device_sdk.conformance.context import DRIVER_CASES, Context
from device_sdk.conformance.process import die_with
from device_sdk.conformance.result import CaseFailed, CaseUnsupported, Result
from device_sdk.conformance.trial import Trial
from device_sdk.errors import Error
from device_sdk.ops import CATALOGUE
from device_sdk.runtime import loaded_files
from device_sdk.runtime.discovery import registry
from device_sdk.runtime.fallback import fallback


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


def _kernel_case(context: Context, result: Result, *, shrink: bool) -> None:
    recipe = kernel_cases.recipe_of(context)
    result.core = recipe.dtype in kernel_cases.CORE_DTYPES
    if kernel_cases.has_no_way(context, recipe):
        raise CaseUnsupported("no kernel")
    trial = Trial(recipe, context.device)
    result.core = kernel_cases.is_core(trial)
    outcome = kernel_cases.run(context, trial)
    result.route = outcome.route
    if outcome.verdict:
        outcome = explain.shrink(context, outcome) if shrink else outcome
        assert outcome.verdict
        fault = explain.likely_fault(outcome, shrunk=shrink)
        raise CaseFailed(outcome.verdict.message, fault, tuple(explain.details(outcome)))


def _clean_exit(context: Context) -> None:
    """Closing the device and destroying the plugin succeed, and leak nothing."""
    ranks.dismiss(context)
    context.plugin.close()
    if count := context.plugin._host_allocations():
        message = f"it kept {count} blocks of host memory after destroy_plugin"
        raise CaseFailed(message, "a leak: is every executable released?")


def _replay(context: Context) -> None:
    """The saved calls give results that are within their ops' bounds."""
    graph, inputs = replay_file.load(context.carried, context.device._plugin.op)
    try:
        outputs = replaying.launch(context.device, graph, inputs)
    except CaseFailed as failure:
        raise CaseFailed(str(failure), failure.fault, (replaying.listing(graph),)) from None
    if finding := propagation.judge(graph, inputs, outputs, context.profile_of):
        raise replaying.explained(context, graph, inputs, finding)


_FUNCTIONS = {**DRIVER_CASES, cases.EXIT_CASE: _clean_exit, cases.REPLAY_CASE: _replay}


def _run(context: Context, case: str, shrink: bool, carried: str) -> dict[str, Any]:
    result, start, function = Result(case, "passed"), time.perf_counter(), _FUNCTIONS.get(case)
    context.start(case, carried)
    spoiled = False
    try:
        function(context) if function else _kernel_case(context, result, shrink=shrink)
    except CaseUnsupported as declined:
        result.status, result.message = "unsupported", str(declined)
    except CaseFailed as failure:
        result.status, result.message = "failed", str(failure)
        result.fault, result.details = failure.fault, list(failure.details)
        spoiled = function is not None and failure.spoils
    except Error as error:
        result.status, result.message, spoiled = "failed", str(error), True
    if function and result.status == "failed":
        result.details.append(f"What must hold: {function.__doc__}")
    result.carry, result.route = context.carry, result.route or context.route
    result.seconds = round(time.perf_counter() - start, 5)
    return {"result": vars(result), "spoiled": spoiled}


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
        except Error as error:
            print(json.dumps({"error": str(error), "class": type(error).__name__}), file=answers)
            return
        gc.freeze()
        for line in sys.stdin:
            for task in json.loads(line):
                print(json.dumps(_run(context, *task)), file=answers)


if __name__ == "__main__":
    main()
