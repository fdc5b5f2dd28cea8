"""Exports a small recommender, compiles it, checks it against TensorFlow and times both."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
from workloads import MODELS

BATCH = 512


def main():
    workload = MODELS["dlrm"]()
    with tempfile.TemporaryDirectory() as folder:
        print(f"A DLRM with four sparse columns, on a batch of {BATCH}:", flush=True)
        workload.export(str(Path(folder, "recommender")))
        np.savez(Path(folder, "inputs.npz"), **workload.inputs(BATCH))
        command = ["bench", "recommender", "--inputs", "inputs.npz"]
        print("$ tvm-sparse", *command, flush=True)
        return subprocess.call([sys.executable, "-m", "tvm_sparse_ext", *command], cwd=folder)


if __name__ == "__main__":
    sys.exit(main())
