"""Cutting a failing case down to the calls, ops and elements that matter."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ircomp.errors import Error
from ircomp.frontends.mlir import parse
from ircomp.interp.machine import Machine
from ircomp.ir import Array, Block, Op, Value
from ircomp.ops.control import Call as CallOp
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.ops.rewrite import Rewriter, without_dead_ops
from ircomp.testing.case import Call, Case

#: It makes a smaller case, or raises ``Error``.
Cut = Callable[[], Case]


def symptom(fault: str) -> str:
    """What two reports of one fault are likely to share."""
    summary = re.findall(r"^(?:\S+Error|the process).*", fault, re.MULTILINE) or [fault]
    return re.sub(r", result.*|\d+", "", summary[-1].partition("\n")[0])


class _Replacer(Rewriter):
    def __init__(self, replaced: Mapping[Op, Sequence[Value]]) -> None:
        super().__init__()
        self.replaced = replaced

    def visit(self, op: Op) -> Sequence[Value]:
        return self.mapped(self.replaced[op]) if op in self.replaced else self.copy(op)


def _rebuilt(
    case: Case,
    results: Sequence[Value] | None = None,
    given: Mapping[Value, Array] = {},
    replaced: Mapping[Op, Sequence[Value]] = {},
) -> Case:
    """What computes ``results`` if the ``given`` values are arguments and some ops are gone."""
    main = case.main
    old = (*main.body.args, *given)
    ops = tuple(op for op in main.body.ops if not op.results or op.result not in given)
    whole = Block(old, ops, main.body.results if results is None else tuple(results))
    rewriter, args = _Replacer(replaced), [Value.fresh(value.type) for value in old]
    body = without_dead_ops(rewriter.block_of(args, lambda *args: rewriter.body(whole, args)))
    used = {*body.results, *(value for op in body.ops for value in op.inputs)}
    kept = [number for number, arg in enumerate(args) if arg in used]
    main = replace(main, body=replace(body, args=tuple(args[n] for n in kept)))
    main = replace(main, argument_labels=(), result_labels=())

    kinds = [op.kind for op in body.walk()]
    has_calls = any(isinstance(kind, CallOp) for kind in kinds)
    has_state = has_calls or any(isinstance(kind, GlobalLoad | GlobalStore) for kind in kinds)
    others = [f for f in case.module.functions if f is not case.main]
    others = [f for f in others if (has_state if f.initializes else has_calls)]
    module = replace(
        case.module, functions=(*others, main), globals=case.module.globals if has_state else {}
    )

    def arguments(arrays: Sequence[Array]) -> tuple[Array, ...]:
        return tuple([*arrays, *given.values()][n] for n in kept)

    return _with_arguments(replace(case, module=parse(str(module))), arguments)


def _with_arguments(case: Case, change: Callable[[Sequence[Array]], tuple[Array, ...]]) -> Case:
    later = (Call(None if x is None else change(x), context) for x, context in case.later)
    return Case(case.module, change(case.arguments), tuple(later))


def _cropped(case: Case, extent: int, part: slice) -> Case:
    """With a part of each dim of that extent."""
    text = re.sub(rf"(?<=[<x]){extent}x", f"{len(range(extent)[part])}x", str(case.module))

    def crop(array: Array) -> Array:
        return np.array(array[tuple(part if n == extent else slice(None) for n in array.shape)])

    return _with_arguments(replace(case, module=parse(text)), lambda xs: tuple(map(crop, xs)))


def _fewer_calls(case: Case) -> Iterator[Cut]:
    for count in range(len(case.later)):
        yield partial(replace, case, later=case.later[:count])
    for number in range(len(case.later)):
        yield partial(replace, case, later=(*case.later[:number], *case.later[number + 1 :]))


def _fewer_results(case: Case) -> Iterator[Cut]:
    results = case.main.body.results
    yield from (partial(_rebuilt, case, [value]) for value in results)
    for number in range(len(results) if len(results) > 2 else 0):
        yield partial(_rebuilt, case, [*results[:number], *results[number + 1 :]])


def _fewer_tensor_ops(case: Case) -> Iterator[Cut]:
    """The program up to an op, from an op on, or without an op that has only an effect."""
    arrays: dict[Value, Array] = {}
    machine = Machine(case.module, observe=lambda op, _, xs: arrays.update(zip(op.results, xs)))
    machine.initialize()
    machine.call("main", case.arguments)
    ops = [op for op in case.main.body.ops if op.results and op.kind.name != "tensor.empty"]
    ops = [op for op in ops if op.result.is_tensor]
    yield from (partial(_rebuilt, case, op.results) for op in ops if op.operands)
    for op in reversed(ops):
        yield partial(_rebuilt, case, given={v: np.array(arrays[v]) for v in op.results})
    effects = (op for op in case.main.body.walk() if not op.results)
    yield from (partial(_rebuilt, case, replaced={op: []}) for op in effects)


def _fewer_inner_ops(case: Case) -> Iterator[Cut]:
    """An op replaced by one of its operands."""
    for op in reversed(list(case.main.body.walk())):
        for value in dict.fromkeys(op.operands if len(op.results) == 1 else ()):
            if value.type == op.result.type and not value.is_literal:
                yield partial(_rebuilt, case, replaced={op: [value]})


def _fewer_elements(case: Case) -> Iterator[Cut]:
    for extent in sorted({n for array in case.arguments for n in array.shape if n > 1})[::-1]:
        for part in (slice(1), slice(extent // 2), slice(extent // 2, None)):
            yield partial(_cropped, case, extent, part)


def _size(case: Case) -> tuple[int, ...]:
    ops = [op for function in case.module.functions for op in function.body.walk()]
    constants = sum(op.kind.name == "arith.constant" for op in ops)
    elements = sum(np.size(array) for array in case.arguments)
    return len(case.later), len(ops), constants, len(case.main.body.results), elements


def shrunk(case: Case, fault: str, find: Callable[[Case], str], seconds: float) -> tuple[Case, str]:
    """As small a part of the case as still has the same symptom. ``find`` gives a case's fault."""
    deadline = time.monotonic() + seconds

    def smaller(cuts: Callable[[Case], Iterator[Cut]]) -> tuple[Case, str] | None:
        with suppress(Error):  # The fault may be that the interpreter refuses the program.
            for cut in cuts(case):
                if time.monotonic() > deadline:
                    break
                with suppress(Error):
                    part = cut()
                    if _size(part) < _size(case) and symptom(found := find(part)) == symptom(fault):
                        return part, found
        return None

    kinds = _fewer_calls, _fewer_results, _fewer_tensor_ops, _fewer_inner_ops, _fewer_elements
    before = None
    while case is not before:
        before = case
        for cuts in kinds:
            while better := smaller(cuts):
                case, fault = better
    return case, fault
