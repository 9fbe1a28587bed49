"""Buffers are shared by liveness, and large intermediate tensors never exist."""

import itertools
import json

import numpy as np
import pytest
from both_ways import check_body, random
from hypothesis import given, settings
from hypothesis import strategies as st
from sketch import Sketch

import ircomp
from ircomp import cli, pipeline
from ircomp.analysis.overwrites import storage
from ircomp.plan.memory import CALLERS_MEMORY, is_in_place, planned_buffers
from ircomp.targets import Options, host_target


def planned(text):
    module = pipeline.run_passes(ircomp.parse(text), pipeline.PASSES, Options(host_target()))
    body = ircomp.parse(str(module)).functions[0].body  # The text alone has to tell.
    return body, planned_buffers(body)


def tensors_by_buffer(buffers):
    used = set(buffers.values()) - {CALLERS_MEMORY}
    return [[value for value in buffers if buffers[value] == buffer] for buffer in used]


@settings(max_examples=6, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.booleans()), min_size=4, max_size=8)
)
def test_tensors_that_share_a_buffer_are_never_alive_together(steps):
    s = Sketch()
    values = [s.input(data=np.eye(4, dtype=np.float32))]
    for left, right, viewed in steps:
        earlier = s.binary("addf", values[left % len(values)], values[right % len(values)])
        last = s.reshape(s.reshape(values[-1], 16), 4, 4) if viewed else values[-1]
        values.append(s.matmul(last, s.unary("math.tanh", earlier, np.tanh)))
    body, buffers = planned(s.returns(values[-1], values[2]).text)
    last_read = {storage(value): n for n, op in enumerate(body.ops) for value in op.inputs}
    for tensors in tensors_by_buffer(buffers):
        for before, after in itertools.pairwise(tensors):
            assert last_read[before] < body.ops.index(after.owner)
    assert {value for value in buffers if buffers[value] == CALLERS_MEMORY} == set(body.results)


def test_a_residual_keeps_its_buffer_while_others_take_turns():
    s = Sketch()
    flip = s.constant(data=np.eye(8, dtype=np.float32)[::-1])
    x = first = s.matmul(s.input(6, 8), flip)
    for _ in range(5):
        x = s.matmul(x, flip)
    _, buffers = planned(s.returns(s.binary("addf", x, first)).text)
    assert sorted(map(len, tensors_by_buffer(buffers))) == [1, 2, 2]
    s.run_compiled()


@pytest.mark.parametrize("still_needed", [False, True])
def test_a_slice_is_inserted_in_place_only_into_a_dead_tensor(still_needed):
    s = Sketch()
    large, row = s.matmul(s.input(6, 8), s.input(8, 8)), s.input(1, 8)
    text = (
        f"tensor.insert_slice {row.name} into {large.name}[2, 0] [1, 8] [1, 1] : {row.type} into $T"
    )
    changed = s.op(text, np.concatenate([large.data[:2], row.data, large.data[3:]]))
    s.returns(s.matmul(large if still_needed else changed, changed, "mk,nk->mn"))
    body, buffers = planned(s.text)
    in_place = [is_in_place(op, buffers) for op in body.ops if op.kind.name.endswith("region")]
    assert sum(in_place) == (not still_needed)
    s.run_compiled()


def test_tensors_that_a_loop_swaps_do_not_overwrite_each_other():
    a, b = random(3, 5), random(5, 3).T.copy()
    body = """
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %r0, %r1 = scf.for %i = %c0 to %c3 step %c1 iter_args(%x = %a, %y = %b) -> ($A, $A) {
        %sum = linalg.add ins(%x, %y : $A, $A) outs(%x : $A) -> $A
        scf.yield %y, %sum : $A, $A
      }"""
    check_body(body, [a, b], [a + 2 * b, 2 * a + 3 * b])


def workspace_bytes(text, directory, capsys):
    (path := directory / "model.ir").write_text(text)
    assert cli.main(["explain", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["functions"][0]["workspace_bytes"]


def test_a_broadcast_and_widened_operand_takes_no_workspace(tmp_path, capsys):
    s = Sketch()
    wide = s.widen(s.input(2048, 512, element="i8"), "mk->bmk", (8, 2048, 512))
    s.returns(s.matmul(wide, s.input(8, 16, 512), "bmk,bnk->bmn"))
    assert len(planned(s.text)[1]) == 1
    assert workspace_bytes(s.text, tmp_path, capsys) <= 3_000_000 < wide.data.nbytes / 10


def test_the_scores_of_a_long_attention_never_exist_whole(tmp_path, capsys):
    text = """
    !rows = tensor<16384x64xf32>
    !scores = tensor<16384x16384xf32>
    func.func @main(%q: !rows, %k: tensor<64x16384xf32>, %v: !rows) -> !rows {
      %square = arith.constant dense<0.0> : !scores
      %zeros = arith.constant dense<0.0> : !rows
      %scores = linalg.matmul ins(%q, %k : !rows, tensor<64x16384xf32>) outs(%square : !scores) -> !scores
      %weights = linalg.softmax dimension(1) ins(%scores : !scores) outs(%square : !scores) -> !scores
      %mixed = linalg.matmul ins(%weights, %v : !scores, !rows) outs(%zeros : !rows) -> !rows
      return %mixed : !rows
    }"""
    assert workspace_bytes(text, tmp_path, capsys) < 16384 * 16384 * 4 // 32
