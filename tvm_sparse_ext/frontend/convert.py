"""Runs the converters over a neutral graph."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relax

from .. import op
from ..errors import ON_CONSTANTS, Error, InvalidInputError, InvalidModelError, UnsupportedOpError
from ..ir.bindings import without_unused_functions
from ..ir.relax_workarounds import function_scope
from ..limits import DEFAULT_STEP_LIMIT, MOST_OUTPUTS, MOST_STEPS
from ..op.barriers import split_blocks
from ..runtime.signature import ATTRIBUTE, Signature
from . import converters  # noqa: F401  (fills the registry)
from .analysis import (
    flatten_unranked,
    infer_ranks,
    is_total,
    refuse_unsupported,
    require_known,
    strides,
    used_as_sizes,
)
from .context import Context
from .graph import (
    CASES,
    LOOPS,
    Graph,
    Node,
    Shapes,
    Subgraph,
    Tensor,
    apply_shapes,
    composites_by_name,
    in_order,
    with_nested,
)
from .interface import input_value, parameters_of, specs_of
from .library.control_flow import Body
from .narrow_tables import widen_after_gathering
from .provenance import Recorder, with_provenance
from .pruning import drop_unread
from .registry import CONVERTERS
from .squeezes import track_squeezes
from .string_values import joined, on_spans
from .values import HOST_SIZE, Kind, Value

_NAMED_INPUTS = 3  # an error names the inputs that feed its node when they are this few
_OUTPUT_COUNTS = ("num", "num_split", "num_partitions")


def to_relax(
    graph: Graph, shapes: Shapes | None = None, step_limit: int = DEFAULT_STEP_LIMIT
) -> tvm.IRModule:
    """The module whose `main` computes a graph's outputs. The graph is changed on the way."""
    if not isinstance(step_limit, int) or not 0 <= step_limit <= MOST_STEPS:
        raise InvalidModelError(f"step_limit must be a whole number from 0 to {MOST_STEPS}")
    apply_shapes(graph, shapes or {})
    drop_unread(graph)
    widen_after_gathering(graph)
    bb, recorder = relax.BlockBuilder(), Recorder(graph)
    _write_main(Context(bb, step_limit), graph)
    mod = without_unused_functions(bb.get())  # a loop's body may have been tried twice
    return with_provenance(mod, constants=recorder.constants())


def _write_main(c: Context, graph: Graph) -> None:
    order = in_order(tensor.node for tensor in graph.outputs.values())
    infer_ranks(order)
    shaped_like = flatten_unranked(graph, order)
    bb, used, scope = c.bb, set(order), _Scope(c, defaultdict(dict))
    unused = [name for name, node in graph.inputs.items() if node not in used]
    parameters = parameters_of(c, graph, unused)
    with function_scope(bb, "main", [x for group in parameters.values() for x in group]):
        for name, node in graph.inputs.items():
            if name in parameters:
                scope.feed(node, input_value(c, name, parameters[name]), frozenset([name]))
            elif name not in unused:
                scope.refuse(node, f"an input of type {node.attrs['dtype']}")
        scope.convert(order)
        refuse_unsupported(scope.unsupported)
        outputs = {
            name: _output(scope, name, graph.outputs[name]) for name in sorted(graph.outputs)
        }
        first, *others = (x for group in outputs.values() for x in group)
        if tokens := c.pending_checks():
            first = bb.emit(op.after(first, *tokens))
        main = bb.emit_func_output(bb.emit([first, *others] if others else first))
    squeezable = {name: scope.value(graph.outputs[name]).squeezable for name in outputs}
    signature = Signature(
        specs_of(parameters),
        specs_of(outputs),
        (*graph.composites, *composites_by_name(graph)),
        tuple(unused),
        graph.signature_name,
        {name: axes for name, axes in squeezable.items() if axes},
        shaped_like,
    )
    bb.update_func(main, split_blocks(bb.get()[main]).with_attr(ATTRIBUTE, signature.to_json()))


def _output(scope: "_Scope", name: str, tensor: Tensor) -> list[relax.Expr]:
    try:
        value = scope.value(tensor)
        parts = joined(scope.context, value) if value.dtype == "string" else [value]
        return list(map(scope.context.tensor, parts))
    except UnsupportedOpError as error:
        raise UnsupportedOpError(f"cannot compile output {name!r}: no support {error}") from None


class _RefusedInside(Error):
    """A subgraph has nodes that have been noted as unsupported."""


