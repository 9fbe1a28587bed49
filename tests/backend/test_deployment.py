"""Whole programs, from MLIR text to a caller in Python or C."""

import pickle
import platform
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from commands import ROOT
from test_library import build, emulated, gcc, run, tool

import ircomp
from ircomp.backend.library import write_library
from ircomp.pipeline import generate
from ircomp.targets import Options, parse_target

WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4) - 5
X = np.arange(1, 9, dtype=np.float32).reshape(2, 4)
SOURCE = f"""
func.func @main(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {{
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %w = arith.constant dense<{WEIGHTS.tolist()}> : tensor<4x4xf32>
  %rows = tensor.dim %x, %c0 : tensor<?x4xf32>
  %empty = tensor.empty(%rows) : tensor<?x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x4xf32>) -> tensor<?x4xf32>
  %y = linalg.matmul ins(%x, %w : tensor<?x4xf32>, tensor<4x4xf32>) outs(%zeros : tensor<?x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}}
func.func @"check it"(%fine: i1) {{
  cf.assert %fine, "it is not fine"
  return
}}
func.func @repeat(%value: i32, %count: tensor<index>) -> (i32, tensor<?xi32>) {{
  %n = tensor.extract %count[] : tensor<index>
  %empty = tensor.empty(%n) : tensor<?xi32>
  %all = linalg.fill ins(%value : i32) outs(%empty : tensor<?xi32>) -> tensor<?xi32>
  return %value, %all : i32, tensor<?xi32>
}}
func.func @narrow(%a: tensor<3xbf16>, %b: tensor<3xi4>) -> (tensor<3xbf16>, tensor<3xi4>) {{
  %c = arith.addf %a, %a : tensor<3xbf16>
  %d = arith.addi %b, %b : tensor<3xi4>
  return %c, %d : tensor<3xbf16>, tensor<3xi4>
}}
"""
MANUAL = ROOT / "docs/c-interface.md"
CALLER = re.search(r"```c\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
PRINTED = f"{(X @ WEIGHTS)[1, 3]:g}\n"


def write(path, *targets):
    first, *others = map(parse_target, targets)
    generated, _ = generate(ircomp.parse(SOURCE), Options(first, tuple(others)))
    write_library(generated, path)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return write(tmp_path_factory.mktemp("deployment") / "model.so", "host")


@pytest.fixture(scope="module", params=["loaded", "compiled"])
def program(request, library):
    if request.param == "loaded":
        return ircomp.load(library, threads=2)
    return ircomp.compile(ircomp.parse(SOURCE), threads=2)


def test_sizes_change_between_calls(program):
    for rows in (2, 0, 3000, 2):
        x = np.resize(X, (rows, 4))
        assert np.array_equal(program["main"](x), x @ WEIGHTS)


def test_a_failed_assertion_has_its_place(program):
    assert program["check it"](True) is None
    with pytest.raises(ircomp.Error, match="it is not fine") as caught:
        program["check it"](False)
    assert "cf.assert" in SOURCE.splitlines()[caught.value.location.line - 1]
    assert "cf.assert" in str(caught.value)


def test_a_shape_that_depends_on_data(program):
    for count in (3, 0):
        value, repeated = program["repeat"](-4, np.array(count))
        assert (value, repeated.tolist()) == (-4, [-4] * count)
    for count in (-1, 2**47, 2**62):
        with pytest.raises(ircomp.Error):
            program["repeat"](1, np.array(count))


def test_narrow_types(program):
    a, b = np.array([1, -2, 3], ml_dtypes.bfloat16), np.array([1, -2, 5], ml_dtypes.int4)
    c, d = program["narrow"](a, b)
    assert (c.dtype, c.tolist(), d.dtype, d.tolist()) == (a.dtype, [2, -4, 6], b.dtype, [2, -4, -6])


def test_pickling(program):
    assert np.array_equal(pickle.loads(pickle.dumps(program))["main"](X), X @ WEIGHTS)


def test_loading_needs_neither_parser_nor_llvm(library):
    script = (
        "import sys; sys.modules.update(llvmlite=None, lark=None); import ircomp;"
        "print(ircomp.load(sys.argv[1])['check it'](True))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, library]) == b"None\n"


@pytest.mark.parametrize(("compiler", "language"), [("gcc", "-xc"), ("g++", "-xc++")])
def test_the_manuals_caller(library, compiler, language):
    build(library.parent, tool(compiler), "./model.so", source=CALLER, language=[language])
    assert run("./caller", cwd=library.parent) == PRINTED


def test_the_manuals_caller_on_the_other_architecture(tmp_path):
    arch, cpus, targets = {
        "x86_64": ("aarch64", ["cortex-a53", "max"], ["armv8-a", "armv8.6-a"]),
        "aarch64": ("x86_64", ["core2duo", "Haswell"], ["x86-64", "x86-64-v3"]),
    }[platform.machine()]
    compiler = gcc(arch)
    write(tmp_path / "model.o", *targets)
    build(tmp_path, compiler, "model.o", "-lm", "-pthread", source=CALLER)
    assert [emulated(tmp_path, arch, cpu) for cpu in cpus] == [PRINTED] * 2
