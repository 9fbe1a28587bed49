"""Taking a graph's items through a branch or a loop, which have only tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ircomp.frontends.onnx.readers import Item
from ircomp.lib.sequences import Outline, Pile
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require

_unknown_extents = itertools.count(-2, -1)


def only_tensors(items: Sequence[Item]) -> list[Tensor]:
    found = [x for x in items if isinstance(x, Tensor)]
    require(all(type(x) is Tensor for x in found), "branches and loops cannot give strings or maps")
    require(len(found) == len(items), "only tensors and their sequences may depend on the run here")
    return found


def holds_sequences(items: Sequence[Item]) -> bool:
    return any(isinstance(x, list | Pile) for x in items)


class _PiledSequence:
    def __init__(self, example: Pile | list[Tensor]) -> None:
        self.like = example.elements if isinstance(example, Pile) else example[0]
        self.rank = example.rank if isinstance(example, Pile) else example[0].rank
        #: The shapes of all that has been put in.
        self.outlines: frozenset[Outline] = frozenset()
        #: In a loop's body, this stands for whatever earlier rounds put in.
        self.earlier: frozenset[Outline] = frozenset([(next(_unknown_extents),) * self.rank])

    def tensors(self, item: Item) -> list[Tensor]:
        if isinstance(item, list):
            item = Pile.of(only_tensors(item), self.like.zeros([0] * self.rank))
        assert isinstance(item, Pile)
        self.outlines |= item.outlines - self.earlier
        return item.tensors


class Carrier:
    """A sequence goes as the tensors of a pile, or as none if it stays empty."""

    def __init__(self, *candidates: Sequence[Item]) -> None:
        """Each candidate is what the items may be, and so tells the types in their sequences."""
        self._sequences: dict[int, _PiledSequence | None] = {}
        for place, items in enumerate(zip(*candidates)):
            if sequences := [x for x in items if isinstance(x, list | Pile)]:
                require(len(sequences) == len(items), "a tensor cannot become a sequence")
                example = next(filter(None, sequences), None)
                self._sequences[place] = _PiledSequence(example) if example else None

    def tensors(self, items: Sequence[Item]) -> list[Tensor]:
        found = []
        for place, item in enumerate(items):
            if place not in self._sequences:
                found += only_tensors([item])
            elif sequence := self._sequences[place]:
                found += sequence.tensors(item)
            else:
                require(item == [], "the type of a sequence's items must be known in any round")
        return found

    def items(self, tensors: Sequence[Tensor], in_loop: bool = False) -> list[Item]:
        found: list[Item] = list(tensors)
        for place, sequence in self._sequences.items():
            if sequence is None:
                found.insert(place, [])
                continue
            elements, entries, used = only_tensors(found[place : place + 3])
            outlines = sequence.earlier if in_loop else sequence.outlines
            found[place : place + 3] = [Pile(elements, entries, used, outlines)]
        return found
