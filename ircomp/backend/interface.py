"""The C interface: its symbols, and the functions that lead from them into the library."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ircomp.backend.emit.runtime_calls import PARAMETERS
from ircomp.backend.generated import Generated
from ircomp.backend.systems.system import System
from ircomp.runtime.description import (
    INTERFACE_VERSION,
    MAX_INTERFACE_RANK,
    Description,
    Export,
    error_fields,
)
from ircomp.runtime.pool import USE_POOL

_EXPORTED = re.compile(r"^define (?!internal|private|hidden)\S+ @(\w+)\(", re.MULTILINE)


def identifier(text: str) -> str:
    """Letters and digits, with single underscores between them: C++ reserves double ones."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def describe(generated: Generated, system: System, prefix: str) -> Description:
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
        can_branch=generated.can_branch,
        metadata=tuple(generated.metadata.items()),
        system=system.name,
    )


def exported_by(module: str) -> list[str]:
    return _EXPORTED.findall(module)


def c_interface(generated: Generated, description: Description) -> Iterator[str]:
    """As LLVM IR. ``header.py`` declares the same functions."""
    prefix = description.prefix
    yield f"define i32 @{prefix}_interface_version() nounwind {{ ret i32 {INTERFACE_VERSION} }}"
    yield f"define ptr @{prefix}_description() nounwind {{ ret ptr @rt.json }}"
    yield _forwarded(f"{prefix}_metadata", "rt.metadata", "ptr")
    yield _forwarded(f"{prefix}_context_create", "rt.context_create", "ptr", ["i32"])
    yield _forwarded(f"{prefix}_context_destroy", "rt.context_destroy", "void")
    yield _forwarded(f"{prefix}_context_reset", "rt.context_reset", "void")
    yield _forwarded(f"{prefix}_context_cancel", "rt.context_cancel", "void")
    yield _forwarded(f"{prefix}_context_watch", "rt.context_watch", "void", ["ptr"] * 3)
    yield _forwarded(f"{prefix}_context_error", "rt.context_error", "ptr")
    yield _forwarded(f"{prefix}_{USE_POOL}", "rt.use_pool", "void")
    yield _forwarded(f"{prefix}_result_free", "rt.free", "void")
    if generated.can_branch:
        yield _branching(prefix, len(generated.variants))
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
    return f"define {result} @{symbol}({parameters}) nounwind uwtable {{\n  {body}\n}}"


def _exported(symbol: str, variants: list[str], allocated: list[int]) -> Iterator[str]:
    """A function of the C interface. If it fails, it frees the results that it has allocated."""
    table = ", ".join(f"ptr @{name.removeprefix('@')}" for name in variants)
    yield f"@variants.{symbol} = private constant [{len(variants)} x ptr] [{table}]"
    yield f"define i32 @{symbol}({PARAMETERS}) nounwind uwtable {{"
    for n in allocated:
        yield f"  %at{n} = getelementptr [{1 + MAX_INTERFACE_RANK} x i64], ptr %results, i64 {n}"
        yield f"  store ptr null, ptr %at{n}"
    yield f"  %status = call i32 @rt.enter({PARAMETERS}, ptr @variants.{symbol})"
    yield "  %fine = icmp eq i32 %status, 0\n  br i1 %fine, label %done, label %failed\nfailed:"
    for n in allocated:
        yield f"  %data{n} = load ptr, ptr %at{n}\n  call void @rt.free(ptr %data{n})"
        yield f"  store ptr null, ptr %at{n}"
    yield "  br label %done\ndone:\n  ret i32 %status\n}"


def _branching(prefix: str, variants: int) -> str:
    """Each enters the context as a call does, and runs a function of ``emit/branching.py``."""
    tables = "\n".join(
        f"@variants.{name} = private constant [{variants} x ptr] "
        f"[{', '.join(f'ptr @{name}.{number}' for number in range(variants))}]"
        for name in ("copy", "truncate", "select")
    )
    same_for_all = ", ".join(["ptr @enter.source"] * variants)
    return f"""{tables}
@variants.enter.source = private constant [{variants} x ptr] [{same_for_all}]
define private i32 @enter.source(ptr %receiver, ptr %source, ptr %unused) nounwind uwtable {{
  %same = icmp eq ptr %receiver, %source
  br i1 %same, label %done, label %enter
enter:
  %status = call i32 @rt.enter(ptr %source, ptr %receiver, ptr null, ptr @variants.copy)
  ret i32 %status
done:
  ret i32 0
}}
define i32 @{prefix}_context_copy(ptr %receiver, ptr %source) nounwind uwtable {{
  %status = call i32 @rt.enter(ptr %receiver, ptr %source, ptr null, ptr @variants.enter.source)
  ret i32 %status
}}
define i32 @{prefix}_context_truncate(ptr %context, i64 %length) nounwind uwtable {{
  %passed = inttoptr i64 %length to ptr
  %status = call i32 @rt.enter(ptr %context, ptr %passed, ptr null, ptr @variants.truncate)
  ret i32 %status
}}
define i32 @{prefix}_context_select(ptr %context, ptr %rows, i64 %count) nounwind uwtable {{
  %passed = inttoptr i64 %count to ptr
  %status = call i32 @rt.enter(ptr %context, ptr %rows, ptr %passed, ptr @variants.select)
  ret i32 %status
}}"""
