"""ONNX's standard backend interface, as ``onnx.backend.test.BackendTest`` and others use it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend import base

from ircomp.onnxruntime import InferenceSession

__all__ = ["Backend", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class _Uncached(InferenceSession):
    """A test suite has thousands of models that are run once."""

    _is_cached = False


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """``inputs`` are one array, several in order, or a mapping. Results have names too."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [arg.name for arg in self._session.get_inputs()]
            if len(given) != len(names):
                raise ValueError(f"the model takes {len(names)} inputs, not {len(given)}")
            inputs = dict(zip(names, given))
        results = base.namedtupledict("Results", [x.name for x in self._session.get_outputs()])
        return results(*self._session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(
        cls, model: ModelProto | bytes | str | os.PathLike[str], device: str = "CPU", **options: Any
    ) -> BackendRep:
        if not cls.supports_device(device):
            raise RuntimeError(f"ircomp runs on the CPU, not on {device}")
        return BackendRep(
            _Uncached(model.SerializeToString() if isinstance(model, ModelProto) else model)
        )

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """``opset_version`` is that of the node's domain."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [ValueInfoProto(name=name) for name in node.output if name]
        versions = {node.domain: 1, "": defs.onnx_opset_version()}
        versions[node.domain] = options.get("opset_version", versions[node.domain])
        model = helper.make_model(
            helper.make_graph([node], "node", ports, results),
            opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()],
        )
        return cls.prepare(model, device).run(arrays)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_node = Backend.prepare, Backend.run_node
run = run_model = Backend.run_model
