"""Cross-attention, whose keys and values are kept once for each source, not for each beam.

They are state that ``project`` stores and ``decode`` only reads. A step's queries are grouped by
source, so all the beams of one source are rows of one product.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ircomp.ir import Array, Function, Module, Size, Type, Value
from ircomp.ops import build
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.ops.rewrite import TensorRewriter

CROSS = "cross."
#: Arguments of ``decode``. Each row has a source. Each source has a list of queries, which are
#: given by row and position, and each query has a place in that list.
SOURCES, QUERY_ROWS, QUERY_POSITIONS, PLACES = (
    f"grouped.{name}" for name in ("sources", "rows", "positions", "places")
)


def grouping(sources: Array, count: int, length: int) -> dict[str, Array]:
    """For rows with those of ``count`` sources. Short lists are filled up with the first query."""
    is_member = sources[:, None] == np.arange(count)
    ranks = is_member.cumsum(0)[is_member] - 1
    places = ranks[:, None] * length + np.arange(length)
    rows, positions = np.zeros((2, count, places.max() + 1), np.int64)
    rows[sources[:, None], places] = np.arange(len(sources))[:, None]
    positions[sources[:, None], places] = np.arange(length)
    return {SOURCES: sources, QUERY_ROWS: rows, QUERY_POSITIONS: positions, PLACES: places}


class GroupedAttention(TorchFunctionMode):  # type: ignore[misc]
    """The model is given keys and values ``by_row``. Where it hands just those to PyTorch's
    attention, that is computed by source instead, and the copies are dead code."""

    def __init__(self, given: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.given = given
        kept = {name: x for name, x in given.items() if name.startswith(CROSS)}
        self.by_row = {name: x.index_select(0, given[SOURCES]) for name, x in kept.items()}
        self._by_source = {id(self.by_row[name]): x for name, x in kept.items()}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention and len(args) == 3:
            query, key, value = args
            is_kept = id(key) in self._by_source and id(value) in self._by_source
            if is_kept and query.dim() == 4 and not kwargs.get("is_causal"):
                return self._attention(query, key, value, **kwargs)
        return function(*args, **kwargs)

    def _grouped(self, x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2)[self.given[QUERY_ROWS], self.given[QUERY_POSITIONS]].transpose(
            1, 2
        )

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> torch.Tensor:
        rows, _, length, _ = query.shape
        if attn_mask is not None:
            whole = attn_mask[(None,) * (4 - attn_mask.dim())].expand(rows, -1, length, -1)
            attn_mask = self._grouped(whole)
        key, value = self._by_source[id(key)], self._by_source[id(value)]
        y = scaled_dot_product_attention(self._grouped(query), key, value, attn_mask, **options)
        return y.transpose(1, 2)[self.given[SOURCES][:, None], self.given[PLACES]].transpose(1, 2)


def _storing(project: Function) -> Function:
    b = TensorRewriter()
    old = project.body

    def body(*args: Value) -> list[Value]:
        for label, value in zip(project.result_labels, b.body(old, args)):
            b.add(GlobalStore(label.name), [value])
        return []

    b.kept.update(old.args)
    return replace(project, body=b.block_of(old.args, body), result_labels=())


def _loading(decode: Function, types: Mapping[str, Type]) -> Function:
    """The keys and values are its last arguments."""
    b = TensorRewriter()
    old = decode.body
    count = len(old.args) - len(types)

    def body(*args: Value) -> list[Value]:
        known: dict[Size, Size] = {n: n for arg in args for n in arg.shape}
        loaded = []
        for label, arg in zip(decode.argument_labels[count:], old.args[count:]):
            value = b.value(GlobalLoad(label.name, types[label.name]))
            extents = zip(arg.shape, value.shape)
            shape = [n if isinstance(n, int) else known.setdefault(n, own) for n, own in extents]
            build.assert_shape(b, value.shape, shape, "the cache is of other sources")
            loaded.append(build.reshape(b, value, shape))
        return b.body(old, [*args, *loaded])

    b.location = decode.location
    b.kept.update(old.args[:count])
    labels = decode.argument_labels[:count]
    return replace(decode, body=b.block_of(old.args[:count], body), argument_labels=labels)


def with_cross_state(module: Module) -> Module:
    """The results of ``project`` become globals, and so do those arguments of ``decode``."""
    functions = {function.name: function for function in module.functions}
    project = functions["project"]
    types = {x.name: value.type for x, value in zip(project.result_labels, project.body.results)}
    functions |= {"project": _storing(project), "decode": _loading(functions["decode"], types)}
    return replace(module, functions=tuple(functions.values()), globals={**module.globals, **types})
