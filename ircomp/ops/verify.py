"""Verifying a module that a user's pass has made.

The builder verifies each op that it adds. It cannot see whether the operands are in scope, nor an
op that was changed afterwards or made without it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.errors import Error
from ircomp.ir import Block, Function, Module, Op, Type, Value
from ircomp.ir.types import compatible
from ircomp.ops.builder import Builder, captures_of
from ircomp.ops.control import Call, GlobalLoad, GlobalStore

_ADVICE = "a Rewriter's new ops must read self[value], and not the old value"


def _listed(types: Sequence[Type]) -> str:
    return f"({', '.join(map(str, types))})"


def _check_types(values: Sequence[Value], wanted: Sequence[Value], what: str) -> None:
    found, expected = ([value.type for value in listed] for listed in (values, wanted))
    if len(found) != len(expected) or not all(map(compatible, found, expected)):
        raise Error(f"{what} {_listed(found)}, not {_listed(expected)}")


def _check_defined(values: Sequence[Value], scope: set[Value], what: str) -> None:
    for value in values:
        if not isinstance(value, Value):
            raise Error(f"{what} a {type(value).__name__}, which is not a Value")
        if not value.is_literal and value not in scope:
            name = f"%{value.name}" if value.name else f"a value of type {value.type}"
            raise Error(f"{what} {name}, which is not defined before it: {_ADVICE}")


def _check_op(op: Op, scope: set[Value], module: Module) -> None:
    name = op.kind.name
    _check_defined(op.operands, scope, f"{name} reads")
    for region in op.regions:
        _check_block(region, scope, module, f"{name} yields")
    if set(op.captures) != {value for region in op.regions for value in captures_of(region)}:
        raise Error(f"{name} has had its regions replaced: build it anew")
    _check_types(op.results, Builder().add(op.kind, op.operands, op.regions), f"{name} gives")
    if not scope.isdisjoint(op.results):
        raise Error(f"{name} occurs twice: build it anew")
    if any(result.owner is None or result.kind != op.kind for result in op.results):
        raise Error(f"{name} has the results of another op: build it anew")
    if isinstance(op.kind, GlobalLoad | GlobalStore) and op.kind.symbol not in module.globals:
        raise Error(f"{name}: there is no global @{op.kind.symbol}")
    if isinstance(op.kind, Call) and all(f.name != op.kind.callee for f in module.functions):
        raise Error(f"{name}: there is no function @{op.kind.callee}")


def _check_block(block: Block, scope: set[Value], module: Module, yields: str) -> None:
    scope.update(block.args)
    for op in block.ops:
        try:
            _check_op(op, scope, module)
        except Error as error:
            raise error.at(op.location) from None
        scope.update(op.results)
    _check_defined(block.results, scope, yields)
    scope.difference_update(block.args, *(op.results for op in block.ops))


def _check_interface(new: Function | None, old: Function) -> None:
    if new is None or not new.public:
        raise Error(f"the public function @{old.name} is gone")
    _check_types(new.body.args, old.body.args, f"@{old.name} takes")
    _check_types(new.body.results, old.body.results, f"@{old.name} returns")


def verify(module: Module, before: Module) -> None:
    """``module`` must be well formed, and be called as ``before`` is."""
    for function in module.functions:
        _check_block(function.body, set(), module, f"@{function.name} returns")
    by_name = {function.name: function for function in module.functions}
    for old in before.functions:
        if old.public:
            _check_interface(by_name.get(old.name), old)
