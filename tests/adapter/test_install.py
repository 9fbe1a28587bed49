"""Standing in for the package onnxruntime, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import model_of, node

import ircomp
import ircomp.onnxruntime

APP = """
import importlib.metadata, importlib.util, multiprocessing, sys

def negated(number):
    import onnxruntime
    assert onnxruntime.__name__ == "ircomp.onnxruntime"
    return onnxruntime.InferenceSession("m.onnx").run(None, {"x": [number]})[0].item()

if __name__ == "__main__":
    assert importlib.util.find_spec("onnxruntime")
    import onnxruntime.capi._pybind_state
    from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
    from onnxruntime.transformers.io_binding_helper import TypeHelper
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__ == "float64"
    try:
        onnxruntime.InferenceSession("absent.onnx")
    except NoSuchFile:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(negated(int(sys.argv[1])), *pool.map(negated, [2]))
    assert not {"lark", "llvmlite", "onnx"} & set(sys.modules)
    assert "onnxruntime_pybind11_state" not in open("/proc/self/maps").read()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With an application, its model, a filled cache, and a site of ircomp and NumPy alone."""
    folder = tmp_path_factory.mktemp("application")
    (folder / "app.py").write_text(APP)
    onnx.save(model_of([node("Neg", "x", "y")], {"x": np.float32([0])}, ["y"]), folder / "m.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IRCOMP_CACHE", str(folder / "cache"))
        ircomp.onnxruntime.InferenceSession(folder / "m.onnx")
    (site := folder / "site").mkdir()
    numpy = Path(np.__file__).parent
    for package in (Path(ircomp.__file__).parent, numpy, *numpy.parent.glob("numpy.libs")):
        (site / package.name).symlink_to(package)
    return folder


def python(folder, *arguments, is_small=False):
    environment = os.environ | {"IRCOMP_CACHE": str(folder / "cache")}
    if is_small:
        arguments, environment["PYTHONPATH"] = ("-S", *arguments), str(folder / "site")
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize(("program", "is_small"), [(["app.py"], False), (["-m", "app"], True)])
def test_an_application_starts_from_the_cache(folder, program, is_small):
    printed = python(folder, "-m", "ircomp.onnxruntime", *program, "7", is_small=is_small)
    assert printed == "-7.0 -2.0\n"


def test_a_missing_program(folder):
    assert python(folder, "-m", "ircomp.onnxruntime", "no.py") == "error: there is no file no.py\n"


def test_a_library_loads_with_numpy_alone(folder):
    ircomp.build(folder / "m.onnx", folder / "m.so")
    code = "import ircomp; print(ircomp.load('m.so')['main']([3])); import onnx"
    printed = python(folder, "-c", code, is_small=True)
    assert printed.startswith("[-3.]\n") and "No module named 'onnx'" in printed
