"""Keeps the newest version that loads, of those in a folder of numbered versions."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...errors import Error
from ...runtime import artefact
from ...runtime.loading import load
from ...runtime.model import Model
from ..terminal import printable

log = logging.getLogger("tvm-sparse")

_SETTLING_SECONDS = 0.25
_KEPT_STATES = 32
_POLLS_BETWEEN_RETRIES = 60
_MOST_RETRIES = 5

Contents = frozenset[tuple[str, int, int]]
"""The name, size and time of change of each file in a folder."""


class Version(NamedTuple):
    number: int
    model: Model
    contents: Contents


class State(NamedTuple):
    """What Serving's status says of a version."""

    name: str
    error: str = ""


@dataclass
class _Failure:
    contents: Contents
    attempts: int
    polls_left: int = _POLLS_BETWEEN_RETRIES


def _contents(folder: Path) -> Contents:
    files = set()
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError):  # it has just been moved, or is a link to nothing
                status = os.stat(path)
                files.add((path, status.st_size, status.st_mtime_ns))
    return frozenset(files)


def open_version(
    folder: Path,
    stopping: threading.Event,
    compile_options: Sequence[str] = (),
    threads: int | None = None,
    device: int = 0,
) -> Model:
    """Loads an artefact, or else compiles the folder's model, with each signature ready to call."""
    if (folder / artefact.MANIFEST).exists():
        model = load(folder, threads, device=device)
    else:
        with tempfile.TemporaryDirectory(prefix="tvm-sparse-") as output:
            _compile(folder, output, compile_options, stopping)
            model = load(output, threads, device=device)
    for signature in model.signatures.values():
        signature._start()
    return model


def _compile(folder: Path, output: str, options: Sequence[str], stopping: threading.Event) -> None:
    """In a process of its own, so that it holds no lock that requests need, its memory all goes
    back, and a crash takes nothing with it."""
    source = lite if (lite := folder / "model.tflite").exists() else folder
    command = [sys.executable, "-m", __name__.partition(".")[0], "compile", *options]
    with subprocess.Popen(
        [*command, "-o", output, source.absolute()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as process:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, 10)
        while True:
            with suppress(subprocess.TimeoutExpired):
                message = process.communicate(timeout=0.1)[1]
                break
            if stopping.is_set():
                process.kill()
    if process.returncode:
        reason = message.strip().removeprefix("tvm-sparse: ")
        raise Error(reason or f"compiling ended with the status {process.returncode}")


class Versions:
    """One thread calls `refresh`. Others read `current` and `states`, which are only replaced."""

    def __init__(
        self, base: Path, open: Callable[[Path, threading.Event], Model] = open_version
    ) -> None:
        self.current: Version | None = None
        self.states: dict[int, State] = {}
        self.stopping = threading.Event()
        self.failed_loads = 0
        self._base, self._open = base, open
        self._failures: dict[int, _Failure] = {}

    def watch(self, seconds: float) -> None:
        while not self.stopping.wait(seconds):
            try:
                self.refresh()
            except OSError as error:  # such as a mount that is away for a while
                log.error("cannot read %s: %s", self._base, error.strerror)

    def refresh(self) -> None:
        """Without any version that loads, the current one stays."""
        folders = {
            int(path.name): path
            for path in self._base.iterdir()
            if path.name.isdecimal() and int(path.name) < 2**63 and os.path.isdir(path)
        }
        self._failures = {n: x for n, x in self._failures.items() if n in folders}
        for number in sorted(folders, reverse=True):
            contents = _contents(folders[number])
            is_current = self.current is not None and self.current.number == number
            if self.stopping.is_set() or (self.current and self.current.contents == contents):
                return
            if self._is_due(number, contents) and self._load(number, folders[number], contents):
                return
            if is_current:  # its files are damaged now, but what we loaded from them is not
                return

    def _is_due(self, number: int, contents: Contents) -> bool:
        """A version that has failed is tried again when its files change, and a few times anyway,
        since the cause may have been a lack of memory."""
        failure = self._failures.get(number)
        if failure is None or failure.contents != contents:
            self._failures.pop(number, None)
            return True
        failure.polls_left -= 1
        return failure.polls_left <= 0 and failure.attempts <= _MOST_RETRIES

    def _load(self, number: int, folder: Path, contents: Contents) -> bool:
        # Half a vocabulary would compile, so nothing may be writing to the folder.
        self.stopping.wait(_SETTLING_SECONDS)
        if _contents(folder) != contents:
            return False
        self._note(number, State("LOADING"))
        try:
            model = self._open(folder, self.stopping)
            if _contents(folder) != contents:
                raise Error("its files changed while it was loading")
        except Exception as error:  # whatever it is, the current version must go on serving
            attempts = self._failures[number].attempts if number in self._failures else 0
            self._failures[number] = _Failure(contents, attempts + 1)
            self.failed_loads += 1
            self._note(number, State("END", str(error)))
            if not self.stopping.is_set():
                log.error("version %d is not loaded: %s", number, printable(str(error)))
            return False
        # Requests in flight hold the earlier model, which goes with the last of them.
        earlier, self.current = self.current, Version(number, model, contents)
        ended = {earlier.number: State("END")} if earlier else {}
        self._set_states(ended | {number: State("AVAILABLE")})
        log.info("serving version %d", number)
        return True

    def _note(self, number: int, state: State) -> None:
        if self.current is None or self.current.number != number:
            self._set_states({number: state})

    def _set_states(self, changes: dict[int, State]) -> None:
        states = sorted((self.states | changes).items(), reverse=True)
        self.states = {
            number: state
            for place, (number, state) in enumerate(states)
            if place < _KEPT_STATES or state.name != "END"
        }
