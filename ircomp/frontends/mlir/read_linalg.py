"""The linalg ops other than contractions: copies, elementwise ops, reductions and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller

from ircomp import lib
from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.frontends.mlir.read_contractions import UNSIGNED_CAST, maps_text
from ircomp.frontends.mlir.read_scalars import scalar_formula
from ircomp.ir import I32, AffineMap, Value
from ircomp.lib.formula import Term, compute, loop_index
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.structured import Generic, Spelling


@lowers("linalg.generic")
def _generic(c: Clauses) -> Sequence[Value]:
    kinds = c.keywords("iterator_types")
    require(set(kinds) <= {"parallel", "reduction", "window"}, "unknown iterator type")
    reductions = tuple(kind != "parallel" for kind in kinds)
    kind = Generic(c.get("indexing_maps", [AffineMap]), reductions, len(c.ins), None, c.kernel)
    return c.b.add(kind, [*c.ins, *c.outs], [c.body()])


def _pointwise_maps(c: Clauses) -> list[AffineMap]:
    rank = len(c.outs[0].shape)
    return [AffineMap.select(rank, range(rank) if v.shape else ()) for v in (*c.ins, *c.outs)]


def _without(rank: int, axes: Sequence[int]) -> AffineMap:
    require(len(set(axes) & set(range(rank))) == len(axes), "expected distinct dimensions in range")
    return AffineMap.select(rank, (axis for axis in range(rank) if axis not in axes))


# Copies


@lowers("linalg.fill", "linalg.copy")
def _copy(c: Clauses) -> Value:
    c.takes(1)
    unsigned = c.casts_unsigned
    spelling = Spelling(c.name, UNSIGNED_CAST if unsigned else "")
    maps = _pointwise_maps(c)
    return compute(c.b, c.ins, c.outs[0], maps, lambda x, out: x.to(out.type, unsigned), spelling)


@lowers("linalg.transpose", "linalg.broadcast")
def _rearrange(c: Clauses) -> Value:
    c.takes(1)
    rank = len(c.outs[0].shape)
    field = "permutation" if c.name == "linalg.transpose" else "dimensions"
    axes = c.get(field, [int])
    if field == "permutation":
        require(sorted(axes) == list(range(rank)), f"expected a permutation of {rank} dimensions")
        source = AffineMap.select(rank, axes).inverse()
    else:
        source = _without(rank, axes)
    spelling = Spelling(c.name, after=f"{field} = {list(axes)}", arrow=False)
    maps = [source, AffineMap.identity(rank)]
    return compute(c.b, c.ins, c.outs[0], maps, lambda x, _: x, spelling)


@lowers("linalg.fill_rng_2d")
def _fill_random(c: Clauses) -> Value:
    """With MLIR's linear congruential generator and its constants."""
    c.takes(3)

    def formula(low: Term, high: Term, seed: Term, out: Term) -> Term:
        for loop in (0, 1):
            seed = (loop_index(c.b, loop).to(I32) + seed) * 1103515245 + 12345
        scaled = (seed.to(low.type) + 2147483647) * ((high - low) * 2.3283064e-10)
        return (scaled + low).to(out.type)

    return compute(c.b, c.ins, c.outs[0], _pointwise_maps(c), formula, Spelling(c.name))


# Elementwise ops

_SAME_IN_MATH = """exp log ceil floor round sqrt rsqrt tanh erf sin cos tan acos acosh asin asinh
    atan atanh log10 log1p log2"""
_FUNCTIONS: dict[str, tuple[int, Callable[..., Term]]] = {
    **{name: (1, methodcaller("op", f"math.{name}")) for name in _SAME_IN_MATH.split()},
    "abs": (1, abs),
    "negf": (1, Term.__neg__),
    "reciprocal": (1, lambda x: x.like(1) / x),
    "square": (1, lambda x: x * x),
    "add": (2, Term.__add__),
    "sub": (2, Term.__sub__),
    "mul": (2, Term.__mul__),
    "div": (2, Term.__truediv__),
    "div_unsigned": (2, lambda x, y: x.op("arith.divui", y)),
    "max_signed": (2, Term.max),
    "min_signed": (2, Term.min),
    "max_unsigned": (2, lambda x, y: x.by_kind("maximumf", "maxui", y)),
    "min_unsigned": (2, lambda x, y: x.by_kind("minimumf", "minui", y)),
    "powf": (2, lambda x, y: x.op("math.powf", y)),
    "select": (3, Term.select),
}
_OWN_OPS = """exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf add sub mul
    div div_unsigned max min powf select"""
