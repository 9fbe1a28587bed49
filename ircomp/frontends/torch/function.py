"""A graph as a module: which of its inputs are arguments, constants and state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ircomp import lib
from ircomp.errors import Error, Location
from ircomp.frontends.models import fix_dims, module_of
from ircomp.frontends.torch import tensors
from ircomp.frontends.torch.graph import GraphReader, survey
from ircomp.frontends.torch.numbers import is_float, term
from ircomp.frontends.torch.read_strided import address_whole_tensors
from ircomp.frontends.torch.sizes import check_bounds, check_guard, expression
from ircomp.ir import DYNAMIC, F64, I1, I64, Function, Label, Module, TensorType, Value
from ircomp.ir.core import INITIALIZER, labelled_arguments
from ircomp.lib import Tensor, Term, random
from ircomp.ops.builder import require
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.ops.rewrite import without_dead_ops


@dataclass(frozen=True, slots=True)
class Interface:
    """Inputs and outputs go by their positions in the graph. An input that is none of these is a
    number that tracing fixed, or that the arguments' sizes tell."""

    arguments: Mapping[int, str]
    weights: Mapping[int, torch.Tensor]
    results: Mapping[int, str]
    #: By name: a weight, which is only the first value, and the output that is the next.
    state: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: The order of axes that an argument or a result is passed in, where it is not its own.
    argument_orders: Mapping[int, Sequence[int]] = field(default_factory=dict)
    result_orders: Mapping[int, Sequence[int]] = field(default_factory=dict)
    #: The argument that random numbers start from. Without one, each call goes on from the last.
    seed: int | None = None
    #: Names and bounds by PyTorch's expressions, and further conditions as Python's text.
    dim_names: Mapping[Any, str] = field(default_factory=dict)
    bounds: Mapping[Any, Any] = field(default_factory=dict)
    guards: Sequence[str] = ()


def traced_inputs(module: fx.GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]


