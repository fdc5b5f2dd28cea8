"""Reads TFLite models. Builtins become their TensorFlow twins, and Flex operators carry theirs."""

import functools
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tflite

from ...errors import InvalidModelError, UnsupportedOpError
from ...limits import DEEPEST_CALL, MOST_NODES, Allowance, implied_elements
from ..graph import Graph, Node, Subgraph, Tensor, constant_node, parameter, placeholder
from . import tables
from .files import choose_signature, is_tflite, read_model_file
from .tflite_builtins import BUILTINS, STATEFUL, Builtin, enum_names
from .tflite_custom import custom_node
from .tflite_stock import LEFT_TO_TVM, stock_attributes
from .tflite_tensors import Tensors, items, kind_of

#: With a float result, these read uint8 weights as int8, which converters once stored that way.
_HYBRID = ("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP", "SVDF", "LSTM", "RNN")
_OPTIONS = {"": enum_names(tflite.BuiltinOptions), "2": enum_names(tflite.BuiltinOptions2)}


def read_tflite(
    source: Any, signature: str | None = None, outputs: Sequence[str] | None = None
) -> Graph:
    with _opened(source) as model:
        return model.graph(signature, outputs)


def tflite_signatures(source: Any) -> list[str]:
    with _opened(source) as model:
        return list(model.signatures)


@contextmanager
def _opened(source: Any) -> Iterator["_Model"]:
    if isinstance(source, str | os.PathLike):
        what, source = str(source), read_model_file(Path(source))
    else:
        what = "the model"
    try:
        if not isinstance(source, tflite.Model):
            if not isinstance(source, bytes | bytearray | memoryview) or not is_tflite(source):
                raise InvalidModelError(f"{what} is not a TFLite model")
            source = tflite.Model.GetRootAs(bytes(source))
        yield _Model(source)
    except (struct.error, IndexError, KeyError, TypeError, ValueError, AttributeError) as error:
        # A flatbuffer is read lazily, so damage shows as any of these.
        raise InvalidModelError(f"{what} is cut off or damaged: {error}") from error


