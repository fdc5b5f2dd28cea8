"""What the command shows on a terminal."""

import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any


def printable(text: str) -> str:
    """The text with its control characters escaped, since it may hold a model's names."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_sections(sections: Mapping[str, Sequence[str]]) -> None:
    for title, lines in sections.items():
        if lines:
            print(printable("\n  ".join([f"{title} ({len(lines)}):", *lines])))


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """TensorFlow logs straight to the error stream, some of it whatever its settings say."""
    logging.disable(logging.WARNING)
    with os.fdopen(os.dup(2), "w", buffering=1) as kept, open(os.devnull, "w") as sink:
        os.dup2(sink.fileno(), 2)
        try:
            with redirect_stderr(kept), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            os.dup2(kept.fileno(), 2)
            logging.disable(logging.NOTSET)


@contextmanager
def _task(columns: Callable[[Any], list[Any]], **task: Any) -> Iterator[Callable[..., None]]:
    """A function that updates a line of progress. Without a terminal it needs no library."""
    if not sys.stderr.isatty():
        yield lambda **changes: None
        return
    from rich import console, progress

    own = console.Console(stderr=True)
    with progress.Progress(
        *columns(progress), console=own, transient=True, redirect_stdout=False
    ) as display:
        yield functools.partial(display.update, display.add_task(**task))


@contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """A function that shows the name of the current stage."""

    def columns(rich: Any) -> list[Any]:
        return [rich.SpinnerColumn(), "{task.description}", rich.TimeElapsedColumn()]

    with _task(columns, description="importing") as update:
        yield lambda stage: update(description=stage, refresh=True)


@contextmanager
def row_bar(total: int | None) -> Iterator[Callable[[int], None]]:
    """A function that counts rows as done."""

    def columns(rich: Any) -> list[Any]:
        clock = rich.TimeElapsedColumn() if total is None else rich.TimeRemainingColumn()
        return [rich.BarColumn(), "{task.completed:,} rows", clock]

    with _task(columns, description="", total=total) as update:
        yield lambda count: update(advance=count)
