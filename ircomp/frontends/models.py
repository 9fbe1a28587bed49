"""What the front ends of models share: named dims, and the module around one function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ircomp.errors import Error
from ircomp.ir import Function, Module
from ircomp.ops.builder import require
from ircomp.ops.control import GlobalLoad
from ircomp.ops.writer import write_module


class UnknownDim(Error):
    """A dim that is to be fixed is not the model's."""

    name = ""


def _value_of(name: str, fixed: Mapping[str, int]) -> int | str:
    """A name may be a sum of others, such as ``past_length + length``."""
    terms = [term.strip() for term in name.split("+")] if name not in fixed else [name]
    if all(term in fixed or (len(terms) > 1 and term.isdecimal()) for term in terms):
        return sum(fixed[term] if term in fixed else int(term) for term in terms)
    return name


def fix_dims(
    shapes: Sequence[Sequence[int | str]], fixed: Mapping[str, int]
) -> list[list[int | str]]:
    """The shapes, with numbers for the names that are ``fixed``."""
    names = dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, str))
    for name, size in fixed.items():
        listed = ", ".join(map(repr, names)) or "none"
        if name not in names:
            error = UnknownDim(f"the model has no dynamic dim {name!r}: it has {listed}")
            error.name = name
            raise error
        require(isinstance(size, int) and size >= 0, f"dim {name!r} cannot be {size!r}")
    return [[n if isinstance(n, int) else _value_of(n, fixed) for n in shape] for shape in shapes]


def module_of(main: Function) -> Module:
    loads = (op.kind for op in main.body.walk() if isinstance(op.kind, GlobalLoad))
    return Module((main,), write_module, {load.symbol: load.type for load in loads})
