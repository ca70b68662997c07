"""The slots that we declare, against ONNX Runtime's own header from conda-forge."""

import asyncio
import re

import pytest
from support import run

from framework_core.bridges.onnxruntime.api import HEADERS, lib

OURS = re.sub(r"/\*.*?\*/", "", HEADERS[0].read_text(), flags=re.DOTALL)

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    """Any build of the release will do, since nothing of it is run."""
    import rattler
    from rattler.package_streaming import download_and_extract

    folder = tmp_path_factory.mktemp("onnxruntime-cpp")

    async def fetch():
        release = f"onnxruntime-cpp 1.{lib.DSDK_ORT_API_VERSION}.*"
        gateway = rattler.Gateway(cache_dir=folder / "index")
        (records,) = await gateway.query(["conda-forge"], ["linux-64"], [release], recursive=False)
        smallest = min(records, key=lambda record: record.size)
        await download_and_extract(rattler.Client(), smallest.url, folder / "package")

    asyncio.run(fetch())
    for library in (folder / "package" / "lib").glob("*.so*"):
        library.unlink()
    return next(folder.rglob("onnxruntime_c_api.h")).parent


def assertions(ours):
    """C that has our structs under other names, and compares them with the real ones."""
    lines = ["#include <stddef.h>", "#include <onnxruntime_c_api.h>"]
    claims = [f"ORT_API_VERSION == {lib.DSDK_ORT_API_VERSION}"]
    for name, value in re.findall(r"(\w+) = (-?\d+)", ours):
        claims.append(f"{name} == {value}")
    for name in re.findall(r"enum \{[^}]*\} (\w+);", ours):
        claims.append(f"sizeof({name}) == sizeof(int)")
    for struct, body in re.findall(r"^struct (\w+) \{(.*?)^\};", ours, re.DOTALL | re.MULTILINE):
        own = f"struct our_{struct}"
        lines.append(f"{own} {{{body}}};")
        for member in body.split(";")[:-1]:
            name = re.search(r"(\w+)(?:\)\(|\[|$)", member)[1]
            if name.startswith("unused_"):
                claims.append(f"offsetof({own}, {name}) == {name[7:]} * sizeof(void *)")
                continue
            types = (f"__typeof__((({x} *)0)->{name})" for x in (own, struct))
            claims.append(f"offsetof({own}, {name}) == offsetof({struct}, {name})")
            claims.append(f"__builtin_types_compatible_p({', '.join(types)})")
        if not re.search("Api", struct):  # we allocate it
            claims.append(f"sizeof({own}) == sizeof({struct})")
    return "\n".join([*lines, *(f'_Static_assert({x}, "{x}");' for x in claims)])


def compiled(ours, headers, status):
    command = "cc", "-fsyntax-only", f"-I{headers}", "-xc", "-"
    return run(*command, input=assertions(ours), status=status)


def test_each_offset_type_and_constant_is_the_real_one(headers):
    slots = len(re.findall(r"\(\*\w+\)", OURS))
    assert assertions(OURS).count("_Static_assert(__builtin_types_compatible_p") >= slots > 100
    compiled(OURS, headers, 0)


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("unused_1[1]", "unused_1[2]", "GetErrorMessage"),
        ("const void *, int,", "const void *, size_t,", "CreateOpAttr"),
        ("ORT_OP_ATTR_INT = 1", "ORT_OP_ATTR_INT = 9", "ORT_OP_ATTR_INT"),
    ],
)
def test_a_mistake_is_found(headers, right, wrong, named):
    assert named in compiled(OURS.replace(right, wrong, 1), headers, 1).stderr
