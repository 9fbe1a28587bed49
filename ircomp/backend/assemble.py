"""LLVM modules from the generated functions, the runtime and the C interface."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from ircomp.backend.emit.branching import branching_interface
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
from ircomp.runtime.pool import USE_POOL
from ircomp.targets import Target
from ircomp.targets.features import required_bits

WEIGHTS_SECTION, WEIGHTS_POINTER = ".ircomp.weights", "ircomp.weights"
_FUNCTION_NAME = re.compile(r"^(?:define|declare) [^@\n]*@([^(\n]+)\(", re.MULTILINE)
_LEFT_TO_LIBRARY = re.compile(r"^(@rt\S+ = external|declare \S+ @rt\.).*$", re.MULTILINE)
_NAME = re.compile(r"@([\w.$-]+)")
_DEFINED = re.compile(r"^(?:(?:define|declare) [^@\n]*)?@([\w.$-]+)", re.MULTILINE)
_INTERNAL = re.compile(r"^(define|@\S+ =) internal ", re.MULTILINE)
_FUNCTION_HEAD = re.compile(r"^define internal ([^@\n]*@([^(\n]+)\([^)\n]*\))", re.MULTILINE)
_GLOBAL_HEAD = re.compile(r"^@(\S+) = internal ", re.MULTILINE)
_FEATURE_TYPE = re.compile(r"^%Feature = .*$", re.MULTILINE)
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
        can_branch=generated.can_branch,
        metadata=tuple(generated.metadata.items()),
    )


@cache
def _runtime(arch: str) -> str:
    here = Path(__file__).parent / "linux"
    names = "runtime.ll", "cores.ll", f"runtime_{arch}.ll"
    return "".join((here / name).read_text() for name in names)


def _visible(text: str) -> str:
    """To the library's other modules, and not beyond."""
    return _INTERNAL.sub(r"\1 hidden ", text)


def declarations_of(text: str) -> dict[str, str]:
    """By name, how another module declares what is internal to this one."""
    functions = {name: f"declare {head} nounwind" for head, name in _FUNCTION_HEAD.findall(text)}
    data = {name: f"@{name} = external global i8" for name in _GLOBAL_HEAD.findall(text)}
    return functions | data


@cache
def _runtime_declarations(arch: str) -> dict[str, str]:
    return declarations_of(_runtime(arch)) | {
        "rt.weights": "declare ptr @rt.weights() nounwind",
        "free": "declare void @free(ptr)",
        "strcmp": "declare i32 @strcmp(ptr, ptr)",
    }


def separate_runtime(arch: str) -> str:
    """The runtime as a module of its own, which a process need compile only once."""
    return _visible(_runtime(arch))


def separate_module(
    generated: Generated,
    definitions: Sequence[str],
    declared: Mapping[str, str],
    description: Description | None = None,
) -> str:
    """Some functions, to be linked with the runtime and with those that are ``declared``. Exactly
    one of a library's modules is given the ``description``, and holds the C interface."""
    arch = generated.variants[0].target.arch
    if description:
        definitions = [
            *_FEATURE_TYPE.findall(_runtime(arch)),
            *_around_the_functions(generated, description, WEIGHTS_POINTER),
            *definitions,
        ]
    parts = [_visible("\n".join(definitions))]
    known = set(_DEFINED.findall(parts[0]))
    for part in parts:  # What is added may need more in turn.
        for name in dict.fromkeys(_NAME.findall(part)):
            # What the runtime lacks stays undeclared: that is an exception, and not an abort.
            offered = None if name.startswith("rt.") else generated.declarations.get(name)
            line = declared.get(name) or _runtime_declarations(arch).get(name) or offered
            if line and name not in known:
                known.add(name)
                parts.append(line)
    return "\n".join([*parts, *_all_attributes(generated), ""])


def _around_the_functions(
    generated: Generated, description: Description, weights_pointer: str
) -> Iterator[str]:
    yield from _data(generated, description, weights_pointer)
    yield from _variant_choice([variant.target for variant in generated.variants])
    yield from _interface(generated, description)


def _all_attributes(generated: Generated) -> list[str]:
    return [_attributes(n, variant.target) for n, variant in enumerate(generated.variants)]


def assemble(generated: Generated, description: Description) -> str:
    """The whole library as one module."""
    text = "\n".join(
        [
            _LEFT_TO_LIBRARY.sub("", _runtime(description.arch)),
            *_around_the_functions(generated, description, f"weights.{description.prefix}"),
            *(definition for variant in generated.variants for definition in variant.definitions),
            *_all_attributes(generated),
        ]
    )
    known = set(_FUNCTION_NAME.findall(text))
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


