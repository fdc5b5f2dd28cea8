"""Runs the converters over a neutral graph."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import tvm
from tvm import relax

from .. import op
from ..errors import ON_CONSTANTS, Error, InvalidInputError, InvalidModelError, UnsupportedOpError
from ..ir.relax_workarounds import as_call, branch_scope, function_scope
from ..ir.values import tensor_type
from ..limits import MOST_OUTPUTS
from ..op.barriers import split_blocks
from ..runtime.signature import ATTRIBUTE, Signature
from . import converters  # noqa: F401  (fills the registry)
from .analysis import infer_ranks, refuse_unsupported, require_known, used_as_sizes
from .branches import SWITCHES, Branches, Conditions, Term, predicate_of
from .context import Context
from .graph import Graph, Node, Shapes, Tensor, apply_shapes, composites_by_name, in_order
from .interface import input_value, parameters_of, specs_of
from .registry import CONVERTERS
from .squeezes import require_rank, track_squeezes
from .string_values import joined, on_spans
from .values import HOST_SIZE, Value

_NAMED_INPUTS = 3  # an error names the inputs that feed its node when they are this few
_OUTPUT_COUNTS = ("num", "num_split", "num_partitions")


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
        infer_ranks(self.order)
        self.wanted_on_host = used_as_sizes(self.order)
        self.results: dict[Node, Sequence[Value]] = {}
        self.sources: dict[Node, frozenset[str]] = {}
        self.unsupported: dict[str, list[str]] = defaultdict(list)
        self.refused: set[Node] = set()
        #: Nodes that may run only if their branch is taken, and wait for the end of it.
        self.deferred: set[Node] = set()
        self.inputs = set(graph.inputs.values())
        #: Nodes whose result, or whether they run, may depend on the inputs.
        self.varying = set(self.inputs)
        self.converted: dict[Hashable, Sequence[Value]] = {}

    def run(self) -> None:
        bb, used = self.context.bb, set(self.order)
        unused = [name for name, node in self.graph.inputs.items() if node not in used]
        parameters = parameters_of(self.context, self.graph, unused)
        for name, node in self.graph.inputs.items():
            self.sources[node] = frozenset([name])
            if name not in parameters and name not in unused:
                self.refused.add(node)
                self.unsupported[f"an input of type {node.attrs['dtype']}"].append(name)
        with function_scope(bb, "main", [x for group in parameters.values() for x in group]):
            for name, group in parameters.items():
                self.results[self.graph.inputs[name]] = [input_value(self.context, name, group)]
            for node in self.order:
                self._visit(node)
            refuse_unsupported(self.unsupported)
            outputs = {name: self._output(name) for name in sorted(self.graph.outputs)}
            first, *others = (x for group in outputs.values() for x in group)
            first = self._after_checks(first)
            main = bb.emit_func_output(bb.emit([first, *others] if others else first))
        signature = Signature(
            specs_of(parameters),
            specs_of(outputs),
            (*self.graph.composites, *composites_by_name(self.graph)),
            tuple(unused),
            self.graph.signature_name,
            {name: axes for name in outputs if (axes := self._squeezable(name))},
        )
        bb.update_func(main, split_blocks(bb.get()[main]).with_attr(ATTRIBUTE, signature.to_json()))

    def _output(self, name: str) -> list[relax.Expr]:
        tensor = self.graph.outputs[name]
        if self.branches.of_tensor(tensor) != ():
            raise InvalidModelError(f"output {name!r} exists in only one branch of a conditional")
        try:
            value = self._value(tensor)
            parts = joined(self.context, value) if value.dtype == "string" else [value]
            return list(map(self.context.tensor, parts))
        except UnsupportedOpError as error:
            raise UnsupportedOpError(
                f"cannot compile output {name!r}: no support {error}"
            ) from None

    def _squeezable(self, output: str) -> tuple[int, ...]:
        return self._value(self.graph.outputs[output]).squeezable

    def _value(self, tensor: Tensor) -> Value:
        values = self.results[tensor.node]
        if tensor.port >= len(values):
            raise UnsupportedOpError(f"that reads output {tensor.port} of {tensor.node}")
        return values[tensor.port]

    def _after_checks(self, tensor: relax.Expr) -> relax.Expr:
        self.context.require_int32_fit()
        tokens = self.context.tokens
        return self.context.bb.emit(op.after(tensor, *tokens)) if tokens else tensor

    def _visit(self, node: Node) -> None:
        if node in self.inputs:
            return
        fed_by = frozenset().union(*(self.sources.get(t.node, ()) for t in node.inputs))
        self.sources[node] = frozenset(sorted(fed_by)[: _NAMED_INPUTS + 1])
        if not self.varying.isdisjoint(node.predecessors):
            self.varying.add(node)
        if node.op == "Placeholder":
            raise InvalidModelError(f"the outputs need {node}, which is not one of the inputs")
        self.deferred.discard(node)
        conditions = self.branches.enter(node)
        if conditions is None:
            return
        inputs = self.branches.live_inputs(node)
        needed = [
            *(t.node for t in inputs),
            *(n for n in node.controls if self.branches.of_node(n) is not None),
        ]
        waits = self.deferred.intersection(needed)
        try:
            require_known(node)
            if self.refused.intersection(needed):
                self.refused.add(node)
            elif conditions and (
                waits or not CONVERTERS[node.op].total or self._forks(node, inputs)
            ):
                self.deferred.add(node)
            elif waits or self._forks(node, inputs):
                self.results[node] = self._convert_branches(node, inputs)
            else:
                self.results[node] = self._convert(node, inputs, conditions)
        except UnsupportedOpError as error:
            self.refused.add(node)
            what = str(error) if node.op == "TFLiteBuiltin" else f"{node.op} {error}"
            self.unsupported[what.strip()].append(node.name)

    def _forks(self, node: Node, inputs: list[Tensor]) -> bool:
        """Whether this is a merge that a `where` cannot stand for."""
        if (
            node.op != "Merge"
            or len(inputs) < 2
            or self.deferred.intersection(t.node for t in inputs)
        ):
            return False
        first, *others = map(self._value, inputs)
        return len(others) > 1 or not self.context.same_shape(first.shape, others[0].shape)

    def _convert_branches(self, node: Node, inputs: list[Tensor]) -> Sequence[Value]:
        """An `If` that converts, once for each side, what `node` waits for and then `node`."""
        context, outside = (
            self.context,
            (self.branches, self.results, self.converted, self.deferred),
        )
        terms = [*map(self.branches.of_tensor, inputs), *map(self.branches.of_node, node.controls)]
        predicate = next(conditions[0].predicate for conditions in terms if conditions)
        waiting, sides = in_order([node], within=self.deferred), []
        for side in (True, False):
            self.branches = outside[0].fork(Term(predicate, side))
            self.results, self.converted = dict(outside[1]), dict(outside[2])
            self.deferred = set(outside[3])
            with context.branch(), branch_scope(context.bb) as finish:
                for member in waiting:
                    self._visit(member)
                values = self.results.get(node) or [context.scalar(0, "bool")]
                require_rank(context, values[0])
                body = finish(self._after_checks(context.tensor(values[0])))
            sides.append((values[0], as_call(context.bb, body, split_blocks)))
        self.branches, self.results, self.converted, self.deferred = outside
        if node in self.refused:
            return []
        (first, first_body), (second, second_body) = sides
        if (first.rank, first.dtype) != (second.rank, second.dtype):
            raise UnsupportedOpError("of branches that differ in rank")
        chosen = context.bb.emit(
            relax.If(context.tensor(self._value(predicate)), first_body, second_body)
        )
        shape = [
            a
            if isinstance(a, int) and isinstance(b, int) and a == b
            else context.new_size("chosen")
            for a, b in zip(first.shape, second.shape, strict=True)
        ]
        result = context.adopt(context.bb.match_cast(chosen, tensor_type(shape, first.dtype)))
        context.tokens.append(context.tensor(result))
        return [result]

    def _convert(self, node: Node, inputs: list[Tensor], conditions: Conditions) -> Sequence[Value]:
        context, converter = self.context, CONVERTERS[node.op]
        context.op, context.node = node.op, self._label(node)
        context.wanted_on_host = node in self.wanted_on_host
        # Nodes that cannot fail are converted as if their branch were always taken.
        if node.op == "Merge":
            conditions = tuple(
                t for t in self.branches.of_tensor(inputs[0]) or () if t not in conditions
            )
        guarded = conditions if node.op in ("Merge", "Assert") else ()
        context.guard = tuple((self._value(predicate), side) for predicate, side in guarded)
        operands = [self._value(tensor) for tensor in inputs]
        attributes = {key: node.attrs[key] for key in converter.attributes & node.attrs.keys()}
        key = (node.op, *operands, context.guard, _identity(sorted(attributes.items())))
        if key not in self.converted:
            function = converter.function
            if not converter.strings and any(x.dtype == "string" for x in operands):
                function = functools.partial(on_spans, function)
            self.converted[key] = list(map(self._share, self._call(function, operands, attributes)))
        if node.op in SWITCHES and operands[1].is_constant:
            self.branches.decided[predicate_of(node)] = bool(operands[1].elements)
        return self.converted[key]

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

    def _share(self, value: Value) -> Value:
        """One value for all equal small constants, so that repeated subgraphs convert once."""
        array = value.elements
        if array is None or array.dtype == object or array.size > HOST_SIZE:
            return value
        return self.context.shared((value.dtype, array.shape, array.tobytes()), lambda: value)

    def _label(self, node: Node) -> str:
        sources = sorted(self.sources[node])
        if node not in self.varying:
            return f"{node} {ON_CONSTANTS}"
        if not 0 < len(sources) <= _NAMED_INPUTS:
            return repr(node)
        return f"{node} (fed by {', '.join(map(repr, sources))})"


def _identity(attribute: Any) -> Hashable:
    """Equal only for attributes that surely mean the same."""
    if isinstance(attribute, list | tuple):
        return tuple(map(_identity, attribute))
    return repr(attribute) if isinstance(attribute, str | int | float | None) else id(attribute)
