"""Invents inputs that a model takes, and that reach much of its tables.

The graph says what kind of thing each input is. How large its integers may be is found by trying.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...backend.wasm.objects import leb128
from ...errors import Error, InvalidInputError
from ...frontend.graph import Graph, Node, Tensor, origin, with_nested
from ...frontend.readers.protobuf import tensorflow
from ...runtime.any_rank import plain_inputs
from ...runtime.model import Model
from ...runtime.signature import Composite, TensorSpec
from .. import timing
from .records import Feature, features_of, message_fields

_ROWS, _WIDTH = 32, 4
_MOST_WIDTH, _MOST_WIDTHS = 1 << 20, 12
_WORDS = b"the a of film good bad red green blue one two three".split()
_LIMITS = [2**power for power in (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20)]
_LOOKUPS = ("LookupTableFind", "LookupTableFindV2")
_SPLITS = ("StringSplit", "StringSplitV2")


@dataclass
class _Guess:
    """The sizes of an attempt, and the integers that each input or feature gets."""

    rows: int
    width: int
    least: int
    limits: dict[Any, int] = field(default_factory=dict)


class _Inventor:
    def __init__(self, model: Model, graph: Graph) -> None:
        self._signature, self._graph = model.signature, graph
        self.nodes = with_nested(tensor.node for tensor in graph.outputs.values())
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                self._readers[tensor].append(node)
        self._uses: dict[Tensor, Node | None] = {}
        self._keys: dict[Node, np.ndarray] = {}
        self._guess, self._random = _Guess(1, 1, 0), np.random.default_rng(0)

    def inputs(self, guess: _Guess) -> dict[str, Any]:
        self._guess, self._random = guess, np.random.default_rng(0)
        specs = {spec.name: spec for spec in self._signature.inputs}
        made: dict[str, Any] = {}
        for whole in self._signature.composites:
            made |= self._parts(whole, specs)
        for spec in self._signature.used_inputs:
            if spec.name not in made:
                open_sizes = [guess.rows, *[guess.width] * len(spec.shape)]
                shape = [own or size for own, size in zip(spec.shape, open_sizes, strict=False)]
                made[spec.name] = self._input(spec, shape)
        return {spec.name: made[spec.name] for spec in self._signature.used_inputs}

    def _input(self, spec: TensorSpec, shape: Sequence[int]) -> np.ndarray:
        return self._values(self._graph.inputs[spec.name][0], spec.dtype, shape)

    def _lengths(self, count: int) -> np.ndarray:
        """The same for all inputs, since weights must match their ids."""
        return (np.arange(count) * 7 + 2) % (min(self._guess.width, _WIDTH) + 1)

    def _parts(self, whole: Composite, specs: dict[str, TensorSpec]) -> dict[str, Any]:
        rows, width = self._guess.rows, self._guess.width
        parts: dict[str, Any]
        if whole.kind == "sparse":
            indices = specs.get(whole.parts[0])
            rank = (indices and indices.shape[1]) or 2
            cells = [(r, c) for r, length in enumerate(self._lengths(rows)) for c in range(length)]
            places = np.array(cells, "int64")[:, [0, *[1] * (rank - 1)]]
            places = np.unique(places, axis=0)
            count, values = len(places), whole.parts[1]
            parts = {whole.parts[0]: places, whole.parts[2]: [rows, *[width] * (rank - 1)]}
        else:
            count, values, parts = rows, whole.parts[0], {}
            for name in whole.parts[1:]:
                parts[name] = np.cumsum([0, *self._lengths(count)])
                count = int(parts[name][-1])
        if values in specs:
            inner = (size or width for size in specs[values].shape[1:])
            parts[values] = self._input(specs[values], [count, *inner])
        return parts

    def _use_of(self, tensor: Tensor) -> Node | None:
        """The nearest node that gives the tensor's values a meaning."""
        if tensor not in self._uses:
            pending, seen, self._uses[tensor] = list(self._readers[tensor]), set(), None
            for node in pending:  # which grows on the way
                if node.op.startswith((*_LOOKUPS, "Parse", "Decode", "StringTo")):
                    self._uses[tensor] = node
                    break
                if node not in seen and node.op not in (
                    "Shape",
                    "Size",
                    "GatherV2",
                    "ResourceGather",
                ):
                    seen.add(node)
                    pending += (x for port in range(3) for x in self._readers.get(node[port], ()))
        return self._uses[tensor]

    def _values(self, tensor: Tensor, dtype: str, shape: Sequence[int]) -> np.ndarray:
        count, random = math.prod(shape), self._random
        if dtype == "string":
            make = self._text_maker(tensor)
            return np.fromiter((make() for _ in range(count)), object, count).reshape(shape)
        if dtype == "bool":
            return random.random(shape) < 0.5
        if "float" in dtype:
            return random.uniform(0.05, 1, shape)
        least = self._guess.least
        limit = self._guess.limits.setdefault(tensor, least + 1)
        numbers = random.integers(least, min(limit, np.iinfo(dtype).max), shape)
        if limit > least + 1 and (keys := self._keys_for(tensor)).dtype.kind == "i" and keys.size:
            numbers = np.where(random.random(shape) < 0.8, random.choice(keys, shape), numbers)
        return numbers

    def _keys_for(self, tensor: Tensor) -> np.ndarray:
        """Those of the table that the tensor is looked up in."""
        use = self._use_of(tensor)
        if use is None or use.op not in _LOOKUPS:
            return np.zeros(0)
        if use not in self._keys:
            contents = origin(use.inputs[0]).node.attrs.get("contents")
            self._keys[use] = contents()[0].ravel() if contents else np.zeros(0)
        return self._keys[use]

    def _text_maker(self, tensor: Tensor) -> Callable[[], bytes]:
        use, random = self._use_of(tensor), self._random
        if use and (features := features_of(use)) is not None:
            return lambda: self._record(features)
        if use and use.op == "DecodeProtoV2":
            return lambda: self._message(use)
        if use and use.op == "DecodeCSV":
            return lambda: self._csv_line(use)
        if use and use.op == "StringToNumber":
            return lambda: b"%d" % self._values(use[0], "int64", [])
        if use and use.op.startswith("Decode"):
            return lambda: b"AAAA" * 4  # base64, and whole numbers of any width
        keys = self._keys_for(tensor)
        words = keys if keys.dtype == object and keys.size else _WORDS
        is_split = any(node.op in _SPLITS for node in self.nodes)

        def word() -> bytes:
            is_unknown = random.random() < 0.1 and self._guess.limits.get(tensor, 0) > 2
            return (
                b"w%d" % random.integers(1000) if is_unknown else words[random.integers(len(words))]
            )

        self._guess.limits.setdefault(tensor, 0)
        return lambda: b" ".join(word() for _ in range(random.integers(1, 6) if is_split else 1))

    def _feature_values(self, feature: Feature) -> dict[str, Any]:
        sizes = [2 if size is None else size for size in feature.shape or ()]
        count = min(self._guess.width, 2) if feature.shape is None else math.prod(sizes)
        kind = {"string": "bytes_list", "int64": "int64_list"}.get(feature.dtype, "float_list")
        return {kind: {"value": self._values(feature.values, feature.dtype, [count]).tolist()}}

    def _record(self, features: list[Feature]) -> bytes:
        """A `SequenceExample` without lists has the bytes of an `Example`."""
        record = tensorflow().train.SequenceExample(
            context={
                "feature": {x.name: self._feature_values(x) for x in features if not x.is_list}
            },
            feature_lists={
                "feature_list": {
                    x.name: {"feature": [self._feature_values(x) for _ in range(3)]}
                    for x in features
                    if x.is_list
                }
            },
        )
        return record.SerializeToString(deterministic=True)

    def _message(self, decoder: Node) -> bytes:
        """With its fields that hold strings or messages, such as a list of examples."""
        data = b""
        for number, values, is_repeated in message_fields(decoder):
            for item in self._values(values, "string", [3 if is_repeated else 1]):
                data += leb128(number << 3 | 2) + leb128(len(item)) + item
        return data

    def _csv_line(self, decoder: Node) -> bytes:
        dtypes = decoder.attrs["OUT_TYPE"]
        places = decoder.attrs.get("select_cols") or range(len(dtypes))
        cells = [b""] * (max(places) + 1)
        for port, (place, dtype) in enumerate(zip(places, dtypes, strict=True)):
            [value] = self._values(decoder[port], dtype, [1]).tolist()
            cells[place] = value if dtype == "string" else str(value).encode()
        return decoder.attrs["field_delim"].encode().join(cells)


