"""The kinds of rotary scaling, from their settings as transformers spells them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircomp.errors import Error
from ircomp.frontends.checkpoint.architecture import Rotary
from ircomp.frontends.checkpoint.settings import Settings, in_file

Speeds = NDArray[np.float64]
ORIGINAL = "original_max_position_embeddings"
#: Settings that no kind reads, or that only some do, as in transformers.
_HARMLESS = ("type", "finetuned", "factor", ORIGINAL, "low_freq_factor", "high_freq_factor")
#: The speeds are listed before a tensor's shape could show that a setting is damaged.
_DEEPEST_HEAD = 1 << 16


def plain_speeds(base: float, turned: int) -> Speeds:
    return base ** (-np.arange(0, turned, 2) / turned)


def _linear(rope: Settings, speeds: Speeds, positions: int) -> Rotary:
    return Rotary(tuple(speeds / rope.positive("factor")))


def _dynamic(rope: Settings, speeds: Speeds, positions: int) -> Rotary:
    factor = rope.positive("factor")
    return Rotary(tuple(speeds), threshold=positions, stretch=factor, reach=int(factor * positions))


def _slowed(speeds: Speeds, factor: float, part: NDArray[Any]) -> tuple[float, ...]:
    """Each speed, on its way from itself where ``part`` is 0 to its quotient where that is 1."""
    return tuple(speeds * (1 + part.clip(0, 1) * (1 / factor - 1)))


def _llama3(rope: Settings, speeds: Speeds, positions: int) -> Rotary:
    fewest = rope.positive("low_freq_factor")
    most = rope.positive("high_freq_factor")
    turns = speeds * rope.count(ORIGINAL, positions) / math.tau
    part = (most - turns) / (most - fewest) if most > fewest else 1.0 * (turns < fewest)
    return Rotary(_slowed(speeds, rope.positive("factor"), part))


def _yarn(rope: Settings, speeds: Speeds, positions: int) -> Rotary:
    original = rope.count(ORIGINAL, positions)
    factor = rope.positive("factor", positions / original)
    pairs = len(speeds)

    def pair_with(turns: float) -> float:
        """The one that makes so many turns within the original context."""
        return pairs * math.log(original / (turns * math.tau), rope.positive("rope_theta"))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_with(rope.number("beta_fast", 0) or 32)
    last = pair_with(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    part = (np.arange(pairs) - first) / (last - first or 0.001)
    above = rope.number("mscale", 0)
    below = rope.number("mscale_all_dim", 0)
    usual = gain(above) / gain(below) if above and below else gain(1)
    chosen = rope.positive("attention_factor", usual)
    return Rotary(_slowed(speeds, factor, part), chosen, reach=int(factor * original))


def _longrope(rope: Settings, speeds: Speeds, positions: int) -> Rotary:
    def divided(key: str) -> tuple[float, ...]:
        factors = np.array(rope.items(key, float, len(speeds)), np.float64)
        if not (factors > 0).all():
            raise rope.error(key, "must hold positive numbers")
        return tuple(speeds / factors)

    original = rope.count(ORIGINAL, positions, least=2)
    factor = max(rope.positive("factor", positions / original), 1)
    gain = rope.positive("attention_factor", math.sqrt(1 + math.log(factor, original)))
    return Rotary(divided("short_factor"), gain, original, divided("long_factor"))


_KINDS: dict[str, Callable[[Settings, Speeds, int], Rotary]] = {
    "default": lambda rope, speeds, positions: Rotary(tuple(speeds)),
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rotary_of(rope: Settings, depth: int, positions: int) -> Rotary:
    """For heads of ``depth`` elements, in a model that states a context of ``positions``."""
    if not 0 < depth <= _DEEPEST_HEAD:
        raise Error(f"the settings give each head {depth} elements", in_file(rope.file))
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", _KINDS, "default")
    turned = int(depth * rope.positive("partial_rotary_factor", 1))
    if turned % 2 or not 0 < turned <= depth:
        raise rope.error("partial_rotary_factor", f"must leave pairs of a head's {depth} elements")
    if (base := rope.positive("rope_theta")) <= 1:
        raise rope.error("rope_theta", "must be more than 1")
    rotary = _KINDS[kind](rope, plain_speeds(base, turned), positions)
    rope.refuse_others(_HARMLESS)
    return rotary
