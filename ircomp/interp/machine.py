"""Running blocks of ops on NumPy arrays. Scalars are arrays of rank 0."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ircomp.analysis.access import as_int
from ircomp.errors import Error, split_sizes
from ircomp.interp import scalars
from ircomp.interp.movement import move
from ircomp.interp.scan import run_scan
from ircomp.interp.structured import apply_map, run_generic
from ircomp.ir import INDEX, Array, Block, Module, Op, TensorType, Value
from ircomp.ops.builder import Builder
from ircomp.ops.control import Assert, Call, Dispatch, For, GlobalLoad, GlobalStore, If, While
from ircomp.ops.encoding import SizeOf
from ircomp.ops.movement import Movement
from ircomp.ops.scalar import AffineApply, Constant, Poison, Scalar, poison_data
from ircomp.ops.scan import Scan
from ircomp.ops.structured import Generic, LoopIndex
from ircomp.ops.tensor import Barrier, Dim, Empty, Extract, FromElements, Insert, Parameter
from ircomp.plan.clashes import check_planned, is_planned
from ircomp.plan.layouts import storage_bytes
from ircomp.targets import Target, host_target


def _checked_shape(op: Op, operands: Sequence[Array]) -> tuple[int, ...]:
    """Verify ``op`` again with the sizes that it has now, and return its result's shape."""
    extents = [n for value in (*op.operands, *op.results) for n in value.shape]
    indices = [value.size for value in op.operands if value.type is INDEX]
    if all(isinstance(size, int) for size in (*extents, *indices)):
        values = op.results
    else:
        concrete = [
            Value(value.tensor.resized(array.shape))
            if value.is_tensor
            else Value(value.type, size=int(array) if value.type is INDEX else None)
            for value, array in zip(op.operands, operands)
        ]
        values = Builder().add(op.kind, concrete, op.regions)
    return tuple(n for value in values[:1] for n in value.shape if isinstance(n, int))


def _clamped(at: Sequence[Array], shape: Sequence[int]) -> tuple[Array, ...]:
    return tuple(np.maximum(np.minimum(i, extent - 1), 0) for i, extent in zip(at, shape))


