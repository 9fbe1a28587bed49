"""All that a decoder's computation depends on besides its weights, whatever the file format."""

from __future__ import annotations

from typing import NamedTuple


class Rotary(NamedTuple):
    """How queries and keys are turned by their positions."""

    #: Radians for each position, one for each pair of elements that is turned.
    speeds: tuple[float, ...]
    #: What the sines and cosines are multiplied by.
    gain: float = 1.0
    #: In a call that ends beyond this position, one of the next two applies.
    threshold: int = 0
    long_speeds: tuple[float, ...] = ()
    #: The factor of dynamic scaling, which slows the speeds as the sequence grows.
    stretch: float = 0.0
    #: The context that the scaling is meant for, if it states one.
    reach: int = 0


class Experts(NamedTuple):
    total: int
    chosen: int
    hidden: int
    #: Whether the weights of those that are chosen are scaled to add up to 1.
    normalizes: bool


class Layer(NamedTuple):
    rotary: Rotary
    #: How many positions a query sees, its own included. None stands for all.
    window: int | None = None
    experts: Experts | None = None


class Architecture(NamedTuple):
    vocabulary: int
    width: int
    heads: int
    key_heads: int
    depth: int
    hidden: int
    layers: tuple[Layer, ...]
    positions: int
    epsilon: float
    activation: str
    attention_scale: float
    #: The projections that have a bias, such as ``q_proj``.
    biased: frozenset[str]
    #: Whether the embedding serves as the head where the files have none.
    ties_head: bool
    normalizes_heads: bool = False
    #: Whether what attention and the feed-forward block give is normalized too.
    normalizes_results: bool = False
    #: What is added to the stored scales of each normalization.
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    #: Whether the pairs that are turned are neighbours, and not in the two halves of a head.
    interleaves: bool = False

    @property
    def context(self) -> int:
        """The longest sequence that the model is meant for."""
        return max(self.positions, *(layer.rotary.reach for layer in self.layers))
