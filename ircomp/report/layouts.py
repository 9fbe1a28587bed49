"""A tensor's layout, described and drawn."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ircomp.analysis.access import as_int
from ircomp.ir import Module, Op, Value, index
from ircomp.ops.control import Dispatch
from ircomp.ops.encoding import AnyEncodingChange
from ircomp.ops.movement import AnyPack, Pack
from ircomp.plan.layouts import Layout, Level, packed_shape, resolve
from ircomp.report.text import shape_text, type_text
from ircomp.targets import Target

#: Drawings give a dynamic extent this many tiles and a half.
_DYNAMIC_TILES = 4
#: More rows or columns of tiles than this are drawn as the first two and the last.
_MOST_BANDS = 4
#: The most characters that one tile is drawn with, down and across.
_TILE_LINES, _TILE_CHARACTERS = 4, 16


class Band(NamedTuple):
    """A row or column of tiles. ``filled`` of its ``size`` elements are not padding."""

    start: int
    size: int
    filled: int
    #: Its share of a tile's position in memory.
    position: int


class Grid(NamedTuple):
    """Two dims of a tensor: their first and last tiles, with None for those in between."""

    axes: tuple[int | None, int]
    rows: list[Band | None]
    columns: list[Band | None]


@dataclass(frozen=True, slots=True)
class Tiling:
    """``shape`` has None for a dynamic extent."""

    shape: tuple[int | None, ...]
    element: str
    layout: Layout

    def _sizes(self) -> list[index.Size]:
        return [index.Leaf("n").expr if extent is None else extent for extent in self.shape]

    @property
    def tiles(self) -> dict[int, int]:
        return dict(self.layout[0].tiles) if self.layout else {}

    @property
    def moves_nothing(self) -> bool:
        """Whether the elements lie as they do in a row-major tensor."""
        if not self.layout:
            return True
        level, *deeper = self.layout
        tiled = [axis for axis, size in level.tiles if size > 1]
        order = [axis for axis in (*level.outer, *tiled) if self.shape[axis] != 1]
        return not deeper and order == sorted(order) and not level.padded_axes(self._sizes())

    def __str__(self) -> str:
        plain = type_text(self.shape, self.element)
        if self.moves_nothing:
            return f"{plain}, row-major"
        packed = packed_shape(self.layout, self._sizes())
        text = f"{plain} as {shape_text(packed)}"
        if self.tiles:
            tile = tuple(self.tiles.get(axis, 1) for axis in range(len(self.shape)))
            text += f", tiles of {shape_text(tile)}"
        real, stored = index.product(self._sizes()), index.product(packed)
        if isinstance(real, int) and isinstance(stored, int) and real < stored:
            text += f", {1 - real / stored:.1%} padding"
        return text

    def grid(self) -> Grid | None:
        """The first level of tiles, along the two dims that show it best."""
        if max(self.tiles.values(), default=1) == 1 or 0 in self.shape:
            return None
        level, tiles = self.layout[0], self.tiles
        shape = [
            n or _DYNAMIC_TILES * tiles.get(axis, 1) + (tiles.get(axis, 1) + 1) // 2
            for axis, n in enumerate(self.shape)
        ]
        counts = dict(zip(level.outer, map(as_int, level.packed_shape(shape))))

        def bands(axis: int | None) -> list[Band | None]:
            if axis is None:
                return [Band(0, 1, 1, 0)]
            size, count = tiles.get(axis, 1), counts[axis]
            step = math.prod(counts[a] for a in level.outer[level.outer.index(axis) + 1 :])

            def band(n: int) -> Band:
                return Band(n * size, size, min(max(shape[axis] - n * size, 0), size), n * step)

            if count > _MOST_BANDS:
                return [band(0), band(1), None, band(count - 1)]
            return [band(n) for n in range(count)]

        telling = sorted(range(len(shape)), key=lambda a: (tiles.get(a, 0), shape[a] > 1, a))
        *others, across = sorted(telling[-2:])
        down = others[0] if others else None
        return Grid((down, across), bands(down), bands(across))

    def drawing(self) -> str:
        grid = self.grid()
        if grid is None:
            return ""
        down, across = grid.axes
        legend = "" if down is None else f"dim {down} runs down and "
        legend += f"dim {across} runs across"
        legend += "; # is data, . is padding, and a number is a tile's place in memory"
        if len(self.layout) > 1:
            legend += "\nfurther packs reorder the elements within each tile"
        if None in self.shape:
            legend += f"\na dynamic extent is drawn as about {_DYNAMIC_TILES}.5 tiles"
        return f"{_boxes(grid)}\n{legend}"


def _tiling(plain: Value, layout: Layout) -> Tiling:
    shape = tuple(extent if isinstance(extent, int) else None for extent in plain.shape)
    return Tiling(shape, plain.element.name, layout)


def _changed_by(op: Op | None, target: Target) -> list[Tiling]:
    """The layout that an op puts a tensor into or takes it out of."""
    if op and isinstance(op.kind, AnyEncodingChange):
        encoded = (value for value in (op.result, *op.operands) if value.tensor.encoding)
        return [_tiling(value, resolve(value.tensor, target)) for value in encoded]
    if op and isinstance(op.kind, AnyPack):
        tiles = op.kind.tiles(op.operands)
        fixed = tuple((axis, size) for axis, size in tiles.items() if isinstance(size, int))
        plain = op.operands[0] if isinstance(op.kind, Pack) else op.result
        return [_tiling(plain, (Level(op.kind.outer, fixed),))] if len(fixed) == len(tiles) else []
    return []


def tilings_of(value: Value, module: Module, target: Target) -> list[Tiling]:
    """The layout that a tensor is in, or else those that it is taken from and put into."""
    if value.tensor.encoding:
        return [_tiling(value, resolve(value.tensor, target))]
    maker = value.owner
    if maker and isinstance(maker.kind, Dispatch):
        maker = maker.regions[0].results[maker.results.index(value)].owner
    ops = (op for function in module.functions for op in function.body.walk())
    users = [op for op in ops if op.operands[:1] == (value,)]
    return [tiling for op in (maker, *users) for tiling in _changed_by(op, target)]


def _marks(band: Band, most: int) -> list[bool]:
    """Whether each character of a tile shows data. Scaling never hides data or padding."""
    count = min(band.size, most)
    filled = max(band.filled * count // band.size, 1) if band.filled else 0
    return [n < filled for n in range(count)]


def _boxes(grid: Grid) -> str:
    rows, columns = ([band for band in bands if band] for bands in (grid.rows, grid.columns))
    label = len(str(max(rows[-1].position + columns[-1].position, columns[-1].start))) + 2
    characters = min(columns[0].size, _TILE_CHARACTERS)
    stretch = -(-label // characters)
    width = characters * stretch
    margin = len(str(rows[-1].start))

    def line(left: object, joints: str, cells: list[str], fill: str = " ") -> str:
        given = iter(cells)
        inner = [next(given).ljust(width, fill) if c else " … " for c in grid.columns]
        return f"{left!s:>{margin}} {joints[0]}{joints[1].join(inner)}{joints[2]}".rstrip()

    lines = [line("", "   ", [str(column.start) for column in columns])]
    for row in grid.rows:
        if row is None:
            lines.append(line("", "├┼┤", [""] * len(columns), "─"))
            lines.append(line("", "│││", ["⋮".center(width)] * len(columns)))
            continue
        places = [f" {row.position + column.position} " for column in columns]
        lines.append(line("", "├┼┤" if row.start else "┌┬┐", places, "─"))
        for number, real in enumerate(_marks(row, _TILE_LINES)):
            marks = (_marks(column, characters) for column in columns)
            cells = ["".join(("#" if real and x else ".") * stretch for x in m) for m in marks]
            lines.append(line("" if number else row.start, "│││", cells))
    return "\n".join([*lines, line("", "└┴┘", [""] * len(columns), "─")])
