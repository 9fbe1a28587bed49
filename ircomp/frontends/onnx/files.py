"""Loading a model, and the data of its tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from ircomp.errors import Error
from ircomp.frontends.onnx.embedded import EMBEDDED, without_weights
from ircomp.ir import I1, I8, SCALAR_TYPES, Array, ScalarType
from ircomp.ir.data import Data, Held
from ircomp.ir.derived_data import reshaped, unpacked
from ircomp.ir.file_data import File
from ircomp.ir.types import sign_extended
from ircomp.lib import constant
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import Builder, require

_LFS_POINTER = b"version https://git-lfs"
_ORT_IDENTIFIER = b"ORTM"
#: A message of protobuf is smaller than this.
_LARGEST_FILE = 2**31
#: A smaller file is read faster than its weights are found.
_SMALLEST_WITH_WEIGHTS = 4 << 20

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


def _model_bytes(path: str | os.PathLike[str]) -> bytes:
    size = os.path.getsize(path)
    require(size < _LARGEST_FILE, f"{path} is too large for an ONNX model")
    if size > _SMALLEST_WITH_WEIGHTS:
        # Protobuf is left to say what is wrong with a damaged file.
        with open(path, "rb") as file, suppress(ValueError):
            return without_weights(file, size)
    return Path(path).read_bytes()


def parsed(contents: bytes, name: object) -> ModelProto:
    """``name`` stands for the model in messages."""
    _refuse_pointer(contents, name)
    require(contents, f"{name} is empty")
    require(
        contents[4:8] != _ORT_IDENTIFIER,
        f"{name} is in ONNX Runtime's own .ort format, which ircomp does not read: "
        "give it the .onnx file from which that was converted",
    )
    try:
        return onnx.load_model_from_string(contents)
    except DecodeError:
        raise Error(f"{name} is truncated or damaged, or it is not an ONNX model") from None


class ModelFiles:
    """A model's file and those of its external data, each as it was when first read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name, self.own = path, File(path)
        self._external: dict[PurePosixPath, File] = {}

    def model(self) -> ModelProto:
        """Large tensors stay where they are."""
        path = self._name
        try:
            contents = _model_bytes(path)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        return parsed(contents, path)

    def external(self, location: PurePosixPath) -> File:
        if location not in self._external:
            path = _external_path(location, Path(self._name))
            require(os.path.isfile(path), f"its external data is missing: there is no file {path}")
            file = File(path)
            _refuse_pointer(file.bytes_at(0, len(_LFS_POINTER)), path)
            self._external[location] = file
        return self._external[location]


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


def external_locations(model: ModelProto) -> list[PurePosixPath]:
    tensors = _stored_tensors(model)
    return sorted({_location(x) for x in tensors if x.data_location == TensorProto.EXTERNAL})


def external_files(model_path: str | os.PathLike[str]) -> list[Path]:
    """The files that a model names as its external data. Links are not resolved."""
    locations = external_locations(ModelFiles(model_path).model())
    return [Path(model_path).parent / location for location in locations]


def _external_path(location: PurePosixPath, model_path: Path) -> Path:
    """A model must not get at other files of the user. In the Hugging Face cache, both the model
    and its data are links into one folder of blobs."""
    rule = "external data must be in the model's folder or below"
    local = Path(location)  # Windows also reads backslashes, drives and the names of servers.
    require(not local.anchor and ".." not in local.parts, f"{rule}, which {location} is not")
    path = model_path.parent / location
    target = Path(os.path.realpath(path))
    folders = Path(os.path.realpath(model_path.parent)), Path(os.path.realpath(model_path)).parent
    require(
        any(map(target.is_relative_to, folders)), f"{rule}, but {location} is a link to {target}"
    )
    return path


def _in_memory(tensor: TensorProto, element: ScalarType) -> Data:
    data: Array = numpy_helper.to_array(tensor)
    if element.kind == "int" and element.bits < 8:
        return Held(np.asarray(sign_extended(data.astype(np.int8), element)))
    return Held(data.view(element.dtype))


def _in_file(
    tensor: TensorProto, element: ScalarType, file: File, offset: int, length: int | None
) -> Data:
    count = math.prod(tensor.dims)
    bits = 8 if element is I1 else element.bits
    size = -(-count * bits // 8)
    what = "external data" if tensor.data_location else "data"
    require(length in (None, size), f"its {what} must take {size} bytes")
    require(0 <= offset <= file.size - size, f"{file.name} is truncated")
    if element.bits >= 8:
        return file.tensor(offset, tensor.dims, element.dtype)
    if bits in (2, 4) and count * bits == size * 8:
        return reshaped(unpacked(file.tensor(offset, [size], I8.dtype), element), tensor.dims)
    raw = file.bytes_at(offset, size)
    return _in_memory(
        TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw), element
    )


def _dense(tensor: TensorProto, files: ModelFiles | None) -> Data:
    element, _ = element_type(tensor.data_type)
    require(min(tensor.dims, default=0) >= 0, "it has a negative extent")
    fields = _external_fields(tensor)
    if tensor.data_location == TensorProto.EXTERNAL:
        location = _location(tensor)
        if files is None:
            raise Error(f"its external data in {location} is not loaded: give the model's path")
        offset = int(fields.get("offset", 0))
        length = fields.get("length")
        file = files.external(location)
        return _in_file(tensor, element, file, offset, None if length is None else int(length))
    if files and EMBEDDED in fields:
        return _in_file(tensor, element, files.own, *map(int, fields[EMBEDDED].split()))
    return _in_memory(tensor, element)


def _scattered(values: Array, places: Array, shape: Sequence[int]) -> Data:
    whole = np.zeros(shape, values.dtype)
    whole.flat[places if places.ndim < 2 else np.ravel_multi_index(places.T, shape)] = values
    return Held(whole)


def read_tensor(
    b: Builder, tensor: TensorProto | SparseTensorProto, files: ModelFiles | None
) -> Tensor:
    values = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
    try:
        element, unsigned = element_type(values.data_type)
        data = _dense(values, files)
        if isinstance(tensor, SparseTensorProto):
            data = _scattered(
                data.array(), _dense(tensor.indices, files).array(), tuple(tensor.dims)
            )
        return constant(b, data, element, unsigned)
    except (Error, ValueError, IndexError, TypeError) as error:
        reason = error.message if isinstance(error, Error) else f"its data is damaged ({error})"
        raise Error(f"tensor {as_text(values.name)!r}: {reason}") from None
