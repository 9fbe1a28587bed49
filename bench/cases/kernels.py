"""The data-tiling and fusion cases, as MLIR text, with expected values from NumPy."""

# ruff: noqa: E501

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cases import generator_for, write_case

Rng = np.random.Generator


@dataclass
class Case:
    text: str
    inputs: list[np.ndarray]
    expected: np.ndarray


def tensor(*shape: int | str, of: str = "f32") -> str:
    return "tensor<" + "x".join([*map(str, shape), of]) + ">"


def normal(rng: Rng, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def constant(name: str, value: np.ndarray, type_: str) -> str:
    return f'%{name} = arith.constant dense<"0x{value.tobytes().hex().upper()}"> : {type_}'


def zeros(name: str, type_: str, dims: str = "") -> str:
    element = type_[:-1].rsplit("x", 1)[1]
    zero = "0.0" if "f" in element else "0"
    return f"""%{name}_zero = arith.constant {zero} : {element}
  %{name}_empty = tensor.empty({dims}) : {type_}
  %{name} = linalg.fill ins(%{name}_zero : {element}) outs(%{name}_empty : {type_}) -> {type_}"""


def traits(loops: str, *maps: str, reduce: str = "") -> str:
    dims = ", ".join(loops)
    listed = ", ".join(f"affine_map<({dims}) -> ({', '.join(m)})>" for m in maps)
    kinds = ", ".join('"reduction"' if d in reduce else '"parallel"' for d in loops)
    return f"{{indexing_maps = [{listed}], iterator_types = [{kinds}]}}"


def matmul(rng: Rng, m: int, n: int, k: int, of: str) -> Case:
    """Both operands are arguments and every extent is dynamic."""
    acc = "i32" if of == "i8" else "f32"
    if of == "i8":
        a, b = (rng.integers(-128, 128, s, dtype=np.int8) for s in ((m, k), (k, n)))
    else:
        a, b = normal(rng, m, k), normal(rng, k, n)
    x, y = tensor("?", "?", of=of), tensor("?", "?", of=acc)
    text = f"""func.func @main(%a: {x}, %b: {x}) -> {y} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %m = tensor.dim %a, %c0 : {x}
  %n = tensor.dim %b, %c1 : {x}
  {zeros("init", y, "%m, %n")}
  %r = linalg.matmul ins(%a, %b : {x}, {x}) outs(%init : {y}) -> {y}
  return %r : {y}
}}"""
    product = a.astype(np.float64) @ b.astype(np.float64)
    return Case(text, [a, b], product.astype(np.int32 if of == "i8" else np.float32))


def broadcast_dequant(rng: Rng, batch: int, m: int, n: int, k: int) -> Case:
    """An i8 operand, widened and broadcast over the batch, feeds a batch matmul."""
    a = rng.integers(0, 256, (m, k), dtype=np.uint8)
    b = rng.integers(-1000, 1000, (batch, n, k), dtype=np.int32)
    x, y = tensor("?", "?", of="i8"), tensor("?", "?", "?", of="i32")
    text = f"""func.func @main(%a: {x}, %b: {y}) -> {y} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %m = tensor.dim %a, %c0 : {x}
  %k = tensor.dim %a, %c1 : {x}
  %batch = tensor.dim %b, %c0 : {y}
  %n = tensor.dim %b, %c1 : {y}
  %e = tensor.empty(%batch, %m, %k) : {y}
  %wide = linalg.generic {traits("bmk", "mk", "bmk")} ins(%a : {x}) outs(%e : {y}) {{
  ^bb0(%v: i8, %o: i32):
    %w = arith.extui %v : i8 to i32
    linalg.yield %w : i32
  }} -> {y}
  {zeros("init", y, "%batch, %m, %n")}
  %r = linalg.batch_matmul indexing_maps = [affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (b, n, k)>, affine_map<(b, m, n, k) -> (b, m, n)>] ins(%wide, %b : {y}, {y}) outs(%init : {y}) -> {y}
  return %r : {y}
}}"""
    product = a.astype(np.float64) @ b.astype(np.float64).transpose(0, 2, 1)
    return Case(text, [a, b], product.astype(np.int32))


def grouped_i4(rng: Rng, m: int, n: int, groups: int, size: int) -> Case:
    """Constant i4 weights with a scale and a non-zero zero point per group."""
    q = rng.integers(0, 16, (n, groups, size), dtype=np.uint8)
    scale = rng.uniform(0.01, 0.03, (n, groups, 1)).astype(np.float32)
    point = rng.integers(5, 11, (n, groups, 1)).astype(np.float32)
    x = normal(rng, 1, m, groups, size)
    qt, st, wt = tensor(n, groups, size, of="i4"), tensor(n, groups, 1), tensor(n, groups, size)
    xt, yt = tensor(1, m, groups, size), tensor(1, m, n)
    text = f"""func.func @main(%x: {xt}) -> {yt} {{
  {constant("q", q, qt)}
  {constant("scale", scale, st)}
  {constant("point", point, st)}
  %e = tensor.empty() : {wt}
  %w = linalg.generic {traits("ngk", "ngk", "ng0", "ng0", "ngk")} ins(%q, %scale, %point : {qt}, {st}, {st}) outs(%e : {wt}) {{
  ^bb0(%v: i4, %s: f32, %z: f32, %o: f32):
    %i = arith.extui %v : i4 to i32
    %f = arith.uitofp %i : i32 to f32
    %d = arith.subf %f, %z : f32
    %p = arith.mulf %d, %s : f32
    linalg.yield %p : f32
  }} -> {wt}
  {zeros("init", yt)}
  %r = linalg.generic {traits("bmngk", "bmgk", "ngk", "bmn", reduce="gk")} ins(%x, %w : {xt}, {wt}) outs(%init : {yt}) {{
  ^bb0(%l: f32, %v: f32, %o: f32):
    %p = arith.mulf %l, %v : f32
    %s = arith.addf %p, %o : f32
    linalg.yield %s : f32
  }} -> {yt}
  return %r : {yt}
}}"""
    weights = ((q - point) * scale).reshape(n, -1).astype(np.float64)
    return Case(text, [x], (x.reshape(1, m, -1) @ weights.T).astype(np.float32))


def mlp(rng: Rng, m: int, width: int, hidden: int) -> Case:
    """matmul, bias, ReLU, matmul: the first result is the second's packed operand."""
    x, bias = normal(rng, m, width), normal(rng, hidden)
    up = normal(rng, width, hidden) / np.float32(width**0.5)
    down = normal(rng, hidden, width) / np.float32(hidden**0.5)
    xt, ht, bt = tensor(m, width), tensor(m, hidden), tensor(hidden)
    ut, dt = tensor(width, hidden), tensor(hidden, width)
    text = f"""func.func @main(%x: {xt}) -> {xt} {{
  {constant("up", up, ut)}
  {constant("down", down, dt)}
  {constant("bias", bias, bt)}
  {zeros("h0", ht)}
  %h = linalg.matmul ins(%x, %up : {xt}, {ut}) outs(%h0 : {ht}) -> {ht}
  %act = linalg.generic {traits("mn", "mn", "n", "mn")} ins(%h, %bias : {ht}, {bt}) outs(%h0_empty : {ht}) {{
  ^bb0(%v: f32, %b: f32, %o: f32):
    %s = arith.addf %v, %b : f32
    %p = arith.maximumf %s, %h0_zero : f32
    linalg.yield %p : f32
  }} -> {ht}
  {zeros("y0", xt)}
  %y = linalg.matmul ins(%act, %down : {ht}, {dt}) outs(%y0 : {xt}) -> {xt}
  return %y : {xt}
}}"""
    expected = np.maximum(x.astype(np.float64) @ up + bias, 0) @ down
    return Case(text, [x], expected.astype(np.float32))


def split_heads(rng: Rng, m: int, heads: int, size: int) -> Case:
    """matmul, reshape, then a bias add that transposes: BERT's head split."""
    n = heads * size
    x, w, bias = normal(rng, m, n), normal(rng, n, n), normal(rng, heads, size)
    xt, wt, bt = tensor(m, n), tensor(n, n), tensor(heads, size)
    st, yt = tensor(m, heads, size), tensor(heads, m, size)
    text = f"""func.func @main(%x: {xt}) -> {yt} {{
  {constant("w", w, wt)}
  {constant("bias", bias, bt)}
  {zeros("init", xt)}
  %p = linalg.matmul ins(%x, %w : {xt}, {wt}) outs(%init : {xt}) -> {xt}
  %s = tensor.expand_shape %p [[0], [1, 2]] output_shape [{m}, {heads}, {size}] : {xt} into {st}
  %e = tensor.empty() : {yt}
  %y = linalg.generic {traits("hmd", "mhd", "hd", "hmd")} ins(%s, %bias : {st}, {bt}) outs(%e : {yt}) {{
  ^bb0(%v: f32, %b: f32, %o: f32):
    %t = arith.addf %v, %b : f32
    linalg.yield %t : f32
  }} -> {yt}
  return %y : {yt}
}}"""
    expected = ((x.astype(np.float64) @ w).reshape(m, heads, size) + bias).transpose(1, 0, 2)
    return Case(text, [x], expected.astype(np.float32))


def unary_producers(rng: Rng, batch: int, m: int, n: int, k: int) -> Case:
    """exp on both operands of a batch matmul: careless tiling recomputes them."""
    a, b = normal(rng, batch, m, k) / 4, normal(rng, batch, k, n) / 4
    at, bt, yt = tensor(batch, m, k), tensor(batch, k, n), tensor(batch, m, n)
    text = f"""func.func @main(%a: {at}, %b: {bt}) -> {yt} {{
  %x = linalg.elementwise <exp> ins(%a : {at}) outs(%a : {at}) -> {at}
  %y = linalg.elementwise <exp> ins(%b : {bt}) outs(%b : {bt}) -> {bt}
  {zeros("init", yt)}
  %r = linalg.batch_matmul ins(%x, %y : {at}, {bt}) outs(%init : {yt}) -> {yt}
  return %r : {yt}
}}"""
    expected = np.exp(a.astype(np.float64)) @ np.exp(b.astype(np.float64))
    return Case(text, [a, b], expected.astype(np.float32))


def attention(rng: Rng, heads: int, length: int, size: int) -> Case:
    """softmax(Q K^T) V, written as three ops."""
    q, k, v = (normal(rng, heads, length, size) / 2 for _ in range(3))
    xt, st = tensor(heads, length, size), tensor(heads, length, length)
    text = f"""func.func @main(%q: {xt}, %k: {xt}, %v: {xt}) -> {xt} {{
  {zeros("s0", st)}
  %s = linalg.batch_matmul indexing_maps = [affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (b, n, k)>, affine_map<(b, m, n, k) -> (b, m, n)>] ins(%q, %k : {xt}, {xt}) outs(%s0 : {st}) -> {st}
  %p = linalg.softmax dimension(2) ins(%s : {st}) outs(%s0_empty : {st}) -> {st}
  {zeros("y0", xt)}
  %y = linalg.batch_matmul ins(%p, %v : {st}, {xt}) outs(%y0 : {xt}) -> {xt}
  return %y : {xt}
}}"""
    scores = np.exp(q.astype(np.float64) @ k.transpose(0, 2, 1))
    expected = scores / scores.sum(-1, keepdims=True) @ v
    return Case(text, [q, k, v], expected.astype(np.float32))


def convolution(rng: Rng, channels: int, filters: int, side: int) -> Case:
    """A padded 3x3 NCHW convolution with constant filters."""
    x, w = normal(rng, 1, channels, side, side), normal(rng, filters, channels, 3, 3)
    xt, pt = tensor(*x.shape), tensor(1, channels, side + 2, side + 2)
    wt, yt = tensor(*w.shape), tensor(1, filters, side, side)
    text = f"""func.func @main(%x: {xt}) -> {yt} {{
  {constant("w", w, wt)}
  {zeros("init", yt)}
  %p = tensor.pad %x low[0, 0, 1, 1] high[0, 0, 1, 1] {{
  ^bb0(%n: index, %c: index, %i: index, %j: index):
    tensor.yield %init_zero : f32
  }} : {xt} to {pt}
  %y = linalg.conv_2d_nchw_fchw {{dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>}} ins(%p, %w : {pt}, {wt}) outs(%init : {yt}) -> {yt}
  return %y : {yt}
}}"""
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows, w, optimize=True)
    return Case(text, [x], expected.astype(np.float32))


