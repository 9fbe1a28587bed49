"""All that the runtime asks of a system. Each method writes code where it is called."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from ircomp.backend.runtime.language import I32, I64, U64, Bool, Function, Place, Pointer, module
from ircomp.backend.runtime.processors import Processor
from ircomp.backend.runtime.records import Event


@dataclass(frozen=True)
class Primitives(ABC):
    arch: str
    #: The bytes of a huge page, or zero if a program cannot ask for one.
    huge_page: ClassVar[int] = 0

    @property
    @abstractmethod
    def processor(self) -> Processor: ...

    @abstractmethod
    def allocate(self, size: U64) -> Pointer:
        """At least one byte at a multiple of 64, or null."""

    @abstractmethod
    def free(self, memory: Pointer) -> None:
        """It may be null."""

    @abstractmethod
    def page_size(self) -> U64:
        """A power of two, from 64 up."""

    @abstractmethod
    def map_pages(self, size: U64, are_huge: Bool) -> Pointer:
        """Whole pages for a buffer, with any contents, or null."""

    @abstractmethod
    def unmap_pages(self, start: Pointer, size: U64) -> None:
        """Exactly what one ``map_pages`` gave."""

    @abstractmethod
    def forbid_page(self, start: Pointer) -> Bool:
        """For tests: make any access a fault. False if that has failed."""

    @abstractmethod
    def clock(self) -> I64:
        """Nanoseconds that never go back."""

    def coarse_clock(self) -> I64:
        """One that is quicker to read, and may stand still for some milliseconds."""
        return self.clock()

    @abstractmethod
    def randomize(self, bits: Place[I64]) -> None:
        """They may stay as they are."""

    def open_weights(self) -> Pointer:
        """Before each context is made. Null, or a message if the weights cannot be read."""
        return Pointer("null")

    def entry_points(self) -> list[Function[Any]]:
        """Functions that the system calls."""
        return []

    def support(self) -> dict[str, str]:
        """By name, the definitions of functions that LLVM adds calls of."""
        return {}


class Threads(Primitives):
    """Without these, a context has one thread."""

    @abstractmethod
    def cores(self) -> I64:
        """How many physical cores the process may use."""

    @abstractmethod
    def process(self) -> I32:
        """Not zero, and another number after a fork."""

    @abstractmethod
    def start_thread(self, function: Pointer, argument: Pointer) -> Pointer:
        """Its handle, or null."""

    @abstractmethod
    def join_thread(self, handle: Pointer) -> None: ...

    @abstractmethod
    def yield_core(self) -> None: ...

    def prepare_event(self, event: Event) -> None:
        """Once in each process, when it is all zeros and no thread knows of it."""

    @abstractmethod
    def sleep(self, event: Event, seen: I32) -> None:
        """Until it is woken, unless it has occurred other than ``seen`` times. May return early."""

    @abstractmethod
    def wake(self, event: Event, count: I32) -> None:
        """At least so many of its sleepers."""


def system() -> Primitives:
    """The one that the runtime is being written for."""
    found: Primitives = module().system
    return found


def has_threads() -> bool:
    return isinstance(system(), Threads)


def threading() -> Threads:
    found = system()
    assert isinstance(found, Threads)
    return found
