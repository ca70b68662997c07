"""EPContext nodes, which hold a partition's graph, its weights and its compiler's binaries.

The three are a zip archive, in the node or in a file beside the model. The node also has the
archive's digest, and the fingerprint of the device and the extents that the binaries are for.
"""

import contextlib
import hashlib
import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from device_sdk.host import (
    Device,
    DType,
    Error,
    HostArray,
    InvalidArgumentError,
    OutOfRangeError,
    Shape,
    UnsupportedError,
    binaries,
    files,
    transfer,
)
from device_sdk.host.arguments import suggestion
from framework_core.bridges.onnxruntime import probing, tensors
from framework_core.bridges.onnxruntime.graphs import Weights
from framework_core.bridges.onnxruntime.partitions import Partition
from framework_core.core.tensor import Tensor
from framework_core.graph import buckets
from framework_core.graph.compiled import Extents
from framework_core.onnx import reader
from framework_core.onnx.packed import BITS, PackedTensor, byte_count, packed_bytes
from framework_core.onnx.schemas import MICROSOFT

VERSION = 1
DOMAIN, KIND = MICROSOFT, "EPContext"
#: The provider option that says which shapes to compile for.
EXTENTS = "context_extents"
_EMBEDDED_LIMIT = 2**31 - 2**20  # bytes; a protobuf message ends at 2 GiB


@dataclass
class Precompiled:
    """What the plugin's compiler has made of a partition."""

    binaries: dict[str, bytes] = field(default_factory=dict)
    extents: set[Extents] = field(default_factory=set)  # at which it ran, without padding

    @contextlib.contextmanager
    def in_use(self, *, collect: bool = False) -> Iterator[None]:
        with (
            binaries.carrying(self.binaries, collect=collect),
            buckets.unpadded(self.extents, collect=collect),
        ):
            yield


class Context(NamedTuple):
    partition: Partition
    compiled: Precompiled
    differences: list[str]  # between this device and the one that it was compiled for


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def maker_of(node: onnx.NodeProto) -> str | None:
    """The provider that has made an EPContext node. None for any other node."""
    if (node.domain, node.op_type) != (DOMAIN, KIND):
        return None
    return next((a.s.decode(errors="replace") for a in node.attribute if a.name == "source"), "")


def inputs_of(node: onnx.NodeProto) -> list[str]:
    """Those of an EPContext node that its graph reads. See `save` for the others."""
    names: list[str] = [*node.input]
    try:
        return names[: len(names) - json.loads(attributes_of(node)["notes"])["unread"]]
    except (KeyError, TypeError, ValueError):  # `load` reports damage
        return names


def parse_extents(text: str) -> list[dict[str, int]]:
    """`NAME=EXTENT` pairs between commas, and several such sets between semicolons."""
    sets = []
    for part in filter(str.strip, text.split(";")):
        pairs = [[word.strip() for word in x.rpartition("=")[::2]] for x in part.split(",")]
        if not all(name and n.isdecimal() and len(n) < 10 for name, n in pairs):
            raise InvalidArgumentError(f"{EXTENTS}: {part!r} is not like batch=1,length=128")
        sets.append({name: int(n) for name, n in pairs})
    return sets


def check_extents(sets: Sequence[Mapping[str, int]], types: Mapping[str, onnx.TypeProto]) -> None:
    known = {axis.dim_param for x in types.values() for axis in x.tensor_type.shape.dim} - {""}
    for name in sorted({name for named in sets for name in named} - known):
        hint = suggestion(name, known)
        raise InvalidArgumentError(f"{EXTENTS}: the model has no axis {name!r}. {hint}")


def _run_example(partition: Partition, shapes: Sequence[Shape], on_host: bool) -> None:
    device = partition.device
    place = None if on_host else device

    def ones(dtype: DType, shape: Shape) -> Any:
        values = np.ones(shape, dtype)
        values = packed_bytes(values) if dtype in BITS else values
        data = values if on_host else transfer.from_host(Tensor, device, values)
        return PackedTensor(data, dtype, shape) if dtype in BITS else data

    inputs = [ones(spec.dtype, x) for spec, x in zip(partition.inputs, shapes, strict=True)]
    with contextlib.suppress(OutOfRangeError):  # which is about the values
        partition.run(inputs, lambda _, dtype, shape, __: tensors.scratch(place, dtype, shape))


def compile_ahead(
    partition: Partition, sets: Sequence[Mapping[str, int]], *, on_host: bool
) -> tuple[Precompiled, list[str]]:
    """Runs it on ones. Gives the binaries that it needed, and the errors of its examples.

    By default, an open first axis has the extent 1, which gets a graph of its own, and then 2.
    """
    specs, found, errors = partition.inputs, Precompiled(), []
    if any(spec.shape is None for spec in specs):
        return found, ["the model does not give the rank of one of its inputs"]
    firsts = {n: 1 for spec in specs for n in (spec.shape or ())[:1] if isinstance(n, str)}
    names = {n for spec in specs for n in spec.shape or () if isinstance(n, str) and n}
    examples: dict[tuple[Shape, ...], str] = {}  # with the advice if it fails
    for named in map(dict, sets or (firsts, {})):
        guessed = ", ".join(sorted(names.difference(named if sets else ())))
        shapes = tuple(probing.example_shape(spec.shape or (), named) for spec in specs)
        advice = f" If the cause is the extent guessed for {guessed}, set {EXTENTS}."
        examples[shapes] = advice * bool(guessed)
    with found.in_use(collect=True):
        for shapes, advice in examples.items():
            try:
                _run_example(partition, shapes, on_host)
            except Error as error:
                errors.append(
                    f"inputs full of ones, of the shapes {[*shapes]}, give: {error}.{advice}"
                )
    return found, errors


