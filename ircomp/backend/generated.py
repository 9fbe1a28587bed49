"""What code generation hands to the part that makes a library of it."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.runtime.signature import Signature
from ircomp.targets import Options, Target

#: Status zero is success, and status ``n`` is ``errors[n - 1]``. The first are the runtime's own.
_RUNTIME_ERRORS = (
    "out of memory",
    "the call was cancelled",
    "the context is in another call, or was in one when this process was forked",
)


@dataclass(frozen=True, slots=True)
class Entry:
    """A public function of one variant. ``call`` and ``shapes`` name LLVM functions of type
    ``i32 (ptr context, ptr arguments, ptr results)``, which return a status. Both arrays hold
    ``{ptr data, [16 x i64] sizes}``; a scalar passes as a tensor of rank 0.

    Both check the arguments' sizes and write the results'. A result is ``allocated`` if its shape
    depends on data: then ``shapes`` gives -1 for its unknown extents, and ``call`` sets its data.
    """

    signature: Signature
    allocated: tuple[bool, ...]
    call: str
    shapes: str


@dataclass
class Variant:
    """The code for one target. Its functions have the attribute group ``#n``, where ``n`` is the
    variant's position in ``Generated.variants``."""

    target: Target
    entries: list[Entry] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)


@dataclass
class Generated:
    """Internal LLVM functions and their data. They call these functions of the runtime:

    ``ptr @rt.weights()``: where the weights start.
    ``ptr @rt.buffers(ptr context)``: ``buffers`` times ``{ptr data, i64 capacity}``, at first zero.
    Generated code may swap two of them.
    ``i1 @rt.reserve(ptr buffer, i64 bytes)``: make room, losing the contents; false if it fails.
    ``rt.extend`` is the same, and keeps the contents.
    ``ptr @rt.allocate(i64 bytes)``: memory for a result, which the caller will free, or null.
    ``i64 @rt.threads(ptr context)``: how many threads the context has.
    ``i32 @rt.parallel(ptr context, ptr task, ptr closure, i64 count, i64 scratch_bytes, i1
    backwards)``: calls ``i32 task(ptr closure, i64 number, ptr scratch)`` for each number below
    ``count``, with scratch memory that is the running thread's own. A single thread goes
    ``backwards`` if told to. Returns zero, or a status that some task returned.
    ``i32 @rt.poll(ptr context, i1 true)``: zero, or the status of a call that has been cancelled.
    ``i64 @rt.entropy(ptr context)``: new random bits.
    ``i64 @rt.clock()``: nanoseconds. ``ptr @rt.counters(ptr context)``: ``counters`` times ``i64``.
    """

    options: Options
    variants: list[Variant] = field(default_factory=list)
    #: Declarations by name, of intrinsics, of libm and of the runtime's functions.
    declarations: dict[str, str] = field(default_factory=dict)
    weights: Weights = field(default_factory=Weights)
    errors: list[Error] = field(default_factory=lambda: list(map(Error, _RUNTIME_ERRORS)))
    #: For each function, the offset and the size of each constant that it reads. The rest of
    #: ``weights`` is the tables of steps.
    constants: dict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    buffers: int = 0
    counters: int = 0
    #: How many words ``ptr @rt.state(ptr context)`` has, which are zero at first.
    state_words: int = 0
    #: Whether a call can depend on earlier ones.
    has_state: bool = False
    #: Whether the variants have the functions of ``emit/branching.py``.
    can_branch: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)
    #: Called whenever a variant has one more definition.
    on_definition: Callable[[Generated], None] | None = None

    @property
    def arch(self) -> str:
        return self.variants[0].target.arch

    @property
    def constant_bytes(self) -> int:
        """Of all functions, with each constant counted once."""
        return sum(ChainMap(*self.constants.values()).values())

    def constant_bytes_of(self, function: str) -> int:
        return sum(self.constants[function].values())
