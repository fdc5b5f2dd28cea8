"""Lets the signatures of one model share their weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from ..runtime.artefact import bytes_of


class Weights(NamedTuple):
    #: The weights of all the signatures so far.
    arrays: list[np.ndarray]
    #: The places in `arrays` of the latest signature's weights.
    uses: list[int]


def _identity(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.name, array.shape, xxhash.xxh3_128_digest(bytes_of(array))


def share(own: Sequence[np.ndarray], earlier: Sequence[np.ndarray] = ()) -> Weights:
    """The `earlier` weights and those of `own` that they lack. A signature's own weights stay apart
    even if they are equal, so that retraining does not change its library."""
    arrays, uses = list(earlier), []
    numbers = {_identity(array): number for number, array in enumerate(earlier)}
    for array in own:
        number = numbers.get(_identity(array)) if earlier else None
        if number is None:
            number = len(arrays)
            arrays.append(array)
        uses.append(number)
    return Weights(arrays, uses)
