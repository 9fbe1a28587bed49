"""PyTorch's symbolic sizes, and the conditions on them that a graph was traced under."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import sympy

from ircomp.errors import Error, Unsupported
from ircomp.frontends.torch.arithmetic import FUNCTIONS, MATH_FUNCTIONS
from ircomp.frontends.torch.numbers import Number, term
from ircomp.ir import I1, Requirement, Size, index
from ircomp.lib import Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.control import Assert

#: By the names of SymPy's classes.
_OPERATORS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": lambda x, y: x + y, "Mul": lambda x, y: x * y,
    "Min": index.minimum, "Max": index.maximum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), index.OPERATORS["floordiv"]),
    **dict.fromkeys(("Mod", "PythonMod"), index.OPERATORS["mod"]),
}  # fmt: skip
#: PyTorch traces every dynamic size as if it were at least this, and runs smaller ones too.
_ASSUMED_LEAST = 2


def expression(size: Any) -> sympy.Expr:
    """Of an ``int`` or a ``torch.SymInt``."""
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


class Symbols:
    """The size that each of PyTorch's symbols stands for."""

    def __init__(self, known: Mapping[sympy.Symbol, Size] = {}) -> None:
        self.known = dict(known)

    def size(self, x: sympy.Expr) -> Size | None:
        """None if it has an unknown symbol, or an operator that sizes do not have."""
        if x.is_Integer:
            return int(x)
        if x.is_Symbol:
            return self.known.get(x)
        operands = [size for size in map(self.size, x.args) if size is not None]
        if len(operands) < len(x.args):
            return None
        if x.is_Pow and isinstance(operands[1], int) and operands[1] > 0:
            return index.product([operands[0]] * operands[1])
        operator = _OPERATORS.get(type(x).__name__)
        return reduce(operator, operands) if operator else None

    def solve(self, x: sympy.Expr, size: Size) -> None:
        """Learn a new symbol from a size that is ``a * symbol + b``."""
        offset, rest = x.as_coeff_Add()
        factor, symbol = rest.as_coeff_Mul()
        if symbol.is_Symbol and factor.is_Integer and factor > 0:
            self.known.setdefault(symbol, (size - int(offset)) // int(factor))

    def pinned(self, x: Tensor, shape: Any, message: str) -> Tensor:
        """``x``, with PyTorch's expressions for its extents. Those hold under conditions that
        ircomp does not know, so they are simpler, and show more extents to be equal."""
        wanted = []
        for own, theirs in zip(x.shape, map(expression, shape), strict=True):
            if theirs.is_Symbol:
                self.known.setdefault(theirs, own)
            size = self.size(theirs)
            if size is not None:
                build.assert_equal(x.b, own, size, message)
            wanted.append(own if size is None or isinstance(own, int) else size)
        return x if tuple(wanted) == x.shape else x.window([0] * x.rank, wanted)


def check_bounds(b: Builder, name: str, size: Size, bounds: Any, is_dim: bool) -> None:
    needed = []
    if bounds.lower.is_Integer and (bounds.lower > _ASSUMED_LEAST or not is_dim):
        needed.append(Requirement.at_most(int(bounds.lower), size, f"{name} is too small"))
    if bounds.upper.is_Integer:
        needed.append(Requirement.at_most(size, int(bounds.upper), f"{name} is too large"))
    for requirement in needed:
        if isinstance(size, int) and not requirement.is_certain:
            raise Unsupported(requirement.message + requirement.ending.format(*requirement[:2]))
        build.check(b, requirement)


# Guards are Python's text, such as ``L['x'].size()[0] % 2 == 0``.

_GUARD_OPERATIONS = {
    "Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv",
    "Mod": "mod", "Pow": "pow", "USub": "neg", "Not": "sym_not", "And": "and_", "Or": "or_",
    "Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge",
    "min": "sym_min", "max": "sym_max", "float": "sym_float", "int": "sym_int",
    "LShift": "lshift", "RShift": "rshift", "BitAnd": "and_", "BitOr": "or_", "BitXor": "xor",
    "UAdd": "pos", **{name: name for name in FUNCTIONS},
}  # fmt: skip
#: With the numbers of operands that each can have.
_GUARD_CALLS = {
    **dict.fromkeys("abs int float floor ceil trunc sym_int sym_float".split(), range(1, 2)),
    **dict.fromkeys(MATH_FUNCTIONS, range(1, 2)),
    **dict.fromkeys("min max sym_min sym_max".split(), range(2, sys.maxsize)),
    "round": range(1, 3), "pow": range(2, 3),
}  # fmt: skip
_GUARD_SOURCE = re.compile(r"L((?:\[[^]]+\]|\.\w+)+?)(?:\.(\w+)\(\)(?:\[(\d+)\])?)?")


class _NotAboutSizes(Exception):
    """A guard is about strides, or about something that is no argument."""


def _words(name: str) -> str:
    """The same for the path to an argument and for its name."""
    return "_".join(re.findall(r"\w+", name))


def _evaluated(b: Builder, x: ast.expr, arguments: Mapping[str, Any]) -> Any:
    def applied(operation: object, *operands: ast.expr) -> Number:
        name = operation if isinstance(operation, str) else type(operation).__name__
        require(name in _GUARD_OPERATIONS, f"it uses {name}")
        function = partial(FUNCTIONS[_GUARD_OPERATIONS[name]], b)
        values: list[Number] = [_evaluated(b, operand, arguments) for operand in operands]
        return function(*values) if len(values) == 1 else reduce(function, values)

    if source := _GUARD_SOURCE.fullmatch(ast.unparse(x)):
        argument = arguments.get(_words(source[1]))
        if argument is None or source[2] not in (None, "size"):
            raise _NotAboutSizes
        if not source[2]:
            require(not isinstance(argument, Tensor), "it reads a tensor")
            return argument
        require(source[3] and int(source[3]) < getattr(argument, "rank", 0), "there is no such dim")
        return argument.shape[int(source[3])]
    match x:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(op, operand):
            return applied(op, operand)
        case ast.BinOp(left, op, right):
            return applied(op, left, right)
        case ast.BoolOp(op, operands):
            return applied(op, *operands)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
            require(len(operands) in _GUARD_CALLS.get(name, ()), f"it calls {name}")
            return applied(name, *operands)
        case ast.IfExp(test, yes, no):
            values = [_evaluated(b, operand, arguments) for operand in (test, yes, no)]
            return FUNCTIONS["sym_ite"](b, *values)
        case ast.Compare(left, [op], [right]):
            return applied(op, left, right)
        case ast.Compare(left, [op, *ops], [right, *rest]):
            return applied("And", ast.Compare(left, [op], [right]), ast.Compare(right, ops, rest))
    raise Unsupported(f"it has {ast.unparse(x)}")


def check_guard(b: Builder, guard: str, arguments: Mapping[str, Any]) -> None:
    """Where the model's code branched on a size, the graph is right for one branch only."""
    shown = re.sub(r"L\['(\w+)'\]", r"\1", guard)
    by_words = {_words(name): x for name, x in arguments.items()}
    try:
        holds = _evaluated(b, ast.parse(guard, mode="eval").body, by_words)
    except _NotAboutSizes:
        return
    except (Error, SyntaxError) as error:
        why = error.args[0]
        raise Unsupported(f"the condition {shown} on its sizes is not supported: {why}") from None
    b.add(Assert(f"the model was exported only for {shown}"), [term(b, holds, I1).value])
