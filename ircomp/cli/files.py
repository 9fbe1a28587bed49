"""What the commands read: modules and arguments."""

from __future__ import annotations

import io
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from ircomp import frontends
from ircomp.analysis.signatures import signature_of
from ircomp.cli import edges
from ircomp.dtypes import named_dtype
from ircomp.errors import Error
from ircomp.ir import Array, Module
from ircomp.runtime.signature import NARROW_INTEGERS, Port, Signature, checked_arguments, in_order
from ircomp.sources import is_library, read_source


def _read(path: str, dims: Mapping[str, int]) -> Module:
    if is_library(path):
        raise Error(f"{path} is compiled code, but a model or MLIR text is needed here")
    if path != "-":
        return frontends.read(path, dims)
    from ircomp.frontends import mlir

    return frontends.read(mlir.read_stream(sys.stdin.buffer, "<stdin>"), dims)


def named_sources(args: Namespace) -> dict[str, str]:
    """The file of each function, where the command line has ``NAME=FILE``."""
    if args.more_files is None:
        return {}
    if not args.more_files and ("=" not in args.file or Path(args.file).exists()):
        return {}
    found: dict[str, str] = {}
    for text in (args.file, *args.more_files):
        name, _, path = text.partition("=")
        if not name or not path:
            args.usage_error(f"{text}: each of several sources needs a name, as in encode=a.onnx")
        if name in found:
            args.usage_error(f"two sources have the name {name}")
        found[name] = path
    return found


def read_module(args: Namespace) -> Module:
    """What the command line names. Without ``--parameters``, named weights stay names."""
    source = named_sources(args) or args.file or "-"
    module = read_source(source, dict(args.dim), dict(args.state), args.seed, _read)
    return frontends.with_parameters(module, args.parameters) if args.parameters else module


def load_module(args: Namespace) -> Module:
    """The module with its named weights in place, ready to compile."""
    return frontends.with_parameters(read_module(args))


def signatures_of(module: Module) -> dict[str, Signature]:
    """What ``Program.signatures`` will be."""
    return {f.name: signature_of(f) for f in module.functions if f.public}


def only(module: Module, name: str) -> Module:
    """``module`` with one public function."""
    return module.with_functions([replace(f, public=f.name == name) for f in module.functions])


def choose_function(signatures: Mapping[str, Signature], name: str | None) -> Signature:
    if name is None and len(signatures) == 1:
        (name,) = signatures
    wanted = name if name is not None and name in signatures else (name or "main").removeprefix("@")
    if wanted not in signatures:
        known = ", ".join(f"@{known}" for known in signatures)
        choices = f"choose one of {known}" if known else "there is none at all"
        raise Error(f"there is no public function @{wanted}: {choices}")
    return signatures[wanted]


def _number(text: str) -> complex | None:
    if text in ("true", "false"):
        return text == "true"
    for kind in (int, float, complex):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def _load_input(text: str, port: Port) -> Any:
    if not Path(text).exists() and (number := _number(text)) is not None:
        if port.shape:
            raise Error(f"%{port.name} is {port}: give a .npy file, not the number {text}")
        return number
    try:
        with open(text, "rb") as file:
            array = _read_array(file)
    except OSError as error:
        raise Error(f"cannot read {text}: {error.strerror or error}") from None
    except Exception as error:  # A damaged header fails in NumPy's tokenizer, in many ways.
        raise Error(f"{text} is not a sound .npy file ({error})") from None
    if array.dtype.kind != "V":
        return array
    dtype = named_dtype(NARROW_INTEGERS.get(port.element, port.dtype))
    return array.view(dtype) if dtype.isbuiltin != 1 and dtype.itemsize == array.itemsize else array


def _read_array(file: IO[bytes]) -> Array:
    """The format has no names for the types of ``ml_dtypes``. NumPy saves them as plain bytes,
    but f8E5M2 as a float of one byte, which it then refuses to read."""
    start = file.read(64)
    contents = io.BytesIO(re.sub(rb"'[<|]f1'", b"'|V1'", start) + file.read())
    array: Array = np.lib.format.read_array(contents, allow_pickle=False)
    return array


def load_inputs(signature: Signature, given: Sequence[str]) -> list[Array] | None:
    """Checked arguments from .npy files and numbers, if any are given."""
    if not given:
        return None
    names, in_turn, named = [port.name for port in signature.arguments], [], dict[str, str]()
    takes_strings = signature.edge and signature.translator().changes_inputs
    names = signature.translator().inputs if takes_strings else names
    for text in given:
        name = next((name for name in names if text.startswith(f"{name}=")), text.partition("=")[0])
        if "=" not in text or Path(text).exists():
            in_turn.append(text)
        elif named.setdefault(name, file := text[len(name) + 1 :]) != file:
            raise Error(f"{name!r} is given twice")
    given = in_order(signature, in_turn, named, names) if named else in_turn
    if len(given) != len(names):
        raise Error(f"{signature} takes {len(names)} inputs, not {len(given)}")
    if takes_strings:
        any_port = Port("", "i64", "int64", (), False)
        return edges.translated(signature, [_load_input(text, any_port) for text in given])
    # A number will do for a tensor of rank 0 too.
    ports = tuple(replace(port, is_tensor=bool(port.shape)) for port in signature.arguments)
    loaded = list(map(_load_input, given, ports))
    return checked_arguments(replace(signature, arguments=ports), loaded)
