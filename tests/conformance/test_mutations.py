"""One-token changes to the scaffolded plugin's kernels, and how many of them the suite catches."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import building, sample, scaffolds

import device_sdk as sdk
from device_sdk import conformance

OPS = {
    "copy.c": ["copy"],
    "elementwise.c": ["add", "subtract", "multiply", "divide", "exp", "relu"],
    "matmul.c": ["matmul"],
    "softmax.c": ["softmax"],
}
OPERATORS = {
    "<": ["<=", ">"],
    "<=": ["<", ">"],
    "!=": ["=="],
    "+": ["-"],
    "-": ["+"],
    "*": ["+"],
    "/": ["*"],
    "+=": ["=", "-="],
    "/=": ["*="],
    "&": ["|"],
}
# Binary operators have a space on each side, which tells them from pointers and signs.
TOKEN = re.compile(r"(?<= )(?:[<+/!]=|[-+*/<&])(?= )|\+\+|-INFINITY|\b(?:\d+|fmaxf|expf)\b")
WORDS = {"++": ["--"], "-INFINITY": ["INFINITY", "0"], "fmaxf": ["fminf"], "expf": ["exp2f"]}

#: Mutants that compute the same results, by a part of the changed line.
EQUIVALENT = {
    "a <= 0 ? 0 : a": "it differs only in the sign of a zero, which relu leaves open",
}


def mutants(kernels):
    for name in OPS:
        source = (kernels / name).read_text()
        code = re.sub(
            r"/\*.*?\*/|\".*?\"|#include.*?\n", lambda m: " " * len(m[0]), source, flags=re.S
        )
        for token in TOKEN.finditer(code):
            old = token[0]
            numbers = [str(int(old) + step) for step in (1, -1)] if old.isdigit() else []
            for new in numbers or OPERATORS.get(old) or WORDS[old]:
                mutated = source[: token.start()] + new + source[token.end() :]
                line = mutated.splitlines()[source.count("\n", 0, token.start())]
                yield name, mutated, " ".join(line.split())


def is_caught(project, folder, name, mutated):
    folder.mkdir()
    (folder / name).write_text(mutated)
    objects = [o for o in (project / "build").rglob("*.c.o") if o.name != f"{name}.o"]
    objects = [o for o in objects if "plugin.dir" in o.parts]
    library = folder / "libmutant.so"
    flags = ("-shared", "-fPIC", "-O1", "-w", f"-I{project}", f"-I{project / 'include'}")
    building.build("cc", *flags, folder / name, *objects, "-o", library, "-lm")
    try:
        report = conformance.check(
            str(library), ops=OPS[name], quick=True, rounds=0, jobs=1, timeout=15
        )
    except sdk.PluginLoadError:
        return True
    return not report.ok


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_at_least_95_percent_are_caught(tmp_path):
    project = scaffolds.build(tmp_path, "acme_mlu", "mlu").parents[1]
    kernels = project / "kernels"
    for name in ("matmul.c", "copy.c"):
        assert not is_caught(project, tmp_path / name, name, (kernels / name).read_text())
    every = list(mutants(kernels))
    for part in EQUIVALENT:
        assert sum(part in line for *_, line in every) == 1, part
    chosen = sample((m for m in every if not any(part in m[2] for part in EQUIVALENT)), 6)
    with ThreadPoolExecutor(2) as threads:
        jobs = [(project, tmp_path / str(number), *m[:2]) for number, m in enumerate(chosen)]
        caught = list(threads.map(lambda job: is_caught(*job), jobs))
    survivors = [f"{m[0]}: {m[2]}" for m, found in zip(chosen, caught, strict=True) if not found]
    print(f"{sum(caught)} of {len(chosen)} caught", *survivors, sep="\n")
    assert sum(caught) >= 0.95 * len(chosen), survivors
