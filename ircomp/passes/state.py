"""Turn globals into plain values, through calls, loops and branches. A function then loads its
state once, at its start, and stores it once, at its end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ircomp.errors import Error
from ircomp.ir import Block, Function, Module, Op, TensorType, Value
from ircomp.ir.core import INITIALIZER
from ircomp.ir.types import unencoded
from ircomp.lib.formula import Term
from ircomp.ops import build
from ircomp.ops.control import Call, Dispatch, For, GlobalLoad, GlobalStore, If, While
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.structured import Generic
from ircomp.passes.common import inline_call

#: What a path through a block may do to the globals, from least to most.
_NOTHING, _LOADS, _STORES = range(3)


class _Threader(Rewriter):
    """``current`` holds the value that each global has at the op being visited."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.types = {name: unencoded(type) for name, type in module.globals.items()}
        self.current = dict[str, Value]()
        self.functions = {function.name: function for function in module.functions}
        self.stores: dict[Block, list[str]] = {}
        self.least_use = cache(lambda block: max(map(self._use_by, block.ops), default=_NOTHING))

    def stored_in(self, *blocks: Block) -> list[str]:
        for block in blocks:
            if block not in self.stores:
                self.stores[block] = [name for op in block.ops for name in self._stored_by(op)]
        return sorted({name for block in blocks for name in self.stores[block]})

    def _stored_by(self, op: Op) -> list[str]:
        if not op.has_effect:
            return []
        if isinstance(op.kind, Call):
            return self.stored_in(self.functions[op.kind.callee].body)
        return [op.kind.symbol] if isinstance(op.kind, GlobalStore) else self.stored_in(*op.regions)

    def _use_by(self, op: Op) -> int:
        """What the op does to the globals on the path where it does least."""
        match op.kind:
            case GlobalLoad():
                return _LOADS
            case GlobalStore():
                return _STORES
            case Call():
                return self.least_use(self.functions[op.kind.callee].body)
            case If():
                return min(map(self.least_use, op.regions))
            case While() | Dispatch():
                return self.least_use(op.regions[0])
        return _NOTHING

    def _disturbance(self, arm: Block) -> tuple[int, int]:
        """Least for an arm that leaves the globals alone, or that only hands on what they hold."""
        inner = {value for op in arm.ops for value in op.results}
        handed_on = self.mapped([value for value in arm.results if value not in inner])
        return self.least_use(arm), -len(set(self.current.values()).intersection(handed_on))

    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op.kind, Generic) and not op.has_effect:
            return self.copy(op, visit_body=False)
        operands = self.mapped(op.operands)
        match kind := op.kind:
            case GlobalLoad():
                return [self.current[kind.symbol]]
            case GlobalStore():
                (self.current[kind.symbol],) = operands
                return []
            case Call():
                return inline_call(self, self.functions[kind.callee], operands)
            case Dispatch():
                return self.body(op.regions[0], [])
        names = self.stored_in(*op.regions)
        blocks = op.regions
        if isinstance(kind, If) and self._disturbance(blocks[0]) > self._disturbance(blocks[1]):
            # The first arm's buffers become the results', and the other arm has to move its tensors
            # there. A call that fails is harmless only if it has not moved the state.
            operands = [(~Term(self, operands[0])).value]
            blocks = blocks[::-1]
        elif not names:
            return self.copy(op)
        if not isinstance(kind, For | While | If):
            raise Error(f"{kind.name} cannot store to a global", op.location)
        carried = [] if isinstance(kind, If) else names
        regions = [self._passing(region, carried, names) for region in blocks]
        results = self.add(kind, [*operands, *(self.current[name] for name in carried)], regions)
        self.current.update(zip(names, results[len(op.results) :]))
        return results[: len(op.results)]

    def _passing(self, block: Block, taken: Sequence[str], given: Sequence[str]) -> Block:
        """``block``, with some globals as further arguments and some as further results."""
        before = dict(self.current)
        count = len(block.args)

        def body(*args: Value) -> list[Value]:
            self.current.update(zip(taken, args[count:]))
            return [*self.body(block, args[:count]), *(self.current[name] for name in given)]

        new = self.block(
            [*(arg.type for arg in block.args), *map(self.types.__getitem__, taken)], body
        )
        self.current = before
        return new

    def start(self) -> None:
        """Give each global its first value."""
        for name, type in self.types.items():
            shape = [extent if isinstance(extent, int) else 0 for extent in type.shape]
            is_tensor = isinstance(type, TensorType)
            self.current[name] = (
                build.empty(self, shape, type.element)
                if is_tensor
                else build.constant(self, type, 0)
            )
        for function in self.functions.values():
            if function.initializes:
                self.body(function.body, [])

    def threaded(self, function: Function, state: Sequence[str]) -> Function:
        """It loads the ``state`` first and stores it last. Other globals keep their first
        values."""

        def body(*args: Value) -> list[Value]:
            self.start()
            if function.initializes:
                results = []
                stored = state
            else:
                self.current |= {
                    name: self.value(GlobalLoad(name, self.types[name])) for name in state
                }
                results = self.body(function.body, args)
                stored = self.stored_in(function.body)
            for name in stored:
                self.add(GlobalStore(name), [self.current[name]])
            return results

        self.location = function.location
        self.kept = {*function.body.args}
        return replace(function, body=self.block_of(function.body.args, body))


def thread_globals(module: Module) -> Module:
    """The public functions, and an initializer if any of them stores to a global."""
    if not module.globals:
        return module
    threader = _Threader(module)
    functions = [f for f in module.functions if f.public]
    stored = threader.stored_in(*(function.body for function in functions))
    state = {name: type for name, type in threader.types.items() if name in stored}
    functions += [Function(INITIALIZER, Block((), (), ()), False, None, True)] if state else []
    threaded = tuple(threader.threaded(function, list(state)) for function in functions)
    return replace(module, functions=threaded, globals=state)