FEW, SOME, MANY = range(1, 6), range(1, 20), range(1, 70)
#: Each one's function, its arguments at the sizes of real models, and those under --small, where a
#: range is drawn from.
NAMES = {
    "matmul_f32": (matmul, (1024, 1024, 1024, "f32"), (*[range(1, 300)] * 3, "f32")),
    "matmul_i8": (matmul, (1024, 1024, 1024, "i8"), (*[range(1, 300)] * 3, "i8")),
    "broadcast_dequant": (broadcast_dequant, (8, 256, 256, 512), (FEW, MANY, MANY, MANY)),
    "i4_decode": (grouped_i4, (1, 4096, 32, 128), (1, MANY, 2, 30)),
    "i4_prefill": (grouped_i4, (64, 4096, 32, 128), (MANY, MANY, 3, 30)),
    "mlp": (mlp, (128, 384, 1536), (MANY, MANY, MANY)),
    "split_heads": (split_heads, (128, 12, 32), (MANY, SOME, SOME)),
    "unary_producers": (unary_producers, (8, 256, 224, 512), (8, 16, 14, 32)),
    "attention": (attention, (12, 1024, 64), (FEW, MANY, MANY)),
    "convolution": (convolution, (128, 128, 28), (SOME, SOME, SOME)),
}


def write(name: str, folder: Path, args: argparse.Namespace) -> None:
    make, real, small = NAMES[name]
    rng = generator_for(name, args.seed)
    drawn = (int(rng.choice(x)) if isinstance(x, range) else x for x in small)
    case = make(rng, *(drawn if args.small else real))
    is_exact = case.expected.dtype.kind == "i"
    tolerances = (0.0, 0.0) if is_exact else (1e-4, 1e-5 * float(np.abs(case.expected).max()))
    write_case(folder, case.inputs, [np.ascontiguousarray(case.expected)], *tolerances)
    (folder / "model.mlir").write_text(case.text + "\n")