_DEFAULT_FUNCTIONS = {"elemwise_unary": "exp", "elemwise_binary": "add", "elementwise": ""}


@lowers(*(f"linalg.{name}" for name in (*_DEFAULT_FUNCTIONS, *_OWN_OPS.split())))
def _elementwise(c: Clauses) -> Value:
    own = c.name.removeprefix("linalg.")
    own = {"max": "max_signed", "min": "min_signed", **_DEFAULT_FUNCTIONS}.get(own, own)
    flags = [name for name in _FUNCTIONS if c.flag(name)]
    stated = c.keywords("kind") + c.keywords("fun") + flags if "elem" in c.name else []
    name = [*stated, own or ", ".join(c.unread)][0]
    require(name in _FUNCTIONS, f"unsupported elementwise function '{name}'")
    arity, function = _FUNCTIONS[name]
    c.takes(arity)
    maps = list(c.maps(arity + 1)) if "indexing_maps" in c.fields else _pointwise_maps(c)
    out, unsigned = c.outs[0], c.casts_unsigned
    kept = 1 if name == "select" else 0  # A condition is not converted.

    def formula(*terms: Term) -> Term:
        return function(*terms[:kept], *(x.to(out.element, unsigned) for x in terms[kept:-1]))

    plain = all(map == AffineMap.identity(len(out.shape)) for map in maps)
    stated_maps = "" if plain else f" {maps_text(maps)}"
    spelling = Spelling("linalg.elementwise", f"<{name}>{stated_maps}")
    converts = any(value.element is not out.element for value in c.ins[kept:])
    return compute(c.b, c.ins, out, maps, formula, None if converts else spelling)


def _short_or_full_body(c: Clauses, reduces: bool) -> build.Body:
    """The body of linalg.map or linalg.reduce, which may be just the name of an op."""
    r, count = c.at_region(), len(c.ins)
    if r.sees("("):
        arguments = r.listed("(", type(r).argument)
    elif (first := r.take().children[0]).kind != "label":
        apply = partial(scalar_formula, c.b, first.text, c.outs[0].element)
        return lambda *args: apply([*args[count:], *args[:count]] if reduces else args[:count])
    else:
        r, arguments = c.at_region(), []
    block = r.region(arguments)
    operands = [*c.ins, *c.outs]
    if not reduces:  # Only newer text has an argument for the output.
        operands = operands[: max(len(block.args), count)]
    r.check_all(block.args, [value.element for value in operands])
    return lambda *args: c.b.inline(block, args[: len(block.args)])


@lowers("linalg.map")
def _map(c: Clauses) -> Sequence[Value]:
    c.takes(len(c.ins))
    maps = [AffineMap.identity(len(c.outs[0].shape))] * (len(c.ins) + 1)
    return build.generic(c.b, c.ins, c.outs, maps, _short_or_full_body(c, reduces=False))


@lowers("linalg.reduce")
def _reduce(c: Clauses) -> Sequence[Value]:
    c.takes(len(c.outs) or 1, len(c.outs) or 1)
    rank = len(c.ins[0].shape)
    maps = [AffineMap.identity(rank), _without(rank, c.get("dimensions", [int]))]
    maps = [map for map in maps for _ in c.ins]
    return build.generic(c.b, c.ins, c.outs, maps, _short_or_full_body(c, reduces=True))


@lowers("linalg.softmax", "iree_linalg_ext.softmax")
def _softmax(c: Clauses) -> Value:
    c.takes(1)
    (source,) = c.tensors(c.ins)
    out = c.outs[0]
    require(source.rank == len(out.shape), "the ranks must be equal")
    message = "a softmax's result must have its operand's shape"
    build.assert_shape(c.b, source.shape, out.shape, message)
    return lib.softmax(source, c.axis(c.ins[0])).to(out.element).value
