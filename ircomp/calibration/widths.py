"""``--max-error``: the fewest bytes of weights with which a model's error stays within a bound."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ircomp.calibration.programs import before_lowering, results_of, running, shown
from ircomp.calibration.samples import Call
from ircomp.calibration.shares import Layer, error_of, probing
from ircomp.ir import Array, Module
from ircomp.passes.precision import lower_precision
from ircomp.targets import Options
from ircomp.targets.calibration import Calibration, InputFit, Width

#: For each width: its bits with the scales, and roughly its squared error against 4 bits'.
_STORED_BITS = {4: 4.5, 5: 5.5, 6: 6.5, 8: 8, 16: 16, 32: 32}
_SQUARED_ERRORS = {4: 1, 5: 0.27, 6: 0.07, 8: 0.03, 16: 0.001, 32: 0}
#: Each trial is a compilation. It aims a little below the bound, and one that is close is taken.
_TRIALS = 5
_AIM = 0.95
_CLOSE = 0.88
#: At most so many calls tell the layers' shares, since each is made once for every layer.
_MOST_PROBED_CALLS = 4


class _Step(NamedTuple):
    """Widening one layer, and the squared error that this is expected to save."""

    gain_per_bit: float
    gain: float
    layer: Layer
    bits: int


def _narrowest(layer: Layer) -> int:
    return 4 if layer.bits < 8 and layer.has_groups else layer.bits


def _ladder(layers: Sequence[Layer], shares: Array) -> list[_Step]:
    """From all at their narrowest to all exact, the most worthwhile step first."""
    steps = []
    for layer, share in zip(layers, shares):
        widths = [bits for bits in _STORED_BITS if bits >= _narrowest(layer)]
        for before, after in itertools.pairwise(widths):
            saved = _SQUARED_ERRORS[before] - _SQUARED_ERRORS[after]
            gain = share * saved / _SQUARED_ERRORS[layer.bits]
            cost = layer.size * (_STORED_BITS[after] - _STORED_BITS[before])
            steps.append(_Step(gain / cost, gain, layer, after))
    return sorted(steps, key=lambda step: (-step.gain_per_bit, step.bits))


def _probed(calls: Sequence[Call]) -> list[Call]:
    """Some of each function's."""
    functions = dict.fromkeys(call.function for call in calls)
    own = ([call for call in calls if call.function == name] for name in functions)
    return [x for each in own for x in each[: min(max(len(each) // 4, 1), _MOST_PROBED_CALLS)]]


def within_error(
    module: Module,
    options: Options,
    fits: Mapping[str, InputFit],
    fitted: Sequence[Call],
    held_out: Sequence[Call],
    bound: float,
) -> Options:
    """The layers' shares only order the steps. How many are taken is measured on whole programs."""

    def after(count: int) -> Options:
        widths = {layer.key: Width(_narrowest(layer), layer.name) for layer in layers}
        widths |= {x.layer.key: Width(x.bits, x.layer.name) for x in ladder[:count]}
        return replace(options, calibration=Calibration(fits, widths))

    def measured(count: int) -> float:
        """With the spread between calls added, to leave room for those that nobody has seen."""
        with running(lower_precision(module, after(count))) as program:
            errors = [error_of(results_of(program, c), x) for c, x in zip(held_out, expected)]
        return float(np.mean(errors) + np.std(errors))

    module = before_lowering(module, options)
    with probing(module, replace(options, calibration=Calibration(fits, {}))) as probe:
        layers = probe.layers
        expected = list(map(probe.exact, held_out))
        ladder = _ladder(layers, probe.shares(_probed(fitted)))
    del probe
    predicted = np.sqrt(np.cumsum([0, *(step.gain for step in reversed(ladder))])[::-1])
    # One past the ladder's end stands for f32, where caches and all activations are exact too.
    failed = -1
    passed = len(ladder) + 1
    correction = 1.0
    for trial in shown(itertools.count(), "trying widths"):
        if passed - failed == 1 or (trial >= _TRIALS and passed <= len(ladder)):
            break
        aim = bound * _AIM / 2 ** max(trial + 1 - _TRIALS, 0)
        count = min(max(int(np.argmax(predicted * correction <= aim)), failed + 1), passed - 1)
        error = measured(count)
        if error <= bound:
            passed = count
        else:
            failed = count
        if _CLOSE * bound <= error <= bound:
            break
        correction = error / (predicted[count] or 1)
    return after(passed) if passed <= len(ladder) else replace(options, precision="f32")
