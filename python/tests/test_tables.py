"""Models called with tables, and `tvm-sparse run` on tables in files."""

import csv
import gzip
import io
import itertools
import json
import os
import pty
import signal
import subprocess
import sys
import time

import hypothesis
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from harness import assert_close, assert_outputs, save, trace
from hypothesis import strategies as st

import tvm_sparse_ext as tse
from tvm_sparse_ext.tools.cli import main
from tvm_sparse_ext.tools.tables import delimited
from tvm_sparse_ext.tools.tables.scoring import table_writer
from tvm_sparse_ext.tools.tables.source import rebatched

ROWS = {
    "user": ["007", "b", "c"],
    "ids": [[3, 7], [], [99]],
    "age": [1.5, -2.0, float("inf")],
    "item": [2**53 + 1, 0, 4],
    "city": ["Zürich", "", "2020-01-01"],
}
HEADER = "user,ids,age,item,city\n"
CSV = f'{HEADER}007,"[3, 7]",1.5,9007199254740993,Zürich\nb,[],-2,0,\nc,[99],inf,4,2020-01-01\n'
LINES = "".join(
    json.dumps(dict(zip(ROWS, row, strict=True)), ensure_ascii=False) + "\n"
    for row in zip(*ROWS.values(), strict=True)
)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    """The artefact, and TensorFlow's outputs for `ROWS`."""
    table, folder = (
        tf.Variable(tf.random.normal([100, 2], seed=0)),
        tmp_path_factory.mktemp("model"),
    )

    def serve(ids, age, item, city):
        pooled = tf.reduce_sum(tf.gather(table, ids), 1)
        score = tf.sigmoid(age) + tf.cast(tf.strings.length(city), tf.float32)[:, None]
        return {"pooled": pooled, "score": score, "odd": item % 2}

    specs = [
        tf.RaggedTensorSpec([None, None], tf.int64),
        tf.TensorSpec([None, 1]),
        *(tf.TensorSpec([None], dtype) for dtype in ("int64", "string")),
    ]
    tse.compile(save(folder / "source", serve, *specs, table=table)).save(folder / "model.tvm")
    dense = tf.constant(ROWS["age"])[:, None], tf.constant(ROWS["item"], tf.int64), ROWS["city"]
    outputs = serve(tf.ragged.constant(ROWS["ids"], tf.int64), *dense)
    return str(folder / "model.tvm"), {name: x.numpy() for name, x in outputs.items()}


@pytest.fixture
def run(scorer, tmp_path, capfd):
    """Gives the output's table, or the error."""

    def run(name, content, *options, output="out.parquet"):
        path = tmp_path / name
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path, row_group_size=2)
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        before = set(tmp_path.iterdir())
        if main(["run", scorer[0], "--inputs", str(path), "-o", str(tmp_path / output), *options]):
            assert set(tmp_path.iterdir()) == before
            return capfd.readouterr().err
        return pq.read_table(tmp_path / output) if output.endswith("parquet") else tmp_path / output

    return run


def assert_scores(table, expected):
    assert isinstance(table, pa.Table), table
    for name, array in expected.items():
        assert_close(np.array(table[name].to_pylist(), array.dtype).reshape(array.shape), array)


@pytest.mark.parametrize("kind", [pa.table, pa.record_batch, pd.DataFrame])
def test_a_model_takes_the_columns_it_needs(scorer, kind):
    model = tse.load(scorer[0])
    assert_outputs(model(kind(ROWS | {"other": [None, 1, 2]})), scorer[1])
    without_age = kind({name: x for name, x in ROWS.items() if name != "age"})
    assert_outputs(model(without_age, age=ROWS["age"]), scorer[1])
    with pytest.raises(tse.InvalidInputError, match="'age' is missing"):
        model(without_age)
    with pytest.raises(tse.InvalidInputError, match="'user' is unknown"):
        model(ROWS)


def test_columns_of_one_name_are_refused(scorer):
    table = pa.table(ROWS).append_column("age", pa.array([1.0] * 3))
    for each in (table, table.to_pandas()):
        with pytest.raises(tse.InvalidInputError, match="several columns named 'age'"):
            tse.load(scorer[0])(each)


