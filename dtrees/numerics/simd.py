"""Portable SIMD operations for kernels, written with generic LLVM vector types.

Only `look_up_bytes` also has a variant for one instruction set, AVX2.

- A mask has MASK_BITS bits, one per row, and supports `&`, `|` and `^`.
- The search functions compare a value with FAN_OUT consecutive array elements at once.
- A vector contains LANES numbers, and a wide vector WIDE_LANES small integers. Operators apply lane
  by lane, and scalars are broadcast.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from dtrees.numerics.intrinsics import (
    INT32,
    INT64,
    Values,
    broadcast_scalar,
    get_element_pointer,
    get_nth_vector_pointer,
    get_vector_pointer,
    intrinsic,
)
from dtrees_storage.jit import has_avx2, is_x86_without_avx512

WORD_BITS = 64
MASK_WORDS = 8
MASK_BITS = MASK_WORDS * WORD_BITS
_WORD_TYPE = ir.IntType(WORD_BITS)
_MASK_VECTOR_TYPE = ir.VectorType(_WORD_TYPE, MASK_WORDS)

#: The number of elements that a search function compares at once, and so the branching factor of
#: the search trees that are built for these functions.
FAN_OUT = 16

LANES = 8
LANE_INDICES = np.arange(LANES)
INT32_LANE_INDICES = LANE_INDICES.astype(np.int32)
#: A wide vector of bytes fills two AVX2 registers, so that six such vectors need no spills.
WIDE_LANES = 64
#: The number of entries of a `look_up_bytes` table.
BYTE_TABLE_SIZE = 16
#: The side length of the squares of `transpose_bytes`.
SQUARE_SIZE = 16
#: The type annotation of a vector in kernels.
Vector = Any

_BYTE_TYPE = ir.IntType(8)
_INDEX_VECTOR_TYPE = ir.VectorType(INT32, LANES)
_NIBBLE_SHIFTS = 4 * LANE_INDICES
_IS_BIT_CLEAR = ~np.arange(2**LANES)[:, np.newaxis] >> LANE_INDICES & 1
#: The permutation of `partition_lanes` for each lane mask, packed as one lane index per nibble. The
#: lanes whose mask bit is set come first.
_PERMUTATIONS = (
    (np.argsort(_IS_BIT_CLEAR, kind="stable") << _NIBBLE_SHIFTS).sum(axis=1).astype(np.uint32)
)
_PERMUTATIONS_TYPE = types.Array(types.uint32, 1, "C", readonly=True)
# For each operator, the name of the IRBuilder method for integers and, if any, for floats.
_ARITHMETIC_INSTRUCTIONS = {
    operator.add: ("add", "fadd"),
    operator.sub: ("sub", "fsub"),
    operator.mul: ("mul", "fmul"),
    operator.truediv: ("sdiv", "fdiv"),
    operator.and_: ("and_",),
    operator.xor: ("xor",),
    operator.rshift: ("ashr",),
}
_COMPARISON_SYMBOLS = {
    operator.le: "<=",
    operator.ge: ">=",
    operator.gt: ">",
    operator.eq: "==",
    operator.ne: "!=",
}


class _MaskType(types.Type):
    """The Numba type of a mask, which is kept in vector registers."""


@register_model(_MaskType)
class _MaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _MASK_VECTOR_TYPE)


_MASK = _MaskType("Mask")


def _define_mask_operator(operation: Any, instruction: Any) -> None:
    @type_callable(operation)
    def infer_result_type(typing_context: Any) -> Any:
        return lambda left, right: _MASK if left == right == _MASK else None

    @lower_builtin(operation, _MaskType, _MaskType)
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return instruction(builder, *args)


_define_mask_operator(operator.and_, ir.IRBuilder.and_)
_define_mask_operator(operator.or_, ir.IRBuilder.or_)
_define_mask_operator(operator.xor, ir.IRBuilder.xor)


@intrinsic
def load_mask(typing_context: Any, words: Any, index: Any) -> Any:
    """Load the mask at `index` from the flat uint64 array `words`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        pointer = get_nth_vector_pointer(context, builder, words, args, _MASK_VECTOR_TYPE)
        return builder.load(pointer, align=8)

    return _MASK(words, types.int64), codegen


