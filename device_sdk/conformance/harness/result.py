"""The outcome of one case."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["passed", "failed", "unsupported", "expected_failure", "skipped"]


@dataclass
class Result:
    case: str
    status: Status
    message: str = ""  # what went wrong, or why the case was declined
    route: str = ""  # how the host ran the op: kernel, adapted, graph, decomposition or trivial
    core: bool = False  # every operand has one of the dtypes that the kernels level demands
    fault: str = ""  # the likely kind
    details: list[str] = field(default_factory=list)  # the input, and the values that differ
    needed: list[str] = field(default_factory=list)  # the declarations that its worker has needed
    replay: str = ""  # the file that repeats a model's failure
    seconds: float = 0.0
    carry: str = ""  # if not empty, the case goes on with this in another process


class CaseFailed(Exception):
    """Ends a case as failed."""

    taints_worker = True  # so that it is replaced, unless this is a kernel's case

    def __init__(self, message: str, fault: str = "", details: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.fault = fault
        self.details = details


class CaseUnsupported(Exception):
    """Ends a case that does not apply to the plugin, or that the plugin declined."""
