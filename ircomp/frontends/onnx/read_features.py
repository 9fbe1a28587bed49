"""The ops of ``ai.onnx.ml`` that prepare features, and TfIdfVectorizer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ircomp import lib
from ircomp.errors import OUT_OF_RANGE, Error
from ircomp.frontends.onnx.classical import (
    Listed,
    data_of,
    entries,
    integers_or_strings,
    ml,
    rows_of_features,
    table,
)
from ircomp.frontends.onnx.readers import Node, choice, reads, require_rank
from ircomp.frontends.onnx.strings import Maps, Strings
from ircomp.ir import F32, F64, I32, I64, Array, index
from ircomp.lib.formula import Term
from ircomp.lib.lookup import place_among, to_round_length
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require


def _per_feature(node: Node, given: Listed, x: Tensor) -> Tensor:
    """One value for all features, or one for each."""
    count = x.shape[1] if x.rank > 1 else index.product(x.shape)
    is_fitting = len(given) in (1, count) or (len(given) and not isinstance(count, int))
    require(is_fitting, f"expected 1 or {count} values, found {len(given)}")
    return table(node, given, x.element).reshape([len(given)] if x.rank else [])


@reads(ml("Scaler"))
def scaler(x: Tensor, *, node: Node, offset: Listed = (0,), scale: Listed = (1,)) -> Tensor:
    x = x if x.element is F64 else x.to(F32)
    return ((x - _per_feature(node, offset, x)) * _per_feature(node, scale, x)).to(F32)


@reads(ml("Imputer"))
def imputer(
    x: Tensor, *, node: Node, replaced_value_float: float, replaced_value_int64: int,
    imputed_value_floats: Listed = (), imputed_value_int64s: Listed = (),
) -> Tensor:  # fmt: skip
    is_float = x.element.kind == "float"
    replaced = replaced_value_float if is_float else replaced_value_int64

    def imputed(value: Term, instead: Term) -> Term:
        is_missing = value.is_nan() if np.isnan(replaced) else value.equals(replaced)
        return is_missing.select(instead, value)

    values = imputed_value_floats if is_float else imputed_value_int64s
    return lib.apply(imputed, x, _per_feature(node, values, x))


@reads(ml("Binarizer"))
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    wide = x if x.element is F32 else x.to(F64)
    return lib.apply(lambda value: (value > threshold).cast(x.element), wide)


@reads(ml("Normalizer"))
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    rows = rows_of_features(x)
    norms = {
        "MAX": lambda: lib.maximum_of(rows, [1]),
        "L1": lambda: lib.sum_of(lib.apply(abs, rows), [1]),
        "L2": lambda: lib.apply(lambda total: total.math("sqrt"), lib.sum_of(rows * rows, [1])),
    }
    divisors = lib.apply(lambda n: n.equals(0).select(n.like(1), n), choice(norms, norm)())
    return (rows / divisors).reshape(x.shape)


@reads(ml("ArrayFeatureExtractor"))
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    require(x.rank, "its input must have an axis")
    listed = indices.reshape([index.product(indices.shape)])
    listed = lib.checked_between(listed, 0, x.shape[-1] - 1, f"an index {OUT_OF_RANGE}")
    return lib.take(x.unsqueeze(0) if x.rank == 1 else x, listed, -1)


@reads(ml("FeatureVectorizer"))
def feature_vectorizer(*inputs: Tensor, inputdimensions: Listed) -> Tensor:
    require(len(inputdimensions) == len(inputs), "expected a size for each input")
    parts = []
    for x, size in zip(inputs, map(int, inputdimensions)):
        rows = x.reshape([x.shape[0], index.product(x.shape[1:])]) if x.rank > 2 else x
        rows = rows_of_features(rows)
        parts.append(lib.pad_axis(rows, 1, 0, size - rows.shape[1]))
    return lib.concatenate(parts, 1)


@reads(ml("ZipMap"))
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Maps:
    keys: Sequence[int | str] = classlabels_strings or classlabels_int64s
    rows = rows_of_features(x)
    return Maps(x.b, rows.reshape([rows.shape[0], len(keys)]).value, keys=keys)


def _require_alike(x: Tensor, keys: Tensor) -> None:
    if isinstance(x, Strings) != isinstance(keys, Strings):
        wanted = "strings" if isinstance(keys, Strings) else "numbers"
        raise Error(f"its input must hold {wanted}")


def _mapped(x: Tensor, keys: Tensor, values: Tensor, default: Tensor) -> Tensor:
    _require_alike(x, keys)
    require(keys.shape == values.shape, "expected a value for each key")
    is_alike = isinstance(default, Strings) == isinstance(values, Strings)
    require(is_alike and len(data_of(default)) == 1, "expected a default like one of its values")
    listed = np.append(data_of(values), data_of(default).astype(values.element.dtype))
    results = lib.constant(x.b, to_round_length(listed), values.element)
    places = place_among(x, data_of(keys))
    return entries(Strings.of(results) if isinstance(values, Strings) else results, places)


@reads(ml("CategoryMapper"))
def category_mapper(
    x: Tensor, *, node: Node, cats_int64s: Listed, cats_strings: Sequence[str],
    default_int64: int, default_string: str,
) -> Tensor:  # fmt: skip
    integers = table(node, cats_int64s, I64)
    strings = node.vocabulary.constant(x.b, cats_strings)
    if isinstance(x, Strings):
        return _mapped(x, strings, integers, table(node, [default_int64], I64))
    return _mapped(x, integers, strings, node.vocabulary.constant(x.b, [default_string]))


@reads(ml("LabelEncoder"))
def label_encoder(
    x: Tensor, *, node: Node, default_int64: int, default_string: str, default_float: float = 0,
    default_tensor: Tensor | None = None, classes_strings: Sequence[str] = (),
    keys_floats: Listed = (), keys_int64s: Listed = (), keys_strings: Sequence[str] = (),
    values_floats: Listed = (), values_int64s: Listed = (), values_strings: Sequence[str] = (),
    keys_tensor: Tensor | None = None, values_tensor: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if classes_strings:  # The first version.
        return category_mapper(
            x, node=node, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings,
            default_int64=default_int64, default_string=default_string,
        )  # fmt: skip

    def listed(floats: Listed, integers: Listed, strings: Sequence[str], what: str) -> Tensor:
        if len(floats):
            return table(node, floats)
        return integers_or_strings(node, integers, strings, f"{what} of floats,")

    keys = keys_tensor or listed(keys_floats, keys_int64s, keys_strings, "keys")
    values = values_tensor or listed(values_floats, values_int64s, values_strings, "values")
    default: Tensor
    if isinstance(values, Strings):
        default = node.vocabulary.constant(x.b, [default_string])
    else:
        number = default_float if values.element.kind == "float" else default_int64
        default = table(node, [number], values.element)
    return _mapped(x, keys, values, default_tensor or default)


@reads(ml("OneHotEncoder"))
def one_hot_encoder(
    x: Tensor, *, node: Node, zeros: int, cats_int64s: Listed = (), cats_strings: Sequence[str] = ()
) -> Tensor:
    categories = integers_or_strings(node, cats_int64s, cats_strings, "categories")
    _require_alike(x, categories)
    count = categories.shape[0]
    places = place_among(x.to(I64), data_of(categories))
    if not zeros:
        places = lib.checked_between(places, 0, count - 1, "a category is unknown")
    return lib.apply(
        lambda place: place.equals(lib.loop_index(x.b, x.rank).cast(I32)).cast(F32),
        places.unsqueeze(-1).broadcast_to([*x.shape, count]),
    )


def _gram_places(tokens: Tensor, grams: Array, gap: int) -> Tensor:
    """For each start in each row: which of the ``grams`` its tokens are, ``gap`` apart, or else
    their count. A prefix and the next token are looked up as one number."""
    count, length = grams.shape
    words = np.unique(grams)
    starts = index.maximum(tokens.shape[1] - (length - 1) * gap, 0)
    known = lib.pad_axis(place_among(tokens, words).to(I64), 1, 0, (length - 1) * gap)
    found = lib.full(tokens.b, [1, 1], I64, 0)
    prefixes = np.zeros(count, np.int64)
    for step in range(length):
        longer = prefixes * (len(words) + 1) + np.searchsorted(words, grams[:, step])
        distinct, prefixes = np.unique(longer, return_inverse=True)
        keys = found * (len(words) + 1) + known.slice(1, step * gap, starts)
        found = place_among(keys, longer if step == length - 1 else distinct).to(I64)
    return found


@reads("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor, *, node: Node, mode: str, min_gram_length: int, max_gram_length: int,
    max_skip_count: int, ngram_counts: Listed, ngram_indexes: Listed, pool_int64s: Listed = (),
    pool_strings: Sequence[str] = (), weights: Listed = (),
) -> Tensor:  # fmt: skip
    require_rank(x, "X", 1, 2)
    pool = integers_or_strings(node, pool_int64s, pool_strings, "a pool")
    _require_alike(x, pool)
    is_counted, is_weighted = choice({"TF": (1, 0), "IDF": (0, 1), "TFIDF": (1, 1)}, mode)
    require(len(ngram_indexes) and min(ngram_indexes) >= 0, "its n-grams have no places")
    tokens = (x if x.rank == 2 else x.unsqueeze(0)).to(I64)
    width = int(max(ngram_indexes)) + 1
    rows = tokens.shape[0]
    first = 0
    hits = []
    for length, listed in enumerate(np.split(data_of(pool), ngram_counts)[1:], 1):
        columns = ngram_indexes[first : first + len(listed) // length]
        require(len(listed) == len(columns) * length, "its pool does not fit its n-grams")
        first += len(columns)
        if len(columns) and min_gram_length <= length <= max_gram_length:
            places = table(node, np.append(columns, width), I64)  # The last takes all misses.
            for gap in range(1, 2 if length == 1 else max_skip_count + 2):
                hits.append(entries(places, _gram_places(tokens, listed.reshape(-1, length), gap)))
    counts = lib.full(x.b, [rows, width + 1], F32, 0)
    if hits:
        joined = lib.concatenate(hits, 1)
        ones = lib.full(x.b, joined.shape, F32, 1)
        counts = lib.put_along_axis(counts, joined, ones, 1, Term.__add__)
    y = counts.slice(1, 0, width)
    y = y if is_counted else lib.apply(lambda count: count.min(1), y)
    if is_weighted and len(weights):
        require(len(weights) == len(ngram_indexes), "expected a weight for each n-gram")
        by_column = np.zeros(width)
        by_column[ngram_indexes] = weights
        y = y * table(node, by_column)
    return y if x.rank == 2 else y.reshape([width])
