"""Packs compiled cases, their inputs and TensorFlow's answers for a machine with a GPU.

There, with only Python and NumPy: `tar xf bundle.tar.xz && python bundle/run_bundle.py`.
"""

import argparse
import hashlib
import importlib.metadata
import itertools
import json
import math
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "python/tests"))

import bench_operators
import numpy as np
import tensorflow as tf
import tvm
import workloads
from cases import CASES
from cuda.pathfinder import load_nvidia_dynamic_lib
from harness import named
from test_conformance import expected_rows, imported, row_types
from test_models import WORKLOADS

import tvm_sparse_ext as tse
from tvm_sparse_ext import api
from tvm_sparse_ext.backend import build, pipeline, targets
from tvm_sparse_ext.runtime import artefact, host
from tvm_sparse_ext.tools.reference import reference_model

LARGEST_BYTES = 60_000_000
LARGEST_ARRAY = 3_000_000
COLUMNS, WIDTH = 26, 64


def layers(*sizes):
    rng = np.random.default_rng(sizes)
    return [
        (
            np.float32(rng.normal(0, depth**-0.5, [depth, units])),
            np.float32(rng.normal(0, 0.1, units)),
        )
        for depth, units in itertools.pairwise(sizes)
    ]


def pooled(table, ids):
    return tf.nn.safe_embedding_lookup_sparse(table, ids, combiner="sum")


def dlrm(x, tables, ids, bottom, top):
    """`run_bundle.py` has the same in PyTorch."""
    for kernel, bias in bottom:
        x = tf.nn.relu(x @ kernel + bias)
    z = tf.stack([x, *map(pooled, tables, ids)], 1)
    dots = tf.reshape(tf.matmul(z, z, transpose_b=True), [-1, (COLUMNS + 1) ** 2])
    x = tf.concat([x, tf.gather(dots, np.flatnonzero(np.tri(COLUMNS + 1, k=-1)), axis=1)], 1)
    for kernel, bias in top[:-1]:
        x = tf.nn.relu(x @ kernel + bias)
    return {"y": tf.sigmoid(x @ top[-1][0] + top[-1][1])}


