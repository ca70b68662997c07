"""The case that `check --replay` runs."""

from device_sdk.conformance.harness import diagnosis, graph_diagnosis
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.verify import propagation, replay, replay_file


def saved_launch(context: Context) -> None:
    """The saved calls give results that are within their ops' bounds."""
    graph, inputs = replay_file.load(context.carried, context.device._plugin.op)
    try:
        outputs = replay.launch(context.device, graph, inputs)
    except replay.NeedsFallback as reason:
        raise CaseUnsupported(str(reason)) from None
    except replay.GuardViolation as error:
        fault = diagnosis.by_damage(str(error))
        raise CaseFailed(str(error), fault, (graph_diagnosis.listing(graph),)) from None
    if finding := propagation.judge(graph, inputs, outputs, context.profile_of):
        raise graph_diagnosis.explained(context, replay.Snapshot(graph, inputs), finding)
