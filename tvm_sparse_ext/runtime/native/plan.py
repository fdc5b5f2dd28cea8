"""Tells the native entry about one model, and converts the values that it cannot read itself."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import OUT_OF_MEMORY, InvalidInputError
from .. import strings
from ..inputs.arrays import as_arguments, as_array
from ..inputs.columns import complete
from ..inputs.composites import split
from ..inputs.names import is_never_flat, looks_whole
from ..signature import Composite, Signature, TensorSpec, numpy_dtype
from . import abi
from .interpreter import ArrowCapsules, interpreter

_PLAIN = (np.ndarray, list, tuple)


class Plan(bytes):
    """An `abi.Plan`. It keeps alive all that it points to, and so the model while it is called."""

    kept: list[Any]


def _array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def make_plan(signature: Signature, model: int) -> Plan:
    kept: list[Any] = []

    def address(value: Any) -> int:
        kept.append(value)
        return id(value)

    def key(name: str) -> int:
        return address(sys.intern(str(name)))  # the entry compares keys by identity

    def named(spec: TensorSpec) -> abi.Named:
        dtype = numpy_dtype("object" if spec.dtype == "string" else spec.dtype)
        return abi.Named(key(spec.name), address(dtype), -1 if dtype.hasobject else dtype.num)

    converter = _Converter(signature)
    numbers = {spec.name: number for number, spec in enumerate(signature.used_inputs)}
    wholes = [
        abi.Whole(
            key(composite.name),
            _layout(composite, converter.specs, signature.unused),
            len(composite.parts),
            _array(abi.Word, [numbers.get(part, -1) for part in composite.parts]),
        )
        for composite in converter.wholes
    ]
    parts = {part for composite in signature.composites for part in composite.parts}
    unused = sorted(signature.unused, key=parts.__contains__)
    record = abi.Plan(
        model=model,
        convert=address(converter.convert),
        python=ctypes.pointer(interpreter()),
        inputs=_array(abi.Named, list(map(named, signature.used_inputs))),
        outputs=_array(abi.Named, list(map(named, signature.outputs))),
        whole_count=len(wholes),
        wholes=_array(abi.Whole, wholes),
        unused_count=len(unused),
        unused_part_count=len(parts.intersection(unused)),
        unused_keys=_array(abi.Word, list(map(key, unused))),
    )
    plan = Plan(record)
    plan.kept = [*kept, record, wholes]
    return plan


def _layout(
    composite: Composite, specs: dict[str, TensorSpec], unused: Sequence[str]
) -> abi.Layout:
    """What the entry can make of rows for this tensor. It reads them only for a matrix of
    scalars."""
    shapes = [specs[part].shape if part in specs else None for part in composite.parts]
    values = 1 if composite.kind == "sparse" else 0
    if composite.parts[values] in unused or len(shapes[values] or ()) != 1:
        return abi.Layout.NONE
    if composite.kind == "ragged":
        return abi.Layout.RAGGED if shapes[1:] == [(None,)] else abi.Layout.NONE
    indices, _, dense_shape = (shape or () for shape in shapes)
    is_matrix = len(indices) == 2 and indices[1] in (2, None) and dense_shape in ((2,), (None,))
    return abi.Layout.SPARSE if is_matrix else abi.Layout.NONE


class _Converter:
    """Converts the values that the entry cannot read. The first try only unwraps a value, and the
    last takes the way of `runtime.inputs`."""

    def __init__(self, signature: Signature) -> None:
        self.specs = {spec.name: spec for spec in signature.inputs}
        flat = {*self.specs, *signature.unused}
        # Which is meant by a name that another input has too is for `flatten` to say.
        self.wholes = [c for c in signature.composites if c.name in c.parts or c.name not in flat]
        self._inputs = signature.used_inputs
        self._whole_names = {composite.name for composite in signature.composites}

    def convert(self, number: int, value: Any, is_last: int) -> Any:
        if number >= len(self._inputs):
            return self._whole(self.wholes[number - len(self._inputs)], value, is_last)
        spec = self._inputs[number]
        if not is_last:
            if spec.name in self._whole_names and is_never_flat(value):
                return None  # it may be the whole tensor, beside some of its parts
            return _unwrapped(spec.name, value)
        return plain_array(spec, value)

    def _whole(self, composite: Composite, value: Any, is_last: int) -> Any:
        if isinstance(value, Iterator):
            return None  # it can be read only once, and the entry may yet have to start again
        if not is_last and not is_never_flat(value):
            return _unwrapped(composite.name, value)
        if not looks_whole(composite.name, value):
            return None
        return tuple(split(composite, value, self.specs))


def plain_array(spec: TensorSpec, value: Any) -> np.ndarray:
    """The value in the form that the entry always reads."""
    try:
        if spec.dtype == "string":
            return strings.unpack(*as_arguments(spec, value))
        return as_array(spec, value)
    except MemoryError:
        raise InvalidInputError(OUT_OF_MEMORY) from None


def _unwrapped(name: str, value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if not hasattr(value, "__arrow_c_array__"):
        value = complete(name, value)
    if hasattr(value, "__arrow_c_array__"):
        return ArrowCapsules(*value.__arrow_c_array__())
    return value
