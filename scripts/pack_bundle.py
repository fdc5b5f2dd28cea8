"""Packs compiled cases, their inputs and TensorFlow's answers for a machine with a GPU.

There, with only Python and NumPy: `tar xf bundle.tar.xz && python bundle/run_bundle.py`.
"""

import argparse
import hashlib
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "python/tests"))

import bench_operators
import numpy as np
import tensorflow as tf
import tvm
import workloads
from cases import CASES
from harness import named
from test_conformance import expected_rows, imported, row_types
from test_models import WORKLOADS

import tvm_sparse_ext as tse
from tvm_sparse_ext import api
from tvm_sparse_ext.backend import build, pipeline, targets
from tvm_sparse_ext.runtime import artefact
from tvm_sparse_ext.tools.reference import reference_model

LARGEST_BYTES = 40_000_000
LARGEST_ARRAY = 3_000_000
COLUMNS, VOCABULARY, WIDTH = 26, 100_000, 64


class Bundle:
    SHAPES = ("dynamic",)

    def __init__(self, folder, target):
        self.folder, self.target, self.checks = folder, target, []
        (folder / "arrays").mkdir(parents=True)

    def add_model(self, source, name=None):
        name = name or f"model{len(self.checks)}"
        self.save_model(source, self.folder / "models" / name)
        return name

    def save_model(self, source, path):
        """For the VM even on a CPU, where the bundle then tries all that a GPU's would use."""
        mod, target = api.import_model(source), targets.resolve(self.target)
        signature = api.signature_of(mod)
        lowered = build.lower_for_vm(pipeline.optimize(target)(mod), signature, target)
        artefact.save(build.vm_artefact(lowered, signature, target), path)

    def add_checks(self, names):
        for name in names or [*CASES, *WORKLOADS]:
            (self.add_case if name in CASES else self.add_workload)(name)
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

    def add_timed_models(self):
        for name, key in (("reshape", "SparseReshape"), ("fill", "SparseFillEmptyRows, sorted")):
            function, specs, _ = bench_operators.OPERATORS[key]
            self.add_model(tf.function(function).get_concrete_function(*specs), name)

        # The tables are inputs, so that they can be made there and need not travel.
        def lookups(tables, ids):
            pooled = [
                tf.nn.safe_embedding_lookup_sparse(t, i, combiner="sum")
                for t, i in zip(tables, ids, strict=True)
            ]
            return {"y": tf.concat(pooled, 1)}

        specs = [tf.TensorSpec([VOCABULARY, WIDTH])] * COLUMNS, [workloads.sp_spec()] * COLUMNS
        self.add_model(tf.function(lookups).get_concrete_function(*specs), "lookups")

    def add_runtime(self, python_version):
        site, package = self.folder / "site", ROOT / "tvm_sparse_ext"
        shutil.copytree(package, site / package.name, ignore=shutil.ignore_patterns("__pycache__"))
        (site / "tvm/lib").mkdir(parents=True)
        (site / "tvm/__init__.py").touch()
        for library in Path(tvm.__file__).parent.glob("lib/libtvm_runtime*.so"):
            if "extra" not in library.name:
                shutil.copy(library, site / "tvm/lib")
                linked = subprocess.run(["ldd", library], capture_output=True, text=True).stdout
                for path in re.findall(r"=> (\S*libcudart\S*)", linked):
                    shutil.copy(path, site / "tvm/lib")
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
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        bundle = Bundle(Path(folder), options.target)
        bundle.add_checks(options.only)
        bundle.add_timed_models()
        bundle.add_runtime(options.python)
        with tarfile.open(options.output, "w:xz", preset=2 if options.only else 6) as archive:
            archive.add(folder, "bundle")
    size = options.output.stat().st_size
    print(f"{options.output}: {len(bundle.checks)} checks, {size / 1e6:.1f} MB")
    return int(size > LARGEST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
