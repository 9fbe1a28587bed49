"""The elements of a constant: a source, such as an array or a range of a file, and the ops on it.

Nothing is computed until a box of it is asked for, and then only what that box needs. So weights
pass from their files into a library a piece at a time.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from ircomp import host
from ircomp.errors import Error
from ircomp.ir import boxes
from ircomp.ir.boxes import Box
from ircomp.ir.types import Array

T = TypeVar("T")

#: Up to so many elements are read or computed at once: putting it off would cost more.
FEW = 4096
#: The elements that a piece may involve, those of its sources and its steps included.
PIECE = 1 << 22
#: A system call takes as long as copying so many elements.
CALL_COST = 4096
#: More threads would wait for Python's lock and for the disk, and each holds a piece.
_MOST_THREADS = 8
#: So many elements tell most tensors apart.
_SAMPLE = 64


class Data:
    """Two are equal if their sources hold the same bytes, and the ops on those are the same."""

    __slots__ = ("dtype", "facts", "held", "shape", "size")
    #: What it is computed from.
    inputs: tuple[Data, ...] = ()
    #: How many steps a box of it takes.
    steps = 1

    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.size = math.prod(shape)
        #: All the elements, if they are in memory.
        self.held: Array | None = None
        #: What has been found out about them.
        self.facts: dict[Hashable, Any] = {}

    # What each kind of data defines

    def covering(self, box: Box) -> Box:
        """The smallest box around ``box`` that can be computed alone."""
        return box

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        return ()

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        """A box, from the ``parts`` that it needs."""
        raise NotImplementedError

    def reads(self, box: Box) -> int:
        """The system calls that ``compute`` makes."""
        return 0

    def fingerprint(self) -> str:
        """Text that stands for these elements, in any process."""
        raise NotImplementedError

    # Evaluation

    @property
    def is_splat(self) -> bool:
        is_broadcast = self.held is not None and self.size > 0 and not any(self.held.strides)
        return self.size == 1 or is_broadcast

    def part(self, box: Box) -> Array:
        if self.held is not None:
            return self.held[boxes.slices(box)] if box else self.held
        if not all(box):
            return np.empty(boxes.shape_of(box), self.dtype)
        outer = self.covering(box)
        found = self.compute(outer, [data.part(inner) for data, inner in self.needs(outer)])
        return found if outer == box else found[boxes.slices(box, outer)]

    def array(self) -> Array:
        """All the elements, which stay in memory from now on."""
        if self.held is None:
            load([self])
        assert self.held is not None
        return self.held

    def element(self, position: int) -> Array:
        """The one at a flat position."""
        box = boxes.contiguous_box(range(position, position + 1), self.shape)
        return self.part(box).reshape(())

    def fact(self, key: Hashable, find: Callable[[], T]) -> T:
        if key not in self.facts:
            self.facts[key] = find()
        return self.facts[key]  # type: ignore[no-any-return]

    def everywhere(
        self, fact: Hashable, holds: Callable[[Array], object], whole_axes: Sequence[int] = ()
    ) -> bool:
        """Whether something holds of each piece. A corner is tried first, as it may settle that."""

        def find() -> bool:
            corner = boxes.whole([min(extent, _SAMPLE) for extent in self.shape])
            if 16 * boxes.count(corner) < self.size and not holds(self.part(corner)):
                return False
            return all(holds(self.part(box)) for box in pieces(self, whole_axes))

        return self.fact(fact, find)

    def bounds(self) -> tuple[int, int]:
        """No integer among the elements is outside these."""

        def find() -> tuple[int, int]:
            parts = map(self.part, pieces(self))
            ends = [int(end) for part in parts for end in (part.min(), part.max())]
            return min(ends), max(ends)

        return self.fact("bounds", find)


class Source(Data):
    """Elements that are stored, not computed."""

    __slots__ = ("origin",)
    #: The source that this is a reshape of, if it is one.
    origin: Source | None

    def place(self) -> Hashable:
        """The same for the same bytes in memory or in a file."""
        raise NotImplementedError

    def reshaped(self, shape: Sequence[int]) -> Source:
        raise NotImplementedError

    def sample(self) -> bytes:
        """Some elements from the middle."""
        start = self.size // 2 if self.size > FEW else 0
        stop = start + _SAMPLE if start else self.size
        if self.held is not None:
            return self.held.flat[start:stop].tobytes()
        return self.reshaped([self.size]).part((range(start, stop),)).tobytes()

    def digest(self) -> str:
        """Of the bytes alone, whatever the shape."""

        def of_piece(box: Box) -> bytes:
            return hashlib.sha256(np.ascontiguousarray(flat.part(box)).view(np.uint8).data).digest()

        if self.origin:
            return self.origin.digest()
        if "digest" not in self.facts:
            flat = Held(self.element(0)[None]) if self.is_splat else self.reshaped([self.size])
            found = in_parallel(of_piece, list(boxes.tiling(flat.shape, [PIECE // 4])))
            self.facts["digest"] = text_digest(*found)
        return self.facts["digest"]  # type: ignore[no-any-return]

    def fingerprint(self) -> str:
        return text_digest(self.digest(), self.shape, self.dtype.name)

    def __hash__(self) -> int:
        return self.fact("hash", lambda: hash((self.shape, self.sample())))

    def __eq__(self, other: object) -> bool:
        """Both are read in full only if they look alike."""
        if not isinstance(other, Source) or (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        if self.size <= FEW:
            return self.sample() == other.sample()
        if self.place() == other.place():
            return True
        return hash(self) == hash(other) and self.digest() == other.digest()


class Held(Source):
    """An array. A splat is a broadcast view."""

    __slots__ = ()

    def __init__(self, array: Array, origin: Source | None = None) -> None:
        self.shape, self.dtype, self.size = array.shape, array.dtype, array.size
        self.held = array
        self.origin = origin
        self.facts = {}

    def place(self) -> Hashable:
        return self.array().__array_interface__["data"], self.array().strides

    def reshaped(self, shape: Sequence[int]) -> Source:
        return Held(self.array().reshape(shape), self.origin or self)


class Computed(Data):
    """``recipe`` is all that it depends on besides its inputs."""

    __slots__ = ("_hash", "inputs", "steps")

    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any], inputs: Iterable[Data]) -> None:
        super().__init__(shape, dtype)
        self.inputs = tuple(inputs)
        self.steps = 1 + sum(data.steps for data in self.inputs)
        self._hash: int | None = None

    def recipe(self) -> Hashable:
        return ()

    def recipe_text(self) -> str:
        return repr(self.recipe())

    def fingerprint(self) -> str:
        sources = [data.fingerprint() for data in self.inputs]
        own = type(self).__name__, self.shape, self.dtype.name
        return text_digest(*own, self.fact("recipe", self.recipe_text), *sources)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.shape, self.inputs))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)) or hash(self) != hash(other):
            return False
        has_same_type = self.shape == other.shape and self.dtype == other.dtype
        return has_same_type and self.inputs == other.inputs and self.recipe() == other.recipe()


def text_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _effort(data: Data, box: Box) -> tuple[int, int]:
    """The elements that computing a box makes, and its system calls."""
    if data.held is not None or not all(box):
        return 0, 0
    outer = data.covering(box)
    elements = boxes.count(outer)
    calls = data.reads(outer)
    for needed in data.needs(outer):
        more_elements, more_calls = _effort(*needed)
        elements += more_elements
        calls += more_calls
    return elements, calls


def pieces(data: Data, whole_axes: Sequence[int] = ()) -> Iterator[Box]:
    """Boxes that cover ``data``, each small enough to compute at once.

    A box is halved along whichever axis then takes the least work for each element. So a matrix
    that is transposed gets square pieces, whose runs are long both where it is read and written.
    """

    def memory(box: Box) -> int:
        return max(_effort(data, box)[0], boxes.count(box))

    def work(box: Box) -> float:
        elements, calls = _effort(data, box)
        writes = boxes.run_count(box, data.shape)
        return (elements + CALL_COST * (calls + writes)) / boxes.count(box)

    def halved(box: Box, axis: int) -> Box:
        """Powers of two keep later boxes aligned with tiles."""
        extent = 1 << (2 * len(box[axis]) // 3).bit_length() - 1
        return (*box[:axis], range(extent), *box[axis + 1 :])

    box = boxes.whole(data.shape)
    while (needed := memory(box)) > PIECE:
        axes = (n for n, axis in enumerate(box) if len(axis) > 1 and n not in whole_axes)
        smaller = [half for n in axes if memory(half := halved(box, n)) < 0.8 * needed]
        if not smaller:
            break
        box = min(smaller, key=work)
    return boxes.tiling(data.shape, boxes.shape_of(box))


def in_parallel(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """For work in NumPy, hashlib and the kernel, which let go of Python's lock."""
    count = min(len(items), host.usable_cpus(), _MOST_THREADS)
    if count <= 1:
        return list(map(function, items))
    threads = ThreadPoolExecutor(count, "ircomp-weights")
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(cancel_futures=True)


