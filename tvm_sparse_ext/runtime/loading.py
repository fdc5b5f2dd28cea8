"""From an artefact to the model for its device."""

import os
from pathlib import Path

from . import artefact as artefacts
from .artefact import Artefact
from .cuda_model import CudaModel
from .model import Model


def model_of(artefact: Artefact) -> Model:
    return (CudaModel if artefact.platform.device == "cuda" else Model)(artefact)


def load(path: str | os.PathLike[str]) -> Model:
    """Opens a saved model. It holds native code: trust it as you would a program."""
    model = model_of(artefacts.load(Path(path)))
    model._start()
    return model
