"""One LLVM module from the generated functions, the runtime and the C interface."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ircomp.backend.generated import Generated
from ircomp.backend.llvm.machine_code import BASELINE_CPU
from ircomp.plan.memory import ALIGNMENT
from ircomp.runtime.description import (
    INTERFACE_VERSION,
    MAX_INTERFACE_RANK,
    SECTION,
    Description,
    Export,
    error_fields,
)
from ircomp.targets import Target
from ircomp.targets.features import required_bits

WEIGHTS_SECTION, WEIGHTS_POINTER = ".ircomp.weights", "ircomp.weights"
_FUNCTION_NAME = re.compile(r"^(?:define|declare) [^@\n]*@([^(\n]+)\(", re.MULTILINE)
_LEFT_TO_LIBRARY = re.compile(r"^(@rt\S+ = external|declare \S+ @rt\.).*$", re.MULTILINE)
_NOT_INLINED = re.compile(r"^define internal ([^\n]*\)) nounwind( \{$.*?^\})", re.M | re.S)
_PARAMETERS = "ptr %context, ptr %arguments, ptr %results"


def identifier(text: str) -> str:
    """Letters and digits, with single underscores between them: C++ reserves double ones."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def describe(generated: Generated, prefix: str) -> Description:
    targets = [variant.target for variant in generated.variants]
    entries = generated.variants[0].entries
    # A name that C can spell is kept, and the others give way to it.
    taken = {name for entry in entries if (name := entry.signature.name) == identifier(name)}
    exports = []
    for entry in entries:
        name = stem = identifier(entry.signature.name) or "function"
        number = 1
        while name != entry.signature.name and name in taken:
            number += 1
            name = f"{stem}_{number}"
        taken.add(name)
        symbols = f"{prefix}_call_{name}", f"{prefix}_shapes_{name}"
        exports.append(Export(entry.signature, entry.allocated, *symbols))
    return Description(
        prefix,
        targets[0].arch,
        tuple(target.name for target in targets),
        tuple(exports),
        tuple(map(error_fields, generated.errors)),
        generated.counters,
        generated.has_state,
        can_cancel=True,
    )


def _runtime(arch: str) -> str:
    here = Path(__file__).parent / "linux"
    names = "runtime.ll", "cores.ll", f"runtime_{arch}.ll"
    return "".join((here / name).read_text() for name in names)


def separate_runtime(arch: str) -> str:
    """The runtime as a module of its own, which a process need compile only once."""
    return _NOT_INLINED.sub(r"define \1 nounwind\2", _runtime(arch))


def assemble(generated: Generated, description: Description, whole: bool = True) -> str:
    """Unless it is ``whole``, the module has to be loaded beside ``separate_runtime``."""
    runtime = _LEFT_TO_LIBRARY.sub("", _runtime(description.arch))
    targets = [variant.target for variant in generated.variants]
    linkage = "internal" if whole else "dso_local"
    text = "\n".join(
        [
            runtime if whole else _NOT_INLINED.sub(r"declare \1", runtime),
            *_data(generated, description, linkage),
            *_variant_choice(targets, linkage),
            *_interface(generated, description),
            *(definition for variant in generated.variants for definition in variant.definitions),
            *(_attributes(number, target) for number, target in enumerate(targets)),
        ]
    )
    known = set(_FUNCTION_NAME.findall(text))
    # A function that the runtime lacks stays undeclared: that is an exception, and not an abort.
    missing = (
        line
        for name, line in generated.declarations.items()
        if name not in known and not name.startswith("rt.")
    )
    return "\n".join([text, *missing, ""])


def _bytes(text: str, size: int = 0) -> str:
    """A C string as a typed constant, filled up to ``size``."""
    raw = (text.encode(errors="backslashreplace") + b"\0").ljust(size, b"\0")
    spelled = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%02X" % ord(found[0]), raw)
    return f'[{len(raw)} x i8] c"{spelled.decode()}"'


def _data(generated: Generated, description: Description, linkage: str) -> Iterator[str]:
    yield f"@rt.guard_pages = {linkage} constant i1 {int(generated.options.guard_pages)}"
    yield f"@rt.buffer_count = {linkage} constant i64 {generated.buffers}"
    yield f"@rt.counter_count = {linkage} constant i64 {generated.counters}"
    yield f"@rt.state_count = {linkage} constant i64 {max(generated.state_words, 1)}"
    messages = [f"{e.location}: {e.message}" if e.location else e.message for e in generated.errors]
    joined = "\0".join(message.replace("\0", r"\0") for message in ["", *messages])
    yield f"@rt.messages = {linkage} constant {_bytes(joined)}"
    yield f'@rt.json = private constant {_bytes(description.to_json())}, section "{SECTION}"'
    # The weights take this byte's place in the object file. They are reached through a pointer,
    # which spans any distance and which a program that is compiled in process can redirect.
    pointer = f"weights.{description.prefix}" if linkage == "internal" else WEIGHTS_POINTER
    yield f"""@rt.first = private constant i8 0, section "{WEIGHTS_SECTION}", align {ALIGNMENT}
@{pointer} = hidden global ptr @rt.first
define internal ptr @rt.weights() alwaysinline nounwind {{
  %weights = load ptr, ptr @{pointer}, !invariant.load !{{}}
  ret ptr %weights
}}"""


