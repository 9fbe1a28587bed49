"""The other ops of ``ai.onnx.ml``, and those on text, against ONNX Runtime."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper, parser
from onnx_models import assert_same, by_runtime, one_node, results_of

import ircomp

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def listed(count):
    return floats(count).tolist()


def texts(*rows):
    return np.array(rows, object)


X, INTEGERS = floats(9, 4), RNG.integers(-2, 5, (3, 12))
HOLES = np.where(X > 0.5, np.nan, X)
WORDS = texts(["b", "", "é"], ["other", "a", "b"])
PROSE = texts("The train's  late, ab abc", "", "Ça va ΣΑΣ; a b")
SVM = {"support_vectors": listed(24), "kernel_params": [0.3, 0.5, 3.0]}
PAIR = SVM | {"classlabels_ints": [4, 2], "vectors_per_class": [2, 4], "rho": [0.1]}
THREE = SVM | {"classlabels_strings": [*"abc"], "vectors_per_class": [1, 3, 2], "rho": listed(3)}
THREE |= {"coefficients": listed(12), "kernel_type": "RBF"}
GRAMS = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "ngram_counts": [0, 2, 8]}
GRAMS |= {"pool_int64s": [1, 4, 1, 2, 0, 0, -2, 3, 3, 2, 1, 4, 0, 1], "weights": listed(7)}
TOKENS = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
LOGISTIC = {"post_transform": "LOGISTIC"}
ML, TOKENIZER = "ai.onnx.ml.", "com.microsoft.Tokenizer"
CASES = [
    (
        ML + "LinearRegressor",
        [X],
        1,
        {"targets": 2, "coefficients": listed(8), "post_transform": "LOGISTIC"},
    ),
    (
        ML + "LinearRegressor",
        [X],
        1,
        {"coefficients": [0.05] * 4, "intercepts": [0.5], "post_transform": "PROBIT"},
    ),
    (
        ML + "LinearClassifier",
        [X],
        2,
        {"coefficients": listed(4), "intercepts": [0.1], "classlabels_strings": ["no", "yes"]},
    ),
    (
        ML + "LinearClassifier",
        [HOLES],
        2,
        {"coefficients": listed(12), "intercepts": listed(3), "classlabels_ints": [5, 1, 3]},
    ),
    (
        ML + "SVMRegressor",
        [X],
        1,
        SVM | {"n_supports": 6, "coefficients": listed(6), "rho": [0.2], "kernel_type": "POLY"},
    ),
    (ML + "SVMClassifier", [X], 2, PAIR | {"coefficients": listed(6), "kernel_type": "SIGMOID"}),
    (ML + "SVMClassifier", [X], 2, THREE),
    (ML + "SVMClassifier", [X], 2, PAIR | LOGISTIC | {"coefficients": [1.0, -1.0] * 3}),
    (
        ML + "LinearClassifier",
        [X],
        2,
        LOGISTIC | {"coefficients": [0.5] * 4, "intercepts": [0.1], "classlabels_ints": [4, 5]},
    ),
    (ML + "SVMClassifier", [X], 2, THREE | {"prob_a": listed(3), "prob_b": listed(3)}),
    (ML + "Scaler", [INTEGERS], 1, {"offset": listed(12), "scale": listed(12)}),
    (
        ML + "Imputer",
        [HOLES],
        1,
        {"imputed_value_floats": listed(4), "replaced_value_float": np.nan},
    ),
    (ML + "Imputer", [INTEGERS], 1, {"imputed_value_int64s": [9], "replaced_value_int64": 2}),
    (ML + "Binarizer", [X], 1, {"threshold": 0.25}),
    *((ML + "Normalizer", [X * (X[:, :1] > 0)], 1, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    (ML + "ArrayFeatureExtractor", [WORDS[0], np.int64([[2], [0]])], 1, {}),
    (ML + "FeatureVectorizer", [X, X], 1, {"inputdimensions": [6, 3]}),
    (ML + "OneHotEncoder", [INTEGERS], 1, {"cats_int64s": [3, -1, 10**12]}),
    (ML + "OneHotEncoder", [WORDS], 1, {"cats_strings": ["é", "b"]}),
    (ML + "CategoryMapper", [INTEGERS], 1, {"cats_int64s": [1, 2], "cats_strings": ["a", "b"]}),
    (ML + "LabelEncoder", [WORDS], 1, {"keys_strings": ["b", ""], "values_floats": [1.5, 2.5]}),
    (
        ML + "LabelEncoder",
        [HOLES],
        1,
        {"keys_floats": HOLES[:2].ravel().tolist()[:5], "values_int64s": [7] * 5},
    ),
    *(
        (
            "TfIdfVectorizer",
            [INTEGERS],
            1,
            GRAMS | {"mode": mode, "ngram_indexes": [6, 0, 1, 5, 3, 2, 4]},
        )
        for mode in ("TF", "IDF", "TFIDF")
    ),
    (TOKENIZER, [PROSE], 1, TOKENS | {"tokenexp": r"\w+", "mark": 1}),
    (TOKENIZER, [PROSE], 1, TOKENS | {"tokenexp": "a|ab|(abc)"}),
    (TOKENIZER, [PROSE], 1, TOKENS | {"separators": [" ", "[,;]"], "mincharnum": 2}),
    ("StringNormalizer", [PROSE], 1, {"case_change_action": "LOWER", "locale": "C.UTF-8"}),
    ("StringNormalizer", [WORDS[1]], 1, {"stopwords": ["A"], "locale": "C.UTF-8"}),
    ("StringSplit", [PROSE], 2, {"delimiter": " ", "maxsplit": 3}),
    ("StringConcat", [WORDS, WORDS[0]], 1, {}),
    ("RegexFullMatch", [WORDS], 1, {"pattern": r"\w"}),
    ("Equal", [WORDS, WORDS[::-1, ::-1]], 1, {}),
    ("com.microsoft.CDist", [X, X[:5]], 1, {"metric": "sqeuclidean"}),
]


@pytest.mark.parametrize(("op", "operands", "outputs", "attributes"), CASES)
def test_as_in_onnx_runtime(op, operands, outputs, attributes):
    pytest.importorskip("onnxruntime")
    model, inputs = one_node(op, operands, outputs, dynamic=True, **attributes)
    for entry in model.opset_import:
        entry.version = 4 if entry.domain == "ai.onnx.ml" else entry.version
    assert_same(results_of(ircomp.interpret(model), inputs), by_runtime(model, inputs))


def classifier():
    """Which of two words a text has more often."""
    return parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3, "com.microsoft" : 1]>
    g (string[n,1] text, float[n,1] weight) => (label, shares, same) <int64[1] flat = {-1}> {
      list = Reshape(text, flat)
      lower = StringNormalizer<case_change_action="LOWER">(list)
      words = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="#", separators=[" "]>(lower)
      counts = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0,
        ngram_counts=[0], ngram_indexes=[0, 1], pool_strings=["thé", "tea"]>(words)
      x = Mul(counts, weight)
      label, scores = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 0.0, 0.0, 1.0],
        intercepts=[0.0, 0.0], classlabels_strings=["français", "a\\"b"]>(x)
      shares = ai.onnx.ml.ZipMap<classlabels_strings=["fr", "en"]>(scores)
      same = Identity(text)
    }""")


