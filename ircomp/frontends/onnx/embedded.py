"""Finding the weights that a model's own file holds, so that protobuf need not copy them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import BinaryIO

from onnx import GraphProto, ModelProto, TensorProto

#: This entry of a tensor's external data has the offset and the length of its raw data.
EMBEDDED = "ircomp.embedded"
#: Smaller fields stay in the model.
_FEWEST_BYTES = 1 << 15
_WAY_TO_DATA = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)
# Protobuf's wire types.
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number is too long")


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _reference(offset: int, length: int) -> bytes:
    tensor = TensorProto()
    tensor.external_data.add(key=EMBEDDED, value=f"{offset} {length}")
    return bytes(tensor.SerializeToString())


def _between(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def without_weights(file: BinaryIO, stop: int, way: Sequence[int] = _WAY_TO_DATA) -> bytes:
    """The message from here to ``stop``, with a reference in place of each large initializer's
    data. Raises ``ValueError`` for what it does not understand."""
    parts, copied = [], file.tell()
    while (start := file.tell()) < stop:
        key = _read_varint(file)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            _read_varint(file)
            continue
        length = _read_varint(file) if wire_type == _SIZED else _FIXED_BYTES.get(wire_type, stop)
        contents = file.tell()
        if contents + length > stop:
            raise ValueError("a field is too long")
        if number == way[0] and length >= _FEWEST_BYTES:
            if way[1:]:
                inner = without_weights(file, contents + length, way[1:])
                field = _varint(key) + _varint(len(inner)) + inner
            else:
                field = _reference(contents, length)
            parts += [_between(file, copied, start), field]
            copied = contents + length
        file.seek(contents + length)
    return b"".join([*parts, _between(file, copied, stop)])
