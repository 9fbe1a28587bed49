"""Arguments for a function that was given none."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ircomp.dtypes import named_dtype
from ircomp.errors import Error
from ircomp.ir import Array
from ircomp.runtime.signature import Port, Program, Signature

#: What a dynamic extent is, unless the function refuses that.
USUAL_EXTENT = 32
#: Limits of the search for other extents.
_MOST_CALLS, _MOST_ELEMENTS = 64, 1 << 28
_TWO_SIZES = re.compile(r": (\d+) is (?:not|more than) (\d+)$")

Sizes = Mapping[str, int]


def _usual_sizes(signature: Signature) -> Sizes:
    """A dim's name may be a sum of others."""
    names = (str(n) for port in signature.arguments for n in port.shape if not isinstance(n, int))
    return {name: USUAL_EXTENT * len(name.split("+")) for name in names}


def _shape(port: Port, sizes: Sizes) -> list[int]:
    return [n if isinstance(n, int) else sizes[str(n)] for n in port.shape]


def random_inputs(signature: Signature, seed: int = 0, sizes: Sizes | None = None) -> list[Array]:
    """Integers of 32 bits and more are 0 or 1, since they tend to be indices and masks."""
    rng, sizes = np.random.default_rng(seed), sizes or _usual_sizes(signature)

    def random(port: Port) -> Array:
        shape, dtype = _shape(port, sizes), named_dtype(port.dtype)
        if math.prod(shape) >= 1 << 40:
            raise MemoryError
        if dtype.kind not in "iub":
            return rng.standard_normal(shape, np.float32).astype(dtype)
        if dtype.kind == "b" or dtype.itemsize >= 4:
            return rng.integers(0, 2, shape, dtype)
        half = 1 << int(port.element.lstrip("ui")) - 1
        return rng.integers(-half, half, shape).astype(dtype)

    return list(map(random, signature.arguments))


def _remedies(signature: Signature, sizes: Sizes, refusal: Error) -> Iterator[Sizes]:
    """A refusal ends with two sizes. Each dim that is one of them might have to be the other."""
    if found := _TWO_SIZES.search(refusal.message):
        left, right = map(int, found.groups())
        for name, size in sizes.items():
            other = {left: right, right: left}.get(size)
            changed = {**sizes, name: other or size}
            elements = sum(math.prod(_shape(port, changed)) for port in signature.arguments)
            if other and (other < size or elements <= _MOST_ELEMENTS):
                yield changed


def first_call(program: Program, name: str, given: list[Array] | None) -> tuple[list[Array], Any]:
    """The ``given`` inputs or else random ones that the function takes, and what it returns. Its
    refusals tell the bounds of its dims, which a library does not list."""
    function, signature = program.numeric[name], program.signatures[name]
    if given is not None:
        return given, function(*given)
    untried, tried = [_usual_sizes(signature)], list[Sizes]()
    refusals: dict[str, Error] = {}
    while untried and len(tried) < _MOST_CALLS:
        if (sizes := untried.pop()) in tried:
            continue
        tried.append(sizes)
        inputs = random_inputs(signature, sizes=sizes)
        try:
            return inputs, function(*inputs)
        except Error as error:
            if refusals.setdefault(str(error), error) is error:  # Or else the change was no help.
                untried += _remedies(signature, sizes, error)
    first = next(iter(refusals.values()))
    if not signature.arguments:
        raise first
    cause = f"the inputs were random, with {USUAL_EXTENT} for any dynamic extent"
    raise Error(f"{first.message} ({cause}: give --input)", first.location)
