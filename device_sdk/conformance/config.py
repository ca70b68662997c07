"""Reads and checks a vendor's conformance.toml."""

import io
import json
import re
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from device_sdk import dtypes, formats
from device_sdk.conformance import cases
from device_sdk.conformance.cases import CustomOps
from device_sdk.conformance.harness.waivers import LEVELS, Config, Waiver
from device_sdk.errors import InvalidArgumentError, suggestion
from device_sdk.ops import CATALOGUE

VERSION = 1
_MAX_BYTES = 1 << 20
#: tomllib's time and memory grow with the square of the number of a dotted key's parts.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){16}""")


def _shown(value: Any) -> str:
    try:
        return f"{value!r:.80}"
    except (ValueError, RecursionError):
        return "a huge value"


def _one_of(value: Any, known: Iterable[str], what: str) -> str:
    word = value.strip().lower().removeprefix("dsdk.") if isinstance(value, str) else None
    if word is None or word not in known:
        hint = suggestion((word or "")[:80], known)
        raise InvalidArgumentError(f"unknown {what} {_shown(value)}. {hint}")
    return word


def _table(table: Any, keys: Iterable[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InvalidArgumentError(f"{_shown(table)} is not a table")
    folded = {_one_of(key, keys, "key"): value for key, value in table.items()}
    if len(folded) != len(table):
        raise InvalidArgumentError("a key is given twice")
    return folded


def _number(table: dict[str, Any], key: str, least: float) -> float:
    value = table.get(key, least)
    if type(value) not in (int, float) or not least <= value <= sys.float_info.max:
        raise InvalidArgumentError(
            f"{key} must be a number of at least {least:g}, not {_shown(value)}"
        )
    return float(value)


def _waiver(entry: Any, extra_keys: tuple[str, ...], custom: CustomOps | None) -> Waiver:
    table = _table(entry, ("op", "dtypes", "reason", *extra_keys))
    reason = table.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise InvalidArgumentError("it needs a reason")
    for key in table.keys() & {"op", "case"}:
        if not isinstance(table[key], str) or len(table[key]) > 256:
            raise InvalidArgumentError(f"{key} must be one name, not {_shown(table[key])}")
    if custom is None:  # any name with a namespace may turn out to be the plugin's op
        name = cases.group_of(table.get("op", table.get("case", ""))).strip().lower()
        custom = {name: [*map(str, dtypes.ALL)]} if "." in name.removeprefix("dsdk.") else {}
    if "case" in table:
        if table.keys() & {"op", "dtypes"}:
            raise InvalidArgumentError("give either a case, or an op and its dtypes")
        return Waiver(reason=reason, case=cases.check_case(table["case"], custom))
    if "op" not in table:
        raise InvalidArgumentError("it needs an op")
    if "factor" in extra_keys and not table.keys() & {"factor", "ulps"}:
        raise InvalidArgumentError("it needs a factor, or ulps to add")
    op = _one_of(table["op"], [*CATALOGUE, *custom], "op")
    listed = table.get("dtypes", [])
    known = [str(dtype) for dtype in cases.dtypes_of(op, custom)]
    names = listed if isinstance(listed, list) else [listed]
    return Waiver(
        reason=reason,
        op=op,
        dtypes=tuple(_one_of(name, known, f"dtype of {op}") for name in names),
        factor=_number(table, "factor", 1),
        ulps=_number(table, "ulps", 0),
    )


def _waivers(
    document: dict[str, Any], custom: CustomOps | None, key: str, *extra_keys: str
) -> tuple[Waiver, ...]:
    entries = document.get(key, [])
    waivers = []
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        try:
            waivers.append(_waiver(entry, extra_keys, custom))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{key} {number}: {error}") from None
    return tuple(waivers)


def parse(text: str, custom: CustomOps | None = None) -> Config:
    """Without `custom`, entries for a plugin's own ops are taken on trust."""
    if _LONG_KEY.search(text):
        raise InvalidArgumentError("it has a name with more than 16 dotted parts")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"it is not valid TOML: {error}") from None
    for version in (x for key, x in document.items() if key.strip().lower() == "version"):
        formats.check_version(version, VERSION)
    document = _table(document, ("version", "level", "expected_failure", "wider_bound"))
    return Config(
        _one_of(document["level"], LEVELS, "level") if "level" in document else None,
        _waivers(document, custom, "expected_failure", "case"),
        _waivers(document, custom, "wider_bound", "factor", "ulps"),
    )


def read(path: Path, custom: CustomOps | None = None) -> str:
    """The file's text, checked. It may be UTF-8 or, with a byte order mark, UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InvalidArgumentError("it is larger than 1 MiB")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        parse(text, custom)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{path}: save it as UTF-8 ({error})") from None
    except OSError as error:
        raise InvalidArgumentError(f"{path}: {error.strerror}") from None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    return text
