"""The properties: passes keep the meaning, and compiled code has it. Each raises AssertionError."""

from __future__ import annotations

import ctypes
import gc
import mmap
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from ircomp import host, pipeline
from ircomp.backend.generated import Generated
from ircomp.backend.library import jit, llvm_text
from ircomp.backend.llvm.machine_code import object_code
from ircomp.backend.systems import system_for
from ircomp.frontends.mlir import parse
from ircomp.ir import Array, Module
from ircomp.runtime.signature import Program
from ircomp.targets import Options, Target, host_target
from ircomp.testing.case import Case
from ircomp.testing.lossy import LossyBounding
from ircomp.testing.reference import Reference

_PATIENCE_SECONDS = 120


def _check_passes(
    reference: Reference, module: Module, passes: Sequence[pipeline.Pass], on: Options, each: bool
) -> Module:
    """Interpreting takes half of a trial's time. So without ``each``, earlier passes are checked
    only to find the one at fault."""
    after = []
    try:
        for entry in passes:
            module = entry.run(module, on)
            after.append((module, f"after {entry.name} for {on.target.name}"))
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


@cache
def warm_up() -> None:
    """Compile the runtime here, rather than in each child process."""
    jit(pipeline.generate(parse("func.func @main() { return }"), Options(host_target()))[0], 1)


def _generated(lowered: Module, options: Options) -> Generated:
    wary = replace(options, poison_padding=True, guard_pages=True)
    return pipeline.generate(lowered, wary, passes=())[0]


def _check_code(reference: Reference, lowered: Module, options: Options, threads: int) -> None:
    program = jit(_generated(lowered, options), threads)
    for at_end in (True, False):  # The second round also finds the first one's workspace.
        reference.play(partial(_Compiled.of, program, at_end), "compiled")
        program.reset()


def check_rest(reference: Reference, module: Module, passes: Sequence[pipeline.Pass]) -> None:
    """Check the passes that ``module`` has not been through, and the code for this machine."""
    options = Options(host_target())
    _check_code(reference, _check_passes(reference, module, passes, options, False), options, 1)


def _in_lower_precision(reference: Reference, options: Options, each: bool) -> Reference:
    """Check the passes up to the one that loses. What that one makes is then the reference."""
    *exact, lossy = pipeline.passes_until("lower-precision")
    case, through_text = reference.case, reference.through_text
    before = _check_passes(reference, case.module, exact, options, each)
    loose = Reference(replace(case, module=before), through_text, partial(LossyBounding, options))
    lowered = _check_passes(loose, before, [lossy], options, each)
    return Reference(replace(case, module=lowered), through_text)


def check_compiler(
    case: Case, target: Target, threads: int, foreign: Target | None, precision: str = "f32"
) -> None:
    """Check the passes, and the code for ``target``.

    With ``foreign``, the IR after each pass is checked, through its text, and is also lowered and
    compiled for that target.
    """
    options, each = Options(target, precision=precision), foreign is not None
    reference, portable = Reference(case, through_text=each), pipeline.PORTABLE_PASSES
    if precision != "f32":
        reference = _in_lower_precision(reference, options, each)
        portable = portable[len(pipeline.passes_until("lower-precision")) :]
    checked = partial(_check_passes, reference, each=each)
    encoded = checked(reference.case.module, portable, options)
    if foreign:
        elsewhere = replace(options, target=foreign)
        lowered = checked(encoded, pipeline.TARGET_PASSES, elsewhere)
        if foreign.arch != "gpu":
            object_code(llvm_text(_generated(lowered, elsewhere)), system_for(foreign.arch).triple)
    _check_code(reference, checked(encoded, pipeline.TARGET_PASSES, options), options, threads)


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