def _variant_choice(targets: list[Target], linkage: str) -> Iterator[str]:
    """Of the variants that fit, the best is the first of those with the most features."""
    rising = sorted(range(len(targets)), key=lambda n: (len(targets[n].features), -n))
    yield f"define {linkage} i32 @rt.best_variant() nounwind {{\n  %cpu = call i256 @rt.cpu()"
    best = "-1"
    for n in rising:
        bits = required_bits(targets[n].features)
        yield f"  %has{n} = and i256 %cpu, {bits}\n  %fits{n} = icmp eq i256 %has{n}, {bits}"
        yield f"  %best{n} = select i1 %fits{n}, i32 {n}, i32 {best}"
        best = f"%best{n}"
    yield f"  ret i32 {best}\n}}"
    least = targets[rising[0]]
    rows = [
        f"%Feature {{ i256 {required_bits([name])}, {_bytes(' ' + name, 16)} }}"
        for name in sorted(least.features)
    ] + ["%Feature zeroinitializer"]
    yield f"@rt.least_features = {linkage} constant [{len(rows)} x %Feature] [{', '.join(rows)}]"
    opening = f"the code is for the target {least.name}, and this CPU lacks"
    yield f"@rt.unfit = {linkage} global {_bytes(opening, len(opening) + 16 * len(rows))}"
    room = f"getelementptr (i8, ptr @rt.unfit, i64 {len(opening)})"
    yield f"@rt.unfit.room = {linkage} constant ptr {room}"


def _interface(generated: Generated, description: Description) -> Iterator[str]:
    prefix = description.prefix
    yield f"define i32 @{prefix}_interface_version() nounwind {{ ret i32 {INTERFACE_VERSION} }}"
    yield f"define ptr @{prefix}_description() nounwind {{ ret ptr @rt.json }}"
    yield _forwarded(f"{prefix}_context_create", "rt.context_create", "ptr", ["i32"])
    yield _forwarded(f"{prefix}_context_destroy", "rt.context_destroy", "void")
    yield _forwarded(f"{prefix}_context_reset", "rt.context_reset", "void")
    yield _forwarded(f"{prefix}_context_cancel", "rt.context_cancel", "void")
    yield _forwarded(f"{prefix}_context_watch", "rt.context_watch", "void", ["ptr"] * 3)
    yield _forwarded(f"{prefix}_context_error", "rt.context_error", "ptr")
    yield _forwarded(f"{prefix}_result_free", "free", "void")
    if generated.counters:
        yield _forwarded(f"{prefix}_context_counters", "rt.counters", "ptr")
    for number, export in enumerate(description.functions):
        entries = [variant.entries[number] for variant in generated.variants]
        allocated = [n for n, is_allocated in enumerate(export.allocated) if is_allocated]
        yield from _exported(export.call, [entry.call for entry in entries], allocated)
        yield from _exported(export.shapes, [entry.shapes for entry in entries], [])


def _forwarded(symbol: str, callee: str, result: str, types: Sequence[str] = ("ptr",)) -> str:
    parameters = ", ".join(f"{type} %given{n}" for n, type in enumerate(types))
    call = f"tail call {result} @{callee}({parameters})"
    body = (
        f"{call}\n  ret void" if result == "void" else f"%result = {call}\n  ret {result} %result"
    )
    return f"define {result} @{symbol}({parameters}) nounwind {{\n  {body}\n}}"


def _exported(symbol: str, variants: list[str], allocated: list[int]) -> Iterator[str]:
    """A function of the C interface. If it fails, it frees the results that it has allocated."""
    table = ", ".join(f"ptr @{name.removeprefix('@')}" for name in variants)
    yield f"@variants.{symbol} = private constant [{len(variants)} x ptr] [{table}]"
    yield f"define i32 @{symbol}({_PARAMETERS}) nounwind {{"
    for n in allocated:
        yield f"  %at{n} = getelementptr [{1 + MAX_INTERFACE_RANK} x i64], ptr %results, i64 {n}"
        yield f"  store ptr null, ptr %at{n}"
    yield f"  %status = call i32 @rt.enter({_PARAMETERS}, ptr @variants.{symbol})"
    yield "  %fine = icmp eq i32 %status, 0\n  br i1 %fine, label %done, label %failed\nfailed:"
    for n in allocated:
        yield f"  %data{n} = load ptr, ptr %at{n}\n  call void @free(ptr %data{n})"
        yield f"  store ptr null, ptr %at{n}"
    yield "  br label %done\ndone:\n  ret i32 %status\n}"


def _attributes(number: int, target: Target) -> str:
    # Without this hint LLVM splits vpdpwssd in two, to shorten a chain that nothing waits on.
    hints = ["fast-dpwssd"] if target.arch == "x86_64" else []
    attributes = {
        "target-cpu": BASELINE_CPU[target.arch],
        "target-features": ",".join(
            f"+{feature}" for feature in [*sorted(target.features), *hints]
        ),
        "tune-cpu": target.tune,
        # Some CPUs' tuning would split vectors of 512 bits in two.
        "prefer-vector-width": 8 * target.vector_bytes,
        "min-legal-vector-width": 8 * target.vector_bytes,
    }
    listed = " ".join(f'"{key}"="{value}"' for key, value in attributes.items())
    return f"attributes #{number} = {{ nounwind {listed} }}"
