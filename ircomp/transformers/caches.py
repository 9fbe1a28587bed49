"""A context of the compiled program, as the layers of one of transformers' caches.

A ``Cache`` hands each request on to all its layers. The first carries it out on the context.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from ircomp.errors import Error
from ircomp.ir import Array
from ircomp.ops.builder import require
from ircomp.runtime.signature import Program


class ContextPool:
    """A context that is used again has its threads and its memory already."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._idle = [program.context()]

    def take(self) -> Program:
        try:
            context = self._idle.pop()
        except IndexError:
            return self.program.context()
        context.reset()
        return context

    def give_back(self, context: Program) -> None:
        """Only the last is kept, since each holds as much memory as its longest text needed."""
        self._idle = [context]

    @contextmanager
    def lent(self) -> Iterator[Program]:
        context = self.take()
        try:
            yield context
        finally:
            self.give_back(context)


class Texts:
    """A batch of texts, whose keys and values are the context's state."""

    def __init__(self, pool: ContextPool, context: Program | None = None) -> None:
        self.pool = pool
        self.context = context or pool.take()
        self.rows = self.length = 0
        #: The encoder's output for each row, as arguments of ``decode``.
        self.encoded: Mapping[str, Array] = {}
        #: For each row, which of the state's sources it has; and how many of those there are.
        self.sources: Array = np.arange(0)
        self.source_count = 0
        weakref.finalize(self, pool.give_back, self.context)

    def truncate(self, length: int) -> None:
        self.context.truncate(length)
        self.length = length

    def select(self, rows: Array) -> None:
        if not self.length:
            return
        self.context.select(rows)
        self.rows = len(rows)
        if self.encoded and not np.array_equal(self.sources[rows], self.sources):
            self.encoded = {name: x[rows] for name, x in self.encoded.items()}
            self.sources = self.sources[rows]

    def reset(self) -> None:
        self.context.reset()
        self.rows = self.length = 0
        self.encoded = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Texts:
        branch = Texts(self.pool, self.context.copy())
        branch.rows = self.rows
        branch.length = self.length
        branch.encoded = self.encoded
        branch.sources = self.sources
        branch.source_count = self.source_count
        return branch


class _Layer(DynamicLayer):  # type: ignore[misc]
    """Its keys and values lie packed in the state. Code that takes a cache apart finds tensors of
    no positions, from which it makes an empty cache."""

    def __init__(self, texts: Texts) -> None:
        self.texts = texts
        self.is_initialized = True

    @property
    def keys(self) -> torch.Tensor:
        return torch.empty(self.texts.rows, 1, 0, 1)

    values = keys

    def update(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise Error("the cache of a compiled model cannot serve another model")

    def get_seq_length(self) -> int:
        return self.texts.length

    def _leave_to_first_layer(self, *_args: Any) -> None:
        pass

    reset = crop = reorder_cache = _leave_to_first_layer
    batch_repeat_interleave = batch_select_indices = _leave_to_first_layer


class _FirstLayer(_Layer):
    def reset(self) -> None:
        self.texts.reset()

    def crop(self, length: int) -> None:
        """A number that is not positive counts from the end."""
        old = self.texts.length
        self.texts.truncate(min(int(length), old) if length > 0 else max(old + int(length), 0))

    def batch_select_indices(self, indices: Any) -> None:
        self.texts.select(np.arange(self.texts.rows)[np.asarray(indices)])

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.texts.select(np.arange(self.texts.rows).repeat(repeats))


def texts_in(cache: Any, pool: ContextPool, layers: int) -> Texts:
    """Those that ``cache`` holds. An empty cache of transformers' is taken over."""
    require(isinstance(cache, Cache), f"a {type(cache).__name__} cannot be the cache")
    has_sources = isinstance(cache, EncoderDecoderCache)
    own = cache.self_attention_cache if has_sources else cache
    if own.layers and isinstance(first := own.layers[0], _FirstLayer):
        require(first.texts.pool is pool, "the cache is that of another compiled model")
        return first.texts
    require(not cache.get_seq_length(), "the cache was filled by a model that is not compiled")
    texts = Texts(pool)
    own.layers = [_FirstLayer(texts), *(_Layer(texts) for _ in range(layers - 1))]
    if has_sources:
        cache.cross_attention_cache.layers = [_Layer(texts) for _ in range(layers)]
    return texts
