"""Once this is imported, a module is pickled as its text."""

from __future__ import annotations

import copyreg
import importlib
from typing import Any

from ircomp.ir import Module


def _as_text(module: Module) -> tuple[Any, ...]:
    return importlib.import_module("ircomp.frontends.mlir").parse, (str(module),)


copyreg.pickle(Module, _as_text)
