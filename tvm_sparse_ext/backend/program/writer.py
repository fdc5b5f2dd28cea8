"""Follows the bindings of a Relax function, and writes the steps that the VM would have taken."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ...ir.bindings import callee_name, variables_in
from ...ir.relax_workarounds import COPY, GET_ITEM
from ...ir.scalars import (
    Dim,
    Expr,
    any_of,
    as_expr,
    as_index,
    dtype_of,
    is_float,
    plain,
    product,
    select,
    static,
    substitute,
    symbols_in,
)
from ...ir.targets import is_wasm, target_architecture
from ...ir.values import attributes_of, is_constant, known_shape, shape_of
from ...kernels.language.float_mode import flushing
from ...kernels.language.memory import byte_count
from ...op.checks import AFTER
from ...op.indexing import FROM_SCALARS
from ...op.loops import LOOP, ROW, WRITE_ROWS
from ...op.rows import MAP_ROWS
from ...runtime.signature import TensorSpec
from ..code import Function, module_of
from .blocks import BlockSteps, call_in_blocks, kernel_results
from .frame import FRAME, WEIGHTS, Shape, Tensor
from .gpu_steps import GpuSteps
from .kernels import Kernel, NeedsTheVm
from .moves import Moves
from .size_inputs import read_size_inputs, size_inputs
from .steps import Steps

WEIGHT = "tse.weight"
"""A packed function that only a program knows: it gives the weight of a number."""

_KERNEL = "relax.call_tir"

Scope = dict[Expr, Any]
"""What a Relax variable or symbol stands for: a `Tensor`, a `Shape`, a list, or a scalar."""


@dataclass(frozen=True)
class Program:
    """A function `int32 <name>(frame, weights)`; see `abi.Description` for the convention."""

    name: str
    functions: list[Function]
    kernels: list[Kernel]
    #: The weights after those that the function reads by `WEIGHT`.
    constants: list[Expr]
    frame_words: int
    slot_count: int
    result_slots: list[int]
    #: Where the words of each tensor parameter and of each result start in the frame.
    input_places: list[int]
    output_places: list[int]

    @functools.cached_property
    def module(self) -> tvm.IRModule:
        """The program's functions as TIR, without the kernels."""
        return module_of(self.functions)


def write_program(
    mod: tvm.IRModule,
    function_name: str,
    target: Target,
    memory_limit: int,
    specs: Mapping[str, TensorSpec] | None = None,
    weight_count: int = 0,
) -> Program:
    """Lowers a function whose operators have all become kernels.

    `specs` say how errors name its parameters. The first `weight_count` weights are those that
    it reads by `WEIGHT`. Raises `NeedsTheVm`.
    """
    name = f"tse.{function_name}"
    shared = _Shared(mod, weight_count, target_architecture(target))
    writer = _Writer(shared, (GpuSteps if "gpu" in target.keys else Steps)(name, memory_limit))
    writer.steps.is_serial = is_wasm(target)
    function, steps = mod[function_name], writer.steps
    with steps.sequence():
        scope: Scope = {}
        input_places = writer.take_inputs(list(function.params), specs or {}, scope)
        if isinstance(steps, GpuSteps):
            with target:
                writer.read_sizes(function, scope)
        result = writer.follow(function.body, scope, is_result=True)
        output_places = list(map(writer.give_output, _leaves(result)))
    body = flushing(steps.c.finish(), shared.architecture)
    return Program(
        name,
        [Function(name, [FRAME, WEIGHTS], body, steps.c), *steps.functions.values()],
        list({kernel.symbol: kernel for kernel in shared.kernels.values()}.values()),
        list(shared.constants),
        steps.frame.word_count,
        steps.memory.slot_count,
        steps.memory.result_slots,
        input_places,
        output_places,
    )


def _leaves(value: Any) -> list[Tensor]:
    if type(value) is list:
        return [leaf for member in value for leaf in _leaves(member)]
    if not isinstance(value, Tensor):
        raise NeedsTheVm("a result is not a tensor")
    return [value]


