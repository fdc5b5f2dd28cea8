"""The commands `verify` and `bench`."""

import argparse
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm

from ... import api
from ...backend import targets
from ...errors import Error
from ...runtime import artefact
from ...runtime.any_rank import plain_inputs
from ...runtime.inputs.files import read_inputs
from ...runtime.loading import load
from ...runtime.model import Model, choose_signature
from ...runtime.wasm.model import WasmModel
from .. import inspection, timing
from ..reference import Reference
from ..tables import is_table
from ..terminal import print_sections, printable, stages
from ..verify import report
from ..verify.invention import invent_inputs
from ..verify.original import Original
from ..verify.report import Subject
from .compiling import importer_options
from .running import needing_the_extra

_SECONDS = 0.2

Case = tuple[Subject, dict[str, np.ndarray], Reference]


def _builder(target: Any, device: int) -> report.Build:
    def build(mod: tvm.IRModule, tables: str) -> Model:
        with stages() as progress:
            return api.compile(mod, target, tables=tables, device=device, progress=progress)

    return build


def _from_source(options: argparse.Namespace) -> Iterator[Subject]:
    settings, build = importer_options(options), _builder(options.target, options.device)
    for name in api.chosen_signatures(options.model, options.signature, options.tags):
        source = Original(options.model, {**settings, "signature": name})
        with stages():
            mod = source.imported()
        original = Original(options.reference or options.model, source.options)
        yield Subject(build(mod, options.tables), source, mod, original, build)


def _from_artefact(options: argparse.Namespace) -> Iterator[Subject]:
    """Without inputs or --signature, each of its signatures."""
    if options.reference is None:
        raise Error(
            f"{options.model} is compiled, so name what it was compiled from with --reference"
        )
    given, model = importer_options(options), load(options.model, device=options.device)
    if given.keys() - {"tags"} or options.tables != "float32":
        raise Error(
            f"{options.model} is compiled, so its tensors, shapes and tables cannot change; "
            "verify the model that it was compiled from"
        )
    keys = [] if options.signature in (None, [api.ALL_SIGNATURES]) else options.signature
    models = [choose_signature(model, key) for key in keys] or list(model.signatures.values())
    if options.inputs and not keys and len(models) > 1:
        is_request = not is_table(options.inputs)
        models = [
            read_inputs(options.inputs, model)[0] if is_request else choose_signature(model, None)
        ]
    for chosen in models:
        saved = chosen._artefact
        settings = {k: x for k, x in saved.provenance.options.items() if k != "tables"}
        original = Original(
            options.reference, settings | given | {"signature": saved.signature.name}
        )
        yield Subject(
            chosen,
            None,
            None,
            original,
            _builder(json.loads(saved.platform.target), options.device),
        )


def _inputs(options: argparse.Namespace, subject: Subject) -> dict[str, np.ndarray]:
    signature = subject.model.signature
    if options.inputs is None:
        print("no --inputs, so they are invented")
        return invent_inputs(subject.model, (subject.source or subject.original).graph()[0])
    if not is_table(options.inputs):
        return plain_inputs(signature, read_inputs(options.inputs, subject.model)[1])
    with needing_the_extra("a table"):
        from ..tables.scoring import first_rows
    return plain_inputs(signature, first_rows(signature, options.inputs))


def _verified(options: argparse.Namespace) -> Iterator[Case | None]:
    """For each signature, what `bench` needs, or None if it differs from TensorFlow."""
    subjects = _from_artefact if artefact.is_artefact(options.model) else _from_source
    for subject in subjects(options):
        signature = subject.model.signature
        if options.signature or len(subject.model.signatures) > 1:
            print(printable(f"signature {signature.key!r}"))
        reference, inputs = subject.original.in_tensorflow(signature), _inputs(options, subject)
        yield (subject, inputs, reference) if report.verify(subject, inputs, reference) else None


def verify(options: argparse.Namespace) -> int:
    differing = sum(case is None for case in _verified(options))
    return 1 if differing else 0


def bench(options: argparse.Namespace) -> int:
    for case in _verified(options):
        if case is None:
            return 1
        subject, inputs, reference = case
        model = subject.model
        blocks = {
            "tvm-sparse": functools.partial(timing.time_block, model, [inputs], _SECONDS),
            "TensorFlow": functools.partial(timing.time_block, reference, [inputs], _SECONDS),
        }
        if isinstance(model, WasmModel):  # in Node, without the way there
            blocks["tvm-sparse"] = functools.partial(model.durations, inputs, _SECONDS)
        times = timing.time_in_turns(blocks)
        for engine, seconds in times.items():
            print(f"{engine:<12}{timing.show(seconds):>12}")
        print(f"{'speed-up':<12}{times['TensorFlow'] / times['tvm-sparse']:>11.1f}x")
        if subject.mod is not None and not isinstance(model, WasmModel):
            target = targets.resolve(options.target)
            kernels = inspection.time_kernels(subject.mod, target, inputs, options.device)
            lines = [f"{timing.show(seconds):>10}  {name}" for name, seconds in kernels]
            print_sections({"kernels, each alone": lines})
    return 0
