"""The suite as pytest tests, for a vendor's own repository."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from device_sdk.conformance import cases
from device_sdk.conformance.report import render
from device_sdk.conformance.runner import check
from device_sdk.ops import CATALOGUE


def make_tests(
    target: str,
    *,
    config: str | os.PathLike[str] | None = None,
    options: Mapping[str, str] | None = None,
    quick: bool = False,
    rounds: int | None = None,
    seed: int = 0,
) -> Callable[..., None]:
    """A test function with one test for each area and op, and one for the required level.

    Assign it to a name that starts with `test_`. The cases of all selected tests run once, in
    worker processes. What the plugin declines is skipped.
    """
    import pytest

    documents: list[dict[str, Any]] = []

    @pytest.mark.parametrize("group", [*cases.AREAS, *CATALOGUE, "level"])
    def test(group: str, request: pytest.FixtureRequest) -> None:
        if not documents:
            items: Any = request.session.items
            groups = [i.callspec.params["group"] for i in items if getattr(i, "obj", None) is test]
            ops = () if "level" in groups else groups
            report = check(
                target,
                ops=ops,
                config=config,
                options=options,
                quick=quick,
                rounds=rounds,
                seed=seed,
            )
            documents.append(report.to_json() | {"level_met": report._level_met})
        document = documents[0]
        if group == "level":
            if not document["level_met"]:
                pytest.fail(f"the level is {render.level_text(document)}", pytrace=False)
            return

        # The plugin's own ops are not known before it is loaded, so they go with their area.
        rows = document["areas"] | document["ops"]
        names = [group, *(document["plugin"]["custom_ops"] if group == "custom" else ())]
        cells = [cell for name in names for cell in rows[name].values()]
        states = {cell["state"] for cell in cells}
        if "failed" in states:
            own = [f for f in document["failures"] if cases.group_of(f["case"]) in names]
            text = "\n\n".join(map(render.failure_text, render.first_of_each(own)))
            pytest.fail(text or "not run: earlier cases crashed or hung too often", pytrace=False)
        if "expected_failure" in states:
            pytest.xfail("declared in the configuration")
        if states == {"unsupported"}:
            pytest.skip("; ".join(dict.fromkeys(r for cell in cells for r in cell["reasons"])))

    return test
