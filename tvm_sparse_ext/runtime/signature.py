"""The names and types of a model's inputs and outputs, as importers record them."""

import dataclasses
import importlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

ATTRIBUTE = "tse.signature"
"""The attribute of an imported `main` that holds its signature as JSON."""

DEFAULT_KEY = "serving_default"


def numpy_dtype(name: str) -> np.dtype:
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")  # teaches NumPy the name
    return np.dtype(name)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


@dataclass(frozen=True)
class Composite:
    """Flat inputs that together form one tensor.

    A sparse one has indices, values and a dense shape; a ragged one values and row splits.
    """

    name: str
    kind: Literal["sparse", "ragged"]
    parts: tuple[str, ...]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    composites: tuple[Composite, ...] = ()
    #: Inputs that the model declares and never reads. They may be given or left out.
    unused: tuple[str, ...] = field(default=())
    #: The key of the model's signature that this is, if it has any.
    name: str | None = None
    #: For outputs of a `Squeeze` without axes: their open axes, which are dropped at size 1.
    squeezed: dict[str, tuple[int, ...]] = field(default_factory=dict, hash=False)
    #: Outputs that follow an input of any rank element by element. Both are listed as vectors.
    shaped_like: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def key(self) -> str:
        """What requests and `Model.signatures` call it."""
        return self.name or DEFAULT_KEY

    @property
    def input_names(self) -> set[str]:
        """All that a caller may give an input under."""
        return {*self.unused, *(x.name for x in self.inputs), *(x.name for x in self.composites)}

    @property
    def whole_names(self) -> list[str]:
        """The inputs that are needed, with each sparse or ragged one as a whole."""
        left_out = {*self.unused, *(part for whole in self.composites for part in whole.parts)}
        wholes = (x for x in self.composites if not set(x.parts).issubset(self.unused))
        return [*(x.name for x in self.inputs if x.name not in left_out), *(x.name for x in wholes)]

    @property
    def used_inputs(self) -> list[TensorSpec]:
        unused = set(self.unused)
        return [spec for spec in self.inputs if spec.name not in unused]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Signature":
        def specs(items: list[dict[str, Any]]) -> tuple[TensorSpec, ...]:
            return tuple(TensorSpec(s["name"], s["dtype"], tuple(s["shape"])) for s in items)

        data = json.loads(text)
        composites = (
            Composite(c["name"], c["kind"], tuple(c["parts"])) for c in data["composites"]
        )
        return cls(
            specs(data["inputs"]),
            specs(data["outputs"]),
            tuple(composites),
            tuple(data["unused"]),
            data.get("name"),
            {key: tuple(axes) for key, axes in data.get("squeezed", {}).items()},
            dict(data.get("shaped_like", {})),
        )
