"""Vector registers for numba: a `Lanes` value holds one float for each row of a tile.

Kernels written on it read like scalar code, and keep a node's terms in registers, which numba's loop
vectoriser cannot. LLVM maps the vectors to whatever instructions the processor has.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

#: Rows and columns of the squares that `transpose_block` moves.
BLOCK = 8
#: An intrinsic's signature, and the function that emits its instructions.
Lowering = tuple[Signature, Callable[..., ir.Value]]
_FLUSH_TO_ZERO = 1 << 15  # in x86's register MXCSR


class Lanes(types.Type):
    def __init__(self, dtype: types.Float, count: int) -> None:
        self.dtype, self.count = dtype, count
        self.fraction_bits, self.bias = (23, 127) if dtype.bitwidth == 32 else (52, 1023)
        super().__init__(f"Lanes({dtype}, {count})")

    @property
    def floats(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType(), self.count)

    @property
    def integers(self) -> ir.VectorType:
        return ir.VectorType(ir.IntType(self.dtype.bitwidth), self.count)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.floats)


def _constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * vector.count)


def _shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, picks: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(cgutils.int32_t, len(picks)), picks))


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, cgutils.int32_t(0))
    return _shuffle(builder, single, single, [0] * count)


def _lanewise(function: Any, arity: int, emit: Callable[..., Any]) -> None:
    """Define `function` on lanes as `emit(builder, lanes, *vectors)`. Scalar arguments are broadcast."""

    def result(*kinds: types.Type) -> Lanes | None:
        return next((kind for kind in kinds if isinstance(kind, Lanes)), None)

    typers = {1: lambda a: result(a), 2: lambda a, b: result(a, b), 4: lambda a, b, c, d: result(a, b, c, d)}
    type_callable(function)(lambda context: typers[arity])

    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        lanes = signature.return_type
        vectors = [
            value
            if kind == lanes
            else _broadcast(builder, context.cast(builder, value, kind, lanes.dtype), lanes.count)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, lanes, *vectors)

    for position in range(arity):
        kinds = [types.Number] * position + [Lanes] + [types.Any] * (arity - position - 1)
        lower_builtin(function, *kinds)(lower)


def _primitive(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A new function for kernels, which takes the arguments of `emit` after the first two."""
    _lanewise(emit, emit.__code__.co_argcount - 2, emit)
    return emit


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, lanes, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


_lanewise(operator.add, 2, _arithmetic("fadd"))
_lanewise(operator.iadd, 2, _arithmetic("fadd"))
_lanewise(operator.sub, 2, _arithmetic("fsub"))
_lanewise(operator.mul, 2, _arithmetic("fmul"))
_lanewise(operator.truediv, 2, _arithmetic("fdiv"))


@_primitive
def if_less(
    builder: ir.IRBuilder, lanes: Lanes, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value
) -> ir.Value:
    """`then if a < b else otherwise`; NaN is never less."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_primitive
def at_least(builder: ir.IRBuilder, lanes: Lanes, a: ir.Value, floor: ir.Value) -> ir.Value:
    """The maximum, and `floor` where `a` is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, floor), a, floor)


@_primitive
def round_down(builder: ir.IRBuilder, lanes: Lanes, a: ir.Value) -> ir.Value:
    name = f"llvm.floor.v{lanes.count}f{lanes.dtype.bitwidth}"
    floor = cgutils.get_or_insert_function(builder.module, ir.FunctionType(a.type, [a.type]), name)
    return builder.call(floor, [a])


@_primitive
def power_of_two(builder: ir.IRBuilder, lanes: Lanes, exponent: ir.Value) -> ir.Value:
    """`2 ** exponent` for whole exponents up to 0. Underflow, `-inf` and NaN give 0."""
    exponent = at_least(builder, lanes, exponent, _constant(lanes.floats, -lanes.bias))
    # The sum holds the biased exponent in its lowest bits.
    shifted = builder.fadd(exponent, _constant(lanes.floats, 2**lanes.fraction_bits + lanes.bias))
    bits = builder.bitcast(shifted, lanes.integers)
    return builder.bitcast(builder.shl(bits, _constant(lanes.integers, lanes.fraction_bits)), lanes.floats)