@pytest.mark.parametrize("batch_size", ["1", "2", "8192"])
@pytest.mark.parametrize(
    ("name", "content"), [("in.parquet", ROWS), ("in.csv", CSV), ("in.jsonl", LINES)], ids=range(3)
)
def test_each_format(run, scorer, name, content, batch_size):
    table = run(name, content, "--keep", "user,city", "--batch-size", batch_size)
    assert_scores(table, scorer[1])
    assert table.column_names == ["user", "city", "odd", "pooled", "score"]
    assert table.select(["user", "city"]).to_pydict() == {x: ROWS[x] for x in ("user", "city")}
    assert table.schema.field("score").type == pa.float32()


def with_delimiter(delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(csv.reader(CSV.splitlines()))
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("in.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig"), []),
        ("in.csv", CSV.replace("\n", "\r  \r").replace("age", "AGE"), []),
        ("in.csv", f"sep=;\n{with_delimiter(';')};;;;\n\n", []),
        ("in.tsv", f"Users of May\n\n{with_delimiter(chr(9))}", []),
        ("in.csv", CSV.replace(",0,", ", 0.0 ,").replace(",4,", ",+4,").replace("age", "age "), []),
        ("IN.CSV", CSV.encode("utf-16"), ["--encoding", "utf-16"]),
        ("in.csv", CSV.encode("cp1252"), ["--encoding", "cp1252"]),
        ("in.csv.gz", gzip.compress(CSV.encode()), []),
        ("in.ndjson", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"), []),
        ("in.jsonl.gz", gzip.compress(LINES.strip().encode()), []),
    ],
    ids=range(10),
)
def test_text_as_people_save_it(run, scorer, name, content, options):
    assert_scores(run(name, content, *options), scorer[1])


def test_a_folder_of_parts(run, scorer, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    (folder / "_SUCCESS").touch()
    pq.write_table(pa.table(ROWS)[:1], folder / "part-0.parquet")
    pq.write_table(pa.table(dict(reversed(ROWS.items())))[1:], folder / "part-1.parquet")
    assert_scores(run("parts", None), scorer[1])
    assert "would be read as a part" in run("parts", None, output="parts/out.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.parquet", ROWS | {"age": [1.0, None, 2.0]}, ("row 2 of", "'age' holds nulls")),
        ("in.parquet", ROWS | {"ids": [[1], [], [100]]}, ("row 3 of", "'ids'", "index 100")),
        ("in.parquet", ROWS | {"item": [1.0, 2.0, 0.5]}, ("row 3 of", "'item' holds 0.5")),
        ("in.parquet", b"PAR1 and no more", ("cannot read",)),
        ("in.csv", CSV.replace("-2", '"1,5"'), ("row 2 of", "'age' has '1,5'")),
        ("in.csv", CSV.replace(",4,", ",4.000,"), ("row 3 of", "'item' has '4.000'")),
        ("in.csv", CSV.replace("-2", ""), ("row 2 of", "'age' has ''")),
        ("in.csv", CSV.replace("-2", "1e60"), ("row 2 of", "'age' holds 1e+60")),
        ("in.csv", CSV.replace("[99]", "[9 9]"), ("row 3 of", "'ids'", "a list in JSON")),
        ("in.csv", CSV.replace("age", "ages"), ("no column 'age'; the nearest is 'ages'",)),
        ("in.csv", CSV.replace("user", "age"), ("several columns named 'age'",)),
        ("in.csv", CSV + "d,[]\n", ("row 4: Expected 5 columns",)),
        ("in.csv", CSV + 'd,[],1,1,"cut', ("row 4 has a quote that is not closed",)),
        ("in.csv", CSV.encode("cp1252"), ("row 1 of", "'city' is not UTF-8", "--encoding")),
        ("in.csv", CSV.encode("utf-16"), ("--encoding utf-16",)),
        ("in.csv", "", ("empty",)),
        ("in.csv.gz", gzip.compress(CSV.encode())[:-12], ("cannot read",)),
        ("in.jsonl", LINES.replace("-2.0", '"x"'), ("line 2 of", "input 'age'")),
        ("in.jsonl", LINES.replace('"item": 4', '"item": 4.5'), ("line 3 of", "'item' holds 4.5")),
        ("in.jsonl", LINES.replace('"item": 4, ', ""), ("line 3 of", "'item' is missing")),
        ("in.jsonl", LINES[:-9], ("line 3 of",)),
        ("in.jsonl", "[1]\n", ("line 1 of", "not an object")),
        ("missing.csv", None, ("cannot read", "No such file")),
    ],
    ids=range(23),
)
def test_a_failure_names_the_cause_and_leaves_the_output(run, tmp_path, name, content, message):
    (tmp_path / "out.parquet").write_text("earlier")
    error = run(name, content, "--batch-size", "2")
    assert all(part in error for part in message) and error.count("\n") == 1, error
    assert (tmp_path / "out.parquet").read_text() == "earlier"


