"""Arithmetic on extents and positions wraps, and divides by zero, as it does on any integers."""

import numpy as np
import pytest

import ircomp

EXTENT = """
    %c0 = arith.constant 0 : index
    %d = tensor.dim %a, %c0 : tensor<?xi8>
"""


def test_a_division_by_an_extent_of_zero_gives_zero():
    names = ["divui", "divsi", "floordivsi", "ceildivui", "ceildivsi", "remui", "remsi"]
    ops = [
        f"%{name}{x} = arith.{name} %{x}, %d : index" for name in names for x in ("d", "m", "odd")
    ]
    results = [op.split()[0] for op in ops]
    text = f"""func.func @main(%a: tensor<?xi8>) -> tensor<{len(ops)}xindex> {{ {EXTENT}
      %c12 = arith.constant 12 : index
      %m = arith.muli %d, %c12 : index
      %odd = arith.addi %m, %c12 : index
      {chr(10).join(ops)}
      %y = tensor.from_elements {", ".join(results)} : tensor<{len(ops)}xindex>
      return %y : tensor<{len(ops)}xindex> }}"""
    function = ircomp.compile(ircomp.parse(text))["main"]
    assert function(np.zeros(0, np.int8)).tolist() == [0] * len(ops)
    assert (
        function(np.zeros(5, np.int8)).tolist() == [1, 12, 14] * 3 + [1, 12, 15] * 2 + [0, 0, 2] * 2
    )


@pytest.mark.parametrize(
    "reshape",
    [
        "%s = tensor.from_elements %d, %n : tensor<2xindex>\n"
        "%y = tensor.reshape %b(%s) : (tensor<?xi8>, tensor<2xindex>) -> tensor<?x?xi8>",
        "%y = tensor.expand_shape %b [[0, 1]] output_shape [%d, %n]"
        " : tensor<?xi8> into tensor<?x?xi8>",
    ],
)
def test_the_extent_that_is_left_over_in_a_reshape_is_static(reshape):
    text = f"""func.func @main(%a: tensor<?x3x4xi8>) -> tensor<?x?xi8> {{
      %c0 = arith.constant 0 : index
      %d = tensor.dim %a, %c0 : tensor<?x3x4xi8>
      %b = tensor.collapse_shape %a [[0, 1, 2]] : tensor<?x3x4xi8> into tensor<?xi8>
      %all = tensor.dim %b, %c0 : tensor<?xi8>
      %n = arith.divui %all, %d : index
      {reshape}
      return %y : tensor<?x?xi8> }}"""
    module = ircomp.parse(text)
    assert module.functions[0].body.results[0].shape[1] == 12
    for engine in ircomp.interpret, ircomp.compile:
        assert engine(module)["main"](np.zeros((0, 3, 4), np.int8)).shape == (0, 12)


@pytest.mark.parametrize("extent", ["?", "70000"])
def test_a_hash_of_a_position_wraps(extent):
    type = f"tensor<{extent}xi64>"
    text = f"""func.func @main(%a: {type}) -> ({type}, {type}) {{
      %y:2 = linalg.generic {{iterator_types = ["parallel"],
          indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>]}}
          outs(%a, %a : {type}, {type}) {{
      ^bb0(%unused: i64, %unused_too: i64):
        %at = linalg.index 0 : index
        %i = arith.index_cast %at : index to i64
        %k = arith.constant 2654435761 : i64
        %m = arith.constant 4294967291 : i64
        %ik = arith.muli %i, %k : i64
        %iki = arith.muli %ik, %i : i64
        %first = arith.remsi %iki, %m : i64
        %state = arith.remsi %ik, %m : i64
        %square = arith.muli %state, %state : i64
        %second = arith.remsi %square, %m : i64
        linalg.yield %first, %second : i64, i64
      }} -> ({type}, {type})
      return %y#0, %y#1 : {type}, {type} }}"""
    i, k, m = np.arange(70000, dtype=np.int64), 2654435761, 4294967291
    expected = np.fmod(i * k * i, m), np.fmod((i * k % m) ** 2, m)
    np.testing.assert_array_equal(ircomp.compile(ircomp.parse(text))["main"](i), expected)


@pytest.mark.parametrize(("predicate", "limit"), [("slt", 2**63 - 1), ("sge", -(2**63))])
def test_a_window_may_be_as_wide_as_the_integers(predicate, limit):
    text = f"""func.func @main(%a: tensor<?x?xi1>) -> tensor<?x?xi1> {{
      %limit = arith.constant {limit} : index
      %y = linalg.generic {{iterator_types = ["parallel", "parallel"],
          indexing_maps = [affine_map<(i, j) -> (i, j)>]}} outs(%a : tensor<?x?xi1>) {{
      ^bb0(%unused: i1):
        %i = linalg.index 0 : index
        %j = linalg.index 1 : index
        %distance = arith.subi %i, %j : index
        %is_inside = arith.cmpi {predicate}, %distance, %limit : index
        linalg.yield %is_inside : i1
      }} -> tensor<?x?xi1>
      return %y : tensor<?x?xi1> }}"""
    assert ircomp.compile(ircomp.parse(text))["main"](np.zeros((3, 5), bool)).all()
