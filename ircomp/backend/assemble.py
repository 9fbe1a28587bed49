"""LLVM modules from the generated functions, the runtime and the C interface."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ircomp.backend.generated import Generated
from ircomp.backend.interface import c_interface
from ircomp.backend.llvm.machine_code import BASELINE_CPU
from ircomp.backend.runtime import runtime_of
from ircomp.backend.runtime.language import spelled
from ircomp.backend.systems.system import FIRST_WEIGHT, WEIGHTS_POINTER, System
from ircomp.plan.memory import ALIGNMENT
from ircomp.runtime.description import (
    Description,
)
from ircomp.targets import Target
from ircomp.targets.features import required_bits

_NAME = re.compile(r"@([\w.$-]+)")
_DEFINED = re.compile(r"^(?:(?:define|declare) [^@\n]*)?@([\w.$-]+)", re.MULTILINE)
_INTERNAL = re.compile(r"^(define|@\S+ =) internal ", re.MULTILINE)
_FUNCTION_HEAD = re.compile(r"^define internal ([^@\n]*@([^(\n]+)\([^)\n]*\))", re.MULTILINE)
_GLOBAL_HEAD = re.compile(r"^@(\S+) = internal ", re.MULTILINE)
#: The words that ``rt.note_sizes`` puts between two sizes.
_RELATIONS = {"rt.not_equal": " is not ", "rt.not_at_most": " is more than "}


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
    yield from c_interface(generated, description)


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