@_primitive
def exponent_of(builder: ir.IRBuilder, lanes: Lanes, positive: ir.Value) -> ir.Value:
    bits = builder.bitcast(positive, lanes.integers)
    biased = builder.lshr(bits, _constant(lanes.integers, lanes.fraction_bits))
    return builder.sitofp(builder.sub(biased, _constant(lanes.integers, lanes.bias)), lanes.floats)


@_primitive
def mantissa_of(builder: ir.IRBuilder, lanes: Lanes, positive: ir.Value) -> ir.Value:
    bits = builder.bitcast(positive, lanes.integers)
    fraction = builder.and_(bits, _constant(lanes.integers, 2**lanes.fraction_bits - 1))
    unit = _constant(lanes.integers, lanes.bias << lanes.fraction_bits)
    return builder.bitcast(builder.or_(fraction, unit), lanes.floats)


def _polynomial(builder: ir.IRBuilder, x: ir.Value, coefficients: list[float]) -> ir.Value:
    total = _constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        scaled = builder.fmul(total, x, flags=["contract"])
        total = builder.fadd(scaled, _constant(x.type, coefficient), flags=["contract"])
    return total


@_primitive
def small_exp(builder: ir.IRBuilder, lanes: Lanes, a: ir.Value) -> ir.Value:
    """`exp(a)` to full precision for `a` in `[0, ln 2]`, by its Taylor series."""
    terms = 10 if lanes.dtype.bitwidth == 32 else 17
    return _polynomial(builder, a, [1 / math.factorial(power) for power in range(terms)])


@_primitive
def small_log(builder: ir.IRBuilder, lanes: Lanes, a: ir.Value) -> ir.Value:
    """`log(a)` to full precision for `a` in `[1, 2]`, as `2 atanh((a - 1) / (a + 1))`."""
    one = _constant(lanes.floats, 1)
    ratio = builder.fdiv(builder.fsub(a, one), builder.fadd(a, one))
    coefficients = [2 / (2 * power + 1) for power in range(8 if lanes.dtype.bitwidth == 32 else 17)]
    return builder.fmul(ratio, _polynomial(builder, builder.fmul(ratio, ratio), coefficients))


def _across(combine: Callable[..., ir.Value]) -> Callable[..., Any]:
    """A function for kernels that folds a vector's lanes into one scalar."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        vector, lanes = values[0], signature.args[0]
        while half := vector.type.count // 2:
            halves = [_shuffle(builder, vector, vector, [*range(start, start + half)]) for start in (0, half)]
            vector = combine(builder, lanes, *halves)
        return builder.extract_element(vector, cgutils.int32_t(0))

    return intrinsic(lambda typing, a: (a.dtype(a), emit))


sum_of, largest_of = _across(_arithmetic("fadd")), _across(at_least)


@intrinsic
def any_positive(typing: TypingContext, a: types.Type) -> Lowering:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        mask = builder.fcmp_ordered(">", values[0], _constant(a.floats, 0))
        return builder.icmp_unsigned("!=", builder.bitcast(mask, ir.IntType(a.count)), ir.IntType(a.count)(0))

    return types.boolean(a), emit


@intrinsic
def uniform(typing: TypingContext, like: types.Type, counter: types.Type) -> Lowering:
    """Lane i gets the SplitMix64 draw in `[0, 1)` at position `counter + i` of the stream."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        words = ir.VectorType(ir.IntType(64), like.count)
        state = builder.add(_broadcast(builder, values[1], like.count), words(list(range(like.count))))
        for factor, shift in ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)):
            state = builder.mul(state, _constant(words, factor - 2**64))
            state = builder.xor(state, builder.lshr(state, _constant(words, shift)))
        top = builder.lshr(state, _constant(words, 63 - like.fraction_bits))
        whole = builder.sitofp(builder.trunc(top, like.integers), like.floats)
        return builder.fmul(whole, _constant(like.floats, 0.5 ** (like.fraction_bits + 1)))

    return like(like, types.int64), emit


