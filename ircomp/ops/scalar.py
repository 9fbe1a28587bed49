"""Scalar ops: constants, and one table row for each op of the arith, math and complex dialects."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ircomp.errors import Error
from ircomp.ir import AffineMap, Block, Kind, Op, Size, Value, index, machine_integers
from ircomp.ir.data import Data, Held
from ircomp.ir.types import F32, F64, I1, I8, INDEX, SCALAR_TYPES, Array, ScalarType, Type
from ircomp.ops.builder import require, sizes_of
from ircomp.ops.writer import Writer
from ircomp.records import record


@dataclass(frozen=True, slots=True, eq=False, init=False)
class Constant(Kind):
    """``source`` has the type's shape and dtype. Ask it for parts of what may be large."""

    mnemonic = "arith.constant"
    type: Type
    source: Data

    def __init__(self, type: Type, source: Data | Array) -> None:
        object.__setattr__(self, "type", type)
        object.__setattr__(self, "source", source if isinstance(source, Data) else Held(source))

    @property
    def data(self) -> Array:
        return self.source.array()

    @property
    def is_splat(self) -> bool:
        return self.source.is_splat

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [self.type]

    def result_size(self, operands: Sequence[Value]) -> Size | None:
        return int(self.data) if is_wide_integer(self.type) else None

    def write(self, op: Op, writer: Writer) -> str:
        return writer.constant(self.type, self.source)


@record()
class Poison(Kind):
    """A value that must not reach a result: what unspecified padding holds."""

    mnemonic = "ub.poison"
    type: ScalarType

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [self.type]

    def write(self, op: Op, writer: Writer) -> str:
        return f": {self.type}"


def poison_data(type: ScalarType) -> Array:
    """A value that spoils any result that it reaches."""
    if type.kind == "int":
        return np.asarray(0x5B5B5B5B5B5B5B5B if type.bits >= 8 else -1).astype(type.dtype)
    return np.asarray(6.0 if type.bits < 8 else np.nan).astype(type.dtype)


@record()
class AffineApply(Kind):
    mnemonic = "affine.apply"
    map: AffineMap

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        count = self.map.dims + self.map.symbols
        require(len(sizes_of(operands)) == count, f"its map takes {count} operands")
        require(len(self.map.results) == 1, "its map must have one result")
        return [INDEX]

    def apply(self, sizes: Sequence[Size]) -> Size:
        return self.map(sizes[: self.map.dims], sizes[self.map.dims :])[0]

    def result_size(self, operands: Sequence[Value]) -> Size | None:
        return _manageable(self.apply(sizes_of(operands)))

    def write(self, op: Op, writer: Writer) -> str:
        dims, symbols = op.operands[: self.map.dims], op.operands[self.map.dims :]
        return f"{self.map}({writer.values(dims)})[{writer.values(symbols)}]"


# A signature has one letter for each operand and, after the colon, one for the result. Equal
# letters are equal types: i integer, f float, c complex, a any, b i1, r the complex one's real
# type. A capital is a type of that kind which the op states, as casts do.
_SIGNATURES = {
    "ii:i": "arith.addi arith.subi arith.muli arith.divsi arith.divui arith.remsi arith.remui "
    "arith.ceildivsi arith.ceildivui arith.floordivsi arith.andi arith.ori arith.xori arith.shli "
    "arith.shrsi arith.shrui arith.maxsi arith.maxui arith.minsi arith.minui math.ipowi",
    "i:i": "math.absi math.ctlz math.cttz math.ctpop",
    "ff:f": "arith.addf arith.subf arith.mulf arith.divf arith.remf arith.maximumf arith.minimumf "
    "arith.maxnumf arith.minnumf math.powf math.atan2 math.copysign",
    "f:f": "arith.negf math.absf math.sqrt math.rsqrt math.cbrt math.exp math.exp2 math.expm1 "
    "math.log math.log2 math.log10 math.log1p math.sin math.cos math.tan math.asin math.acos "
    "math.atan math.sinh math.cosh math.tanh math.asinh math.acosh math.atanh math.erf math.erfc "
    "math.floor math.ceil math.trunc math.round math.roundeven",
    "fff:f": "math.fma",
    "fi:f": "math.fpowi",
    "ii:b": "arith.cmpi",
    "ff:b": "arith.cmpf",
    "baa:a": "arith.select",
    "i:I": "arith.extsi arith.extui arith.trunci arith.index_cast arith.index_castui",
    "i:F": "arith.sitofp arith.uitofp",
    "f:I": "arith.fptosi arith.fptoui",
    "f:F": "arith.extf arith.truncf",
    "a:A": "arith.bitcast",
    "ff:c": "complex.create",
    "c:r": "complex.re complex.im",
}
SIGNATURES = {name: signature for signature, row in _SIGNATURES.items() for name in row.split()}

