"""ircomp sees through casts, so it has to print them again where MLIR wants equal types."""

import numpy as np
import pytest
from iree_tools import iree_opt

import ircomp

ANY = "tensor<?xf32>"
X = np.float32([1, 2, 3])

#: Each makes %y from %x, which is static behind a cast, and from %any. With what NumPy gives.
BODIES = {
    "outs": (f"%y = linalg.add ins(%x, %x : {ANY}, {ANY}) outs(%any : {ANY}) -> {ANY}", X + X),
    "call": (f"%y = func.call @same(%x) : ({ANY}) -> {ANY}", X),
    "global": (f"util.global.store %x, @kept : {ANY}\n%y = util.global.load @kept : {ANY}", X),
    "if": (
        f"%y = scf.if %no -> {ANY} {{ scf.yield %any : {ANY} }} else {{ scf.yield %x : {ANY} }}",
        X,
    ),
    "for": (
        f"""%y = scf.for %i = %c0 to %n step %n iter_args(%a = %x) -> {ANY} {{
          scf.yield %x : {ANY} }}""",
        X,
    ),
    "while": (
        f"""%y = scf.while (%a = %x) : ({ANY}) -> {ANY} {{ scf.condition(%no) %x : {ANY} }}
        do {{ ^bb0(%b: {ANY}): scf.yield %x : {ANY} }}""",
        X,
    ),
    "insert": (f"%y = tensor.insert_slice %x into %any[0] [%n] [1] : {ANY} into {ANY}", X),
    "collapse": (
        f"""%none = tensor.empty(%n) : tensor<0x?xf32>
        %y = tensor.collapse_shape %none [[0, 1]] : tensor<0x?xf32> into {ANY}""",
        X[:0],
    ),
}


def source(place):
    return f"""util.global private mutable @kept : {ANY}
    func.func private @same(%a: {ANY}) -> {ANY} {{ return %a : {ANY} }}
    func.func @main(%static: tensor<3xf32>, %any: {ANY}, %no: i1) -> {ANY} {{
      %x = tensor.cast %static : tensor<3xf32> to {ANY}
      %c0 = arith.constant 0 : index
      %n = tensor.dim %any, %c0 : {ANY}
      {BODIES[place][0]}
      return %y : {ANY} }}"""


@pytest.mark.parametrize("place", BODIES)
def test_iree_accepts_what_is_printed(place):
    assert "@main" in iree_opt(str(ircomp.parse(source(place))))


@pytest.mark.parametrize("place", BODIES)
def test_the_casts_are_read_as_nothing(place):
    text = str(ircomp.parse(source(place)))
    assert "tensor.cast" in text and "%y = " in text
    again = ircomp.parse(text)
    assert str(again) == text
    np.testing.assert_array_equal(ircomp.interpret(again)["main"](X, -X, False), BODIES[place][1])


def test_a_cast_does_not_rename_an_argument():
    module = ircomp.parse(f"""func.func @main(%0: {ANY}) -> {ANY} {{
      %y = tensor.cast %0 : {ANY} to {ANY}
      return %y : {ANY} }}""")
    assert [port.name for port in ircomp.interpret(module).signatures["main"].arguments] == ["0"]
