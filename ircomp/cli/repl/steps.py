"""Why a pass had nothing to do."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ircomp.analysis.bodies import is_matrix_product
from ircomp.ir import Module, Op
from ircomp.ops.control import Dispatch, GlobalStore
from ircomp.ops.encoding import AnyEncodingChange
from ircomp.ops.structured import Generic
from ircomp.pipeline import Pass
from ircomp.targets import Options


class _Need(NamedTuple):
    what: str
    is_it: Callable[[Op], bool]
    #: The passes that make it, and that leave none of it.
    maker: str = ""
    remover: str = ""


def _is_plain_product(op: Op) -> bool:
    return is_matrix_product(op) and not op.result.tensor.encoding


_DISPATCH = _Need("dispatch", lambda op: isinstance(op.kind, Dispatch), "form-dispatches")
_ENCODING = _Need(
    "encoding",
    lambda op: isinstance(op.kind, AnyEncodingChange),
    "set-encoding",
    "materialize-encodings",
)
_LINALG = _Need("linalg op", lambda op: isinstance(op.kind, Generic))
_CONTRACTION = _Need("contraction", is_matrix_product)
_NEEDS = {
    "fuse-elementwise": [_LINALG],
    "defer-divisions": [_CONTRACTION, _Need("division", lambda op: op.kind.name == "arith.divf")],
    "narrow-contractions": [_Need("integer product", lambda op: op.kind.name == "arith.muli")],
    "encode-state": [_Need("state", lambda op: isinstance(op.kind, GlobalStore))],
    "form-dispatches": [_LINALG],
    "clone-producers": [_DISPATCH],
    "set-encoding": [_CONTRACTION, _Need("contraction without an encoding", _is_plain_product)],
    "propagate-encodings": [_CONTRACTION, _ENCODING],
    "hoist-encodings": [_CONTRACTION, _DISPATCH, _ENCODING],
    "fuse-encodings": [_CONTRACTION, _DISPATCH, _ENCODING],
    "materialize-encodings": [_CONTRACTION, _ENCODING],
    "plan-memory": [_DISPATCH],
    "tile-and-fuse": [_LINALG],
}


def obstacle(entry: Pass, module: Module, earlier: list[str]) -> str:
    """Why the pass cannot apply, if that is plain. ``earlier`` are the passes that have run."""
    ops = [op for function in module.functions for op in function.body.walk()]
    for need in _NEEDS.get(entry.name, ()):
        if not any(map(need.is_it, ops)):
            if need.remover in earlier:
                return f"{need.remover} has left no {need.what}"
            is_early = need.maker and need.maker not in earlier
            return f"there is no {need.what}" + (f" before {need.maker}" if is_early else "")
    return ""


def why_idle(entry: Pass, module: Module, earlier: list[str], options: Options) -> str:
    if entry.own:
        return "it returned the same IR"
    if entry.name in options.skip:
        return "it is skipped"
    if entry.name == "lower-precision" and options.precision == "f32":
        return "the precision is f32, and `precision` sets a lower one"
    if reason := obstacle(entry, module, earlier):
        return reason
    if entry.name in earlier:
        return "it has run already"
    return f'nothing here fits "{entry.summary}"'
