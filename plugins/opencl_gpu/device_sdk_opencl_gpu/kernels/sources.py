"""Puts a program together from OpenCL C files, for one dtype and one device."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, TypeAlias

import numpy as np

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Tensor
from device_sdk_opencl_gpu.kernels.space import MAX_AXES
from device_sdk_opencl_gpu.runtime import programs
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program
from device_sdk_opencl_gpu.runtime.profile import Profile

DType: TypeAlias = np.dtype[Any]

_SIGNED_TYPES = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOAT_TYPES = {4: "float", 8: "double"}

# Past this many elements a kernel indexes with 64 bits. It leaves 32-bit sums room to round up.
_LARGE = 2**30
_MOST_PROGRAMS = 512  # that a device keeps for reuse; an executable keeps its own

_FOR_EACH_DTYPE = ("types.cl", "division.cl")
_DEFINED = re.compile(r"^#define (\w+)|^typedef .* (\w+);|^INLINE \S+ (\w+)\(", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    files: tuple[str, ...]  # after _FOR_EACH_DTYPE and access.cl
    constants: Mapping[str, int] = field(default_factory=dict)
    group: int | None = None  # instead of the device's usual work-group size
    generated: str = ""  # text that comes before `files`


def numbered(prefix: str, names: Iterable[str]) -> dict[str, int]:
    """Constants that tell a kernel which of `names` is meant: its position."""
    return {f"{prefix}_{name.upper()}": number for number, name in enumerate(names)}


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biuc"  # bfloat16 has no kind of its own


def computed(dtype: DType) -> DType:
    """The dtype of a kernel's arithmetic."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize == 2 else dtype


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def stored_type(dtype: DType) -> str:
    """The OpenCL C type that holds a dtype's bits."""
    return f"u{_SIGNED_TYPES[dtype.itemsize]}"


def wrapping(dtype: DType) -> DType:
    """Sums and products of signed integers have the bits of unsigned ones, and share a program."""
    return unsigned(dtype) if dtype.kind == "i" else dtype


def words(value: float, dtype: DType) -> list[int]:
    """The fields from which a program for `dtype` reads the value with PLANNED."""
    with np.errstate(over="ignore"):
        return [*np.array([value, 0], computed(dtype)).view(np.int32)[:2]]


def require_real(profile: Profile, dtype: DType) -> None:
    if dtype.kind == "c":
        raise UnsupportedError("complex numbers are only stored and moved")
    if dtype == np.float64 and not profile.has_float64:
        raise UnsupportedError("the device has no float64 (cl_khr_fp64)")


def program(
    device: OpenCLDevice, source: Source, dtype: DType, call: Call, binary: bytes = b""
) -> Program:
    """Built on first use. Of `call`, it depends only on whether an operand is large."""
    require_real(device.profile, dtype)
    operands = (x for x in (*call.inputs, *call.outputs) if x is not None)
    wide = device.profile.always_index_64 or any(map(_is_large, operands))
    key = (source.files, source.group, source.generated, *source.constants.values(), dtype, wide)
    if found := device.programs.get(key):
        return found
    with device.build_lock:
        if key not in device.programs:
            if len(device.programs) >= _MOST_PROGRAMS:
                del device.programs[next(iter(device.programs))]
            device.programs[key] = _build(device, source, dtype, wide, binary)
        return device.programs[key]


@functools.cache
def instance(files: tuple[str, ...], dtype: DType, suffix: str, **constants: int) -> str:
    """The types and `files` for another dtype of a program, with `suffix` on all their names."""
    defines = _defines(_type_definitions(dtype) | constants)
    whole = "\n".join([*defines, *map(text, _FOR_EACH_DTYPE + files)])
    names = {"".join(groups) for groups in _DEFINED.findall(whole)}
    return re.sub(r'(?<!")\b\w+', lambda word: word[0] + suffix * (word[0] in names), whole)


def _defines(definitions: Mapping[str, object]) -> list[str]:
    return [f"#define {name} {value}" for name, value in definitions.items()]


def _is_large(tensor: Tensor) -> bool:
    span = sum(abs(s) * (n - 1) for n, s in zip(tensor.shape, tensor.strides, strict=True))
    return max(tensor.size, span) * (2 if tensor.dtype.kind == "c" else 1) >= _LARGE


def _build(
    device: OpenCLDevice, source: Source, dtype: DType, wide: bool, offered: bytes
) -> Program:
    """A kernel that needs many registers may allow a smaller work-group than its device does."""
    profile = device.profile
    group = source.group or profile.group
    width = profile.width(computed(dtype).itemsize)
    while True:
        definitions = {
            **_type_definitions(dtype),
            **source.constants,
            "HAS_FLOAT64": int(profile.has_float64),
            "ROUNDS_CORRECTLY": int(profile.rounds_correctly),
            "INDEX": "long" if wide else "int",
            "MAX_AXES": MAX_AXES,
            "WIDTH": width,
            "STINT": profile.stint,
            "GROUP": group,
        }
        lines = [*_defines(definitions), *map(text, (*_FOR_EACH_DTYPE, "access.cl"))]
        lines += [source.generated, *map(text, source.files)]
        kernels, binary = programs.build(device.context, "\n".join(lines), device.cache, offered)
        allowed = min(programs.largest_group(device.context, k) for k in kernels.values())
        if group <= allowed:
            index_dtype = np.int64 if wide else np.int32
            return Program(device.context, profile, kernels, group, width, index_dtype, binary)
        group = allowed


@functools.cache
def text(file: str) -> str:
    """With a directive that makes the compiler's log name the file."""
    return f'#line 1 "{file}"\n{resources.files(__package__).joinpath(file).read_text("utf-8")}'


def _type_definitions(dtype: DType) -> dict[str, object]:
    size = computed(dtype).itemsize
    mask = _SIGNED_TYPES[size]
    if is_float(dtype):
        value, lowest, highest = _FLOAT_TYPES[size], "(-INFINITY)", "INFINITY"
    elif dtype.kind == "i":
        largest = np.iinfo(dtype).max
        value, lowest, highest = mask, f"(-{largest} - 1)", str(largest)
    else:
        value, lowest, highest = f"u{mask}", "0", "1" if dtype.kind == "b" else f"((u{mask})-1)"
    names = ("float16", "bfloat16", "float64", "int64")
    return {
        "STORED": stored_type(dtype),
        "VALUE": value,
        "BITS": f"u{mask}",
        "MASK": mask,
        "LOWEST": lowest,
        "HIGHEST": highest,
        "IS_FLOAT": int(is_float(dtype)),
        "IS_SIGNED": int(dtype.kind == "i"),
        **{f"IS_{name.upper()}": int(dtype.name == name) for name in names},
    }
