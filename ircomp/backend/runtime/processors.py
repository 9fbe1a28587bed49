"""What the runtime needs of each architecture. ``targets/features.py`` gives features' bits."""

from collections.abc import Callable

from ircomp.backend.runtime.language import (
    I32,
    U32,
    U64,
    U256,
    Bool,
    Pointer,
    call,
    instruction,
    module,
    run,
    seldom_run,
    select,
    stack,
    statement,
    variable,
    when,
)


class Processor:
    """One that has no optional features and no floating-point modes."""

    #: The floating-point environment that a program starts with.
    default_floats = 0

    def pause(self) -> None:
        """A hint in a loop that spins."""

    def exchange_floats(self, new: U64) -> U64:
        return new

    def features(self) -> U256:
        return U256(0)


class AArch64(Processor):
    def __init__(self, features: Callable[[], U256]) -> None:
        """Only the system can tell the features."""
        self._features = features

    def pause(self) -> None:
        run("llvm.aarch64.hint", 1)  # yield

    def exchange_floats(self, new: U64) -> U64:
        """The control register is the low half, and the status register the high one."""
        control, status = call(U64, "llvm.aarch64.get.fpcr"), call(U64, "llvm.aarch64.get.fpsr")
        run("llvm.aarch64.set.fpcr", new & 0xFFFFFFFF)
        run("llvm.aarch64.set.fpsr", new >> 32)
        return status << 32 | control

    def features(self) -> U256:
        return self._features()


class X86(Processor):
    default_floats = 0x1F80

    def pause(self) -> None:
        run("llvm.x86.sse2.pause")

    def exchange_floats(self, new: U64) -> U64:
        old, wanted = variable(U32(0)), variable(U32.of(new))
        run("llvm.x86.sse.stmxcsr", old.address)
        run("llvm.x86.sse.ldmxcsr", wanted.address)
        return U64.of(old.value)

    def features(self) -> U256:
        return x86_features()


_EAX, _EBX, _ECX = range(3)
_EXTENDED_LEAVES = 0x80000000
_OSXSAVE = 27
#: The leaf, subleaf and register of each word of the features. XCR0 follows.
_WORDS = [(1, 0, _ECX), (7, 0, _EBX), (7, 0, _ECX), (7, 1, _EAX), (_EXTENDED_LEAVES + 1, 0, _ECX)]


def machine_code(head: str, code: str) -> str:
    """The definition of a function from its bytes, since llvmlite assembles only for the host."""
    raw = bytes.fromhex(code)
    escaped = "".join(f"\\{byte:02X}" for byte in raw)
    prologue = f'prologue [{len(raw)} x i8] c"{escaped}"'
    return f"define internal {head} naked noinline nounwind {prologue} {{\nunreachable\n}}"


def _system_v_routine(name: str, result: str, parameters: str, code: str) -> str:
    """The convention is System V's on every system."""
    callee = f"x86_64_sysvcc {result} @rt.{name}"
    module().definitions[f"rt.{name}"] = machine_code(f"{callee}({parameters})", code)
    return callee


def _cpuid(leaf: U32, subleaf: I32, registers: Pointer) -> None:
    # push rbx; mov eax, edi; mov ecx, esi; mov r8, rdx; cpuid; store eax, ebx, ecx at r8; pop rbx
    code = "53 89F8 89F1 4989D0 0FA2 418900 41895804 41894808 5B C3"
    callee = _system_v_routine("cpuid", "void", "i32, i32, ptr", code)
    statement(f"call {callee}({leaf}, {subleaf}, {registers})")


def _xcr0() -> U32:
    code = "31C9 0F01D0 C3"  # xor ecx, ecx; xgetbv
    return instruction(U32, f"call {_system_v_routine('xgetbv', 'i32', '', code)}()")


@seldom_run
def cpuid_word(leaf: U32, subleaf: I32, register: U64) -> U32:
    """Zero if the CPU has no such leaf."""
    registers = stack(3 * U32.size)
    _cpuid(leaf & _EXTENDED_LEAVES, I32(0), registers)
    highest = registers.place(U32, _EAX).value
    _cpuid(leaf, subleaf, registers)
    return select(leaf <= highest, registers.place(U32, register).value, 0)


@seldom_run
def x86_features() -> U256:
    found = variable(U256(0))
    for number, word in enumerate(_WORDS):
        found.address.place(U32, number).value = cpuid_word(*word)
    with when(Bool.of(found.address.place(U32).value >> _OSXSAVE)):
        found.address.place(U32, len(_WORDS)).value = _xcr0()
    return found.value
