"""The language that the runtime is written in: Python whose values and statements write LLVM IR.

A function under ``@function`` is run once for each system, on values that only stand for its
arguments. So Python's ``if`` decides while compiling, and ``with when(...)`` while the library
runs. A plain Python function is written out where it is called. The annotations of a ``@function``
are its types in LLVM, so its file must not postpone them.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

V = TypeVar("V", bound="Value")
R = TypeVar("R")


class Module:
    """Some functions with all that they use, as LLVM IR."""

    def __init__(self, system: Any, offered: Iterable[Function[Any]]) -> None:
        self.system = system
        #: Both by name. Each definition has internal linkage.
        self.definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}
        self.wanted = list(offered)
        self.offered = [function.name for function in self.wanted]
        for function in self.wanted:  # Each may add more.
            if function.name not in self.definitions:
                self.definitions[function.name] = function.definition(self)


class _Body:
    def __init__(self, module: Module, result: type[Value] | None) -> None:
        self.module, self.result = module, result
        self.allocations: list[str] = []
        self.lines: list[str] = []
        #: The label behind each loop that is open.
        self.exits: list[str] = []
        self._numbers = itertools.count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"


_body: ContextVar[_Body] = ContextVar("body")


def module() -> Module:
    return _body.get().module


def statement(text: str) -> None:
    _body.get().lines.append(text)


def instruction(kind: type[V], text: str) -> V:
    name = _body.get().fresh("%v")
    statement(f"{name} = {text}")
    return kind(name)


# Values


class Value:
    #: The type in LLVM, and the bytes that it takes in a record.
    llvm: ClassVar[str]
    size: ClassVar[int]

    def __init__(self, name: str | int) -> None:
        self.name = str(name)

    def __str__(self) -> str:
        return f"{self.llvm} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("this is known only when the library runs: use `when`")

    @classmethod
    def given(cls, value: Value | int) -> Self:
        if isinstance(value, Value) and value.llvm != cls.llvm:
            raise TypeError(f"{value} is no {cls.__name__}")
        return cls(value.name if isinstance(value, Value) else int(value))

    def _compared(self, predicate: str, other: Value | int) -> Bool:
        return instruction(Bool, f"icmp {predicate} {self}, {self.given(other).name}")

    def __eq__(self, other: Value | int) -> Bool:  # type: ignore[override]
        return self._compared("eq", other)

    def __ne__(self, other: Value | int) -> Bool:  # type: ignore[override]
        return self._compared("ne", other)


class Integer(Value):
    """The left operand says whether an operation is signed."""

    #: As LLVM spells it in opcodes.
    sign = "s"

    @classmethod
    def of(cls, value: Value) -> Self:
        """An address, or an integer of another width."""
        if not isinstance(value, Integer):
            opcode = "ptrtoint"
        elif value.llvm == cls.llvm:
            return cls(value.name)
        elif int(value.llvm[1:]) > int(cls.llvm[1:]):
            opcode = "trunc"
        else:
            opcode = "sext" if value.sign == "s" else "zext"
        return instruction(cls, f"{opcode} {value} to {cls.llvm}")

    def _binary(self, opcode: str, other: Integer | int) -> Self:
        return instruction(type(self), f"{opcode} {self}, {self.given(other).name}")

    def __add__(self, other: Integer | int) -> Self:
        return self._binary("add", other)

    def __sub__(self, other: Integer | int) -> Self:
        return self._binary("sub", other)

    def __neg__(self) -> Self:
        return self._binary("mul", -1)

    def __mul__(self, other: Integer | int) -> Self:
        return self._binary("mul", other)

    def __floordiv__(self, other: Integer | int) -> Self:
        """Rounds towards zero."""
        return self._binary(f"{self.sign}div", other)

    def __mod__(self, other: Integer | int) -> Self:
        return self._binary(f"{self.sign}rem", other)

    def __and__(self, other: Integer | int) -> Self:
        return self._binary("and", other)

    def __or__(self, other: Integer | int) -> Self:
        return self._binary("or", other)

    def __invert__(self) -> Self:
        return self._binary("xor", -1)

    def __lshift__(self, other: Integer | int) -> Self:
        return self._binary("shl", other)

    def __rshift__(self, other: Integer | int) -> Self:
        return self._binary("lshr", other)

    def __lt__(self, other: Integer | int) -> Bool:
        return self._compared(f"{self.sign}lt", other)

    def __le__(self, other: Integer | int) -> Bool:
        return self._compared(f"{self.sign}le", other)

    def __gt__(self, other: Integer | int) -> Bool:
        return self._compared(f"{self.sign}gt", other)

    def __ge__(self, other: Integer | int) -> Bool:
        return self._compared(f"{self.sign}ge", other)

    def at_most(self, limit: Integer | int) -> Self:
        return select(self < limit, self, limit)

    def at_least(self, limit: Integer | int) -> Self:
        return select(self > limit, self, limit)


class Bool(Integer):
    llvm, size, sign = "i1", 1, "u"


class Byte(Integer):
    llvm, size, sign = "i8", 1, "u"


class I32(Integer):
    llvm, size = "i32", 4


class U32(Integer):
    llvm, size, sign = "i32", 4, "u"


class I64(Integer):
    llvm, size = "i64", 8


class U64(Integer):
    llvm, size, sign = "i64", 8, "u"


class U256(Integer):
    llvm, size, sign = "i256", 32, "u"


class Pointer(Value):
    """It takes eight bytes of a record, even where addresses are shorter."""

    llvm, size = "ptr", 8

    def __add__(self, offset: Integer | int) -> Pointer:
        """So many bytes on."""
        return instruction(Pointer, f"getelementptr i8, {self}, {I64.given(offset)}")

    @property
    def is_null(self) -> Bool:
        return self == NULL

    def place(self, kind: type[V], number: Integer | int = 0) -> Place[V]:
        """An element of the array that starts here."""
        element = f"getelementptr {kind.llvm}, {self}, {I64.given(number)}"
        return Place(kind, instruction(Pointer, element))


NULL = Pointer("null")


def select(condition: Bool, yes: V, no: Value | int) -> V:
    return instruction(type(yes), f"select {condition}, {yes}, {yes.given(no)}")


# Memory


class Place(Generic[V]):
    """Memory that holds a value. The methods are atomic, with LLVM's orderings."""

    def __init__(self, kind: type[V], address: Pointer) -> None:
        self.kind, self.address = kind, address

    @property
    def value(self) -> V:
        return instruction(self.kind, f"load {self.kind.llvm}, {self.address}")

    @value.setter
    def value(self, new: Value | int) -> None:
        statement(f"store {self.kind.given(new)}, {self.address}")

    def load(self, order: str = "monotonic") -> V:
        load = f"load atomic {self.kind.llvm}, {self.address} {order}, align {self.kind.size}"
        return instruction(self.kind, load)

    def store(self, new: Value | int, order: str = "monotonic") -> None:
        value = self.kind.given(new)
        statement(f"store atomic {value}, {self.address} {order}, align {self.kind.size}")

    def update(self, operation: str, operand: Value | int, order: str = "monotonic") -> V:
        """``add``, ``sub`` or ``xchg``. Returns the old value."""
        value = self.kind.given(operand)
        return instruction(self.kind, f"atomicrmw {operation} {self.address}, {value} {order}")

    def replace(self, old: Value | int, new: Value | int, order: str = "monotonic") -> Bool:
        """Whether it held ``old``. Otherwise it stays as it is."""
        values = f"{self.kind.given(old)}, {self.kind.given(new)}"
        pair = instruction(Value, f"cmpxchg {self.address}, {values} {order} monotonic")
        return instruction(Bool, f"extractvalue {{{self.kind.llvm}, i1}} {pair.name}, 1")


