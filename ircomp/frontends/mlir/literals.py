"""The text of constants, turned into arrays."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ircomp.dtypes import rounded
from ircomp.errors import Error
from ircomp.ir import F64, Array, ScalarType, Type
from ircomp.ir.types import sign_extended, static_shape
from ircomp.ops.scalar import real_type

#: What stands between the quotes where a long hex string was cut out, before its number.
BLOB_MARK = "\x00blob"


class Literal(NamedTuple):
    type: Type
    data: Array


def _integers(tokens: Sequence[str], element: ScalarType) -> Array:
    named = {"true": 1, "false": 0}
    numbers = [named[t] if t in named else int(t[:40], 16 if "x" in t else 10) for t in tokens]
    for number in (min(numbers, default=0), max(numbers, default=0)):
        if not -(1 << (element.bits - 1)) <= number < 1 << element.bits:
            raise Error(f"{number} does not fit in {element}")
    wrapped = np.array([number % 2**64 for number in numbers], np.uint64)
    return sign_extended(wrapped, element) if element.bits < 8 else wrapped.astype(element.dtype)


def _floats(tokens: Sequence[str], element: ScalarType) -> Array:
    data = rounded(np.array([0.0 if "x" in t else float(t) for t in tokens]), element.dtype)
    for position, token in enumerate(tokens):
        if "x" in token:
            if not 0 <= int(token, 16) < 1 << element.bits:
                raise Error(f"{token} is not a bit pattern of {element}")
            data.view(f"u{element.bytes}")[position] = int(token, 16)
    return data


def _elements(tokens: Sequence[str], element: ScalarType) -> Array:
    try:
        if element.kind == "complex":
            return _floats(tokens, real_type(element)).view(element.dtype)
        return (_integers if element.kind == "int" else _floats)(tokens, element)
    except ValueError:
        raise Error(f"expected elements of type {element}") from None


def number(text: str, type: ScalarType | None) -> int | float:
    if type is None or type.kind == "int":
        if re.fullmatch(r"-?(\d{1,30}|0x\w{1,30})", text):
            return int(text, 16 if "x" in text else 10)
        type = F64
    return float(_elements([text], type).real[0])


def _hex_bytes(string: str, blobs: Sequence[bytes]) -> bytes:
    if match := re.fullmatch(rf'"{BLOB_MARK}(\d+)"', string):
        return blobs[int(match[1])]
    if not re.fullmatch(r'"0x([0-9a-fA-F]{2})*"', string):
        raise Error("expected a string of hexadecimal bytes")
    return bytes.fromhex(string[3:-1])


def packed_bytes(type: Type) -> int:
    """The size of a tensor whose elements share bytes, if they are narrower than one."""
    return -(-math.prod(static_shape(type)) * type.element.bits // 8)


def from_bytes(raw: Array, type: Type, packed: bool = False) -> Array:
    """A tensor over little-endian bytes, without a copy where the formats agree. If it is
    ``packed``, narrow elements share bytes, lowest bits first. Else they take one each."""
    shape, element = static_shape(type), type.element
    count = math.prod(shape)
    if raw.size != (wanted := packed_bytes(type) if packed else count * element.bytes):
        raise Error(f"{type} takes {wanted} bytes, but {raw.size} are given")
    if packed and element.bits < 8:
        shifts = np.arange(0, 8, element.bits, dtype=np.uint8)
        raw = ((raw[:, None] >> shifts) & (2**element.bits - 1)).reshape(-1)[:count]
    if element.kind == "int" and element.bits < 8:
        raw = raw != 0 if element.bits == 1 else sign_extended(raw, element)
    return raw.view(element.dtype).reshape(shape)


def _from_hex(raw: Array, type: Type) -> Array:
    """MLIR's rule: each element takes whole bytes, and the bytes of one element are a splat.
    Older versions packed ``i1``, so that one byte was a splat only if its bits were alike."""
    shape, element = static_shape(type), type.element
    count = math.prod(shape)
    if raw.size != element.bytes:
        return from_bytes(raw, type, packed=element.bits == 1 and raw.size < count)
    if element.bits == 1 and count > 1 and raw[0] not in (0, 1, 255):
        raise Error(f"versions of MLIR read this byte as different values of {type}: list them")
    return np.broadcast_to(from_bytes(raw, element), shape)


def resource(string: str, type: Type, blobs: Sequence[bytes]) -> Literal:
    """A resource is never a splat. ONNX's importer leaves 2-bit and 4-bit elements packed."""
    raw = np.frombuffer(_hex_bytes(string, blobs), np.uint8)[4:]  # An alignment comes first.
    packed = type.element.bits in (2, 4) and raw.size < math.prod(static_shape(type))
    return Literal(type, from_bytes(raw, type, packed))


def _nesting(shape: Sequence[int], leaf: str) -> str:
    for extent in reversed(shape):
        leaf = f"[{','.join([leaf] * extent)}]"
    return leaf


def dense(text: str, type: Type, blobs: Sequence[bytes]) -> Literal:
    """A scalar, a splat, nested lists or a hex string."""
    shape, text = static_shape(type), text.strip()
    if text.startswith('"'):
        return Literal(type, _from_hex(np.frombuffer(_hex_bytes(text, blobs), np.uint8), type))
    token = r"[^\s,\[\]()]+"
    data = _elements(re.findall(token, text), type.element)
    skeleton = "".join(re.sub(token, "#", text).split())
    leaf = "(#,#)" if type.element.kind == "complex" else "#"
    if skeleton == leaf:
        return Literal(type, np.broadcast_to(data[0], shape))
    if data.size != math.prod(shape) or (data.size and skeleton != _nesting(shape, leaf)):
        raise Error(f"the elements do not have the shape of {type}")
    return Literal(type, data.reshape(shape))