def test_the_edge_survives_text_a_library_and_a_pickle(tmp_path):
    module = ircomp.parse(str(ircomp.read(classifier())))
    (tmp_path / "m.ir").write_text(str(module))
    ircomp.build(tmp_path / "m.ir", tmp_path / "m.so")
    loaded, text = ircomp.load(tmp_path / "m.so"), [["THÉ ou thé"], ["more tea"]]
    for program in (ircomp.interpret(module), loaded, pickle.loads(pickle.dumps(loaded))):
        results = program["main"](np.array(text), weight=[[1], [3]])
        assert results["label"].tolist() == ["français", 'a"b']
        assert results["shares"] == [{"fr": 2, "en": 0}, {"fr": 0, "en": 3}]
        assert results["same"].tolist() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((1, 1)), [[1]]), "'text' must hold strings, not float64"),
        ((["tea"], [[1]]), r"must be strings of shape \(\?, 1\)"),
        (([["tea"]],), "'weight' is missing"),
        (([["tea"]], [[1]], 3), "takes 2 arguments, not 3"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(ircomp.Error, match=message):
        ircomp.interpret(classifier())["main"](*arguments)


def test_a_map_is_an_input():
    model, _ = one_node(ML + "DictVectorizer", [X], string_vocabulary=["a", "b", "c"])
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.STRING, values))
    found = ircomp.interpret(model)["main"]({"c": 2, "a": 0.5, "other": 1})
    assert_same([found], [np.float32([[0.5, 0, 2]])])


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("Cast", {"to": TensorProto.FLOAT}, "strings cannot be cast to numbers"),
        ("Neg", {}, "Neg is not supported on strings"),
        (ML + "OneHotEncoder", {"cats_int64s": [1]}, "its input must hold numbers"),
        ("RegexFullMatch", {"pattern": r"\pL"}, "the pattern .* is not supported"),
    ],
)
def test_the_numbers_of_strings_never_leak(op, attributes, message):
    with pytest.raises(ircomp.Error, match=message):
        ircomp.read(one_node(op, [WORDS], **attributes)[0])
