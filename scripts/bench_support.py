"""What the benchmark scripts share."""

import functools
import json
import subprocess
from pathlib import Path

import numpy as np

from tvm_sparse_ext.tools.comparison import compare

PEER_PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"


def check(model, reference, inputs):
    """Nothing is timed until it gives TensorFlow's answer."""
    ours, theirs = model(inputs), reference(inputs)
    for name, expected in theirs.items():
        matches, detail = compare(ours[name], expected)
        if not matches:
            raise SystemExit(f"{name} differs from TensorFlow: {detail}")
    return ours


def print_table(header, rows):
    """As Markdown, a row as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def _is_near(actual, expected):
    """Lenient, since other engines approximate functions such as the sigmoid."""
    return np.shape(actual) == expected.shape and np.allclose(actual, expected, 1e-3, 1e-4)


class Peer:
    """Another engine in a process of its own. It is false if it cannot run the model."""

    def __init__(self, engine, path, folder):
        self.folder, self.process, self.works = Path(folder), None, False
        if PEER_PYTHON.exists():
            self.process = subprocess.Popen(
                [PEER_PYTHON, Path(__file__).with_name("peer_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            self.works = bool(self._ask(engine=engine, path=str(path)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.process.communicate()

    def _ask(self, **request):
        if self.process.poll() is not None:
            return None
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or "null")

    def block(self, inputs, expected, seconds):
        """A function that times one block of calls, or None unless the engine gives `expected`.
        Strings are not passed to peers."""
        if not self.works or any(array.dtype == object for array in inputs[0].values()):
            return None
        paths = [str(self.folder / f"inputs{i}.npz") for i in range(len(inputs))]
        for path, arrays in zip(paths, inputs, strict=True):
            np.savez(path, **arrays)
        if not self._ask(inputs=paths, outputs=str(self.folder / "outputs.npz")):
            return None
        with np.load(self.folder / "outputs.npz") as outputs:
            if not all(_is_near(outputs.get(name), array) for name, array in expected.items()):
                return None
        block = functools.partial(self._ask, seconds=seconds)
        return block if block() else None
