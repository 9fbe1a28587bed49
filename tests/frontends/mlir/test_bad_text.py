"""Any text ends in a module or an ``ircomp.Error``, and the limits hold."""

import random
import re

import pytest
from test_language import ASYNCHRONOUS, GENERIC, GLOBALS, OUTLINED

import ircomp
from ircomp.frontends.mlir.reader import READERS

ASSORTED = """
#m = affine_map<(i, j) -> (i, j)>
func.func @main(%x: tensor<4x?xf32>, %at: tensor<2x1xi32>, %n: index) -> tensor<4x?xf32> {
  %w = arith.constant dense<[[1.0, 2.0, 3.0, 4.0], [0.5, 0.0, -1.0, 0x7F800000]]> : tensor<2x4xf32>
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty(%n) : tensor<2x?xf32>
  %f = linalg.fill ins(%zero : f32) outs(%e : tensor<2x?xf32>) -> tensor<2x?xf32>
  %p = linalg.matmul ins(%w, %x : tensor<2x4xf32>, tensor<4x?xf32>) outs(%f : tensor<2x?xf32>) -> tensor<2x?xf32>
  %s = iree_linalg_ext.sort dimension(1) outs(%p : tensor<2x?xf32>) {
    ^bb0(%a: f32, %b: f32):
    %less = arith.cmpf olt, %a, %b : f32
    iree_linalg_ext.yield %less : i1
  } -> tensor<2x?xf32>
  %t = linalg.softmax dimension(0) ins(%s : tensor<2x?xf32>) outs(%e : tensor<2x?xf32>) -> tensor<2x?xf32>
  %g = tensor.pad %t low[1, 0] high[1, 0] {
    ^bb0(%i: index, %j: index):
    tensor.yield %zero : f32
  } : tensor<2x?xf32> to tensor<4x?xf32>
  %r = tensor.scatter %t into %g[%at] scatter_dims([0]) unique : (tensor<2x?xf32>, tensor<4x?xf32>, tensor<2x1xi32>) -> tensor<4x?xf32>
  return %r : tensor<4x?xf32>
}
"""
TOKEN = re.compile(r'"[^"\n]*"|[%#@!^]?[a-zA-Z_][\w.$]*(?<!\dx)|%?\d+|->|\s+|.', re.S)
EXTREMES = [
    "0",
    "1",
    "-1",
    "2",
    "9" * 19,
    "9" * 30,
    "1e999",
    "?",
    "[]",
    "()",
    "{}",
    '""',
    "f64",
    "i1",
    "index",
    "tensor<f32>",
    "tensor<0xi8>",
    "complex<f32>",
    "\0",
    "é",
]


SWAPS = {
    r"(?<=[<x])(\d+|\?)(?=x)": ["0", "1", "2", "3", "?", "4x1", "99999999999"],
    r"(?<=<)[\d?x]+x": ["", "1x", "?x", "0x3x", "2x?x3x"],
    r"(?<=[ x<(])(f32|f64|i\d+|index)\b": [
        "f16",
        "f64",
        "i1",
        "i4",
        "i64",
        "index",
        "f8E5M2",
        "complex<f32>",
    ],
    r"tensor<[^<>]*>": ["f32", "index", "tensor<f32>", "tensor<?xi32>", "!hal.buffer_view"],
    r"(?<=[ (])\w+\.[a-z_0-9.]+(?= )": sorted(READERS),
}


def mutated(text, rng):
    if rng.random() < 0.5:
        return edited(text, rng)
    for pattern in rng.choices(list(SWAPS), k=rng.randint(1, 3)):
        if found := [match[0] for match in re.finditer(pattern, text)]:
            swap = {rng.choice(found): rng.choice(SWAPS[pattern])}  # Everywhere, so types agree.
            text = re.sub(pattern, lambda match, swap=swap: swap.get(match[0], match[0]), text)
    return text


