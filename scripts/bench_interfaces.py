"""Times models through each way to call them, at batch sizes that nothing was tuned to."""

import argparse
import ctypes
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tvm
from bench_models import exported
from bench_support import check, print_table
from c_calls import WORD, CModel, tensors_of
from tvm import relax

import tvm_sparse_ext as tse
from tvm_sparse_ext.backend import targets
from tvm_sparse_ext.runtime.inputs.arrays import as_arguments
from tvm_sparse_ext.runtime.inputs.requests import json_string
from tvm_sparse_ext.runtime.vm import threads
from tvm_sparse_ext.tools import timing
from tvm_sparse_ext.tools.reference import reference_model

MODELS = ["safe_mean", "dlrm", "gcn", "ctc_roundtrip", "wide_deep", "tf_example", "wide_1"]
BATCHES = [7, 3001]
PIPELINES = ["tvm_sparse", "default"]
SECONDS = 0.2


def on_the_vm(mod, pipeline):
    """A function from inputs to a call on TVM's tensors, which are made beforehand."""
    threads.prepare()  # or TVM takes half the cores, and pins this thread to them
    executable = relax.build(mod, targets.host_target(), relax_pipeline=pipeline)
    main, specs = (
        relax.VirtualMachine(executable, tvm.cpu())["main"],
        tse.api.signature_of(mod).inputs,
    )

    def bind(inputs):
        tensors = [tvm.runtime.tensor(x) for s in specs for x in as_arguments(s, inputs[s.name])]
        return lambda _: main(*tensors)

    return bind


def from_c(artefact):
    """A function from inputs to one that times a block of calls in a loop in C."""
    rig, source = artefact.with_name("time_calls.so"), Path(__file__).with_name("time_calls.c")
    flags = ["-O2", "-shared", "-fPIC", f"-I{artefact}", f"-L{artefact}", "-ltvm_sparse"]
    subprocess.run(["cc", source, *flags, "-o", rig], check=True)
    model, time_calls = CModel(artefact), ctypes.CDLL(str(rig)).time_calls
    time_calls.restype = ctypes.c_double

    def bind(inputs):
        tensors = tensors_of(inputs)

        def seconds(repeats):
            taken = time_calls(model.model, tensors, WORD(len(tensors)), WORD(repeats))
            assert taken > 0
            return taken / repeats

        return lambda: [seconds(10) for _ in range(int(SECONDS / 10 / seconds(10)) + 1)]

    return model, bind


def command_seconds(*arguments):
    durations = []
    for _ in range(5):
        start = time.perf_counter()
        command = [sys.executable, "-m", "tvm_sparse_ext", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def write_request(path, inputs):
    lists = {name: array.tolist() for name, array in inputs.items()}
    path.write_text(json.dumps({"inputs": lists}, default=json_string))


def rows(name, folder):
    path, make_inputs = exported(name, folder)
    mod = tse.from_tensorflow(path)
    model, machines = (
        tse.compile(mod),
        {pipeline: on_the_vm(mod, pipeline) for pipeline in PIPELINES},
    )
    model.save(folder / "model.tvm")
    reference = reference_model(path, model.signature)
    c_model, bind_c = from_c(folder / "model.tvm")
    for batch in BATCHES:
        inputs = {key: np.array(value) for key, value in make_inputs(batch, 0).items()}
        check(model, reference, inputs)
        check(c_model, reference, inputs)
        engines = {"TensorFlow": reference, "Python": model}
        engines |= {pipeline: bind(inputs) for pipeline, bind in machines.items()}
        blocks = {
            key: functools.partial(timing.time_block, engine, [inputs], SECONDS)
            for key, engine in engines.items()
        }
        seconds = list(timing.time_in_turns({**blocks, "C": bind_c(inputs)}).values())
        write_request(folder / "inputs.json", inputs)
        seconds.append(
            command_seconds("run", folder / "model.tvm", "--inputs", folder / "inputs.json")
        )
        yield [name, str(batch), *map(timing.show, seconds)]


def all_rows(names):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            yield from rows(name, Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="model names")
    ways = [
        "`tse.compile`",
        *(f"`relax.build`, {name}" for name in PIPELINES),
        "C",
        "`tvm-sparse run`",
    ]
    print_table(
        "Each interface",
        ["model", "batch", "TensorFlow", *ways],
        all_rows(parser.parse_args().only or MODELS),
    )
