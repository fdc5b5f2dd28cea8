"""Times `tvm-sparse run` on a million rows of zoo models, beside reading them and the model."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import recorded_models
from bench_support import print_table

import tvm_sparse_ext as tse
from tvm_sparse_ext.runtime.signature import TensorSpec
from tvm_sparse_ext.tools.tables.scoring import BATCH_SIZE
from tvm_sparse_ext.tools.tables.writing import output_column, output_field

ROWS = 1_000_000
MODELS = "deepctr_deepfm deepctr_deepfm_hash deepctr_din keras3_featurespace tfrs_dcn tft_census"
# Its peak memory, since a child starts with that of a large parent in `getrusage`.
COMMAND = """
import sys
from tvm_sparse_ext.tools.cli import main
assert main() == 0
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def best(function):
    def seconds():
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return min(seconds() for _ in range(5))


def table_of(inputs):
    def column(name, array):
        if array.dtype == object and array.ndim == 1:  # records are not text
            return pa.array(array)
        dtype = "string" if array.dtype == object else array.dtype.name
        return output_column(name, array, output_field(TensorSpec(name, dtype, array.shape)).type)

    return pa.table({name: column(name, array) for name, array in inputs.items()})


def row(name, folder):
    path, case = recorded_models.read(Path(os.environ[recorded_models.VARIABLE], "zoo", name))
    tse.compile(path).save(folder / "model")
    model, draw = tse.load(folder / "model"), recorded_models.sampler(case)
    table = pa.concat_tables(table_of(draw(ROWS // 10, seed)) for seed in range(10))
    pq.write_table(table, folder / "all.parquet")
    pq.write_table(table[:1], folder / "one.parquet")
    peaks = []

    def run(inputs):
        files = "--inputs", folder / inputs, "-o", folder / "out.parquet"
        command = [sys.executable, "-c", COMMAND, "run", folder / "model", *files]
        peaks.append(int(subprocess.check_output(command)) >> 10)

    starting = best(lambda: run("one.parquet"))
    whole = best(lambda: run("all.parquet"))
    assert pq.read_metadata(folder / "out.parquet").num_rows == ROWS
    reading = best(lambda: pq.read_table(folder / "all.parquet"))
    arrays = table[:BATCH_SIZE]
    own = best(lambda: [model(arrays) for _ in range(round(ROWS / BATCH_SIZE))])
    seconds = (f"{x:.2f} s" for x in (reading, own, whole, starting))
    ratios = (f"{x / (reading + own):.2f}x" for x in (whole, whole - starting))
    return [name, *seconds, *ratios, f"{peaks[-1]} MiB"]


def main():
    if recorded_models.VARIABLE not in os.environ:
        return print(f"set {recorded_models.VARIABLE} to time tables")
    header = "model, reading, the model, the command, of which starting, ratio, once started, peak"
    with tempfile.TemporaryDirectory() as folder:
        rows = (row(name, Path(folder)) for name in sys.argv[1:] or MODELS.split())
        print_table("A million rows of Parquet", header.split(", "), rows)


if __name__ == "__main__":
    main()
