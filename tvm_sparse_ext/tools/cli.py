"""The `tvm-sparse` command."""

import argparse
import importlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..errors import Error
from ..runtime import artefact
from ..runtime.any_rank import specs_for
from ..runtime.inputs.arrays import as_array
from ..runtime.inputs.files import json_string, read_inputs, write_outputs
from ..runtime.inputs.names import flatten
from ..runtime.loading import load
from ..runtime.model import Model
from ..runtime.signature import Signature
from . import timing
from .comparison import QUANTIZED_NOTE, compare, describe_error

# Whatever only compiling needs is imported in the command that uses it.


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with nullcontext() if options.traceback else _quiet_libraries():
            return options.command(options) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        if options.traceback:
            raise
        fault = f"internal {type(error).__name__} (see --traceback): {str(error).strip()[:500]}"
        print(
            f"tvm-sparse: {_printable(str(error) if isinstance(error, Error) else fault)}",
            file=sys.stderr,
        )
        return 1


@contextmanager
def _quiet_libraries() -> Iterator[None]:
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


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tvm-sparse", description="Compiles sparse TensorFlow and TFLite models with TVM."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[..., Any], imports: bool = True, runs: bool = False) -> Any:
        sub = commands.add_parser(
            function.__name__.strip("_"), help=function.__doc__, description=function.__doc__
        )
        sub.set_defaults(command=function)
        what = "a SavedModel, .pb, .pbtxt or .tflite" if imports else "a compiled model"
        sub.add_argument("model", type=Path, metavar="MODEL", help=what)
        if runs:
            help_text = ".npz, TFRecord, or JSON as TensorFlow Serving takes it"
            sub.add_argument("--inputs", type=Path, required=True, metavar="FILE", help=help_text)
        if imports:
            repeated: dict[str, Any] = {"action": "append", "metavar": "TENSOR"}
            sub.add_argument(
                "--target",
                default="llvm",
                help="llvm, cuda, a GPU such as sm_90, or a full TVM target",
            )
            sub.add_argument(
                "--extension",
                action="append",
                default=[],
                metavar="MODULE",
                help="first import this module, which adds converters or operators",
            )
            sub.add_argument(
                "--tables",
                choices=["float32", "float16", "int8"],
                default="float32",
                help="store embedding tables narrower, which loses precision",
            )
            sub.add_argument("--signature", help="which signature to compile")
            sub.add_argument("--tags", help="which graph of a SavedModel, such as serve,gpu")
            sub.add_argument("--input-tensor", help="cut the graph at this input", **repeated)
            sub.add_argument("--output-tensor", help="cut the graph at this output", **repeated)
            sub.add_argument(
                "--shape",
                type=_shape_option,
                action="append",
                metavar="NAME=?,2",
                help="supply a rank or pin sizes",
            )
            sub.add_argument(
                "--step-limit", type=int, metavar="ROUNDS", help="the most that a loop may take"
            )
        if runs:
            sub.add_argument("--device", type=int, default=0, metavar="N", help="the GPU, for cuda")
        if imports and runs:
            sub.add_argument(
                "--reference",
                type=Path,
                metavar="MODEL",
                help="what TensorFlow runs, if not MODEL itself",
            )
        sub.add_argument(
            "--traceback", action="store_true", help="show tracebacks and libraries' logs"
        )
        return sub

    command(_inspect)
    compiling = command(_compile)
    compiling.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="the folder to write"
    )
    compiling.add_argument(
        "--memory-limit",
        type=int,
        metavar="BYTES",
        help="the largest tensor that inputs may ask for",
    )
    compiling.add_argument(
        "--dump", type=Path, metavar="FOLDER", help="write the module after each phase there"
    )
    running = command(_run, imports=False, runs=True)
    running.add_argument(
        "-o", "--output", type=Path, metavar="FILE.npz", help="instead of printing JSON"
    )
    running.add_argument("--no-verify", action="store_true", help="skip the weights' checksum")
    command(_verify, runs=True)
    command(_bench, runs=True)
    return parser


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as display:
        task = display.add_task("importing")
        yield lambda stage: display.update(task, description=stage, refresh=True)


def _import(options: argparse.Namespace) -> Any:
    from ..api import import_model

    for module in options.extension:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise Error(f"cannot import the extension {module}: {error}") from None
    return import_model(
        options.model,
        signature=options.signature,
        tags=options.tags,
        inputs=options.input_tensor,
        outputs=options.output_tensor,
        shape=options.shape and dict(options.shape),
        step_limit=options.step_limit,
    )


def _build(options: argparse.Namespace, **settings: Any) -> tuple[Any, Model]:
    with _progress() as progress:
        from ..api import compile

        mod = _import(options)
        return mod, compile(
            mod, options.target, tables=options.tables, progress=progress, **settings
        )


def _arrays(path: Path, signature: Signature) -> dict[str, np.ndarray]:
    flat = flatten(signature, read_inputs(path, signature))
    used = specs_for(signature, flat)
    return {spec.name: np.array(as_array(spec, flat[spec.name])) for spec in used}


def _print_sections(sections: dict[str, list[str]]) -> None:
    for title, lines in sections.items():
        if lines:
            print(_printable("\n  ".join([f"{title} ({len(lines)}):", *lines])))


