"""Weights from .safetensors and .irpa files, or from arrays, put in place of their names."""

from __future__ import annotations

import json
import math
import operator
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ircomp.errors import Error
from ircomp.frontends.mlir import literals
from ircomp.ir import I8, Array, Module, Op, TensorType, Value
from ircomp.ir.data import Data
from ircomp.ir.derived_data import reshaped, unpacked
from ircomp.ir.file_data import File
from ircomp.ir.types import static_shape
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.scalar import Constant
from ircomp.ops.tensor import Parameter

Path: TypeAlias = str | os.PathLike[str]
Parameters: TypeAlias = Path | Sequence[Path] | Mapping[str, Any] | None

_SAFETENSORS_TYPES = {
    "BOOL": "bool", "C64": "complex64", "BF16": "bfloat16", "F4": "float4_e2m1fn",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"int{bits}" for sign in "IU" for bits in (8, 16, 32, 64)},
}  # fmt: skip
_IRPA_HEADER = struct.Struct("<4sHH8xQ8xQ6Q")
_IRPA_ENTRY = struct.Struct("<QI8xQQ24x")
_IRPA_SPLAT, _IRPA_DATA = 1, 2


class _Span(NamedTuple):
    """Bytes of a file."""

    file: File
    start: int
    size: int

    def part(self, start: int, size: int | None = None) -> _Span:
        size = self.size - start if size is None else size
        if not 0 <= start <= start + size <= self.size:
            raise ValueError("it points outside itself")
        return _Span(self.file, self.start + operator.index(start), operator.index(size))

    def read(self) -> bytes:
        return self.file.bytes_at(self.start, self.size)


class Stored(NamedTuple):
    """``size`` bytes that repeat ``raw``. An .irpa file states neither a dtype nor a shape."""

    raw: Array | _Span
    size: int
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    #: Whether the dtype is one whose elements share bytes.
    packed: bool = False


def _safetensors(data: _Span) -> Iterator[tuple[str, Stored]]:
    (length,) = struct.unpack("<Q", data.part(0, 8).read())
    for name, entry in json.loads(data.part(8, length).read()).items():
        if name != "__metadata__":
            start, stop = entry["data_offsets"]
            raw = data.part(8 + length).part(start, stop - start)
            dtype = _SAFETENSORS_TYPES.get(entry["dtype"], str(entry["dtype"]))
            yield name, Stored(raw, raw.size, dtype, tuple(entry["shape"]), entry["dtype"] == "F4")


def _irpa(data: _Span) -> Iterator[tuple[str, Stored]]:
    while True:
        header = _IRPA_HEADER.unpack(data.part(0, _IRPA_HEADER.size).read())
        magic, major, _, following, count, *spans = header
        if (magic, major) != (b"IRPA", 0):
            raise ValueError("it has an unknown header")
        table, names, storage = (data.part(*spans[n : n + 2]) for n in (0, 2, 4))
        at = 0
        for _ in range(count):
            size, kind, *where = _IRPA_ENTRY.unpack(table.part(at, _IRPA_ENTRY.size).read())
            name = names.part(*where).read().decode(errors="replace")
            details = table.part(at + _IRPA_ENTRY.size, size - _IRPA_ENTRY.size).read()
            if kind == _IRPA_DATA:
                raw = storage.part(*struct.unpack_from("<QQ", details))
                yield name, Stored(raw, raw.size)
            elif kind == _IRPA_SPLAT:
                length, pattern, period = struct.unpack_from("<Q16sB", details)
                if period not in (1, 2, 4, 8, 16):
                    raise ValueError("it has a pattern of an impossible length")
                yield name, Stored(np.frombuffer(pattern[:period], np.uint8), length)
            at += size + -size % 16
        if not following:
            return
        data = data.part(following)


