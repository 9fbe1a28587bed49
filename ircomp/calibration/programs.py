"""Compiling and calling the variants of a model that calibration measures."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ircomp import host, pipeline
from ircomp.calibration.samples import Call
from ircomp.errors import Error
from ircomp.ir import Array, Function, Module, Type, Value
from ircomp.ops.builder import Builder
from ircomp.ops.scalar import Constant
from ircomp.runtime.library import load
from ircomp.runtime.signature import Program
from ircomp.targets import Options

T = TypeVar("T")

#: With more weights than this, a variant is mapped from a file and need not fit into memory.
_MOST_HELD_WEIGHTS = 1 << 28


def shown(items: Iterable[T], what: str) -> Iterable[T]:
    """With a progress bar, which only a terminal sees."""
    from tqdm import tqdm

    return tqdm(items, what, disable=None, leave=False, delay=0.7)


def before_lowering(module: Module, options: Options, without: str = "") -> Module:
    passes = pipeline.passes_until("lower-precision")[:-1]
    return pipeline.run_passes(module, [x for x in passes if x.name != without], options)


def with_accessor(
    module: Module, name: str, types: Sequence[Type], body: Callable[..., Sequence[Value]]
) -> Module:
    """With one more function, by which measurements go in or out, so that no signature changes."""
    b = Builder()
    block = b.block(types, lambda *args: body(b, *args))
    for number, arg in enumerate(block.args):
        arg.name = f"arg{number}"
    return replace(module, functions=(*module.functions, Function(name, block)))


@contextmanager
def running(module: Module) -> Iterator[Program]:
    """Any loss is in the module already, so this CPU stands in for any target."""
    options = pipeline.options_of("host", "f32")
    ops = (op for function in module.functions for op in function.body.walk())
    weights = sum(op.kind.source.size for op in ops if isinstance(op.kind, Constant))
    if weights <= _MOST_HELD_WEIGHTS:
        yield pipeline.compile_in_process(module, options)
        return
    with tempfile.TemporaryDirectory(prefix="ircomp-", ignore_cleanup_errors=True) as folder:
        library = Path(folder, f"variant{host.LIBRARY_SUFFIX}")
        pipeline.compile_to_file(module, options, library)
        yield load(library, None)


def results_of(program: Program, call: Call, prepare: Callable[[], object] = tuple) -> list[Array]:
    """From a fresh state. ``prepare`` comes between the reset and the call."""
    program.reset()
    prepare()
    try:
        returned = program.numeric[call.function](*call.arguments)
    except Error as error:
        raise Error(f"{call.sample}: {error.message}", error.location) from None
    if returned is None:
        return []
    return list(returned) if isinstance(returned, tuple) else [returned]
