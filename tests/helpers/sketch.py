"""Write a small program as text while NumPy computes its values, and look at it after passes."""

import re
from typing import NamedTuple

import numpy as np
from both_ways import ELEMENTS

import ircomp
from ircomp import pipeline
from ircomp.analysis.bodies import as_contraction
from ircomp.backend.library import jit
from ircomp.interp import Interpreted
from ircomp.ops.control import Dispatch
from ircomp.targets import Options, host_target, parse_target

CPUS = ["x86-64", "x86-64-v3", "x86-64-v4+avx512vnni+avx512bf16", "armv8-a", "armv8.6-a"]
TARGETS = [*CPUS, "cdna3", "sm_80"]
DTYPES = {"f32": np.float32, "f16": np.float16, "i32": np.int32, "i8": np.int8, "i4": np.int8}


class Tensor(NamedTuple):
    name: str
    element: str
    data: np.ndarray
    dynamic: bool = False

    @property
    def type(self):
        sizes = "".join("?x" if self.dynamic else f"{n}x" for n in self.data.shape)
        return f"tensor<{sizes}{self.element}>"


def _typed(tensors):
    return f"{', '.join(t.name for t in tensors)} : {', '.join(t.type for t in tensors)}"


def _spread(data, letters, loops):
    """``data`` with one axis for each of ``loops``."""
    ordered = np.einsum(f"{letters}->{''.join(x for x in loops if x in letters)}", data)
    return np.expand_dims(ordered, [n for n, x in enumerate(loops) if x not in letters])


