"""`torch.compile` with no backend named: the bridge takes the graphs that use the device.

Inductor, the default, can be taught a new device only by a generator of source code for it. So the
choice is made in front of Inductor, for each graph, and all others reach it as before.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from framework_core.bridges.torch import tensors


def _uses_device(module: Any, examples: Sequence[Any]) -> bool:
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    leaves = tree_leaves((examples, values))
    return any(isinstance(x, torch.Tensor) and tensors.is_ours(x) for x in leaves)


def install() -> None:
    wrapper = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    def call(self: Any, module: Any, examples: Sequence[Any], **keywords: Any) -> Any:
        # Its subclass is for AOTInductor, which must make a library.
        if type(self) is not wrapper or not _uses_device(module, examples):
            return inductor(self, module, examples, **keywords)
        from framework_core.bridges.torch import compiling

        options = {"freeze": self.config.get("freezing", True)}
        return compiling.compile_graph(module, examples, options)

    wrapper.__call__ = call
