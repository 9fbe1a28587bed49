"""Commands call a function on numbers alone. Here its strings and maps become those, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ircomp.ir import Array
from ircomp.runtime.edge import Numbering
from ircomp.runtime.signature import Signature, checked_arguments

if TYPE_CHECKING:
    from ircomp.cli.references import Runtime


class Inputs(list[Array]):
    """A function's arguments, which were made of strings."""

    #: What was given, by name, and those of its strings that the model does not name.
    given: Mapping[str, Any]
    others: Sequence[str]


def _others(inputs: Sequence[Array] | None) -> Sequence[str]:
    return inputs.others if isinstance(inputs, Inputs) else ()


def translated(signature: Signature, given: Sequence[Any]) -> Inputs:
    translator = signature.translator()
    arguments, others = translator.arguments(given)
    inputs = Inputs(checked_arguments(signature, arguments))
    inputs.given, inputs.others = dict(zip(translator.inputs, given)), others
    return inputs


def with_strings(
    signature: Signature, results: list[Array], inputs: list[Array] | None
) -> list[Array]:
    """Maps stay matrices, which files can hold."""
    edge = signature.translator().edge
    strings = np.array([*edge.strings, *_others(inputs)], str)
    return [
        np.asarray(strings.take(x, mode="clip")) if port.name in edge.string_results else x
        for port, x in zip(signature.results, results)
    ]


def on_numbers(
    runtime: Runtime, signature: Signature, inputs: list[Array] | None
) -> Runtime | None:
    """None for random inputs of a model of text, since they are no texts."""
    edge = signature.translator().edge
    if edge.steps and not isinstance(inputs, Inputs):
        return None
    strings = [*edge.strings, *_others(inputs)]
    strings += [f"{max(strings, default='')}{n}" for n in range(2)]  # Random numbers are 0 or 1.
    numbering = Numbering({text: number for number, text in enumerate(strings)})

    def numbers(name: str, x: Array) -> Array:
        if keys := edge.map_results.get(name):
            return np.array([[row[key] for key in keys] for row in x], np.float32)
        return numbering.encoded(x) if name in edge.string_results else x

    def run(feeds: Mapping[str, Array]) -> tuple[str, list[Array]]:
        texts = {name: np.array(strings, object)[feeds[name]] for name in edge.string_arguments}
        source, results = runtime(
            inputs.given if isinstance(inputs, Inputs) else {**feeds, **texts}
        )
        return source, [numbers(port.name, x) for port, x in zip(signature.results, results)]

    return run
