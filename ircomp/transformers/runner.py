"""What stands in for a model's ``forward`` and for its encoder's: calls of the compiled program."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from ircomp.cache.modules import compiled
from ircomp.errors import Error, Unsupported
from ircomp.frontends.torch.tensors import array_of, tensor_of
from ircomp.garbage import collecting_seldom
from ircomp.ir import Array
from ircomp.ops.builder import require
from ircomp.runtime.signature import Program
from ircomp.targets import Options
from ircomp.transformers.caches import ContextPool, Texts, texts_in
from ircomp.transformers.cross import grouping
from ircomp.transformers.tracing import (
    ENCODED,
    PAST_MASK,
    ROWS,
    SOURCE_LENGTH,
    Names,
    trace,
)

_MASK = "attention_mask"


def _refuse_others(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if value is not None and value is not False:
            raise Unsupported(f"a compiled model does not take {name}")


def _integers(x: torch.Tensor) -> Array:
    return np.ascontiguousarray(x.numpy(), np.int64)


def _call(context: Program, name: str, arguments: Mapping[str, Array]) -> dict[str, Array]:
    signature = context.signatures[name]
    results = context[name](*(arguments[port.name] for port in signature.arguments))
    names = [port.name for port in signature.results]
    return dict(zip(names, [results] if len(names) == 1 else results or ()))


def _runs(arrays: list[Array]) -> Array:
    """For each row, the number of its run of equal rows. Beams have their source in common."""
    rows = range(1, len(arrays[0]))
    starts = [any(not np.array_equal(x[row], x[row - 1]) for x in arrays) for row in rows]
    return np.cumsum([0, *starts])


class Runner:
    """An encoder that does not take tokens is compiled, with all the rest, when its first input
    shows the shape of those."""

    def __init__(
        self,
        model: PreTrainedModel,
        options: Options,
        threads: int | None,
        folder: str | os.PathLike[str] | None,
    ) -> None:
        self.options = options
        self.threads = threads
        self.folder = folder
        self.names = Names.of(model)
        self.has_encoder = model.config.is_encoder_decoder
        self.source_name = model.get_encoder().main_input_name if self.has_encoder else ""
        self.uses_cache = getattr(model.config, "use_cache", True)
        #: By the length of an encoder's output, that of its input. Audio shrinks on its way.
        self.source_lengths: dict[int, int] = {}
        self._uncompiled: PreTrainedModel | None = model
        self._compiling = threading.Lock()
        if not self.has_encoder:
            self._compile({})
        elif self.source_name == "input_ids":
            tokens = torch.arange(SOURCE_LENGTH).repeat(ROWS, 1)
            self._compile({self.source_name: tokens, _MASK: torch.ones_like(tokens)})

    def _compile(self, source: Mapping[str, torch.Tensor]) -> None:
        with self._compiling, collecting_seldom():
            if self._uncompiled is not None:
                examples = {name: torch.cat([x[:1]] * ROWS) for name, x in source.items()}
                module, self.traced = trace(self._uncompiled, examples)
                self.pool = ContextPool(compiled(module, self.options, self.threads, self.folder))
                self._uncompiled = None

    def encode(self, return_dict: bool | None = True, **given: Any) -> Any:
        x = given.pop(self.source_name, None)
        mask = given.pop(_MASK, None)
        _refuse_others(given)
        require(isinstance(x, torch.Tensor), f"the encoder needs {self.source_name} as a tensor")
        source = {self.source_name: x if x.is_floating_point() else x.long()}
        if self.names.source_mask:
            source[_MASK] = (x.new_ones(x.shape[:2]) if mask is None else mask).long()
        self._compile(source)
        with self.pool.lent() as context:
            fields = _call(context, "encode", {name: array_of(y) for name, y in source.items()})
        output = self.traced.encoder_output(**{name: tensor_of(y) for name, y in fields.items()})
        self.source_lengths[output[0].shape[1]] = x.shape[1]
        return output.to_tuple() if return_dict is False else output

    def _take_sources(self, texts: Texts, output: Any) -> None:
        fields = output if isinstance(output, Mapping) else {"last_hidden_state": output[0]}
        encoded = {
            ENCODED + name: array_of(x) for name, x in fields.items() if isinstance(x, torch.Tensor)
        }
        sources = _runs(list(encoded.values()))
        _, firsts = np.unique(sources, return_index=True)
        _call(texts.context, "project", {name: x[None, firsts] for name, x in encoded.items()})
        texts.encoded = encoded
        texts.sources = sources
        texts.source_count = len(firsts)

    def _whole_source_mask(self, texts: Texts) -> Array:
        rows, length = next(iter(texts.encoded.values())).shape[:2]
        if self.source_name != "input_ids":
            require(length in self.source_lengths, f"these encoder_outputs need an {_MASK}")
            length = self.source_lengths[length]
        return np.ones((rows, length), np.int64)

    def _step(self, texts: Texts, given: dict[str, Any]) -> dict[str, Array]:
        """The arguments of ``decode``. They are taken out of ``given``."""
        names = self.names
        tokens = given.pop(self.names.tokens)
        rows, length = tokens.shape
        total = texts.length + length
        arguments = {names.tokens: _integers(tokens), **texts.encoded}
        if names.mask:
            mask = given.pop(names.mask, None)
            mask = np.ones((rows, total), np.int64) if mask is None else _integers(mask)
            require(mask.shape == (rows, total), f"{names.mask} must be of shape {rows, total}")
            arguments[PAST_MASK], arguments[names.mask] = np.split(mask, [texts.length], 1)
        if names.positions:
            positions = given.pop(names.positions, None)
            if positions is None:
                require(self.traced.counts_positions, f"this model needs {names.positions}")
                positions = torch.arange(texts.length, total)
            arguments[names.positions] = _integers(positions.expand(rows, -1))
        if names.kept:
            kept = given.pop(names.kept, None)
            kept = slice(-(kept or 0), None) if not isinstance(kept, torch.Tensor) else kept.numpy()
            arguments[names.kept] = np.arange(length)[kept]
        if self.has_encoder:
            require(rows == len(texts.sources), f"there are {len(texts.sources)} rows of sources")
            arguments |= grouping(texts.sources, texts.source_count, length)
            mask = given.pop(_MASK, None)
            arguments[_MASK] = self._whole_source_mask(texts) if mask is None else _integers(mask)
        return arguments

    def forward(
        self, use_cache: bool | None = None, return_dict: bool | None = True, **given: Any
    ) -> Any:
        caches = [given.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((x for x in caches if x is not None), None)
        tokens = given.get(self.names.tokens)
        if (
            not (isinstance(tokens, torch.Tensor) and tokens.dim() == 2)
            or tokens.is_floating_point()
        ):
            _refuse_others({name: x for name, x in given.items() if name.endswith("embeds")})
            raise Error(f"a compiled model needs {self.names.tokens}, as integers of rank 2")
        source = given.pop(self.source_name, None)
        encoded = given.pop("encoder_outputs", None)
        if self.has_encoder and encoded is None:
            encoded = self.encode(**{self.source_name: source, _MASK: given.get(_MASK)})
        require(self._uncompiled is None, f"the first call needs {self.source_name}")
        if cache is None:
            cache = DynamicCache()
            cache = EncoderDecoderCache(cache, DynamicCache()) if self.has_encoder else cache
        texts = texts_in(cache, self.pool, self.traced.layers)
        if self.has_encoder and not texts.length:
            self._take_sources(texts, encoded)
        arguments = self._step(texts, given)
        _refuse_others(given)
        fields = {"logits": tensor_of(_call(texts.context, "decode", arguments)["logits"])}
        texts.rows = len(tokens)
        texts.length = texts.length + tokens.shape[1]
        if self.uses_cache if use_cache is None else use_cache:
            fields[self.names.cache] = cache
        output = self.traced.output(**fields)
        return output.to_tuple() if return_dict is False else output
