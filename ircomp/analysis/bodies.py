"""What a structured op is, told from its maps and body and never from its name."""

from __future__ import annotations

from collections.abc import Iterable

from ircomp.ir import F32, Block, LoopRoles, Op, ScalarType, Value, remembered
from ircomp.ops.scalar import SIGNATURES, scalar_of
from ircomp.ops.structured import Generic, LoopIndex, generic_of
from ircomp.ops.tensor import Extract
from ircomp.records import record
from ircomp.targets.costs import USUAL_COSTS

#: Ops whose repeated application may be reordered, at most changing the rounding.
COMBINERS = {
    f"arith.{name}"
    for name in "addf addi mulf muli maximumf minimumf maxnumf minnumf maxsi maxui minsi minui "
    "andi ori xori".split()
}
EXTENSIONS = ("arith.extf", "arith.extsi", "arith.extui")
_CHEAP_MATH = {"math.absf", "math.absi", "math.fma", "math.floor", "math.ceil", "math.roundeven"}
_COSTS = USUAL_COSTS.scalars


def accumulator_type(element: ScalarType) -> ScalarType:
    return F32 if element.kind == "float" and element.bits < 32 else element


def needed_ops(body: Block, values: Iterable[Value]) -> list[Op]:
    """The ops of ``body`` that the values depend on, in order."""
    live = set(values)
    found = []
    for op in reversed(body.ops):
        if not live.isdisjoint(op.results):
            live.update(op.inputs)
            found.append(op)
    return found[::-1]


def needed_values(body: Block, values: Iterable[Value]) -> set[Value]:
    values = set(values)
    return values | {value for op in needed_ops(body, values) for value in op.inputs}


def inputs_of(op: Op, *values: Value | None) -> list[int]:
    """The numbers of the operands that some values of the body depend on."""
    (body,) = op.regions
    needed = needed_values(body, filter(None, values))
    return [number for number, arg in enumerate(body.args) if arg in needed]


def tensor_ops(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if op.results and op.result.is_tensor]


def is_reduction(op: Op) -> bool:
    return isinstance(op.kind, Generic) and any(op.kind.reductions)


@remembered
def is_elementwise(op: Op) -> bool:
    """Whether each element of each result is computed once, on its own."""
    kind = op.kind
    return (
        isinstance(kind, Generic)
        and not any(kind.reductions)
        and all(m.is_projection and len(m.used) == kind.rank for m in kind.output_maps)
    )


def is_map(op: Op) -> bool:
    """An elementwise op with one result and no assertion, which may be moved or repeated."""
    return is_elementwise(op) and len(op.results) == 1 and not op.has_effect


@remembered
def is_copy(op: Op) -> bool:
    """A transpose, broadcast or fill: the body only passes a value on."""
    return is_elementwise(op) and not any(inner.operands for inner in op.regions[0].ops)


@remembered
def uses_position(op: Op) -> bool:
    """Whether the body sees its indices or a whole tensor, so that tiling must take care."""
    return any(isinstance(inner.kind, LoopIndex | Extract) for inner in op.regions[0].walk())


def scalar_cost(name: str) -> int:
    """Roughly how many vector instructions a scalar op takes."""
    if name.startswith("math.") and name not in _CHEAP_MATH:
        return _COSTS.division if "sqrt" in name else _COSTS.polynomial
    return _COSTS.division if "div" in name or "rem" in name else 1


@remembered
def body_cost(op: Op) -> int:
    names = (inner.kind.name for block in op.regions for inner in block.ops if inner.operands)
    return sum(scalar_cost(name) if name in SIGNATURES else _COSTS.other for name in names)


def combiner(op: Op, output: int = 0) -> tuple[str, Value] | None:
    """If an output is updated as ``out = combine(out, term)``: the combiner and the term."""
    (body,) = op.regions
    result = body.results[output]
    accumulators = body.args[generic_of(op).inputs :]
    name, operands = scalar_of(result)
    if name not in COMBINERS or result.owner not in body.ops:
        return None
    for total, term in (operands, operands[::-1]):
        if total is accumulators[output] and needed_values(body, [term]).isdisjoint(accumulators):
            return name, term
    return None


@remembered
def product_factors(op: Op) -> tuple[Value, ...] | None:
    """The two values of a body that sums their product into its one output."""
    if not is_reduction(op) or len(op.results) != 1 or op.has_effect:
        return None
    if not (update := combiner(op)):
        return None
    name, term = update
    if name not in ("arith.addf", "arith.addi") or term.owner not in op.regions[0].ops:
        return None
    inner, factors = scalar_of(term)
    return factors if inner == name.replace("add", "mul") else None


@record()
class Contraction:
    """``out += extend(lhs) * extend(rhs)``. A convolution is one whose ``lhs`` map has sums."""

    roles: LoopRoles
    types: tuple[ScalarType, ScalarType, ScalarType]
    #: For each factor, whether it is extended with zeros.
    unsigned: tuple[bool, bool]


@remembered
def as_contraction(op: Op) -> Contraction | None:
    kind = op.kind
    if not isinstance(kind, Generic) or kind.inputs != 2 or not (factors := product_factors(op)):
        return None
    if not kind.maps[2].is_projection or not all(value.is_tensor for value in op.operands):
        return None
    (body,) = op.regions
    unsigned: dict[Value, bool] = {}
    for factor in factors:
        name, operands = scalar_of(factor)
        unsigned[operands[0] if name in EXTENSIONS else factor] = name == "arith.extui"
    if set(unsigned) != set(body.args[:2]):
        return None
    roles = LoopRoles.of(kind.maps)
    shared = set(kind.maps[0].used) & set(kind.maps[1].used)
    if not roles.k or not shared.issuperset(roles.k):
        return None
    lhs, rhs, out = (value.element for value in op.operands)
    return Contraction(roles, (lhs, rhs, out), (unsigned[body.args[0]], unsigned[body.args[1]]))


@remembered
def is_matrix_product(op: Op) -> bool:
    """A contraction in which some element is used more than once, as it is not in a dot product."""
    found = as_contraction(op)
    return found is not None and bool(found.roles.m or found.roles.n or has_windows(op))


@remembered
def has_windows(op: Op) -> bool:
    """Whether a structured op is a convolution or a pooling."""
    return any(map.has_windows for map in generic_of(op).maps)
