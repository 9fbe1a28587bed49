"""``IOBinding``: inputs and outputs that are named once, for many calls."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircomp.onnxruntime.elements import dtype_of
from ircomp.onnxruntime.values import OrtValue, contents, require_cpu


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> NDArray[Any]:
    dtype = dtype_of(element_type)
    extents = [int(n) for n in shape]
    size = math.prod(extents) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise RuntimeError("only numbers can be bound by their address, which may not be null")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.ndarray(extents, dtype, memory)


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._input_names = {
            arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())
        }
        self._output_names = {arg.name for arg in session.get_outputs()}
        self._inputs: dict[str, Any] = {}
        #: None where the caller brings no memory.
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, contents(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            return self.bind_ortvalue_output(name, None)
        if element_type is None or shape is None:
            raise ValueError("an output with a buffer_ptr needs its element_type and shape")
        self.bind_ortvalue_output(name, OrtValue(_array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        if name not in self._output_names:
            raise RuntimeError(f"the model has no output {name!r}")
        self._outputs[name] = ortvalue
        self._results[name] = ortvalue or OrtValue(None)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.copy(contents(value)) for value in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The CPU's memory is always up to date."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run: Callable[[Sequence[str], Mapping[str, Any]], list[Any]]) -> None:
        if not self._outputs:
            raise RuntimeError("bind at least one output")
        for (name, bound), result in zip(
            self._outputs.items(), run([*self._outputs], self._inputs)
        ):
            if bound is None:
                self._results[name] = OrtValue(result)
                continue
            memory = bound.numpy()
            if (memory.dtype, memory.shape) != (result.dtype, result.shape):
                raise RuntimeError(
                    f"the output {name!r} is {result.dtype} of shape {result.shape}, "
                    f"but is bound to {memory.dtype} of shape {memory.shape}"
                )
            memory[...] = result
