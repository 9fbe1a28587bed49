"""A model as one module of up to three functions, which take and give only tensors.

``encode`` is the encoder. ``project`` gives the keys and values that cross-attention takes from
its output. ``decode`` is ``forward``, with the keys and values of self-attention as its state.
"""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from transformers import PreTrainedModel
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ircomp.errors import Unsupported
from ircomp.frontends.torch.exports import Export, export_of
from ircomp.frontends.torch.files import reason_of
from ircomp.frontends.torch.program import read_program
from ircomp.ir import Module
from ircomp.passes.join import join
from ircomp.passes.state_pairs import with_state
from ircomp.transformers.cross import CROSS, GroupedAttention, grouping, with_cross_state

Tensors = dict[str, torch.Tensor]

#: Sizes to trace with. PyTorch would take a size of 1 to be fixed.
ROWS = 2
SOURCE_LENGTH = 7
_PAST = 3
_LENGTH = 4
_KEPT = 2
#: Prefixes of arguments: a layer's keys and values, and the fields of the encoder's output.
PAST, PRESENT, ENCODED = "past.", "present.", "encoded."
#: The mask comes in two pieces. PyTorch would take the length of the whole to be at least 4.
PAST_MASK = "mask.past"


@dataclass(frozen=True, slots=True)
class Names:
    """What ``forward`` calls the arguments of a step. It lacks those that are None."""

    tokens: str
    mask: str | None
    positions: str | None
    kept: str | None
    cache: str
    source_mask: str | None

    @staticmethod
    def of(model: PreTrainedModel) -> Names:
        taken = inspect.signature(model.forward).parameters
        has_encoder = model.config.is_encoder_decoder
        prefix = "decoder_" if has_encoder else ""

        def optional(name: str) -> str | None:
            return name if name in taken else None

        cache = optional("cache") or optional("past_key_values")
        if cache is None or f"{prefix}input_ids" not in taken:
            raise Unsupported(f"{type(model).__name__} does not take tokens and a cache")
        return Names(
            f"{prefix}input_ids",
            optional(f"{prefix}attention_mask"),
            optional(f"{prefix}position_ids"),
            optional("logits_to_keep"),
            cache,
            optional("attention_mask") if has_encoder else None,
        )


@dataclass(frozen=True, slots=True)
class Traced:
    """What tracing has found out about a model."""

    layers: int
    #: The classes of the outputs of ``forward`` and of the encoder.
    output: type
    encoder_output: type
    #: Whether ``forward``, if it is given no positions, counts on from the cache's length.
    counts_positions: bool


class _Function(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self, model: PreTrainedModel, run: Callable[[Tensors], Tensors], names: list[str]
    ) -> None:
        super().__init__()
        self.model = model
        self.run = run
        self.names = names

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        return self.run(dict(zip(self.names, tensors)))


@contextmanager
def _quietly() -> Iterator[None]:
    """Tracing logs its failures at length, and then raises them."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logging.disable(before)


class _Graph:
    """A function of tensors by name, exported. The dims that it can leave dynamic are so."""

    def __init__(
        self, model: PreTrainedModel, run: Callable[[Tensors], Tensors], given: Tensors
    ) -> None:
        self.name = type(model).__name__
        self.inputs = list(given)
        function = _Function(model, run, self.inputs)
        dims = [dict.fromkeys(_dynamic_axes(name, x), Dim.AUTO) for name, x in given.items()]
        examples = tuple(x.clone(memory_format=torch.contiguous_format) for x in given.values())
        try:
            self.program: ExportedProgram = torch.export.export(
                function, examples, dynamic_shapes=(tuple(dims),), strict=False
            )
        except Exception as error:  # PyTorch has many kinds.
            raise Unsupported(f"PyTorch cannot export {self.name}: {reason_of(error)}") from error
        self.program.graph.eliminate_dead_code()
        self.program.graph_module.recompile()

    def __call__(self, given: Tensors) -> Tensors:
        """In PyTorch, and without the checks of sizes."""
        held = self.program.state_dict | self.program.constants
        specs = self.program.graph_signature.input_specs
        weights = [held[spec.target] for spec in specs if spec.target]
        outputs = self.program.graph_module(*weights, *(given[name] for name in self.inputs))
        return dict(zip(export_of(self.program).outputs, outputs))

    def read(self) -> Module:
        found = export_of(self.program)
        guards = list(map(self._with_names, found.guards))
        export = Export(self.program, self.inputs, found.outputs, guards, found.examples)
        return read_program(export, f"<{self.name}>", {})

    def _with_names(self, guard: str) -> str:
        for number, name in enumerate(self.inputs):
            guard = guard.replace(f"L['tensors'][{number}]", f"L[{name!r}]")
        return guard


def _dynamic_axes(name: str, x: torch.Tensor) -> list[int]:
    if name.startswith((PAST, CROSS)):
        return [0, x.dim() - 2]
    has_width = name.startswith(ENCODED) and x.is_floating_point()
    return list(range(x.dim() - has_width))


class _TracedLayer(DynamicLayer):  # type: ignore[misc]
    """It does not branch on being empty. It keeps all positions, so a window is only a mask."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()
        self.keys = keys
        self.values = values
        self.is_initialized = True

    def get_seq_length(self) -> Any:
        return self.keys.shape[-2]


