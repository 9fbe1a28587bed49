"""Values, ops, blocks, functions and modules. All are compared by identity and never mutated."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, wraps
from typing import Any, ClassVar, NamedTuple, TypeVar

from ircomp.errors import NOT_AT_MOST, NOT_EQUAL, Location
from ircomp.ir import index
from ircomp.ir.highlight import as_html
from ircomp.ir.index import Leaf, Size
from ircomp.ir.types import INDEX, ScalarType, TensorType, Type
from ircomp.records import record

T = TypeVar("T")


class Symbol(Leaf):
    """A size known only at run time: an integer value, or with ``axis`` a tensor's extent."""

    __slots__ = ("axis", "source")

    def __init__(self, source: Value, axis: int | None = None) -> None:
        name = f"%{source.name or '_'}" + ("" if axis is None else f".{axis}")
        is_magnitude = source.type is INDEX and source.kind and source.kind.name == "math.absi"
        super().__init__(name, nonnegative=axis is not None or bool(is_magnitude))
        self.source, self.axis = source, axis


class Value:
    """The result of ``owner``, or a block's argument. ``name`` is a hint for printing."""

    __slots__ = ("_size", "is_tensor", "kind", "name", "owner", "type")
    is_literal = False

    def __init__(self, type: Type, name: str = "", size: Size | None = None) -> None:
        self.type, self.name, self._size = type, name, size
        self.is_tensor = isinstance(type, TensorType)
        self.owner: Op | None = None
        #: The kind of the op that defines this value.
        self.kind: Kind | None = None

    @staticmethod
    def fresh(type: Type, name: str = "") -> Value:
        """A value whose dynamic extents are new symbols."""
        value = Value(type, name)
        if isinstance(type, TensorType):
            value.type = type.resized(
                [
                    extent if isinstance(extent, int) else Symbol(value, axis).expr
                    for axis, extent in enumerate(type.shape)
                ]
            )
        return value

    @staticmethod
    @lru_cache(maxsize=4096)
    def literal(size: int) -> Value:
        """A static entry of a list of sizes. No op defines it, and it prints as its number."""
        return _Literal(INDEX, size=size)

    @property
    def size(self) -> Size:
        """This 64-bit integer in terms of symbols."""
        if self._size is None:
            self._size = Symbol(self).expr
        return self._size

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.type.shape

    @property
    def element(self) -> ScalarType:
        return self.type.element

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType)
        return self.type

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"


def symbol_of(size: Size, value: Value) -> Symbol | None:
    """The symbol that ``size`` is, if ``value`` is its source."""
    atom = index.as_atom(size)
    return atom if isinstance(atom, Symbol) and atom.source is value else None


class _Literal(Value):
    __slots__ = ()
    is_literal = True


@dataclass(slots=True, eq=False)
class Block:
    """A region's one block. ``results`` are what its terminator yields."""

    args: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]
    #: The answers of ``remembered`` functions.
    known: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def walk(self) -> Sequence[Op]:
        """Every op, each before those nested in it."""
        return _all_ops(self)


class Requirement(NamedTuple):
    """An op is valid only if ``left`` equals ``right`` (``exact``), or else is at most that."""

    left: Size
    right: Size
    exact: bool
    message: str

    @staticmethod
    def equal(left: Size, right: Size, message: str) -> Requirement:
        return Requirement(left, right, True, message)

    @staticmethod
    def at_most(left: Size, right: Size, message: str) -> Requirement:
        return Requirement(left, right, False, message)

    @property
    def is_certain(self) -> bool:
        return self.left == self.right or (not self.exact and index.at_most(self.left, self.right))

    @property
    def ending(self) -> str:
        return NOT_EQUAL if self.exact else NOT_AT_MOST


class Kind:
    """What an op does. Subclasses are frozen dataclasses that hold the op's attributes."""

    __slots__ = ()
    mnemonic: ClassVar[str]
    has_effect: ClassVar[bool] = False
    #: The results' dynamic extents do not follow from the operands, so they get new symbols.
    opaque_sizes: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.mnemonic

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        """The result types. This is the verifier too: it raises ``Error`` for a malformed op."""
        raise NotImplementedError

    def requirements(self, op: Op) -> Iterator[Requirement]:
        """What must hold of the sizes; checked when the op is built, or else when it runs."""
        return iter(())

    def result_size(self, operands: Sequence[Value]) -> Size | None:
        """The one integer result in terms of symbols, where that can be said."""
        return None

    def stated_types(self, op: Op) -> Sequence[Type]:
        """The results' types by MLIR's rules, which may leave more extents dynamic."""
        return [result.type for result in op.results]

    def write(self, op: Op, writer: Any) -> str:
        """The text after the op's name; ``writer`` is an ``ircomp.ops.writer.Writer``."""
        raise NotImplementedError