def _data(generated: Generated, description: Description, pointer: str) -> Iterator[str]:
    yield f"@rt.guard_pages = internal constant i1 {int(generated.options.guard_pages)}"
    yield f"@rt.buffer_count = internal constant i64 {generated.buffers}"
    yield f"@rt.counter_count = internal constant i64 {generated.counters}"
    yield f"@rt.state_count = internal constant i64 {max(generated.state_words, 1)}"
    messages = [f"{e.location}: {e.message}" if e.location else e.message for e in generated.errors]
    joined = "\0".join(message.replace("\0", r"\0") for message in ["", *messages])
    yield f"@rt.messages = internal constant {_bytes(joined)}"
    yield f'@rt.json = private constant {_bytes(description.to_json())}, section "{SECTION}"'
    # The weights take this byte's place in the object file. They are reached through a pointer,
    # which spans any distance and which a program that is compiled in process can redirect.
    yield f"""@rt.first = private constant i8 0, section "{WEIGHTS_SECTION}", align {ALIGNMENT}
@{pointer} = hidden global ptr @rt.first
define internal ptr @rt.weights() alwaysinline nounwind {{
  %weights = load ptr, ptr @{pointer}, !invariant.load !{{}}
  ret ptr %weights
}}"""


def _variant_choice(targets: list[Target]) -> Iterator[str]:
    """Of the variants that fit, the best is the first of those with the most features."""
    rising = sorted(range(len(targets)), key=lambda n: (len(targets[n].features), -n))
    yield "define internal i32 @rt.best_variant() nounwind uwtable {\n  %cpu = call i256 @rt.cpu()"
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
    yield f"@rt.least_features = internal constant [{len(rows)} x %Feature] [{', '.join(rows)}]"
    opening = f"the code is for the target {least.name}, and this CPU lacks"
    yield f"@rt.unfit = internal global {_bytes(opening, len(opening) + 16 * len(rows))}"
    room = f"getelementptr (i8, ptr @rt.unfit, i64 {len(opening)})"
    yield f"@rt.unfit.room = internal constant ptr {room}"


def _interface(generated: Generated, description: Description) -> Iterator[str]:
    prefix = description.prefix
    yield f"define i32 @{prefix}_interface_version() nounwind {{ ret i32 {INTERFACE_VERSION} }}"
    yield f"define ptr @{prefix}_description() nounwind {{ ret ptr @rt.json }}"
    yield from _metadata(description)
    yield _forwarded(f"{prefix}_context_create", "rt.context_create", "ptr", ["i32"])
    yield _forwarded(f"{prefix}_context_destroy", "rt.context_destroy", "void")
    yield _forwarded(f"{prefix}_context_reset", "rt.context_reset", "void")
    yield _forwarded(f"{prefix}_context_cancel", "rt.context_cancel", "void")
    yield _forwarded(f"{prefix}_context_watch", "rt.context_watch", "void", ["ptr"] * 3)
    yield _forwarded(f"{prefix}_context_error", "rt.context_error", "ptr")
    yield _forwarded(f"{prefix}_{USE_POOL}", "rt.use_pool", "void")
    yield _forwarded(f"{prefix}_result_free", "free", "void")
    if generated.can_branch:
        yield branching_interface(prefix, len(generated.variants))
    if generated.counters:
        yield _forwarded(f"{prefix}_context_counters", "rt.counters", "ptr")
    for number, export in enumerate(description.functions):
        entries = [variant.entries[number] for variant in generated.variants]
        allocated = [n for n, is_allocated in enumerate(export.allocated) if is_allocated]
        yield from _exported(export.call, [entry.call for entry in entries], allocated)
        yield from _exported(export.shapes, [entry.shapes for entry in entries], [])


def _metadata(description: Description) -> Iterator[str]:
    """The search through a table of keys and values, which ends with a null key."""
    texts = [text for pair in description.metadata for text in pair]
    for number, text in enumerate(texts):
        yield f"@metadata.{number} = private constant {_bytes(text)}"
    table = ", ".join([*(f"ptr @metadata.{n}" for n in range(len(texts))), "ptr null"])
    yield f"""@metadata.table = private constant [{len(texts) + 1} x ptr] [{table}]
define ptr @{description.prefix}_metadata(ptr %wanted) nounwind uwtable {{
start:
  br label %look
look:
  %pair = phi ptr [@metadata.table, %start], [%next, %compare]
  %key = load ptr, ptr %pair
  %is_end = icmp eq ptr %key, null
  br i1 %is_end, label %missing, label %compare
compare:
  %order = call i32 @strcmp(ptr %key, ptr %wanted)
  %next = getelementptr ptr, ptr %pair, i64 2
  %is_same = icmp eq i32 %order, 0
  br i1 %is_same, label %found, label %look
found:
  %second = getelementptr ptr, ptr %pair, i64 1
  %value = load ptr, ptr %second
  ret ptr %value
missing:
  ret ptr null
}}"""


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
    return f"attributes #{number} = {{ nounwind uwtable {listed} }}"