def _contents(cache: Any, prefix: str) -> Tensors:
    return {
        f"{prefix}{number}.{part}": getattr(layer, part)
        for number, layer in enumerate(cache.layers)
        for part in ("keys", "values")
        if layer.is_initialized
    }


def _cache_of(given: Tensors, prefix: str, count: int) -> DynamicCache:
    cache = DynamicCache()
    for number in range(count):
        keys, values = (given.get(f"{prefix}{number}.{part}") for part in ("keys", "values"))
        is_used = keys is not None and values is not None
        cache.layers.append(_TracedLayer(keys, values) if is_used else DynamicLayer())
    return cache


def tensors_in(output: Mapping[str, Any], prefix: str = "") -> Tensors:
    return {prefix + name: x for name, x in output.items() if isinstance(x, torch.Tensor)}


class _Tracer:
    def __init__(self, model: PreTrainedModel, source: Tensors) -> None:
        self.model = model
        self.names = Names.of(model)
        self.name = type(model).__name__
        self.source = source
        self.encoded = {}
        self.encoder_output = type(None)
        if source:
            output = model.get_encoder().forward(**source, return_dict=True)
            self.encoded = tensors_in(output, ENCODED)
            self.encoder_output = type(output)
        self.prompt = self.run(self.step(0, _PAST), None)
        self.own, self.cross = self._parts(self.prompt.get(self.names.cache))
        self.layers = len(self.own.layers)

    def _parts(self, cache: Any) -> tuple[Any, Any]:
        """The caches of self-attention and of cross-attention."""
        parts = [cache, DynamicCache()]
        if type(cache) is EncoderDecoderCache and self.source:
            parts = [cache.self_attention_cache, cache.cross_attention_cache]
        kinds = [type(x) for part in parts for x in (part, *getattr(part, "layers", ()))]
        for kind in kinds:
            if kind not in (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer):
                raise Unsupported(
                    f"{self.name} keeps its past in a {kind.__name__}, "
                    "and only keys and values that grow are supported"
                )
        return parts[0], parts[1]

    def step(self, past: int, length: int) -> Tensors:
        """Arguments for ``decode``, but for the caches. The first row starts with padding."""
        names = self.names
        places = torch.arange(past + length).repeat(ROWS, 1)
        mask = torch.ones_like(places)
        mask[0, 0] = 0
        given = {
            names.tokens: places[:, past:] + torch.arange(ROWS)[:, None],
            names.mask: mask[:, past:],
            names.mask and PAST_MASK: mask[:, :past],
            names.positions: places[:, past:],
            names.kept: torch.arange(max(length - _KEPT, 0), length),
            names.source_mask: self.source.get("attention_mask"),
        }
        if self.source:
            groups = grouping(np.arange(ROWS), ROWS, length)
            given.update((name, torch.from_numpy(x)) for name, x in groups.items())
            given.update(self.encoded.items())
        return {name: x for name, x in given.items() if name and x is not None}

    def run(self, given: Tensors, cache: Any) -> Any:
        arguments: dict[str, Any] = {name: x for name, x in given.items() if "." not in name}
        if self.names.mask in given:
            arguments[self.names.mask] = torch.cat([given[PAST_MASK], given[self.names.mask]], 1)
        if self.source:
            fields = {name.removeprefix(ENCODED): given[name] for name in self.encoded}
            arguments["encoder_outputs"] = self.encoder_output(**fields)
        arguments[self.names.cache] = cache
        return self.model.forward(**arguments, use_cache=True, return_dict=True)

    def encode(self, given: Tensors) -> Tensors:
        return tensors_in(self.model.get_encoder().forward(**given, return_dict=True))

    def project(self, given: Tensors) -> Tensors:
        """The rest of the step is dead code. The arguments have a first dim of 1, so that the
        sources are no batch that ``select`` would change."""
        given = {name: x[0] for name, x in given.items()}
        tokens = torch.zeros(next(iter(given.values())).shape[0], 1, dtype=torch.int64)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self.run(given | {self.names.tokens: tokens}, cache)
        return _contents(cache.cross_attention_cache, CROSS)

    def decode(self, given: Tensors) -> Tensors:
        cache = own = _cache_of(given, PAST, self.layers)
        with GroupedAttention(given) as grouped:
            if self.source:
                cross = _cache_of(grouped.by_row, CROSS, len(self.cross.layers))
                cache = EncoderDecoderCache(own, cross)
            logits = self.run(given, cache).logits
        return {"logits": logits} | _contents(own, PRESENT)

    def caches(self, length: int) -> Tensors:
        """Arguments for ``decode``, with zeros as the past."""
        past = {
            name: x.new_zeros(*x.shape[:-2], length, x.shape[-1])
            for name, x in _contents(self.own, PAST).items()
        }
        return past | _contents(self.cross, CROSS)

    def check(self, decode: _Graph) -> None:
        """A trace follows one branch wherever the model asks whether its cache is empty, or whether
        there is only one token. It has to be right for those cases too."""
        given = self.caches(0)
        token = self.step(_PAST, 1)
        first = decode(self.step(0, _PAST) | given)
        given |= {name.replace(PRESENT, PAST): x for name, x in first.items() if name != "logits"}
        expected = self.run(token, self.prompt[self.names.cache])
        cases = {"a prompt": (first, self.prompt), "one token": (decode(token | given), expected)}
        for case, (found, wanted) in cases.items():
            if not _agree(found["logits"], wanted.logits):
                raise Unsupported(f"{self.name} computes {case} in a way that a trace misses")

    def counts_positions(self) -> bool:
        given = {name: x for name, x in self.step(0, _PAST).items() if name != self.names.positions}
        return not self.names.positions or _agree(self.run(given, None).logits, self.prompt.logits)


def _agree(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    """In the logits of the last position, up to rounding."""
    found, wanted = found[:, -1], wanted[:, -1]
    tolerance = torch.finfo(wanted.dtype).eps ** 0.5 * float(wanted.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.allclose(found, wanted, rtol=0, atol=tolerance))


def trace(model: PreTrainedModel, source: Tensors) -> tuple[Module, Traced]:
    """``source`` is arguments for the encoder, if there is one, with ``ROWS`` rows."""
    with _quietly():
        tracer = _Tracer(model, source)
        modules = {}
        decode = _Graph(model, tracer.decode, tracer.step(_PAST, _LENGTH) | tracer.caches(_PAST))
        tracer.check(decode)
        if source:
            modules["encode"] = _Graph(model, tracer.encode, source).read()
            modules["project"] = _Graph(
                model, tracer.project, {name: x[None] for name, x in tracer.encoded.items()}
            ).read()
        modules["decode"] = with_state(decode.read(), {f"{PAST}*": f"{PRESENT}*"})
        output = type(tracer.prompt)
        counts = tracer.counts_positions()
    module = with_cross_state(join(modules)) if source else join(modules)
    return module, Traced(tracer.layers, output, tracer.encoder_output, counts)
