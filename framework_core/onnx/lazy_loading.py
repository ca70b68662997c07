"""Reads a model's file without its large weights, which protobuf would hold twice over.

Each is replaced by a placeholder that says where it lies. This walks only the framing of large
messages. All else, and whatever is malformed, is left to protobuf.
"""

import os
from typing import BinaryIO

from google.protobuf.descriptor import Descriptor
from onnx import ModelProto, TensorProto

_LARGE = 2**12  # bytes
_MAX_DEPTH, _MAX_FIELDS = 32, 2**18  # beyond which the rest is read as it is
_VARINT, _SIZED, _FIXED = 0, 2, {1: 8, 5: 4}  # wire types, and the widths of the fixed ones
_RAW_DATA = TensorProto.DESCRIPTOR.fields_by_name["raw_data"]


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for i, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, start + i + 1
    raise ValueError


def _encoded(number: int) -> bytes:
    rest = number >> 7
    return bytes([number & 0x7F | 0x80]) + _encoded(rest) if rest else bytes([number])


class LazyReader:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream, self.size = stream, size
        self._prefix = os.urandom(16)  # so that no tensor's own bytes pass for a placeholder
        self._spans: dict[bytes, range] = {}
        self._fields = 0

    def model(self) -> bytes:
        return self._message(ModelProto.DESCRIPTOR, 0, self.size, 0)

    def span(self, raw_data: bytes) -> range | None:
        """The bytes of the file that a placeholder stands for, if it is one."""
        return self._spans.get(raw_data)

    def _read(self, start: int, end: int) -> bytes:
        self.stream.seek(start)
        return self.stream.read(end - start)

    def _field(self, start: int, end: int) -> tuple[int, int, int]:
        """Its tag, and the bounds of its contents if it has a size. Else both are its end."""
        head = self._read(start, min(start + 20, end))
        tag, length = _varint(head, 0)
        size = 0
        if tag & 7 == _SIZED:
            size, length = _varint(head, length)
        elif tag & 7 == _VARINT:
            _, length = _varint(head, length)
        else:
            length += _FIXED[tag & 7]
        if start + length + size > end:
            raise ValueError
        return tag, start + length, start + length + size

    def _message(self, kind: Descriptor, start: int, end: int, depth: int) -> bytes:
        parts, position = [], start
        while end - position >= _LARGE and self._fields < _MAX_FIELDS:
            self._fields += 1
            try:
                tag, first, last = self._field(position, end)
                field = kind.fields_by_number[tag >> 3]
            except (ValueError, KeyError):
                break
            large = last - first >= _LARGE
            if large and field is _RAW_DATA:
                contents = self._prefix + _encoded(first)
                self._spans[contents] = range(first, last)
            elif large and field.message_type and depth < _MAX_DEPTH:
                contents = self._message(field.message_type, first, last, depth + 1)
            else:
                position = last
                continue
            parts += [self._read(start, position), _encoded(tag), _encoded(len(contents)), contents]
            start = position = last
        return b"".join([*parts, self._read(start, end)])
