"""What a structured op is, told from its maps and body and never from its name."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ircomp.ir import F32, Block, LoopRoles, Op, ScalarType, Value
from ircomp.ops.scalar import SIGNATURES, Scalar, scalar_name
from ircomp.ops.structured import Generic, LoopIndex, generic_of
from ircomp.ops.tensor import Extract

#: Ops whose repeated application may be reordered, at most changing the rounding.
COMBINERS = {
    f"arith.{name}"
    for name in "addf addi mulf muli maximumf minimumf maxnumf minnumf maxsi maxui minsi minui "
    "andi ori xori".split()
}
EXTENSIONS = ("arith.extf", "arith.extsi", "arith.extui")
_CHEAP_MATH = {"math.absf", "math.absi", "math.fma", "math.floor", "math.ceil", "math.roundeven"}


def accumulator_type(element: ScalarType) -> ScalarType:
    return F32 if element.kind == "float" and element.bits < 32 else element


def needed_ops(body: Block, values: Iterable[Value]) -> list[Op]:
    """The ops of ``body`` that the values depend on, in order."""
    live, found = set(values), []
    for op in reversed(body.ops):
        if not live.isdisjoint(op.results):
            live.update(op.inputs)
            found.append(op)
    return found[::-1]


def needed_values(body: Block, values: Iterable[Value]) -> set[Value]:
    values = set(values)
    return values | {value for op in needed_ops(body, values) for value in op.inputs}


def is_reduction(op: Op) -> bool:
    return isinstance(op.kind, Generic) and any(op.kind.reductions)


def is_elementwise(op: Op) -> bool:
    """Whether each element of each result is computed once, on its own."""
    kind = op.kind
    return (
        isinstance(kind, Generic)
        and not any(kind.reductions)
        and all(m.is_projection and len(m.used) == kind.rank for m in kind.output_maps)
    )


def is_copy(op: Op) -> bool:
    """A transpose, broadcast or fill: the body only passes a value on."""
    return is_elementwise(op) and not any(inner.operands for inner in op.regions[0].ops)


def uses_position(op: Op) -> bool:
    """Whether the body sees its indices or a whole tensor, so that tiling must take care."""
    return any(isinstance(inner.kind, LoopIndex | Extract) for inner in op.regions[0].walk())


def scalar_cost(name: str) -> int:
    """Roughly how many vector instructions a scalar op takes."""
    if name.startswith("math.") and name not in _CHEAP_MATH:
        return 6 if "sqrt" in name else 16
    return 6 if "div" in name or "rem" in name else 1


def body_cost(op: Op) -> int:
    return sum(
        scalar_cost(inner.kind.name) if inner.kind.name in SIGNATURES else 2 * bool(inner.operands)
        for block in op.regions
        for inner in block.ops
    )


def combiner(op: Op, output: int = 0) -> tuple[str, Value] | None:
    """If an output is updated as ``out = combine(out, term)``: the combiner and the term."""
    assert isinstance(op.kind, Generic)
    (body,) = op.regions
    result, accumulators = body.results[output], body.args[op.kind.inputs :]
    if scalar_name(result) not in COMBINERS or result.owner not in body.ops:
        return None
    assert result.owner
    for accumulator, term in (result.owner.operands, result.owner.operands[::-1]):
        if accumulator is accumulators[output] and needed_values(body, [term]).isdisjoint(
            accumulators
        ):
            return scalar_name(result), term
    return None


def product_factors(op: Op) -> tuple[Value, Value] | None:
    """The two values of a body that sums their product into its one output."""
    if not is_reduction(op) or len(op.results) != 1 or op.has_effect:
        return None
    name, term = combiner(op) or ("", op.result)
    if name not in ("arith.addf", "arith.addi") or term.owner not in op.regions[0].ops:
        return None
    assert term.owner
    if scalar_name(term) != name.replace("add", "mul"):
        return None
    return term.owner.operands[0], term.owner.operands[1]


@dataclass(frozen=True, slots=True)
class Contraction:
    """``out += extend(lhs) * extend(rhs)``. A convolution is one whose ``lhs`` map has sums."""

    roles: LoopRoles
    types: tuple[ScalarType, ScalarType, ScalarType]
    #: For each factor, whether it is extended with zeros.
    unsigned: tuple[bool, bool]


def as_contraction(op: Op) -> Contraction | None:
    kind = op.kind
    if not isinstance(kind, Generic) or kind.inputs != 2 or not (factors := product_factors(op)):
        return None
    if not kind.maps[2].is_projection or not all(value.is_tensor for value in op.operands):
        return None
    (body,) = op.regions
    unsigned: dict[Value, bool] = {}
    for factor in factors:
        extended = scalar_name(factor) in EXTENSIONS and factor.owner is not None
        source = factor.owner.operands[0] if extended and factor.owner else factor
        unsigned[source] = scalar_name(factor) == "arith.extui"
    if set(unsigned) != set(body.args[:2]):
        return None
    roles = LoopRoles.of(kind.maps)
    shared = set(kind.maps[0].used) & set(kind.maps[1].used)
    if not roles.k or not shared.issuperset(roles.k):
        return None
    lhs, rhs, out = (value.element for value in op.operands)
    return Contraction(roles, (lhs, rhs, out), (unsigned[body.args[0]], unsigned[body.args[1]]))


def is_matrix_product(op: Op) -> bool:
    """A contraction in which some element is used more than once, as it is not in a dot product."""
    found = as_contraction(op)
    return bool(
        found
        and (found.roles.m or found.roles.n or any(m.has_windows for m in generic_of(op).maps))
    )


def scalar_of(value: Value) -> tuple[str, tuple[Value, ...]]:
    """The name and operands of the scalar op that defines ``value``, if one does."""
    if value.owner and isinstance(value.kind, Scalar):
        return value.kind.op, value.owner.operands
    return "", ()