#: In the order of MLIR's enumerations, whose numbers the generic op form uses.
PREDICATES = {
    "arith.cmpi": ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "arith.cmpf": (
        "false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord",
        "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true",
    ),
}  # fmt: skip

#: The most atoms, and the largest coefficient, of an integer that is followed symbolically.
_MOST_ATOMS = 40
LARGEST_COEFFICIENT = 2**40
_POLYNOMIAL = {"addi": operator.add, "subi": operator.sub, "muli": operator.mul}
_KINDS = {"i": "int", "f": "float", "c": "complex"}
_WIDTH_CHANGE = {
    "arith.extsi": 1, "arith.extui": 1, "arith.extf": 1,
    "arith.trunci": -1, "arith.truncf": -1, "arith.bitcast": 0,
}  # fmt: skip
_result_types: dict[object, ScalarType] = {}


def real_type(type: ScalarType) -> ScalarType:
    return F32 if type.bits == 64 else F64


def _fits(type: Type, letter: str) -> bool:
    if not isinstance(type, ScalarType):
        return False
    return type is I1 if letter == "b" else letter == "a" or type.kind == _KINDS[letter]


@record()
class Scalar(Kind):
    """One row of ``SIGNATURES``. ``to`` is a cast's result type."""

    op: str
    to: ScalarType | None = None
    predicate: str | None = None

    @property
    def name(self) -> str:
        return self.op

    def result_type(self, types: Sequence[Type]) -> ScalarType:
        form = self.op, self.to, self.predicate, *types
        return _result_types.get(form) or _result_types.setdefault(form, self._checked_type(types))

    def _checked_type(self, types: Sequence[Type]) -> ScalarType:
        letters, result = SIGNATURES[self.op].split(":")
        require(len(types) == len(letters), f"expected {len(letters)} operands")
        bound: dict[str, ScalarType] = {}
        for type, letter in zip(types, letters):
            if not _fits(type, letter) or bound.setdefault(letter, type.element) is not type:
                raise Error(f"cannot take operands of type {', '.join(map(str, types))}")
        known = PREDICATES.get(self.op, (None,))
        require(self.predicate in known, f"unknown predicate {self.predicate}")
        source = types[0].element
        if result.isupper():
            to = self.to or source
            change = np.sign(to.bits - source.bits)
            if not _fits(to, result.lower()) or _WIDTH_CHANGE.get(self.op, change) != change:
                raise Error(f"cannot convert {source} to {to}")
            return to
        if result == "c":
            require(source in (F32, F64), "complex numbers are made of f32 or f64")
            return SCALAR_TYPES[f"complex<{source}>"]
        if result == "r":
            return real_type(source)
        return I1 if result == "b" else bound[result]

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [self.result_type([value.type for value in operands])]

    def result_size(self, operands: Sequence[Value]) -> Size | None:
        if not all(is_wide_integer(value.type) for value in operands):
            return None
        sizes = [value.size for value in operands]
        # An index is assumed not to overflow; other 64-bit data may, unless it is made of extents.
        trusted = operands[0].type is INDEX or made_of_extents(*sizes)
        return self.symbolic(sizes, trusted)

    def symbolic(self, sizes: Sequence[Size], trusted: bool = True) -> Size | None:
        """This op on 64-bit integers, as an expression, where that is exact."""
        name = self.op.partition(".")[2]
        if name in ("index_cast", "index_castui"):
            return sizes[0] if self.to and self.to.bits == 64 else None
        if len(sizes) != 2 or name == "cmpi":
            return None
        a, b = sizes
        if name in _POLYNOMIAL:
            size = _manageable(_POLYNOMIAL[name](a, b))
            return None if size is None or machine_integers.may_wrap(size) else size
        if not trusted:
            return None
        unsigned_too = index.nonnegative(a) and index.nonnegative(b)
        if name in ("minsi", "maxsi") or (name in ("minui", "maxui") and unsigned_too):
            return _manageable(index.OPERATORS[name[:3]](a, b))
        if b != 0 and index.nonnegative(b) and (unsigned_too or name == "floordivsi"):
            if name in ("divsi", "divui", "floordivsi"):
                return _manageable(machine_integers.quotient(a, b))
            if name in ("remsi", "remui"):
                return _manageable(machine_integers.remainder(a, b))
            if name in ("ceildivsi", "ceildivui") and not machine_integers.may_wrap(a + b):
                return _manageable(machine_integers.quotient(a + b - 1, b))
        return None

    def decide(self, a: Size, b: Size) -> bool | None:
        """The outcome of ``arith.cmpi`` on two sizes, if it can be proved."""
        predicate = self.predicate or ""
        if predicate[0] == "u" and not (index.nonnegative(a) and index.nonnegative(b)):
            return None
        if predicate in ("eq", "ne"):
            differ = index.at_most(a + 1, b) or index.at_most(b + 1, a)
            return (a == b) == (predicate == "eq") if differ or a == b else None
        small, large = (a, b) if predicate[1] == "l" else (b, a)
        slack = large - small - 1 if predicate.endswith("t") else large - small
        if index.nonnegative(slack):
            return True
        return False if index.at_most(slack, -1) else None

    def write(self, op: Op, writer: Writer) -> str:
        operands = writer.values(op.operands)
        types = [str(value.type) for value in op.operands]
        if self.predicate:
            return f"{self.predicate}, {operands} : {types[0]}"
        if self.to:
            return f"{operands} : {types[0]} to {self.to}"
        if self.op == "math.fpowi":
            return f"{operands} : {', '.join(types)}"
        return f"{operands} : {op.result.type if self.op == 'complex.create' else types[-1]}"


