"""The `tvm-sparse` command: its options, and how it ends."""

import argparse
import importlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import Error
from .terminal import printable, quiet_libraries

_SOURCE = "a SavedModel, .pb, .pbtxt or .tflite"
_INPUTS = (
    "Parquet, CSV or JSON Lines, or - for one of those on standard input; .npz, TFRecord, or JSON "
    "as TensorFlow Serving takes it"
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    module, name = options.command
    is_quiet = not options.traceback and name != "serve"  # which has a log
    try:
        with _exiting_on_sigterm(), quiet_libraries() if is_quiet else nullcontext():
            command = getattr(importlib.import_module(f".commands.{module}", __package__), name)
            return command(options) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        if options.traceback:
            raise
        fault = f"internal {type(error).__name__} (see --traceback): {str(error).strip()[:500]}"
        if isinstance(error, ModuleNotFoundError):  # in the small install, which only runs models
            fault = f"{name} needs {error.name}; install tvm-sparse-ext with its dependencies"
        message = str(error) if isinstance(error, Error) else fault
        print(f"tvm-sparse: {printable(message)}", file=sys.stderr)
        return 1


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By an exception, so that what has been half written is removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


def _shape_option(text: str) -> tuple[str, list[int | None]]:
    name, equals, sizes = text.rpartition("=")
    try:
        words = [word.strip() for word in sizes.strip("[]() ").split(",") if word.strip()]
        shape = [None if word in ("?", "None") else int(word) for word in words]
    except ValueError:
        equals = ""
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like ids=?,2")
    return name, shape


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least} to {most}")
        return int(text)

    return number


_COUNT, _PORT = _between(1, 2**31 - 1), _between(0, 65535)


def _add_compiler_options(add: Any) -> None:
    add(
        "--target",
        default="llvm",
        help="llvm, cuda, wasm, a GPU such as sm_90, or a full TVM target",
    )
    add(
        "--extension",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module, which adds converters or operators",
    )
    add(
        "--tables",
        choices=["float32", "float16", "int8"],
        default="float32",
        help="store embedding tables narrower, which loses precision",
    )
    add("--signature", action="append", metavar="NAME", help="repeat it for several, or say all")


def _add_importer_options(add: Any) -> None:
    _add_compiler_options(add)
    add("--tags", help="which graph of a SavedModel, such as serve,gpu")
    add("--input-tensor", action="append", metavar="TENSOR", help="cut the graph at this input")
    add("--output-tensor", action="append", metavar="TENSOR", help="cut the graph at this output")
    add(
        "--shape",
        type=_shape_option,
        action="append",
        metavar="NAME=?,2",
        help="supply a rank or pin sizes",
    )
    add("--step-limit", type=int, metavar="ROUNDS", help="the most that a loop may take")


def _add_device(add: Any) -> None:
    add("--device", type=int, default=0, metavar="N", help="the GPU, for cuda")


def _add_compile(add: Any) -> None:
    _add_importer_options(add)
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="the folder to write")
    add(
        "--memory-limit",
        type=int,
        metavar="BYTES",
        help="the largest tensor that inputs may ask for",
    )
    add("--dump", type=Path, metavar="FOLDER", help="write the module after each phase there")


def _add_run(add: Any) -> None:
    add("--inputs", type=Path, required=True, metavar="FILE", help=_INPUTS)
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help=".parquet, .csv or .npz; else a table's scores are printed as CSV, others as JSON",
    )
    add("--signature", metavar="NAME", help="which one, if several were compiled")
    add(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN,...",
        help="columns of the table to write beside the scores",
    )
    add("--batch-size", type=_COUNT, metavar="ROWS", help="of a table, by default 8192")
    add("--encoding", help="of CSV or JSON Lines, by default UTF-8")
    add("--no-verify", action="store_true", help="skip the weights' checksum")
    _add_device(add)


def _add_verify(add: Any) -> None:
    add("--inputs", type=Path, metavar="FILE", help=f"{_INPUTS}. Without it they are invented")
    add("--reference", type=Path, metavar="MODEL", help="what TensorFlow runs, if not MODEL itself")
    _add_importer_options(add)
    _add_device(add)


def _add_serve(add: Any) -> None:
    """Those with underscores are spelled as TensorFlow Serving's are."""
    add("--model_name", default="default", metavar="NAME")
    add(
        "--model_base_path",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="holds numbered versions: compiled models, or SavedModels",
    )
    add("--port", type=_PORT, default=8500, help="for gRPC: by default 8500, and 0 for none")
    add("--rest_api_port", type=_PORT, default=0, metavar="PORT", help="by default none")
    add("--host", default="127.0.0.1", help="by default loopback; 0.0.0.0 is every interface")
    add(
        "--file_system_poll_wait_seconds",
        type=float,
        default=1,
        metavar="SECONDS",
        help="between looks for a new version; 0 looks only once",
    )
    add(
        "--max_request_bytes",
        type=_COUNT,
        default=1 << 25,
        metavar="BYTES",
        help="by default 32 MiB",
    )
    add(
        "--max_queue",
        type=_COUNT,
        default=256,
        metavar="REQUESTS",
        help="the most that may be waiting or running, by default 256",
    )
    add("--threads", type=_COUNT, metavar="N", help="the most that one request uses")
    _add_device(add)
    add("--saved_model_tags", metavar="TAGS", help="which graph of a SavedModel")
    add(
        "--memory-limit",
        type=_between(1, 2**62),
        default=1 << 30,
        metavar="BYTES",
        help="the largest tensor that a request may ask of a SavedModel, by default 1 GiB",
    )
    _add_compiler_options(add)


# For each command: its module, what its MODEL is, what adds its options, and what it does.
_COMMANDS = {
    "inspect": (
        "compiling",
        f"{_SOURCE}, or a compiled model",
        _add_importer_options,
        "Show a model's signatures, inputs and outputs, and the kernels that it becomes.",
    ),
    "compile": (
        "compiling",
        _SOURCE,
        _add_compile,
        "Compile a model into a folder that runs without TensorFlow.",
    ),
    "run": (
        "running",
        "a compiled model",
        _add_run,
        "Run a compiled model on a table or a request.",
    ),
    "verify": (
        "verifying",
        f"{_SOURCE}, or a compiled model with --reference",
        _add_verify,
        "Compare a model with TensorFlow, which runs it, and find where the two part.",
    ),
    "bench": (
        "verifying",
        f"{_SOURCE}, or a compiled model with --reference",
        _add_verify,
        "Verify a model, then time it beside TensorFlow's cheapest call and kernel by kernel.",
    ),
    "serve": ("running", None, _add_serve, "Serve a model with TensorFlow Serving's protocols."),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tvm-sparse", description="Compiles sparse TensorFlow and TFLite models with TVM."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, model, add_options, purpose) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(command=(module, name))
        if model:
            command.add_argument("model", type=Path, metavar="MODEL", help=model)
        add_options(command.add_argument)
        command.add_argument(
            "--traceback", action="store_true", help="show tracebacks and libraries' logs"
        )
    return parser
