"""Makes `import paddle` register the plugin that DEVICE_SDK_PADDLE names.

Paddle has no entry point for that, so the .pth file calls `watch` when Python starts with the
variable set. This stands outside the SDK's packages, which are loaded only if Paddle is.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_registering = hasattr(sys, "_device_sdk_paddle")
        if name == "paddle" and not is_registering and os.environ.get("DEVICE_SDK_PADDLE"):
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = self  # type: ignore[assignment]
                    return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """`register` imports the real package, and Python hands that to the importer."""
        del sys.modules["paddle"]
        from framework_core.bridges.paddle import register

        register(os.environ["DEVICE_SDK_PADDLE"].strip())


def watch() -> None:
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())
