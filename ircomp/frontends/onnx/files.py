"""Loading a model, and the data of its tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from ircomp.errors import Error
from ircomp.ir import I1, SCALAR_TYPES, Array, ScalarType
from ircomp.ir.types import sign_extended
from ircomp.lib import constant
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import Builder, require

_LFS_POINTER = b"version https://git-lfs"
#: A message of protobuf is smaller than this.
_LARGEST_FILE = 2**31

_ELEMENTS = {
    "BOOL": "i1", "FLOAT16": "f16", "BFLOAT16": "bf16", "FLOAT": "f32", "DOUBLE": "f64",
    "COMPLEX64": "complex<f32>", "COMPLEX128": "complex<f64>",
    "FLOAT8E8M0": "f8E8M0FNU", "FLOAT6E2M3": "f6E2M3FN", "FLOAT6E3M2": "f6E3M2FN",
    "FLOAT4E2M1": "f4E2M1FN",
    **{f"FLOAT8{form}": f"f8{form}" for form in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")},
    **{f"{sign}INT{bits}": f"i{bits}" for sign in ("", "U") for bits in (2, 4, 8, 16, 32, 64)},
}  # fmt: skip
_CODES: dict[int, str] = {code: name for name, code in TensorProto.DataType.items()}


def element_type(code: int) -> tuple[ScalarType, bool]:
    """The type that ONNX gives this number, and whether it is unsigned."""
    name = _CODES.get(code, str(code))
    require(name in _ELEMENTS, f"tensors of type {name.lower()} are not supported")
    return SCALAR_TYPES[_ELEMENTS[name]], name.startswith("UINT")


def type_code(element: ScalarType, unsigned: bool) -> int:
    codes = (code for code, name in _CODES.items() if name in _ELEMENTS)
    return next(code for code in codes if element_type(code) == (element, unsigned))


def as_text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def _refuse_pointer(start: bytes, path: object) -> None:
    require(
        not start.startswith(_LFS_POINTER),
        f"{path} is a Git LFS pointer and not the file itself: fetch that with `git lfs pull`",
    )


def load_model(path: str | os.PathLike[str]) -> ModelProto:
    """External data stays where it is."""
    try:
        require(os.path.getsize(path) < _LARGEST_FILE, f"{path} is too large for an ONNX model")
        contents = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    _refuse_pointer(contents, path)
    require(contents, f"{path} is empty")
    try:
        return onnx.load_model_from_string(contents)
    except DecodeError:
        raise Error(f"{path} is truncated or damaged, or it is not an ONNX model") from None


def _external_fields(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: as_text(entry.value) for entry in tensor.external_data}


def _location(tensor: TensorProto) -> PurePosixPath:
    return PurePosixPath(_external_fields(tensor).get("location", "").replace("\\", "/"))


def _stored_tensors(message: Message) -> Iterator[TensorProto]:
    """At any depth: in initializers, attributes, subgraphs and functions."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _stored_tensors(inner)


def external_files(model_path: str | os.PathLike[str]) -> list[Path]:
    """The files that a model names as its external data. Links are not resolved."""
    tensors = _stored_tensors(load_model(model_path))
    locations = {_location(x) for x in tensors if x.data_location == TensorProto.EXTERNAL}
    return [Path(model_path).parent / location for location in sorted(locations)]


def _external_path(tensor: TensorProto, model_path: Path | None) -> Path:
    """A model must not get at other files of the user. In the Hugging Face cache, both the model
    and its data are links into one folder of blobs."""
    location = _location(tensor)
    if model_path is None:
        raise Error(f"its external data in {location} is not loaded: give the model's path")
    rule = "external data must be in the model's folder or below"
    require(
        not location.is_absolute() and ".." not in location.parts,
        f"{rule}, which {location} is not",
    )
    path = model_path.parent / location
    target = Path(os.path.realpath(path))
    folders = Path(os.path.realpath(model_path.parent)), Path(os.path.realpath(model_path)).parent
    require(
        any(map(target.is_relative_to, folders)), f"{rule}, but {location} is a link to {target}"
    )
    return path


def _external_bytes(tensor: TensorProto, model_path: Path | None, size: int) -> Array:
    fields = _external_fields(tensor)
    path, offset = _external_path(tensor, model_path), int(fields.get("offset", 0))
    require(os.path.isfile(path), f"its external data is missing: there is no file {path}")
    require(int(fields.get("length", size)) == size, f"its external data must take {size} bytes")
    try:
        with open(path, "rb") as file:
            _refuse_pointer(file.read(len(_LFS_POINTER)), path)
        require(0 <= offset <= path.stat().st_size - size, f"{path} is truncated")
        return np.fromfile(path, np.uint8, size, offset=offset)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def _dense(tensor: TensorProto, model_path: Path | None) -> Array:
    element, _ = element_type(tensor.data_type)
    require(min(tensor.dims, default=0) >= 0, "it has a negative extent")
    if tensor.data_location == TensorProto.EXTERNAL:
        bits = 8 if element is I1 else element.bits
        raw = _external_bytes(tensor, model_path, -(-math.prod(tensor.dims) * bits // 8))
        if element.bits >= 8:
            return raw.view(element.dtype).reshape(tensor.dims)
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
    data: Array = numpy_helper.to_array(tensor)
    if element.kind == "int" and element.bits < 8:
        return np.asarray(sign_extended(data.astype(np.int8), element))
    return data.view(element.dtype)


def read_tensor(
    b: Builder, tensor: TensorProto | SparseTensorProto, model_path: Path | None
) -> Tensor:
    values = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
    try:
        element, unsigned = element_type(values.data_type)
        data = _dense(values, model_path)
        if isinstance(tensor, SparseTensorProto):
            places, whole = _dense(tensor.indices, model_path), np.zeros(tensor.dims, data.dtype)
            whole.flat[
                places if places.ndim < 2 else np.ravel_multi_index(places.T, whole.shape)
            ] = data
            data = whole
        return constant(b, data, element, unsigned)
    except (Error, ValueError, IndexError, TypeError) as error:
        reason = error.message if isinstance(error, Error) else f"its data is damaged ({error})"
        raise Error(f"tensor {as_text(values.name)!r}: {reason}") from None
