"""One LLVM module from the generated functions, the runtime and the C interface."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ircomp.codegen.features import required_bits
from ircomp.codegen.generated import ALIGNMENT, Generated
from ircomp.codegen.machine_code import BASELINE_CPU
from ircomp.errors import Error
from ircomp.runtime.description import (
    INTERFACE_VERSION,
    MAX_INTERFACE_RANK,
    SECTION,
    Description,
    Export,
    error_fields,
)
from ircomp.targets import Target

WEIGHTS_SECTION = ".ircomp.weights"
_FUNCTION_NAME = re.compile(r"^(?:define|declare) [^@\n]*@([^(\n]+)\(", re.MULTILINE)
_PARAMETERS = "ptr %context, ptr %arguments, ptr %results"


def identifier(text: str) -> str:
    """Letters and digits, with single underscores between them: C++ reserves double ones."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def describe(generated: Generated, prefix: str) -> Description:
    targets = [variant.target for variant in generated.variants]
    for target in targets:
        if target.arch not in BASELINE_CPU:
            raise Error(f"ircomp generates code for x86-64 and AArch64, not for {target.name}")
        if target.arch != targets[0].arch:
            raise Error(f"one library cannot serve both {targets[0].name} and {target.name}")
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
    )


def assemble(generated: Generated, description: Description) -> str:
    here = Path(__file__).parent
    targets = [variant.target for variant in generated.variants]
    text = "\n".join(
        [
            (here / "runtime.ll").read_text(),
            (here / f"runtime_{description.arch}.ll").read_text(),
            *_data(generated, description),
            *_variant_choice(targets),
            *_interface(generated, description),
            *(definition for variant in generated.variants for definition in variant.definitions),
            *(_attributes(number, target) for number, target in enumerate(targets)),
        ]
    )
    known = set(_FUNCTION_NAME.findall(text))
    missing = (line for name, line in generated.declarations.items() if name not in known)
    return "\n".join([text, *missing, ""])


def _bytes(text: str, size: int = 0) -> str:
    """A C string as a typed constant, filled up to ``size``."""
    raw = (text.encode(errors="backslashreplace") + b"\0").ljust(size, b"\0")
    spelled = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%02X" % ord(found[0]), raw)
    return f'[{len(raw)} x i8] c"{spelled.decode()}"'


def _data(generated: Generated, description: Description) -> Iterator[str]:
    yield f"@rt.guard_pages = private constant i1 {int(generated.options.guard_pages)}"
    yield f"@rt.buffer_count = private constant i64 {generated.buffers}"
    yield f"@rt.counter_count = private constant i64 {generated.counters}"
    messages = [f"{e.location}: {e.message}" if e.location else e.message for e in generated.errors]
    joined = "\0".join(message.replace("\0", r"\0") for message in ["", *messages])
    yield f"@rt.messages = private constant {_bytes(joined)}"
    yield f'@rt.json = private constant {_bytes(description.to_json())}, section "{SECTION}"'
    # The weights take this byte's place in the object file. They are reached through a pointer,
    # which spans any distance and which a program that is compiled in process can redirect.
    yield f'@rt.first_weight = private constant i8 0, section "{WEIGHTS_SECTION}", align {ALIGNMENT}'
    yield f"""@{description.prefix}.weights = hidden global ptr @rt.first_weight
define internal ptr @rt.weights() alwaysinline nounwind {{
  %weights = load ptr, ptr @{description.prefix}.weights, !invariant.load !{{}}
  ret ptr %weights
}}"""


def _variant_choice(targets: list[Target]) -> Iterator[str]:
    """The best variant is the one that fits and asks for the most features; else the first given."""
    rising = sorted(range(len(targets)), key=lambda n: (len(targets[n].features), -n))
    yield "define internal i32 @rt.best_variant() nounwind {\n  %cpu = call i256 @rt.cpu()"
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
    yield f"@rt.least_features = private constant [{len(rows)} x %Feature] [{', '.join(rows)}]"
    opening = f"the code is for the target {least.name}, and this CPU lacks"
    yield f"@rt.unfit = private global {_bytes(opening, len(opening) + 16 * len(rows))}"
    room = f"getelementptr (i8, ptr @rt.unfit, i64 {len(opening)})"
    yield f"@rt.unfit.room = private constant ptr {room}"


def _interface(generated: Generated, description: Description) -> Iterator[str]:
    prefix = description.prefix
    yield f"""@{prefix}_context_create = alias ptr (i32), ptr @rt.context_create
@{prefix}_context_destroy = alias void (ptr), ptr @rt.context_destroy
@{prefix}_context_error = alias ptr (ptr), ptr @rt.context_error
@{prefix}_result_free = alias void (ptr), ptr @rt.result_free
define i32 @{prefix}_interface_version() nounwind {{ ret i32 {INTERFACE_VERSION} }}
define ptr @{prefix}_description() nounwind {{ ret ptr @rt.json }}"""
    if generated.counters:
        yield f"@{prefix}_context_counters = alias ptr (ptr), ptr @rt.counters"
    for number, export in enumerate(description.functions):
        entries = [variant.entries[number] for variant in generated.variants]
        allocated = [n for n, is_allocated in enumerate(export.allocated) if is_allocated]
        yield from _exported(export.call, [entry.call for entry in entries], allocated)
        yield from _exported(export.shapes, [entry.shapes for entry in entries], [])


def _exported(symbol: str, variants: list[str], allocated: list[int]) -> Iterator[str]:
    """A function of the C interface. If it fails, it frees the results that it has allocated."""
    table = ", ".join(f"ptr @{name.removeprefix('@')}" for name in variants)
    yield f"@{symbol}.variants = private constant [{len(variants)} x ptr] [{table}]"
    yield f"define i32 @{symbol}({_PARAMETERS}) nounwind {{"
    for n in allocated:
        yield f"  %at{n} = getelementptr [{1 + MAX_INTERFACE_RANK} x i64], ptr %results, i64 {n}"
        yield f"  store ptr null, ptr %at{n}"
    yield f"  %status = call i32 @rt.enter({_PARAMETERS}, ptr @{symbol}.variants)"
    yield "  %fine = icmp eq i32 %status, 0\n  br i1 %fine, label %done, label %failed\nfailed:"
    for n in allocated:
        yield f"  %data{n} = load ptr, ptr %at{n}\n  call void @free(ptr %data{n})"
        yield f"  store ptr null, ptr %at{n}"
    yield "  br label %done\ndone:\n  ret i32 %status\n}"


def _attributes(number: int, target: Target) -> str:
    attributes = {
        "target-cpu": BASELINE_CPU[target.arch],
        "target-features": ",".join(f"+{feature}" for feature in sorted(target.features)),
        "tune-cpu": target.tune,
        # Some CPUs' tuning would split vectors of 512 bits in two.
        "prefer-vector-width": 8 * target.vector_bytes,
        "min-legal-vector-width": 8 * target.vector_bytes,
    }
    listed = " ".join(f'"{key}"="{value}"' for key, value in attributes.items())
    return f"attributes #{number} = {{ nounwind {listed} }}"