class Bundle:
    SHAPES = ("dynamic",)

    def __init__(self, folder, target):
        self.folder, self.target, self.checks = folder, target, []
        (folder / "arrays").mkdir(parents=True)
        self._compilers, self._compiling = ThreadPoolExecutor(host.core_count()), {}

    def add_model(self, mod, name=None):
        """Compiles it meanwhile, since most of that time is nvcc's."""
        name = name or f"model{len(self._compiling)}"
        self._compiling[name] = self._compilers.submit(
            self._save, mod, self.folder / "models" / name
        )
        return name

    def _save(self, mod, path):
        tse.compile(mod, self.target).save(path)
        for name in (artefact.C_HEADER, artefact.C_LIBRARY):
            (path / name).unlink()

    def add_checks(self, names):
        for name in names or [*CASES, *WORKLOADS]:
            (self.add_case if name in CASES else self.add_workload)(name)

    def finish(self):
        for compiled in self._compiling.values():
            compiled.result()
        shutil.copy(Path(__file__).with_name("run_bundle.py"), self.folder)
        (self.folder / "checks.json").write_text(json.dumps(self.checks))

    def add_arrays(self, arrays):
        names = {}
        for key, array in arrays.items():
            array = np.array(array, object if isinstance(array, bytes) else None)
            if array.dtype == object:  # with a last byte, since NumPy drops trailing NULs
                array = np.array([x + b"." for x in array.flat], "S").reshape(array.shape)
            names[key] = hashlib.sha256(
                repr((array.dtype, array.shape)).encode() + array.tobytes()
            ).hexdigest()[:16]
            np.save(self.folder / "arrays" / names[key], array)
        return names

    def add_check(self, title, model, inputs, outputs):
        outputs = outputs and self.add_arrays(outputs)
        self.checks.append(
            {"title": title, "model": model, "inputs": self.add_arrays(inputs), "outputs": outputs}
        )

    def add_case(self, name):
        models = {}
        for number, (row, outputs) in enumerate(
            zip(CASES[name].rows, expected_rows(name), strict=True)
        ):
            arrays = map(np.asarray, [*row, *(outputs or {}).values()])
            if any(x.nbytes > LARGEST_ARRAY or x.dtype.name == "bfloat16" for x in arrays):
                continue  # NumPy alone cannot read bfloat16
            for types in {row_types(row, shapes): 0 for shapes in self.SHAPES}:
                try:
                    models[types] = models.get(types) or self.add_model(imported(name, *types))
                except tse.InvalidModelError:
                    continue  # refused on import, so nothing of it runs on the device
                self.add_check(f"{name}, row {number}", models[types], named(*row), outputs)

    def add_workload(self, name):
        with tempfile.TemporaryDirectory() as folder:
            workload = workloads.MODELS[name]()
            workload.export(folder)
            mod = tse.from_tensorflow(folder)
            model, reference = (
                self.add_model(mod),
                reference_model(folder, api.signature_of(mod)),
            )
            for batch in (1, 200):
                inputs = workload.inputs(batch)
                self.add_check(f"{name}, batch {batch}", model, inputs, reference(inputs))

    def add_vm_check(self):
        """A model on TVM's VM, as those of earlier releases are."""
        case, target = CASES["chain"], targets.resolve(self.target)
        mod = imported("chain", *row_types(case.rows[0], "dynamic"))
        signature = api.signature_of(mod)
        lowered = build.lower_for_vm(pipeline.optimize(target)(mod), signature, target)
        artefact.save(build.vm_artefact(lowered, signature, target), self.folder / "models/vm")
        self.add_check("chain, on the VM", "vm", named(*case.rows[0]), expected_rows("chain")[0])

    def add_timed_models(self, rows):
        """The tables are inputs, so that they can be made there and need not travel."""

        def add(name, function, *specs):
            traced = tf.function(function, autograph=False).get_concrete_function(*specs)
            self.add_model(tse.from_tensorflow(traced), name)

        for name, key in (("reshape", "SparseReshape"), ("fill", "SparseFillEmptyRows, sorted")):
            function, specs, _ = bench_operators.OPERATORS[key]
            add(name, function, *specs)
        table, sparse = tf.TensorSpec([rows, WIDTH]), workloads.sp_spec()
        add(
            "lookup",
            lambda table, ids: {"y": pooled(table, ids)},
            tf.TensorSpec([100 * rows, WIDTH]),
            sparse,
        )
        bottom, top = (
            layers(13, 512, 256, WIDTH),
            layers(WIDTH + math.comb(COLUMNS + 1, 2), 512, 256, 1),
        )
        np.savez(self.folder / "dlrm.npz", *itertools.chain(*bottom, *top))
        add(
            "dlrm",
            lambda dense, tables, ids: dlrm(dense, tables, ids, bottom, top),
            tf.TensorSpec([None, 13]),
            [table] * COLUMNS,
            [sparse] * COLUMNS,
        )

    def add_runtime(self, python_version):
        site, package = self.folder / "site", ROOT / "tvm_sparse_ext"
        shutil.copytree(package, site / package.name, ignore=shutil.ignore_patterns("__pycache__"))
        (site / "tvm/lib").mkdir(parents=True)
        (site / "tvm/__init__.py").touch()
        for library in Path(tvm.__file__).parent.glob("lib/libtvm_runtime*.so"):
            if "extra" not in library.name:
                shutil.copy(library, site / "tvm/lib")
        shutil.copy(load_nvidia_dynamic_lib("cudart").abs_path, site / "tvm/lib")
        (site / "apache_tvm.dist-info").mkdir()
        (site / "apache_tvm.dist-info/METADATA").write_text(
            f"Name: apache-tvm\nVersion: {importlib.metadata.version('apache-tvm')}\n"
        )
        (site / "apache_tvm.dist-info/RECORD").touch()
        wanted = [
            f"{name}=={importlib.metadata.version(name)}"
            for name in ("apache-tvm-ffi", "typing_extensions", "xxhash")
        ]
        options = [
            "--quiet",
            "--no-deps",
            "--no-compile",
            "--only-binary=:all:",
            "--python-version",
            python_version,
        ]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "--target", site, *wanted],
            check=True,
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="such as bundle.tar.xz")
    parser.add_argument("--target", default="sm_90", help="the GPU's architecture, or llvm")
    parser.add_argument(
        "--python", default="{}.{}".format(*sys.version_info), help="its version there"
    )
    parser.add_argument("--only", nargs="+", help="names of cases and workloads")
    parser.add_argument("--rows", type=int, default=100_000, help="of each table of the timed DLRM")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        bundle = Bundle(Path(folder), options.target)
        bundle.add_checks(options.only)
        bundle.add_vm_check()
        bundle.add_timed_models(options.rows)
        bundle.finish()
        bundle.add_runtime(options.python)
        with tarfile.open(options.output, "w:xz", preset=2 if options.only else 6) as archive:
            archive.add(folder, "bundle")
    size = options.output.stat().st_size
    print(f"{options.output}: {len(bundle.checks)} checks, {size / 1e6:.1f} MB")
    return int(size > LARGEST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