def stream(work: Iterable[tuple[Data, Box, Callable[[Box, Array], None]]]) -> None:
    """Compute each box and hand it to its function, in any order and on any thread."""

    def run(batch: Sequence[tuple[Data, Box, Callable[[Box, Array], None]]]) -> None:
        for data, box, take in batch:
            try:
                take(box, data.part(box))
            except MemoryError:
                raise Error(f"out of memory for a constant of shape {data.shape}") from None

    # A thread is given at least an eighth of a piece at a time.
    batches = list[list[Any]]()
    room = 0
    for item in work:
        if room <= 0:
            batches.append([])
            room = PIECE // 8
        batches[-1].append(item)
        room -= boxes.count(item[1])
    in_parallel(run, batches)


def load(wanted: Iterable[Data]) -> None:
    """Bring these into memory."""

    def taker(data: Data) -> Callable[[Box, Array], None]:
        def take(box: Box, part: Array) -> None:
            if part.shape == data.shape:
                found[id(data)] = part
            else:
                array = found.setdefault(id(data), np.empty(data.shape, data.dtype))
                array[boxes.slices(box)] = part

        return take

    missing = {id(data): data for data in wanted if data.held is None}
    found = {key: np.empty(x.shape, x.dtype) for key, x in missing.items() if not x.size}
    stream((data, box, taker(data)) for data in missing.values() for box in pieces(data))
    for key, data in missing.items():
        data.held = found[key]
