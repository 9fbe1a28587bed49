"""The clauses that the ops of linalg and iree_linalg_ext share, in whatever order they come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ircomp.errors import Error
from ircomp.frontends.mlir.cursor import DialectAttribute
from ircomp.frontends.mlir.read_kernels import read_kernel
from ircomp.frontends.mlir.reader import STRUCTURED, Reader, reads
from ircomp.ir import AffineMap, Block, Type, Value
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require, tensor_of
from ircomp.ops.kernel import Kernel

_KEYWORDS = """indexing_maps kind cast permutation dimensions dimension dimension_map inclusive
    unique_indices index_base is_sorted is_stable output_tile_size kernel_size
    image_dimensions"""


#: Fields that cannot change the results.
_HARMLESS = """operandSegmentSizes operand_segment_sizes doc library_call unique_indices is_sorted
    is_stable decomposition_config lowering_config"""
#: Fields that mean something even among the attributes that a user may add.
_INHERENT = f"{_KEYWORDS} strides dilations is_causal transpose_v"


class Clauses:
    """``name = x``, ``name(x)``, ``{…}`` and ``<…>`` all give fields."""

    def __init__(self, r: Reader) -> None:
        self.r, self.b, self.name = r, r.b, r.name
        self.fields: dict[str, Any] = {}
        #: The fields that may change the op's meaning, and that nobody has asked for yet.
        self.unread: set[str] = set()
        self.ins: list[Value] = []
        self.outs: list[Value] = []
        self.declared: list[Type] | None = None
        self.region_at: int | None = None
        while not r.done:
            before = set(self.fields)
            is_optional = r.sees("{", "HASH", "attrs")
            self._clause(r)
            added = set(self.fields) - before
            self.unread |= added.intersection(_INHERENT.split()) if is_optional else added

    def _clause(self, r: Reader) -> None:
        if r.sees("VALUE"):
            self.ins += r.values()
        elif r.sees("ins"):
            self.ins += r.operands("ins")
        elif r.sees("outs"):
            self.outs += r.operands("outs")
        elif r.sees("region", "(") or self._sees_payload(r):
            self.region_at = r.position
            if r.take().kind == "(":  # The region's arguments.
                r.region_item()
        elif r.sees("{", "<"):
            self.fields |= r.nested(replace(r.parent, children=[r.take()])).attributes()
        elif r.sees("HASH"):
            self.fields |= r.field({"traits": r.attribute()}, "traits", dict)
        elif r.accept("->") or r.accept(":"):
            self.declared = r.types()
        elif r.accept("into"):
            self.outs += r.values()
            if self.declared:
                self.declared = r.types()
        elif r.accept("attrs", "="):
            self.fields |= r.attributes()
        elif not r.accept(","):
            if not r.sees(*_KEYWORDS.split()):
                raise r.unexpected(f"a clause of {self.name}")
            name = r.word()
            if r.sees("("):
                inner = r.group("(")
                read = inner.typed_values if inner.sees("VALUE") else inner.attribute
                self.fields[name] = read()
                inner.finish()
            else:
                self.fields[name] = r.attribute() if r.accept("=") else True

    @staticmethod
    def _sees_payload(r: Reader) -> bool:
        """``{ arith.addf }``, the short form of a body."""
        inside = r.items[r.position].children if r.sees("{") else ()
        return len(inside) == 1 and inside[0].text.startswith(("arith.", "math.", "complex."))

    def get(self, name: str, expected: Any, default: Any = ...) -> Any:
        self.unread.discard(name)
        return self.r.field(self.fields, name, expected, default)

    def flag(self, name: str) -> bool:
        found: bool = self.get(name, bool, False)
        return found

    def keywords(self, name: str) -> list[str]:
        """The words in a field such as ``"parallel"`` or ``[#linalg.iterator_type<parallel>]``."""
        found = self.get(name, str | DialectAttribute | list, [])
        listed = found if isinstance(found, list) else [found]
        return [
            x if isinstance(x, str) else self.r.nested(x.contents or self.r.parent).word()
            for x in self.r.field({name: listed}, name, [str | DialectAttribute])
        ]

    @property
    def casts_unsigned(self) -> bool:
        cast = self.keywords("cast")
        require(cast in ([], ["cast_signed"], ["cast_unsigned"]), "unknown cast")
        return cast == ["cast_unsigned"]

    @property
    def kernel(self) -> Kernel | None:
        stated = self.get("ircomp.kernel", dict, None)
        return None if stated is None else read_kernel(self.r, stated)

    def maps(self, count: int) -> tuple[AffineMap, ...]:
        maps: tuple[AffineMap, ...] = self.get("indexing_maps", [AffineMap])
        require(len(maps) == count, f"{self.name} needs {count} indexing maps")
        alike = all(map.dims == maps[0].dims and not map.symbols for map in maps)
        require(alike, "the indexing maps must take the same dims, and no symbols")
        return maps

    def tensors(self, values: Sequence[Value]) -> list[Tensor]:
        return [Tensor(self.b, value) for value in values if tensor_of(value)]

    def axis(self, of: Value, name: str = "dimension") -> int:
        axis: int = self.get(name, int)
        require(0 <= axis < len(of.shape), f"{of.type} has no dimension {axis}")
        return axis

    def takes(self, ins: int | range, outs: int | range = 1) -> None:
        for what, values, wanted in (("ins", self.ins, ins), ("outs", self.outs, outs)):
            counts = range(wanted, wanted + 1) if isinstance(wanted, int) else wanted
            require(len(values) in counts, f"{self.name} cannot take {len(values)} {what}")
        for value in self.outs:
            tensor_of(value)

    def at_region(self) -> Reader:
        require(self.region_at is not None, f"{self.name} needs a region")
        inner = self.r.nested(self.r.parent)
        inner.position = self.region_at or 0
        return inner

    def body(
        self, takes: Sequence[Type] | None = None, gives: Sequence[Type] | None = None
    ) -> Block:
        block = self.at_region().region()
        for what, values, wanted in (("take", block.args, takes), ("yield", block.results, gives)):
            if wanted is not None and [value.type for value in values] != list(wanted):
                raise Error(f"its region must {what} ({', '.join(map(str, wanted))})")
        on_tensors = any(value.is_tensor for op in block.walk() for value in op.results)
        require(takes is None or not on_tensors, "its region must compute scalars")
        return block


Lower = Callable[[Clauses], Value | Sequence[Value]]


def lowers(*names: str) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        @reads(*names)
        def read(r: Reader) -> Sequence[Value]:
            clauses, notes = Clauses(r), r.scope.notes
            outer = notes.get("has loops")
            notes["has loops"] = r.name.startswith("linalg.")
            found = lower(clauses)
            notes["has loops"] = outer
            for name in sorted(clauses.unread.difference(_HARMLESS.split())):
                raise Error(f"unsupported property {name} of {r.name}")
            results = [found] if isinstance(found, Value) else found
            return results if clauses.declared is None else r.results(results, clauses.declared)

        STRUCTURED.update(names)
        return lower

    return register
