"""What users stored with a released ircomp still opens. Each folder of tests/stored is a commit's."""

import gzip
import pickle
import platform
from pathlib import Path

import numpy as np
import pytest
from commands import EXAMPLES, output

import ircomp

RELEASES = sorted((Path(__file__).parent / "stored").iterdir())
X, START = np.float32([[1, 0, 2], [0, 1, 0]]), np.float32([[10, 20], [30, 40]])
WEIGHTS = np.float32([[1, 2], [3, 4], [5, 6]])
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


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


def test_library(release, tmp_path):
    (tmp_path / "old.so").write_bytes(contents(release, "library.so"))
    check_machine_code(lambda: ircomp.load(tmp_path / "old.so")["main"])

    def in_a_new_context():
        context = ircomp.load(tmp_path / "old.so").context()
        context.reset()
        return context["main"]

    check_machine_code(in_a_new_context)


def test_tuning_file(release):
    flags = "--target", "x86-64-v3", "--tuning", release / "tuning.json"
    assert "8x8 in registers, 8x32x40 in cache" in output("explain", EXAMPLES / "matmul.ir", *flags)