def _signature_sections(signature: Signature) -> dict[str, list[str]]:
    def line(spec: Any) -> str:
        return f"{spec.name!r}: {spec}{' (unused)' if spec.name in signature.unused else ''}"

    return {
        "inputs": list(map(line, signature.inputs)),
        "inputs that may be given whole": [
            f"{c.name!r}: {c.kind}, from {', '.join(map(repr, c.parts))}"
            for c in signature.composites
        ],
        "outputs": [f"{spec.name!r}: {spec}" for spec in signature.outputs],
    }


def _inspect(options: argparse.Namespace) -> None:
    """Show a model's inputs and outputs, and the kernels that it becomes."""
    if artefact.is_artefact(options.model):
        saved = artefact.load(options.model, verify=False)
        _print_sections({**_signature_sections(saved.signature), "target": [saved.platform.target]})
        return
    with _progress():
        from .. import api
        from ..backend import targets
        from . import inspection

        mod = _import(options)
        kernels = inspection.describe_kernels(mod, targets.resolve(options.target), options.tables)
    _print_sections({**_signature_sections(api.signature_of(mod)), **kernels})


def _compile(options: argparse.Namespace) -> None:
    """Compile a model into a folder that runs without TensorFlow."""
    artefact.check_destination(options.output)
    limit = {} if options.memory_limit is None else {"memory_limit": options.memory_limit}
    show = options.dump and _dump_into(options.dump, options.output)
    _build(options, show=show, **limit)[1].save(options.output)
    print(f"wrote {options.output}")


def _dump_into(folder: Path, output: Path) -> Callable[[str, Any], None]:
    if folder.resolve().is_relative_to(output.resolve()):
        raise Error("the folder for --dump must lie outside the compiled model")

    def write(phase: str, mod: Any) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{phase}.tvmscript").write_text(mod.script(), "utf-8")
        except OSError as error:
            raise Error(f"cannot write to {folder}: {error.strerror or error}") from None

    return write


def _run(options: argparse.Namespace) -> None:
    """Run a compiled model."""
    if options.output:
        _check_output(options.output, options.inputs)
    model = load(options.model, verify=not options.no_verify, device=options.device)
    outputs = model(read_inputs(options.inputs, model.signature))
    if options.output:
        write_outputs(options.output, outputs)
    else:
        lists = {name: array.tolist() for name, array in outputs.items()}
        print(json.dumps({"outputs": lists}, default=json_string))


def _check_output(path: Path, inputs: Path) -> None:
    if path.exists() and inputs.exists() and path.samefile(inputs):
        raise Error("the outputs would overwrite the inputs")
    for folder in (path.parent, path.resolve().parent):  # the name may be a link
        if artefact.is_artefact(folder):
            raise Error(
                f"{path} is inside the compiled model {folder}; write the outputs elsewhere"
            )


def _reference(options: argparse.Namespace, model: Model) -> Any:
    from .reference import reference_model

    path = options.reference or options.model
    return reference_model(path, model.signature, options.signature, options.tags)


def _agrees(path: Path, ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> bool:
    from .reference import is_quantized_file

    if is_quantized := is_quantized_file(path):
        print(QUANTIZED_NOTE)
    verdicts = {name: compare(ours[name], theirs[name], is_quantized) for name in ours}
    for name, (matches, detail) in verdicts.items():
        print(f"{name!r} {'matches' if matches else 'DIFFERS from'} TensorFlow: {detail}")
    return all(matches for matches, _ in verdicts.values())


def _verified(options: argparse.Namespace) -> tuple[Any, Model, Any, dict[str, np.ndarray]] | None:
    """The module, the model, TensorFlow's and the inputs, if the two agree. Narrow tables cannot,
    so then the model must agree without them, and what they cost is printed."""
    from ..api import compile

    mod, model = _build(options, device=options.device)
    arrays, reference = _arrays(options.inputs, model.signature), _reference(options, model)
    exact = (
        model
        if options.tables == "float32"
        else compile(mod, options.target, device=options.device)
    )
    if not _agrees(options.model, exact(arrays), expected := reference(arrays)):
        return None
    if exact is not model:
        for name, output in model(arrays).items():
            print(
                f"{name!r} with {options.tables} tables: {describe_error(output, expected[name])}"
            )
    return mod, model, reference, arrays


def _verify(options: argparse.Namespace) -> int:
    """Compile a model and compare it with TensorFlow, which runs the model."""
    return 0 if _verified(options) else 1


def _bench(options: argparse.Namespace) -> int:
    """Verify a model, then time it beside TensorFlow's cheapest call and kernel by kernel."""
    from ..backend import targets
    from . import inspection

    if (verified := _verified(options)) is None:
        return 1
    mod, model, reference, arrays = verified
    times = timing.time_engines({"tvm-sparse": model, "TensorFlow": reference}, [arrays])
    for engine, seconds in times.items():
        print(f"{engine:<12}{timing.show(seconds):>12}")
    print(f"{'speed-up':<12}{times['TensorFlow'] / times['tvm-sparse']:>11.1f}x")
    kernels = inspection.time_kernels(mod, targets.resolve(options.target), arrays, options.device)
    _print_sections(
        {"kernels, each alone": [f"{timing.show(t):>10}  {name}" for name, t in kernels]}
    )
    return 0