def _read_file(path: str) -> dict[str, Stored]:
    file = File(path)
    try:
        entries = _irpa if file.bytes_at(0, 4) == b"IRPA" else _safetensors
        return dict(entries(_Span(file, 0, file.size)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error) as e:
        raise Error(f"{path} is not a sound .safetensors or .irpa file ({e})") from None


def _sources(parameters: Parameters) -> list[Mapping[str, Any]]:
    if isinstance(parameters, Mapping):
        return [parameters]
    paths = [parameters] if isinstance(parameters, str | os.PathLike) else parameters or []
    found: list[Mapping[str, Any]] = []
    for given in dict.fromkeys(os.fspath(path) for path in paths):
        scope, scoped, path = given.partition("=")
        if scoped and not os.path.exists(given):
            found.append({f"{scope}::{key}": entry for key, entry in _read_file(path).items()})
        else:
            found.append(_read_file(given))
    return found


def _from_array(given: Any) -> Stored:
    array = np.asarray(given)
    if array.dtype.hasobject:
        raise Error("it is not an array of numbers")
    if array.dtype.kind in "iufc":
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return Stored(raw, raw.size, array.dtype.name.removeprefix("u"), array.shape)


def _is_packed(stored: Stored, type: TensorType) -> bool:
    """Whether elements share bytes, by the rule of the format. Checks the type and the shape."""
    shape, element = static_shape(type), type.element
    if stored.dtype is None:  # IREE's runtime gives an i1 a whole byte.
        return element.bits in (2, 4)
    same = (element.dtype.name, "int8" if element.bits < 8 else "", f"int{element.bits}")
    if stored.shape == shape and stored.dtype in same[: 3 if element.kind == "int" else 2]:
        return stored.packed
    # Where a format has no such type, bytes hold each row's elements, or all of them.
    in_bytes = (*shape[:-1], shape[-1] * element.bits / 8) if shape else None
    holds_bits = stored.dtype == "int8" and element.bits in (2, 4)
    if holds_bits and stored.shape in (in_bytes, (literals.packed_bytes(type),)):
        return True
    raise Error(f"it is {stored.dtype} of shape {stored.shape}")


def _from_file(span: _Span, type: TensorType, packed: bool) -> Data | Array:
    file = span.file
    element = type.element
    shape = static_shape(type)
    if element.bits >= 8:
        return file.tensor(span.start, shape, element.dtype)
    if packed and math.prod(shape) * element.bits == span.size * 8:
        return reshaped(unpacked(file.tensor(span.start, [span.size], I8.dtype), element), shape)
    return literals.from_bytes(np.frombuffer(span.read(), np.uint8), type, packed)


def _as_tensor(stored: Stored, type: TensorType) -> Data | Array:
    packed = _is_packed(stored, type)
    element = type.element
    shape = static_shape(type)
    wanted = literals.packed_bytes(type) if packed else math.prod(shape) * element.bytes
    if stored.size != wanted:
        raise Error(f"it has {stored.size} bytes, not {wanted}")
    if isinstance(stored.raw, _Span):
        return _from_file(stored.raw, type, packed)
    if stored.raw.size == wanted:
        return literals.from_bytes(stored.raw, type, packed)
    if stored.raw.size <= element.bytes and not packed:
        one = literals.from_bytes(np.resize(stored.raw, element.bytes), element)
        return np.broadcast_to(one, shape)
    return literals.from_bytes(np.resize(stored.raw, wanted), type, packed)


class _Binder(Rewriter):
    def __init__(self, sources: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        self.sources = sources
        self.constants: dict[Parameter, Constant] = {}

    def find(self, parameter: Parameter) -> Stored:
        for name in (f"{parameter.scope}::{parameter.key}", parameter.key):
            found = [source[name] for source in self.sources if name in source]
            if len(found) > 1:
                raise Error("several files hold it: name each as SCOPE=FILE")
            if found:
                return found[0] if isinstance(found[0], Stored) else _from_array(found[0])
        raise Error("it is missing: pass the .safetensors or .irpa file that holds it")

    def visit(self, op: Op) -> Sequence[Value]:
        kind = op.kind
        if not isinstance(kind, Parameter):
            return self.copy(op)
        if kind not in self.constants:
            try:
                self.constants[kind] = Constant(kind.type, _as_tensor(self.find(kind), kind.type))
            except (Error, MemoryError, ValueError) as error:
                why = error.message if isinstance(error, Error) else "it cannot be loaded"
                message = f"the parameter '{kind.key}' must be {kind.type}, but {why}"
                raise Error(message, op.location) from None
        return self.add(self.constants[kind])


def bind_parameters(module: Module, parameters: Parameters) -> Module:
    """``module`` with a constant for each named weight. Large ones stay in their files."""
    sources = _sources(parameters)
    ops = (op for function in module.functions for op in function.body.walk())
    named = any(isinstance(op.kind, Parameter) for op in ops)
    return _Binder(sources).module(module) if named else module