class _Main:
    def __init__(self, module: fx.GraphModule, interface: Interface, file: str) -> None:
        self.module = module
        self.interface = interface
        self.traced = traced_inputs(module)
        self.reader = GraphReader(file)
        self.names = dict(interface.dim_names)
        self.b, self.symbols = self.reader.b, self.reader.symbols
        self.b.location = Location(file, 0, 0)
        self.result_labels: list[Label] = []

    def _dims(self, position: int, name: str) -> list[int | str]:
        """A dim without a name is called after the first input that has it, as in ``x:0``."""
        sizes = map(expression, getattr(self.traced[position], "shape", ()))
        dims: list[int | str] = [
            int(size) if size.is_Integer else self.names.setdefault(size, f"{name}:{axis}")
            for axis, size in enumerate(sizes)
        ]
        return [dims[n] for n in self.interface.argument_orders.get(position, range(len(dims)))]

    def arguments(self, fixed: Mapping[str, int]) -> tuple[list[Value], list[Label]]:
        given = self.interface.arguments.items()
        types = []
        labels = []
        for (position, name), shape in zip(given, fix_dims([self._dims(*x) for x in given], fixed)):
            x = self.traced[position]
            element = F64 if isinstance(x, torch.SymFloat) else I64
            unsigned = False
            if isinstance(x, torch.Tensor):
                tensors.check_plain(x)
                element, unsigned = tensors.element_type(x.dtype)
            extents = tuple(n if isinstance(n, int) else DYNAMIC for n in shape)
            types.append(TensorType(extents, element))
            dims = tuple("" if isinstance(n, int) else n for n in shape)
            labels.append(Label(name, unsigned, dims if any(dims) else ()))
        return labelled_arguments(types, labels), labels

    def _checked(self, given: Mapping[int, Tensor]) -> dict[int, Any]:
        """The arguments as the graph takes them, with what it assumes of their sizes asserted."""
        b, symbols, interface = self.b, self.symbols, self.interface
        dims = [
            (expression(theirs), own)
            for position, x in given.items()
            for theirs, own in zip(getattr(self.traced[position], "shape", ()), x.shape)
        ]
        for theirs, own in sorted(dims, key=lambda pair: not pair[0].is_Symbol):
            symbols.solve(theirs, own)
        for theirs, own in dict(dims).items():
            if theirs in interface.bounds:
                check_bounds(b, f"dim {self.names[theirs]!r}", own, interface.bounds[theirs], True)
        inputs: dict[int, Any] = {}
        for position, x in given.items():
            traced, name = self.traced[position], interface.arguments[position]
            if isinstance(traced, torch.Tensor):
                inputs[position] = symbols.pinned(
                    x, traced.shape, f"the sizes of {name} do not fit"
                )
            elif isinstance(traced, torch.SymFloat):
                inputs[position] = x.at()
            else:
                inputs[position] = size = lib.size_of(x.at())
                symbols.solve(expression(traced), size)
                if bounds := interface.bounds.get(expression(traced)):
                    check_bounds(b, name, size, bounds, False)
        named = {name: inputs[position] for position, name in interface.arguments.items()}
        for guard in interface.guards:
            check_guard(b, guard, named)
        return inputs

    def _as_tensor(self, x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x
        is_condition = isinstance(x, bool) or (isinstance(x, Term) and x.type is I1)
        element = F64 if is_float(x) else I1 if is_condition else I64
        return lib.from_scalars([term(self.b, x, element)], [], element)

    def body(self, arguments: Sequence[Tensor]) -> Iterator[Value]:
        b, interface = self.b, self.interface
        given = dict(zip(interface.arguments, arguments))
        for position, order in interface.argument_orders.items():
            given[position] = given[position].transpose(list(map(order.index, range(len(order)))))
        if interface.seed is not None:
            b.add(GlobalStore(random.COUNTER), [given[interface.seed].at().value])
        inputs = self._checked(given)
        inputs |= {position: tensors.constant(b, x) for position, x in interface.weights.items()}
        for name, (position, _) in interface.state.items():
            first = inputs[position]
            inputs[position] = first.like(b.value(GlobalLoad(name, first.value.type)))
        for position, x in enumerate(self.traced):
            if position not in inputs:
                is_size = isinstance(x, torch.SymInt)
                inputs[position] = self.symbols.size(expression(x)) if is_size else x
        outputs = self.reader.graph(self.module, *(inputs[n] for n in range(len(inputs))))
        for name, (position, output) in interface.state.items():
            old = inputs[position]  # What was copied into it may have had another shape or type.
            b.add(
                GlobalStore(name), [outputs[output].to(old.element).broadcast_to(old.shape).value]
            )
        for position, name in interface.results.items():
            x = self._as_tensor(outputs[position])
            self.result_labels.append(Label(name, x.unsigned))
            yield x.transpose(interface.result_orders.get(position, range(x.rank))).value

    def initialize(self) -> list[Value]:
        for name, (position, _) in self.interface.state.items():
            first = tensors.constant(self.b, self.interface.weights[position])
            if first.data is not None and any(first.data.tobytes()):  # Globals start as zeros.
                self.b.add(GlobalStore(name), [first.value])
        return []


def read_graph(
    module: fx.GraphModule, interface: Interface, file: str, dims: Mapping[str, int]
) -> Module:
    """``file`` stands for the model in messages."""
    try:
        survey(module)
        address_whole_tensors(module)
        main = _Main(module, interface, file)
        b = main.b
        args, labels = main.arguments(dims)
        require(len({x.name for x in labels}) == len(labels), "two inputs have the same name")
        arguments = [Tensor(b, arg, label.unsigned) for arg, label in zip(args, labels)]
        body = without_dead_ops(b.block_of(args, lambda *_: list(main.body(arguments))))
        labelled = tuple(labels), tuple(main.result_labels)
        result = module_of(Function("main", body, True, b.location, False, *labelled))
        start = without_dead_ops(b.block([], main.initialize))
    except Error as error:
        raise error.at(Location(file, 0, 0)) from None
    initializers = [Function(INITIALIZER, start, False, b.location, True)] if start.ops else []
    return replace(result, functions=(*initializers, *result.functions))