@intrinsic
def store_mask(typing_context: Any, words: Any, index: Any, mask: Any) -> Any:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        pointer = get_nth_vector_pointer(context, builder, words, args, _MASK_VECTOR_TYPE)
        builder.store(args[2], pointer, align=8)

    return types.void(words, types.int64, _MASK), codegen


@intrinsic
def compare_bins_greater(
    typing_context: Any, bins: Any, index: Any, bit_mask: Any, cut: Any
) -> Any:
    """Return a word whose bit i is `bins[index * WORD_BITS + i] & bit_mask > cut`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        bit_mask, cut = (broadcast_scalar(builder, value, WORD_BITS) for value in args[2:])
        pointer = get_nth_vector_pointer(context, builder, bins, args, cut.type)
        masked_bins = builder.and_(builder.load(pointer, align=1), bit_mask)
        return builder.bitcast(builder.icmp_unsigned(">", masked_bins, cut), _WORD_TYPE)

    return types.uint64(bins, types.int64, types.uint8, types.uint8), codegen


@intrinsic
def count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    """Return the index of the lowest set bit. The result is undefined if `word` is 0."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return word(word), codegen


@intrinsic
def shift_in_bits(typing_context: Any, integers: Any, index: Any, word: Any) -> Any:
    """Shift each `integers[index * WORD_BITS + i]` left by one, and append bit i of `word`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        vector_type = ir.VectorType(context.get_data_type(integers.dtype), WORD_BITS)
        pointer = get_nth_vector_pointer(context, builder, integers, args, vector_type)
        elements = builder.load(pointer, align=1)
        bits = builder.bitcast(args[2], ir.VectorType(ir.IntType(1), WORD_BITS))
        doubled = builder.add(elements, elements)
        builder.store(builder.sub(doubled, builder.sext(bits, vector_type)), pointer, align=1)

    return types.void(integers, types.int64, types.uint64), codegen


@intrinsic
def count_less_than_unordered(typing_context: Any, array: Any, start: Any, value: Any) -> Any:
    """Count the elements of `array[start : start + FAN_OUT - 1]` that are less than `value`.

    Return FAN_OUT - 1 if `value` is NaN: the comparison is unordered, in LLVM's terminology.
    """

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        operands = _load_search_operands(context, builder, array, args)
        bits = _pack_lane_bits(builder, builder.fcmp_unordered("<", *operands))
        return builder.ctpop(builder.and_(bits, INT64(2 ** (FAN_OUT - 1) - 1)))

    return types.int64(array, types.int64, array.dtype), codegen


@intrinsic
def find_first_in_range(
    typing_context: Any, array: Any, start: Any, lower_bound: Any, size: Any
) -> Any:
    """Return the first i with `0 <= array[start + i] - lower_bound < size`, or FAN_OUT if none."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        offsets = builder.sub(*_load_search_operands(context, builder, array, args))
        sizes = broadcast_scalar(builder, args[3], FAN_OUT)
        is_in_range = builder.icmp_unsigned("<", offsets, sizes)
        bits = builder.or_(_pack_lane_bits(builder, is_in_range), INT64(2**FAN_OUT))
        return builder.cttz(bits, ir.IntType(1)(1))

    return types.int64(array, types.int64, array.dtype, array.dtype), codegen


def _load_search_operands(
    context: BaseContext, builder: IRBuilder, array_type: types.Array, args: Values
) -> tuple[Value, Value]:
    values = broadcast_scalar(builder, args[2], FAN_OUT)
    pointer = get_vector_pointer(context, builder, array_type, args[0], args[1], values.type)
    return builder.load(pointer, align=1), values


