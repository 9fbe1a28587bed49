"""The calling convention that compiled and interpreted functions share."""

from __future__ import annotations

import cmath
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircomp.dtypes import named_dtype, rounded
from ircomp.errors import Error
from ircomp.runtime.edge import Edge, Translator
from ircomp.runtime.foreign import as_array

#: Element types whose arrays differ from their memory form, with the NumPy types of those arrays.
NARROW_INTEGERS = {"i2": "int2", "i4": "int4", "ui2": "uint2", "ui4": "uint4"}


def restore_fields(record: Any, state: Sequence[Any]) -> None:
    """Unpickle a record that may have been stored before its last fields were added."""
    for number, field in enumerate(fields(record)):
        object.__setattr__(
            record, field.name, state[number] if number < len(state) else field.default
        )


@dataclass(frozen=True, slots=True)
class Port:
    """An argument or a result. ``dtype`` is how memory holds its elements: integers of 2 and 4 bits
    take a byte each, sign-extended. An extent is a number, a name that equal extents of the
    arguments share, or None where only the function can tell."""

    name: str
    element: str
    dtype: str
    shape: tuple[int | str | None, ...]
    is_tensor: bool
    #: Whether the source says what sign its integers have. MLIR does not, so either is taken.
    has_sign: bool = False

    __setstate__ = restore_fields

    def __str__(self) -> str:
        sizes = "".join(f"{extent if isinstance(extent, int) else '?'}x" for extent in self.shape)
        return f"tensor<{sizes}{self.element}>" if self.is_tensor else self.element


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    #: The JSON of its ``Edge``, if callers have strings or maps for some of these tensors.
    edge: str = ""

    __setstate__ = restore_fields

    def __str__(self) -> str:
        listed = ", ".join(f"%{port.name}: {port}" for port in self.arguments)
        return f"@{self.name}({listed})"

    def translator(self) -> Translator:
        dtypes = {port.name: port.dtype for port in self.arguments}
        return Translator(Edge.from_json(self.edge), dtypes, [port.name for port in self.results])


def _signed_integer(port: Port, number: complex) -> int:
    """The signed number with the same bits. Where the source states no sign, either is taken."""
    if not isinstance(number, int):
        raise ValueError(type(number).__name__)
    bits = 64 if port.element == "index" else int(port.element.lstrip("ui"))
    half = 1 << bits - 1
    is_unsigned = port.element.startswith("u") or bits == 1
    least = 0 if port.has_sign and is_unsigned else -half
    end = half if port.has_sign and not is_unsigned else 2 * half
    if not least <= number < end:
        raise ValueError("a number outside its range")
    return (number + half) % (2 * half) - half


def _from_python_number(port: Port, number: complex) -> NDArray[Any]:
    dtype = named_dtype(port.dtype)
    if dtype.kind in "iub":
        return np.asarray(_signed_integer(port, number)).astype(dtype)
    if isinstance(number, complex) and dtype.kind != "c":
        raise ValueError("complex")
    if isinstance(number, int) and abs(number) > sys.float_info.max:
        raise ValueError("a number outside its range")
    array = rounded(np.asarray(number * 1.0), dtype)
    if cmath.isfinite(number) and not np.isfinite(array):
        raise ValueError("a number outside its range")
    return array


def _from_list(port: Port, given: Sequence[Any]) -> NDArray[Any]:
    """Like a number, a list has no type of its own, and takes the argument's."""
    array = as_array(given)
    dtype = named_dtype(port.dtype)
    if array.dtype.kind in "OUS":
        raise ValueError(f"a {type(given).__name__} of other things than numbers that fit it")
    if not array.size:
        return array.astype(dtype)
    if dtype.kind in "iub":
        for number in (array.min().item(), array.max().item()):
            _signed_integer(port, number)  # It refuses fractions, and what is out of range.
        return _in_memory(port, array.astype(dtype))
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError("complex")
    return rounded(array, dtype)


def _in_memory(port: Port, given: Any) -> NDArray[Any]:
    """A ``ValueError`` says what was given instead."""
    is_scalar = not port.is_tensor or (port.has_sign and not port.shape)
    if is_scalar and type(given) in (bool, int, float, complex):
        return _from_python_number(port, given)
    if isinstance(given, list | tuple):
        return _from_list(port, given)
    array = as_array(given)
    dtype = named_dtype(port.dtype)
    if port.element in NARROW_INTEGERS:
        if array.dtype.name.lstrip("u") in ("int8", f"int{port.element[-1]}"):
            spare = 8 - int(port.element[-1])
            return np.asarray((array.view(np.int8) << spare) >> spare)
    elif array.dtype == dtype:
        return array
    elif array.dtype.name == f"u{dtype.name}" and not port.has_sign:
        return array.view(dtype) if array.dtype.isnative else array.astype(dtype)
    elif array.dtype.name == dtype.name:
        return array.astype(dtype)
    raise ValueError(type(given).__name__ if array.dtype.kind in "OUS" else str(array.dtype))


