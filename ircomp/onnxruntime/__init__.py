"""ONNX Runtime's Python interface on ircomp. docs/onnxruntime.md lists what differs.

Nothing here imports the compiler or ``onnx`` unless the cache lacks a model.
"""

from __future__ import annotations

import sys

from ircomp.onnxruntime import aliases
from ircomp.onnxruntime.binding import IOBinding
from ircomp.onnxruntime.environment import (
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_ep_devices,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    register_execution_provider_library,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from ircomp.onnxruntime.model import ModelMetadata, NodeArg
from ircomp.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtArenaCfg,
    OrtExecutionProviderDevicePolicy,
    OrtMemoryInfo,
    OrtMemType,
    RunOptions,
    SessionOptions,
)
from ircomp.onnxruntime.session import InferenceSession
from ircomp.onnxruntime.values import OrtDevice, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "register_execution_provider_library",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
__version__ = get_version_string()

SessionIOBinding = IOBinding


def install() -> None:
    """From now on ``import onnxruntime`` gives this module, also in multiprocessing's workers."""
    aliases.install(sys.modules[__name__])


capi = aliases.capi_of(sys.modules[__name__])