class Record(Pointer):
    """Points at the members that a subclass lists, which lie in that order."""

    #: The bytes from one record to the next, a multiple of the subclass's ``unit``.
    stride: ClassVar[int]

    def __init_subclass__(cls, unit: int = 8) -> None:
        end = 0
        for member in vars(cls).values():
            if isinstance(member, _Member):
                member.offset = end + -end % member.alignment
                end = member.offset + member.size
        cls.stride = end + -end % unit

    @classmethod
    def local(cls) -> Self:
        """On the stack, and all zeros."""
        record = cls.given(stack(cls.stride))
        fill(record, 0, cls.stride)
        return record

    def __getitem__(self, number: Integer | int) -> Self:
        return self.given(self + I64.given(number) * self.stride)


class _Member(Generic[V]):
    offset = 0

    def __init__(self, kind: type[V], alignment: int = 0) -> None:
        """An ``alignment`` of a cache line keeps it apart from what other threads write."""
        self.kind, self.size = kind, kind.size
        self.alignment = alignment or min(kind.size, 8)

    def place(self, record: Record) -> Place[V]:
        return Place(self.kind, record + self.offset)


class Field(_Member[V]):
    def __get__(self, record: Record, owner: object) -> V:
        return self.place(record).value

    def __set__(self, record: Record, new: Value | int) -> None:
        self.place(record).value = new


