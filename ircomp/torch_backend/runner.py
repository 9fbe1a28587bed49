"""One graph of ATen ops, compiled for each set of weights that it is called with.

Dynamo passes weights as inputs, and shares a graph among all modules of one class.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from ircomp.cache.modules import compiled, image_of
from ircomp.frontends.torch.decompositions import unwrap_effects
from ircomp.frontends.torch.function import Interface, read_graph, traced_inputs
from ircomp.frontends.torch.graph import draws_random_numbers, survey
from ircomp.frontends.torch.sizes import expression
from ircomp.frontends.torch.tensors import array_of, check_plain, tensor_of
from ircomp.garbage import collecting_seldom
from ircomp.ir import Array
from ircomp.runtime.library import Compiled, Image
from ircomp.targets import Options
from ircomp.torch_backend.floats import replace_reshapes
from ircomp.torch_backend.pages import Mappings
from ircomp.torch_backend.views import Views, memory_order
from ircomp.torch_backend.weights import Watch, is_weight

#: A weight that has changed this often is an argument from then on, and is packed in each call.
_MOST_CHANGES = 2


@dataclass(slots=True)
class _Code:
    image: Image
    #: Positions among the inputs, of the arguments and of the weights that may yet change.
    arguments: Sequence[int]
    weights: Mapping[int, Watch]
    changes: Counter[int]
    #: Held for their callbacks, which forget this code when one of its weights is gone.
    watched: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    by_threads: dict[int, Callable[..., Any]] = field(default_factory=dict)

    def changed(self, inputs: Sequence[Any]) -> list[int]:
        mappings = Mappings()
        return [n for n, watch in self.weights.items() if watch.has_changed(inputs[n], mappings)]

    def function(self) -> Callable[..., Any]:
        threads = torch.get_num_threads()
        if threads not in self.by_threads:
            self.by_threads = {threads: Compiled(self.image, threads)["main"]}
        return self.by_threads[threads]


def _orders(traced: Sequence[Any]) -> dict[int, list[int]]:
    return {n: order for n, order in enumerate(map(memory_order, traced)) if order}


class Runner:
    #: Tells PyTorch that the inputs come as one list.
    _boxed_call = True

    def __init__(
        self, module: fx.GraphModule, options: Options, cache: Path | None, frozen: bool
    ) -> None:
        unwrap_effects(module)
        replace_reshapes(module.graph)
        survey(module)
        self.module = module
        self.options = options
        self.cache = cache
        self.frozen = frozen
        self.views = Views(module.graph)
        self.seed = self._add_seed() if draws_random_numbers(module) else None
        self.traced = traced_inputs(module)
        tensors = {n: x for n, x in enumerate(self.traced) if isinstance(x, torch.Tensor)}
        for x in tensors.values():
            check_plain(x)
        dims = {expression(size) for x in tensors.values() for size in x.shape}
        facts = torch._guards.TracingContext.get().fw_metadata
        for n in range(len(facts.tokens)):
            del tensors[n]  # A token for ordering effects, which arrives as None.
        #: All but the numbers that tracing fixed, or that the tensors' sizes tell.
        self.needed = [
            n
            for n, x in enumerate(self.traced)
            if n in tensors or (isinstance(x, torch.types.py_sym_types) and x.node.expr not in dims)
        ]
        self.written = [len(facts.tokens) + n for n in facts.mutated_inp_runtime_indices]
        self.fixed = [
            n
            for n, x in tensors.items()
            if n not in self.written and all(expression(size).is_Integer for size in x.shape)
        ]
        results = [node.meta["val"] for node in self.views.computed]
        self.are_tensors = [isinstance(x, torch.Tensor) for x in results]
        self.argument_orders = _orders(self.traced)
        self.result_orders = _orders(results)
        self.weights: list[int] | None = None
        self.codes: dict[tuple[int, ...], _Code] = {}
        self.locks: dict[int, threading.Lock] = {}

    def _add_seed(self) -> int:
        graph = self.module.graph
        inputs = graph.find_nodes(op="placeholder")
        with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before():
            graph.placeholder("seed").meta["val"] = torch.empty((), dtype=torch.int64)
        return len(inputs)

    def _sets_precision(self, weight: torch.Tensor) -> bool:
        """Only a product with a constant is quantized."""
        is_matrix = isinstance(weight, torch.nn.Parameter) and weight.dim() > 1
        return is_matrix and self.options.precision != "f32"

    def _compiled(self, inputs: Sequence[Any], changes: Counter[int]) -> _Code:
        weights = [
            n
            for n in self.weights or ()
            if changes[n] < _MOST_CHANGES or self._sets_precision(inputs[n])
        ]
        mappings = Mappings()
        watches = {} if self.frozen else {n: Watch(inputs[n], mappings) for n in weights}
        arguments = [n for n in self.needed if n not in weights]
        names = [node.name for node in self.module.graph.find_nodes(op="placeholder")]
        interface = Interface(
            arguments={n: names[n] for n in arguments},
            weights={n: inputs[n] for n in weights},
            results={n: node.name for n, node in enumerate(self.views.computed)},
            argument_orders={n: x for n, x in self.argument_orders.items() if n not in weights},
            result_orders=self.result_orders,
            seed=self.seed,
        )
        module = read_graph(self.module, interface, "<model>", {})
        with collecting_seldom():
            program = compiled(module, self.options, 1, self.cache)
        return _Code(image_of(program), arguments, watches, changes)

    def _code(self, inputs: Sequence[Any]) -> _Code:
        if self.weights is None:
            self.weights = [n for n in self.fixed if is_weight(inputs[n])]
        codes = self.codes
        key = tuple([id(inputs[n]) for n in self.weights])
        code = codes.get(key)
        changed = code.changed(inputs) if code else []
        if code is None or changed:
            changes = code.changes + Counter(changed) if code else Counter[int]()
            codes.pop(key, None)  # It is stale, even if compiling fails.
            code = codes[key] = self._compiled(inputs, changes)
            code.watched += [
                weakref.ref(inputs[n], lambda _: codes.pop(key, None)) for n in self.weights
            ]
        return code

    def _argument(self, position: int, x: Any) -> Array:
        if not isinstance(x, torch.Tensor):
            return np.asarray(x, np.float64 if isinstance(x, float) else np.int64)
        order = self.argument_orders.get(position)
        return array_of(x).transpose(order) if order else array_of(x)

    def _result(self, position: int, x: Array) -> Any:
        if not self.are_tensors[position]:
            return x.item()
        order = self.result_orders.get(position)
        return tensor_of(x.transpose(np.argsort(order)) if order else x)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self.seed is not None:
            inputs = [*inputs, torch.randint(1 << 62, ())]
        # A child that was forked while this was held needs a lock of its own.
        with self.locks.setdefault(os.getpid(), threading.Lock()):
            code = self._code(inputs)
            function = code.function()
        found = function(*[self._argument(n, inputs[n]) for n in code.arguments])
        results = [found] if len(self.are_tensors) == 1 else found or ()
        return self.views.outputs(inputs, [self._result(n, x) for n, x in enumerate(results)])