def _guesses(nodes: Sequence[Node]) -> Iterator[_Guess]:
    """A sparse matrix may have to be as wide as some constant is long."""
    yield from (_Guess(_ROWS, width, least) for width in (_WIDTH, 1) for least in (0, 1))
    constants = (node.attrs["value"]() for node in nodes if node.op == "Const")
    sizes = dict.fromkeys(size for x in constants for size in x.shape if 0 < size <= _MOST_WIDTH)
    for width in [*list(sizes)[:_MOST_WIDTHS], _ROWS]:
        yield from (_Guess(rows, width, 0) for rows in (_ROWS, width) if rows * width <= 1 << 24)


def invent_inputs(model: Model, graph: Graph) -> dict[str, np.ndarray]:
    """Flat inputs, from a fixed seed."""
    inventor, errors = _Inventor(model, graph), []

    def accepted(guess: _Guess) -> dict[str, np.ndarray] | None:
        try:
            model(inputs := plain_inputs(model.signature, inventor.inputs(guess)))
        except InvalidInputError as error:
            errors.append(error)
            return None
        return inputs

    for guess in _guesses(inventor.nodes):
        if (inputs := accepted(guess)) is not None:
            break
    else:
        raise Error(f"cannot invent inputs that the model takes, so give --inputs: {errors[0]}")

    def is_modest(inputs: dict[str, np.ndarray] | None) -> bool:
        """An integer may also be a length, which must not grow for as long as memory lasts."""
        return inputs is not None and timing.once(model, inputs) < patience

    growing, patience = list(guess.limits), max(20 * timing.once(model, inputs), 0.05)
    for limit in _LIMITS:
        growing = _widen(guess, growing, limit, lambda: is_modest(accepted(guess)))
    return accepted(guess) or inputs


def _widen(
    guess: _Guess, group: list[Any], limit: int, is_accepted: Callable[[], bool]
) -> list[Any]:
    """Raises the limits of as many of the group as the model allows, and gives those."""
    earlier = dict(guess.limits)
    guess.limits.update(dict.fromkeys(group, limit))
    if not group or is_accepted():
        return group
    guess.limits.update(earlier)
    halves = [group[: len(group) // 2], group[len(group) // 2 :]] if len(group) > 1 else []
    return [key for half in halves for key in _widen(guess, half, limit, is_accepted)]
