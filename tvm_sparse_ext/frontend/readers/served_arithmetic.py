"""The rewrites of TensorFlow's graph optimiser that change a result.

TensorFlow optimises a graph before it serves it, so `floor(price / 0.1)` multiplies by ten, and
`log(softmax(x))` is finite where the softmax is zero. Each rule here does what TensorFlow 2.22
does by default, under the same conditions. Its other rewrites change nothing, or only the order in
which several run-time values are added or multiplied.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..graph import Graph, Node, Tensor, with_nested

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_PASS_THROUGH = ("Identity", "StopGradient", "PreventGradient", "Snapshot")
#: TensorFlow does not trust the shape of what it is fed, but knows the rank of these results.
_FIX_THE_RANK = ("MatMul", "Reshape", "EnsureShape", "Fill", "ParseExample", "ParseExampleV2")
#: For each operator that may be regrouped: its group's operator, and the inverse of that.
_GROUPS = {
    **dict.fromkeys(("Add", "AddV2", "Sub"), ("AddV2", "Sub")),
    **dict.fromkeys(("Mul", "Div"), ("Mul", "Div")),
}
_POWERS = {2: "Square", 0.5: "Sqrt", -0.5: "Rsqrt", -1: "Reciprocal"}
_OPPOSITES = {"Less": "GreaterEqual", "Greater": "LessEqual", "Max": "Min", "ArgMax": "ArgMin"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
#: The monotonic functions that are NaN somewhere, and whether each increases.
_INCREASES = {"Log": True, "Log1p": True, "Sqrt": True, "Rsqrt": False}


def rewrite_as_served(graph: Graph) -> None:
    """Rewrites the nodes of a TensorFlow graph in place."""
    order = with_nested(tensor.node for tensor in graph.outputs.values())
    optimiser = _Optimiser(order, list(graph.outputs.values()))
    # TensorFlow folds constants first, and again after it has simplified the arithmetic.
    for rules in (_FOLDING_RULES, _ARITHMETIC_RULES, _FOLDING_RULES):
        for node in order:
            for rule in rules:
                rule(optimiser, node)


class _Optimiser:
    """What TensorFlow's optimiser knows about each node, and the edits that the rules make."""

    def __init__(self, order: list[Node], outputs: list[Tensor]) -> None:
        self._constants: set[Node] = set()
        self._ranked: set[Node] = set()
        self._readers = Counter(tensor.node for tensor in outputs)
        for node in order:
            self._note(node)

    def _note(self, node: Node) -> None:
        sources = [tensor.node for tensor in node.inputs]
        self._readers.update(sources)
        self._readers.update(result.node for part in node.subgraphs for result in part.results)
        if node.op == "Const":
            is_constant = not node.is_variable
        else:
            is_constant = (
                bool(sources) and not node.subgraphs and self._constants.issuperset(sources)
            )
        if is_constant and not node.is_variable:
            self._constants.add(node)
        follows = node.op not in ("Placeholder", "Parameter") and self._ranked.issuperset(sources)
        if follows or node.op in _FIX_THE_RANK:
            self._ranked.add(node)

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether TensorFlow computes it ahead of time. A variable, to TensorFlow, may change."""
        return tensor.node in self._constants

    def has_rank(self, tensor: Tensor) -> bool:
        return tensor.node in self._ranked

    def number(self, tensor: Tensor) -> float | None:
        """The value of a scalar literal."""
        node = _path(tensor)[-1]
        array = node.attrs["value"]() if node.op == "Const" and self.is_constant(tensor) else None
        return None if array is None or array.ndim else float(array)

    def producer(self, tensor: Tensor, alone: bool = True) -> Node | None:
        """The node that computes a tensor, unless `alone` and something else reads that too."""
        path = _path(tensor)
        return None if alone and any(self._readers[node] > 1 for node in path) else path[-1]

    def add(self, beside: Node, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """A new node, which has the name and the type of another and runs when that does."""
        attrs["T"] = beside.attrs.get("T")
        node = Node(beside.name, op, list(inputs), attrs, list(beside.controls))
        self._note(node)
        return node[0]

    def replace(self, node: Node, op: str, *inputs: Tensor) -> None:
        """Makes a node compute something else. It still waits for all that it waited for."""
        skipped = (passed for tensor in node.inputs for passed in _path(tensor))
        waits = (control for passed in skipped for control in passed.controls)
        node.controls = list(dict.fromkeys([*node.controls, *waits]))
        self._readers.update(tensor.node for tensor in inputs)
        self._release(node.inputs)
        node.op, node.inputs = op, list(inputs)

    def _release(self, tensors: list[Tensor]) -> None:
        pending = list(tensors)
        while pending:
            node = pending.pop().node
            self._readers[node] -= 1
            if not self._readers[node]:
                pending += node.inputs


def _path(tensor: Tensor) -> list[Node]:
    """The nodes that pass a tensor on, and last the one that computes it."""
    path = [tensor.node]
    while path[-1].op in _PASS_THROUGH and path[-1].inputs and not path[-1].is_variable:
        path.append(path[-1].inputs[0].node)
    return path


def _is(node: Node | None, *ops: str) -> bool:
    """Whether this is one of these operators, on floating-point numbers."""
    return node is not None and node.op in ops and node.attrs.get("T") in _FLOATS


def _divide_by_constant(o: _Optimiser, node: Node) -> None:
    """`x / c` becomes `x * (1 / c)`."""
    if _is(node, "RealDiv", "Div") and not o.is_constant(node[0]):
        x, divisor = node.inputs
        if o.is_constant(divisor):
            o.replace(node, "Mul", x, o.add(node, "Reciprocal", divisor))


def _push_constant_down(o: _Optimiser, node: Node) -> None:
    """`(x * y) * c` becomes `x * (c * y)`, with `y` the constant of the two if one is. So do sums,
    and both with their inverses. 16-bit numbers are left alone."""
    while node.op in _GROUPS and node.attrs.get("T") in ("float32", "float64"):
        combine, inverse = _GROUPS[node.op]
        terms = _terms(node, inverse)
        constants = [term for term in terms if o.is_constant(term[0])]
        if len(constants) != 1:
            return
        [(c, c_inverted)] = constants
        [(operand, inverted)] = (term for term in terms if term not in constants)
        child = o.producer(operand)
        if child is None or _GROUPS.get(child.op) != (combine, inverse):
            return
        leaves = [(leaf, own != inverted) for leaf, own in _terms(child, inverse)]
        (x, x_inverted), (y, y_inverted) = leaves[::-1] if o.is_constant(leaves[0][0]) else leaves
        inner_op = combine if c_inverted == y_inverted else inverse
        inner = o.add(node, inner_op, *((y, c) if c_inverted else (c, y)))
        if x_inverted:
            o.replace(node, inverse, inner, x)
        else:
            o.replace(node, inverse if c_inverted and y_inverted else combine, x, inner)
        node = inner.node


def _terms(node: Node, inverse: str) -> list[tuple[Tensor, bool]]:
    """The two operands, each with whether it is subtracted or divided by."""
    left, right = node.inputs
    return [(left, False), (right, node.op == inverse)]


def _constant_power(o: _Optimiser, node: Node) -> None:
    """`x ** 3` becomes `x * square(x)`, `x ** 0.5` becomes `sqrt(x)`, and so on."""
    if _is(node, "Pow"):
        x, exponent = node.inputs[0], o.number(node.inputs[1])
        if exponent == 3:
            o.replace(node, "Mul", x, o.add(node, "Square", x))
        elif exponent in _POWERS:
            o.replace(node, _POWERS[exponent], x)


def _log_of_one_plus(o: _Optimiser, node: Node) -> None:
    """`log(1 + x)` becomes `log1p(x)`."""
    total = o.producer(node.inputs[0], alone=False) if _is(node, "Log") else None
    if total is not None and _is(total, "Add", "AddV2"):
        for x, one in (total.inputs, total.inputs[::-1]):
            if o.has_rank(x) and o.number(one) == 1:
                o.replace(node, "Log1p", x)
                return


def _exp_minus_one(o: _Optimiser, node: Node) -> None:
    """`exp(x) - 1` becomes `expm1(x)`."""
    power = o.producer(node.inputs[0], alone=False) if _is(node, "Sub") else None
    if power is not None and _is(power, "Exp"):
        if o.has_rank(power[0]) and o.number(node.inputs[1]) == 1:
            o.replace(node, "Expm1", *power.inputs)


def _log_of_softmax(o: _Optimiser, node: Node) -> None:
    """`log(softmax(x))` becomes `log_softmax(x)`."""
    softmax = o.producer(node.inputs[0]) if _is(node, "Log") else None
    if softmax is not None and _is(softmax, "Softmax"):
        o.replace(node, "LogSoftmax", *softmax.inputs)


def _negated_comparison(o: _Optimiser, node: Node) -> None:
    """`not x < y` becomes `x >= y`, which is false for NaN."""
    test = o.producer(node.inputs[0]) if node.op == "LogicalNot" else None
    if test is not None and _is(test, *_ORDERINGS):
        o.replace(node, _OPPOSITES[test.op], *test.inputs)


def _extreme_of_monotonic(o: _Optimiser, node: Node) -> None:
    """`max(log(x))` becomes `log(max(x))`, which overlooks negative numbers."""
    function = o.producer(node.inputs[0]) if _is(node, "Max", "Min", "ArgMax", "ArgMin") else None
    if function is None or not _is(function, *_INCREASES):
        return
    op = node.op if _INCREASES[function.op] else _OPPOSITES[node.op]
    operands = *function.inputs, node.inputs[1]
    if op.startswith("Arg"):
        o.replace(node, op, *operands)
    else:
        extreme = o.add(node, op, *operands, keep_dims=node.attrs["keep_dims"])
        o.replace(node, function.op, extreme)
        node.stated = node.stated - {"keep_dims"}


_Rule = Callable[[_Optimiser, Node], None]
_FOLDING_RULES: list[_Rule] = [_divide_by_constant, _push_constant_down]
_ARITHMETIC_RULES: list[_Rule] = [
    _constant_power,
    _log_of_one_plus,
    _exp_minus_one,
    _log_of_softmax,
    _negated_comparison,
    _extreme_of_monotonic,
]
