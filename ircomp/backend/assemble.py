"""LLVM modules from the generated functions, the runtime and the C interface."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ircomp.backend.emit.branching import branching_interface
from ircomp.backend.generated import Generated
from ircomp.backend.llvm.machine_code import BASELINE_CPU
from ircomp.backend.runtime import runtime_of
from ircomp.backend.runtime.language import spelled
from ircomp.backend.systems.system import FIRST_WEIGHT, WEIGHTS_POINTER, System
from ircomp.plan.memory import ALIGNMENT
from ircomp.runtime.description import (
    INTERFACE_VERSION,
    MAX_INTERFACE_RANK,
    Description,
    Export,
    error_fields,
)
from ircomp.runtime.pool import USE_POOL
from ircomp.targets import Target
from ircomp.targets.features import required_bits

_NAME = re.compile(r"@([\w.$-]+)")
_DEFINED = re.compile(r"^(?:(?:define|declare) [^@\n]*)?@([\w.$-]+)", re.MULTILINE)
_INTERNAL = re.compile(r"^(define|@\S+ =) internal ", re.MULTILINE)
_FUNCTION_HEAD = re.compile(r"^define internal ([^@\n]*@([^(\n]+)\([^)\n]*\))", re.MULTILINE)
_GLOBAL_HEAD = re.compile(r"^@(\S+) = internal ", re.MULTILINE)
_EXPORTED = re.compile(r"^define (?!internal|private|hidden)\S+ @(\w+)\(", re.MULTILINE)
#: The words that ``rt.note_sizes`` puts between two sizes.
_RELATIONS = {"rt.not_equal": " is not ", "rt.not_at_most": " is more than "}
_PARAMETERS = "ptr %context, ptr %arguments, ptr %results"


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


def _visible(text: str) -> str:
    """To the library's other modules, and not beyond."""
    return _INTERNAL.sub(r"\1 hidden ", text)


def declarations_of(text: str) -> dict[str, str]:
    """By name, how another module declares what is internal to this one."""
    functions = {name: f"declare {head} nounwind" for head, name in _FUNCTION_HEAD.findall(text)}
    data = {name: f"@{name} = external global i8" for name in _GLOBAL_HEAD.findall(text)}
    return functions | data


def _relations() -> list[str]:
    return [f"@{name} = internal constant {spelled(words)}" for name, words in _RELATIONS.items()]


@cache
def _runtime_declarations(system: System) -> dict[str, str]:
    runtime = runtime_of(system)
    offered = [*(runtime.definitions[name] for name in runtime.offered), *_relations()]
    weights = {"rt.weights": "declare ptr @rt.weights() nounwind"}
    return declarations_of("\n".join(offered)) | weights


def separate_runtime(system: System) -> str:
    """The runtime as a module of its own, which a process need compile only once."""
    runtime = runtime_of(system)
    definitions = [
        _visible(text) if name in runtime.offered else text
        for name, text in runtime.definitions.items()
    ]
    return "\n".join([*definitions, *map(_visible, _relations()), *runtime.declarations.values()])


def separate_module(
    generated: Generated,
    system: System,
    definitions: Sequence[str],
    declared: Mapping[str, str],
    description: Description | None = None,
) -> str:
    """Some functions, to be linked with the runtime and with those that are ``declared``. Exactly
    one of a library's modules is given the ``description``, and holds the C interface."""
    if description:
        around = _around_the_functions(generated, system, description, WEIGHTS_POINTER)
        definitions = [*around, *definitions]
    parts = [_visible("\n".join(definitions))]
    known = set(_DEFINED.findall(parts[0]))
    for part in parts:  # What is added may need more in turn.
        for name in dict.fromkeys(_NAME.findall(part)):
            # What the runtime lacks stays undeclared: that is an exception, and not an abort.
            offered = None if name.startswith("rt.") else generated.declarations.get(name)
            line = declared.get(name) or _runtime_declarations(system).get(name) or offered
            if line and name not in known:
                known.add(name)
                parts.append(line)
    return "\n".join([*parts, *_all_attributes(generated), ""])


def _around_the_functions(
    generated: Generated, system: System, description: Description, weights_pointer: str
) -> Iterator[str]:
    yield from _data(generated, system, description, weights_pointer)
    yield from _target_tables([variant.target for variant in generated.variants])
    yield from _metadata_table(description)
    yield from _interface(generated, description)


def _all_attributes(generated: Generated) -> list[str]:
    return [_attributes(n, variant.target) for n, variant in enumerate(generated.variants)]