@dataclass(slots=True, eq=False)
class Op:
    kind: Kind
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    regions: tuple[Block, ...]
    location: Location | None
    #: Values from outside that the regions use.
    captures: tuple[Value, ...]
    has_effect: bool
    inputs: tuple[Value, ...] = field(init=False)
    #: The answers of ``remembered`` functions.
    known: dict[object, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = self.operands + self.captures
        self.known = {}

    def reading(
        self,
        operands: tuple[Value, ...],
        regions: tuple[Block, ...],
        location: Location | None,
        types: Sequence[Type] = (),
    ) -> Op:
        """A copy with the same regions or copies of them, on operands of the same types and sizes.
        If those have other symbols, ``types`` are the results' with these."""
        results = tuple(map(Value, types or [result.type for result in self.results]))
        new = Op(self.kind, operands, results, regions, location, self.captures, self.has_effect)
        if regions == self.regions and not types:
            new.known = self.known
        return new.owning_results()

    def owning_results(self) -> Op:
        for result in self.results:
            result.owner = self
            result.kind = self.kind
        return self

    @property
    def result(self) -> Value:
        return self.results[0]

    def __repr__(self) -> str:
        return f"{list(self.results)} = {self.kind.name}{list(self.operands)}"


Subject = TypeVar("Subject", Op, Block)


def remembered(function: Callable[[Subject], T]) -> Callable[[Subject], T]:
    """Work out a fact about an op or a block only once, however many passes ask.

    A copy of an op that differs only in which values it reads inherits these facts. So they may
    depend on its kind, its regions and its operands' types, but not on those values themselves.
    """

    @wraps(function)
    def lookup(subject: Subject) -> T:
        known = subject.known
        if function not in known:
            known[function] = function(subject)
        return known[function]  # type: ignore[no-any-return]

    return lookup


@remembered
def _all_ops(block: Block) -> Sequence[Op]:
    found: list[Op] = []
    for op in block.ops:
        found.append(op)
        for region in op.regions:
            found += _all_ops(region)
    return tuple(found)


#: The name of the function that initializes. No other can have it by chance.
INITIALIZER = "<initializer>"


class Label(NamedTuple):
    """What a model says of an argument or a result, beyond its type."""

    name: str
    unsigned: bool = False
    #: A name for each dim, or the empty string. Dims of arguments that share one are equal.
    dims: tuple[str, ...] = ()


def labelled_arguments(types: Sequence[Type], labels: Sequence[Label]) -> list[Value]:
    """New arguments, whose dims of the same name have the same symbol."""
    args = []
    symbols = dict[str, Size]()
    for type, label in zip(types, labels):
        args.append(arg := Value.fresh(type, printable_name(label.name)))
        if isinstance(arg.type, TensorType) and label.dims:
            named = zip(label.dims, arg.shape)
            shape = [
                n if isinstance(n, int) or not x else symbols.setdefault(x, n) for x, n in named
            ]
            arg.type = arg.type.resized(shape)
    return args


def printable_name(text: str) -> str:
    """As near to any text as a value's name can be."""
    return "_".join(re.findall(r"[\w.]+", text, re.ASCII))[-48:]


@record(eq=False)
class Function:
    name: str
    body: Block
    public: bool = True
    location: Location | None = None
    #: It gives the module's globals their first values, and no one calls it.
    initializes: bool = False
    #: One for each argument and result, or none at all.
    argument_labels: tuple[Label, ...] = ()
    result_labels: tuple[Label, ...] = ()
    #: How callers turn strings and maps into its tensors and back: see ``runtime/edge.py``.
    edge: str = ""


@record(eq=False)
class Module:
    """Functions, each after those that it calls. ``str(module)`` is text that parses back."""

    functions: tuple[Function, ...]
    #: Set by the parser, since printing lives in a layer above this one.
    printer: Callable[..., str] = field(repr=False)

    #: The variables that functions load and store. They start as zeros, with dynamic extents of 0.
    globals: Mapping[str, Type] = field(default_factory=dict)
    #: The source's own key-value pairs, which reach the program and mean nothing to the compiler.
    metadata: Mapping[str, str] = field(default_factory=dict)

    def with_functions(self, functions: Sequence[Function]) -> Module:
        return replace(self, functions=tuple(functions))

    def __str__(self) -> str:
        return self.printer(self)

    def __repr__(self) -> str:
        return f"<ircomp.Module {', '.join('@' + function.name for function in self.functions)}>"

    def _repr_html_(self) -> str:
        """What Jupyter shows: highlighted text without the weights."""
        return as_html(self.printer(self, elide=True))

    def _repr_pretty_(self, pretty: Any, cycle: bool) -> None:
        pretty.text(self.printer(self, elide=True))
