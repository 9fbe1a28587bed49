"""A call that fails without having changed the state leaves its context usable."""

import numpy as np
import pytest

import ircomp

T = "tensor<4xf32>"
LOAD = f"%old = util.global.load @kept : {T}"
UPDATE = f"""{LOAD}
    %new = linalg.broadcast ins(%one : tensor<f32>) outs(%x : {T}) dimensions = [0]
    %sum = arith.addf %old, %new : {T}
    util.global.store %sum, @kept : {T}"""

#: Each adds one to the state if %add holds.
BRANCHES = {
    "then": f"scf.if %add {{ {UPDATE} }}",
    "else": f"scf.if %skip {{ }} else {{ {UPDATE} }}",
    "nested": f"scf.if %ok {{ scf.if %add {{ {UPDATE} }} }} else {{ scf.if %add {{ {UPDATE} }} }}",
    "called": f"scf.if %add {{ func.call @add(%x, %one) : ({T}, tensor<f32>) -> () }}",
    "handed on": f"""{LOAD}
        %y = scf.if %add -> {T} {{
          %ones = linalg.broadcast ins(%one : tensor<f32>) outs(%x : {T}) dimensions = [0]
          %sum = arith.addf %old, %ones : {T}
          scf.yield %sum : {T} }} else {{ scf.yield %old : {T} }}
        util.global.store %y, @kept : {T}""",
    "returned": f"""%y = scf.if %add -> {T} {{ {UPDATE}
        scf.yield %sum : {T} }} else {{ scf.yield %x : {T} }}""",
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_that_skips_the_update(branch):
    main = ircomp.compile(
        ircomp.parse(f"""
        util.global private mutable @kept = dense<0.0> : {T}
        func.func private @add(%x: {T}, %one: tensor<f32>) {{ {UPDATE}
          return }}
        func.func @main(%x: {T}, %one: tensor<f32>, %add: i1, %ok: i1) -> {T} {{
          %true = arith.constant true
          %skip = arith.xori %add, %true : i1
          {BRANCHES[branch]}
          cf.assert %ok, "asked to fail"
          %now = util.global.load @kept : {T}
          return %now : {T} }}""")
    )["main"]
    x, one = np.zeros(4, np.float32), np.ones((), np.float32)
    assert main(x, one, True, True).tolist() == [1] * 4
    with pytest.raises(ircomp.Error, match="asked to fail"):
        main(x, one, False, False)
    assert main(x, one, False, True).tolist() == [1] * 4
    assert main(x, one, True, True).tolist() == [2] * 4
