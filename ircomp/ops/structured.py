"""The one structured op: loops, a map from them to each operand, and a scalar body.

The named linalg ops are this op too. They remember their ``Spelling`` only for printing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ircomp.errors import Error
from ircomp.ir import AffineMap, Block, Kind, Leaf, Op, Requirement, Size, Value, index, remembered
from ircomp.ir.limits import MAX_LOOPS
from ircomp.ir.types import INDEX, Type
from ircomp.ops.builder import require, tensor_of
from ircomp.ops.kernel import Kernel
from ircomp.ops.writer import Writer
from ircomp.records import record

_TOO_MANY_LOOPS = f"an op may have at most {MAX_LOOPS} loops"


@record()
class Spelling:
    """``name before ins(...) outs(...) after``, then the result types if ``arrow``."""

    name: str
    before: str = ""
    after: str = ""
    arrow: bool = True


@record()
class Generic(Kind):
    """The first ``inputs`` operands are read; the others are the results' initial values."""

    maps: tuple[AffineMap, ...]
    reductions: tuple[bool, ...]
    inputs: int
    spelling: Spelling | None = None
    kernel: Kernel | None = None

    @property
    def name(self) -> str:
        return self.spelling.name if self.spelling else "linalg.generic"

    @property
    def rank(self) -> int:
        return len(self.reductions)

    @property
    def output_maps(self) -> tuple[AffineMap, ...]:
        return self.maps[self.inputs :]

    def extents(self, shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
        """How far each loop runs. Where operands offer a choice, the plainest size is taken."""
        found: dict[int | None, Size] = {}
        for map, shape in zip(reversed(self.maps), reversed(shapes)):
            for position, extent in zip(map.positions, shape):
                first = found.setdefault(position, extent)
                if first != extent and _intricacy(extent) < _intricacy(first):
                    found[position] = extent
        try:
            return tuple([found[loop] for loop in range(self.rank)])
        except KeyError as missing:
            raise Error(f"no operand gives the extent of loop d{missing}") from None

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        (body,) = regions
        require(self.rank <= MAX_LOOPS, _TOO_MANY_LOOPS)
        require(len(self.maps) == len(operands), "expected one indexing map for each operand")
        for number, (map, value) in enumerate(zip(self.maps, operands)):
            if map.dims != self.rank or map.symbols:
                raise Error(f"map {number} must take {self.rank} dims and no symbols")
            if len(map.results) != len(value.shape):
                raise Error(f"operand {number} has rank {len(value.shape)}, unlike its map")
        outs = [tensor_of(value) for value in operands[self.inputs :]]
        for what, values, wanted in (
            ("take", body.args, [value.element for value in operands]),
            ("yield", body.results, [out.element for out in outs]),
        ):
            if [value.type for value in values] != wanted:
                raise Error(f"its body must {what} ({', '.join(str(type) for type in wanted)})")
        for loop in _loops_named(body):
            require(0 <= loop < self.rank, f"linalg.index {loop} names no loop")
        extents = self.extents([value.shape for value in operands])
        return [
            out.resized([n if p is None else extents[p] for p, n in zip(map.positions, out.shape)])
            for map, out in zip(self.output_maps, outs)
        ]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        return self.requirements_on([value.shape for value in op.operands])

    def requirements_on(self, shapes: Sequence[Sequence[Size]]) -> Iterator[Requirement]:
        extents = self.extents(shapes)
        for number, (map, shape) in enumerate(zip(self.maps, shapes)):
            for axis, (position, extent) in enumerate(zip(map.positions, shape)):
                if position is not None:
                    if extent != extents[position]:
                        what = f"dimension {axis} of operand {number}"
                        message = f"{what} disagrees with the other operands about loop d{position}"
                        yield Requirement.equal(extent, extents[position], message)
                elif 0 not in extents and (map.results[axis] != 0 or extent != 1):
                    message = f"dimension {axis} of operand {number} is indexed out of bounds"
                    loops = [Leaf("i", n).expr for n in extents]
                    at = map(loops)[axis]
                    low, high = index.bound(at, upper=False), index.bound(at, upper=True)
                    if low is None or high is None:
                        raise Error(f"cannot bound dimension {axis} of operand {number}")
                    for small, large in ((0, low), (high + 1, extent)):
                        if not index.at_most(small, large):
                            # Nothing is read while a loop is empty.
                            runs = index.product(index.minimum(n, 1) for n in extents)
                            yield Requirement.at_most(small * runs, large * runs, message)

    def stated_types(self, op: Op) -> Sequence[Type]:
        return [out.type for out in op.operands[self.inputs :]]

    def write(self, op: Op, writer: Writer) -> str:
        ins, outs = op.operands[: self.inputs], op.operands[self.inputs :]
        operands = [f"ins({writer.typed(ins)})" if ins else "", f"outs({writer.typed(outs)})"]
        kernel = (
            f"{{ircomp.kernel = {self.kernel}}}" if self.kernel and self.kernel.stated() else ""
        )
        arrow = f"-> {writer.result_types(op.results)}"
        if named := self.spelling:
            traits = f"{named.before} {kernel}".strip().replace("} {", ", ")  # One dictionary.
            parts = [traits, *operands, named.after, arrow if named.arrow else ""]
        else:
            maps = ", ".join(map(writer.map, self.maps))
            kinds = ", ".join('"reduction"' if r else '"parallel"' for r in self.reductions)
            traits = f"{{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
            body = writer.region(op.regions[0], "linalg.yield", label=True)
            parts = [traits, *operands, kernel and f"attrs = {kernel}", body, arrow]
        return " ".join(filter(None, parts))


def _intricacy(size: Size) -> int:
    """Numbers come first, then polynomials, then anything with quotients or extremes."""
    if isinstance(size, int):
        return 0
    return 2 if any(isinstance(atom, index.Compound) for atom in index.atoms(size)) else 1


@remembered
def _loops_named(block: Block) -> list[int]:
    found = []
    for op in block.ops:
        if isinstance(op.kind, LoopIndex):
            found.append(op.kind.loop)
        elif not isinstance(op.kind, Generic):
            found += [loop for region in op.regions for loop in _loops_named(region)]
    return found


@record()
class LoopIndex(Kind):
    mnemonic = "linalg.index"
    loop: int

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [INDEX]

    def write(self, op: Op, writer: Writer) -> str:
        return f"{self.loop} : index"


def generic_of(op: Op) -> Generic:
    assert isinstance(op.kind, Generic)
    return op.kind


@remembered
def loop_extents(op: Op) -> tuple[Size, ...]:
    return generic_of(op).extents([value.shape for value in op.operands])