class Atomic(_Member[V]):
    """A field that several threads use at once."""

    def __get__(self, record: Record, owner: object) -> Place[V]:
        return self.place(record)


class Part(_Member[V]):
    """Another record, or so many bytes, that lie inside this one."""

    def __init__(self, kind: type[V], size: int | None = None, alignment: int = 8) -> None:
        super().__init__(kind, alignment)
        self.size = getattr(kind, "stride") if size is None else size  # noqa: B009

    def __get__(self, record: Record, owner: object) -> V:
        return self.kind.given(record + self.offset)


def stack(size: int) -> Pointer:
    body = _body.get()
    name = body.fresh("%local")
    body.allocations.append(f"{name} = alloca [{size} x i8], align 8")
    return Pointer(name)


def variable(first: V) -> Place[V]:
    place = Place(type(first), stack(first.size))
    place.value = first
    return place


def static(name: str, kind: type[V]) -> Place[V]:
    """A variable of the whole library, which is zero at first."""
    module().definitions[f"rt.{name}"] = f"@rt.{name} = internal global {kind.llvm} zeroinitializer"
    return Place(kind, Pointer(f"@rt.{name}"))


def of_library(name: str) -> Pointer:
    """Data that ``assemble.py`` defines for each library."""
    module().declarations[f"rt.{name}"] = f"@rt.{name} = external hidden global i8"
    return Pointer(f"@rt.{name}")


def spelled(text: str, size: int = 0) -> str:
    """A C string as a typed constant, filled up to ``size``."""
    raw = (text.encode(errors="backslashreplace") + b"\0").ljust(size, b"\0")
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%02X" % ord(found[0]), raw)
    return f'[{len(raw)} x i8] c"{escaped.decode()}"'


def string(text: str) -> Pointer:
    name = f"rt.string.{len(module().definitions)}"
    module().definitions[name] = f"@{name} = private constant {spelled(text)}"
    return Pointer(f"@{name}")


def fill(start: Pointer, byte: int, size: Integer | int) -> None:
    run("llvm.memset.p0.i64", start, Byte(byte), U64.given(size), Bool(0))


def copy(to: Pointer, source: Pointer, size: Integer | int) -> None:
    run("llvm.memcpy.p0.p0.i64", to, source, U64.given(size), Bool(0))


# Control


def _branch(condition: Bool, yes: str, no: str, following: str) -> None:
    statement(f"br {condition}, label %{yes}, label %{no}\n{following}:")


@contextmanager
def when(condition: Bool) -> Iterator[None]:
    then, end = _body.get().fresh("then"), _body.get().fresh("end")
    _branch(condition, then, end, then)
    yield
    statement(f"br label %{end}\n{end}:")


