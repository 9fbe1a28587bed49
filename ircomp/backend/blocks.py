"""Weights in this process's memory. Programs that ask for it share the large ones."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ircomp import host
from ircomp.backend.weights import BASE_BITS, Weights
from ircomp.errors import Error
from ircomp.ir.data import text_digest

_HUGE_PAGE = 2 << 20


def weights_memory(size: int) -> mmap.mmap:
    whole = -(-size // _HUGE_PAGE) * _HUGE_PAGE if size > _HUGE_PAGE else max(size, 1)
    try:
        memory = host.private_memory(whole)
    except OSError:
        raise Error(f"out of memory for {size} bytes of constants") from None
    with suppress(OSError, AttributeError):  # Not every kernel has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def written(weights: Weights) -> mmap.mmap:
    memory = weights_memory(weights.size)
    block = np.frombuffer(memory, np.uint8)
    weights.write(lambda offset, raw: np.copyto(block[offset:][: raw.size], raw))
    return memory


def copied(contents: bytes) -> mmap.mmap:
    memory = weights_memory(len(contents))
    memory.write(contents)
    return memory


def address_of(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


class Block:
    """The large constants that one compilation was the first to need. It lives while a program
    reads any of them."""

    def __init__(self, offsets: Mapping[str, int], size: int, memory: mmap.mmap | bytes) -> None:
        #: By each constant's fingerprint.
        self.offsets, self.size = offsets, size
        self.memory = copied(memory) if isinstance(memory, bytes) else memory
        self.name = text_digest(*offsets)

    def offered(self) -> Block:
        """Let later programs find it. That is not for one from a pickle, which another version may
        have computed in another way."""
        _by_name[self.name] = self
        _by_constant.update(dict.fromkeys(self.offsets, self))
        return self

    @staticmethod
    def named(name: str) -> Block | None:
        return _by_name.get(name)

    def __reduce__(self) -> tuple[object, ...]:
        return Block, (self.offsets, self.size, self.memory[: self.size])


_by_name: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()
_by_constant: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()


class Link(NamedTuple):
    """The word at byte ``position`` of a program's own weights refers to a place in a block."""

    position: int
    block: Block
    offset: int


def shared(weights: Weights) -> list[Link]:
    """Find the constants that the program does not hold itself, and write those that are new."""
    keys = [f"{data.fingerprint()} {bits}" for data, bits in weights.shared]
    blocks = {key: block for key in keys if (block := _by_constant.get(key))}
    new = Weights()
    offsets = {key: new.add(*x) for key, x in zip(keys, weights.shared) if key not in blocks}
    if offsets:
        blocks |= dict.fromkeys(offsets, Block(offsets, new.size, written(new)).offered())
    wanted = ((position, keys[number]) for position, number in weights.references.items())
    return [Link(position, blocks[key], blocks[key].offsets[key]) for position, key in wanted]


def resolve(own: mmap.mmap, links: Sequence[Link]) -> None:
    """Make each linked word hold the distance from ``own`` to its constant."""
    words = np.frombuffer(own, np.int64, len(own) // 8)
    start = address_of(own)
    for position, block, offset in links:
        distance = address_of(block.memory) + offset - start
        base = int(words[position // 8]) % 2**BASE_BITS
        words[position // 8] = distance << BASE_BITS | base
