"""Standing in for the package ``onnxruntime``: its modules' names, and its distribution."""

from __future__ import annotations

import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ircomp.onnxruntime import status

_NAME = "onnxruntime"
_SHIM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "shim")
_CAPI_MODULES = "_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection"
#: Modules that are imported only on demand.
_ALIASES = {
    "onnxruntime": "ircomp.onnxruntime",
    "onnxruntime.backend": "ircomp.onnx_backend",
    "onnxruntime.transformers": "ircomp.onnxruntime.transformers",
    "onnxruntime.transformers.io_binding_helper": (
        "ircomp.onnxruntime.transformers.io_binding_helper"
    ),
}
#: ONNX Runtime's tools that edit models. They are plain Python, and run models through this module.
_TOOLS = "datasets", "quantization", "tools", "transformers"


def _new_module(name: str, contents: dict[str, Any], is_package: bool = False) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None, is_package=is_package)
    vars(module).update(contents, **({"__path__": []} if is_package else {}))
    return module


def capi_of(package: ModuleType) -> ModuleType:
    """ONNX Runtime spreads its names over several modules. Here each of those has them all."""
    names = {name: getattr(package, name) for name in package.__all__} | status.CLASSES
    prefix = f"{package.__name__}.capi"
    inner = {name: _new_module(f"{prefix}.{name}", names) for name in _CAPI_MODULES}
    return _new_module(prefix, inner, is_package=True)


def _installed_tool(name: str) -> ModuleSpec | None:
    """From the folder of an ONNX Runtime that is installed too."""
    _, *inner = name.split(".")
    real = PathFinder.find_spec(_NAME, [entry for entry in sys.path if entry != _SHIM])
    if inner[0] not in _TOOLS or real is None or not real.submodule_search_locations:
        return None
    folder = os.path.join(real.submodule_search_locations[0], *inner[:-1])
    if inner[:-1] == ["transformers"] and folder not in sys.path:
        sys.path.append(folder)  # Those modules import each other by their bare names.
    return PathFinder.find_spec(name, [folder])


class _Finder:
    """An entry of ``sys.meta_path``, and the loader of the aliases."""

    def __init__(self, version: str) -> None:
        self._version = version

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _ALIASES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return _installed_tool(name) if name.startswith(f"{_NAME}.") else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ALIASES[module.__name__])

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Applications ask ``importlib.metadata`` whether it is installed, and in which version."""
        if re.sub("[-_.]", "", getattr(context, "name", None) or "").lower() != _NAME:
            return []
        from importlib.metadata import Distribution

        texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {self._version}\n",
            "top_level.txt": f"{_NAME}\n",
        }

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return texts.get(filename)

            def locate_file(self, path: Any) -> Any:
                from pathlib import Path

                return Path(_SHIM, path)

        return [StandIn()]


def install(package: ModuleType) -> None:
    if (loaded := sys.modules.get(_NAME)) is package:
        return
    if loaded is not None:
        message = "onnxruntime was imported before install(), and the modules that did so keep it"
        warnings.warn(message, stacklevel=3)
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    for suffix in ("", ".capi", *(f".capi.{name}" for name in _CAPI_MODULES)):
        sys.modules[_NAME + suffix] = sys.modules[package.__name__ + suffix]
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(package.__version__))
    if _SHIM not in sys.path:
        sys.path.insert(1, _SHIM)  # Programs take the first entry for their own folder.
