"""Where a compiled model came from, so that a wrong score can be traced."""

from dataclasses import dataclass, field
from typing import Any

ATTRIBUTE = "tse.provenance"
"""The attribute of an imported `main` that holds its provenance as JSON."""


@dataclass(frozen=True)
class Provenance:
    #: The version of this package.
    version: str | None = None
    #: Of the source model's files, if it had any.
    fingerprint: str | None = None
    #: The options of `tse.compile` that change what the model computes.
    options: dict[str, Any] = field(default_factory=dict)
    #: For the variables, tables and larger constants, in the graph's order: each one's checksum
    #: and the first node that reads it.
    constants: dict[str, str] = field(default_factory=dict)
