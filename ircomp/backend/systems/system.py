"""What a system's file supplies: the runtime's primitives, and the making of its files."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Protocol

from ircomp.backend.header import header
from ircomp.backend.runtime.primitives import Primitives
from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.runtime.description import Description
from ircomp.targets import Target

#: The symbol of the weights' first byte, and of the pointer through which code reaches them.
FIRST_WEIGHT, WEIGHTS_POINTER = "rt.first", "ircomp.weights"


class Loaded(Protocol):
    """Code that stays in this process's memory as long as the object does."""

    def address(self, symbol: str) -> int:
        """Zero if there is no such symbol."""


class System(Primitives):
    #: As ``--os`` spells it, and as people do.
    name: ClassVar[str]
    title: ClassVar[str]
    #: That of its libraries, and those of the texts that are written beside one.
    suffix: ClassVar[str]
    companions: ClassVar[tuple[str, ...]] = (".h",)
    #: Its architectures, each with the target to take where the host's is another.
    usual_targets: ClassVar[dict[str, str]]
    #: The weights' section holds one byte when LLVM emits it.
    weights_section: ClassVar[str]
    description_section: ClassVar[str]
    #: Where the weights start in a library's file, if that is known before the code is.
    weights_offset: ClassVar[int | None] = None

    @property
    @abstractmethod
    def triple(self) -> str:
        """LLVM's name for it."""

    def companion(
        self, suffix: str, description: Description, targets: list[Target], output: Path
    ) -> str:
        """The text of one of the ``companions``. Its first line has the ``MARK``."""
        return header(description, targets, self.title)

    @classmethod
    def missing_tool(cls) -> str | None:
        """Why no library can be linked here, and what to do about it."""
        return None

    @abstractmethod
    def write_library(self, objects: Iterable[bytes], weights: Weights, path: Path) -> None:
        """The objects may still be in the making. ``path`` has the output's name, in a folder of
        its own, all of whose files are then moved beside the output."""

    def write_object(self, code: bytes, weights: Weights, path: Path, exports: list[str]) -> None:
        """One object with its weights, as a ``.o`` or in a ``.a``."""
        raise Error(f"ircomp writes no {path.suffix} files for {self.title}")

    def in_process(self) -> System:
        """The system to compile for when the code is not to go through a file."""
        return self

    def load(self, objects: Iterable[bytes]) -> Loaded:
        raise Error(f"code for {self.title} cannot be loaded into this process")
