"""IR that has been materialized for a target, and perhaps printed and edited since."""

from __future__ import annotations

from ircomp.errors import Error
from ircomp.ir import Block, Module
from ircomp.ops.control import Call, Dispatch
from ircomp.ops.encoding import AnyEncodingChange
from ircomp.ops.movement import AnyReshape, Movement
from ircomp.ops.scan import Scan
from ircomp.ops.structured import Generic
from ircomp.ops.tensor import Empty

_PLANNED = "in IR that is planned: to have it planned afresh, remove every ircomp.kernel"


def states_kernels(module: Module) -> bool:
    kinds = (op.kind for function in module.functions for op in function.body.walk())
    return any(isinstance(kind, Generic) and kind.kernel and kind.kernel.stated() for kind in kinds)


def check_materialized(block: Block, when: str = _PLANNED, in_dispatch: bool = False) -> None:
    """Refuse what only the passes up to ``materialize-encodings`` can deal with."""
    for op in block.ops:
        fault = ""
        is_dispatch = isinstance(op.kind, Dispatch)
        computes = isinstance(op.kind, Generic | Scan | Movement | Empty)
        if isinstance(op.kind, AnyEncodingChange | Call) or (is_dispatch and in_dispatch):
            fault = "cannot stand here"
        elif computes and not in_dispatch and not isinstance(op.kind, AnyReshape):
            fault = "is in no dispatch"
        if fault:
            raise Error(f"{op.kind.name} {fault}, {when}", op.location)
        for region in () if isinstance(op.kind, Generic) else op.regions:
            check_materialized(region, when, in_dispatch or is_dispatch)
