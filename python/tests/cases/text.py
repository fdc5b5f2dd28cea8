"""Splitting, joining, editing and decoding strings."""

import numpy as np
import tensorflow as tf

from .strings import EVERY_LENGTH, MANY, NO_WORDS, WORDS, text
from .table import DEEP, bad, case, changed, i32, i64, integers, raw

SENTENCES = text(
    *(b" The  quick\tBrown fox, ", b"", b",", b" ", b"a,,b;c,", b"aaa", b"one"),
    *(
        "ΑΣ ΑΣ.Α Σ İß ǆ ﬃ".encode(),
        b"A\xff\xe2\x82B\xed\xa0\x80\xf0\x90\x80",
        b"A\0B\x01\x7f",
        "𐐀 é\n".encode(),
    ),
)
LONG = np.tile(SENTENCES, 3000)


def splits(x):
    return [
        *(
            raw.StringSplitV2(input=x, sep=sep, maxsplit=most)
            for sep, most in [("", -1), ("", 1), (",", 2), ("aa", -1)]
        ),
        *(
            raw.StringSplit(input=x, delimiter=sep, skip_empty=skips)
            for sep, skips in [(",;", True), (", ", False), ("", True)]
        ),
    ]


def edits(x):
    return [
        *(
            change(x, encoding)
            for change in (tf.strings.lower, tf.strings.upper)
            for encoding in ("", "utf-8")
        ),
        tf.strings.strip(x),
        *(tf.strings.length(x, unit) for unit in ("BYTE", "UTF8_CHAR")),
    ]


case("StringSplit", splits, SENTENCES, NO_WORDS, LONG)
case("text/edits", edits, SENTENCES, NO_WORDS, LONG, EVERY_LENGTH)


def joins(x, y):
    return [
        tf.strings.join([x, "-", y], ", "),
        *(tf.strings.reduce_join(x, axes, separator="/") for axes in (0, 1, None, [1, 0], [])),
        tf.strings.reduce_join(y, -1, keepdims=True),
    ]


TABLE = WORDS.reshape(2, 3)
case(
    "StringJoin",
    joins,
    (TABLE, TABLE[::-1]),
    (TABLE[:0],) * 2,
    (TABLE[:, :0],) * 2,
    bad(TABLE, TABLE[:1]),
)
case(
    "UnsortedSegmentJoin",
    lambda x, ids: tf.strings.unsorted_segment_join(x, ids, 3, "+"),
    (WORDS.reshape(3, 2), i32([2, 0, 2])),
    (TABLE[:0], i32([])),
    *(bad(TABLE, i32([0, n])) for n in (3, -1)),
)


def substrings(unit):
    return lambda x, first, length: tf.strings.substr(x, first, length, unit)


THREE = text("aéb".encode(), b"\x80\x80ab", b"abcd")
for unit in ("BYTE", "UTF8_CHAR"):
    case(
        f"Substr/{unit}",
        substrings(unit),
        *(
            (THREE, i32([first] * 3), i32([length] * 3))
            for first, length in [(1, 1), (-3, 2), (3, 9), (-1, 5), (0, -1)]
        ),
        (THREE, i32([1]), i32([2])),
        (THREE, i64(1), i64(2)),
        (NO_WORDS, i32([]), i32([])),
        *(bad(THREE, i32([first, 0, 0]), i32([1] * 3)) for first in (5, -5)),
    )


def ngrams(x, splits):
    ways = [([1, 2], 0, False), ([3], -1, False), ([5, 6], 1, True), ([2, 4], 5, True)]
    pads = {"separator": "__", "left_pad": "<", "right_pad": ""}
    return [
        raw.StringNGrams(
            data=x,
            data_splits=splits,
            ngram_widths=widths,
            pad_width=pad,
            preserve_short_sequences=keeps,
            **pads,
        )
        for widths, pad, keeps in ways
    ]


case(
    "StringNGrams",
    ngrams,
    (WORDS, i64([0, 0, 1, 6])),
    (NO_WORDS, i64([0, 0])),
    (MANY[:9000], np.arange(0, 9001, 9)),
    *(bad(WORDS, i64(splits)) for splits in ([0, 7], [1, 6], [0, 4, 2, 6])),
)
REALS = b" 12 |+5|-0|1.|.5|1e+2|1e400|-1e-400|1e39|0x1A|0x1.8p1|inf|-Infinity|NaN|nan(1)|-3.25E-7"
NOT_REALS = b"|.|1e|infi|1f|1 2|+-1|1\0|- 1|0x|e5|nan("
case(
    "StringToNumber/real",
    lambda x: [tf.strings.to_number(x, dtype) for dtype in ("float32", "float64")],
    text(*REALS.split(b"|")[:8], *REALS.split(b"|")[9:]),
    text(b"0" * 40 + b"1", b"0." + b"0" * 30 + b"123456789" * 5 + b"e31", b"9" * 30 + b"e-30"),
    NO_WORDS,
    MANY,
    *(bad(text(b"1", word)) for word in NOT_REALS.split(b"|")),
    bad(changed(MANY, DEEP, b"x")),
)
for dtype in ("int32", "int64", "uint32", "uint64"):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    case(
        f"StringToNumber/{dtype}",
        lambda x, dtype=dtype: tf.strings.to_number(x, dtype),
        text(b"%d" % low, b"%d" % high, b"\t+007 "),
        *(
            bad(text(word))
            for word in (b"%d" % (low - 1), b"%d" % (high + 1), b"9" * 30, b"", b"1.", b"-")
        ),
    )


