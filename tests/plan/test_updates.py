"""An update costs its own size: the plan has no copy of the destination inside any loop."""

import numpy as np
import pytest
from both_ways import check, function, random

import ircomp
from ircomp import pipeline
from ircomp.plan.memory import is_in_place, planned_buffers
from ircomp.targets import Options, host_target

TABLE, ROW = random(50, 8), "tensor<1x8xf32>"
LOOP = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %n = arith.constant 7 : index
  %r0 = scf.for %i = %c0 to %n step %c1 iter_args(%t = %a) -> ($A) {{
    %j = arith.addi %i, %c3 : index
    {}
    scf.yield %new : $A
  }}"""


def read(name, source, at):
    return f"{name} = tensor.extract_slice {source}[{at}, 0] [1, 8] [1, 1] : $A to {ROW}\n"


def write(name, row, into, at):
    return (
        f"{name} = tensor.insert_slice {row} into {into}[{at}, 0] [1, 8] [1, 1] : {ROW} into $A\n"
    )


def add(name, a, b):
    return f"{name} = arith.addf {a}, {b} : {ROW}\n"


def under_if(body):
    return f"""%early = arith.cmpi ult, %i, %c3 : index
    %new = scf.if %early -> $A {{ {body} scf.yield %u : $A }} else {{ scf.yield %t : $A }}"""


def doubled(t, i):
    t[i] *= 2


def swapped(t, i):
    t[[i, i + 3]] = t[[i + 3, i]]


def accumulated(t, i):
    t[i + 3] += t[i]


def element_moved(t, i):
    t[i + 3, 1] = t[i, 0]


DOUBLE = read("%x", "%t", "%i") + add("%y", "%x", "%x") + write("%u", "%y", "%t", "%i")
SWAP = [read("%x", "%t", "%i"), read("%y", "%t", "%j"), write("%u", "%x", "%t", "%j")]
STEPS = {
    "a row read and rewritten": (DOUBLE.replace("%u", "%new"), doubled),
    "under a branch": (under_if(DOUBLE), lambda t, i: i < 3 and doubled(t, i)),
    "two rows swapped": ("".join(SWAP) + write("%new", "%y", "%u", "%i"), swapped),
    "the old row read after the update": (
        SWAP[0] + SWAP[2] + SWAP[1] + write("%new", "%y", "%u", "%i"),
        swapped,
    ),
    "another row added": (
        SWAP[0] + SWAP[1] + add("%z", "%x", "%y") + write("%new", "%z", "%t", "%j"),
        accumulated,
    ),
    "one element": (
        "%x = tensor.extract %t[%i, %c0] : $A\n%new = tensor.insert %x into %t[%j, %c1] : $A",
        element_moved,
    ),
    "in an inner loop": (
        f"%new = scf.for %k = %c0 to %c1 step %c1 iter_args(%s = %t) -> ($A) {{ {DOUBLE.replace('%t', '%s')} scf.yield %u : $A }}",
        doubled,
    ),
}


def copies_in_loops(text, shape):
    body = (
        pipeline.run_passes(ircomp.parse(text), pipeline.PASSES, Options(host_target()))
        .functions[0]
        .body
    )
    buffers = planned_buffers(body)
    loops = [op for op in body.ops if op.kind.name == "scf.for"]
    assert loops
    inner = [
        op for loop in loops for op in loop.regions[0].walk() if op.kind.name.endswith("region")
    ]
    return [op for op in inner if op.result.shape == shape and not is_in_place(op, buffers)]


@pytest.mark.parametrize(("body", "step"), STEPS.values(), ids=STEPS)
def test_updates_in_a_loop(body, step):
    expected = TABLE.copy()
    for i in range(7):
        step(expected, i)
    text = function(LOOP.format(body), [TABLE], [expected])
    check(text, [TABLE], [expected])
    assert not copies_in_loops(text, TABLE.shape)


def test_overlapping_rows_are_read_before_they_are_written():
    x = np.arange(100, dtype=np.float32)
    body = """%t = arith.negf %a : $A
      %s = tensor.extract_slice %t[0] [97] [1] : $A to tensor<97xf32>
      %r0 = tensor.insert_slice %s into %t[3] [97] [1] : tensor<97xf32> into $A"""
    expected = -np.concatenate([x[:3], x[:97]])
    check(function(body, [x], [expected]), [x], [expected])


def test_a_tensor_that_the_loop_also_reads_is_copied():
    body = LOOP.format(read("%x", "%first", "%i") + write("%new", "%x", "%t", "%j"))
    body = "%first = arith.negf %a : $A" + body.replace("%t = %a", "%t = %first")
    expected = -np.concatenate([TABLE[:3], TABLE[:7], TABLE[10:]])
    check(function(body, [TABLE], [expected]), [TABLE], [expected])


@pytest.mark.parametrize("window", [(), (8,)])
def test_scatter_add(window):
    table, updates, at = (
        random(50, *window),
        random(20, *window),
        np.arange(20, dtype="i").reshape(20, 1) % 6,
    )
    body = """%r0 = iree_linalg_ext.scatter dimension_map = [0] unique_indices(false) ins(%a, %b : $A, $B) outs(%c : $C) {
      ^bb0(%x: f32, %y: f32):
        %v = arith.addf %x, %y : f32
        iree_linalg_ext.yield %v : f32
      } -> $C"""
    expected = table.copy()
    np.add.at(expected, at[:, 0], updates)
    text = function(body, [updates, at, table], [expected])
    check(text, [updates, at, table], [expected])
    assert not copies_in_loops(text, table.shape)
