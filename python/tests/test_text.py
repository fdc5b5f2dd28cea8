"""Text models, and the matcher and the parsers against TensorFlow on random input."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from cases import features
from cases.strings import WORDS
from harness import assert_agrees, assert_outputs, named, oracle, save, served, trace, tuned
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_sparse_ext as tse

STRINGS = [None], "string"
CORPUS = ["The quick, brown fox!", "the lazy dog; THE end", "Où est le café?"]
SENTENCES = np.array(
    [b"The fox, the DOG", b"", b" \t!", "CAFÉ où".encode(), b"\xff the\0end"], object
)


@pytest.mark.parametrize(
    "options",
    [
        {"output_sequence_length": 4},
        {"split": "character", "standardize": "lower"},
        {"output_mode": "count", "ngrams": 3},
        {"output_mode": "multi_hot", "sparse": True, "ngrams": (2,)},
        {"output_mode": "tf_idf", "standardize": "strip_punctuation"},
        {"ragged": True},
    ],
    ids=str,
)
def test_text_vectorization(tmp_path, options):
    layer = keras.layers.TextVectorization(**options)
    layer.adapt(CORPUS)
    layer(CORPUS)

    def serve(x):
        parts = tf.nest.flatten(layer(x), expand_composites=True)
        return {f"y{i}": part for i, part in enumerate(parts)}

    archive = keras.export.ExportArchive()
    archive.track(layer)
    archive.add_endpoint("serve", serve, [tf.TensorSpec(*STRINGS, "x")])
    archive.write_out(str(tmp_path), verbose=False)
    ours, theirs = tuned(tmp_path), served(tmp_path)
    for batch in (SENTENCES, SENTENCES[1:2], np.tile(SENTENCES, 400)):
        assert_outputs(ours(x=batch), theirs(x=batch))


ATOMS = [*"abé._ ", r"\w", r"\S", "[^a]", "[a-c\n]", r"\pL", r"\x{212a}", "k", r"\Q.a\E", "{"]
TESTS = ["^", "$", r"\b", r"\B", r"\A", r"\z", ""]
REPEATS = ["*", "+", "?", "*?", "+?", "??", "{2}", "{1,2}", "{0,2}?", "{2,}"]
GROUPS = ["(", "(?:", "(?i:", "(?s:", "(?m:", "(?U:", "((?i)"]


def compounds(parts):
    return st.one_of(
        st.lists(parts, min_size=2, max_size=3).map("".join),
        st.lists(parts, min_size=2, max_size=3).map("|".join),
        st.builds(
            "{}{}){}".format, st.sampled_from(GROUPS), parts, st.sampled_from(["", *REPEATS])
        ),
    )


REPEATED = st.builds(str.__add__, st.sampled_from(ATOMS), st.sampled_from(["", "", *REPEATS]))
PATTERNS = st.recursive(REPEATED | st.sampled_from(TESTS), compounds, max_leaves=7)
PIECES = [
    *(x.encode() for x in "aaabbAK_ .\néÉ\u212a{😀"),
    b"\xff",
    b"\xc3",
    b"\xa9",
    b"\xe0\x80\x80",
]


def random_strings(pieces, count, longest):
    rng = np.random.default_rng(0)
    picks = (rng.integers(len(pieces), size=rng.integers(longest)) for _ in range(count))
    return np.array([b"".join(pieces[i] for i in own) for own in picks], object)


SUBJECTS = random_strings(PIECES, 400, 9)


@settings(max_examples=12)
@given(several=st.lists(PATTERNS, min_size=8, max_size=8))
def test_the_matcher(several):
    def function(x):
        replaced = [tf.strings.regex_replace(x, f"(){own}()", r"<\2|\0>") for own in several]
        return [*replaced, *(tf.strings.regex_full_match(x, own) for own in several)]

    assert_agrees(tuned(trace(function, STRINGS)), named(SUBJECTS), oracle(function, SUBJECTS))


def test_the_matcher_takes_linear_time():
    """Backtracking would never finish, and searching anew after each match would take hours."""
    model = tuned(trace(lambda x: tf.strings.regex_replace(x, "(a+)+b|a", "c"), STRINGS))
    assert model(x0=[b"a" * 5_000_000])["output_0"][0] == b"c" * 5_000_000


@pytest.mark.parametrize(
    ("pattern", "rewrite", "error", "message"),
    [
        (".{30}a", "", tse.UnsupportedOpError, "automaton is too large"),
        (r"\C", "", tse.UnsupportedOpError, "single bytes"),
        ("a", r"\n", tse.UnsupportedOpError, "backslash in the rewrite"),
        ("a(?=b)", "", tse.InvalidModelError, "is not valid"),
        ("(" * 900 + ")" * 900, "", tse.UnsupportedOpError, "nesting"),
    ],
    ids=range(5),
)
def test_patterns_that_are_refused(pattern, rewrite, error, message):
    with pytest.raises(error, match=f"(?s)StaticRegexReplace.*{message}"):
        tse.from_tensorflow(trace(lambda x: tf.strings.regex_replace(x, pattern, rewrite), STRINGS))


def test_a_list_of_stop_words():
    words = random_strings([bytes([x]) for x in b"abcdefgh"], 200, 7)
    pattern, x = rb"(?i)\b(%s)\b ?" % b"|".join(filter(None, words)), words[:-1] + b" A" + words[1:]
    function = trace(lambda x: tf.strings.regex_replace(x, pattern, ""), STRINGS)
    assert_agrees(tuned(function), named(x), oracle(function, x))


def test_the_case_of_every_character():
    codes = [*range(1, 0xD800), *range(0xE000, 0x110000)]
    x = np.array(
        ["".join(map(chr, codes[i : i + 99])).encode() for i in range(0, len(codes), 99)], object
    )
    function = trace(
        lambda x: [tf.strings.lower(x, "utf-8"), tf.strings.upper(x, "utf-8")], STRINGS
    )
    assert_agrees(tuned(function), named(x), oracle(function, x))


@pytest.mark.parametrize(
    ("function", "pieces"),
    [
        (
            lambda x: tf.strings.to_number(x, "float64"),
            b"0 1 9 12345678 . . - + e E x p inf nan \t",
        ),
        (lambda x: tf.strings.to_number(x, "int32"), b"0 7 2147 483648 - + \t ."),
        (lambda x: tf.io.decode_csv(x, [["d"], ["e"]]), b'a , , " " "" \n \r'),
        (lambda x: tf.io.decode_csv(x, [["d"]], select_cols=[1]), b'a , , " " "" \n \r'),
    ],
    ids=["real", "integer", "csv", "selected column"],
)
def test_random_text_is_read_or_refused_as_in_tensorflow(function, pieces):
    model = tuned(trace(function, STRINGS))
    for x in random_strings(pieces.split(b" "), 1500, 7)[:, None]:
        print(x)
        assert_agrees(model, named(x), oracle(function, x))


def damaged(rng, record):
    data, place = bytearray(record), rng.integers(len(record))
    if rng.random() < 0.2:
        return bytes(data[:place])
    data[place] = rng.choice(
        [0, 1, 2, 10, 18, 26, 127, 128, 255, data[place] ^ 1, rng.integers(256)]
    )
    return bytes(data)


@pytest.mark.parametrize(
    ("function", "records"),
    [
        (features.parse_sequences, features.SEQUENCES),
        (features.decode_every, features.MESSAGES[::2]),
    ],
    ids=["SequenceExample", "DecodeProto"],
)
def test_damaged_records(function, records):
    """TensorFlow's parsers overlook some damage, so ours may refuse more. They never differ."""
    model, rng, both, only = tuned(trace(function, STRINGS)), np.random.default_rng(0), 0, []
    for _ in range(1500):
        x = np.array([damaged(rng, records[rng.integers(len(records))])], object)
        expected = oracle(function, x)
        if b"\x9a\x01\x00" in x[0]:  # an empty packed run is valid, but TensorFlow miscounts it
            continue
        try:
            actual = model(x0=x)
        except tse.InvalidInputError:
            only += [x[0]] * (expected is not None)
            continue
        print(x)
        assert expected is not None
        assert_outputs(actual, expected)
        both += 1
    assert both > 150 and len(only) < both / 5


