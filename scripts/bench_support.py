"""What the benchmark scripts share."""

import functools
import json
import os
import pickle
import re
import select
import subprocess
from pathlib import Path

import numpy as np
from peer_worker import as_arrays, as_lists

from tvm_sparse_ext.tools.comparison import compare

PEER_PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"
PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
_PATIENCE_SECONDS = 120


def check(model, reference, inputs):
    """Nothing is timed until it gives TensorFlow's answer."""
    ours, theirs = model(inputs), reference(inputs)
    for name, expected in theirs.items():
        matches, detail = compare(ours[name], expected)
        if not matches:
            raise SystemExit(f"{name} differs from TensorFlow: {detail}")
    return ours


def print_table(title, header, rows, summary=lambda: ""):
    """Prints a table as Markdown, a row as soon as it is measured, and then `summary()`. Under
    `make bench` it also becomes the section of that title in docs/benchmarks.md."""
    lines = [f"## {title}", "", f"| {' | '.join(header)} |", f"|---|{'--:|' * (len(header) - 1)}"]
    print("", *lines, sep="\n")
    for row in rows:
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    if text := summary():
        lines += ["", text]
        print("", text, sep="\n")
    if os.environ.get("TVM_SPARSE_PUBLISH"):
        sections = re.split(r"\n(?=## )", PAGE.read_text())
        by_title = {section.partition("\n")[0]: section for section in sections}
        PAGE.write_text("\n".join((by_title | {lines[0]: "\n".join([*lines, ""])}).values()))


def _is_near(actual, expected, tolerance):
    if np.shape(actual) != expected.shape:
        return False
    if expected.dtype == object:
        texts = (x.encode() if isinstance(x, str) else x for x in np.ravel(actual).tolist())
        return list(texts) == expected.ravel().tolist()
    return np.allclose(actual, expected, 10 * tolerance, tolerance)


class Peer:
    """Another engine in a process of its own, which `open` gives one model after another."""

    def __init__(self, engine, folder):
        self.engine, self.folder = engine, Path(folder)
        self._process, self._works = None, False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def _stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None

    def open(self, path):
        if self._process is None and PEER_PYTHON.exists():
            self._process = subprocess.Popen(
                [PEER_PYTHON, Path(__file__).with_name("peer_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        self._works = bool(self._ask(engine=self.engine, path=str(path)))

    def _ask(self, **request):
        """Gives None if the engine fails, crashes or takes too long."""
        if self._process is None:
            return None
        print(json.dumps(request), file=self._process.stdin, flush=True)
        is_ready = select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)[0]
        if not is_ready or not (reply := self._process.stdout.readline()):
            return self._stop()
        return json.loads(reply)

    def block(self, inputs, expected, seconds, tolerance=1e-4):
        """A function that times one block of calls, or None unless the engine gives `expected`.
        That is lenient, since other engines approximate functions such as the sigmoid."""
        paths = [str(self.folder / name) for name in ("inputs.pickle", "outputs.pickle")]
        Path(paths[0]).write_bytes(pickle.dumps(list(map(as_lists, inputs))))
        if not self._works or not self._ask(inputs=paths[0], outputs=paths[1]):
            return None
        outputs = as_arrays(pickle.loads(Path(paths[1]).read_bytes()))
        if not all(_is_near(outputs.get(name), x, tolerance) for name, x in expected.items()):
            return None
        block = functools.partial(self._ask, seconds=seconds)
        return block if block() else None
