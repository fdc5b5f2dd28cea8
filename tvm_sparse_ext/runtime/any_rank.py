"""A model with inputs of any rank, which its code takes as vectors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .inputs.arrays import as_array
from .inputs.names import flatten, merge
from .model import Model
from .signature import Signature, TensorSpec


def _rank(value: Any) -> int:
    return len(value.shape) if hasattr(value, "shape") else np.asarray(value, object).ndim


def specs_for(signature: Signature, inputs: Mapping[str, Any]) -> list[TensorSpec]:
    """Those of the used inputs, with the rank that has been given for each that may have any."""
    free = set(signature.shaped_like.values())
    return [
        TensorSpec(spec.name, spec.dtype, (None,) * _rank(inputs[spec.name]))
        if spec.name in free
        else spec
        for spec in signature.used_inputs
    ]


def plain_inputs(signature: Signature, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The used inputs as flat arrays of the model's own types, which TensorFlow takes too."""
    flat = flatten(signature, inputs)
    return {x.name: np.array(as_array(x, flat[x.name])) for x in specs_for(signature, flat)}


class AnyRankModel(Model):
    def __init__(self, inner: Model) -> None:
        super().__init__(inner._artefact, inner._threads, inner._device)
        self._inner = inner

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        signature = self.signature
        given = flatten(signature, merge(signature, {} if inputs is None else inputs, named))
        free = (x for x in specs_for(signature, given) if x.name in signature.shaped_like.values())
        arrays = {spec.name: as_array(spec, given[spec.name]) for spec in free}
        outputs = self._inner(given | {name: array.ravel() for name, array in arrays.items()})
        for name, source in signature.shaped_like.items():
            outputs[name] = outputs[name].reshape(arrays[source].shape)
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner,)

    def _start(self) -> None:
        self._inner._start()