def test_mutable_tables_have_what_they_were_saved_with(tmp_path):
    words = tf.lookup.experimental.MutableHashTable("string", "int64", -1)
    rows = tf.lookup.experimental.MutableHashTable("int64", "float32", [0.5, 1.5])
    dense = tf.lookup.experimental.DenseHashTable("string", "int64", -2, "empty", "deleted")
    unfilled = tf.lookup.experimental.MutableHashTable("string", "int32", 7)
    for table in (words, dense):
        table.insert(WORDS, np.arange(6))
        table.remove(WORDS[:1])
    rows.insert(np.int64([1, 3]), np.float32([[1, 2], [3, 4]]))

    def serve(x):
        own_defaults = words.lookup(x, tf.cast(tf.strings.length(x), "int64"))
        found = [own_defaults, rows[words[x]], dense[x], dense.size(), unfilled[x]]
        return {f"y{i}": y for i, y in enumerate(found)}

    folder = save(
        tmp_path,
        serve,
        tf.TensorSpec(*STRINGS, "x"),
        words=words,
        rows=rows,
        dense=dense,
        unfilled=unfilled,
    )
    model = tuned(folder)
    assert_outputs(model(x=WORDS), served(folder)(x=WORDS))
    with pytest.raises(tse.InvalidInputError, match="empty or deleted key"):
        model(x=["deleted"])


def test_formatted_text_is_only_for_assertions():
    with pytest.raises(tse.UnsupportedOpError, match="formatted text"):
        tse.from_tensorflow(trace(lambda x: tf.strings.format("{}", x), ([], "int32")))


def test_boosted_trees_bucketize():
    """TensorFlow no longer has its kernel, which took the first boundary that is not lower."""

    def function(x, bounds):
        return tf.raw_ops.BoostedTreesBucketize(float_values=[x], bucket_boundaries=[bounds])

    model, x = tuned(trace(function, *[([None], "float32")] * 2)), [0, 1, 1.5, 3, 4, np.nan]
    assert model(x0=x, x1=[1, 2, 3])["output_0"].tolist() == [0, 0, 1, 2, 2, 0]
    assert model(x0=x, x1=[])["output_0"].tolist() == [0] * 6