def _pack_lane_bits(builder: IRBuilder, lanes: Value) -> Value:
    """Return an int64 whose bit i is lane i of a boolean vector of FAN_OUT lanes."""
    return builder.zext(builder.bitcast(lanes, ir.IntType(FAN_OUT)), INT64)


class _VectorType(types.Type):
    def __init__(self, element: Any, n_lanes: int = LANES) -> None:
        self.element, self.n_lanes = element, n_lanes
        super().__init__(f"Vector({element}, {n_lanes})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element = manager.lookup(vector_type.element).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, vector_type.n_lanes))


def _define_vector_operator(operation: Any) -> None:
    @type_callable(operation)
    def infer_result_type(typing_context: Any) -> Any:
        def resolve_type(left: Any, right: Any) -> Any:
            vector_type = _find_vector_type(left, right)
            is_comparison = vector_type and operation in _COMPARISON_SYMBOLS
            return _VectorType(types.boolean, vector_type.n_lanes) if is_comparison else vector_type

        return resolve_type

    @lower_builtin(operation, _VectorType, types.Any)
    @lower_builtin(operation, types.Number, _VectorType)
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        vector_type = _find_vector_type(*sig.args)
        operands = _broadcast_operands(context, builder, vector_type, sig.args, args)
        if operation in _COMPARISON_SYMBOLS and vector_type.element in types.unsigned_domain:
            return builder.icmp_unsigned(_COMPARISON_SYMBOLS[operation], *operands)
        if operation in _COMPARISON_SYMBOLS:
            return _compare_lanes(builder, _COMPARISON_SYMBOLS[operation], *operands)
        instruction = _ARITHMETIC_INSTRUCTIONS[operation][vector_type.element == types.float64]
        return getattr(builder, instruction)(*operands)


for _operation in (*_ARITHMETIC_INSTRUCTIONS, *_COMPARISON_SYMBOLS):
    _define_vector_operator(_operation)


def _make_vector_load(n_lanes: int) -> Any:
    def load_lanes(typing_context: Any, array: Any, start: Any) -> Any:
        def codegen(
            context: BaseContext, builder: IRBuilder, sig: Signature, args: Values
        ) -> Value:
            vector_type = context.get_value_type(sig.return_type)
            pointer = get_vector_pointer(context, builder, array, args[0], args[1], vector_type)
            return builder.load(pointer, align=1)

        return _VectorType(array.dtype, n_lanes)(array, types.int64), codegen

    return intrinsic(load_lanes)


#: Load `array[start : start + LANES]`.
load_vector = _make_vector_load(LANES)
#: Load `array[start : start + WIDE_LANES]`.
load_wide_vector = _make_vector_load(WIDE_LANES)
#: Load `array[start : start + SQUARE_SIZE]`.
load_square_column = _make_vector_load(SQUARE_SIZE)


@intrinsic
def store_vector(typing_context: Any, array: Any, start: Any, vector: Any) -> Any:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        target, index, values = args
        pointer = get_vector_pointer(context, builder, array, target, index, values.type)
        builder.store(values, pointer, align=1)

    return types.void(array, types.int64, vector), codegen


@intrinsic
def partition_lanes(typing_context: Any, vector: Any, condition: Any) -> Any:
    """Stably partition `vector` so that the lanes where `condition` is true come first.

    Return the partitioned vector and the number of true lanes.
    """

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        lane_mask = builder.zext(builder.bitcast(args[1], ir.IntType(LANES)), INT64)
        table = context.make_constant_array(builder, _PERMUTATIONS_TYPE, _PERMUTATIONS)
        pointer = get_element_pointer(context, builder, _PERMUTATIONS_TYPE, table, lane_mask)
        nibbles = broadcast_scalar(builder, builder.load(pointer), LANES)
        permutation = builder.lshr(nibbles, _INDEX_VECTOR_TYPE(_NIBBLE_SHIFTS.tolist()))
        permutation = builder.and_(permutation, _INDEX_VECTOR_TYPE(LANES - 1))
        permute_as_int32 = vector.element == types.int64 and is_x86_without_avx512(context)
        permute = _permute_int64_by_halves if permute_as_int32 else _permute_lanes
        partitioned = permute(builder, args[0], permutation)
        return context.make_tuple(builder, sig.return_type, [partitioned, builder.ctpop(lane_mask)])

    return types.Tuple([vector, types.int64])(vector, condition), codegen


@intrinsic
def broadcast_last_lane(typing_context: Any, vector: Any) -> Any:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return builder.shuffle_vector(args[0], args[0], _INDEX_VECTOR_TYPE([LANES - 1] * LANES))

    return vector(vector), codegen


@intrinsic
def compute_prefix_sums(typing_context: Any, vector: Any) -> Any:
    """Return the inclusive prefix sums of an integer vector."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        (sums,) = args
        for bit in range(LANES.bit_length() - 1):
            # Shift by 2^bit lanes. The index LANES selects a zero from the second operand.
            source_lanes = [lane - (1 << bit) if lane >> bit else LANES for lane in range(LANES)]
            indices = _INDEX_VECTOR_TYPE(source_lanes)
            sums = builder.add(sums, builder.shuffle_vector(sums, sums.type(None), indices))
        return sums

    return vector(vector), codegen


@intrinsic
def fill_vector(typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    vector_type = _VectorType(types.unliteral(scalar))

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return _broadcast_operands(context, builder, vector_type, sig.args, args)[0]

    return vector_type(vector_type.element), codegen


@intrinsic
def convert_to_float64(typing_context: Any, vector: Any) -> Any:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        float_type = context.get_value_type(sig.return_type)
        if is_x86_without_avx512(context):
            return _convert_int64_by_halves(builder, args[0], float_type)
        return builder.sitofp(args[0], float_type)

    return _VectorType(types.float64)(vector), codegen


@intrinsic
def convert_lanes(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Zero-extend or truncate an unsigned integer or boolean vector to `dtype`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        result_type = context.get_value_type(sig.return_type)
        is_wider = result_type.element.width > args[0].type.element.width
        return (builder.zext if is_wider else builder.trunc)(args[0], result_type)

    return _VectorType(dtype.dtype, vector.n_lanes)(vector, dtype), codegen


@intrinsic
def add_saturating(typing_context: Any, vector: Any, addend: Any) -> Any:
    """Add `addend` to each unsigned lane, and clip the sums to the maximum of their type."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        lanes, addends = _broadcast_operands(context, builder, vector, sig.args, args)
        sums = builder.add(lanes, addends)
        # LLVM compiles this pattern to one instruction.
        return builder.select(builder.icmp_unsigned("<", sums, lanes), sums.type(-1), sums)

    return vector(vector, addend), codegen


@intrinsic
def multiply_high(typing_context: Any, vector: Any, factor: Any) -> Any:
    """Return the high 16 bits of the product of each uint16 lane and `factor`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        wide_type = ir.VectorType(INT32, vector.n_lanes)
        operands = _broadcast_operands(context, builder, vector, sig.args, args)
        products = builder.mul(*(builder.zext(operand, wide_type) for operand in operands))
        return builder.trunc(builder.lshr(products, wide_type(16)), args[0].type)

    return vector(vector, factor), codegen


@intrinsic
def look_up_bytes(typing_context: Any, table: Any, start: Any, indices: Any) -> Any:
    """Return `table[start + index % BYTE_TABLE_SIZE]` per uint8 lane, or 0 if `index >= 128`."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        table_type = ir.VectorType(_BYTE_TYPE, BYTE_TABLE_SIZE)
        pointer = get_vector_pointer(context, builder, table, args[0], args[1], table_type)
        entries = builder.load(pointer, align=1)
        # LLVM compiles the portable form to 16-byte shuffles, which take twice the instructions.
        look_up, n_part_lanes = (
            (_look_up_with_avx2, 2 * BYTE_TABLE_SIZE)
            if has_avx2(context)
            else (_look_up_portably, BYTE_TABLE_SIZE)
        )
        parts = [
            look_up(builder, entries, _shuffle_lanes(builder, args[2], args[2], lanes))
            for lanes in itertools.batched(range(indices.n_lanes), n_part_lanes, strict=True)
        ]
        while len(parts) > 1:
            lanes = range(2 * parts[0].type.count)
            pairs = itertools.batched(parts, 2, strict=True)
            parts = [_shuffle_lanes(builder, *pair, lanes) for pair in pairs]
        return parts[0]

    return indices(table, types.int64, indices), codegen


@intrinsic
def transpose_bytes(
    typing_context: Any,
    source: Any,
    start: Any,
    n_rows: Any,
    width: Any,
    target: Any,
    target_start: Any,
) -> Any:
    """Transpose two adjacent squares of SQUARE_SIZE bytes of a matrix with `width` columns.

    The first square starts at `source[start]`. If `n_rows` is less than SQUARE_SIZE, the last row
    is repeated. From `target_start` on, `target` receives column 0 of both squares, then column 1
    of both, and so on.
    """

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        vector_type, half = ir.VectorType(_BYTE_TYPE, 2 * SQUARE_SIZE), SQUARE_SIZE // 2
        rows, last_row = [], builder.sub(args[2], INT64(1))
        for row in map(INT64, range(SQUARE_SIZE)):
            row_index = builder.select(builder.icmp_signed("<", row, last_row), row, last_row)
            offset = builder.add(args[1], builder.mul(row_index, args[3]))
            pointer = get_vector_pointer(context, builder, source, args[0], offset, vector_type)
            rows.append(builder.load(pointer, align=1))
        # Interleaving each row with the row `half` below it, log2(SQUARE_SIZE) times, transposes.
        low_lanes = [
            square + column + operand
            for square in (0, SQUARE_SIZE)
            for column in range(half)
            for operand in (0, vector_type.count)
        ]
        for _ in range(SQUARE_SIZE.bit_length() - 1):
            rows = [
                _shuffle_lanes(builder, upper, lower, [lane + shift for lane in low_lanes])
                for upper, lower in zip(rows[:half], rows[half:], strict=True)
                for shift in (0, half)
            ]
        for index, columns in enumerate(rows):
            offset = builder.add(args[5], INT64(index * vector_type.count))
            pointer = get_vector_pointer(context, builder, target, args[4], offset, vector_type)
            builder.store(columns, pointer, align=1)

    return types.void(source, types.int64, types.int64, types.int64, target, types.int64), codegen


@intrinsic
def bitcast_to_int64(typing_context: Any, vector: Any) -> Any:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return builder.bitcast(args[0], context.get_value_type(sig.return_type))

    return _VectorType(types.int64)(vector), codegen


@intrinsic
def select_lanes(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `condition` is true, and `if_false` in the others."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        operands = _broadcast_operands(context, builder, if_true, sig.args[1:], args[1:])
        return builder.select(args[0], *operands)

    return if_true(condition, if_true, if_false), codegen


@intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        def select_larger(current_max: Value, candidate: Value) -> Value:
            return builder.select(
                _compare_lanes(builder, ">", candidate, current_max), candidate, current_max
            )

        return _reduce_lanes(builder, args[0], select_larger)

    return vector.element(vector), codegen


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Sum a float64 vector, in the same order on every CPU."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return _reduce_lanes(builder, args[0], builder.fadd)

    return types.float64(vector), codegen


def _shuffle_lanes(builder: IRBuilder, first: Value, second: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))


def _look_up_portably(builder: IRBuilder, entries: Value, indices: Value) -> Value:
    entry_indices = builder.and_(indices, indices.type(BYTE_TABLE_SIZE - 1))
    zeros = indices.type(None)
    is_negative = builder.icmp_signed("<", indices, zeros)
    return builder.select(is_negative, zeros, _permute_lanes(builder, entries, entry_indices))


def _look_up_with_avx2(builder: IRBuilder, entries: Value, indices: Value) -> Value:
    function_type = ir.FunctionType(indices.type, [indices.type, indices.type])
    shuffle = builder.module.declare_intrinsic("llvm.x86.avx2.pshuf.b", fnty=function_type)
    repeated_entries = _shuffle_lanes(builder, entries, entries, range(indices.type.count))
    return builder.call(shuffle, [repeated_entries, indices])


def _permute_lanes(builder: IRBuilder, lanes: Value, permutation: Value) -> Value:
    permuted = lanes
    for lane in map(INT32, range(lanes.type.count)):  # LLVM compiles this to one permutation.
        element = builder.extract_element(lanes, builder.extract_element(permutation, lane))
        permuted = builder.insert_element(permuted, element, lane)
    return permuted


def _permute_int64_by_halves(builder: IRBuilder, lanes: Value, permutation: Value) -> Value:
    """Permute int64 lanes as two int32 vectors, which is faster without AVX-512."""
    words = builder.bitcast(lanes, ir.VectorType(INT32, 2 * LANES))
    halves = (_INDEX_VECTOR_TYPE((2 * LANE_INDICES + half).tolist()) for half in range(2))
    low, high = (
        _permute_lanes(builder, builder.shuffle_vector(words, words, half), permutation)
        for half in halves
    )
    interleave_indices = words.type([lane + half for lane in range(LANES) for half in (0, LANES)])
    return builder.bitcast(builder.shuffle_vector(low, high, interleave_indices), lanes.type)


def _convert_int64_by_halves(
    builder: IRBuilder, integers: Value, float_type: ir.VectorType
) -> Value:
    """Convert int64 to float64 by embedding each 32-bit half in the significand of a large float.

    x86 has no vector instruction for this conversion before AVX-512. Only the last addition rounds,
    so the result is correctly rounded.
    """

    def embed_in_significand(half: Value, offset: float, extra_bits: int = 0) -> Value:
        bits = int(np.float64(offset).view(np.int64)) + extra_bits
        return builder.bitcast(builder.xor(half, integers.type(bits)), float_type)

    low = embed_in_significand(builder.and_(integers, integers.type(2**32 - 1)), 2.0**52)
    # Flipping the sign bit adds 2^63, which makes the high half unsigned.
    high = embed_in_significand(builder.lshr(integers, integers.type(32)), 2.0**84, 2**31)
    return builder.fadd(builder.fsub(high, float_type(2.0**84 + 2.0**63 + 2.0**52)), low)


def _reduce_lanes(builder: IRBuilder, lanes: Value, combine: Callable[..., Value]) -> Value:
    """Reduce `lanes` to a scalar with `combine`, in log2(LANES) butterfly steps."""
    for bit in range(LANES.bit_length() - 1):
        partner_lanes = _INDEX_VECTOR_TYPE([lane ^ (1 << bit) for lane in range(LANES)])
        lanes = combine(lanes, builder.shuffle_vector(lanes, lanes, partner_lanes))
    return builder.extract_element(lanes, _INDEX_VECTOR_TYPE.element(0))


def _find_vector_type(*numba_types: Any) -> Any:
    return next((operand for operand in numba_types if isinstance(operand, _VectorType)), None)


def _compare_lanes(builder: IRBuilder, symbol: str, left: Value, right: Value) -> Value:
    is_float = isinstance(left.type.element, ir.DoubleType)
    return (builder.fcmp_ordered if is_float else builder.icmp_signed)(symbol, left, right)


def _broadcast_operands(
    context: BaseContext,
    builder: IRBuilder,
    vector_type: _VectorType,
    numba_types: Any,
    values: Values,
) -> list[Value]:
    """Broadcast the scalars among `values` to `vector_type`."""

    def broadcast_operand(numba_type: types.Type, value: Value) -> Value:
        scalar = context.cast(builder, value, numba_type, vector_type.element)
        return broadcast_scalar(builder, scalar, vector_type.n_lanes)

    pairs = zip(numba_types, values, strict=True)
    return [
        value if numba_type == vector_type else broadcast_operand(numba_type, value)
        for numba_type, value in pairs
    ]
