"""The safetensors format: the header's length in 8 bytes, a JSON header, and the tensors' bytes.

The `safetensors` package does not say which tensor a truncated file has lost.
"""

import functools
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from device_sdk.host import DType, DTypeError, HostArray, InvalidArgumentError, Shape, dtypes, files
from framework_core.core.tensor import Tensor
from framework_core.io import checksum
from framework_core.io.state import CheckpointError, State, listed

PathLike = str | os.PathLike[str]

_METADATA = "__metadata__"
_HEADER_LIMIT = 100_000_000  # the format's own
_MAX_RANK = 64  # NumPy's
_CODES = {
    dtype: {dtypes.bool_: "BOOL", dtypes.bfloat16: "BF16"}.get(
        dtype, f"{dtype.kind.upper()}{8 * dtype.itemsize}"
    )
    for dtype in (*dtypes.REAL, np.dtype(np.complex64))
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class _Entry(NamedTuple):
    start: int
    end: int
    name: str
    dtype: DType
    shape: Shape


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


def _header(file: BinaryIO, size: int) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    if length > _HEADER_LIMIT:
        raise CheckpointError("it is not a safetensors file")
    if size < 8 + length:
        raise CheckpointError("it is truncated within its header, so every tensor is lost")
    try:
        header = json.loads(file.read(length).decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise CheckpointError("it is not a safetensors file: its header is no JSON object")
    return header


def _entry(name: str, fields: Any) -> _Entry:
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(n) is int and n >= 0 for n in (*shape, start, end)
        ):
            if code not in _DTYPES:
                raise CheckpointError(f"tensor {name!r} has the unsupported dtype {code!r:.40}")
            if len(shape) > _MAX_RANK or max(start, end, *shape) >= 2**64:
                raise CheckpointError(f"tensor {name!r} has an impossible shape or offset")
            if end - start != math.prod(shape) * _DTYPES[code].itemsize:
                raise CheckpointError(f"tensor {name!r} cannot be {shape} in {end - start} bytes")
            return _Entry(start, end, name, _DTYPES[code], tuple(shape))
    raise CheckpointError(f"the header's entry for tensor {name!r} is damaged")


def _tensor(file: BinaryIO, entry: _Entry) -> HostArray:
    raw = np.empty(entry.end - entry.start, np.uint8)
    if file.readinto(raw) != raw.size:  # type: ignore[attr-defined]
        raise CheckpointError(f"it was truncated while tensor {entry.name!r} was being read")
    if entry.dtype == dtypes.bool_ and raw.max(initial=0) > 1:
        raise CheckpointError(f"tensor {entry.name!r} holds a bool that is neither 0 nor 1")
    try:
        return raw.view(entry.dtype).reshape(entry.shape)
    except ValueError as error:
        raise CheckpointError(f"tensor {entry.name!r} has an impossible shape: {error}") from None


def _contents(file: BinaryIO) -> tuple[dict[str, HostArray], dict[str, str]]:
    size = os.fstat(file.fileno()).st_size
    header = _header(file, size)
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise CheckpointError("its metadata is damaged")
    entries = sorted(_entry(name, fields) for name, fields in header.items())
    available, end = size - file.tell(), 0
    for entry in entries:
        if entry.start != end:
            raise CheckpointError(f"tensor {entry.name!r} starts at {entry.start}, not at {end}")
        end = entry.end
    if end > available:
        lost = listed([repr(entry.name) for entry in entries if entry.end > available])
        raise CheckpointError(f"it is truncated by {end - available} bytes, and has lost {lost}")
    if end < available:
        raise CheckpointError(f"it has {available - end} bytes after its last tensor")
    tensors = {entry.name: _tensor(file, entry) for entry in entries}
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

    If the metadata has a checksum, it is verified.
    """
    try:
        with Path(path).open("rb") as file:
            return _contents(file)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except CheckpointError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
