"""The functions that ask about the whole process, or set something for it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from ircomp.onnxruntime import status

#: The release of ONNX Runtime whose interface this is.
_VERSION = "1.32.0"
CPU = "CPUExecutionProvider"
_OTHER_PROVIDERS = """Tensorrt NvTensorRTRTX CUDA MIGraphX ROCM OpenVINO Dnnl VitisAI QNN Nnapi
VSINPU Js CoreML ACL ArmNN Dml Rknpu WebNN WebGpu Xnnpack CANN Azure"""


class Settings:
    """They hold for the sessions that are made from now on."""

    seed: int | None = None
    threads = 0


def get_version_string() -> str:
    return _VERSION


def get_build_info() -> str:
    return f"ircomp, with the interface of ONNX Runtime {_VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def get_device() -> str:
    return "CPU"


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [*(f"{name}ExecutionProvider" for name in _OTHER_PROVIDERS.split()), CPU]


def get_ep_devices() -> list[Any]:
    """There is none to choose besides the default."""
    return []


def has_collective_ops() -> bool:
    return False


def warn_of_absent(providers: Sequence[Any] | None) -> None:
    """A provider is a name, or a name with its options."""
    for provider in providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name != CPU:
            warnings.warn(f"the provider {name!r} is not available: using {CPU}", stacklevel=3)


def register_execution_provider_library(name: str, path: str) -> None:
    raise status.Fail(f"register_execution_provider_library: ircomp cannot use {path}")


def set_seed(seed: int) -> None:
    Settings.seed = int(seed)


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    Settings.threads = intra_op_num_threads


def ignored(*arguments: Any, **named: Any) -> None:
    """For what only tunes ONNX Runtime, such as its logs, its allocators or a GPU."""


create_and_register_allocator = create_and_register_allocator_v2 = preload_dlls = ignored
disable_telemetry_events = enable_telemetry_events = ignored
set_default_logger_severity = set_default_logger_verbosity = ignored