class _Scope:
    """Converts the nodes of the graph, or those of one use of a subgraph."""

    def __init__(
        self, context: Context, unsupported: dict[str, dict[str, None]], is_nested: bool = False
    ) -> None:
        self.context = context
        #: The names of the nodes that cannot be converted, by the reason. All scopes share it.
        self.unsupported = unsupported
        self._is_nested = is_nested
        self._results: dict[Node, Sequence[Value | None]] = {}
        self._refused: set[Node] = set()
        #: Some of the model's inputs that feed each node.
        self._sources: dict[Node, frozenset[str]] = {}
        #: Nodes whose result, or whether they run, may depend on the inputs.
        self._varying: set[Node] = set()

    def feed(self, node: Node, value: Value, sources: frozenset[str]) -> None:
        self._results[node], self._sources[node] = [value], sources
        self._varying.add(node)

    def refuse(self, node: Node, reason: str) -> None:
        self._refused.add(node)
        self.unsupported[reason][node.name] = None

    def value(self, tensor: Tensor) -> Value:
        values = self._results[tensor.node]
        if tensor.port >= len(values):
            raise UnsupportedOpError(f"that reads output {tensor.port} of {tensor.node}")
        if (value := values[tensor.port]) is None:
            raise InvalidModelError(f"what {tensor.node} gives exists in only one branch")
        return value

    def convert(self, order: list[Node]) -> None:
        wanted_on_host = used_as_sizes(order)
        for node in order:
            if node in self._results or node in self._refused:
                continue
            if node.op in ("Placeholder", "Parameter"):
                raise InvalidModelError(f"the outputs need {node}, which is not one of the inputs")
            fed_by = frozenset().union(*(self._sources.get(t.node, ()) for t in node.inputs))
            self._sources[node] = frozenset(sorted(fed_by)[: _NAMED_INPUTS + 1])
            if self._is_nested or not self._varying.isdisjoint(node.predecessors):
                self._varying.add(node)
            if not self._refused.isdisjoint(node.predecessors):
                self._skip(node)
                continue
            with self._noting_refusal(node):
                require_known(node)
                self._results[node] = self._convert(node, node in wanted_on_host)

    def _skip(self, node: Node) -> None:
        """Notes what can be told of a node and its subgraphs without its operands."""
        self._refused.add(node)
        inner = with_nested(root for subgraph in node.subgraphs for root in subgraph.roots)
        for member in (node, *inner):
            if member.op != "Parameter":
                with self._noting_refusal(member):
                    require_known(member)

    @contextmanager
    def _noting_refusal(self, node: Node) -> Iterator[None]:
        try:
            yield
        except _RefusedInside:
            self._skip(node)
        except UnsupportedOpError as error:
            what = str(error) if node.op == "TFLiteBuiltin" else f"{node.op} {error}"
            self.refuse(node, what.strip())

    def _convert(self, node: Node, wanted_on_host: bool) -> Sequence[Value | None]:
        c, converter = self.context, CONVERTERS[node.op]
        c.op, c.node, c.wanted_on_host = node.op, self._label(node), wanted_on_host
        operands = list(map(self.value, node.inputs))
        attributes = {key: node.attrs[key] for key in converter.attributes & node.attrs.keys()}
        key = (node.op, *operands, c.guard, _identity(sorted(attributes.items())))
        attributes = {name: self._as_argument(node, x) for name, x in attributes.items()}
        function, kinds = converter.function, {x.kind for x in operands}
        if strange := kinds - {Kind.TENSOR, Kind.STRING, *converter.kinds}:
            raise UnsupportedOpError(f"on {strange.pop().value}")
        if Kind.STRING in kinds and not converter.strings:
            function = functools.partial(on_spans, function)
        return c.shared(
            key, lambda: list(map(self._share, self._call(function, operands, attributes)))
        )

    def _as_argument(self, node: Node, attribute: Any) -> Any:
        """An attribute as its converter gets it: a subgraph as a `Body`."""
        if node.op in CASES and isinstance(attribute, list):
            return [self._as_argument(node, item) for item in attribute]
        if not isinstance(attribute, Subgraph):
            return attribute
        counts = strides(attribute) if node.op in LOOPS and attribute == node.subgraphs[1] else {}
        return Body(functools.partial(self._run, node, attribute), is_total(attribute), counts)

    def _run(self, node: Node, subgraph: Subgraph, operands: Sequence[Value]) -> list[Value]:
        c, inner = self.context, _Scope(self.context, self.unsupported, is_nested=True)
        tensors = node.inputs[len(node.inputs) - len(operands) :]
        for own, value, tensor in zip(subgraph.parameters, operands, tensors, strict=True):
            inner.feed(own, value, self._sources[tensor.node])
        current = c.op, c.node, c.wanted_on_host
        inner.convert(in_order(subgraph.roots))
        c.op, c.node, c.wanted_on_host = current
        if inner._refused:
            raise _RefusedInside
        return list(map(inner.value, subgraph.results))

    def _call(
        self, function: Any, operands: list[Value], attributes: dict[str, Any]
    ) -> list[Value]:
        label = self.context.node
        for count in map(attributes.get, _OUTPUT_COUNTS):
            if isinstance(count, int) and count > MOST_OUTPUTS:
                raise InvalidModelError(f"{label} is over the limit of {MOST_OUTPUTS:,} outputs")
        try:
            made = function(self.context, *operands, **attributes)
            results = made if isinstance(made, list) else [made]
            return track_squeezes(self.context, operands, attributes, results)
        except InvalidInputError as error:  # whatever the inputs, so the model is at fault
            message = str(error).removeprefix(f"{label}: ")
            raise InvalidModelError(f"{label}: {message}") from None
        except Error:
            raise
        except Exception as error:
            # Nothing else checks a node's operands and attributes against its operator.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise InvalidModelError(f"cannot convert {label}: {reason}") from error

    def _share(self, value: Value | None) -> Value | None:
        """One value for all equal small constants, so that repeated subgraphs convert once."""
        array = None if value is None else value.elements
        if value is None or array is None or array.dtype == object or array.size > HOST_SIZE:
            return value
        return self.context.shared((value.dtype, array.shape, array.tobytes()), lambda: value)

    def _label(self, node: Node) -> str:
        sources = sorted(self._sources[node])
        if node not in self._varying:
            return f"{node} {ON_CONSTANTS}"
        if not 0 < len(sources) <= _NAMED_INPUTS:
            return repr(node)
        return f"{node} (fed by {', '.join(map(repr, sources))})"


def _identity(attribute: Any) -> Hashable:
    """A key that two attributes share only if they surely mean the same."""
    if isinstance(attribute, list | tuple):
        return tuple(map(_identity, attribute))
    return repr(attribute) if isinstance(attribute, str | int | float | None) else id(attribute)