def decoded(x):
    ways = [
        {"input_encoding": "UTF-8", "replace_control_characters": True, "replacement_char": 63},
        {"input_encoding": "utf8", "errors": "ignore"},
        {"input_encoding": "UTF-16-BE"},
        {"input_encoding": "UTF-32-BE"},
    ]
    return [
        *(raw.UnicodeDecodeWithOffsets(input=x, **way) for way in ways),
        tf.strings.unicode_transcode(x, "UTF-8", "UTF-16-BE"),
    ]


WIDE = text(
    b"\xd8\0\0a\xdc\0\0", b"\xd8\0\xdc", b"\xd8\0\xdc\0\xd8\0", b"\0\0\xd8\0\0\x01\0\0\0\x11\0\0\0"
)
case("UnicodeDecode", decoded, SENTENCES, WIDE, NO_WORDS, EVERY_LENGTH)
case(
    "UnicodeDecode/strict",
    lambda x: raw.UnicodeDecode(input=x, input_encoding="UTF-8", errors="strict", Tsplits="int32"),
    SENTENCES[:8],
    bad(SENTENCES),
)
CODES = i32([65, 0, 0xE9, 0x20AC, 0x1F600, 0xFFFE, -1, 0xD800, 0x110000])


def encoded(*ways):
    return lambda codes, splits: [
        raw.UnicodeEncode(
            input_values=codes, input_splits=splits, output_encoding=encoding, errors=errors
        )
        for encoding, errors in ways
    ]


case(
    "UnicodeEncode",
    encoded(("UTF-8", "replace"), ("UTF-16-BE", "ignore"), ("UTF-32-BE", "replace")),
    (CODES, i64([0, 0, 4, 9])),
    (CODES[:0], i64([0])),
    *(bad(CODES, i64(splits)) for splits in ([0, 10], [1, 9], [0, 5, 3, 9])),
)
case(
    "UnicodeEncode/strict",
    encoded(("UTF-8", "strict")),
    (CODES[:6], i64([0, 6])),
    bad(CODES, i64([0, 9])),
)
case(
    "DecodeRaw",
    lambda x: [
        tf.io.decode_raw(x, "uint8"),
        tf.io.decode_raw(x, "float32"),
        tf.io.decode_raw(x, "int16", False),
    ],
    *(text(b"abcdefgh", b"\0\0\x80?\0\0\0\xc0"), text(b"", b""), NO_WORDS),
    *(bad(text(b"abcd", b"")), bad(text(b"ab"))),
)
case(
    "DecodePaddedRaw",
    lambda x, n: raw.DecodePaddedRaw(
        input_bytes=x, fixed_length=n, out_type="int16", little_endian=False
    ),
    (WORDS, i32(4)),
    *(bad(WORDS, i32(n)) for n in (3, 0, -2)),
)


def csv(x):
    return [
        tf.io.decode_csv(x, [["none"], [1.5], tf.zeros([0], "int64")], na_value="NA"),
        tf.io.decode_csv(x, [[""], ["?"]], use_quote_delim=False, select_cols=[0, 1]),
    ]


RECORDS = text(b"a,2.5,3", b",,-7", b"NA,NA, 1", b'"say ""hi""","1e3","4"', b'\r\n"x,y",,0')
case(
    "DecodeCSV",
    csv,
    *(RECORDS, NO_WORDS, np.tile(RECORDS, 3000)),
    *(
        bad(text(x))
        for x in b'|a,1|a,1,|a,1,2,|a,1,2,3|a,x,2|a"b,1,2|"a"b,1,2|a,1,"2|a,1,2\n'.split(b"|")
    ),
)


def patterns(x):
    return [
        tf.strings.regex_replace(x, r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']', ""),
        tf.strings.regex_replace(x, r"(?i)(\pL+)\s+(\w*)", r"<\2\\\1>"),
        raw.RegexReplace(input=x, pattern=r"\b|$", rewrite="|"),
        raw.RegexReplace(input=x, pattern="a+?", rewrite=r"\0\0", replace_global=False),
        tf.strings.regex_full_match(x, "[[:alpha:],;]*"),
        raw.RegexFullMatch(input=x, pattern=".*B.*"),
    ]


case("regular expressions", patterns, SENTENCES, NO_WORDS, LONG, EVERY_LENGTH)
case(
    "StringToHashBucketStrong",
    lambda x: [
        tf.strings.to_hash_bucket_strong(x, 2**62, [1, -7]),
        tf.strings.to_hash_bucket(x, 2**62),
    ],
    *(EVERY_LENGTH, NO_WORDS, MANY),
)
case(
    "Unique/strings",
    lambda x: [
        tf.unique(x),
        tf.unique_with_counts(x, "int64"),
        raw.UniqueV2(x=x, axis=[0]),
        raw.UniqueWithCountsV2(x=x, axis=[0]),
    ],
    *(WORDS[integers(0, 6, 20)], NO_WORDS, MANY),
)
