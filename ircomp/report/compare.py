"""How far two sets of results are apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ircomp.dtypes import float_info
from ircomp.ir import Array


class Difference(NamedTuple):
    #: The largest, as it is and as a share of the largest expected value.
    absolute: float
    relative: float
    cosine: float
    #: How many elements are further apart than is allowed.
    wrong: int
    #: The norm of the difference over that of the expected values.
    norm: float


def _is_exact(array: Array) -> bool:
    return "float" not in array.dtype.name and array.dtype.kind != "c"


def difference(found: Array, expected: Array, allowed: float | None = None) -> Difference:
    """Of arrays of one shape. Unless a relative difference is ``allowed``, integers must be equal,
    and floats may differ in the later half of their digits, since sums are reordered."""
    a, b = (x.astype(complex if x.dtype.kind == "c" else float).ravel() for x in (found, expected))
    with np.errstate(all="ignore"):
        differs = (found != expected).ravel() & ~(np.isnan(a) & np.isnan(b))
        distance, finite = abs(a[differs] - b[differs]), np.isfinite(b)
        scale, largest = float(abs(b[finite]).max(initial=0)), float(distance.max(initial=0))
        a, b = a[finite] / (scale or 1), b[finite] / (scale or 1)
        lengths = np.linalg.norm(a) * np.linalg.norm(b)
        cosine = float(np.vdot(a, b).real / lengths) if lengths else float(not largest)
        norm = float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1))
    if allowed is None and not _is_exact(expected):
        allowed = float(float_info(expected.dtype).eps) ** 0.5
    wrong = len(distance) if allowed is None else int((~(distance <= scale * allowed)).sum())
    return Difference(largest, largest / (scale or 1), cosine, wrong, norm)


def divergence(found: Array, expected: Array) -> tuple[float, float]:
    """Of logits along the last axis: the mean Kullback-Leibler divergence of what was found from
    what is expected, and the share of positions at which the likeliest class is the same."""

    def log_softmax(logits: Array) -> Array:
        shifted = logits - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))  # type: ignore[no-any-return]

    with np.errstate(all="ignore"):
        p, q = (log_softmax(x.astype(float)) for x in (expected, found))
        kl = np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(-1).mean()
    return float(kl), float(np.mean(p.argmax(-1) == q.argmax(-1)))


def verdict(found: Sequence[Array], expected: Sequence[Array]) -> str:
    if [x.shape for x in found] != [x.shape for x in expected]:
        return "DIFFERS in the shapes of its results"
    differences = list(map(difference, found, expected))
    for number, (apart, x) in enumerate(zip(differences, expected)):
        if apart.wrong:
            return f"DIFFERS in {apart.wrong} of the {x.size} elements of result {number}"
    largest = max((apart.absolute for apart in differences), default=0)
    return f"matches, within {largest:.2g}" if largest else "matches exactly"


def ruin(found: Array, expected: Array) -> str:
    """A difference that no lower precision excuses, or else the empty string."""
    if found.shape != expected.shape:
        return f"DIFFERS in its shape, which is {found.shape} and not {expected.shape}"
    if _is_exact(expected):
        return ""
    if count := int((np.isfinite(found) != np.isfinite(expected)).sum()):
        return f"DIFFERS in {count} elements, where only one of the two is NaN or infinite"
    return "DIFFERS by as much as its own size" if difference(found, expected).norm >= 1 else ""


def loss(found: Sequence[Array], expected: Sequence[Array], precision: str) -> str:
    """The verdict where results may differ: the largest of their errors."""
    text = verdict(found, expected)
    if text.startswith("matches") or [x.shape for x in found] != [x.shape for x in expected]:
        return text
    if ruined := next(filter(None, map(ruin, found, expected)), ""):
        return f"{ruined}, in {precision}"
    error = np.max([apart.norm for apart in map(difference, found, expected)])
    return f"an error of {error:.2%} in {precision}"
