"""The types of a session's inputs and outputs in NumPy's, PyTorch's and ONNX's terms."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from ircomp.onnxruntime.elements import code_of, dtype_of_type
from ircomp.onnxruntime.session import InferenceSession


def _types(session: InferenceSession) -> dict[str, str]:
    return {arg.name: arg.type for arg in (*session.get_inputs(), *session.get_outputs())}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return {arg.name: arg.type for arg in ort_session.get_inputs()}[name]

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return {arg.name: arg.type for arg in ort_session.get_outputs()}[name]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        if (dtype := dtype_of_type(ort_type)) is None:
            raise ValueError(f"{ort_type} is not a tensor of numbers")
        return dtype.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return code_of(np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return getattr(importlib.import_module("torch"), np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return np.dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {x: TypeHelper.ort_type_to_numpy_type(t) for x, t in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {x: TypeHelper.ort_type_to_torch_type(t) for x, t in _types(ort_session).items()}

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {x: TypeHelper.ort_type_to_onnx_type(t) for x, t in _types(ort_session).items()}
