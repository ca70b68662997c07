"""Reads and writes safetensors files.

The `safetensors` library parses and checks every file that is read. It does not write ours: it
needs all the tensors in host memory at once, and orders the metadata differently on each call.
"""

import functools
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from device_sdk.host import DTypeError, HostArray, InvalidArgumentError, dtypes, files
from framework_core.core.tensor import Tensor
from framework_core.io import checksum
from framework_core.io.state import CheckpointError, State

PathLike = str | os.PathLike[str]

_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": dtypes.bool_,
    "BF16": dtypes.bfloat16,
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
} | {f"{x.kind.upper()}{8 * x.itemsize}": x for x in dtypes.REAL if x.kind in "iuf"}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
#: The library's words for a file whose size is not the one that its header states.
_WRONG_SIZE = ("header too small", "invalid header length", "file not fully covered")


def write(path: PathLike, tensors: State, metadata: Mapping[str, str] | None = None) -> None:
    """Writes tensors or NumPy arrays. The file appears whole or not at all.

    If any tensor is sharded, every rank calls this, and rank 0 writes. If the metadata has a
    checksum, as that of a checkpoint does, the file gets the right one.
    """
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise DTypeError("metadata must map strings to strings")
    for name, x in tensors.items():
        if not isinstance(name, str) or name == _METADATA:
            raise InvalidArgumentError(f"{name!r} cannot be the name of a tensor")
        if not isinstance(x, Tensor | np.ndarray) or x.dtype not in _CODES:
            kind = getattr(x, "dtype", type(x).__name__)
            raise DTypeError(f"{name!r} is {kind}, which a safetensors file cannot hold")
    # The widest elements come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    end = 0
    for name, x in ordered:
        start, end = end, end + x.size * x.dtype.itemsize
        header[name] = {"dtype": _CODES[x.dtype], "shape": x.shape, "data_offsets": (start, end)}
    values = (np.asarray(x, order="C") for _, x in ordered)
    sharded: Any = next((x for _, x in ordered if isinstance(x, Tensor) and x._is_sharded), None)
    if sharded is None:
        _store(path, header, values)
    else:
        sharded._write_once(functools.partial(_store, path, header), values)


def _store(path: PathLike, header: dict[str, Any], values: Iterable[HostArray]) -> None:
    try:
        with files.replacing(Path(path)) as file:
            _write_contents(file, header, values)
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from error


def _write_contents(file: BinaryIO, header: dict[str, Any], values: Iterable[HostArray]) -> None:
    """One tensor is on the host at a time, so a header with a checksum is written again last."""
    metadata = header.get(_METADATA, {})
    total = checksum.Checksum(metadata) if checksum.KEY in metadata else None

    def write_header() -> None:
        if total:
            metadata[checksum.KEY] = str(total)  # whose length never changes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)

    write_header()
    for name, x in zip((name for name in header if name != _METADATA), values, strict=True):
        file.write(x.reshape(-1).view(np.uint8).data)
        if total:
            total.add(name, _CODES[x.dtype], x)
    if total:
        file.seek(0)
        write_header()


def _tensor(file: BinaryIO, name: str, code: str, shape: list[int]) -> HostArray:
    """Reads the next tensor. The library's `get_tensor` cannot give float8 as a NumPy array."""
    if code not in _DTYPES:
        raise CheckpointError(f"tensor {name!r} has the unsupported dtype {code}")
    try:
        values = np.fromfile(file, _DTYPES[code], math.prod(shape)).reshape(shape)
    except ValueError as error:
        raise CheckpointError(f"tensor {name!r} cannot have its shape: {error}") from None
    if code == "BOOL" and values.view(np.uint8).max(initial=0) > 1:
        raise CheckpointError(f"tensor {name!r} holds a bool that is neither 0 nor 1")
    return values


def _contents(file: BinaryIO) -> tuple[dict[str, HostArray], dict[str, str]]:
    from safetensors import SafetensorError, safe_open

    try:
        # By descriptor, because another process may replace the file under its name meanwhile.
        header: Any = safe_open(f"/dev/fd/{file.fileno()}", "numpy", backend="pread")
    except SafetensorError as error:
        cause = "it is damaged, or is not a safetensors file"
        if str(error).endswith(_WRONG_SIZE):
            cause = "it is truncated, or has bytes after its last tensor"
        raise CheckpointError(f"{cause} ({error!s:.400})") from None
    # The library has checked that the tensors follow the header, and each other, without a gap.
    file.seek(8 + int.from_bytes(file.read(8), "little"))
    with header:
        entries = {name: header.get_slice(name) for name in header.offset_keys()}
        metadata = dict(sorted((header.metadata() or {}).items()))
    tensors = {
        name: _tensor(file, name, x.get_dtype(), x.get_shape()) for name, x in entries.items()
    }
    _verify(tensors, metadata)
    return tensors, metadata


def _verify(tensors: Mapping[str, HostArray], metadata: Mapping[str, str]) -> None:
    """The value shows that there is a checksum even if its key is what was damaged."""
    if checksum.KEY in metadata or any(x.startswith(checksum.PREFIX) for x in metadata.values()):
        total = checksum.Checksum(metadata)
        for name, x in tensors.items():
            total.add(name, _CODES[x.dtype], x)
        if metadata.get(checksum.KEY) != str(total):
            raise CheckpointError(
                "it is damaged: its contents do not match its checksum. If another program "
                f"changed it on purpose, let that one drop {checksum.KEY!r} from the metadata"
            )


def read(path: PathLike) -> tuple[dict[str, HostArray], dict[str, str]]:
    """The tensors of any safetensors file as NumPy arrays, and its metadata.

    Arrays of bfloat16 and float8 have the dtypes of `ml_dtypes`. If the metadata has a checksum,
    it is verified.
    """
    try:
        with Path(path).open("rb") as file:
            return _contents(file)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except CheckpointError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
