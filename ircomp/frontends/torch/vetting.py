"""Making sure that the graph in a file is only data.

PyTorch evaluates its size expressions, calls whatever its nodes name, and pastes its names into
Python source. So every string in it must be a plain word, unless its field has a rule here.
"""

from __future__ import annotations

import ast
import importlib
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from ircomp.errors import Error
from ircomp.frontends.torch.graph import refuse, source_line
from ircomp.frontends.torch.readers import READERS, reader_of
from ircomp.ops.builder import require

#: With a sign, for ``-Infinity``.
_WORD = re.compile(r"-?\w*")
_SYMBOL = re.compile(r"[a-z]{1,3}\d+|true|false|oo|int_oo")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
_SIZE_FUNCTIONS = {
    *"Add Mul Pow Mod Max Min Abs Integer Rational floor ceiling Piecewise ExprCondPair".split(),
    *"And Or Not Eq Ne Equality Unequality LessThan StrictLessThan GreaterThan".split(),
    "StrictGreaterThan",
    *(name for name, x in vars(functions).items() if isinstance(x, sympy.FunctionClass)),
}

_OP = re.compile(r"torch\.ops\.(\w+)\.(\w+)(?:\.(\w+))?")
#: By namespace, where the custom ops that have readers come from.
_DEFINING_MODULES = {"transformers": "transformers.integrations.moe"}
#: What has no reader, because decomposing takes it away.
_TRACED_AWAY = re.compile(
    r"_operator\.getitem"
    r"|torch\.ops\.higher_order\.(with_effects|wrap_with_(autocast|set_grad_enabled)|hints_wrapper)"
    r"|torch\.fx\.experimental\.symbolic_shapes\.cast_symbool_to_symint_guardless"
    r"|torch\._functorch\.predispatch\.(_(vmap|jvp)_(in|de)crement_nesting|_(add|remove)_batch_dim"
    r"|_(make|unpack)_dual|_(enter|exit)_dual_level|_unwrap_for_grad|lazy_load_decompositions)"
)
_REACHING_OUTSIDE = ("from_file", "_print")


def _is_pure_op(namespace: str, name: str, overload: str | None) -> bool:
    if namespace == "higher_order":
        return overload is None and f"{namespace}.{name}" in READERS
    if namespace in _DEFINING_MODULES:
        with suppress(ImportError):
            importlib.import_module(_DEFINING_MODULES[namespace])
    op = getattr(getattr(getattr(torch.ops, namespace, None), name, None), overload or "", None)
    if not isinstance(op, torch._ops.OpOverload):
        return False
    if reader_of(op):
        return True
    if not torch._C._dispatch_has_kernel(op.name()):  # It is TorchScript's, such as aten.save.
        return False
    if namespace in ("aten", "prims"):
        return name not in _REACHING_OUTSIDE
    # A custom op that this process has defined in terms of others. Text could name a file.
    return op._can_decompose() and not any("str" in str(x.type) for x in op._schema.arguments)


def _is_pure(target: str) -> bool:
    if _TRACED_AWAY.fullmatch(target):
        return True
    if found := _OP.fullmatch(target):
        return _is_pure_op(*found.groups())
    return target.startswith(("_operator.", "math.", "torch.")) and target in READERS


def _is_size(x: ast.expr) -> bool:
    match x:
        case ast.Constant(value):
            return isinstance(value, int | float)
        case ast.Name(name):
            return bool(_SYMBOL.fullmatch(name))
        case ast.Call(ast.Name("Symbol" | "Float" as name), [ast.Constant(str(text))], options):
            is_plain = (_SYMBOL if name == "Symbol" else _NUMBER).fullmatch(text)
            return bool(is_plain) and all(_is_size(option.value) for option in options)
        case ast.Call(ast.Name(name), operands, []):
            return name in _SIZE_FUNCTIONS and all(map(_is_size, operands))
        case ast.UnaryOp(_, operand):
            return _is_size(operand)
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return _is_size(left) and _is_size(right)
    return False


def _size(text: str) -> str:
    with suppress(SyntaxError, ValueError):
        if _is_size(parsed := ast.parse(text, mode="eval").body):
            return ast.unparse(parsed)
    raise Error(f"the size {text[:200]!r} is not arithmetic, and ircomp runs no code from a file")


def _word(text: str) -> str:
    require(_WORD.fullmatch(text), f"{text[:200]!r} is not a name")
    return text


def attribute_path(text: str) -> str:
    """Of a weight. The keys of a ``ModuleDict`` need not be words."""
    is_plain = text.isprintable() and not re.search(r"""["'\\]|(^|\.)__\w+__($|\.)""", text)
    require(is_plain, f"{text[:200]!r} is not the name of a weight")
    return text


class _Vetter:
    def __init__(self) -> None:
        self.refused: list[tuple[str, str]] = []

    def value(self, x: Any, field: str, line: str) -> Any:
        if isinstance(x, list):
            return [self.value(item, field, line) for item in x]
        if isinstance(x, dict) and field.endswith(("_values", "_to_argument")):
            return {_word(name): self.value(item, "", line) for name, item in x.items()}
        if isinstance(x, dict):
            return self._record(x, line)
        return self._text(x, field, line) if isinstance(x, str) else x

    def _record(self, x: Mapping[str, Any], line: str) -> dict[str, Any]:
        """Of a node's metadata, only its place in the model's source is kept."""
        kept = {}
        if "metadata" in x:
            line = "".join(filter(str.isprintable, source_line(x["metadata"])))
            file, _, number = line.rpartition(":")
            kept["metadata"] = {"stack_trace": f'File "{file}", line {number}'} if line else {}
        return kept | {k: self.value(item, k, line) for k, item in x.items() if k != "metadata"}

    def _text(self, text: str, field: str, line: str) -> str:
        match field:
            case "as_string" | "as_strings":
                return text  # PyTorch quotes these.
            case "expr_str":
                return _size(text)
            case "parameter_name" | "buffer_name" | "tensor_constant_name":
                return attribute_path(text)
            case "class_fqn":
                raise Error(f"it holds an object of class {text!r}, and only tensors are read")
            case "target" | "as_operator":
                if not _is_pure(text):
                    name = repr(text.removeprefix("torch.ops."))[1:-1]
                    self.refused.append((name, line or "an unknown line"))
                return text
        return _word(text)


def vetted(description: Mapping[str, Any]) -> dict[str, Any]:
    """A part of a model's JSON that PyTorch can load and trace without running any of it."""
    vetter = _Vetter()
    result: dict[str, Any] = vetter.value(description, "", "")
    refuse(vetter.refused)
    return result
