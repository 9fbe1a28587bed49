"""LLVM, from the text of a module to machine code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ircomp.errors import Error
from ircomp.runtime.elf import Elf

#: What the runtime is compiled for. Generated functions add their target's features.
BASELINE_CPU = {"x86_64": "x86-64", "aarch64": "generic"}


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
    _unlocked("LLVMPY_RunNewModulePassManager")(passes, module, builder)


llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def _machine(arch: str) -> Any:
    target = llvm.Target.from_triple(f"{arch}-unknown-linux-gnu")
    return target.create_target_machine(BASELINE_CPU[arch], opt=2, reloc="pic", codemodel="small")


@contextmanager
def _optimized(text: str, arch: str) -> Iterator[tuple[Any, Any]]:
    """The module and its machine. The context takes the module's types and constants with it."""
    with _machine(arch) as machine, llvm.create_context() as context:
        layout = f'target triple = "{machine.triple}" target datalayout = "{machine.target_data}" '
        with llvm.parse_assembly(layout + text, context) as module:
            module.verify()  # An exception here is better than LLVM's abort later.
            _optimize(module, machine)
            yield module, machine


def optimized_text(text: str, arch: str) -> str:
    with _optimized(text, arch) as (module, _):
        return str(module)


def assembly_text(text: str, arch: str) -> str:
    with _optimized(text, arch) as (module, machine):
        return str(machine.emit_assembly(module))


def object_code(text: str, arch: str) -> bytes:
    with _optimized(text, arch) as (module, machine):
        with ffi.OutputString() as error:
            emitted = _unlocked("LLVMPY_TargetMachineEmitToMemory")(machine, module, True, error)
            if not emitted:
                raise RuntimeError(str(error))
        start, size = ffi.lib.LLVMPY_GetBufferStart(emitted), ffi.lib.LLVMPY_GetBufferSize(emitted)
        code = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(emitted)
    return code


@cache
def _system_libraries() -> list[ctypes.CDLL]:
    return [ctypes.CDLL(name) for name in ("libm.so.6", "libpthread.so.0")]  # Both bring libc.


def imports(objects: Sequence[bytes]) -> dict[str, int]:
    """Where this process has the functions that the code calls and does not define. LLVM may have
    added calls to its own support library, which is not linked."""
    symbols = [symbol for code in objects for symbol in Elf(code).symbols()]
    defined = {"", "_GLOBAL_OFFSET_TABLE_", *(symbol.name for symbol in symbols if symbol.section)}
    addresses = {}
    for name in dict.fromkeys(symbol.name for symbol in symbols if symbol.name not in defined):
        found = [library[name] for library in _system_libraries() if hasattr(library, name)]
        if not found:
            raise Error(f"the compiled code would need {name}, which is not in libc or libm")
        addresses[name] = ctypes.cast(found[0], ctypes.c_void_p).value or 0
    return addresses


def load_objects(objects: Sequence[bytes], arch: str) -> Callable[[str], int]:
    """Load the code into this process. It stays as long as the result, which finds its symbols."""
    # llvmlite's memory manager keeps the sections within reach of each other.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(arch), use_lmm=True)
    for name, address in imports(objects).items():
        llvm.add_symbol(name, address)
    for code in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    find: Callable[[str], int] = engine.get_global_value_address
    return find
