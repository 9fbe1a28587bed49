"""The meaning of every op, in NumPy. It is the reference for every pass and for compiled code."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ircomp.analysis.signatures import signature_of
from ircomp.interp.machine import Machine
from ircomp.ir import Module
from ircomp.runtime.signature import Program, Signature, checked_arguments, returned
from ircomp.targets import Target


class Interpreted(Program):
    """``target`` matters only to ``stream.tensor.sizeof``."""

    def __init__(self, module: Module, target: Target | None = None) -> None:
        self.module, self.target = module, target
        signatures = [signature_of(function) for function in module.functions if function.public]
        super().__init__(signatures, [partial(self._call, signature) for signature in signatures])

    def _call(self, signature: Signature, *arguments: Any) -> Any:
        arrays = checked_arguments(signature, arguments)
        machine = Machine(self.module, self.target)
        machine.initialize()
        results = machine.call(signature.name, arrays)
        return returned(signature, [np.array(result, order="C") for result in results])
