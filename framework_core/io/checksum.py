"""The checksum of a safetensors file. It does not depend on how the file orders its contents."""

import hashlib
import json
from collections.abc import Mapping

import numpy as np

from device_sdk.host import HostArray

#: Its key in the metadata, and how its value begins.
KEY, PREFIX = "framework_core.checksum", "sha256-of-contents:"


class Checksum:
    """The SHA-256 of the other metadata, and of each tensor's name, dtype, shape and SHA-256."""

    def __init__(self, metadata: Mapping[str, str]) -> None:
        self._metadata = {key: text for key, text in metadata.items() if key != KEY}
        self._tensors: dict[str, object] = {}

    def add(self, name: str, code: str, values: HostArray) -> None:
        digest = hashlib.sha256(values.reshape(-1).view(np.uint8).data)
        self._tensors[name] = code, values.shape, digest.hexdigest()

    def __str__(self) -> str:
        text = json.dumps([self._metadata, self._tensors], sort_keys=True, separators=(",", ":"))
        return PREFIX + hashlib.sha256(text.encode()).hexdigest()