class Sketch:
    """Each method adds ops. Loops are named by letters, as in ``np.einsum``."""

    def __init__(self):
        self.lines, self.inputs, self.outputs = [], [], []
        self.random = np.random.default_rng(0)

    def line(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def op(self, text, data, element=None, dynamic=False):
        """``$T`` in the text is the result's type."""
        result = Tensor("", element or ELEMENTS[data.dtype.name], data, dynamic)
        return result._replace(name=self.line(text.replace("$T", result.type)))

    def _numbers(self, shape, element):
        """Small whole numbers, so that sums are exact in any order."""
        return self.random.integers(-4, 5, shape).astype(DTYPES[element])

    def input(self, *shape, element="f32", dynamic=False, data=None):
        data = self._numbers(shape, element) if data is None else data
        self.inputs.append(Tensor(f"%arg{len(self.inputs)}", element, data, dynamic))
        return self.inputs[-1]

    def constant(self, *shape, element="f32", data=None):
        data = self._numbers(shape, element) if data is None else data
        raw = data & 15 if element == "i4" else data
        return self.op(f'arith.constant dense<"0x{raw.tobytes().hex()}"> : $T', data, element)

    def empty(self, shape, element="f32", sizes=()):
        data = np.zeros(shape, DTYPES[element])
        return self.op(f"tensor.empty({', '.join(sizes)}) : $T", data, element, bool(sizes))

    def fill(self, out, number=0):
        data = np.full_like(out.data, number)
        literal = {-np.inf: "0xFF800000"}.get(number, data.dtype.type(number))
        scalar = self.line(f"arith.constant {literal} : {out.element}")
        text = f"linalg.fill ins({scalar} : {out.element}) outs({out.name} : $T) -> $T"
        return self.op(text, data, out.element, out.dynamic)

    def generic(self, spec, ins, body, data, element="f32", start=None):
        """``body`` has ``%a``, ``%b``… and ``%out``, and yields its last value."""
        *given, result = re.split(",|->", spec)
        loops = list(dict.fromkeys(result + "".join(given)))
        sizes = []
        if any(tensor.dynamic for tensor in ins):
            for letter in result:
                tensor, letters = next(pair for pair in zip(ins, given) if letter in pair[1])
                axis = self.line(f"arith.constant {letters.index(letter)} : index")
                sizes.append(self.line(f"tensor.dim {tensor.name}, {axis} : {tensor.type}"))
        out = self.empty(data.shape, element, sizes)
        out = out if start is None else self.fill(out, start)
        maps = ", ".join(
            f"affine_map<({', '.join(loops)}) -> ({', '.join(x)})>" for x in (*given, result)
        )
        kinds = ", ".join('"parallel"' if x in result else '"reduction"' for x in loops)
        args = "".join(f"%{name}: {tensor.element}, " for name, tensor in zip("abcdef", ins))
        last = ["%a", *re.findall(r"(%\w+) =", body)][-1]
        text = (
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"ins({_typed(ins)}) outs({out.name} : $T) {{\n^bb0({args}%out: {element}):\n"
            f"{body.replace('; ', chr(10))}\nlinalg.yield {last} : {element}\n}} -> $T"
        )
        return self.op(text, data.astype(DTYPES[element]), element, out.dynamic)

    def map(self, spec, ins, body, function, element="f32", shape=None):
        *given, result = re.split(",|->", spec)
        data = function(*(_spread(x.data, letters, result) for x, letters in zip(ins, given)))
        return self.generic(spec, ins, body, np.broadcast_to(data, shape or data.shape), element)

    def copy(self, spec, x, shape=None):
        """A transpose, or with ``shape`` a broadcast."""
        return self.map(spec, [x], "", lambda a: a, x.element, shape)

    def unary(self, name, x, function):
        loops = "ijkl"[: x.data.ndim]
        return self.map(f"{loops}->{loops}", [x], f"%r = {name} %a : f32", function)

    def binary(self, name, x, y, spec=None):
        function = {"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide}
        spec = spec or "{0},{0}->{0}".format("ijkl"[: x.data.ndim])
        return self.map(spec, [x, y], f"%r = arith.{name} %a, %b : f32", function[name])

    def relu(self, x):
        loops = "ijkl"[: x.data.ndim]
        body = "%z = arith.constant 0.0 : f32; %r = arith.maximumf %a, %z : f32"
        return self.map(f"{loops}->{loops}", [x], body, lambda a: np.maximum(a, 0))

    def widen(self, x, spec="ij->ij", shape=None):
        body = f"%r = arith.sitofp %a : {x.element} to f32"
        return self.map(spec, [x], body, np.float32, shape=shape)

    def dequantize(self, spec, values, scales, zero_points):
        body = (
            f"%wide = arith.sitofp %a : {values.element} to f32; "
            "%centred = arith.subf %wide, %c : f32; %r = arith.mulf %centred, %b : f32"
        )
        return self.map(spec, [values, scales, zero_points], body, lambda a, b, c: (a - c) * b)

    def sum(self, spec, x):
        body = "%r = arith.addf %a, %out : f32"
        return self.generic(spec, [x], body, np.einsum(spec, x.data), start=0)

    def matmul(self, x, y, spec="mk,kn->mn"):
        type, suffix = x.element, x.element[0]
        body = f"%p = arith.mul{suffix} %a, %b : {type}; %r = arith.add{suffix} %out, %p : {type}"
        return self.generic(spec, [x, y], body, np.einsum(spec, x.data, y.data), type, start=0)

    def reshape(self, x, *shape):
        text = f"flow.tensor.reshape {_typed([x])} -> $T"
        return self.op(text, x.data.reshape(shape), x.element)

    def pad(self, x, amounts, number=0.0):
        value = self.line(f"arith.constant {number} : f32")
        args = ", ".join(f"%i{n}: index" for n in range(len(amounts)))
        text = (
            f"tensor.pad {x.name} low{list(amounts)} high{list(amounts)} {{\n^bb0({args}):\n"
            f"tensor.yield {value} : f32\n}} : {x.type} to $T"
        )
        return self.op(text, np.pad(x.data, [(n, n) for n in amounts], constant_values=number))

    def named(self, name, ins, out, data):
        text = f"{name} ins({_typed(ins)}) outs({out.name} : $T) -> $T"
        return self.op(text, data.astype(out.data.dtype), out.element)

    def returns(self, *outputs):
        self.outputs = outputs
        return self

    @property
    def text(self):
        declared = ", ".join(f"{x.name}: {x.type}" for x in self.inputs)
        types = ", ".join(x.type for x in self.outputs)
        lines = "\n".join([*self.lines, f"return {_typed(self.outputs)}"])
        return f"func.func @main({declared}) -> ({types}) {{\n{lines}\n}}"

    def assert_computed_by(self, program):
        results = program["main"](*(x.data for x in self.inputs))
        results = results if isinstance(results, tuple) else (results,)
        for got, wanted in zip(results, self.outputs, strict=True):
            np.testing.assert_allclose(got, wanted.data, 2e-5, 2e-5, strict=True)

    def after(self, *names, until=None, target="x86-64-v3"):
        """The module after some passes, once its text has been shown to give NumPy's results."""
        passes = [*(pipeline.passes_until(until) if until else []), *map(pipeline.find_pass, names)]
        module = pipeline.run_passes(ircomp.parse(self.text), passes, Options(parse_target(target)))
        parsed = ircomp.parse(str(module))
        assert str(parsed) == str(module)
        self.assert_computed_by(Interpreted(parsed, parse_target(target)))
        return module

    def run_compiled(self):
        """Check code for this machine, with poison in all unspecified padding."""
        options = Options(host_target(), poison_padding=True, guard_pages=True)
        generated, _ = pipeline.generate(ircomp.parse(self.text), options)
        self.assert_computed_by(jit(generated, 1))
        return generated


def ops(where, name=None):
    """The ops of a module or of an op, at any depth; with ``name``, those whose names end so."""
    block = where.functions[-1].body if hasattr(where, "functions") else where.regions[0]
    return [op for op in block.walk() if name is None or op.kind.name.endswith(name)]


def dispatches(module):
    return [op for op in ops(module) if isinstance(op.kind, Dispatch)]


def contractions(where):
    return [op for op in ops(where) if as_contraction(op)]


def outside(module, name):
    """Ops of that name that are in no dispatch."""
    return [op for op in module.functions[-1].body.ops if op.kind.name.endswith(name)]


def matrices_of(lowered):
    """The problem and the cache blocks of each matrix kernel that a function calls."""
    launches = (x for versions in lowered.dispatches.values() for x in versions[-1].launches)
    return [matrix for launch in launches for matrix in launch.matrices]
