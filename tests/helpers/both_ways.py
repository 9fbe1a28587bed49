"""Run a function through the interpreter and the compiler, and compare both with NumPy."""

import numpy as np

import ircomp

ELEMENTS = {
    "bool": "i1", "float16": "f16", "float32": "f32", "float64": "f64", "bfloat16": "bf16",
    "complex64": "complex<f32>", "complex128": "complex<f64>",
    **{f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip


def type_of(array):
    element = ELEMENTS[array.dtype.name]
    sizes = "".join(f"{extent}x" for extent in array.shape)
    return f"tensor<{sizes}{element}>" if isinstance(array, np.ndarray) else element


def random(*shape, dtype=np.float32):
    """Small whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def check(text, arguments, expected, tolerance=0.0):
    module = ircomp.parse(text)
    assert str(ircomp.parse(str(module))) == str(module)
    for engine in (ircomp.interpret, ircomp.compile):
        results = engine(module)["main"](*arguments)
        results = results if isinstance(results, tuple) else (results,)
        for got, wanted in zip(results, expected, strict=True):
            assert (got.shape, got.itemsize) == (wanted.shape, wanted.itemsize)
            if tolerance:
                np.testing.assert_allclose(got, wanted, tolerance, tolerance)
            else:
                np.testing.assert_array_equal(got.view(wanted.dtype), wanted)


def function(body, arguments, results):
    """``@main`` around a body that has ``%a``, ``%b``… of types ``$A``, ``$B``… and defines
    ``%r0``, ``%r1``… of types ``$0``, ``$1``…."""
    inputs, outputs = [type_of(x) for x in arguments], [type_of(x) for x in results]
    for name, type in [*zip("ABCDEFGH", inputs), *enumerate(outputs)]:
        body = body.replace(f"${name}", type)
    declared = ", ".join(f"%{name}: {type}" for name, type in zip("abcdefgh", inputs))
    names, types = ", ".join(f"%r{n}" for n in range(len(outputs))), ", ".join(outputs)
    return f"func.func @main({declared}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}"


def check_body(body, arguments, expected, tolerance=0.0):
    check(function(body, arguments, expected), arguments, expected, tolerance)
