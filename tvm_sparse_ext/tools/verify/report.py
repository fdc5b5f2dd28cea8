"""Compares one signature with TensorFlow, and prints what it finds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from ...errors import Error
from ...frontend.provenance import fingerprint, provenance_of
from ...runtime.model import Model
from ...runtime.provenance import Provenance
from ...runtime.signature import Signature
from ..comparison import QUANTIZED_NOTE, compare, describe_error, worst_place
from ..reference import Arrays, Reference, is_quantized_file
from ..terminal import printable
from .original import Original
from .parting import first_parting

_SHOWN_CHARACTERS = 200

Build = Callable[[tvm.IRModule, str], Model]
"""Compiles a module with tables of some kind."""


def _say(text: str) -> None:
    print(printable(text), flush=True)


@dataclass
class Subject:
    """A model to check."""

    model: Model
    #: What it has been compiled from just now, and that as a module. An artefact has neither.
    source: Original | None
    mod: tvm.IRModule | None
    #: What TensorFlow runs.
    original: Original
    build: Build

    @property
    def provenance(self) -> Provenance:
        return self.model._artefact.provenance


def verify(subject: Subject, inputs: Arrays, reference: Reference) -> bool:
    """Narrow tables cannot agree with TensorFlow. Then the model must agree without them, and what
    they cost is printed."""
    model, tables = subject.model, subject.provenance.options.get("tables", "float32")
    is_quantized = is_quantized_file((subject.source or subject.original).path)
    if is_quantized:
        _say(QUANTIZED_NOTE)
    if subject.source is None:
        _note_fingerprint(subject)
    actual, expected = model(inputs), reference(inputs)
    exact = actual
    if tables != "float32":
        mod = subject.original.imported() if subject.mod is None else subject.mod
        exact = subject.build(mod, "float32")(inputs)
        if subject.source is None:
            fresh, what = subject.build(mod, tables)(inputs), f"the reference with {tables} tables"
            if _differing(model.signature, inputs, actual, fresh, what, is_quantized):
                _say(_other_constants(subject, mod) or _STALE)
                return False
    if wrong := _differing(model.signature, inputs, exact, expected, "TensorFlow", is_quantized):
        _say(_cause(subject, wrong[0], inputs, expected, is_quantized))
        return False
    for name in actual if exact is not actual else ():
        _say(f"{name!r} with {tables} tables: {describe_error(actual[name], expected[name])}")
    return True


def _note_fingerprint(subject: Subject) -> None:
    own, other = subject.provenance.fingerprint, fingerprint(subject.original.path)
    if own and own != other:
        _say(
            f"the artefact was compiled from other files than the reference: its fingerprint is "
            f"{own[:16]}, not {str(other)[:16]}"
        )


def _differing(
    signature: Signature,
    inputs: Arrays,
    actual: Arrays,
    expected: Arrays,
    other: str,
    is_quantized: bool,
) -> list[str]:
    """Prints a verdict for each output, and gives those that differ."""
    wrong = []
    for name, output in actual.items():
        matches, detail = compare(output, expected[name], is_quantized)
        _say(f"{name!r} {'matches' if matches else 'DIFFERS from'} {other}: {detail}")
        if not matches:
            wrong.append(name)
            _show_worst_row(
                signature,
                inputs,
                output,
                np.asarray(expected[name], object if output.dtype == object else None),
            )
    return wrong


def _show_worst_row(
    signature: Signature, inputs: Arrays, actual: np.ndarray, expected: np.ndarray
) -> None:
    if (place := worst_place(actual, expected)) is None:
        return
    values = f"{actual[place]!s} where {expected[place]!s} is expected"
    if not place:
        return _say(f"  it is {values}")
    _say(f"  the worst row is {place[0]}, with {values} at {list(place)}")
    for name, row in _row_of(signature, inputs, place[0], len(actual)).items():
        text = str(np.asarray(row, object if isinstance(row, bytes) else None).tolist())
        _say(f"    {name!r}: {text[:_SHOWN_CHARACTERS]}{'...' * (len(text) > _SHOWN_CHARACTERS)}")


def _row_of(signature: Signature, inputs: Arrays, row: int, count: int) -> dict[str, Any]:
    """That row of each input that has `count` of them."""
    parts = {part for whole in signature.composites for part in whole.parts}
    rows = {k: x[row] for k, x in inputs.items() if k not in parts and x.shape[:1] == (count,)}
    for whole in signature.composites:
        if whole.kind == "sparse" and inputs.keys() >= set(whole.parts[:2]):
            indices, values = (inputs[part] for part in whole.parts[:2])
            rows[whole.name] = values[indices[:, 0] == row]
        elif whole.kind == "ragged" and inputs.keys() >= set(whole.parts):
            if len(inputs[whole.parts[1]]) == count + 1:
                ends = np.array([row, row + 1])
                for splits in whole.parts[1:]:
                    ends = inputs[splits][ends]
                rows[whole.name] = inputs[whole.parts[0]][ends[0] : ends[1]]
    return rows


_STALE = (
    "the reference, compiled now, does not differ so: the artefact is of another graph, or has a "
    "fault of the release that compiled it. Compile it again"
)


def _other_constants(subject: Subject, reference: tvm.IRModule) -> str | None:
    """An artefact cannot be cut, but has the checksum of each variable and table."""
    own = subject.provenance.constants
    if not own or subject.provenance.fingerprint == provenance_of(reference).fingerprint:
        return None
    others = [node for key, node in provenance_of(reference).constants.items() if key not in own]
    if not others:
        return None
    more = f", as do {len(others) - 1} later ones" * (len(others) > 1)
    return f"they first part at {others[0]}, which reads other weights or another table{more}"


def _cause(
    subject: Subject, output: str, inputs: Arrays, expected: Arrays, is_quantized: bool
) -> str:
    def build(mod: tvm.IRModule) -> Model:
        return subject.build(mod, "float32")

    try:
        if subject.source is None:
            mod = subject.original.imported()
            if reason := _other_constants(subject, mod):
                return reason
            if compare(build(mod)(inputs)[output], expected[output], is_quantized)[0]:
                return _STALE
        ours = subject.source or subject.original
        return first_parting(ours, subject.original, output, inputs, build, is_quantized)
    except Error as error:
        return f"cannot find where they part: {error}"