class Machine:
    """``observe`` is told of each op outside bodies as it runs, with its operands and results."""

    def __init__(
        self,
        module: Module | None = None,
        target: Target | None = None,
        observe: Callable[[Op, Sequence[Array], Sequence[Array]], None] | None = None,
    ) -> None:
        self.functions = {f.name: f for f in module.functions} if module else {}
        self.target, self.observe = target, observe
        self.globals = {
            name: np.zeros([n if isinstance(n, int) else 0 for n in t.shape], t.element.dtype)
            for name, t in (module.globals.items() if module else ())
        }
        self.values: dict[Value, Array] = {}
        self.indices: Sequence[Array] | None = None

    def __getitem__(self, value: Value) -> Array:
        return np.asarray(value.size, np.int64) if value.is_literal else self.values[value]

    def block(self, block: Block, args: Sequence[Array]) -> list[Array]:
        self.values.update(zip(block.args, args))
        defined = {v for op in block.ops for v in op.results if v.is_tensor} - set(block.results)
        uses = Counter(value for op in block.ops for value in op.inputs if value in defined)
        for op in block.ops:
            self.step(op)
            for value in op.inputs:
                uses[value] -= 1
                if uses[value] == 0:
                    del self.values[value]
        return [self[value] for value in block.results]

    def step(self, op: Op) -> None:
        operands = [self[value] for value in op.operands]
        results = self.results(op, operands)
        self.values.update(zip(op.results, results))
        if self.observe and self.indices is None:
            self.observe(op, operands, results)

    def results(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        try:
            with np.errstate(all="ignore"):
                return self.evaluate(op, operands)
        except Error as error:
            raise error.at(op.location) from None
        except MemoryError:
            raise Error("out of memory", op.location) from None

    def evaluate(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        match kind := op.kind:
            case Scalar():
                return [scalars.evaluate(kind, [value.element for value in op.operands], operands)]
            case Constant():
                return [kind.data]
            case Poison():
                return [poison_data(kind.type)]
            case AffineApply():
                return apply_map(kind.map, operands[: kind.map.dims], operands[kind.map.dims :])
            case LoopIndex():
                if self.indices is None:
                    raise Error("linalg.index must be in the body of a linalg op")
                return [self.indices[kind.loop]]
            case Generic():
                _checked_shape(op, operands)
                return run_generic(
                    op, operands, lambda *rest: self.evaluate_body(op.regions[0], *rest)
                )
            case Movement():
                return [move(op, operands, _checked_shape(op, operands))]
            case Scan():
                return [run_scan(kind, op.result.element, operands[0])]
            case Insert():
                element, into, *at = operands
                changed = np.array(into).reshape(_checked_shape(op, operands))
                changed[_clamped(at, changed.shape)] = element
                return [changed]
            case GlobalLoad():
                return [self.globals[kind.symbol]]
            case GlobalStore():
                self.globals[kind.symbol] = np.array(operands[0])  # The caller may change its own.
                return []
            case Empty():
                zero = np.zeros((), kind.element.dtype)
                return [np.broadcast_to(zero, _checked_shape(op, operands))]
            case Dim():
                return [np.asarray(operands[0].shape[int(operands[1])], np.int64)]
            case Extract():
                source, *at = operands
                if source.size == 0:
                    return [np.zeros((), source.dtype)]
                return [np.asarray(source[_clamped(at, source.shape)])]
            case FromElements():
                shape = list(map(as_int, kind.type.shape))
                return [np.array(operands, kind.type.element.dtype).reshape(shape)]
            case Barrier():
                return operands
            case SizeOf():
                type = TensorType(tuple(map(int, operands)), kind.element, kind.encoding)
                size = storage_bytes(type, self.target or host_target())
                return [np.asarray(size, np.int64)]
            case Parameter():
                raise Error(f"the parameter '{kind.key}' is missing: pass the file that holds it")
            case Assert():
                if not operands[0].all():
                    text, ending = split_sizes(kind.message)
                    sizes = [self[value] for value in kind.compared(op)]
                    raise Error(text + ending.format(*sizes) if sizes else text)
                return []
        return self._control(op, operands)

    def evaluate_body(
        self,
        body: Block,
        ops: Sequence[Op],
        args: Sequence[Array],
        indices: Sequence[Array],
        wanted: Sequence[Value],
    ) -> list[Array]:
        outer, self.indices = self.indices, indices
        try:
            return self.block(Block(body.args, tuple(ops), tuple(wanted)), args)
        finally:
            self.indices = outer
            for value in (*body.args, *(result for op in ops for result in op.results)):
                self.values.pop(value, None)

    def _control(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        match kind := op.kind:
            case Dispatch():
                return self.block(op.regions[0], [])
            case If():
                return self.block(op.regions[0 if operands[0] else 1], [])
            case For():
                counter = op.operands[0].element
                low, high, step = (int(scalars.signed(x, counter)) for x in operands[:3])
                if step <= 0:
                    raise Error("the step of scf.for must be positive")
                carried = operands[3:]
                for i in range(low, high, step):
                    at = scalars.wrapped(np.asarray(i), counter)
                    carried = self.block(op.regions[0], [at, *carried])
                return carried
            case While():
                while True:
                    condition, *forwarded = self.block(op.regions[0], operands)
                    if not condition:
                        return forwarded
                    operands = self.block(op.regions[1], forwarded)
        assert isinstance(kind, Call)
        return self.call(kind.callee, operands)

    def initialize(self) -> None:
        for function in self.functions.values():
            if function.initializes:
                self.block(function.body, [])

    def call(self, name: str, args: Sequence[Array]) -> list[Array]:
        """Where memory is planned, no tensor may be read from a buffer that has been reused."""
        if is_planned(function := self.functions[name]):
            check_planned(function, list(self.globals))
        body = function.body
        for arg, array in zip(body.args, args):
            if any(isinstance(a, int) and a != b for a, b in zip(arg.shape, array.shape)):
                what = f"%{arg.name} of @{name}"
                raise Error(f"{what} must be {arg.type}, not of shape {array.shape}")
        return self.block(body, args)
