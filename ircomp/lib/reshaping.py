"""Reshapes whose sizes may be -1, for whatever is left, or 0, for the extent that is there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ircomp.errors import FIX_DIMS
from ircomp.ir import Size, index
from ircomp.lib.checks import check_that
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, size_term
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require
from ircomp.ops.scalar import made_of_extents


def reshape(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """One size may be -1, for whatever is left."""
    b = x.b
    shape = list(sizes)
    count = index.product(x.shape)
    require(shape.count(-1) < 2, "only one size may be -1")
    for axis, size in enumerate(shape):
        if not made_of_extents(size):  # It is known only at run time whether this is the one.
            others = abs(size_term(b, index.product([*sizes[:axis], *sizes[axis + 1 :]])))
            given = size_term(b, size)
            shape[axis] = as_extent(
                b, given.equals(-1).select(size_term(b, count) / others, given).value.size
            )
    if -1 in shape:
        known = index.product(size for size in shape if size != -1)
        require(known != 0, "a size of -1 cannot be worked out beside one of 0")
        shape[shape.index(-1)] = count // known
    return x.reshape(shape)


def reshape_copying_zeros(x: Tensor, sizes: Sequence[Size], may_choose: bool) -> Tensor:
    """As ``reshape``, but a size of 0 stands for the extent of ``x`` along that axis.

    A size that is computed from extents may turn out to be 0 too. With ``may_choose`` the call then
    chooses the shape, of which little is known before. Otherwise the sizes stay as they are, and a
    call fails if copying would have given another shape."""
    shape, doubtful = list(sizes), []
    for axis, (given, own) in enumerate(zip(sizes, x.shape)):
        if given == 0:
            shape[axis] = own
        elif not made_of_extents(given):
            shape[axis] = _or_own(x, axis, given)
        elif not _is_zero_only_with(given, own):
            doubtful.append(axis)
    key = ("copied zeros", x.shape, tuple(shape))
    if doubtful and may_choose and _fits_with_one_zero(x, shape, doubtful):
        for axis in doubtful:
            shape[axis] = as_extent(x.b, _or_own(x, axis, shape[axis]))
    elif doubtful and key not in x.b.available:
        x.b.available[key] = ()
        _check_nothing_is_copied(x, shape, doubtful)
    return reshape(x, shape)


def _is_zero_only_with(size: Size, other: Size) -> bool:
    if isinstance(size, int) or other == 0 or index.at_most(1, size) or other % size == 0:
        return True
    factors, *more_terms = index.terms_of(size)
    return not more_terms and all(other % factor.expr == 0 for factor in factors)


def _or_own(x: Tensor, axis: int, size: Size) -> Size:
    given = size_term(x.b, size)
    return size_of(given.equals(0).select(size_term(x.b, x.shape[axis]), given))


def _fits_with_one_zero(x: Tensor, shape: Sequence[Size], doubtful: Sequence[int]) -> bool:
    """Whether the elements may fit the copied shape if just one of the sizes is 0. Mostly they do
    not: there are none, and that shape has no 0 left."""
    if index.product(shape) != index.product(x.shape):  # As with a -1.
        return True
    for zero in (shape[axis] for axis in doubtful):
        copied = [
            x.shape[axis] if axis in doubtful and n == zero else n for axis, n in enumerate(shape)
        ]
        if _is_zero_only_with(zero, index.product(copied)):
            return True
    return False


def _check_nothing_is_copied(x: Tensor, shape: Sequence[Size], doubtful: Sequence[int]) -> None:
    """Where the elements do not fit the copied shape, a 0 can only mean 0."""
    b = x.b
    copied = [_or_own(x, axis, n) if axis in doubtful else n for axis, n in enumerate(shape)]
    changes = (~size_term(b, copied[axis]).equals(size_term(b, shape[axis])) for axis in doubtful)
    count = size_term(b, index.product(x.shape))
    known = index.product(n for n in copied if n != -1)
    product = size_term(b, known)
    rest = size_term(b, index.OPERATORS["mod"](index.product(x.shape), known))
    is_whole = (product > 0) & rest.equals(size_term(b, 0))
    fits = is_whole if -1 in shape else product.equals(count)
    message = f"a computed size of 0 would copy a dim: fix the dims {FIX_DIMS}, or set allowzero"
    check_that(~(reduce(Term.__or__, changes) & fits), message)
