"""LLVM, from the text of a module to machine code."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ircomp import host

#: What the runtime is compiled for. Generated functions add their target's features.
BASELINE_CPU = {"x86_64": "x86-64", "aarch64": "generic", "wasm32": "generic"}


class _Users:
    """The threads that are inside LLVM. A fork waits for them, or the child would find its locks
    held for ever."""

    def __init__(self) -> None:
        self._count = 0
        self._changed = threading.Condition(threading.Lock())
        release = self._changed.release
        host.register_at_fork(before=self._shut, after_in_parent=release, after_in_child=release)

    def _shut(self) -> None:
        self._changed.acquire()
        self._changed.wait_for(lambda: self._count == 0)

    def _add(self, number: int) -> None:
        with self._changed:
            self._count += number
            self._changed.notify_all()

    @contextmanager
    def entered(self) -> Iterator[None]:
        self._add(1)
        try:
            yield
        finally:
            self._add(-1)


_USERS = _Users()
_machines = threading.local()


def _unlocked(name: str) -> Any:
    """llvmlite lets one thread at a time into LLVM, which needs that only within a context."""
    return getattr(ffi.lib, name)._cfn


def _optimize(module: Any, machine: Any) -> None:
    """Generated code is vectorized and unrolled already, so it needs only to be tidied."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    with passes, builder:
        _unlocked("LLVMPY_RunNewModulePassManager")(passes, module, builder)


llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def _machine(triple: str) -> Any:
    """It takes milliseconds to learn a CPU's features, so each thread keeps its own."""
    if not hasattr(_machines, triple):
        setattr(_machines, triple, _new_machine(triple))
    return getattr(_machines, triple)


def _new_machine(triple: str) -> Any:
    target = llvm.Target.from_triple(triple)
    cpu = BASELINE_CPU[triple.partition("-")[0]]
    reloc = "static" if triple.startswith("wasm") else "pic"
    return target.create_target_machine(cpu, opt=2, reloc=reloc, codemodel="small")


@contextmanager
def _optimized(text: str, triple: str) -> Iterator[tuple[Any, Any]]:
    """The module and its machine. The context takes the module's types and constants with it."""
    with _USERS.entered(), llvm.create_context() as context:
        machine = _machine(triple)
        layout = f'target triple = "{machine.triple}" target datalayout = "{machine.target_data}" '
        with llvm.parse_assembly(layout + text, context) as module:
            module.verify()  # An exception here is better than LLVM's abort later.
            _optimize(module, machine)
            yield module, machine


def optimized_text(text: str, triple: str) -> str:
    with _optimized(text, triple) as (module, _):
        return str(module)


def assembly_text(text: str, triple: str) -> str:
    with _optimized(text, triple) as (module, machine):
        return str(machine.emit_assembly(module))


def object_code(text: str, triple: str) -> bytes:
    with _optimized(text, triple) as (module, machine):
        with ffi.OutputString() as error:
            emitted = _unlocked("LLVMPY_TargetMachineEmitToMemory")(machine, module, True, error)
            if not emitted:
                raise RuntimeError(str(error))
        start = ffi.lib.LLVMPY_GetBufferStart(emitted)
        size = ffi.lib.LLVMPY_GetBufferSize(emitted)
        code = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(emitted)
    return code
