"""``ircomp.kernel``, the attribute that holds a contraction's plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ircomp.frontends.mlir.reader import Reader
from ircomp.ops.builder import require
from ircomp.ops.kernel import Attention, Kernel

_TILE = {"instruction": str, "vectors": int, "rhs": int}
_PLAN = {"strategy": str, "sources": [str], "blocks": [int], "tasks": str, "alternates": bool}
_NESTED = {"attention": dict, "versions": [dict]}
_ATTENTION = {"rows": int, "keys": int, "skips_hidden_keys": bool}
#: IR that was stored before plans were binding has these fields, and is planned afresh.
_ADVISORY = {"strategy", *_TILE, "versions"}
_MOST_VECTORS, _LARGEST_BLOCK = 8, 1 << 48


def _fields(r: Reader, stated: dict[str, Any], forms: Mapping[str, Any]) -> dict[str, Any]:
    for name in stated:
        require(name in forms, f"'{name}' is not among the fields here: {', '.join(forms)}")
    return {name: r.field(stated, name, forms[name]) for name in stated}


def _checked(kernel: Kernel) -> Kernel:
    if kernel.instruction:
        require(1 <= kernel.vectors <= _MOST_VECTORS, f"vectors must be 1 to {_MOST_VECTORS}")
        require(kernel.rhs in (0, 1), "rhs must be 0 or 1")
    require(len(kernel.sources) in (0, 2), "sources must name one for the LHS and one for the RHS")
    require(len(kernel.blocks) in (0, 3), "blocks must list the rows, the columns and the depth")
    attention = kernel.attention or Attention(0, False)
    sizes = *kernel.blocks, attention.rows, attention.keys
    require(all(0 <= size <= _LARGEST_BLOCK for size in sizes), "a block's size is out of range")
    return kernel


def _version(r: Reader, stated: dict[str, Any]) -> Kernel:
    require("when" in stated, "each version of a kernel must say when it runs")
    return _checked(Kernel(**_fields(r, stated, {"when": str, **_TILE, **_PLAN})))


def read_kernel(r: Reader, stated: dict[str, Any]) -> Kernel | None:
    if stated.keys() == _ADVISORY:
        return None
    fields = _fields(r, stated, _TILE | _PLAN | _NESTED)
    if "attention" in fields:
        defaults: dict[str, Any] = {"rows": 0, "skips_hidden_keys": False}
        fields["attention"] = Attention(**defaults | _fields(r, fields["attention"], _ATTENTION))
    fields["versions"] = tuple(_version(r, version) for version in fields.get("versions", ()))
    return _checked(Kernel(**fields))