@contextmanager
def loop() -> Iterator[None]:
    """Repeats until a ``break_if`` or a return."""
    body = _body.get()
    again, end = body.fresh("again"), body.fresh("end")
    statement(f"br label %{again}\n{again}:")
    body.exits.append(end)
    yield
    body.exits.pop()
    statement(f"br label %{again}\n{end}:")


def break_if(condition: Bool) -> None:
    stay = _body.get().fresh("stay")
    _branch(condition, _body.get().exits[-1], stay, stay)


def counting(start: Integer | int, stop: Integer | int) -> Iterator[I64]:
    """As ``range``, for a ``for`` statement."""
    counter = variable(I64.given(start))
    with loop():
        number = counter.value
        break_if(number >= stop)
        yield number
        counter.value = number + 1


def return_now(value: Value | int | None = None) -> None:
    body = _body.get()
    result = body.result.given(value) if body.result and value is not None else "void"
    statement(f"ret {result}\n{body.fresh('unreached')}:")


def return_if(condition: Bool, value: Value | int | None = None) -> None:
    with when(condition):
        return_now(value)


# Functions


def _operands(arguments: Iterable[Value | int]) -> list[Value]:
    return [x if isinstance(x, Value) else I32(x) for x in arguments]


def call(kind: type[V], callee: str | Pointer, *arguments: Value | int, fixed: int = 0) -> V:
    """Call a function of the system or of LLVM by name, or any through a pointer. Python's numbers
    are C's ``int``. A variadic function has so many ``fixed`` parameters."""
    return instruction(kind, _call(kind.llvm, callee, _operands(arguments), fixed))


def run(callee: str, *arguments: Value | int) -> None:
    """As ``call``, without a result."""
    statement(_call("void", callee, _operands(arguments), 0))


def _call(result: str, callee: str | Pointer, operands: list[Value], fixed: int) -> str:
    types = [operand.llvm for operand in operands]
    parameters = ", ".join([*types[:fixed], "..."] if fixed else types)
    if isinstance(callee, str):
        module().declarations[callee] = f"declare {result} @{callee}({parameters})"
        callee = Pointer(f"@{callee}")
    return f"call {result} ({parameters}) {callee.name}({', '.join(map(str, operands))})"


class Function(Generic[R]):
    def __init__(self, write: Callable[..., R], attributes: str) -> None:
        self.name = f"rt.{write.__name__}"
        self._write = write
        self._attributes = attributes
        self._parameters: dict[str, type[Value]] = dict(write.__annotations__)
        self._result: type[Value] | None = self._parameters.pop("return")
        self._returns = self._result.llvm if self._result else "void"

    @property
    def address(self) -> Pointer:
        module().wanted.append(self)
        return Pointer(f"@{self.name}")

    def __call__(self, *arguments: Value | int) -> R:
        pairs = zip(self._parameters.values(), arguments, strict=True)
        text = _call(self._returns, self.address, [kind.given(x) for kind, x in pairs], 0)
        if self._result:
            return cast(R, instruction(self._result, text))
        statement(text)
        return cast(R, None)

    def definition(self, module: Module) -> str:
        parameters = [kind(f"%{name}") for name, kind in self._parameters.items()]
        body = _Body(module, self._result)
        token = _body.set(body)
        try:
            result: Any = self._write(*parameters)
            if self._result is None or result is not None:
                return_now(result)
        finally:
            _body.reset(token)
        head = f"define internal {self._returns} @{self.name}({', '.join(map(str, parameters))})"
        lines = [*body.allocations, *body.lines, "unreachable"]
        return "\n".join([f"{head} {self._attributes} nounwind uwtable {{", *lines, "}"])


def function(write: Callable[..., R]) -> Function[R]:
    return Function(write, "")


def inlined(write: Callable[..., R]) -> Function[R]:
    return Function(write, "alwaysinline")


def seldom_run(write: Callable[..., R]) -> Function[R]:
    """LLVM does not optimize it, and so compiles it several times as fast."""
    return Function(write, "noinline optnone")