def _result_variables(bindings: Sequence[relax.Binding], result: Expr) -> set[Expr]:
    """The variables whose memory may be that of the result."""
    found = set(variables_in(result))
    for binding in reversed(bindings):
        value = binding.value
        makers = (LOOP, WRITE_ROWS, MAP_ROWS, FROM_SCALARS)
        is_own = callee_name(value) == _KERNEL or any(own.matches(value) for own in makers)
        if binding.var in found and not is_own:
            found.update(variables_in(value.args[0] if AFTER.matches(value) else value))
    return found


@dataclass
class _Shared:
    """What the functions of one program have in common."""

    mod: tvm.IRModule
    weight_count: int
    architecture: str
    #: The kernels by their source, and by whether they are serial.
    kernels: dict[tuple[Expr, bool], Kernel] = dataclasses.field(default_factory=dict)
    #: The number that each constant has as a weight.
    constants: dict[Expr, int] = dataclasses.field(default_factory=dict)


class _Writer:
    def __init__(self, shared: _Shared, steps: Steps) -> None:
        self.steps, self._moves = steps, Moves(steps)
        self._shared, self._mod = shared, shared.mod
        self._calling: list[Expr] = []
        #: Where the results of some kernels must go.
        self._destinations: dict[Expr, Tensor] = {}

    def take_inputs(
        self, parameters: Sequence[Expr], specs: Mapping[str, TensorSpec], scope: Scope
    ) -> list[int]:
        places = []
        for x in parameters:
            if not isinstance(x.ty, relax.TensorType) or x.ty.ndim < 0 or x.ty.dtype is None:
                raise NeedsTheVm(f"the parameter {x.name} is not a tensor of known rank and type")
            places.append(self.steps.frame.word_count)
            scope[x] = self._blank(x.ty)
        for x, place in zip(parameters, places, strict=True):
            shape = shape_of(x)
            spec = specs.get(x.name) or TensorSpec(x.name, dtype_of(x), tuple(map(static, shape)))
            self.steps.require_shape(scope[x], place, shape, f"input {spec.name!r} must be {spec}")
            pairs = zip(scope[x].sizes, shape, strict=True)
            sizes = [size if isinstance(size, int) else word for word, size in pairs]
            scope[x] = dataclasses.replace(scope[x], sizes=sizes)
            self.steps.count_step()
        self._match_all(parameters, scope)
        return places

    def read_sizes(self, function: relax.Function, scope: Scope) -> None:
        """Reads the inputs that hold sizes all at once, since they may lie on a GPU."""
        if not (inputs := size_inputs(function)):
            return
        # Indices and ids may have a row for each entry, so the batch size is that of floats.
        matrices = (scope[x] for x in function.params if x.ty.ndim > 1 and is_float(dtype_of(x)))
        batch = next((x.sizes[0] for x in matrices if static(x.sizes[0]) is None), -1)
        kernel, tensors = read_size_inputs(self.steps, [scope[x] for x in inputs], batch)
        self._shared.kernels[kernel.function, False] = kernel
        scope.update(zip(inputs, tensors, strict=True))

    def give_output(self, tensor: Tensor) -> int:
        place = self.steps.frame.word_count
        for value in (tensor.address, *tensor.sizes):
            self.steps.kept(self.steps.load(value))
        self.steps.count_step()
        return place

    def follow(
        self, body: relax.SeqExpr, scope: Scope, is_result: bool, given: Sequence[Expr] = ()
    ) -> Any:
        """Gives the body's value, whose memory the caller must `let_go`. It takes over the holds
        of the `given` variables, and lets go of each after its last use."""
        bindings, memory = [b for block in body.blocks for b in block.bindings], self.steps.memory
        last_use = dict.fromkeys(given, -1) | {b.var: place for place, b in enumerate(bindings)}
        for place, value in enumerate([*(binding.value for binding in bindings), body.body]):
            last_use.update((x, place) for x in variables_in(value) if x in last_use)
        ending: dict[int, list[Expr]] = {}
        for variable, place in last_use.items():
            ending.setdefault(place, []).append(variable)
        results = _result_variables(bindings, body.body) if is_result else set()
        memory.let_go([scope[variable] for variable in ending.get(-1, ())])
        for place, binding in enumerate(bindings):
            dying = [x for x in ending.get(place, ()) if not x.same_as(binding.var)]
            value = self._evaluate(binding, scope, binding.var in results, dying)
            is_cast = isinstance(binding, relax.MatchCast)
            scope[binding.var] = self._match(value, binding.ty, scope) if is_cast else value
            if last_use[binding.var] == place:
                memory.let_go(value)
            if callee_name(binding.value) == _KERNEL or is_cast or MAP_ROWS.matches(binding.value):
                self.steps.count_step()
        result = self._operand(body.body, scope)
        memory.hold(result)
        for variable in ending.get(len(bindings), ()):
            memory.let_go(scope[variable])
        return result

    def _evaluate(
        self, binding: relax.Binding, scope: Scope, is_result: bool, dying: list[Expr]
    ) -> Any:
        """Gives the value and holds its memory. It lets go of the `dying` variables, whose last
        use this is: early, where that lets their memory be written in place."""
        memory, ended = self.steps.memory, [scope[variable] for variable in dying]
        value = binding.value
        if isinstance(value, relax.If):
            return self._branch(value, scope, is_result, dying)
        is_call = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.GlobalVar)
        if is_call or LOOP.matches(value) or WRITE_ROWS.matches(value):
            passed = list(value.args)[1:] if LOOP.matches(value) else value.args
            operands = [self._operand(x, scope) for x in passed]
            memory.hold(operands)
            memory.let_go(ended)
            if is_call:
                return self._inline(value.op, operands, is_result)
            if LOOP.matches(value):
                return self._loop(value.args[0], operands[0], operands[1:])
            data, rows, begin, *part = operands
            return self._moves.write_rows(data, rows, begin, part)
        if callee_name(value) == _KERNEL:
            made = self._call_kernel(value, scope, is_result, self._destinations.get(binding.var))
        elif FROM_SCALARS.matches(value) and isinstance(self.steps, GpuSteps):
            [tensor] = self._results(value, scope, is_result)
            made = self.steps.fill(tensor, self._operand(value.args[0], scope))
        elif MAP_ROWS.matches(value):
            made = self._map_rows(value, scope, is_result)
        elif isinstance(value, relax.Call) and not tvm.ir.is_prim_expr(value):
            made = self._builtin(value, scope)
        else:
            made = self._operand(value, scope)
        memory.hold(made)
        memory.let_go(ended)
        return made

    def _size(self, size: Dim, scope: Scope) -> Dim:
        if static(size) is not None:
            return plain(size) if dtype_of(as_expr(size)) == "int64" else size
        if size in scope:
            return scope[size]
        if missing := [name for name in symbols_in([size]) if name not in scope]:
            raise NeedsTheVm(f"nothing defines the size {missing[0]}")
        return plain(substitute(size, {name: as_expr(scope[name]) for name in symbols_in([size])}))

    def _weight(self, number: int, like: Expr) -> Tensor:
        return Tensor(
            self.steps.frame.word_at(WEIGHTS + 8 * number), shape_of(like), dtype_of(like)
        )

    def _operand(self, x: Expr, scope: Scope) -> Any:
        if is_constant(x):
            numbers = self._shared.constants
            return self._weight(numbers.setdefault(x, self._shared.weight_count + len(numbers)), x)
        if tvm.ir.is_prim_expr(x):
            return self._size(x, scope)
        if isinstance(x, relax.ShapeExpr):
            return Shape(self._size(size, scope) for size in x.values)
        if isinstance(x, relax.Tuple):
            return [self._operand(member, scope) for member in x.fields]
        if isinstance(x, relax.TupleGetItem):
            return self._operand(x.tuple_value, scope)[x.index]
        if x not in scope:
            raise NeedsTheVm(f"it uses a {type(x).__name__}")
        return scope[x]

    def _builtin(self, call: relax.Call, scope: Scope) -> Any:
        name, operands, steps = callee_name(call), list(call.args), self.steps
        if name == "relax.call_pure_packed":
            name = str(getattr(operands.pop(0), "global_symbol", ""))
        if name == WEIGHT and int(operands[0]) in range(self._shared.weight_count):
            return self._weight(int(operands[0]), call)
        known = (COPY, GET_ITEM, "relax.reshape", "relax.tensor_to_shape", "relax.shape_of")
        if name not in known and not AFTER.matches(call) and not ROW.matches(call):
            raise NeedsTheVm(f"it calls {name or 'a closure'}")
        source = self._operand(operands[0], scope)
        if name == GET_ITEM:  # `after`, as stock LegalizeOps leaves it
            if type(source) is not list or static(operands[1]) is None:
                raise NeedsTheVm("it picks from a tuple at run time")
            return source[int(operands[1])]
        if ROW.matches(call):
            sizes = [1, *source.sizes[1:]]
            offset = self._size(operands[1], scope) * byte_count(sizes, source.dtype)
            return Tensor(source.address + offset, sizes, source.dtype, source.slots)
        if name == "relax.shape_of":
            return Shape(source.sizes)
        if name == "relax.tensor_to_shape":
            return Shape(steps.kept(as_index(x)) for x in steps.elements(source, call.ty.ndim))
        if name == "relax.reshape":
            sizes = self._operand(operands[1], scope)
            steps.require_equal(product(source.sizes), product(sizes))
            return dataclasses.replace(source, sizes=list(sizes))
        return source

    def _results(self, call: relax.Call, scope: Scope, is_result: bool) -> list[Tensor]:
        return [
            self.steps.allocate(self._shape(ty, scope), str(ty.dtype.dtype), is_result)
            for ty in (call.ty.fields if isinstance(call.ty, tvm.ir.TupleType) else [call.ty])
        ]

    def _shape(self, ty: Any, scope: Scope) -> list[Dim]:
        return [self._size(size, scope) for size in known_shape(ty) or ()]

    def _call_kernel(
        self, call: relax.Call, scope: Scope, is_result: bool, destination: Tensor | None
    ) -> Any:
        name, is_tuple = call.args[0], isinstance(call.ty, tvm.ir.TupleType)
        if (key := (self._mod[name], self.steps.is_serial)) not in self._shared.kernels:
            self._shared.kernels[key] = Kernel(name.name_hint, *key)
        kernel = self._shared.kernels[key]
        operands = [self._operand(x, scope) for x in call.args[1].fields]
        operands = [x if isinstance(x, Tensor) else as_expr(x) for x in operands]
        if destination is None:
            results = self._results(call, scope, is_result)
        else:
            results = [dataclasses.replace(destination, sizes=self._shape(call.ty, scope))]
        arguments = kernel.in_order([*operands, *results])
        kinds = [
            (x.dtype, len(x.sizes)) if isinstance(x, Tensor) else (dtype_of(x), None)
            for x in arguments
            if not isinstance(x, list)
        ]
        if not kernel.accepts(kinds):
            raise NeedsTheVm(f"the operands of {name.name_hint} are not its parameters")
        self.steps.call(kernel, arguments)
        return results if is_tuple else results[0]

    def _map_rows(self, call: relax.Call, scope: Scope, is_result: bool) -> Any:
        steps, row_sizes = self.steps, attributes_of(call)["row_sizes"]
        costs, shapes, sizes, *tensors = (self._operand(x, scope) for x in call.args[1:])
        results = self._results(call, scope, is_result)
        passed = [*sizes, *(x.address for x in [*tensors, *results])]
        inner = BlockSteps(
            f"{steps.name}.rows{len(steps.functions)}", steps.memory_limit, len(passed)
        )
        block = _Writer(self._shared, inner)._write_block(call)
        # Without anything to write, the rows may be far too many to count through.
        has_output = any_of(*(as_expr(product(shape)) > 0 for shape in shapes))
        costs = [sizes[row_sizes[0]], *(select(has_output, cost, 0) for cost in costs)]
        call_in_blocks(steps, inner, block, passed, costs, self._shared.architecture)
        return results if isinstance(call.ty, tvm.ir.TupleType) else results[0]

    def _write_block(self, call: relax.Call) -> str:
        """Writes the function of a `map_rows` for one block, and gives the name of that."""
        steps, function = self.steps, self._mod[call.args[0]]
        assert isinstance(steps, BlockSteps)
        sizes, operands, outputs = steps.enter(function, attributes_of(call)["row_sizes"])
        sources = kernel_results(function.body)
        self._destinations = dict(zip(reversed(sources), reversed(outputs), strict=True))
        with steps.sequence():
            results = self._inline(call.args[0], [sizes, *operands], False)
            for result, output, source in zip(results, outputs, sources, strict=True):
                if source is None or self._destinations[source] is not output:
                    steps.copy(result, output)
        return steps.finish()

    def _name_sizes(self, value: Any, ty: Any, scope: Scope) -> None:
        """Gives the new symbols of a type their values."""
        if isinstance(ty, tvm.ir.TupleType):
            for member, member_ty in zip(value, ty.fields, strict=True):
                self._name_sizes(member, member_ty, scope)
        elif isinstance(ty, relax.TensorType | relax.ShapeType):
            sizes = value.sizes if isinstance(value, Tensor) else value
            is_alike = ty.ndim in (-1, len(sizes))
            if isinstance(ty, relax.TensorType):
                is_alike &= ty.dtype is None or str(ty.dtype.dtype) == value.dtype
            if not is_alike:
                raise NeedsTheVm("a cast to another rank or dtype always fails")
            for name, size in zip(known_shape(ty) or (), sizes, strict=False):
                if tvm.ir.is_prim_var(name) and name not in scope:
                    # As a word of its own, or each size would expand into all those before it.
                    is_simple = isinstance(size, int) or tvm.ir.is_prim_var(size)
                    scope[name] = size if is_simple else self.steps.kept(self.steps.load(size))

    def _match(self, value: Any, ty: Any, scope: Scope) -> Any:
        """Does what `match_cast` does, and gives the value with the sizes of the type."""
        self._name_sizes(value, ty, scope)
        if isinstance(ty, tvm.ir.TupleType):
            return [self._match(*pair, scope) for pair in zip(value, ty.fields, strict=True)]
        names = known_shape(ty) if isinstance(ty, relax.TensorType | relax.ShapeType) else None
        if names is None:
            return value
        sizes = [self._size(name, scope) for name in names]
        for pair in zip(value.sizes if isinstance(value, Tensor) else value, sizes, strict=True):
            self.steps.require_equal(*pair)
        if isinstance(value, Tensor):
            return dataclasses.replace(value, sizes=sizes)
        return Shape(sizes)

    def _match_all(self, parameters: Sequence[Expr], scope: Scope) -> None:
        for x in parameters:  # first, since a size may be made of symbols that a later one names
            self._name_sizes(scope[x], x.ty, scope)
        for x in parameters:
            scope[x] = self._match(scope[x], x.ty, scope)

    def _inline(self, name: Expr, arguments: list[Any], is_result: bool) -> Any:
        """Follows the body of a called function, and takes over the holds of the arguments."""
        function = self._mod[name]
        if not isinstance(function, relax.Function) or name in self._calling:
            raise NeedsTheVm(f"it calls {name.name_hint} directly or recursively")
        scope: Scope = dict(zip(function.params, arguments, strict=True))
        self._match_all(function.params, scope)
        self._calling.append(name)
        result = self.follow(function.body, scope, is_result, list(function.params))
        self._calling.pop()
        return result

    def _blank(self, ty: Any) -> Any:
        """A value of this type, all in new words."""
        frame = self.steps.frame
        if isinstance(ty, tvm.ir.TupleType):
            return list(map(self._blank, ty.fields))
        if not isinstance(ty, relax.TensorType | relax.ShapeType) or ty.ndim < 0:
            raise NeedsTheVm("a branch gives a value of unknown rank")
        if isinstance(ty, relax.ShapeType):
            return Shape(frame.new_word() for _ in range(ty.ndim))
        if ty.dtype is None:
            raise NeedsTheVm("a branch gives a tensor of unknown type")
        address = frame.new_word()
        return Tensor(address, [frame.new_word() for _ in range(ty.ndim)], str(ty.dtype.dtype))

    def _assign(self, target: Any, source: Any) -> Any:
        """Stores a value in a blank, and gives that with the value's slots added."""
        if isinstance(target, Tensor):
            self._assign([target.address, *target.sizes], [source.address, *source.sizes])
            return dataclasses.replace(target, slots=target.slots | source.slots)
        if isinstance(target, list):
            return type(target)(self._assign(*pair) for pair in zip(target, source, strict=True))
        self.steps.frame.store(self.steps.c, target, self.steps.load(source))
        return target

    def _truth(self, test: Any) -> Expr:
        if not isinstance(test, Tensor):
            return self.steps.load(test)
        return self.steps.elements(test, 1)[0]

    def _branch(self, branch: relax.If, scope: Scope, is_result: bool, dying: list[Expr]) -> Any:
        steps, result = self.steps, self._blank(branch.ty)
        test = self._truth(self._operand(branch.cond, scope))
        for is_else, body in enumerate((branch.true_branch, branch.false_branch)):
            with steps.c.else_() if is_else else steps.c.if_(test):
                with steps.sequence(), steps.memory.alternative():
                    result = self._assign(result, self.follow(body, dict(scope), is_result, dying))
        steps.memory.hold(result)
        steps.memory.let_go([scope[variable] for variable in dying])
        return self._match(result, branch.ty, scope)

    def _loop(self, step: Expr, goes_on: Tensor, operands: list[Any]) -> list[Any]:
        """Writes a loop, in which each variable has a slot of its own and words for its sizes."""
        steps, memory = self.steps, self.steps.memory
        first = len(operands) + 1 - len(step.ty.ret.fields)
        fixed, initial = operands[:first], [goes_on, *operands[first:]]
        state = [
            steps.in_slot(memory.new_slot(), [steps.frame.new_word() for _ in x.sizes], x.dtype)
            for x in initial
        ]
        rounds, test = steps.kept(as_expr(0)), steps.kept(self._truth(goes_on))
        self._carry(initial, state)
        with steps.c.repeat(lambda: steps.load(test)), steps.sequence():
            memory.hold(fixed)
            memory.let_go(state[0])
            values = self._inline(step, [*fixed, *state[1:], Shape([rounds])], False)
            steps.frame.store(steps.c, test, self._truth(values[0]))
            self._carry(values, state)
            steps.frame.store(steps.c, rounds, steps.load(rounds) + 1)
        memory.let_go(fixed)
        return [*state, Shape([rounds])]

    def _carry(self, values: list[Tensor], state: list[Tensor]) -> None:
        """Moves values into a loop's variables: all at once, since they may lie in each other's
        slots and have each other's sizes."""
        steps, memory = self.steps, self.steps.memory
        sizes = [[steps.c.let(steps.load(size)) for size in x.sizes] for x in values]
        staged = [self._moves.move(value, memory.new_slot()) for value in values]
        for value, variable, own in zip(staged, state, sizes, strict=True):
            self._moves.swap(*value.slots, *variable.slots)
            for word, size in zip(variable.sizes, own, strict=True):
                steps.frame.store(steps.c, word, size)
        memory.let_go(staged)
        memory.hold(state)
