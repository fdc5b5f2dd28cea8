"""Ends a dataflow block wherever later bindings rely on their order.

FuseOps moves bindings up as far as their operands allow. It overlooks that a binding may need a
symbol that another names, or be safe only after a check, but it never leaves a block.
"""

import itertools
from collections.abc import Callable

from tvm import relax

from ..ir.bindings import bound_value, map_operands, variables_in, with_blocks
from ..ir.scalars import Expr, symbols_in
from .checks import CHECK_SIZES


def split_blocks(function: relax.Function) -> relax.Function:
    named = set(symbols_in([parameter.ty for parameter in function.params]))

    def is_barrier(binding: relax.Binding) -> bool:
        is_cast = isinstance(binding, relax.MatchCast)
        fresh = set(symbols_in([binding.ty])) - named if is_cast else set()
        named.update(fresh)
        return bool(fresh) or CHECK_SIZES.matches(binding.value)

    return _regroup(function, is_barrier)


def join_blocks(function: relax.Function) -> relax.Function:
    """Makes neighbouring dataflow blocks one, for passes that keep the order themselves."""
    return _regroup(function, lambda _: False)


def _block_kind(binding: relax.Binding) -> type:
    value = binding.value
    if isinstance(value, relax.If | relax.Function) or relax.analysis.contains_impure_call(value):
        return relax.BindingBlock
    return relax.DataflowBlock


def _regroup(
    function: relax.Function, ends_block: Callable[[relax.Binding], bool]
) -> relax.Function:
    """Cuts the bindings into blocks anew. Every pure one but an `If` goes into a dataflow block."""
    groups: list[tuple[type, list[relax.Binding]]] = []
    every = (binding for block in function.body.blocks for binding in block.bindings)
    for kind, run in itertools.groupby(every, _block_kind):
        groups.append((kind, []))
        for binding in run:
            groups[-1][1].append(binding)
            if ends_block(binding) and kind is relax.DataflowBlock:
                groups.append((kind, []))
    home = {b.var: place for place, (_, bindings) in enumerate(groups) for b in bindings}
    # Variables that only a branch or a closure reads cannot be renamed, so they stay as they are.
    fixed = set(variables_in(function.body.body))
    shared: set[Expr] = set()
    for place, (kind, bindings) in enumerate(groups):
        for binding in bindings:
            read = variables_in(binding.value)
            shared.update(x for x in read if home.get(x) != place)
            if isinstance(binding.value, relax.If | relax.Function):
                fixed.update(read)
            if kind is not relax.DataflowBlock:
                fixed.add(binding.var)
    renamed: dict[Expr, Expr] = {}
    for variable in home.keys() - fixed:
        wanted = relax.Var if variable in shared else relax.DataflowVar
        if type(variable) is not wanted:
            renamed[variable] = wanted(variable.name, variable.ty)

    def rename(binding: relax.Binding) -> relax.Binding:
        if not renamed.keys().isdisjoint(variables_in(binding.value)):
            binding = map_operands(binding, lambda x: renamed.get(x, x))
        return bound_value(binding, renamed.get(binding.var, binding.var), binding.value)

    return with_blocks(
        function, [kind(list(map(rename, bindings))) for kind, bindings in groups if bindings]
    )