@intrinsic
def zero_lanes(typing: TypingContext, array: types.Type, shape: types.Type) -> Lowering:
    """Zeros in the array's dtype, with as many lanes as the tuple `shape` has items."""
    lanes = Lanes(array.dtype, len(shape))
    return lanes(array, shape), lambda *_: _constant(lanes.floats, 0)


@intrinsic
def converted(typing: TypingContext, a: types.Type, like: types.Type) -> Lowering:
    """The same numbers in the precision of `like`."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        convert = builder.fpext if a.dtype.bitwidth < like.dtype.bitwidth else builder.fptrunc
        return convert(values[0], like.floats)

    return like(a, like), emit


@intrinsic
def flush_underflow(typing: TypingContext, is_on: types.Type) -> Lowering:
    """Set whether this thread rounds subnormal results to zero, and return whether it did.

    Only x86 is told, as some of its processors take a hundred times longer over such numbers.
    """

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        _, _, features = context.codegen().magic_tuple()
        if "+sse2" not in features:
            return cgutils.false_bit
        word, flag = cgutils.alloca_once(builder, cgutils.int32_t), cgutils.int32_t(_FLUSH_TO_ZERO)
        access = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        store = cgutils.get_or_insert_function(builder.module, access, "llvm.x86.sse.stmxcsr")
        load = cgutils.get_or_insert_function(builder.module, access, "llvm.x86.sse.ldmxcsr")
        address = builder.bitcast(word, cgutils.voidptr_t)
        builder.call(store, [address])
        before = builder.load(word)
        with_flag = builder.or_(before, flag)
        builder.store(builder.select(values[0], with_flag, builder.xor(with_flag, flag)), word)
        builder.call(load, [address])
        return builder.icmp_unsigned("==", before, with_flag)

    return types.boolean(types.boolean), emit


@intrinsic
def width_of(typing: TypingContext, table: types.Type) -> Lowering:
    return types.int64(table), lambda *_: ir.IntType(64)(table.dtype.count)


@intrinsic
def pointer_to(typing: TypingContext, array: types.Type) -> Lowering:
    """A contiguous array's items, to index flatly and without numba's check for negative indices."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


def _recast(result: types.Type, *arguments: types.Type) -> Lowering:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(*arguments), emit


@intrinsic
def as_table(typing: TypingContext, scalars: types.Type, like: types.Type) -> Lowering:
    """Memory aligned to a whole vector, seen as an array of lanes."""
    return _recast(types.CPointer(like), scalars, like)


@intrinsic
def as_scalars(typing: TypingContext, table: types.Type) -> Lowering:
    return _recast(types.CPointer(table.dtype.dtype), table)


@intrinsic
def advance(typing: TypingContext, pointer: types.Type, items: types.Type) -> Lowering:
    return pointer(pointer, types.int64), lambda _, builder, __, values: builder.gep(values[0], [values[1]])


@intrinsic
def transpose_block(
    typing: TypingContext,
    source: types.Type,
    source_stride: types.Type,
    target: types.Type,
    target_stride: types.Type,
) -> Lowering:
    """Copy a `BLOCK` by `BLOCK` square of scalars, transposed, through registers."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        def line(base: ir.Value, stride: ir.Value, index: int) -> ir.Value:
            start = builder.gep(base, [builder.mul(stride, stride.type(index))])
            return builder.bitcast(start, Lanes(source.dtype, BLOCK).floats.as_pointer())

        half = BLOCK // 2
        lines = [builder.load(line(values[0], values[1], index), align=1) for index in range(BLOCK)]
        zips = [[start + i // 2 + i % 2 * BLOCK for i in range(BLOCK)] for start in (0, half)]
        for _ in range(half.bit_length()):
            lines = [_shuffle(builder, lines[i], lines[i + half], z) for i in range(half) for z in zips]
        for index, vector in enumerate(lines):
            builder.store(vector, line(values[2], values[3], index), align=1)
        return context.get_dummy_value()

    return types.none(source, types.int64, target, types.int64), emit
