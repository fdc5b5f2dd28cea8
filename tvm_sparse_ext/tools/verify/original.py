"""A model as TensorFlow saved it, with the options that it is to be read with."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tvm

from ...api import import_model
from ...frontend.graph import Graph, Node, Tensor, apply_shapes, in_order
from ...frontend.importers import is_tflite_source
from ...frontend.readers.cutting import cut
from ...frontend.readers.tensorflow import open_source
from ...frontend.readers.tflite import read_tflite
from ...runtime.signature import Signature
from ..reference import Reference, reference_model


@dataclass(frozen=True)
class Original:
    path: Path
    #: The importer's.
    options: dict[str, Any] = field(default_factory=dict)

    def cut_at(self, outputs: list[str]) -> "Original":
        return replace(self, options={**self.options, "outputs": outputs})

    def imported(self) -> tvm.IRModule:
        return import_model(self.path, **self.options)

    def in_tensorflow(self, wanted: Signature) -> Reference:
        return reference_model(self.path, wanted, *map(self.options.get, ("signature", "tags")))

    def graph(self) -> tuple[Graph, dict[Tensor, str]]:
        """Its neutral graph, and the names by which `cut_at` finds the tensors that are read."""
        signature, tags, inputs, outputs = map(
            self.options.get, ("signature", "tags", "inputs", "outputs")
        )
        if is_tflite_source(self.path):
            graph = read_tflite(self.path, signature, outputs)
            names = graph.tensor_names
        else:
            source = open_source(self.path, signature, tags)
            graph = cut(source, inputs, outputs)
            names = _tensor_names(source.reader.full_names(), graph)
        apply_shapes(graph, self.options.get("shape") or {})
        return graph, names


def _tensor_names(nodes: dict[Node, str], graph: Graph) -> dict[Tensor, str]:
    order = in_order(tensor.node for tensor in graph.outputs.values())
    read = [*graph.outputs.values(), *(tensor for node in order for tensor in node.inputs)]
    return {x: f"{nodes[x.node]}:{x.port}" for x in read if x.node in nodes}
