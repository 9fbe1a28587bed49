"""Libraries import only what musl and glibc 2.17 both have."""

import platform

import numpy as np
import pytest
from test_deployment import CALLER, PRINTED, write
from test_library import build, run, tool

import ircomp
from ircomp.backend.formats.elf.link import imports_of
from ircomp.backend.library import write_library
from ircomp.ops.scalar import SIGNATURES
from ircomp.pipeline import generate
from ircomp.targets import Options, parse_target

C99_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor
    fma fmax fmin fmod ldexp log log10 log1p log2 pow round sin sinh sqrt tan tanh trunc"""
C99 = """fclose fgets fopen free fscanf memcpy memmove memset snprintf sscanf strcmp strlen strrchr
    strstr"""
POSIX = """clock_gettime getpid mmap mprotect munmap posix_memalign pthread_create pthread_join
    sched_yield"""
EXTENSIONS = "asprintf exp10 exp10f getauxval getpagesize madvise sincos sincosf syscall"
ALLOWED = {
    *(name + suffix for name in C99_MATH.split() for suffix in ("", "f")),
    *f"{C99} {POSIX} {EXTENSIONS}".split(),
}
BASELINE = "x86-64" if platform.machine() == "x86_64" else "armv8-a"
#: It brings in the thread pool and the random bits, and ops that LLVM may split into calls.
VECTORS = """
util.global private mutable @random.entropy : i64
func.func @vectors(%x: tensor<?xf64>, %y: tensor<?xf64>) -> (tensor<?xf64>, i64) {
  %bits = util.global.load @random.entropy : i64
  util.global.store %bits, @random.entropy : i64
  %a = math.roundeven %x : tensor<?xf64>
  %b = arith.maxnumf %a, %y : tensor<?xf64>
  %c = arith.minnumf %b, %x : tensor<?xf64>
  return %c, %bits : tensor<?xf64>, i64
}"""


def every_op(type):
    """A function that applies each scalar op to floats of one type, or to their integers."""
    operands = {"f:f": "%x", "ff:f": "%x, %y", "fff:f": "%x, %y, %x"}
    lines = [
        f"{op} {operands[form]} : {type}" for op, form in SIGNATURES.items() if form in operands
    ]
    lines += [f"math.fpowi %x, %n : {type}, i64", f"arith.uitofp %n : i64 to {type}"]
    # LLVM knows other functions for some powers.
    lines += [f"math.powf %{base}, %x : {type}" for base in ("two", "ten")]
    lines += [f"math.powf %two, %whole : {type}"]
    types = ", ".join([type] * len(lines))
    body = "\n".join(f"%r{n} = {line}" for n, line in enumerate(lines))
    return f"""func.func @{type}(%x: {type}, %y: {type}) -> ({types}) {{
      %two = arith.constant 2.0 : {type}
      %ten = arith.constant 10.0 : {type}
      %n = arith.fptoui %y : {type} to i64
      %short = arith.fptosi %y : {type} to i32
      %whole = arith.sitofp %short : i32 to {type}
      {body}
      return {", ".join(f"%r{n}" for n in range(len(lines)))} : {types}
    }}"""


def write_every_op(path, target):
    module = ircomp.parse("\n".join([*map(every_op, ["f16", "f32", "f64"]), VECTORS]))
    write_library(generate(module, Options(parse_target(target)))[0], path)


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v4", "armv8-a"])
def test_only_allowed_functions_are_imported(target, tmp_path):
    write_every_op(tmp_path / "all.o", target)
    imported = set(imports_of([(tmp_path / "all.o").read_bytes()]))
    assert {"erfc", "mmap"} <= imported and imported <= ALLOWED


def test_musl_has_all_that_is_allowed_and_runs_a_library(tmp_path):
    compiler = tool("musl-gcc")
    write(tmp_path / "model.so", BASELINE)
    needs = [f"-Wl,--require-defined={name}" for name in ALLOWED]
    build(tmp_path, compiler, "./model.so", *needs, source=CALLER)
    assert run("./caller", cwd=tmp_path) == PRINTED


@pytest.mark.parametrize(("type", "dtype"), [("f32", np.float32), ("f64", np.float64)])
def test_rounding_to_even_without_an_instruction(type, dtype):
    text = f"""func.func @main(%x: tensor<?x{type}>) -> tensor<?x{type}> {{
      %y = math.roundeven %x : tensor<?x{type}>
      return %y : tensor<?x{type}> }}"""
    whole = 2.0 ** np.finfo(dtype).nmant
    x = np.array([0, 0.25, 0.5, 1.5, 2.5, whole - 0.5, whole - 1.5, whole + 1, 1e30, np.inf], dtype)
    x = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, np.inf), [dtype(np.nan)]])
    x = np.concatenate([x, -x])
    y = ircomp.compile(ircomp.parse(text), target=BASELINE)["main"](x)
    assert np.array_equal(y, np.rint(x), equal_nan=True) and (np.signbit(y) == np.signbit(x)).all()
