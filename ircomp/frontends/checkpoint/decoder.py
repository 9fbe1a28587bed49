"""The one decoder that all families share."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ircomp import lib
from ircomp.errors import Error
from ircomp.frontends.checkpoint.architecture import Architecture, Experts, Layer, Rotary
from ircomp.frontends.checkpoint.families import folder_architecture
from ircomp.frontends.checkpoint.gguf_architecture import gguf_architecture
from ircomp.frontends.checkpoint.gguf_header import read_header
from ircomp.frontends.checkpoint.hub import local_path
from ircomp.frontends.checkpoint.location import CONFIG
from ircomp.frontends.checkpoint.mixture import mix
from ircomp.frontends.checkpoint.settings import in_file, read_json
from ircomp.frontends.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    Tensors,
    folder_tensors,
    gguf_tensors,
)
from ircomp.frontends.checkpoint.weights import Weights
from ircomp.frontends.models import fix_dims, module_of
from ircomp.ir import DYNAMIC, F32, I64, Function, Label, Module, Requirement, Size, TensorType
from ircomp.ir.core import Value, labelled_arguments
from ircomp.lib import Tensor, Term, activations
from ircomp.lib.folding import FoldingBuilder
from ircomp.lib.heads import causal_attention
from ircomp.ops import build
from ircomp.ops.rewrite import without_dead_ops

_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "silu": activations.silu,
    "relu": activations.relu,
    "squared_relu": lambda x: x.max(0) * x.max(0),
    "gelu": activations.gelu,
    "gelu_by_tanh": activations.gelu_by_tanh,
}


class _Decoder:
    """One call, on ``length`` new tokens after ``past`` cached ones."""

    def __init__(self, model: Architecture, weights: Weights, past: Size, length: Size) -> None:
        self.model = model
        self.weights = weights
        self.b = weights.b
        self.past = past
        self.length = length
        self.angles: dict[Rotary, tuple[Tensor, Tensor]] = {}
        #: The keys and the values of each layer so far, with the new ones.
        self.caches: list[Tensor] = []

    def norm(self, name: str, x: Tensor) -> Tensor:
        self.weights.begin("RMSNorm", name)
        scale = self.weights.vector(f"{name}.weight", x.shape[-1])
        if self.model.norm_offset:
            scale += self.model.norm_offset
        return lib.layer_norm(x, [-1], scale, None, self.model.epsilon, centred=False)[0]

    def linear(self, name: str, x: Tensor, columns: int) -> Tensor:
        self.weights.begin("Linear", name)
        matrix = self.weights.tensors.get(f"{name}.weight", [columns, x.shape[-1]])
        y = self.weights.product(x, matrix)
        has_bias = name.rpartition(".")[2] in self.model.biased
        return y + self.weights.vector(f"{name}.bias", columns) if has_bias else y

    def projections(self, block: str, x: Tensor, joint: str, **parts: int) -> list[Tensor]:
        """Some families store the matrices of the ``parts`` as one."""
        if f"{block}.{joint}.weight" not in self.weights.tensors:
            return [self.linear(f"{block}.{name}", x, columns) for name, columns in parts.items()]
        sizes = list(parts.values())
        return lib.split(self.linear(f"{block}.{joint}", x, sum(sizes)), -1, sizes)

    def speeds(self, rotary: Rotary) -> Tensor:
        def listed(numbers: Sequence[float]) -> Tensor:
            return lib.constant(self.b, np.array(numbers, np.float32), F32)

        def slowed(speed: Term, power: Term) -> Term:
            excess = (end - rotary.threshold).max(0).cast(F32)
            return speed * (1 + excess * (rotary.stretch / rotary.threshold)).math("powf", power)

        speeds = listed(rotary.speeds)
        end = lib.size_term(self.b, self.past + self.length)
        if rotary.long_speeds:
            return lib.apply((end > rotary.threshold).select, listed(rotary.long_speeds), speeds)
        if rotary.stretch:
            return lib.apply(
                slowed, speeds, listed(np.linspace(0, -1, len(rotary.speeds)).tolist())
            )
        return speeds

    def turned(self, x: Tensor, rotary: Rotary) -> Tensor:
        if rotary not in self.angles:
            first = lib.size_term(self.b, self.past)
            positions = lib.generate(self.b, [self.length, 1], lambda i, _: (i + first).cast(F32))
            angles = positions * self.speeds(rotary)
            self.angles[rotary] = (
                lib.apply(lambda angle: angle.math("cos") * rotary.gain, angles),
                lib.apply(lambda angle: angle.math("sin") * rotary.gain, angles),
            )
        return lib.rotate(x, *self.angles[rotary], self.model.interleaves)

    def attention(self, name: str, x: Tensor, layer: Layer, cached: Sequence[Tensor]) -> Tensor:
        model = self.model
        wide, narrow = model.heads * model.depth, model.key_heads * model.depth
        parts = self.projections(name, x, "qkv_proj", q_proj=wide, k_proj=narrow, v_proj=narrow)
        heads = model.heads, model.key_heads, model.key_heads
        query, key, value = map(lib.split_heads, parts, heads)
        if model.normalizes_heads:
            query, key = self.norm(f"{name}.q_norm", query), self.norm(f"{name}.k_norm", key)
        self.weights.begin("Attention", name)
        query, key = self.turned(query, layer.rotary), self.turned(key, layer.rotary)
        key, value = (lib.concatenate(pair, 2) for pair in zip(cached, (key, value)))
        self.caches += key, value
        attended = causal_attention(query, key, value, layer.window, model.attention_scale)
        return self.linear(f"{name}.o_proj", lib.join_heads(attended), model.width)

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return lib.apply(_ACTIVATIONS[self.model.activation], gate) * up

    def feed_forward(self, name: str, x: Tensor) -> Tensor:
        hidden = self.model.hidden
        gate, up = self.projections(name, x, "gate_up_proj", gate_proj=hidden, up_proj=hidden)
        return self.linear(f"{name}.down_proj", self.gated(gate, up), self.model.width)

    def mixture(self, name: str, x: Tensor, experts: Experts) -> Tensor:
        width = self.model.width
        tensors = self.weights.tensors
        total = experts.total
        hidden = experts.hidden

        def expert(number: Size, rows: Tensor) -> Tensor:
            def times(x: Tensor, part: str, columns: int) -> Tensor:
                stack = tensors.stack(f"{name}.experts", part, total, [columns, x.shape[-1]])
                return self.weights.product(x, stack, number)

            if f"{name}.experts.gate_up_proj" in tensors:
                gate, up = lib.chunks(times(rows, "gate_up_proj", 2 * hidden), -1, 2)
            else:
                gate, up = times(rows, "gate_proj", hidden), times(rows, "up_proj", hidden)
            return times(self.gated(gate, up), "down_proj", width)

        tokens = x.reshape([x.shape[0] * x.shape[1], width])
        scores = self.linear(f"{name}.gate", tokens, total)
        self.weights.begin("Experts", f"{name}.experts")
        return mix(tokens, scores, experts, expert).reshape(x.shape)

    def layer(self, name: str, x: Tensor, layer: Layer, cached: Sequence[Tensor]) -> Tensor:
        def last_block(x: Tensor) -> Tensor:
            if layer.experts:
                return self.mixture(f"{name}.mlp", x, layer.experts)
            return self.feed_forward(f"{name}.mlp", x)

        y = self.norm(f"{name}.input_layernorm", x)
        y = self.attention(f"{name}.self_attn", y, layer, cached)
        if not self.model.normalizes_results:
            x += y
            return x + last_block(self.norm(f"{name}.post_attention_layernorm", x))
        x += self.norm(f"{name}.post_attention_layernorm", y)
        y = last_block(self.norm(f"{name}.pre_feedforward_layernorm", x))
        return x + self.norm(f"{name}.post_feedforward_layernorm", y)

    def logits(self, tokens: Tensor, cached: Sequence[Tensor]) -> Tensor:
        """The logits of the last position."""
        model = self.model
        weights = self.weights
        tensors = self.weights.tensors
        weights.begin("Embedding", "embed_tokens")
        for extent in tokens.shape:
            build.check(self.b, Requirement.at_most(1, extent, "there are no tokens"))
        last = model.vocabulary - 1
        tokens = lib.checked_between(tokens, 0, last, f"a token must be from 0 to {last}")
        x = weights.rows(tensors.get(EMBEDDING, [model.vocabulary, model.width]), tokens)
        x = x * model.embedding_scale if model.embedding_scale != 1 else x
        for number, layer in enumerate(model.layers):
            x = self.layer(f"layers.{number}", x, layer, cached[2 * number : 2 * number + 2])
        x = self.norm("norm", x.slice(1, self.length - 1, 1))
        weights.begin("Linear", "lm_head")
        head = EMBEDDING if model.ties_head and HEAD not in tensors else HEAD
        logits = weights.product(x, tensors.get(head, [model.vocabulary, model.width]))
        cap = model.logit_cap
        return lib.apply(lambda y: (y / cap).math("tanh") * cap, logits) if cap else logits


def _main(model: Architecture, tensors: Tensors, source: str, dims: Mapping[str, int]) -> Function:
    (given,) = fix_dims([["batch", "length"]], dims)
    caches = [f"{n}.{part}" for n in range(len(model.layers)) for part in ("key", "value")]
    shapes = {"input_ids": given}
    shapes |= {f"past.{name}": [given[0], model.key_heads, "past", model.depth] for name in caches}
    types = []
    labels = []
    for name, shape in shapes.items():
        extents = tuple(n if isinstance(n, int) else DYNAMIC for n in shape)
        types.append(TensorType(extents, I64 if name == "input_ids" else F32))
        names = tuple("" if isinstance(n, int) else n for n in shape)
        labels.append(Label(name, False, names if any(names) else ()))
    b = FoldingBuilder()
    b.location = in_file(source)

    def body(*args: Value) -> list[Value]:
        tokens, *cached = (Tensor(b, arg) for arg in args)
        decoder = _Decoder(model, Weights(b, tensors, source), cached[0].shape[2], tokens.shape[1])
        return [x.value for x in (decoder.logits(tokens, cached), *decoder.caches)]

    block = without_dead_ops(b.block_of(labelled_arguments(types, labels), body))
    tensors.refuse_unread()
    results = (Label("logits"), *(Label(f"present.{name}") for name in caches))
    return Function("main", block, True, b.location, False, tuple(labels), results)


def _metadata(values: Mapping[str, object]) -> dict[str, str]:
    """The settings that are single values."""
    single = {key: x for key, x in values.items() if isinstance(x, str | int | float)}
    return {key: x if isinstance(x, str) else json.dumps(x) for key, x in single.items()}


def read_decoder(source: str | os.PathLike[str], dims: Mapping[str, int]) -> Module:
    if (path := local_path(source)).is_dir():
        model = folder_architecture(path)
        tensors = folder_tensors(path, model)
        values = read_json(path / CONFIG)
    else:
        header = read_header(path)
        model = gguf_architecture(path, header)
        tensors = gguf_tensors(path, header, model)
        values = header.values
    try:
        module = module_of(_main(model, tensors, os.fspath(source), dims))
    except Error as error:
        raise error.at(in_file(source)) from None
    return replace(module, metadata=_metadata(values))
