"""The vendor's guide, followed to the letter."""

import re

import pytest
from support import SAMPLED, manual
from support.scaffolds import VendorEnvironment

#: The sample keeps the steps that use the guide's own code, and leaves out blocks with these words.
SLOW = re.compile("pip |--device acme_npu|--ops abi|coverage|exits with 1|--trace")


def is_shown(excerpt, printed):
    """Whether each line was printed, in order. `...` stands for any text."""
    pieces = (piece for line in excerpt.splitlines() for piece in line.split("..."))
    pattern = ".*?".join(re.escape(" ".join(piece.split())) for piece in pieces)
    return re.search(pattern, " ".join(printed.split())) is not None


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_the_guides_commands_and_code_do_what_it_says(tmp_path):
    vendor, folder, printed = VendorEnvironment(tmp_path / "venv"), tmp_path, ""
    for language, text, lead in manual.blocks("writing-a-plugin.md"):
        if language == "text":
            assert printed is None or is_shown(text, printed), printed
        elif language == "python":
            vendor.run(vendor.python, "-c", text, cwd=folder)
        elif language == "c":
            (folder / re.search(r"as `(.+)`:$", lead)[1]).write_text(text)
        elif SAMPLED and SLOW.search(text):
            printed = None
        else:
            assert language == "sh"
            printed = ""
            for line in text.splitlines():
                if line.startswith("cd "):
                    folder /= line.removeprefix("cd ")
                    continue
                status = int(line.endswith("# exits with 1"))
                printed += vendor.run("sh", "-c", line, cwd=folder, status=status).stdout
            print(text, printed, sep="\n")

    vendor.run("sh", "-c", "clang-format --dry-run --Werror kernels/*", cwd=folder)
    if not SAMPLED:
        assert "acme_npu.squared_difference" in (folder / "trace.json").read_text()
        (wheel,) = folder.glob("dist/*.whl")
        assert "-py3-none-linux_" in wheel.name