def assemble(generated: Generated, system: System, description: Description) -> str:
    """The whole library as one module."""
    runtime = runtime_of(system)
    text = "\n".join(
        [
            *runtime.definitions.values(),
            *_relations(),
            *_around_the_functions(generated, system, description, f"weights.{description.prefix}"),
            *(definition for variant in generated.variants for definition in variant.definitions),
            *_all_attributes(generated),
        ]
    )
    known = set(_DEFINED.findall(text))
    missing = (
        line
        for name, line in (generated.declarations | runtime.declarations).items()
        if name not in known and not name.startswith("rt.")
    )
    return "\n".join([text, *missing, ""])


def exported_by(module: str) -> list[str]:
    return _EXPORTED.findall(module)


def _data(
    generated: Generated, system: System, description: Description, pointer: str
) -> Iterator[str]:
    yield f"@rt.guard_pages = internal constant i1 {int(generated.options.guard_pages)}"
    yield f"@rt.buffer_count = internal constant i64 {generated.buffers}"
    yield f"@rt.counter_count = internal constant i64 {generated.counters}"
    yield f"@rt.state_count = internal constant i64 {max(generated.state_words, 1)}"
    messages = [f"{e.location}: {e.message}" if e.location else e.message for e in generated.errors]
    joined = "\0".join(message.replace("\0", r"\0") for message in ["", *messages])
    yield f"@rt.messages = internal constant {spelled(joined)}"
    json = spelled(description.to_json())
    yield f'@rt.json = private constant {json}, section "{system.description_section}"'
    # The weights take this byte's place in the object file. They are reached through a pointer,
    # which spans any distance and which a program that is compiled in process can redirect.
    place = f'section "{system.weights_section}", align {ALIGNMENT}'
    yield f"""@{FIRST_WEIGHT} = internal constant i8 0, {place}
@{pointer} = hidden global ptr @{FIRST_WEIGHT}
@rt.weights_pointer = internal constant ptr @{pointer}
define internal ptr @rt.weights() alwaysinline nounwind {{
  %weights = load ptr, ptr @{pointer}, !invariant.load !{{}}
  ret ptr %weights
}}"""


def _table(name: str, row_type: str, rows: Sequence[str]) -> str:
    listed = ", ".join(f"{row_type} {row}" for row in rows)
    return f"@{name} = internal constant [{len(rows)} x {row_type}] [{listed}], align 16"


def _target_tables(targets: list[Target]) -> Iterator[str]:
    """The runtime's ``Variant`` and ``Feature`` records. The best target is the first of those with
    the most features."""
    ranked = sorted(range(len(targets)), key=lambda n: -len(targets[n].features))
    rows = [f"{{i256 {required_bits(targets[n].features)}, i64 {n}, i64 0}}" for n in ranked]
    yield _table("rt.variants", "{i256, i64, i64}", rows)
    yield f"@rt.variant_count = internal constant i64 {len(rows)}"
    least = targets[ranked[-1]]
    rows = [
        f"{{i256 {required_bits([x])}, {spelled(' ' + x, 16)}}}" for x in sorted(least.features)
    ]
    yield _table("rt.least_features", "{i256, [16 x i8]}", [*rows, "zeroinitializer"])
    opening = f"the code is for the target {least.name}, and this CPU lacks"
    yield f"@rt.unfit = internal global {spelled(opening, len(opening) + 16 * len(rows))}"
    room = f"getelementptr (i8, ptr @rt.unfit, i64 {len(opening)})"
    yield f"@rt.unfit.room = internal constant ptr {room}"


def _metadata_table(description: Description) -> Iterator[str]:
    texts = [text for pair in description.metadata for text in pair]
    for number, text in enumerate(texts):
        yield f"@metadata.{number} = private constant {spelled(text)}"
    rows = [f"@metadata.{number}" for number in range(len(texts))]
    yield _table("rt.metadata_table", "ptr", [*rows, "null"])


def _interface(generated: Generated, description: Description) -> Iterator[str]:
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
        yield branching_interface(prefix, len(generated.variants))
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
    yield f"define i32 @{symbol}({_PARAMETERS}) nounwind uwtable {{"
    for n in allocated:
        yield f"  %at{n} = getelementptr [{1 + MAX_INTERFACE_RANK} x i64], ptr %results, i64 {n}"
        yield f"  store ptr null, ptr %at{n}"
    yield f"  %status = call i32 @rt.enter({_PARAMETERS}, ptr @variants.{symbol})"
    yield "  %fine = icmp eq i32 %status, 0\n  br i1 %fine, label %done, label %failed\nfailed:"
    for n in allocated:
        yield f"  %data{n} = load ptr, ptr %at{n}\n  call void @rt.free(ptr %data{n})"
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
    return f"attributes #{number} = {{ nounwind uwtable {listed} }}"
