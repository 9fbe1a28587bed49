"""The properties: passes keep the meaning, and compiled code has it. Each raises AssertionError."""

from __future__ import annotations

import ctypes
import gc
import mmap
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ircomp import pipeline
from ircomp.backend.assemble import assemble, describe
from ircomp.backend.generated import Generated
from ircomp.backend.library import jit
from ircomp.backend.llvm.machine_code import object_code
from ircomp.frontends import mlir
from ircomp.interp import Interpreted
from ircomp.ir import Array, Module
from ircomp.targets import Options, Target, host_target
from ircomp.testing.draft import Case
from ircomp.testing.tolerance import expected_results, wrong_elements

_PATIENCE_SECONDS = 120


class Reference:
    def __init__(self, case: Case, through_text: bool = True) -> None:
        self.case, self.expected = case, expected_results(case.module, case.arguments)
        self.through_text = through_text
        self._checked: set[str] = set()

    def compare(self, returned: Any, when: str) -> None:
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(results) != len(self.expected):
            raise AssertionError(f"{when}, there are {len(results)} results")
        for number, (found, (expected, bound)) in enumerate(zip(results, self.expected)):
            what = f"{when}, result {number}"
            if found.dtype.name in ("int2", "int4"):
                found = found.astype(np.int8)
            if (found.shape, found.dtype) != (expected.shape, expected.dtype):
                raise AssertionError(f"{what} is {found.dtype}{list(found.shape)}")
            if len(wrong := np.argwhere(wrong_elements(found, expected, bound))):
                at = tuple(wrong[0].tolist())
                raise AssertionError(
                    f"{what} is wrong in {len(wrong)} of {found.size} places: "
                    f"{list(at)} is {found[at]}, not {expected[at]} ± {bound[at]:.2g}"
                )

    def check(self, module: Module, when: str) -> None:
        text = str(module)
        if text not in self._checked:
            self._checked.add(text)
            parsed = mlir.parse(text, f"<{when}>") if self.through_text else module
            if self.through_text and str(parsed) != text:
                raise AssertionError(f"{when}, the text changes when it is parsed and printed")
            self.compare(Interpreted(parsed)["main"](*self.case.arguments), when)

    def check_passes(self, module: Module, passes: Sequence[pipeline.Pass], on: Target) -> Module:
        for entry in passes:
            module = entry.run(module, Options(on))
            self.check(module, f"after {entry.name} for {on.name}")
        return module


def check_pass(run: Callable[[Module], Module], case: Case, after: str | None = None) -> None:
    """Check that what ``run`` returns verifies, parses back and means the same.

    With ``after``, it is given the module as that pass of the default pipeline leaves it.
    """
    earlier = pipeline.passes_until(after) if after else []
    module = pipeline.run_passes(case.module, earlier, Options(host_target()))
    Reference(case).check(run(module), "after the pass")


def guarded(array: Array, at_end: bool) -> Array:
    """A read-only copy that begins or ends at a page that may not be touched."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    start = page + room - array.nbytes if at_end else page
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    protect = ctypes.CDLL(None).mprotect
    for offset, size, rights in ((0, room + 2 * page, 0), (page, room, mmap.PROT_READ)):
        protect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(size), rights)
    return copy


def check_compiler(case: Case, target: Target, threads: int, foreign: Target | None) -> None:
    """Check every pass, and the code for ``target``.

    With ``foreign``, all IR also goes through text, and is lowered and compiled for that target.
    """
    reference = Reference(case, through_text=foreign is not None)
    encoded = reference.check_passes(case.module, pipeline.PORTABLE_PASSES, target)

    def generated(machine: Target, lowered: Module) -> Generated:
        options = Options(machine, poison_padding=True, guard_pages=True)
        return pipeline.generate(lowered, options, passes=())[0]

    if foreign:
        lowered = reference.check_passes(encoded, pipeline.TARGET_PASSES, foreign)
        if foreign.arch != "gpu":
            code = generated(foreign, lowered)
            object_code(assemble(code, describe(code, "ircomp"), whole=False), foreign.arch)
    lowered = reference.check_passes(encoded, pipeline.TARGET_PASSES, target)
    main = jit(generated(target, lowered), threads)["main"]
    for at_end in (True, False):  # The second call also finds the first one's workspace.
        reference.compare(main(*(guarded(x, at_end) for x in case.arguments)), "compiled")


def isolated(check: Callable[[], None]) -> str:
    """Run ``check`` in a child process, and report how it failed, crashed or hung, if it did."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child() -> None:
        gc.disable()  # Collecting would copy the parent's pages.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE_SECONDS)
        try:
            check()
            sender.send("")
        except Exception:
            sender.send(traceback.format_exc())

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
