"""The loader of a module, and its declarations for TypeScript. Users' names are only ever written
as JSON strings, which keeps them text."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from importlib import resources
from urllib.parse import quote

from ircomp.backend.header import MARK
from ircomp.runtime.description import Description
from ircomp.runtime.signature import Port, Signature

_FIRST_LINE = f"// {MARK}WebAssembly."
_ARRAYS = {
    **dict.fromkeys(("float32", "complex64"), "Float32Array"),
    **dict.fromkeys(("float64", "complex128"), "Float64Array"),
    **dict.fromkeys(("float16", "bfloat16"), "Uint16Array"),
    **{f"int{bits}": f"Int{bits}Array" for bits in (8, 16, 32)},
    **{f"uint{bits}": f"Uint{bits}Array" for bits in (8, 16, 32)},
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
}
_DECLARATIONS = """\
/** Dense row-major elements. Floats under 32 bits are their bits, and complex numbers are pairs. */
export interface Tensor<Data> {
  data: Data;
  shape: number[];
}
type Scalar = number | bigint | boolean;
/** A plain array takes the argument's type, and a number stands for a tensor of rank 0. */
export type Input<Data> = { data: Data | readonly Scalar[]; shape: readonly number[] } | Scalar;

export interface Context {
  /** All functions, also those that are named `then` or like a member below. */
  functions: Functions;
  /** The source's own keys and values. */
  metadata: Record<string, string>;
  /** The same functions with a state of their own. The weights are shared. */
  context(): Model;
  /** Go back to the state before the first call. */
  reset(): void;
  /** A context with the same state, which from now on is apart from this one. */
  copy(): Model;
  /** Cut the state that grows back to this length. */
  truncate(length: number): void;
  /** Keep these rows of the state's batch, in this order. They may repeat. */
  select(rows: Iterable<number | bigint>): void;
  /** Free the context's memory now, and not when it is collected. */
  destroy(): void;
}
export type Model = Omit<Functions, keyof Context | "then"> & Context;

/** Without a `source`, the .wasm file is looked for beside the .mjs file. */
export default function load(
  source?: string | URL | Response | ArrayBuffer | ArrayBufferView,
): Promise<Model>;
"""


def loader(description: Description, file_name: str) -> str:
    address = json.dumps(f"./{quote(os.fsencode(file_name))}")
    return "\n".join(
        [
            _FIRST_LINE,
            f"const FILE = {json.dumps(file_name)};",
            f"const PREFIX = {json.dumps(description.prefix)};",
            f"const DEFAULT_SOURCE = new URL({address}, import.meta.url);",
            "",
            resources.files(__package__).joinpath("loader.mjs").read_text("utf-8"),
        ]
    )


def _array(port: Port) -> str:
    return _ARRAYS.get(port.dtype, "Uint8Array")


def _members(ports: Sequence[Port], generic: str) -> Iterator[str]:
    """A model may give a result twice, and TypeScript takes each member once."""
    for port in {port.name: port for port in ports}.values():
        sizes = ", ".join("?" if size is None else json.dumps(size) for size in port.shape)
        yield f"    {json.dumps(port.name)}: {generic}<{_array(port)}>; // {port.element} [{sizes}]"


def _function(signature: Signature) -> Iterator[str]:
    in_order = ", ".join(f"Input<{_array(port)}>" for port in signature.arguments)
    inputs = "inputs" if signature.arguments else "inputs?"
    yield f"  {json.dumps(signature.name)}: ({inputs}: [{in_order}] | {{"
    yield from _members(signature.arguments, "Input")
    yield "  }) => {"
    yield from _members(signature.results, "Tensor")
    yield "  };"


def declarations(description: Description) -> str:
    functions = (line for export in description.functions for line in _function(export.signature))
    lines = [_FIRST_LINE, "", "export interface Functions {", *functions, "}", "", _DECLARATIONS]
    return "\n".join(lines)
