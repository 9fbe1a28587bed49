"""Steps of random programs that use the named linalg ops. Those are read from text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

from ircomp.analysis.access import as_int
from ircomp.frontends import mlir
from ircomp.frontends.mlir.read_contractions import UNSIGNED_CAST, operand_letters
from ircomp.ir import F32, I8, I32, Block, ScalarType, Value, affine
from ircomp.ops import build
from ircomp.ops.structured import generic_of
from ircomp.testing import arithmetic
from ircomp.testing.draft import Draft

_MOST_PRODUCTS = 60_000
_FUNCTIONS = {
    "float": "add sub mul div max_signed min_signed exp abs negf floor square tanh",
    "int": "add sub mul div max_signed min_signed max_unsigned div_unsigned",
}
_UNARY = ("exp", "abs", "negf", "floor", "square", "tanh")


@cache
def _read(head: str, types: tuple[str, ...], tail: str = "") -> Block:
    """A block of one op, whose arguments are its operands. The last is its ``outs``."""
    *names, out = (f"%x{number}" for number in range(len(types)))
    declared = ", ".join(f"{name}: {type}" for name, type in zip([*names, out], types))
    operands = f"ins({', '.join(names)} : {', '.join(types[:-1])}) outs({out} : {types[-1]})"
    text = f"""func.func @main({declared}) -> {types[-1]} {{
      %result = {head} {operands} {tail or f"-> {types[-1]}"}
      return %result : {types[-1]}
    }}"""
    return mlir.parse(text).functions[0].body


def _type(rank: int, element: ScalarType) -> str:
    return f"tensor<{'?x' * rank}{element}>"


def _op(d: Draft, head: str, operands: Sequence[Value], tail: str = "") -> Value:
    types = tuple(_type(len(value.shape), value.element) for value in operands)
    return d.inline(_read(head, types, tail), operands)[0]


def copy(d: Draft, x: Value) -> Value:
    return _op(d, "linalg.copy", [x, build.empty(d, x.shape, d.element_type())])


def fill(d: Draft, x: Value) -> Value:
    d.pool.append(build.fill(d, d.number(x.element), build.empty(d, x.shape, x.element)))
    return _op(d, "linalg.elementwise <add>", [x, d.pool[-1], build.empty(d, x.shape, x.element)])


def elementwise(d: Draft, x: Value) -> Value:
    function = d.pick(_FUNCTIONS[x.element.kind].split())
    others = [] if function in _UNARY else [d.operand(d.shape(x), x.element)]
    out = build.empty(d, x.shape, x.element)
    return _op(d, f"linalg.elementwise <{function}>", [*d.shuffled([x, *others], 30), out])


def transpose(d: Draft, x: Value) -> Value:
    order = d.shuffled(range(len(x.shape))[::-1], 60)
    out = build.empty(d, [x.shape[axis] for axis in order], x.element)
    return _op(d, "linalg.transpose", [x, out], f"permutation = {order}")


def broadcast(d: Draft, x: Value) -> Value:
    if len(x.shape) > 4 or math.prod(d.shape(x)) > 3000:
        return x
    axis = d.below(len(x.shape) + 1)
    out = build.empty(d, [*x.shape[:axis], d.extent(4), *x.shape[axis:]], x.element)
    return _op(d, "linalg.broadcast", [x, out], f"dimensions = [{axis}]")


def _head(d: Draft, name: str, words: Sequence[str], element: ScalarType) -> str:
    """The op's name and attributes."""
    if "conv" in name or "pooling" in name:
        rank = sum(letter.isupper() for letter in words[1])
        steps = [
            (field, [d.pick([1, 1, 2]) for _ in range(rank)]) for field in ("dilations", "strides")
        ]
        stated = ", ".join(f"{field} = dense<{x}> : tensor<{rank}xi64>" for field, x in steps)
        return name if len(words[0]) == rank else f"{name} {{{stated}}}"
    if name == "linalg.contract" or (name == "linalg.matmul" and d.chance(20)):
        picks = (*(d.shuffled(word, 50) for word in words[:2]), words[2])
        maps = ", ".join(f"affine_map<(m, n, k) -> ({', '.join(pick)})>" for pick in picks)
        return f"{name} indexing_maps = [{maps}]"
    is_unsigned = name == "linalg.matmul" and element.kind == "int" and d.chance(30)
    return f"{name} {UNSIGNED_CAST}" if is_unsigned else name


def contraction(d: Draft, x: Value, name: str) -> Value:
    """A contraction, convolution or pooling. ``x`` is its first operand if it can be."""
    words = operand_letters(name)
    if len(words) > 3 or "unsigned" in name:  # Those with zero points have five operands.
        x = arithmetic.converted(d, x, I8)
    wide = I32 if x.element.kind == "int" else F32
    keeps_type = "pooling" in name or x.element.bits > 32 or (len(words) == 3 and d.chance(20))
    result = x.element if keeps_type else wide
    elements = [x.element, x.element, *[I32] * (len(words) - 3), result]
    types = tuple(
        str(element) if len(words) > 3 and not word else _type(len(word), element)
        for word, element in zip(words, elements)
    )
    block = _read(_head(d, name, words, x.element), types)
    maps = generic_of(block.ops[-1]).maps

    given = dict(zip(maps[0].positions, d.shape(x)))
    uses_x = len(x.shape) == len(words[0]) and None not in given
    extents: list[int] = []
    for loop in range(maps[0].dims):
        room = _MOST_PRODUCTS / max(math.prod(d.shape(x) if uses_x else extents), 1)
        most = room ** (1 / (2 if uses_x else maps[0].dims - loop))
        extent = given[loop] if uses_x and loop in given else d.extent(min(most, 65))
        extents.append(max(extent, 1) if maps[0].has_windows else extent)

    def shape(number: int) -> list[int]:
        last = maps[number]([extent - 1 for extent in extents])
        return [as_int(place) + 1 for place in last]

    first = x if uses_x else d.operand(shape(0), x.element)
    second = d.operand(shape(1), x.element)
    zero_points = [build.constant(d, I32, d.pick([0, 3, -128])) for _ in words[3:]]
    known = dict(zip(maps[1].positions, second.shape)) | dict(zip(maps[0].positions, first.shape))
    sizes = [known.get(affine.dim_position(i), n) for i, n in zip(maps[-1].results, shape(-1))]
    out = d.operand(shape(-1), result) if d.chance(30) else d.filled(sizes, result, 0)
    return d.inline(block, [first, second, *zero_points, out])[0]
