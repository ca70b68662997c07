"""The case that `check --replay` runs."""

from device_sdk.conformance.harness import diagnosis, graph_diagnosis
from device_sdk.conformance.harness.context import Context
from device_sdk.conformance.harness.result import CaseFailed, CaseUnsupported
from device_sdk.verify import propagation, replay, replay_file
from device_sdk.verify.propagation import Finding
from device_sdk.verify.replay import Snapshot


def finding_in(context: Context, snapshot: Snapshot) -> Finding | None:
    """Launches it between guard bytes."""
    try:
        outputs = replay.launch(context.device, *snapshot)
    except replay.NeedsFallback as reason:
        raise CaseUnsupported(str(reason)) from None
    except replay.GuardViolation as error:
        fault = diagnosis.by_damage(str(error))
        raise CaseFailed(str(error), fault, (graph_diagnosis.listing(snapshot.graph),)) from None
    return propagation.judge(*snapshot, outputs, context.profile_of)


def saved_launch(context: Context) -> None:
    """The saved calls give results that are within their ops' bounds."""
    snapshot = Snapshot(*replay_file.load(context.carried, context.device._plugin.op))
    if finding := finding_in(context, snapshot):
        is_single = len(snapshot.graph.nodes) == 1
        explain = graph_diagnosis.blamed if is_single else graph_diagnosis.explained
        raise explain(context, snapshot, finding)
