"""A program's contexts: which one a call gets, and what signals and forks do to them."""

from __future__ import annotations

import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_char_p, c_int, c_int64, c_void_p, py_object, pythonapi
from threading import get_ident
from typing import Any

import numpy as np

from ircomp import host
from ircomp.errors import Error
from ircomp.runtime.branching import checked_length, checked_rows
from ircomp.runtime.description import Description

MAX_THREADS = 1024
_SIZES = re.compile(r": -?\d+ is (not|more than) -?\d+$")
_WATCH = CFUNCTYPE(c_int, c_void_p)
_LOST = "this process was forked while a call was changing the state: reset the context"


class Image(ABC):
    """Machine code that stays in this process as long as the object lives. It pickles."""

    description: Description

    @abstractmethod
    def address(self, symbol: str) -> int: ...

    def bind(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        """A function of the C interface, by its name behind the prefix."""
        return CFUNCTYPE(result, *parameters)(self.address(f"{self.description.prefix}_{name}"))


def _signal_handlers(raised: list[BaseException]) -> Generator[int, None, None]:
    """Each step lets Python run its signal handlers, and says whether one has raised. They run as
    soon as any Python code does, and only a generator can be entered inside its ``try``."""
    try:
        while True:
            yield 0
    except GeneratorExit:
        return
    except BaseException as error:
        raised[:] = [error]
    yield 1


class _Context:
    def __init__(self, image: Image, threads: int) -> None:
        self.image = image
        self.address: int = image.bind("context_create", c_void_p, c_int)(threads)
        if self.address is None:
            raise Error(image.bind("context_error", c_char_p, c_void_p)(None).decode())
        # Workers run the image's code until the context is destroyed, and at exit it is not. An
        # interpreter that ends drops all other references, and would unmap the code under them.
        pythonapi.Py_IncRef(py_object(image))
        #: The thread that it is prepared for.
        self.thread: int | None = None
        self._raised: list[BaseException] = []
        self._watch: Any = None

    def move_to_this_thread(self) -> None:
        """Only the main thread handles signals, so calls on others never wait for the GIL."""
        if self.image.description.can_cancel:
            watch = None
            if get_ident() == threading.main_thread().ident:
                steps = _signal_handlers(self._raised)
                next(steps)
                watch = _WATCH(steps.send)
            set_watch = self.image.bind("context_watch", None, c_void_p, c_void_p, c_void_p)
            self._watch = watch
            set_watch(self.address, watch, None)
        self.thread = get_ident()

    def change(self, name: str, *arguments: Any) -> None:
        """Call one of the interface's functions that change the state."""
        if self.thread != get_ident():
            self.move_to_this_thread()
        function = self.image.bind(name, c_int, c_void_p, *map(type, arguments))
        if status := function(self.address, *arguments):
            raise self.failure(status)

    def failure(self, status: int) -> BaseException:
        """The description has the error's place, and the library's text adds any sizes."""
        if self._raised:
            self.thread = None  # Its watch is used up.
            return self._raised.pop()
        error = self.image.description.error(status)
        text = self.image.bind("context_error", c_char_p, c_void_p)(self.address)
        sizes = _SIZES.search(text.decode(errors="replace"))
        is_added = sizes and not error.message.endswith(sizes[0])
        return Error(error.message + sizes[0], error.location) if sizes and is_added else error


class Contexts:
    """As many contexts as there have been calls at the same time; or, if they hold state, one,
    for which callers take turns."""

    def __init__(self, image: Image, threads: int | None) -> None:
        if threads is not None and not (
            isinstance(threads, int | np.integer) and 0 <= threads <= MAX_THREADS
        ):
            raise Error(f"threads must be from 1 to {MAX_THREADS}, or 0 for all, not {threads!r}")
        self.image = image
        self.threads = int(threads or 0)
        # A signal handler that calls again must get the library's error, and not wait for ever.
        self._turn = threading.RLock() if image.description.has_state else None
        self._all: list[_Context] = []
        self.free_result = image.bind("result_free", None, c_void_p)
        destroy = image.bind("context_destroy", None, c_void_p)
        # At exit, a daemon thread may still be in a call.
        weakref.finalize(self, _destroy_all, destroy, self._all).atexit = False
        #: A caller pops one and appends it again; both are atomic.
        self._idle = [self._create()]
        _alive.add(self)

    def _create(self) -> _Context:
        self._all.append(context := _Context(self.image, self.threads))
        return context

    def run(self, entry: Callable[..., int], arguments: bytes, results: Any) -> None:
        """Written for the time that a small call takes."""
        if self._turn:
            with self._turn:
                if not self._idle:
                    raise Error(_LOST)
                context = self._idle[0]
                if context.thread != get_ident():
                    context.move_to_this_thread()
                if status := entry(context.address, arguments, results):
                    raise context.failure(status)
            return
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._create()
        try:
            if context.thread != get_ident():
                context.move_to_this_thread()
            if status := entry(context.address, arguments, results):
                raise context.failure(status)
        finally:
            self._idle.append(context)

    def reset(self) -> None:
        if self._turn:
            with self._turn:
                self._idle = self._idle or [self._create()]
                self.image.bind("context_reset", None, c_void_p)(self._idle[0].address)

    @contextmanager
    def _holding_state(self, verb: str) -> Iterator[_Context]:
        """The context that has the state. If there is none, any context will do."""
        if not self.image.description.can_branch:
            raise Error(f"this library is too old to {verb} its state: compile it again")
        if not self._turn:
            unused = Contexts(self.image, 1)
            yield unused._idle[0]
            return
        with self._turn:
            if not self._idle:
                raise Error(_LOST)
            yield self._idle[0]

    def copy_to(self, receiver: Contexts) -> None:
        """``receiver`` is new, so no one else has it yet."""
        with self._holding_state("copy") as source:
            receiver._idle[0].change("context_copy", c_void_p(source.address))

    def truncate(self, length: Any) -> None:
        with self._holding_state("truncate") as context:
            context.change("context_truncate", c_int64(checked_length(length)))

    def select(self, rows: Any) -> None:
        with self._holding_state("select rows of") as context:
            chosen = checked_rows(rows)
            context.change("context_select", c_void_p(chosen.ctypes.data), c_int64(len(chosen)))

    def cancel(self) -> None:
        if not self.image.description.can_cancel:
            raise Error("this library is too old to cancel a call: compile it again")
        for context in self._all:
            self.image.bind("context_cancel", None, c_void_p)(context.address)

    def take_counters(self) -> list[int]:
        count = self.image.description.counters
        total = np.zeros(count, np.int64)
        for context in self._all if count else ():
            address = self.image.bind("context_counters", c_void_p, c_void_p)(context.address)
            counters = np.ctypeslib.as_array((c_int64 * count).from_address(address))
            total += counters
            counters[:] = 0
        return list(map(int, total))

    def forget_other_threads(self) -> None:
        """After a fork their calls never end. Their contexts are half changed, and are not even
        safe to destroy."""
        if self._turn:
            if not self._turn.acquire(blocking=False):
                self._idle = []
            self._turn = threading.RLock()
        self._all[:] = self._idle
        for context in self._idle:
            context.thread = None

    def __reduce__(self) -> tuple[object, ...]:
        return Contexts, (self.image, self.threads)


def _destroy_all(destroy: Callable[[int], None], contexts: list[_Context]) -> None:
    for context in contexts:
        destroy(context.address)
        pythonapi.Py_DecRef(py_object(context.image))


def _after_fork() -> None:
    for contexts in _alive:
        contexts.forget_other_threads()


_alive: weakref.WeakSet[Contexts] = weakref.WeakSet()
host.register_at_fork(after_in_child=_after_fork)
