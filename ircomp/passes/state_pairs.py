"""``--state IN=OUT``: an argument and a result become a global that carries one to the other."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from ircomp.analysis.signatures import signature_of
from ircomp.analysis.state_axes import PAIR_PREFIX, state_name
from ircomp.errors import Error
from ircomp.ir import Function, Module, Size, Symbol, Type, Value, index
from ircomp.lib import size_term
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.control import Call, GlobalLoad, GlobalStore, If
from ircomp.ops.rewrite import TensorRewriter
from ircomp.passes.join import main_function
from ircomp.runtime.signature import Port, Signature


def name_pattern(text: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, text.split("*"))), re.DOTALL)


def _may_agree(a: Port, b: Port) -> bool:
    if (a.element, a.is_tensor, len(a.shape)) != (b.element, b.is_tensor, len(b.shape)):
        return False
    pairs = zip(a.shape, b.shape)
    return all(m == n for m, n in pairs if isinstance(m, int) and isinstance(n, int))


def _matches(signature: Signature, patterns: Mapping[str, str]) -> dict[int, int]:
    """For the position of each argument that is state, that of its result."""
    arguments, results = (
        [port.name for port in side] for side in (signature.arguments, signature.results)
    )
    names = f"the arguments are {_listed(arguments)}, and the results are {_listed(results)}"
    pairs: dict[int, int] = {}
    for taken, given in patterns.items():
        is_even = taken.count("*") == given.count("*")
        require(is_even, f"{taken}={given} needs as many * on each side: {names}")
        pattern = name_pattern(taken)
        found = {n: match for n, name in enumerate(arguments) if (match := pattern.fullmatch(name))}
        require(found, f"no argument matches {taken!r}: {names}")
        for number, match in found.items():
            result = "".join(a + b for a, b in zip(given.split("*"), [*match.groups(), ""]))
            require(result in results, f"there is no result {result!r} for {match[0]!r}: {names}")
            position = results.index(result)
            require(pairs.setdefault(number, position) == position, f"{match[0]!r} is paired twice")
    for number, position in pairs.items():
        a = signature.arguments[number]
        b = signature.results[position]
        message = f"{b.name!r} is {b}, and cannot become {a.name!r}, which is {a}: {names}"
        require(_may_agree(a, b), message)
    return pairs


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _loaded(
    b: Builder, name: str, type: Type, shared: Container[Size], known: dict[Size, Size]
) -> Value:
    """The state, with the extents that are ``known`` from other states or ``shared`` with
    arguments."""
    state = b.value(GlobalLoad(name, type))
    is_growing = any(not isinstance(n, int) and n not in shared for n in type.shape)
    shape = [
        n if isinstance(n, int) else known.setdefault(n, own)
        for n, own in zip(type.shape, state.shape)
    ]
    exists = index.minimum(index.product(state.shape), 1)
    message = f"{state_name(name)} has other sizes until a reset"
    for own, wanted in zip(state.shape, shape):  # An empty state takes any extents.
        build.assert_equal(b, own * exists, wanted * exists, message)
    if not is_growing and tuple(shape) != state.shape:
        # The first branch's buffer is the result's, so a state that exists does not move.
        kept = b.block([], lambda: [state])
        zeros = b.block([], lambda: [build.full(b, shape, type.element, 0)])
        (state,) = b.add(If(), [size_term(b, exists).equals(1).value], [kept, zeros])
    return build.reshape(b, state, shape)


def _with_pairs(
    function: Function, pairs: Mapping[int, int], variables: dict[str, Type]
) -> Function:
    b = TensorRewriter()
    old = function.body
    signature = signature_of(function)
    kept = [n for n in range(len(old.args)) if n not in pairs]
    returned = [n for n in range(len(old.results)) if n not in pairs.values()]
    names = {n: f"{PAIR_PREFIX}{signature.arguments[n].name}" for n in pairs}
    for n, name in names.items():
        require(name not in variables, f"there is a global @{name} already")
        variables[name] = old.args[n].type

    def body(*args: Value) -> list[Value]:
        given = dict(zip(kept, args))
        shared = {a: c for n, arg in given.items() for a, c in zip(old.args[n].shape, arg.shape)}
        known = dict(shared)
        for n, name in names.items():
            given[n] = _loaded(b, name, old.args[n].type, shared.keys(), known)
        results = b.body(old, [given[n] for n in range(len(old.args))])
        for n, name in names.items():
            b.add(GlobalStore(name), [build.cast(b, results[pairs[n]], old.args[n].type)])
        return [results[n] for n in returned]

    args = [old.args[n] for n in kept]
    symbols = index.leaves(*(extent for arg in args for extent in arg.shape))
    if not all(isinstance(symbol, Symbol) and symbol.source in args for symbol in symbols):
        args = b.new_arguments(args)
    b.location = function.location
    b.kept.update(args)
    return replace(
        function,
        body=b.block_of(args, body),
        argument_labels=tuple(x for n, x in enumerate(function.argument_labels) if n in kept),
        result_labels=tuple(x for n, x in enumerate(function.result_labels) if n in returned),
    )


def check_patterns(patterns: Mapping[str, str]) -> None:
    require(
        isinstance(patterns, Mapping)
        and all(isinstance(name, str) for pair in patterns.items() for name in pair),
        'state must map names of arguments to names of results, as in {"past.*": "present.*"}',
    )


def with_state(module: Module, patterns: Mapping[str, str] | None) -> Module:
    """The pairs are those of the only public function, or else of ``main``."""
    if not patterns:
        return module
    chosen = main_function(module)
    if chosen is None:
        raise Error("state needs one public function, or one that is called main")
    calls = (op.kind for f in module.functions for op in f.body.walk() if isinstance(op.kind, Call))
    require(
        all(call.callee != chosen.name for call in calls),
        f"@{chosen.name} is called by others, so it cannot have state",
    )
    variables = dict(module.globals)
    changed = _with_pairs(chosen, _matches(signature_of(chosen), patterns), variables)
    functions = tuple(changed if f is chosen else f for f in module.functions)
    return replace(module, functions=functions, globals=variables)
