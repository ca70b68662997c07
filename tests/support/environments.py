"""Virtual environments outside the checkout."""

import sys
import sysconfig
import venv

from support import run


class Environment:
    """Empty but for what is installed into it. Other packages are borrowed from the tests' own
    environment, whose editable install of the SDK stays out of sight."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        self.python = self.bin / "python"
        (self.site,) = folder.glob("lib/*/site-packages")
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, *arguments, env=None):
        pip = (sys.executable, "-m", "pip", "--python", self.python)
        run(*pip, "install", "--no-deps", "--ignore-installed", *arguments, env=env)
