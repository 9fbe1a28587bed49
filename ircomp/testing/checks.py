"""The properties: passes keep the meaning, and compiled code has it. Each raises AssertionError."""

from __future__ import annotations

import ctypes
import gc
import mmap
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ircomp import host, pipeline
from ircomp.backend.generated import Generated
from ircomp.backend.library import jit, llvm_text
from ircomp.backend.llvm.machine_code import object_code
from ircomp.backend.systems import system_for
from ircomp.ir import Array, Module
from ircomp.runtime.signature import Program
from ircomp.targets import Options, Target
from ircomp.testing.case import Case
from ircomp.testing.reference import Reference

_PATIENCE_SECONDS = 120


def _check_passes(
    reference: Reference, module: Module, passes: Sequence[pipeline.Pass], on: Target, each: bool
) -> Module:
    """Interpreting takes half of a trial's time. So without ``each``, earlier passes are checked
    only to find the one at fault."""
    after = []
    try:
        for entry in passes:
            module = entry.run(module, Options(on))
            after.append((module, f"after {entry.name} for {on.name}"))
        for checked in after if each else after[-1:]:
            reference.check(*checked)
    except Exception:
        for checked in after:
            reference.check(*checked)
        raise
    return module


def _protect(start: int, size: int, is_readable: bool) -> None:
    span = ctypes.c_void_p(start), ctypes.c_size_t(size)
    if host.SYSTEM == "windows":
        rights, old = 2 if is_readable else 1, ctypes.c_uint32()  # PAGE_READONLY, PAGE_NOACCESS
        host.windows_library("kernel32").VirtualProtect(*span, rights, ctypes.byref(old))
    else:
        host.c_library().mprotect(*span, mmap.PROT_READ if is_readable else 0)


def guarded(array: Array, at_end: bool) -> Array:
    """A read-only copy that begins or ends at a page that may not be touched."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    start = page + room - array.nbytes if at_end else page
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    _protect(memory.ctypes.data, room + 2 * page, is_readable=False)
    _protect(memory.ctypes.data + page, room, is_readable=True)
    return copy


@dataclass(frozen=True, slots=True)
class _Compiled:
    program: Program
    at_end: bool

    @staticmethod
    def of(program: Program, at_end: bool, context: int) -> _Compiled:
        return _Compiled(program.context() if context else program, at_end)

    def call(self, arguments: Sequence[Array]) -> Any:
        return self.program["main"](*(guarded(x, self.at_end) for x in arguments))

    def reset(self) -> None:
        self.program.reset()


def check_compiler(case: Case, target: Target, threads: int, foreign: Target | None) -> None:
    """Check the passes, and the code for ``target``.

    With ``foreign``, the IR after each pass is checked, through its text, and is also lowered and
    compiled for that target.
    """
    reference = Reference(case, through_text=foreign is not None)
    checked = partial(_check_passes, reference, each=foreign is not None)
    encoded = checked(case.module, pipeline.PORTABLE_PASSES, target)

    def generated(machine: Target, lowered: Module) -> Generated:
        options = Options(machine, poison_padding=True, guard_pages=True)
        return pipeline.generate(lowered, options, passes=())[0]

    if foreign:
        lowered = checked(encoded, pipeline.TARGET_PASSES, foreign)
        if foreign.arch != "gpu":
            code = generated(foreign, lowered)
            object_code(llvm_text(code), system_for(foreign.arch).triple)
    lowered = checked(encoded, pipeline.TARGET_PASSES, target)
    program = jit(generated(target, lowered), threads)
    for at_end in (True, False):  # The second round also finds the first one's workspace.
        reference.play(partial(_Compiled.of, program, at_end), "compiled")
        program.reset()


def _failure_of(check: Callable[[], None]) -> str:
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return ""


def isolated(check: Callable[[], None]) -> str:
    """Run ``check`` in a child process, and report how it failed, crashed or hung, if it did.
    Windows cannot fork, but turns a crash on the caller's thread into an exception."""
    if host.SYSTEM == "windows":
        return _failure_of(check)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child() -> None:
        gc.disable()  # Collecting would copy the parent's pages.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE_SECONDS)
        sender.send(_failure_of(check))

    process = context.Process(target=child)
    process.start()
    sender.close()
    try:
        report = receiver.recv()
    except EOFError:
        report = ""
    except BaseException:
        process.kill()
        raise
    finally:
        process.join()
    if code := process.exitcode:
        return f"the process died of {signal.Signals(-code).name if code < 0 else code}"
    return str(report)
