"""From operators to a library: the pipeline, targets, the whole program and what it runs on."""

from . import pipeline
from .whole_program import WholeProgram

__all__ = ["WholeProgram", "pipeline"]
