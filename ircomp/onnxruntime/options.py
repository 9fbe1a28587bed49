"""``SessionOptions``, ``RunOptions`` and their enums. Most only tune ONNX Runtime, and are kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from numpy.typing import NDArray

from ircomp.onnxruntime import status
from ircomp.onnxruntime.environment import ignored
from ircomp.onnxruntime.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


class OrtArenaCfg:
    """ircomp plans its own memory, so the arguments are not used."""

    __init__ = ignored


class OrtMemoryInfo:
    def __init__(
        self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType
    ) -> None:
        self.name = name
        self.allocator_type = allocator_type
        self.device_id = device_id
        self.mem_type = mem_type


def _refusal(name: str, why: str) -> Callable[..., None]:
    def refuse(*arguments: Any, **named: Any) -> None:
        raise status.Fail(f"ircomp does not support {name}: {why}")

    return refuse


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]


class SessionOptions:
    def __init__(self) -> None:
        self.intra_op_num_threads = self.inter_op_num_threads = 0
        self.use_per_session_threads = True
        self.optimized_model_filepath = ""
        self.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
        self.execution_mode = ExecutionMode.ORT_SEQUENTIAL
        self.execution_order = ExecutionOrder.DEFAULT
        self.enable_cpu_mem_arena = self.enable_mem_pattern = self.enable_mem_reuse = True
        self.use_deterministic_compute = self.enable_profiling = False
        self.profile_file_prefix = "onnxruntime_profile_"
        self.logid = ""
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self._entries: dict[str, str] = {}
        self._dims: dict[str, int] = {}
        self._denoted_dims: dict[str, int] = {}
        self._initializers: dict[str, NDArray[Any]] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        if (key, value) == ("ep.context_enable", "1"):
            raise status.Fail(f"ircomp does not support {key}: `ircomp compile` writes a library")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_dims[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def has_providers(self) -> bool:
        return False

    add_provider = add_provider_for_devices = set_load_cancellation_flag = ignored
    set_provider_selection_policy = set_provider_selection_policy_delegate = ignored
    register_custom_ops_library = _refusal(
        "register_custom_ops_library", "it generates the code of every op itself"
    )
    add_external_initializers_from_files_in_memory = _refusal(
        "add_external_initializers_from_files_in_memory", "give the model's path"
    )


class RunOptions:
    def __init__(self) -> None:
        self.only_execute_path_to_fetches = False
        self.logid = ""
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self._entries: dict[str, str] = {}
        self._terminate = False
        #: For each call that is under way with these options, what cancels it.
        self._running: list[Callable[[], None]] = []

    @property
    def terminate(self) -> bool:
        return self._terminate

    @terminate.setter
    def terminate(self, is_set: bool) -> None:
        self._terminate = bool(is_set)
        for cancel in list(self._running) if is_set else ():
            cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    add_active_adapter = _refusal("add_active_adapter", "merge the adapter into the model")