class _Model:
    """What the subgraphs of a file share."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.signatures = {s.SignatureKey().decode(): s for s in items(file, "SignatureDefs")}
        self.implied, self.operators = implied_elements(), Allowance(MOST_NODES, "nodes")
        #: The node that makes each handle of a table or a variable, wherever that is passed.
        self.handles: dict[Tensor, Node] = {}
        #: The steps that fill tables.
        self.imports: list[tuple[Node, Node]] = []

    def graph(self, signature: str | None, wanted: Sequence[str] | None) -> Graph:
        offered = self.signatures
        name = None
        if offered or signature is not None:
            name = choose_signature(list(offered), signature)
        chosen = offered.get(name)
        reader = _SubgraphReader(self, chosen.SubgraphIndex() if chosen else 0, {}, 0)
        inputs = {}
        for key, index in reader.ends(chosen, "Inputs").items():
            inputs[key] = placeholder(key, reader.tensors.dtype(index), reader.tensors.shape(index))
            inputs[key].attrs["takes_any_rank"] = inputs[key].attrs["shape"] is None
            reader.values[index] = inputs[key][0]
        reader.read()
        ends = reader.ends(chosen, "Outputs")
        if wanted is not None:
            ends = {key: ends[key] if key in ends else reader.find(key) for key in wanted}
        outputs = {
            key: Node(key, "Identity", [reader.value(index)], controls=reader.effects)[0]
            for key, index in ends.items()
        }
        self._fill_tables()
        names = {tensor: reader.tensors.name(index) for index, tensor in reader.values.items()}
        return Graph(inputs, outputs, signature_name=name, tensor_names=names)

    def _fill_tables(self) -> None:
        contents: dict[Any, Any] = {}
        for table, step in self.imports:  # only the first counts
            contents.setdefault(
                tables.identity_of(table), functools.partial(tables.contents_of, table, step, {})
            )
        for node in self.handles.values():
            node.attrs["contents"] = contents.get(tables.identity_of(node))


class _SubgraphReader:
    """Reads one use of a subgraph, and keeps the value of each variable in `variables` current."""

    def __init__(
        self, model: _Model, number: int, variables: dict[Any, Tensor], depth: int
    ) -> None:
        if depth >= DEEPEST_CALL:
            raise InvalidModelError(f"subgraphs nest deeper than {DEEPEST_CALL}")
        if not 0 <= number < model.file.SubgraphsLength():
            raise InvalidModelError(f"the model has no subgraph {number}")
        self._model, self._depth, self.variables = model, depth, variables
        self._subgraph = model.file.Subgraphs(number)
        model.operators.take(self._subgraph.OperatorsLength() + self._subgraph.TensorsLength() + 1)
        self.tensors = Tensors(model.file, self._subgraph, model.implied)
        self.values: dict[int, Tensor] = {}
        self.effects: list[Node] = []

    def ends(self, signature: Any, side: str) -> dict[str, int]:
        """The model's inputs or outputs."""
        if signature is None:
            indices = list(dict.fromkeys(items(self._subgraph, side)))
            named = {self.tensors.name(index): index for index in indices}
            if len(named) < len(indices):
                raise InvalidModelError(f"two of the model's {side.lower()} have the same name")
            return named
        return dict(sorted((x.Name().decode(), x.TensorIndex()) for x in items(signature, side)))

    def find(self, name: str) -> int:
        found = [index for index in self.values if self.tensors.name(index) == name]
        if len(found) != 1:
            raise InvalidModelError(f"the model has {len(found)} tensors named {name!r}")
        return found[0]

    def value(self, index: int) -> Tensor:
        if index not in self.values:
            self.values[index] = constant_node(
                self.tensors.constant(index), name=self.tensors.name(index)
            )
        return self.values[index]

    def read(self) -> None:
        for operator in items(self._subgraph, "Operators"):
            self._read_operator(operator)

    def _real(self, index: int, is_hybrid: bool) -> Tensor:
        """The numbers that a tensor stands for."""
        tensor = self.value(index)
        parameters, name = self.tensors.quantization(index), self.tensors.name(index)
        if parameters is None:
            return tensor
        if is_hybrid and parameters["dtype"] == "uint8":
            tensor = Node(name, "Bitcast", [tensor], {"type": "int8"})[0]
            parameters["zero_point"] = 0
        return Node(name, "TFLiteDequantize", [tensor], parameters)[0]

    def _set_real(self, index: int, tensor: Tensor) -> None:
        """Sets a tensor from the numbers that it stands for. Every operator works on those, so
        operands of different scales come out right."""
        if parameters := self.tensors.quantization(index):
            tensor = Node(tensor.node.name, "TFLiteQuantize", [tensor], parameters)[0]
        self.values[index] = tensor

    def _read_operator(self, operator: Any) -> None:
        file = self._model.file
        kind, options = kind_of(file, operator), _options(operator)
        inputs, outputs = items(operator, "Inputs"), items(operator, "Outputs")
        name = self.tensors.name(outputs[0]) if outputs else kind
        if kind in LEFT_TO_TVM:
            fed = [i for i in inputs if i in self.values and self.values[i].node.op != "Const"]
            attrs = stock_attributes(file, self._subgraph, operator, kind, fed)
            node = Node(name, "TFLiteBuiltin", list(map(self.value, fed)), attrs)
            self.values[outputs[0]] = node[0]
            return
        if (results := self._control(kind, name, options, inputs)) is not None:
            self.values.update(zip(outputs, results, strict=False))
            return
        dtypes = list(map(self.tensors.dtype, outputs))
        is_hybrid = kind.endswith(_HYBRID) and dtypes[:1] == ["float32"]
        operands = [self._real(index, is_hybrid) if index >= 0 else None for index in inputs]
        if kind == "CUSTOM":
            code = file.OperatorCodes(operator.OpcodeIndex()).CustomCode().decode(errors="replace")
            node = custom_node(name, code, operator, [x for x in operands if x], self.tensors)
        elif kind in BUILTINS:
            node = BUILTINS[kind](Builtin(kind, name, options, dtypes), *operands).node
        else:
            node = Node(name, kind, [x for x in operands if x])
        # A recurrent operator gives the new values of its state tensors after its outputs.
        states = [i for i in inputs if i >= 0 and self.tensors.specs[i].IsVariable()]
        for port, index in enumerate([*outputs, *(states if node.op in STATEFUL else ())]):
            self._set_real(index, node[port])
        if node.op in ("HashTable", "HashTableV2"):
            self._model.handles[node[0]] = node
        elif node.op in tables.INITIALIZERS and node.inputs[0] in self._model.handles:
            self._model.imports.append((self._model.handles[node.inputs[0]], node))
        elif not outputs:
            self.effects.append(node)

    def _control(
        self, kind: str, name: str, options: Any, inputs: list[int]
    ) -> Sequence[Tensor] | None:
        """The results of an operator that has subgraphs or uses a variable, else None."""
        if kind == "VAR_HANDLE":
            attrs = {
                "container": (options.Container() or b"").decode(errors="replace"),
                "shared_name": (options.SharedName() or b"").decode(errors="replace"),
                "reason": "that is read before anything is assigned to it",
            }
            handle = Node(name, "Variable", attrs=attrs)
            self._model.handles[handle[0]] = handle
            return [handle[0]]
        if kind in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            handle = self._model.handles[self.value(inputs[0])]
            if kind == "ASSIGN_VARIABLE":
                self.variables[tables.identity_of(handle)] = self.value(inputs[1])
            return [self.variables.get(tables.identity_of(handle), handle[0])]
        if kind in _CALLS:
            callee = _SubgraphReader(
                self._model, getattr(options, _CALLS[kind])(), self.variables, self._depth + 1
            )
            results = callee._call(list(map(self.value, inputs)))
            self.effects += callee.effects
            return results
        if kind in ("IF", "WHILE"):
            read = self._conditional if kind == "IF" else self._loop
            return self._results(
                read(name, options, [*map(self.value, inputs), *self.variables.values()])
            )
        return None

    def _call(self, operands: Sequence[Tensor]) -> list[Tensor]:
        self.values.update(zip(items(self._subgraph, "Inputs"), operands, strict=True))
        self.read()
        return list(map(self.value, items(self._subgraph, "Outputs")))

    def _nested(self, number: int, operands: Sequence[Tensor]) -> Subgraph:
        """A branch or a part of a loop. The variables are its last parameters and last results."""
        parameters = [parameter(operand.node.name) for operand in operands]
        own, first = [node[0] for node in parameters], len(operands) - len(self.variables)
        handles = self._model.handles
        handles.update({a: handles[b] for a, b in zip(own, operands, strict=True) if b in handles})
        inner = _SubgraphReader(
            self._model,
            number,
            dict(zip(self.variables, own[first:], strict=True)),
            self._depth + 1,
        )
        results = inner._call(own[:first])
        results += [inner.variables[key] for key in self.variables]
        return Subgraph(parameters, results, inner.effects)

    def _conditional(self, name: str, options: Any, operands: list[Tensor]) -> Node:
        numbers = {
            "then_branch": options.ThenSubgraphIndex(),
            "else_branch": options.ElseSubgraphIndex(),
        }
        attrs = {key: self._nested(number, operands[1:]) for key, number in numbers.items()}
        return Node(name, "If", [_as_scalar(operands[0]), *operands[1:]], attrs)

    def _loop(self, name: str, options: Any, operands: list[Tensor]) -> Node:
        cond, body = (
            self._nested(n, operands)
            for n in (options.CondSubgraphIndex(), options.BodySubgraphIndex())
        )
        if any(
            result != own[0]
            for own, result in zip(cond.parameters[::-1], cond.results[:0:-1], strict=False)
        ):
            raise UnsupportedOpError(f"the condition of the loop {name!r} changes a variable")
        cond.results = [_as_scalar(cond.results[0])]
        return Node(name, "While", operands, {"cond": cond, "body": body})

    def _results(self, node: Node) -> list[Tensor]:
        results, handles = node.subgraphs[-1].results, self._model.handles
        handles.update({node[i]: handles[x] for i, x in enumerate(results) if x in handles})
        first = len(results) - len(self.variables)
        self.variables.update({key: node[port] for port, key in enumerate(self.variables, first)})
        if any(subgraph.effects for subgraph in node.subgraphs):
            self.effects.append(node)
        return [node[port] for port in range(first)]


_CALLS = {
    "CALL": "Subgraph",
    "CALL_ONCE": "InitSubgraphIndex",
    "STABLEHLO_COMPOSITE": "DecompositionSubgraphIndex",
}


def _as_scalar(test: Tensor) -> Tensor:
    return Node(test.node.name, "Reshape", [test, constant_node([], "int32")])[0]


def _options(operator: Any) -> Any:
    for suffix, names in _OPTIONS.items():
        table, kind = (getattr(operator, f"BuiltinOptions{suffix}{end}")() for end in ("", "Type"))
        if table is not None and kind in names.keys() - {0}:
            options = getattr(tflite, names[kind])()
            options.Init(table.Bytes, table.Pos)
            return options
    return None
