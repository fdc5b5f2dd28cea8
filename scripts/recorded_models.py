"""Models from other people's libraries and bug reports, with TensorFlow's recorded answers.

Each is a folder with `model/` or `model.tflite`, and `feeds.json.gz`. In that, null outputs mean
that the inputs must be refused, and strings are Latin-1, a character for each byte.
"""

import gzip
import json
import os
from pathlib import Path

import numpy as np

VARIABLE = "TVM_SPARSE_CASES_DIR"


def folders(within=""):
    files = sorted(Path(os.environ[VARIABLE], within).rglob("feeds.json.gz"))
    return [file.parent for file in files]


def read(folder):
    """The model's path, and its `options`, `tolerance` and `feeds`."""
    case = json.loads(gzip.decompress((folder / "feeds.json.gz").read_bytes()))
    return next(folder.glob("model*")), case


def arrays(tensors):
    def array(dtype, shape, values):
        values = [x.encode("latin-1") for x in values] if dtype == "object" else values
        return np.array(values, dtype).reshape(shape)

    return {name: array(**tensor) for name, tensor in tensors.items()}


def sampler(case):
    """A function from a batch size and a seed to rows of the largest recorded batch."""
    rows = max((arrays(feed["inputs"]) for feed in case["feeds"]), key=_row_count)

    def inputs(batch, seed):
        chosen = np.resize(np.random.default_rng(seed).permutation(_row_count(rows)), batch)
        return {name: array[chosen] for name, array in rows.items()}

    return inputs


def _row_count(inputs):
    return len(next(iter(inputs.values())))
