"""A pass of one's own, and its fuzz test.

    pip install 'ircomp[fuzz]' pytest
    pytest examples/custom_pass.py

The IR classes that a pass uses may change between versions; ``ircomp.testing`` will not.
"""

from collections.abc import Sequence

import ircomp
from ircomp.ir import Module, Op, Value
from ircomp.ops import build
from ircomp.ops.rewrite import Rewriter
from ircomp.testing import fuzz_pass


class SubtractByAdding(Rewriter):
    """For a machine that cannot subtract floats: ``a - b`` becomes ``a + -b``."""

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind.name != "arith.subf":
            return self.copy(op)  # This visits the ops of its regions too.
        a, b = self.mapped(op.operands)
        return [build.scalar(self, "arith.addf", a, build.scalar(self, "arith.negf", b))]


def subtract_by_adding(module: Module) -> Module:
    return SubtractByAdding().module(module)


def test_no_subtraction_is_left() -> None:
    module = ircomp.parse("""
        func.func @main(%a: f32, %b: f32) -> f32 {
          %difference = arith.subf %a, %b : f32
          return %difference : f32
        }""")
    rewritten = subtract_by_adding(module)
    assert "subf" not in str(rewritten)
    assert ircomp.interpret(rewritten)["main"](5.0, 3.0) == 2.0


def test_random_programs_keep_their_meaning() -> None:
    fuzz_pass(subtract_by_adding, containing="arith.subf")
