"""A compiled model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import artefact as artefacts
from .artefact import Artefact
from .signature import Signature


class Model:
    """Call it with a mapping or keywords to get `{output name: array}`. See `tse.compile`."""

    def __init__(self, artefact: Artefact, threads: int | None = None, device: int = 0) -> None:
        self._artefact, self._threads, self._device = artefact, threads, device

    @property
    def signature(self) -> Signature:
        return self._artefact.signature

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a folder, for `tse.load`. Only an earlier model is overwritten."""
        artefacts.save(self._artefact, Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._artefact, self._threads, self._device)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name!r}: {spec}" for spec in specs)
            for specs in (self.signature.inputs, self.signature.outputs)
        )
        return f"<Model {{{inputs}}} -> {{{outputs}}}>"

    def _start(self) -> None:
        """Loads the code, if that has not happened. A model for another machine never gets here."""
        raise NotImplementedError
