"""The commands `compile` and `inspect`."""

import argparse
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import Error
from ...runtime import artefact
from ...runtime.signature import Signature, TensorSpec
from ..terminal import print_sections, stages

# The compiler is imported where it is used, since inspecting an artefact does without it.


def importer_options(options: argparse.Namespace) -> dict[str, Any]:
    """Those that have been given, but for the signature. It also imports the extensions."""
    for module in options.extension:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise Error(f"cannot import the extension {module}: {error}") from None
    given = {
        "tags": options.tags,
        "inputs": options.input_tensor,
        "outputs": options.output_tensor,
        "shape": options.shape and dict(options.shape),
        "step_limit": options.step_limit,
    }
    return {key: value for key, value in given.items() if value is not None}


def compile(options: argparse.Namespace) -> None:
    artefact.check_destination(options.output)
    limit = {} if options.memory_limit is None else {"memory_limit": options.memory_limit}
    show = options.dump and _dump_into(options.dump, options.output)
    with stages() as progress:
        from ... import api

        model = api.compile(
            options.model,
            options.target,
            signature=options.signature,
            tables=options.tables,
            progress=progress,
            show=show,
            **limit,
            **importer_options(options),
        )
    model.save(options.output)
    print(f"wrote {options.output}")


def _dump_into(folder: Path, output: Path) -> Callable[[str, Any], None]:
    if folder.resolve().is_relative_to(output.resolve()):
        raise Error("the folder for --dump must lie outside the compiled model")
    signatures = 0

    def write(phase: str, mod: Any) -> None:
        nonlocal signatures
        signatures += phase == "imported"
        name = phase if signatures == 1 else f"{phase}-{signatures}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.tvmscript").write_text(mod.script(), "utf-8")
        except OSError as error:
            raise Error(f"cannot write to {folder}: {error.strerror or error}") from None

    return write


def _signature_sections(signature: Signature, has_others: bool) -> dict[str, list[str]]:
    def line(spec: TensorSpec) -> str:
        return f"{spec.name!r}: {spec}{' (unused)' if spec.name in signature.unused else ''}"

    owner = f" of {signature.key!r}" if has_others else ""
    return {
        f"inputs{owner}": list(map(line, signature.inputs)),
        f"inputs{owner} that may be given whole": [
            f"{c.name!r}: {c.kind}, from {', '.join(map(repr, c.parts))}"
            for c in signature.composites
        ],
        f"outputs{owner}": [f"{spec.name!r}: {spec}" for spec in signature.outputs],
    }


def inspect(options: argparse.Namespace) -> None:
    if artefact.is_artefact(options.model):
        return _inspect_artefact(artefact.load(options.model, verify=False))
    with stages():
        from ... import api
        from ...backend import targets
        from ...frontend.importers import signature_names
        from ...frontend.provenance import fingerprint
        from ..inspection import describe_kernels

        target, settings = targets.resolve(options.target), importer_options(options)
        offered = signature_names(options.model, options.tags)
        names = api.chosen_signatures(
            options.model, options.signature or offered[:1] or None, options.tags
        )
    print_sections({"signatures": list(map(repr, offered))})
    for name in names:
        with stages():
            mod = api.import_model(options.model, signature=name, **settings)
            kernels = describe_kernels(mod, target, options.tables)
        print_sections({**_signature_sections(api.signature_of(mod), len(offered) > 1), **kernels})
    print(f"fingerprint: {fingerprint(options.model)}")


def _inspect_artefact(saved: artefact.Artefact) -> None:
    signatures, provenance = [x.signature for x in (saved, *saved.others)], saved.provenance
    print_sections({"signatures": [repr(signature.key) for signature in signatures]})
    for signature in signatures:
        print_sections(_signature_sections(signature, bool(saved.others)))
    facts = {
        "fingerprint of the source": provenance.fingerprint,
        "tvm-sparse-ext": provenance.version,
        **provenance.options,
        "target": saved.platform.target,
        "weights": f"{sum(array.nbytes for array in saved.weights):,} bytes",
    }
    print_sections({"compiled with": [f"{k}: {x or 'not recorded'}" for k, x in facts.items()]})
