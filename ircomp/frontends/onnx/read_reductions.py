"""Reductions, scans and products."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from ircomp import lib
from ircomp.errors import OUT_OF_RANGE
from ircomp.frontends.onnx.readers import READERS, Integers, Reader, known, microsoft, reads, size
from ircomp.ir import F64, I64, INDEX, index
from ircomp.lib import solvers
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Formula, Tensor
from ircomp.ops import build
from ircomp.ops.builder import require


def _math(name: str, x: Tensor) -> Tensor:
    return lib.apply(lambda v: v.math(name), x)


def _as_real(x: Tensor) -> Tensor:
    """Integers as f64. Their sum may overflow where its root or logarithm does not."""
    return x.to(F64) if x.element.kind == "int" else x


def _mean(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    """That of integers is exact, and rounded towards zero."""
    if x.element.kind != "int":
        return lib.mean_of(x, axes, keep)
    if x.element.bits < 64:
        return lib.mean_of(x.to(I64), axes, keep)
    terms = index.product(x.shape[axis] for axis in set(map(x.axis, axes)))
    count = lib.size_term(x.b, terms).cast(I64)
    quotients = lib.apply(lambda v: v / count, x)
    remainders = lib.apply(lambda v, quotient: v - quotient * count, x, quotients)

    def formula(whole: Term, rest: Term) -> Term:
        whole += rest / count
        rest -= rest / count * count
        return whole - ((whole > 0) & (rest < 0)).cast(I64) + ((whole < 0) & (rest > 0)).cast(I64)

    return lib.apply(formula, lib.sum_of(quotients, axes, keep), lib.sum_of(remainders, axes, keep))


def _squares(x: Tensor) -> Tensor:
    return lib.apply(lambda v: v * v, x)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int], bool], Tensor]] = {
    "Sum": lib.sum_of,
    "Prod": lib.product_of,
    "Max": lib.maximum_of,
    "Min": lib.minimum_of,
    "Mean": _mean,
    "L1": lambda x, *how: lib.sum_of(lib.apply(abs, x), *how),
    "L2": lambda x, *how: _math("sqrt", lib.sum_of(_squares(_as_real(x)), *how)),
    "SumSquare": lambda x, *how: lib.sum_of(_squares(x), *how),
    "LogSum": lambda x, *how: _math("log", lib.sum_of(_as_real(x), *how)),
    "LogSumExp": lambda x, *how: lib.log_sum_exp(_as_real(x), *how),
}


def _reduction(name: str) -> Reader:
    def read(
        x: Tensor, axes: Integers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = known(axes or []) or range(0 if noop_with_empty_axes else x.rank)
        wide = x if name in ("Max", "Min") else lib.widened(x)
        return _REDUCTIONS[name](wide, chosen, bool(keepdims)).to(x.element, x.unsigned)

    return read


def _arg_extreme(largest: bool) -> Reader:
    def read(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        return lib.arg_extreme(x, axis, largest, bool(select_last_index), bool(keepdims))

    return read


def _scan(combine: Formula, first: float) -> Reader:
    def read(x: Tensor, axis: Tensor, *, reverse: int, exclusive: int) -> Tensor:
        (along,) = known([size(axis)])
        x = lib.flip(x, along) if reverse else x
        result = lib.cumulative(x, along, combine, first if exclusive else None)
        return lib.flip(result, along) if reverse else result

    return read


READERS.update({f"Reduce{name}": _reduction(name) for name in _REDUCTIONS})
READERS.update(ArgMax=_arg_extreme(True), ArgMin=_arg_extreme(False))
READERS.update(CumSum=_scan(operator.add, 0), CumProd=_scan(operator.mul, 1))
READERS["MatMul"] = lambda a, b: lib.matmul(a, b)
READERS["Det"] = solvers.determinant
READERS["Einsum"] = lambda *inputs, equation: lib.einsum_text(equation, inputs)


def transposed_if(x: Tensor, condition: int) -> Tensor:
    return x.moveaxis(-1, -2) if condition and x.rank > 1 else x


@reads("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else _as_real(x) * factor

    left = lib.widened(transposed_if(a, transA))
    y = scaled(lib.matmul(left, lib.widened(transposed_if(b, transB))), alpha)
    if c and beta:
        y += scaled(lib.widened(c), beta).to(y.element).broadcast_to(y.shape)
    return y.to(a.element, a.unsigned)


@reads(microsoft("FusedMatMul"))
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = a.moveaxis(0, -2) if transBatchA else a, b.moveaxis(0, -2) if transBatchB else b
    sums = lib.matmul(transposed_if(a, transA), transposed_if(b, transB), rounds=False)
    return (sums * alpha).to(a.element)


@reads("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int
) -> Tensor:
    """One product for each group. The op's function body would copy a matrix for each row."""
    require((x.rank, weights.rank, groups.rank) == (2, 3, 2), "expected ranks 2, 3 and 2")
    b = x.b
    rows, picks = groups.shape
    weights = transposed_if(weights, transB)
    count, depth, columns = weights.shape
    build.assert_equal(b, x.shape[0], rows, "expected groups for each row")
    chosen = lib.checked_between(groups, 0, count - 1, f"a group {OUT_OF_RANGE}")

    def one_group(group: Term, y: Tensor) -> list[Tensor]:
        places = lib.flat_nonzero(lib.apply(lambda own: own.cast(INDEX).equals(group), chosen))
        sources = lib.apply(lambda place: place / lib.size_term(b, picks).cast(I64), places)
        matrix = weights.slice(0, group.value.size, 1).reshape([depth, columns])
        sums = lib.matmul(lib.take(x, sources, 0), matrix, rounds=False)
        sums = sums + lib.widened(bias.slice(0, group.value.size, 1)) if bias else sums
        return [lib.put(y, [places], places.shape, sums.to(x.element), lambda new, _: new)]

    y: Tensor = lib.repeat(count, [x.zeros([rows * picks, columns])], one_group)[0]
    return y.reshape([rows, picks, columns])
