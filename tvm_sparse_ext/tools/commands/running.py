"""The commands `run` and `serve`."""

import argparse
import functools
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import Error
from ...runtime.inputs.files import read_inputs
from ...runtime.inputs.requests import json_string
from ...runtime.loading import load
from ...runtime.model import choose_signature
from ..garbage import without_collecting
from ..outputs import check_output, write_npz
from ..tables import FORMATS, STANDARD_INPUT, is_table


@contextmanager
def needing_the_extra(what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(f"{what} needs {error.name}; install tvm-sparse-ext[serve]") from None


def run(options: argparse.Namespace) -> None:
    path, output = options.inputs, options.output
    gives_table = output is not None and FORMATS.get(output.suffix.lower()) in ("parquet", "csv")
    if output:
        check_output(output, Path("/dev/stdin") if str(path) == STANDARD_INPUT else path)
    if is_table(path) and output and not gives_table:
        raise Error(f"the scores of a table go to a .parquet or .csv file, not to {output}")
    if not is_table(path) and (options.keep or options.batch_size or options.encoding):
        raise Error("--keep, --batch-size and --encoding are for Parquet, CSV and JSON Lines")
    if is_table(path) or gives_table:
        with needing_the_extra("a table"):
            from ..tables import scoring
    model = load(options.model, verify=not options.no_verify, device=options.device)
    if is_table(path):
        model = choose_signature(model, options.signature)
        keep = [name.strip() for names in options.keep for name in names.split(",")]
        scoring.score_table(model, path, output, keep, options.batch_size, options.encoding)
        return
    with without_collecting():
        model, inputs = read_inputs(path, model, options.signature)
        outputs = model(inputs)
        if gives_table:
            scoring.write_outputs(output, model.signature, outputs)
        elif output:
            write_npz(output, outputs)
        else:
            lists = {name: array.tolist() for name, array in outputs.items()}
            print(json.dumps({"outputs": lists}, default=json_string))


def serve(options: argparse.Namespace) -> None:
    with needing_the_extra("the server"):
        from ..server import running, versions
    if not options.model_base_path.is_dir():
        raise Error(f"--model_base_path is {options.model_base_path}, which is not a folder")
    if any(
        (options.model_base_path / name).exists() for name in ("manifest.json", "saved_model.pb")
    ):
        raise Error(
            f"{options.model_base_path} is a model; --model_base_path must hold numbered "
            "folders of models, such as 1 and 2"
        )
    if not options.port and not options.rest_api_port:
        raise Error("--port and --rest_api_port are both 0, which turns off both protocols")
    if options.port == options.rest_api_port:
        raise Error("--port and --rest_api_port must differ")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    compile_options = [
        *(f"--signature={name}" for name in options.signature or ["all"]),
        *([f"--tags={options.saved_model_tags}"] if options.saved_model_tags else []),
        *(f"--extension={module}" for module in options.extension),
        f"--target={options.target}",
        f"--tables={options.tables}",
        f"--memory-limit={options.memory_limit}",
    ]
    open_version = functools.partial(
        versions.open_version,
        compile_options=compile_options,
        threads=options.threads,
        device=options.device,
    )
    settings = running.Settings(
        options.model_name,
        options.host,
        options.port,
        options.rest_api_port,
        options.file_system_poll_wait_seconds,
        options.max_request_bytes,
        options.max_queue,
    )
    running.serve(versions.Versions(options.model_base_path, open_version), settings)
