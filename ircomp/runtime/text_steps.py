"""ONNX's ops that look into strings and maps, and those that bring strings to them, in NumPy.
They run before the compiled function. Each takes its inputs in order and its attributes by name."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ircomp.errors import Error

Array: TypeAlias = NDArray[Any]

_START_MARK, _END_MARK = "\x02", "\x03"
#: Where these occur, the first match need not be the longest.
_HAS_CHOICES = re.compile(r"\||[*+?}]\?")


def _objects(items: Sequence[Any], shape: Sequence[int]) -> Array:
    return np.array(items, object).reshape(shape)


def _padded(rows: Sequence[list[str]], shape: Sequence[int], fill: str) -> Array:
    width = max(map(len, rows), default=0)
    return _objects([row + [fill] * (width - len(row)) for row in rows], [*shape, width])


@cache
def _pattern(text: str) -> re.Pattern[str]:
    """ONNX has the syntax of RE2, in which classes such as ``\\w`` are ASCII."""
    try:
        if "[:" in text.removeprefix("[:"):
            raise re.error("classes by name are not supported")
        return re.compile(text, re.ASCII)
    except re.error as error:
        raise Error(f"the pattern {text!r} is not supported: {error}") from None


def _longest_matches(text: str, pattern: re.Pattern[str], shortest: int) -> Iterator[range]:
    start = 0
    has_choices = _HAS_CHOICES.search(pattern.pattern)
    while start <= len(text) and (found := pattern.search(text, start)):
        start, end = found.span()
        if has_choices:
            longer = range(len(text), end, -1)
            end = next((n for n in longer if pattern.fullmatch(text, start, n)), end)
        if end - start >= shortest:
            yield range(start, end)
        start = end if end - start >= max(shortest, 1) else start + 1


def _between_matches(text: str, pattern: re.Pattern[str]) -> Iterator[str]:
    start = 0
    for match in _longest_matches(text, pattern, 1):
        yield text[start : match.start]
        start = match.stop
    yield text[start:]


def _tokenize(
    x: Array, *, mark: int, mincharnum: int, pad_value: str, tokenexp: str = "",
    separators: Sequence[str] = (),
) -> Array:  # fmt: skip
    def tokens(text: str) -> list[str]:
        if list(separators) == [""] or tokenexp == ".":
            return list(text)
        if separators:
            parts = [text]
            for separator in map(_pattern, separators):
                parts = [piece for part in parts for piece in _between_matches(part, separator)]
            return [part for part in parts if len(part) >= mincharnum]
        pattern = _pattern(tokenexp)
        if mincharnum == 1 and not pattern.groups and not _HAS_CHOICES.search(tokenexp):
            return list(filter(None, pattern.findall(text)))  # The same, five times as fast.
        return [text[at.start : at.stop] for at in _longest_matches(text, pattern, mincharnum)]

    rows = list(map(tokens, x.flat))
    if mark and any(rows):
        rows = [[_START_MARK, *row, _END_MARK] for row in rows]
    return _padded(rows, x.shape, pad_value)


def _lower(text: str) -> str:
    """Letter by letter, as the C library does it."""
    return text.lower() if text.isascii() else "".join(letter.lower()[0] for letter in text)


def _upper(text: str) -> str:
    return "".join(upper if len(upper := letter.upper()) == 1 else letter for letter in text)


def _normalize(
    x: Array, *, case_change_action: str = "NONE", is_case_sensitive: int = 0,
    stopwords: Sequence[str] = (), locale: str = "",
) -> Array:  # fmt: skip
    if x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"expected a list or one row, found shape {x.shape}")
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _lower, "UPPER": _upper}
    kept = x.ravel().tolist()
    if stopwords:
        compared = changes["NONE" if is_case_sensitive else "LOWER"]
        dropped = set(map(compared, stopwords))
        kept = [text for text in kept if compared(text) not in dropped]
    return _objects(list(map(changes[case_change_action], kept)) or [""], [*x.shape[:-1], -1])


def _split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    rows: list[list[str]] = [
        text.split(delimiter or None, maxsplit) if text else [] for text in x.flat
    ]
    return _padded(rows, x.shape, ""), np.array(list(map(len, rows)), np.int64).reshape(x.shape)


def _matches(x: Array, *, pattern: str) -> Array:
    matches = _pattern(pattern).fullmatch
    return np.array([bool(matches(text)) for text in x.flat], bool).reshape(x.shape)


def _vectorize(
    x: Mapping[Any, Any], *, string_vocabulary: Sequence[str] = (),
    int64_vocabulary: Sequence[int] = (),
) -> Array:  # fmt: skip
    keys: Sequence[str | int] = string_vocabulary or int64_vocabulary
    absent = "" if isinstance(next(iter(x.values()), 0), str) else 0
    return np.array([[x.get(key, absent) for key in keys]], object)


def _cast_map(
    x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    dtype = {"TO_FLOAT": np.float32, "TO_INT64": np.int64}[cast_to]
    return np.array([[x.get(key, 0) for key in keys]]).astype(dtype)


def _reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(
        [n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape.tolist())]
    )


def _slice(x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Array:
    parts = [slice(None)] * x.ndim
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        parts[axis] = slice(starts[n], ends[n], None if steps is None else steps[n])
    return x[tuple(parts)]


#: These have no meaning on the numbers of strings.
LOOKING: dict[str, Callable[..., Any]] = {
    "RegexFullMatch": _matches,
    "StringConcat": lambda x, y: np.asarray(x + y, object),
    "StringNormalizer": _normalize,
    "StringSplit": _split,
    "ai.onnx.ml.CastMap": _cast_map,
    "ai.onnx.ml.DictVectorizer": _vectorize,
    "com.microsoft.Tokenizer": _tokenize,
}
STEPS: dict[str, Callable[..., Any]] = LOOKING | {
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": lambda x, indices, *, axis=0: np.asarray(x.take(indices, axis), x.dtype),
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "ai.onnx.ml.ArrayFeatureExtractor": lambda x, at: np.atleast_2d(x).take(at.ravel(), -1),
}