def in_order(
    signature: Signature, given: Sequence[Any], named: Mapping[str, Any], names: Sequence[str] = ()
) -> list[Any]:
    """Positional and keyword arguments as one list. ``names`` replace those of the signature."""
    names = names or [port.name for port in signature.arguments]
    wanted = names[len(given) :]
    listed = ", ".join(map(repr, names)) or "none"
    for name in named:
        if name not in wanted:
            problem = "is given twice" if name in names else "is not an argument"
            raise Error(f"{name!r} {problem}: @{signature.name} takes {listed}")
    if missing := [name for name in wanted if name not in named]:
        raise Error(f"{missing[0]!r} is missing: @{signature.name} takes {listed}")
    return [*given, *(named[name] for name in wanted)]


def checked_arguments(signature: Signature, given: Sequence[Any]) -> list[NDArray[Any]]:
    """The arguments as arrays in their memory form. An error names the one that does not fit."""
    ports = signature.arguments
    if len(given) != len(ports):
        raise Error(f"{signature} takes {len(ports)} arguments, not {len(given)}")
    arrays = []
    named: dict[str, tuple[int, str]] = {}
    for number, (port, argument) in enumerate(zip(ports, given)):
        what = f"argument {number} (%{port.name})"
        try:
            array = _in_memory(port, argument)
            if array.ndim != len(port.shape) or any(
                isinstance(wanted, int) and wanted != extent
                for wanted, extent in zip(port.shape, array.shape)
            ):
                raise ValueError(f"of shape {array.shape}")
        except ValueError as instead:
            raise Error(f"{what} of @{signature.name} must be {port}, not {instead}") from None
        for axis, (wanted, extent) in enumerate(zip(port.shape, array.shape)):
            if isinstance(wanted, str):
                here = f"dimension {axis} of {what}"
                first, there = named.setdefault(wanted, (extent, here))
                if first != extent:
                    raise Error(f"{here} is {extent}, but must equal {there}, which is {first}")
        arrays.append(array)
    return arrays


class Results(tuple[NDArray[Any], ...]):
    """Several results: a tuple that can also be indexed by their ``names``."""

    names: Sequence[str] = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise NoSuchName(f"there is no result {key!r}: there is {', '.join(self.names)}")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


def as_returned(port: Port, array: NDArray[Any]) -> NDArray[Any]:
    """From its memory form."""
    narrow = NARROW_INTEGERS.get(port.element)
    return array.astype(named_dtype(narrow)) if narrow else array


def returned(signature: Signature, arrays: Sequence[NDArray[Any]]) -> Any:
    """One array, a tuple for several, None for none."""
    results = Results(map(as_returned, signature.results, arrays))
    results.names = [port.name for port in signature.results]
    return results[0] if len(results) == 1 else results or None


class Translated:
    """A function as it is called with strings and maps. ``numeric`` is the one without them."""

    def __init__(self, signature: Signature, numeric: Callable[..., Any]) -> None:
        self.signature, self.numeric = signature, numeric
        self._names = [port.name for port in signature.results]
        self.translator = signature.translator()

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        translator = self.translator
        given = list(positional)
        others: Sequence[str] = ()
        if named or len(given) < len(translator.inputs):
            given = in_order(self.signature, given, named, translator.inputs)
        if translator.changes_inputs:
            if len(given) != (count := len(translator.inputs)):
                raise Error(f"@{self.signature.name} takes {count} arguments, not {len(given)}")
            given, others = translator.arguments(given)
        found = self.numeric(*given)
        if len(self._names) == 1:
            return translator.results([found], others)[0]
        results = Results(translator.results(found or (), others))
        results.names = self._names
        return results


class Program(Mapping[str, Callable[..., Any]]):
    """Public functions by name: ``program["main"](x)``."""

    #: The source's own key-value pairs, such as an ONNX model's ``metadata_props``.
    metadata: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self, signatures: Sequence[Signature], functions: Sequence[Callable[..., Any]]
    ) -> None:
        self.signatures = {signature.name: signature for signature in signatures}
        #: The functions as their signatures describe them, without strings and maps.
        self.numeric = dict(zip(self.signatures, functions))
        self._functions = {
            signature.name: Translated(signature, function) if signature.edge else function
            for signature, function in zip(signatures, functions)
        }

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._functions:
            raise NoSuchName(f"there is no public function @{name}; there is {self._names()}")
        return self._functions[name]

    def input_names(self, name: str) -> list[str]:
        """What a function takes, in order. Of text, its signature has only the tokens."""
        if isinstance(function := self[name], Translated):
            return function.translator.inputs
        return [port.name for port in self.signatures[name].arguments]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def context(self) -> Program:
        """The same functions with a state of their own. The weights are shared."""
        raise NotImplementedError

    def reset(self) -> None:
        """Go back to the state before the first call."""
        raise NotImplementedError

    def copy(self) -> Program:
        """A context with the same state, which from now on is apart from this one."""
        raise NotImplementedError

    def truncate(self, length: int) -> None:
        """Cut the state that grows back to this length."""
        raise NotImplementedError

    def select(self, rows: Sequence[int] | NDArray[Any]) -> None:
        """Keep these rows of the state's batch, in this order. They may repeat."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Make the calls that other threads are in fail soon. Later calls are not affected."""
        raise Error("only compiled code can be cancelled")

    def _names(self) -> str:
        return ", ".join(f"@{name}" for name in self) or "none"

    def __repr__(self) -> str:
        return f"<ircomp.Program {self._names()}>"


class NoSuchName(Error, KeyError):
    pass
