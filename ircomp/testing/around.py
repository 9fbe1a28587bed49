"""Random programs that hold a pattern, or nearly do."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ircomp.analysis.patterns import Form
from ircomp.ir import F32, AffineMap, Array, ScalarType, TensorType, Value
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.scalar import SIGNATURES
from ircomp.testing import arithmetic, edges, layers, wanted
from ircomp.testing.chains import Chain
from ircomp.testing.draft import Draft

Shape = Sequence[int]
_MOST_ELEMENTS = 600
_MOST_TRIES = 20
#: What rewrites look for in a constant.
_NUMBERS = [1, 0, 2, -1, 4]


class _Unfit(Exception):
    """No op of the pattern gives that type of element."""


def _reduces(form: Form) -> bool:
    is_wrapper = form.head in ("named", "reshaped")
    return form.head == "reduced" or (is_wrapper and _reduces(form.parts[0]))


def _is_hole(form: Form) -> bool:
    is_wrapper = form.head in ("named", "constant")
    return form.head == "any" or (is_wrapper and _is_hole(form.parts[0]))


def _nearly_uniform(d: Draft, shape: Shape) -> Array:
    """One number everywhere, or at times in all places but one."""
    data = np.full(shape, d.pick(_NUMBERS))
    if data.size > 1 and d.chance(25):
        data.flat[data.size - 1 - d.below(data.size)] += d.pick([1, -3])
    return data


class _Instance:
    """Each method makes a tensor that matches a form, in the given shape if it can."""

    def __init__(self, chain: Chain, whole: Form) -> None:
        self.chain, self.d = chain, chain.draft
        names = whole.names()
        self.repeated = {name for name in names if names.count(name) > 1}
        self.named: dict[str, Value] = {}
        self.misses = self.d.pick([0, 0, 0, 10, 25])
        #: The extent that a reduction should have, if its result meets what it has reduced.
        self.reduced: int | None = None
        #: Products that share a factor must agree in these: K, and the orders of the factors' axes.
        self.depth = self.d.extent(17)
        self.spellings: dict[str, list[str]] = {}

    def _is_missed(self) -> bool:
        return self.d.chance(self.misses)

    def make(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        x: Value = getattr(self, f"_{form.head}")(form, list(shape), element)
        if x.owner and form.head != "named" and self.d.chance(8):
            self.chain.needed.append(x)
            self.d.pool.append(x)
        return x

    def _exactly(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        x = self.make(form, shape, element)
        fits = self.d.shape(x) == list(shape) and x.element is element
        return x if fits else self.d.operand(shape, element)

    def _any(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        d = self.d
        x = d.operand(shape, element)
        return arithmetic.shifted(d, x) if element.bits >= 8 and d.chance(10) else x

    def _named(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        (name,) = form.words
        if name not in self.named or self._is_missed():
            self.named[name] = self.make(form.parts[0], shape, element)
        return self.named[name]

    def _either(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        return self.make(self.d.pick(form.parts), shape, element)

    def _constant(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        d = self.d
        if not _is_hole(form) or self._is_missed():
            return self.make(form.parts[0], shape, element)
        data = d.data(shape, element)
        if element.bits >= 8 and d.chance(40):
            data = _nearly_uniform(d, shape).astype(data.dtype)
        made = build.constant(d, TensorType(tuple(shape), element), data)
        x = [self.named.setdefault(name, made) for name in form.names()]
        return x[0] if x else made

    def _transposed(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        order = self.d.shuffled(range(len(shape))[::-1], 80)
        order = order[::-1] if order == sorted(order) else order
        source = [shape[order.index(axis)] for axis in range(len(shape))]
        x = self.make(form.parts[0], source, element)
        return Tensor(self.d, x).transpose(order).value if len(x.shape) == len(order) else x

    def _reshaped(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        d = self.d
        other = d.pick([shape, shape, d.shuffled(shape), [math.prod(shape)]])
        x = self.make(form.parts[0], other, element)
        is_same = d.shape(x) == shape or math.prod(d.shape(x)) != math.prod(shape)
        return x if is_same else build.reshape(d, x, shape)

    def _reduced(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        d = self.d
        names = [name for name in form.words if edges.forms_giving(name, element)]
        if not names:
            raise _Unfit
        axis = len(shape) - (d.below(len(shape) + 1) if d.chance(30) else 0)
        wide = [*shape[:axis], self.reduced or d.extent(9), *shape[axis:]]
        x = self._exactly(form.parts[0], wide, element)
        kept = [n for n in range(len(wide)) if n != axis]
        return arithmetic.reduced(d, x, kept, d.pick(names).removeprefix("arith."))

    def _matmul(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        d = self.d
        *batch, m, n = shape if len(shape) > 1 else [d.extent(9), *shape, 2][:2]
        extents = dict(zip("abcd", batch)) | {"m": m, "n": n, "k": self.depth}
        outer = "abcd"[: len(batch)]
        if outer not in self.spellings or not self.repeated:
            plain = [outer + "mk", (outer if d.chance(40) else "") + "kn"]
            self.spellings[outer] = ["".join(d.shuffled(word, 20)) for word in plain]
        words = self.spellings[outer]
        x, y = (
            self._exactly(part, [extents[letter] for letter in word], element)
            for part, word in zip(form.parts, words)
        )
        return layers.product(d, x, y, f"{words[0]},{words[1]}->{outer}mn")

    def _result(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        (name,) = wanted.checked(form.words)
        self.chain.last = self.make(form.parts[0] if form.parts else Form("any"), shape, element)
        return wanted.applied(self.chain, name)

    def _scalar(self, form: Form, shape: Shape, element: ScalarType) -> Value:
        d, names = self.d, list(form.words)
        if self._is_missed():
            signatures = {SIGNATURES[name] for name in names}
            names = [name for name in SIGNATURES if SIGNATURES[name] in signatures]
        typed = [found for name in names for found in edges.forms_giving(name, element)]
        typed = [(kind, types) for kind, types in typed if len(types) == len(form.parts)]
        if not typed:
            raise _Unfit
        kind, types = edges.any_form(d, typed)
        parts = form.parts
        lead = max(
            range(len(parts)), key=lambda n: (not _reduces(parts[n]), not _is_hole(parts[n]))
        )
        x = self.make(parts[lead], shape, types[lead])
        x = arithmetic.converted(d, x, types[lead])
        shape, every = d.shape(x), list(range(len(x.shape)))
        ins, maps = [], []
        for number, (part, type) in enumerate(zip(parts, types)):
            axes = every if number == lead else self._axes_of(part, shape)
            ins.append(x if number == lead else self._exactly(part, [shape[n] for n in axes], type))
            maps.append(AffineMap.select(len(shape), axes))
        return build.elementwise(d, ins, element, lambda *xs: d.value(kind, *xs), x.shape, maps)

    def _axes_of(self, part: Form, shape: Shape) -> list[int]:
        """Along which an operand varies."""
        d, axes = self.d, list(range(len(shape)))
        if _reduces(part) and axes:
            self.reduced = shape[-1]
            return axes[:-1]
        if _is_hole(part) and self.repeated.isdisjoint(part.names()) and d.chance(65):
            axes = d.pick([axes[-1:], [axis for axis in axes if d.chance(50)]])
        return d.shuffled(axes, self.misses)


def include(chain: Chain, form: Form) -> None:
    """Add an instance of the pattern or a near miss, which one of the results depends on."""
    d = chain.draft
    for _ in range(_MOST_TRIES):
        shape = d.extents(d.pick([2, 3, 3, 2, 4, 1]), _MOST_ELEMENTS)
        try:
            x = _Instance(chain, form).make(form, shape, F32 if d.chance(40) else d.element_type())
        except _Unfit:
            continue
        chain.needed.append(chain.add(x))
        return
