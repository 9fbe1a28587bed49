"""What users stored with a released ircomp still opens. Each folder of tests/stored is a commit's."""

import gzip
import pickle
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from commands import EXAMPLES, output

import ircomp

STORED = Path(__file__).parent / "stored"
RELEASES = sorted(STORED.iterdir())
X, START = np.float32([[1, 0, 2], [0, 1, 0]]), np.float32([[10, 20], [30, 40]])
WEIGHTS = np.float32([[1, 2], [3, 4], [5, 6]])
CALLER = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
    float x[] = {1, 0, 2}, start[] = {10, 20}, y[2];
    int64_t rows;
    ircomp_tensor in[] = {{x, {1, 3}}, {start, {1, 2}}}, out[] = {{y, {0}}, {&rows, {0}}};
    model_context *context = model_context_create(2);
    if (model_interface_version() != IRCOMP_INTERFACE_VERSION) return 1;
    if (model_shapes_main(context, in, out) || model_call_main(context, in, out)) return 2;
    in[0].sizes[0] = in[1].sizes[0] = 0;
    if (model_call_main(context, in, out) < 1) return 3;
    printf("%g %g %s", y[0], y[1], model_context_error(context));
    model_context_destroy(context);
    return 0;
}
"""


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def contents(release, name):
    return gzip.decompress((release / f"{name}.gz").read_bytes())


def check(main):
    y, rows = main(X, START)
    assert (y.tolist(), rows) == ((X @ WEIGHTS + START).tolist(), 2)
    with pytest.raises(ircomp.Error, match="there are no rows"):
        main(X[:0], START[:0])


def check_machine_code(load):
    """It was compiled for x86-64."""
    if platform.machine() == "x86_64":
        check(load())
    else:
        with pytest.raises(ircomp.Error, match="cannot run on this"):
            load()


@pytest.mark.parametrize("engine", [ircomp.interpret, ircomp.compile])
def test_modules(release, engine):
    check(engine(pickle.loads(contents(release, "module.pickle")))["main"])
    for name in ("fuse-encodings.ir", "plan-memory.ir"):
        check(engine(ircomp.read(release / name))["main"])


def test_pickled_programs(release):
    check(pickle.loads(contents(release, "interpreted.pickle"))["main"])
    check_machine_code(lambda: pickle.loads(contents(release, "compiled.pickle"))["main"])
    check_machine_code(lambda: pickle.loads(contents(release, "loaded.pickle"))["main"])
    check_machine_code(lambda: pickle.loads(contents(release, "function.pickle")))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it was compiled for x86-64")
def test_a_pickled_program_with_state():
    program = pickle.loads(contents(STORED / "bd42a04", "stateful.pickle"))
    assert [program["add"](np.int32([1, 2])).tolist() for _ in "ab"] == [[101, 102], [102, 104]]
    program.reset()
    assert program["add"](np.int32([0, 0])).tolist() == [100, 100]
    with pytest.raises(ircomp.Error, match="compile it again"):
        program.cancel()


def test_library(release, tmp_path):
    (tmp_path / "old.so").write_bytes(contents(release, "library.so"))
    check_machine_code(lambda: ircomp.load(tmp_path / "old.so")["main"])

    def in_a_new_context():
        context = ircomp.load(tmp_path / "old.so").context()
        context.reset()
        return context["main"]

    check_machine_code(in_a_new_context)


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_a_caller_with_the_old_header_calls_a_new_library(release, tmp_path):
    output("compile", release / "fuse-encodings.ir", "-o", tmp_path / "model.so")
    (tmp_path / "model.h").write_bytes(contents(release, "library.h"))
    (tmp_path / "caller.c").write_text(CALLER)
    subprocess.run(["gcc", "caller.c", "./model.so", "-o", "caller"], cwd=tmp_path, check=True)
    printed = subprocess.check_output("./caller", cwd=tmp_path, text=True)
    assert printed.startswith("21 34 ") and printed.endswith("there are no rows")


def test_tuning_file(release):
    flags = "--target", "x86-64-v3", "--tuning", release / "tuning.json"
    assert "8x8 in registers, 8x32x40 in cache" in output("explain", EXAMPLES / "matmul.ir", *flags)