def _write(
    file: IO[bytes], model: onnx.ModelProto, weights: Weights, compiled: Mapping[str, bytes]
) -> str:
    """Equal contents give equal bytes. Returns their digest."""
    members: dict[str, Any] = {"graph.onnx": model.SerializeToString(deterministic=True)}
    members |= {f"weights/{number}": data.data for number, data in enumerate(weights.stored)}
    members |= {f"binaries/{name}": compiled[name] for name in sorted(compiled)}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return _digest(file)


def _digest(file: Any) -> str:
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    file.seek(0)
    return digest


def save(
    device: Device,
    provider: str,
    model: onnx.ModelProto,
    weights: Weights,
    compiled: Precompiled,
    beside: Path | None,
    unread: int,
) -> dict[str, bytes | int]:
    """The attributes of the node. The archive is embedded, unless it goes `beside` a model.

    The node's last `unread` inputs are there only so that ONNX Runtime saves them.
    """
    if beside is None:
        digest = _write(embedded := io.BytesIO(), model, weights, compiled.binaries)
        if len(contents := embedded.getvalue()) > _EMBEDDED_LIMIT:
            raise UnsupportedError("a partition of 2 GiB cannot be embedded in the model")
    else:
        try:
            with tempfile.TemporaryFile(dir=beside.parent) as scratch:
                digest = _write(scratch, model, weights, compiled.binaries)
                # Named by its contents, it cannot replace the file of another model.
                path = beside.with_name(f"{beside.stem}_{digest[:16]}.bin")
                with files.replacing(path) as file:
                    shutil.copyfileobj(scratch, file)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write beside {beside}: {error.strerror}") from None
        contents = os.fsencode(path.name)
    notes = {"version": VERSION, "sha256": digest, "fingerprint": binaries.fingerprint(device)}
    notes |= {"extents": sorted(compiled.extents), "unread": unread}
    return {
        "source": provider.encode(),
        "embed_mode": int(beside is None),
        "ep_cache_context": contents,
        "hardware_architecture": device.info.name.encode(),
        "notes": json.dumps(notes).encode(),
    }


class _Members(reader.Source):
    """Reads placeholders from an archive, piece by piece."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        super().__init__()
        self._archive = archive

    def contents(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> reader.Contents:
        if not isinstance(tensor, onnx.TensorProto) or not tensor.external_data:
            return super().contents(tensor)
        dtype, shape = reader.dtype_of(tensor.data_type, repr(tensor.name)), tuple(tensor.dims)
        member = self._archive.getinfo(f"weights/{tensor.external_data[0].value}")
        if member.file_size != byte_count(dtype, shape):
            raise InvalidArgumentError(f"the size of {tensor.name!r} does not suit its shape")

        def pieces() -> Iterator[HostArray]:
            with self._archive.open(member) as stream:
                yield from reader.read_pieces(stream, range(member.file_size), dtype)  # type: ignore[arg-type]

        return reader.Contents(dtype, shape, pieces())


def _opened(attributes: Mapping[str, Any], model_path: str) -> IO[bytes]:
    contents = attributes["ep_cache_context"]
    if attributes.get("embed_mode", 1):
        return io.BytesIO(contents)
    if not model_path:
        raise InvalidArgumentError(
            "its contents lie beside the model. Load that by its path, or give the path in the "
            "session entry ep.context_file_path"
        )
    path = reader.confined(Path(model_path), os.fsdecode(contents))
    if not path.is_file():
        raise InvalidArgumentError(f"there is no file {path}")
    return path.open("rb")


def _differences(saved: object, own: Mapping[str, str]) -> list[str]:
    if not isinstance(saved, dict):
        return ["release of the SDK"]
    return [name for name in {**own, **saved} if own.get(name) != saved.get(name)]


def load(device: Device, node: onnx.NodeProto, model_path: str) -> Context:
    attributes, what = attributes_of(node), f"cannot load the EPContext node {node.name!r}"
    try:
        notes = json.loads(attributes["notes"])
        files.check_version(notes["version"], VERSION)
        with _opened(attributes, model_path) as file:
            if _digest(file) != notes["sha256"]:
                raise InvalidArgumentError("its contents are damaged, or are another model's")
            archive = zipfile.ZipFile(file)
            if any(x.compress_type != zipfile.ZIP_STORED for x in archive.infolist()):
                raise InvalidArgumentError("its archive is compressed")
            model = onnx.load_model_from_string(archive.read("graph.onnx"))
            if (len(model.graph.input), len(model.graph.output)) != (
                len(inputs_of(node)),
                len(node.output),
            ):
                raise InvalidArgumentError("its inputs or outputs are not those of its graph")
            names = [x for x in archive.namelist() if x.startswith("binaries/")]
            compiled = Precompiled()
            if not (
                differences := _differences(notes["fingerprint"], binaries.fingerprint(device))
            ):
                compiled.binaries = {x.partition("/")[2]: archive.read(x) for x in names}
                compiled.extents = {*map(tuple, notes["extents"])}
            return Context(Partition(device, model, _Members(archive)), compiled, differences)
    except Error as error:
        error.args = (f"{what}: {error}",)
        raise
    except (*files.ZIP_DAMAGE, DecodeError, KeyError, TypeError, OSError) as error:
        raise InvalidArgumentError(f"{what}: it is damaged: {error!r}") from None