def edited(text, rng):
    """``text`` with a few tokens dropped, repeated, or replaced, mostly by others like them."""
    tokens = TOKEN.findall(text)
    solid = [n for n, token in enumerate(tokens) if not token.isspace()]
    for _ in range(rng.choice([1, 1, 2, 3])):
        at, how = rng.choice(solid), rng.random()
        first = tokens[at][:1]
        alike = [t for t in tokens if t[:1] == first or (t.isdigit() and first.isdigit())]
        if how < 0.5:
            tokens[at] = rng.choice(alike)
        elif how < 0.7:
            tokens[at] = rng.choice(EXTREMES)
        else:
            span = tokens[at : at + rng.randint(1, 6)]
            tokens[at : at + len(span)] = [""] * len(span)
            tokens[at] = "".join(span) * rng.choice([0, 2])
    return "".join(tokens)


@pytest.mark.parametrize("text", [ASSORTED, OUTLINED, GENERIC, GLOBALS, ASYNCHRONOUS], ids=range(5))
def test_edited_text(text):
    rng, accepted = random.Random(0), 0
    for _ in range(80):
        try:
            printed = str(ircomp.parse(mutated(text, rng)))
        except ircomp.Error as error:
            assert error.location
        else:
            accepted += 1
            assert str(ircomp.parse(printed)) == printed
    assert 0 < accepted < 80


def main(body):
    return f"func.func @main(%c: i1) {{\n{body}\nreturn\n}}"


def calls(depth, times):
    lines = (
        f"func.func @f{n}() {{\n{f'call @f{n + 1}() : () -> ()' * times}\nreturn\n}}"
        for n in range(depth)
    )
    return (
        "\n".join(lines).replace("()call", "()\ncall") + f"\nfunc.func @f{depth}() {{\nreturn\n}}"
    )


def aliases(depth, times):
    lines = "".join(f"#a{n + 1} = [{', '.join([f'#a{n}'] * times)}]\n" for n in range(depth))
    return f"#a0 = 1\n{lines}" + main(
        f"linalg.generic {{indexing_maps = [], iterator_types = #a{depth}}}"
    )


def squares(count):
    step = """%e{0} = tensor.empty(%n{0}, %n{0}) : tensor<?x?xi8>
    %f{0} = tensor.collapse_shape %e{0} [[0, 1]] : tensor<?x?xi8> into tensor<?xi8>
    %n{1} = tensor.dim %f{0}, %zero : tensor<?xi8>\n"""
    start = "%zero = arith.constant 0 : index\n%n0 = arith.index_cast %c : i1 to index\n"
    return main(start + "".join(step.format(n, n + 1) for n in range(count)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (main("scf.if %c {\n" * 3000 + "scf.yield" + "}" * 3000), "nest at most"),
        (main("%x = arith.constant " + "[" * 50_000), "not closed|unexpected"),
        (main(f"%x = tensor.empty() : tensor<{'1x' * 99}f32>"), "at most 24 dimensions"),
        (main("%x = tensor.empty() : tensor<99999999x99999999xf32>"), "too large"),
        (main("%x = arith.constant dense<[1]> : tensor<999999999999xi8>"), "do not have the shape"),
        (main(f"%x = affine.apply affine_map<() -> ({'-' * 5000}1)>()"), "nest at most"),
        ("!t = !t\nfunc.func @main(%x: !t) {\nreturn\n}", "aliases refer to themselves"),
        (aliases(60, 2), "aliases refer"),
        (aliases(9, 50), "wrong form"),
        (calls(19, 3), "at most 500,000 ops"),
        (calls(400, 1), "deep"),
        ("func.func @f() {\ncall @f() : () -> ()\nreturn\n}", "recursion"),
        (squares(40), "too intricate"),
        (main('%x = arith.constant dense<"\0blob7"> : tensor<4xi8>'), "zero byte"),
        (main("scf.if %c { return }"), "may return"),
        (main("%i = linalg.index 0 : index"), "in the body of a linalg op"),
        ("", "no function"),
    ],
    ids=lambda value: value[:24],
)
def test_limits(text, message):
    with pytest.raises(ircomp.Error, match=message):
        ircomp.parse(text)


def test_a_long_chain_needs_no_recursion():
    lines = (f"%v{n + 1} = arith.xori %v{n}, %c : i1" for n in range(3001))
    text = (
        f"func.func @main(%v0: i1, %c: i1) -> i1 {{\n{chr(10).join(lines)}\nreturn %v3001 : i1\n}}"
    )
    assert ircomp.interpret(ircomp.parse(text))["main"](False, True)
