"""What surrounds each call from PyTorch into the bridge."""

from collections.abc import Callable
from typing import Any

import torch

from device_sdk.host import OutOfMemoryError, OutOfRangeError
from framework_core.bridges.torch import checks
from framework_core.bridges.torch.tracing import untraced

Kernel = Callable[..., Any]


def entry(kernel: Kernel) -> Kernel:
    """A function that PyTorch calls, maybe on a backward thread or under torch.compile."""

    def entered(*given: Any, **keywords: Any) -> Any:
        try:
            # backward() leaves its caller's context here, and with it the fallback policy.
            if torch._C._is_key_in_tls("context") and (
                context := torch._C._get_obj_in_tls("context")
            ):
                return context.copy().run(kernel, *given, **keywords)
            return kernel(*given, **keywords)
        except OutOfMemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from error
        except OutOfRangeError as error:
            raise checks.as_in_pytorch(error) from None

    return untraced(entered)