@record()
class Lookup(Scalar):
    """The byte that a table of sixteen has for a 4-bit level, which is read as unsigned."""

    op: str = "ircomp.lookup"
    table: tuple[int, ...] = ()

    def result_type(self, types: Sequence[Type]) -> ScalarType:
        require([*types] == [SCALAR_TYPES["i4"]], "expected one operand of type i4")
        are_bytes = all(-128 <= entry < 128 for entry in self.table)
        require(len(self.table) == 16 and are_bytes, "expected a table of sixteen signed bytes")
        return I8

    def write(self, op: Op, writer: Writer) -> str:
        return f"{list(self.table)}, {writer.values(op.operands)} : i4 to i8"


def is_wide_integer(type: Type) -> bool:
    return isinstance(type, ScalarType) and type.kind == "int" and type.bits == 64


def made_of_extents(*sizes: Size) -> bool:
    return all(leaf.nonnegative for leaf in index.leaves(*sizes))


def _atom_count(size: Size) -> int:
    atoms = index.atoms(size)
    compounds = (x for x in atoms if isinstance(x, index.Compound) and not x.is_named)
    return len(atoms) + sum(_atom_count(x.left) + _atom_count(x.right) for x in compounds)


def _manageable(size: Size) -> Size | None:
    """``size``, unless it is so long as to slow the algebra or so large that it may wrap."""
    may_wrap = any(abs(scale) > LARGEST_COEFFICIENT for scale in index.terms_of(size).values())
    return None if may_wrap or _atom_count(size) > _MOST_ATOMS else size


def data_of(value: Value) -> Data | None:
    return value.kind.source if isinstance(value.kind, Constant) else None


def constant_of(value: Value) -> Array | None:
    """All the elements at once, so this is for scalars and small tensors."""
    return value.kind.data if isinstance(value.kind, Constant) else None


def scalar_of(value: Value) -> tuple[str, tuple[Value, ...]]:
    """The name and operands of the scalar op that defines ``value``, if one does."""
    if value.owner and isinstance(value.kind, Scalar):
        return value.kind.op, value.owner.operands
    return "", ()
