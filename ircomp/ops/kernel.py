"""The plan of one contraction, as the IR holds and prints it."""

from __future__ import annotations

import json
from dataclasses import field

from ircomp.ir import Encoding
from ircomp.records import record

#: Where a matrix kernel reads a factor: where it lies, or from a panel that it is computed into.
MEMORY, PANEL = "memory", "panel"
#: What threads share: the cache blocks, the outer loops, or nothing, in a stage of a larger task.
BLOCKS, LOOPS, STAGE = "blocks", "loops", "stage"


@record()
class Attention:
    """How the stages from this product on work through its rows."""

    #: The most rows of one task. With 0 that follows from the extents, at run time.
    rows: int
    skips_hidden_keys: bool
    #: The most keys of one block, if the stages are a softmax between two products.
    keys: int = 0

    def __str__(self) -> str:
        keys = f"keys = {self.keys}, " if self.keys else ""
        skips = json.dumps(self.skips_hidden_keys)
        return f"{{rows = {self.rows}, {keys}skips_hidden_keys = {skips}}}"


@record()
class Kernel:
    """``materialize-encodings`` chooses the register tile, and ``select-kernels`` all that is
    still open. Code generation does what the record says, or fails."""

    #: An entry of the table in ``loops/strategies``.
    strategy: str = ""
    #: The matrix instruction, and how many vectors wide the register tile is.
    instruction: str = ""
    vectors: int = 0
    #: The operand that is read a vector at a time.
    rhs: int = 1
    #: For the LHS and the RHS.
    sources: tuple[str, ...] = ()
    #: The most rows, columns and depth of a cache block. With 0 that follows from the extents.
    blocks: tuple[int, ...] = ()
    tasks: str = ""
    #: Whether the tasks run backwards in every other round of the loop around them.
    alternates: bool = False
    attention: Attention | None = None
    #: Of these, the first whose ``when`` holds at run time takes this kernel's place.
    versions: tuple[Kernel, ...] = ()
    when: str = ""
    #: For reports, and not printed: what the layouts came from, and why there are no tiles.
    encoding: Encoding | None = field(default=None, compare=False)
    why_untiled: str = field(default="", compare=False)

    def stated(self) -> dict[str, object]:
        """The fields that are decided, by name."""
        tile = ("instruction", "vectors", "rhs") if self.instruction else ()
        names = "when", "strategy", *tile, "sources", "blocks", "tasks", "alternates"
        values = {name: getattr(self, name) for name in (*names, "attention", "versions")}
        return {name: value for name, value in values.items() if value or name == "rhs"}

    def __str__(self) -> str:
        listed = (f"{name} = {field_text(value)}" for name, value in self.stated().items())
        return f"{{{', '.join(listed)}}}"


def field_text(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(field_text, value))}]"
    return str(value) if isinstance(value, Kernel | Attention) else json.dumps(value)
