"""From what a user gives, such as a path or several models, to the module to compile or run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ircomp import frontends
from ircomp.analysis.signatures import signature_of
from ircomp.errors import Error
from ircomp.frontends.checkpoint import CACHES
from ircomp.frontends.models import UnknownDim
from ircomp.ir import Module
from ircomp.ir.core import INITIALIZER
from ircomp.ir.data import Data, load
from ircomp.ops.builder import require
from ircomp.ops.scalar import Constant
from ircomp.passes.join import join, main_function
from ircomp.passes.seed import with_seed
from ircomp.passes.state_pairs import check_patterns, name_pattern, with_state
from ircomp.runtime.files import MAGICS

Dims = Mapping[str, int]
State = Mapping[str, str]
#: Reads one source, with some dims fixed.
Read = Callable[[Any, Dims], Module]

_STDIN = 0


def _constants(module: Module) -> Iterator[Data]:
    ops = (op for function in module.functions for op in function.body.walk())
    return (op.kind.source for op in ops if isinstance(op.kind, Constant))


def without_files(module: Module) -> Module:
    """``module`` with its weights in memory, for one that may outlive its files."""
    load(_constants(module))
    return module


def _read_one(source: object, dims: Dims) -> Module:
    if isinstance(source, Module):
        # It may share memory with PyTorch's tensors, which may have changed since it was last used.
        for data in _constants(source):
            data.facts.clear()
    return frontends.read(source, dims)


def _with_caches(read: Read, source: object, dims: Dims) -> Module:
    """A checkpoint's keys and values are state without being asked."""
    module = read(source, dims)
    is_checkpoint = bool(paths_in(source)) and frontends.format_of(source) == "checkpoint"
    return with_state(module, CACHES) if is_checkpoint else module


def _with_own_dims(source: object, dims: Dims, read: Read) -> tuple[Module, Iterable[str]]:
    """Those of ``dims`` that the source has are fixed, and their names returned."""
    is_model = not isinstance(source, Module) and frontends.format_of(source) != "mlir"
    own = dict(dims) if is_model else {}
    while True:
        try:
            return read(source, own), own
        except UnknownDim as error:
            del own[error.name]


def _own_state(module: Module, state: State) -> State:
    main = main_function(module)
    names = [port.name for port in signature_of(main).arguments] if main else []
    return {x: state[x] for x in state if any(map(name_pattern(x).fullmatch, names))}


def _read_several(
    sources: Mapping[str, object], dims: Dims, state: State, seed: int | None, read: Read
) -> Module:
    """A dim or a pair of state applies to each source that has it."""
    require(sources, "name at least one source")
    modules, unused_dims, unused_state = {}, set(dims), set(state)
    for name, source in sources.items():
        is_name = isinstance(name, str) and name.isprintable() and name not in ("", INITIALIZER)
        require(is_name, f"{name!r} cannot be the name of a function")
        module, own_dims = _with_own_dims(source, dims, read)
        own_state = _own_state(module, state)
        unused_dims.difference_update(own_dims)
        unused_state.difference_update(own_state)
        modules[name] = with_seed(with_state(module, own_state), seed)
    for name in sorted(unused_dims):
        raise Error(f"no source has a dynamic dim {name!r}")
    for pattern in sorted(unused_state):
        raise Error(f"no argument of any source matches {pattern!r}")
    return join(modules)


def read_source(
    source: object,
    dims: Dims | None = None,
    state: State | None = None,
    seed: int | None = None,
    read: Read = _read_one,
) -> Module:
    """``source`` may map the names of functions to sources. Large weights stay in their files."""
    check_patterns(state or {})
    read = partial(_with_caches, read)
    if isinstance(source, Mapping):
        return _read_several(source, dims or {}, state or {}, seed, read)
    return with_seed(with_state(read(source, dims or {}), state), seed)


def prepare(
    source: object,
    parameters: Any = None,
    state: State | None = None,
    seed: int | None = None,
    dims: Dims | None = None,
) -> Module:
    """With its named weights in place."""
    return frontends.with_parameters(read_source(source, dims, state, seed), parameters)


# Outputs


def is_library(path: str | os.PathLike[str]) -> bool:
    if not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        return file.read(8).startswith(MAGICS)


def paths_in(given: object) -> list[str]:
    """At any depth of lists and mappings."""
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    items = given.values() if isinstance(given, Mapping) else given
    if not isinstance(items, list | tuple | ValuesView):
        return []
    return [path for item in items for path in paths_in(item)]


def _weight_files(model: str) -> Sequence[Path]:
    if model == "-" or not Path(model).exists():
        return []
    if (format := frontends.format_of(model)) == "checkpoint":
        from ircomp.frontends.checkpoint.location import files_of

        return files_of(Path(model))
    if format != "onnx" or not Path(model).is_file():
        return []
    from ircomp.frontends.onnx.files import external_files

    return external_files(model)


def _is_same(output: Path, source: str | Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samestat(output.stat(), os.stat(_STDIN if source == "-" else source))
    return False


def refuse_overwriting(output: Path, models: Sequence[str], others: Sequence[str]) -> None:
    """An output may not be one of the files that are read, or one that a model refers to. Each of
    the ``others`` may stand behind ``NAME=``."""
    if not output.is_file():
        return
    named = [text[at + 1 :] for text in others for at, sign in enumerate(text) if sign == "="]
    if any(_is_same(output, path) for path in (*models, *others, *named)):
        raise Error(f"cannot write {output}: it is the input")
    # Listing a model's weights takes as long as parsing it, so recompiling does without.
    for model in () if is_library(output) else models:
        if any(_is_same(output, path) for path in _weight_files(model)):
            raise Error(f"cannot write {output}: it holds weights of {model}")
