"""Applies the assignments that TensorFlow makes when it loads a SavedModel, without running any."""

from collections import defaultdict
from typing import Any

from ..graph import Node, in_order, origin, with_nested
from .graph_def import GraphReader
from .protobuf import op_definition

_ASSIGNMENTS = ("Assign", "AssignVariableOp")
_PASS_ON = ("Identity", "RefIdentity", "Switch", "RefSwitch", "Enter", "RefEnter")
_READ_A_HANDLE = (
    *_PASS_ON,
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("VarIsInitializedOp", "IsVariableInitialized", "DisableCopyOnRead"),
)


def init_nodes(meta_graph: Any) -> list[str]:
    """What TensorFlow's loader runs after restoring the variables: the first of three forms."""
    if "__saved_model_init_op" in meta_graph.signature_def:
        return [x.name for x in meta_graph.signature_def["__saved_model_init_op"].outputs.values()]
    for key in ("saved_model_main_op", "legacy_init_op"):
        if key in meta_graph.collection_def:
            return list(meta_graph.collection_def[key].node_list.value)
    return []


def apply_assignments(reader: GraphReader, roots: list[str], skipped: set[Node]) -> None:
    """Makes each variable that the init op assigns stand for its new value.

    One that it changes in any other way, or whose value would depend on the order of the steps,
    gets an operator that has no converter. It is thus refused if the model reads it. Assignments
    from the `skipped` nodes are left alone.
    """
    changes: dict[Node, list[Node]] = defaultdict(list)
    for step in in_order(map(reader.node, roots)):
        for position, tensor in enumerate(step.inputs):
            source = tensor.node
            while source.op in _PASS_ON and source.inputs:
                source = source.inputs[0].node
            if source.is_variable and _may_change(step, position, source):
                changes[source].append(step)
    verdicts = {}
    for variable, (step, *others) in changes.items():
        is_plain = step.op in _ASSIGNMENTS and origin(step.inputs[0]).node is variable
        if is_plain and origin(step.inputs[1]).node in skipped:
            continue
        before = in_order([step.inputs[1].node]) if is_plain else []
        applies = is_plain and not (others or changes.keys() & set(before))
        verdicts[variable] = step, applies
    for variable, (step, applies) in verdicts.items():
        if applies:
            variable.op, variable.inputs, variable.attrs = "Identity", step.inputs[1:], {}
        else:
            variable.op = "Variable"
            variable.attrs = {"reason": f"that the init op changes with {step.op}"}
            if step.op in _ASSIGNMENTS:
                variable.attrs["reason"] += ", in a way that depends on the order of its steps"
        variable.stated = frozenset()


def _may_change(step: Node, position: int, variable: Node) -> bool:
    if step.op in _READ_A_HANDLE:
        return False
    if step.subgraphs:
        places = (x.parameters[position - len(step.inputs)] for x in step.subgraphs)
        inner = with_nested(root for x in step.subgraphs for root in x.roots)
        handles = set(places)
        return any(
            origin(tensor).node in handles and _may_change(reader, place, variable)
            for reader in inner
            for place, tensor in enumerate(reader.inputs)
        )
    if variable.attrs["is_resource"]:
        return True
    definition = op_definition(step.op)
    arguments = definition.input_arg if definition else []
    return position < len(arguments) and arguments[position].is_ref
