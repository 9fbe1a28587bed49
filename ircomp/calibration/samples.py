"""Calibration samples: from what a user gives to checked calls."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ircomp import frontends
from ircomp.analysis.signatures import signature_of
from ircomp.dtypes import named_dtype
from ircomp.errors import Error
from ircomp.frontends.checkpoint import hub
from ircomp.frontends.checkpoint.tokenizer import encode, load_tokenizer, require_tokenizers
from ircomp.ir import Array, Module
from ircomp.runtime.signature import Signature, checked_arguments, in_order

#: Text is cut into calls of so many tokens, and only so many of those are used, spread over it.
_TOKENS_PER_CALL = 128
_MOST_TEXT_CALLS = 128


class Sample(NamedTuple):
    """The arguments of one call by name, and what errors call it."""

    name: str
    arguments: Mapping[str, Any]


class Call(NamedTuple):
    sample: str
    function: str
    arguments: list[Array]


def _from_npz(path: str) -> Sample:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return Sample(path, dict(arrays))
    except Exception as error:  # A damaged member fails in zipfile, zlib or NumPy, in many ways.
        raise Error(f"{path} is not a sound .npz file ({error})") from None


def _from_text(path: str, source: object) -> list[Sample]:
    if not isinstance(source, str | os.PathLike) or frontends.format_of(source) != "checkpoint":
        wanted = "a sample holds a call's arguments by name, and only a checkpoint takes text"
        raise Error(f"{path} is not an .npz file: {wanted}")
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{path} is neither an .npz file nor text in UTF-8") from None
    require_tokenizers("calibrating with text")
    from ircomp.frontends.checkpoint.text_settings import text_settings

    checkpoint = hub.local_path(os.fspath(source))
    settings = text_settings(checkpoint)
    length = min(_TOKENS_PER_CALL, settings["context"])
    encoded = encode(load_tokenizer(checkpoint, settings), text)
    if not text.strip() or all(encoded.special_tokens_mask):
        raise Error(f"{path} has no text")
    # What the tokenizer puts before a text goes before each call's.
    lead = encoded.ids[: encoded.special_tokens_mask.index(0)]
    ids = encoded.ids[len(lead) :]
    step = max(length - len(lead), 1)
    starts = range(0, len(ids), step)
    starts = starts[:: -(-len(starts) // _MOST_TEXT_CALLS)]
    calls = (np.array([lead + ids[at : at + step]], np.int64) for at in starts)
    return [Sample(f"{path}, from token {at}", {"input_ids": x}) for at, x in zip(starts, calls)]


def read_samples(given: object, source: object) -> Iterator[Sample]:
    """``given`` is a mapping, a path, or an iterable of those."""
    is_single = isinstance(given, str | os.PathLike | Mapping) or not isinstance(given, Iterable)
    items: Any = [given] if is_single else given
    for number, item in enumerate(items):
        if isinstance(item, Mapping):
            yield Sample(f"calibration sample {number}", dict(item))
        elif not isinstance(item, str | os.PathLike):
            wanted = "a call's arguments by name, or the path of a file"
            raise Error(f"calibration sample {number} must be {wanted}, not {type(item).__name__}")
        else:
            path = os.fspath(item)
            try:
                Path(path).open("rb").close()
                is_npz = path.endswith(".npz") or zipfile.is_zipfile(path)
                yield from [_from_npz(path)] if is_npz else _from_text(path, source)
            except OSError as error:
                raise Error(f"cannot read {path}: {error.strerror}") from None


def _names(signature: Signature) -> list[str]:
    if signature.edge:
        return signature.translator().inputs
    return [port.name for port in signature.arguments]


def _typed(given: Any, dtype: str) -> Any:
    """NumPy saves the types of ``ml_dtypes`` as plain bytes."""
    is_untyped = isinstance(given, np.ndarray) and given.dtype.name.startswith("void")
    fits = is_untyped and given.itemsize == named_dtype(dtype).itemsize
    return given.view(named_dtype(dtype)) if fits else given


def _call(sample: Sample, signature: Signature) -> Call:
    given = in_order(signature, [], sample.arguments, _names(signature))
    if signature.edge and (translator := signature.translator()).changes_inputs:
        given = translator.arguments(given)[0]
    given = [_typed(x, port.dtype) for x, port in zip(given, signature.arguments)]
    arrays = checked_arguments(signature, given)
    for port, array in zip(signature.arguments, arrays):
        if not np.isfinite(array).all():
            raise Error(f"{port.name!r} has a NaN or an infinity")
    # A generator of samples may fill the same arrays again.
    return Call(sample.name, signature.name, [array.copy() for array in arrays])


def calls_of(samples: Iterable[Sample], module: Module) -> list[Call]:
    """A sample is a call of each public function that it fits."""
    signatures = [signature_of(f) for f in module.functions if f.public]
    calls = []
    for sample in samples:
        own = []
        problems = []
        # The error is that of the function whose names come closest.
        for signature in sorted(signatures, key=lambda s: len(sample.arguments.keys() ^ _names(s))):
            try:
                own.append(_call(sample, signature))
            except Error as error:
                problems.append(error.message)
        if not own:
            raise Error(f"{sample.name}: {problems[0] if problems else 'no function is public'}")
        calls += own
    return calls
