"""Build a function with ``ircomp.lib``, and compare what it gives with NumPy."""

import numpy as np
from both_ways import ELEMENTS

import ircomp
from ircomp.frontends.models import module_of
from ircomp.ir import DYNAMIC, SCALAR_TYPES, Function, Label, TensorType
from ircomp.ir.core import labelled_arguments
from ircomp.lib import Tensor
from ircomp.lib.folding import FoldingBuilder


def module_for(build, arrays, dynamic=False):
    """``build`` takes a tensor like each array, and returns a list of tensors."""
    b = FoldingBuilder()
    types = [
        TensorType(
            (DYNAMIC,) * x.ndim if dynamic else x.shape, SCALAR_TYPES[ELEMENTS[x.dtype.name]]
        )
        for x in arrays
    ]
    labels = [Label(f"x{n}", x.dtype.kind == "u") for n, x in enumerate(arrays)]
    results = []

    def body(*args):
        results.extend(build(*(Tensor(b, v, label.unsigned) for v, label in zip(args, labels))))
        return [x.value for x in results]

    block = b.block_of(labelled_arguments(types, labels), body)
    result_labels = tuple(Label(f"y{n}", x.unsigned) for n, x in enumerate(results))
    return module_of(Function("main", block, True, None, False, tuple(labels), result_labels))


def assert_gives(function, arrays, expected, tolerance=0.0):
    results = function(*arrays)
    results = results if isinstance(results, tuple) else [results]
    for got, wanted in zip(results, expected, strict=True):
        assert got.shape == wanted.shape
        if tolerance:
            np.testing.assert_allclose(got, wanted, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


def check(build, arrays, expected, dynamic=False, tolerance=0.0, interpret=True):
    """The module prints and parses back, and both engines give what is expected."""
    module = module_for(build, arrays, dynamic)
    assert str(ircomp.parse(str(module))) == str(module)
    for engine in (ircomp.compile, ircomp.interpret) if interpret else (ircomp.compile,):
        assert_gives(engine(module)["main"], arrays, expected, tolerance)
