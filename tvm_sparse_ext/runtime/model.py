"""A compiled model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InvalidInputError
from . import artefact as artefacts
from .artefact import Artefact
from .signature import DEFAULT_KEY, Signature


class Model:
    """Call it with a mapping or keywords to get `{output name: array}`. See `tse.compile`."""

    def __init__(self, artefact: Artefact, threads: int | None = None, device: int = 0) -> None:
        self._artefact, self._threads, self._device = artefact, threads, device
        self._others: dict[str, Model] | None = None

    @property
    def signature(self) -> Signature:
        return self._artefact.signature

    @property
    def signatures(self) -> dict[str, "Model"]:
        """A model for each signature that was compiled, this one first. They share the weights."""
        if self._others is None:
            from .loading import model_of  # which imports this module

            artefact, place = self._artefact, (self._threads, self._device)
            self._others = {
                other.signature.key: model_of(artefact.with_first(other), *place)
                for other in artefact.others
            }
        return {self.signature.key: self, **self._others}  # not kept, as that would be a cycle

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, with all its signatures, as a folder for `tse.load`. Only an earlier
        model is overwritten."""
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


def choose_signature(model: Model, key: str | None) -> Model:
    """The signature that a request names. Without a name, the default or else the only one."""
    offered = model.signatures
    if not key and len(offered) == 1:
        return model
    if (key or DEFAULT_KEY) not in offered:
        raise InvalidInputError(
            f"the request is for the signature {(key or DEFAULT_KEY)[:200]!r}, but the model was "
            f"compiled with {', '.join(map(repr, offered))}"
        )
    return offered[key or DEFAULT_KEY]
