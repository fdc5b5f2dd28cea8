"""Runs the converters over a neutral graph."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import tvm
from tvm import relax

from .. import op
from ..errors import Error, InvalidInputError, InvalidModelError, UnsupportedOpError
from ..op.barriers import split_blocks
from ..relax_utils import function_scope, tensor_spec, tensor_type
from ..signature import ATTRIBUTE, Signature
from . import converters  # noqa: F401  (fills the registry)
from .branches import Branches
from .context import Context
from .graph import Graph, Node, Shapes, Tensor, apply_shapes, composites_by_name, in_order
from .registry import CONVERTERS
from .values import HOST_SIZE, Value

_NAMED_INPUTS = 3  # an error names the inputs that feed its node when they are this few
_NAMED_NODES = 3


def to_relax(graph: Graph, shapes: Shapes | None = None) -> tvm.IRModule:
    apply_shapes(graph, shapes or {})
    bb = relax.BlockBuilder()
    _Conversion(graph, bb).run()
    return bb.get()


class _Conversion:
    def __init__(self, graph: Graph, bb: relax.BlockBuilder) -> None:
        self.graph = graph
        self.context = Context(bb)
        self.branches = Branches()
        self.order = in_order(tensor.node for tensor in graph.outputs.values())
        self.wanted_on_host = _wanted_on_host(self.order)
        self.results: dict[Node, Sequence[Value]] = {}
        self.sources: dict[Node, frozenset[str]] = {}
        self.unsupported: dict[str, list[str]] = defaultdict(list)
        self.refused: set[Node] = set()
        self.converted: dict[Hashable, Sequence[Value]] = {}

    def run(self) -> None:
        bb, used = self.context.bb, set(self.order)
        unused = [name for name, node in self.graph.inputs.items() if node not in used]
        parameters = self._parameters(unused)
        with function_scope(bb, "main", list(parameters.values())):
            with bb.dataflow():
                for name, parameter in parameters.items():
                    self.results[self.graph.inputs[name]] = [self._input(name, parameter)]
                for node in self.order:
                    self._visit(node)
                self._refuse_unsupported()
                outputs = {name: self._output(name) for name in sorted(self.graph.outputs)}
                tensors = list(outputs.values())
                if self.context.tokens:
                    tensors[0] = bb.emit(op.after(tensors[0], *self.context.tokens))
                result = bb.emit_output(tensors if len(tensors) > 1 else tensors[0])
            main = bb.emit_func_output(result)
        signature = Signature(
            tuple(tensor_spec(name, parameter) for name, parameter in parameters.items()),
            tuple(tensor_spec(name, tensor) for name, tensor in outputs.items()),
            (*self.graph.composites, *composites_by_name(self.graph)),
            tuple(unused),
        )
        bb.update_func(main, split_blocks(bb.get()[main]).with_attr(ATTRIBUTE, signature.to_json()))

    def _parameters(self, unused: list[str]) -> dict[str, relax.Var]:
        parameters = {}
        for name, node in self.graph.inputs.items():
            dtype, shape = node.attrs["dtype"], node.attrs["shape"]
            self.sources[node] = frozenset([name])
            if not re.fullmatch(r"bool|(u?int|b?float)(8|16|32|64)", dtype):
                self.refused.add(node)
                if name not in unused:
                    self.unsupported[f"an input of type {dtype}"].append(name)
            elif shape is not None:
                sizes = [self.context.new_size("n") if size is None else size for size in shape]
                parameters[name] = relax.Var(name, tensor_type(sizes, dtype))
            elif name not in unused:
                raise InvalidModelError(
                    f"input {name!r} has no known rank; "
                    f"give one, as in shape={{{name!r}: [None, 2]}}"
                )
        return parameters

    def _input(self, name: str, parameter: relax.Var) -> Value:
        # Kernels name their buffers after their operands, and a model's names are not code.
        plain_name = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
        return self.context.adopt(parameter if plain_name else self.context.bb.emit(parameter))

    def _output(self, name: str) -> relax.Expr:
        tensor = self.graph.outputs[name]
        if self.branches.is_guarded(tensor):
            raise InvalidModelError(f"output {name!r} exists in only one branch of a conditional")
        try:
            return self.context.tensor(self._value(tensor))
        except UnsupportedOpError as error:
            raise UnsupportedOpError(
                f"cannot compile output {name!r}: no support {error}"
            ) from None

    def _value(self, tensor: Tensor) -> Value:
        values = self.results[tensor.node]
        if tensor.port >= len(values):
            raise InvalidModelError(f"{tensor.node} has no output {tensor.port}")
        return values[tensor.port]

    def _visit(self, node: Node) -> None:
        if node in self.sources:
            return
        fed_by = frozenset().union(*(self.sources.get(t.node, ()) for t in node.inputs))
        self.sources[node] = frozenset(sorted(fed_by)[: _NAMED_INPUTS + 1])
        if node.op == "Placeholder":
            raise InvalidModelError(f"the outputs need {node}, which is not one of the inputs")
        if not self.branches.enter(node):
            return
        try:
            if node.op not in CONVERTERS:
                raise UnsupportedOpError(node.attrs.get("reason", ""))
            if self.refused.intersection(node.predecessors):
                self.refused.add(node)
            else:
                self.results[node] = self._convert(node)
        except UnsupportedOpError as error:
            self.refused.add(node)
            self.unsupported[f"{node.op} {error}".strip()].append(node.name)

    def _convert(self, node: Node) -> Sequence[Value]:
        context, converter = self.context, CONVERTERS[node.op]
        context.op, context.node = node.op, self._label(node)
        context.wanted_on_host = node in self.wanted_on_host
        context.guard = self.branches.guard_for(node, converter.total)
        operands = [self._value(tensor) for tensor in self.branches.live_inputs(node)]
        attributes = {key: node.attrs[key] for key in converter.attributes & node.attrs.keys()}
        key = (node.op, *operands, context.guard, repr(sorted(attributes.items())))
        if node.op != "Const" and key in self.converted:
            results = self.converted[key]
        else:
            made = self._call(converter.function, operands, attributes)
            results = [self._share(value) for value in (made if isinstance(made, list) else [made])]
            self.converted[key] = results
        self.branches.leave(node, operands)
        return results

    def _call(self, function: Any, operands: list[Value], attributes: dict[str, Any]) -> Any:
        label = self.context.node
        try:
            return function(self.context, *operands, **attributes)
        except InvalidInputError as error:
            message = str(error).removeprefix(f"{label}: ")
            raise InvalidInputError(f"{label}: {message}") from None
        except Error:
            raise
        except Exception as error:
            # Nothing else checks a node's operands and attributes against its operator.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise InvalidModelError(f"cannot convert {label}: {reason}") from error

    def _share(self, value: Value) -> Value:
        """One value for all equal small constants, so that repeated subgraphs convert once."""
        array = value.elements
        if array is None or array.dtype == object or array.size > HOST_SIZE:
            return value
        return self.context.shared((value.dtype, array.shape, array.tobytes()), lambda: value)

    def _label(self, node: Node) -> str:
        sources = sorted(self.sources[node])
        if not 0 < len(sources) <= _NAMED_INPUTS:
            return repr(node)
        return f"{node} (fed by {', '.join(map(repr, sources))})"

    def _refuse_unsupported(self) -> None:
        lines = []
        for what, names in sorted(self.unsupported.items()):
            shown = [*map(repr, names[:_NAMED_NODES]), *["..."][: len(names) > _NAMED_NODES]]
            lines.append(f"\n  {repr(what)[1:-1]} ({len(names)}x): {', '.join(shown)}")
        if lines:
            raise UnsupportedOpError("the model has unsupported operators:" + "".join(lines))


def _wanted_on_host(order: list[Node]) -> set[Node]:
    """The nodes whose results end up as sizes, directly or through shape arithmetic."""
    wanted: set[Node] = set()
    for node in reversed(order):
        if converter := CONVERTERS.get(node.op):
            passes_on = converter.folds and node in wanted
            wanted.update(
                tensor.node
                for position, tensor in enumerate(node.inputs)
                if passes_on or position in converter.sizes
            )
    return wanted
