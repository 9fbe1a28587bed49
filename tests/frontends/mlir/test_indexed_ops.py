"""Sorts, scans, gathers, scatters and the Fourier transform."""

import numpy as np
import pytest
from both_ways import check, check_body, random


def region(op, *arguments, gives="i1"):
    declared = ", ".join(f"%{name}: {type}" for name, type in zip("xyzw", arguments))
    return f"{{\n^bb0({declared}):\n%v = {op} %x, %y : {arguments[0]}\niree_linalg_ext.yield %v : {gives}\n}}"


@pytest.mark.parametrize("predicate", ["sgt", "sge"])
def test_sorting_is_stable_at_any_length(predicate):
    keys, tags = "tensor<?x2xi8>", "tensor<?x2xi64>"
    text = f"""func.func @main(%a: {keys}, %b: {tags}) -> ({keys}, {tags}) {{
      %r:2 = iree_linalg_ext.sort dimension(0) outs(%a, %b : {keys}, {tags})
        {region(f"arith.cmpi {predicate},", "i8", "i8", "i64", "i64")} -> {keys}, {tags}
      return %r#0, %r#1 : {keys}, {tags}
    }}"""
    for length in (0, 1, 37) if predicate == "sgt" else (16,):
        a, b = random(length, 2, dtype=np.int8), np.arange(length).repeat(2).reshape(length, 2)
        order = np.argsort(-a, 0, kind="stable")
        check(text, [a, b], [np.take_along_axis(a, order, 0), order])


def test_top_k_and_arg_compare():
    a, greater = random(3, 21), region("arith.cmpf ogt,", "f32", "f32")
    order = np.argsort(-a, 1, kind="stable")[:, :4].astype(np.int32)
    top = np.take_along_axis(a, order, 1)
    check_body(
        f"""%lowest = arith.constant dense<0xFF800000> : $0
        %zeros = arith.constant dense<0> : $1
        %r0, %r1 = iree_linalg_ext.topk dimension(1) ins(%a : $A) outs(%lowest, %zeros : $0, $1) {greater} -> $0, $1
        %r2 = iree_linalg_ext.topk_v2 dimension(1) is_sorted ins(%a : $A) outs(%r0 : $0) {greater} -> $0
        %low = arith.constant dense<0xFF800000> : $3
        %none = arith.constant dense<0> : $4
        %base = arith.constant 100 : index
        %r3, %r4 = iree_linalg_ext.arg_compare dimension(1) ins(%a : $A) outs(%low, %none : $3, $4)
          index_base(%base : index) {greater} -> $3, $4""",
        [a],
        [top, order, top, a.max(1), a.argmax(1) + 100],
    )


def test_scans():
    a, start, add = random(3, 5), random(3), region("arith.addf", "f32", "f32", gives="f32")
    exclusive = start[:, None] + a.cumsum(1) - a
    rest = f"ins(%a : $A) outs(%a, %b : $A, $B) {add} -> $A, $B"
    check_body(
        f"""%r0, %r1 = iree_linalg_ext.scan dimension(1) inclusive(true) {rest}
        %r2, %r3 = iree_linalg_ext.scan dimension(1) inclusive(false) {rest}""",
        [a, start],
        [a.cumsum(1), a.sum(1), exclusive, exclusive[:, -1]],
    )


def test_indices_repeat_and_are_clamped():
    updates, indices, table = random(4, 3), np.int32([[1], [99], [1], [-5]]), random(5, 3)
    rows, added = indices.ravel().clip(0, 4), table.copy()
    np.add.at(added, rows, updates)
    check_body(
        f"""%r0 = iree_linalg_ext.scatter dimension_map = [0] unique_indices(false) ins(%a, %b : $A, $B) outs(%c : $C)
          {region("arith.addf", "f32", "f32", gives="f32")} -> $C
        %r1 = iree_linalg_ext.gather dimension_map = [0] ins(%c, %b : $C, $B) outs(%a : $A) -> $A""",
        [updates, indices, table],
        [added, table[rows]],
    )


def test_tensor_gather_and_scatter():
    a, at = random(3, 4, 5), np.int64([[2, 0], [1, 4]])
    negated = a.copy()
    negated[at[:, 0], :, at[:, 1]] *= -1
    check_body(
        """%r0 = tensor.gather %a[%b] gather_dims([0, 2]) : ($A, $B) -> $0
        %minus = arith.negf %r0 : $0
        %r1 = tensor.scatter %minus into %a[%b] scatter_dims([0, 2]) unique : ($0, $A, $B) -> $A""",
        [a, at],
        [a[at[:, 0], :, at[:, 1]], negated],
    )


def test_map_load_and_store():
    a, b = random(5), random(8)
    stored = b.copy()
    stored[2:6] = a[:4]
    check_body(
        """%two = arith.constant 2 : index
        %four = arith.constant 4 : index
        %fill = arith.constant 0.5 : f32
        %r0 = iree_linalg_ext.map_load %a into %b {
          ^bb0(%i: index):
          %j = arith.subi %i, %two : index
          iree_linalg_ext.yield %j, %fill : index, f32
        } : $A into $B -> $B
        %r1 = iree_linalg_ext.map_store %a into %b {
          ^bb0(%i: index):
          %j = arith.addi %i, %two : index
          %keep = arith.cmpi ult, %i, %four : index
          iree_linalg_ext.yield %j, %keep : index, i1
        } : $A into $B -> $B""",
        [a, b],
        [np.pad(a, (2, 1), constant_values=0.5), stored],
    )


def test_fourier_transform():
    x = random(2, 8) + 1j * random(8)
    shuffled, spectrum = x[:, [0, 4, 2, 6, 1, 5, 3, 7]], np.fft.fft(x)
    check_body(
        """%one = arith.constant 1 : index
        %four = arith.constant 4 : index
        %r0, %r1 = scf.for %stage = %one to %four step %one iter_args(%re = %a, %im = %b) -> ($A, $A) {
          %next:2 = iree_linalg_ext.fft ins(%stage : index) outs(%re, %im : $A, $A) : $A, $A
          scf.yield %next#0, %next#1 : $A, $A
        }""",
        [shuffled.real.copy(), shuffled.imag.copy()],
        [spectrum.real, spectrum.imag],
        1e-5,
    )