@pytest.mark.parametrize(
    ("values", "fits"),
    [
        ([1, 2, 2.5], False),
        ([[1], [], [2.5]], False),
        ([{"a": 1}, {"a": 2}, {"a": 3, "b": 4}], False),
        ([1, 2, "007"], False),
        ([2.5, 1, None], True),
        ([[2.5], [], [1]], True),
    ],
)
def test_a_kept_value_of_json_is_never_changed(run, values, fits):
    rows = zip(map(json.loads, LINES.splitlines()), values, strict=True)
    lines = "".join(json.dumps(row | {"user": value}) + "\n" for row, value in rows)
    result = run("in.jsonl", lines, "--keep", "user", "--batch-size", "1")
    if fits:
        assert result["user"].to_pylist() == values
    else:
        assert "line 3 of" in result and "column 'user' has no one type" in result


def test_tables_without_rows(run):
    for name, content in (("in.csv", HEADER), ("in.csv", HEADER.strip()), ("in.jsonl", "")):
        table = run(name, content, "--keep", "user")
        assert (len(table), table.column_names) == (0, ["user", "odd", "pooled", "score"])


def test_names_that_would_clash(run):
    assert "two columns" in run("in.parquet", ROWS | {"score": [1, 2, 3]}, "--keep", "score")
    assert "no column 'usr'" in run("in.csv", CSV, "--keep", "usr")
    assert ".parquet or .csv" in run("in.csv", CSV, output="out.npz")


def test_csv_output_is_no_formula(run, scorer):
    rows = ROWS | {"=name": ["=1+1", "-5", "@cmd"], "user": ["\t=1", " +a", "a=b"]}
    path = run("in.parquet", rows, "--keep", "=name,user,ids", output="out.csv")
    header, *lines = csv.reader(path.open(newline=""))
    assert header == ["'=name", "user", "ids", "odd", "pooled_0", "pooled_1", "score"]
    assert [line[:3] for line in lines] == [
        ["'=1+1", "'\t=1", "[3, 7]"],
        ["-5", "' +a", "[]"],
        ["'@cmd", "a=b", "[99]"],
    ]
    assert_close(np.float32([line[4:6] for line in lines]), scorer[1]["pooled"])


@hypothesis.given(st.lists(st.text(st.sampled_from("=+-@\t\r\n ,\"'a1é"), max_size=5), max_size=4))
def test_any_text_survives_csv(tmp_path, texts):
    batch = pa.record_batch(
        {"text": pa.array(texts, pa.string()), "n": pa.array([0] * len(texts), pa.int64())}
    )
    with table_writer(tmp_path / "out.csv", batch.schema) as write:
        write(batch)
    _, *rows = csv.reader((tmp_path / "out.csv").open(newline="", encoding="utf-8"))
    for text, (cell, _) in zip(texts, rows, strict=True):
        assert cell in (text, f"'{text}")
        assert cell.lstrip()[:1] not in ("=", "+", "-", "@") or float(cell) is not None


@hypothesis.given(st.lists(st.lists(st.text('a,"\n', max_size=4), min_size=2, max_size=2)))
def test_blocks_of_csv_end_between_rows(monkeypatch, rows):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 30)
    csv.writer(text := io.StringIO()).writerows(rows)
    batches = delimited._batches(
        delimited._blocks(b"", io.BytesIO(text.getvalue().encode())), ",", 2
    )
    assert [[x.decode() for x in row.values()] for x in batches for row in x.to_pylist()] == rows


