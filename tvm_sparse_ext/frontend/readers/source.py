"""A TensorFlow model that has been opened, in whichever form it came."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...runtime.signature import Composite
from .assets import Asset
from .graph_def import GraphReader


@dataclass
class Source:
    """A graph, and its inputs and outputs as tensor names by key."""

    reader: GraphReader
    inputs: dict[str, str]
    outputs: dict[str, str]
    composites: list[Composite] = field(default_factory=list)
    #: A signature's types, by key, for inputs whose nodes do not say.
    declared: dict[str, Any] = field(default_factory=dict)
    #: For a SavedModel, its folder and the tags of this graph.
    saved_as: tuple[Path, list[str]] | None = None
    signature_name: str | None = None
    #: What to tell the user if there are no outputs.
    no_outputs: str = "the model has no outputs; name some with outputs="
    #: The nodes that TensorFlow runs on loading, and the files that they may read.
    init_nodes: list[str] = field(default_factory=list)
    assets: dict[str, Asset] = field(default_factory=dict)
    #: What the checkpoint holds for each mutable table.
    restored_tables: dict[Any, Any] = field(default_factory=dict)


def flat_names(groups: Mapping[str, Sequence[str]]) -> dict[str, dict[str, str]]:
    """For each key, its tensors by their flat names: `y`, `y_1` and `y_2` for a sparse `y`.

    A key of the model's own keeps its name, so beside a `y_1` that part becomes `y_1_1`.
    """
    taken = set(groups)

    def part_name(key: str, position: int) -> str:
        name = f"{key}_{position}"
        while name in taken:
            name += "_1"
        taken.add(name)
        return name

    return {
        key: {part_name(key, i) if i else key: tensor for i, tensor in enumerate(groups[key])}
        for key in sorted(groups)
    }
