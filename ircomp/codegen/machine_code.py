"""LLVM, from the text of a module to machine code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from ircomp.errors import Error
from ircomp.runtime.elf import Elf

#: What the runtime is compiled for. Generated functions add their target's features.
BASELINE_CPU = {"x86_64": "x86-64", "aarch64": "generic"}


def _optimize(module: Any, machine: Any) -> None:
    """Generated code is vectorized and unrolled already, so it needs only to be tidied."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _machine(arch: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{arch}-unknown-linux-gnu")
    return target.create_target_machine(BASELINE_CPU[arch], opt=2, reloc="pic", codemodel="small")


def _optimized(text: str, machine: Any) -> Any:
    layout = f'target triple = "{machine.triple}" target datalayout = "{machine.target_data}" '
    # A context of its own takes the module's types and constants along when it goes.
    module = llvm.parse_assembly(layout + text, llvm.create_context())
    module.verify()  # An exception here is better than LLVM's abort later.
    _optimize(module, machine)
    return module


def optimized_text(text: str, arch: str) -> str:
    return str(_optimized(text, _machine(arch)))


def assembly_text(text: str, arch: str) -> str:
    machine = _machine(arch)
    return str(machine.emit_assembly(_optimized(text, machine)))


def object_code(text: str, arch: str) -> bytes:
    machine = _machine(arch)
    code: bytes = machine.emit_object(_optimized(text, machine))
    _imports(code)
    return code


@cache
def _system_libraries() -> list[ctypes.CDLL]:
    return [ctypes.CDLL(name) for name in ("libm.so.6", "libpthread.so.0")]  # Both bring libc.


def _imports(code: bytes) -> dict[str, int]:
    """Where this process has the functions that the code calls. LLVM may have added calls to its
    own support library, which is not linked."""
    addresses = {}
    for name in set(Elf(code).undefined_symbols()) - {"_GLOBAL_OFFSET_TABLE_"}:
        found = [library[name] for library in _system_libraries() if hasattr(library, name)]
        if not found:
            raise Error(f"the compiled code would need {name}, which is not in libc or libm")
        addresses[name] = ctypes.cast(found[0], ctypes.c_void_p).value or 0
    return addresses


def load_object(code: bytes, arch: str) -> Callable[[str], int]:
    """Load the code into this process. It stays as long as the result, which finds its symbols."""
    for name, address in _imports(code).items():
        llvm.add_symbol(name, address)
    empty = llvm.parse_assembly("", llvm.create_context())
    # llvmlite's memory manager keeps the sections within reach of each other.
    engine = llvm.create_mcjit_compiler(empty, _machine(arch), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    find: Callable[[str], int] = engine.get_global_value_address
    return find