@hypothesis.given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 7))
def test_rebatching_keeps_the_rows(lengths, size):
    ends = np.cumsum([0, *lengths])
    batches = [pa.record_batch({"n": np.arange(a, b)}) for a, b in itertools.pairwise(ends)]
    found = [batch["n"].to_pylist() for batch in rebatched(batches, size)]
    assert found == [
        list(range(ends[-1]))[start : start + size] for start in range(0, ends[-1], size)
    ]


@pytest.mark.parametrize(
    ("function", "shape", "column"),
    [
        (lambda x: tf.squeeze(x), [None, 1], [1, 2, 3]),
        (lambda x: x * 2, [1], [2, 4, 6]),
        (lambda x: tf.strings.as_string(x), [None], ["1", "2", "3"]),
        (lambda x: tf.sequence_mask(x), [None], [[1, 0], [1, 1], [1, 1, 1]]),
        (lambda x: tf.tile(x[:, None, None], [1, 2, 1]), [None], [[[n], [n]] for n in (1, 2, 3)]),
        (lambda x: tf.reduce_sum(x), [None], None),
    ],
)
def test_shapes_of_outputs(tmp_path, capfd, function, shape, column):
    tse.compile(trace(function, (shape, "int32"))).save(tmp_path / "model")
    (tmp_path / "in.csv").write_text("x0\n1\n2\n3\n")
    files = "--inputs", str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.parquet")
    status = main(["run", str(tmp_path / "model"), *files, *["--batch-size=2"] * (shape != [1])])
    if column is None:
        assert status == 1 and "a table cannot hold it" in capfd.readouterr().err
    else:
        assert pq.read_table(tmp_path / "out.parquet")["output_0"].to_pylist() == column


def test_an_empty_line_of_a_lone_column_is_a_row(tmp_path, capfd):
    tse.compile(trace(tf.strings.length, ([None], "string"))).save(tmp_path / "model")
    (tmp_path / "in.csv").write_bytes(b"x0\r\nab\r\n\r\nc\r\n\r\n")
    assert main(["run", str(tmp_path / "model"), "--inputs", str(tmp_path / "in.csv")]) == 0
    assert capfd.readouterr().out.split() == ['"output_0"', "2", "0", "1"]


def test_a_stray_quote_does_not_stop_the_stream(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 30)
    blocks = list(delimited._blocks(b"", io.BytesIO(b'5" disk,1\n' + b"tape,2\n" * 99)))
    assert max(map(len, blocks)) <= 90 and sum(map(len, delimited._batches(blocks, ",", 2))) == 100


def test_a_request_may_be_written_as_a_table(run, scorer):
    request = json.dumps({"inputs": {name: x for name, x in ROWS.items() if name != "user"}})
    assert_scores(run("in.json", request), scorer[1])


def start(scorer, *options, **streams):
    command = [sys.executable, "-m", "tvm_sparse_ext", "run", scorer[0], "--inputs", "-", *options]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, **pipes | streams, env={**os.environ, "TERM": "xterm"})


def test_standard_input(scorer):
    pq.write_table(pa.table(ROWS), parquet := io.BytesIO())
    printed = {
        start(scorer).communicate(x)[0] for x in (CSV.encode(), LINES.encode(), parquet.getvalue())
    }
    assert len(printed) == 1
    assert_close(np.float32(pd.read_csv(io.BytesIO(*printed))[["score"]]), scorer[1]["score"])


def test_a_bad_row_ends_the_run_while_the_pipe_is_open(scorer):
    with start(scorer) as process:
        try:
            process.stdin.write((HEADER + "a,[],x,0,\n" * 1_200_000).encode())
            process.stdin.flush()
        except BrokenPipeError:
            process.stdin = None
        assert process.wait(60) == 1 and b"row 1 of -" in process.stderr.read()


def test_sigterm_leaves_no_file(scorer, tmp_path):
    with start(scorer, "-o", tmp_path / "out.csv") as process:
        process.stdin.write(LINES.encode() * 5000)
        process.stdin.flush()
        while not list(tmp_path.iterdir()) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143 and not list(tmp_path.iterdir())


def test_a_terminal_shows_the_rows(scorer):
    terminal, stream = pty.openpty()
    printed, _ = start(scorer, stderr=stream).communicate(CSV.encode())
    assert len(printed.splitlines()) == 4 and b"3 rows" in os.read(terminal, 1 << 16)
    os.close(terminal), os.close(stream)
