"""Numba intrinsics for prefetching, stack buffers, histogram updates and atomic operations.

This module also contains the LLVM code generation helpers that `simd` uses.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from dtrees_storage.jit import emit_bounds_check, emit_pause

#: Typed as Any because callers do not pass the `typing_context` argument.
intrinsic: Any = extending.intrinsic

type Values = Sequence[Value]

INT32, INT64 = ir.IntType(32), ir.IntType(64)


def get_element_pointer(
    context: BaseContext, builder: IRBuilder, array_type: types.Array, array: Value, index: Value
) -> Value:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def get_vector_pointer(
    context: BaseContext,
    builder: IRBuilder,
    array_type: types.Array,
    array: Value,
    start: Value,
    vector_type: ir.VectorType,
) -> Value:
    """Return a `vector_type` pointer to `array[start]`, with a bounds check if enabled."""
    emit_bounds_check(context, builder, array_type, array, start, vector_type.count)
    pointer = get_element_pointer(context, builder, array_type, array, start)
    return builder.bitcast(pointer, vector_type.as_pointer())


def get_nth_vector_pointer(
    context: BaseContext,
    builder: IRBuilder,
    array_type: types.Array,
    args: Values,
    vector_type: ir.VectorType,
) -> Value:
    """Return a pointer to the vector with index `args[1]` in the flat array `args[0]`."""
    start = builder.mul(args[1], args[1].type(vector_type.count))
    return get_vector_pointer(context, builder, array_type, args[0], start, vector_type)


def build_array(
    context: BaseContext, builder: IRBuilder, array_type: Any, address: Value, shape: Values
) -> Value:
    """Return a C-contiguous array whose data is at `address`, an integer or a pointer."""
    array = context.make_array(array_type)(context, builder)
    strides = [INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.inttoptr(address, array.data.type) if address.type == INT64 else address
    context.populate_array(
        array, data=data, shape=list(shape), strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


def broadcast_scalar(builder: IRBuilder, scalar: Value, length: int) -> Value:
    undefined = ir.VectorType(scalar.type, length)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, INT32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(INT32, length)(None))


def _make_prefetch(locality: int) -> Any:
    """Return a prefetch intrinsic. `locality` is LLVM's hint, from 0 (none) to 3 (L1 cache)."""

    def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
        def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
            function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
            function = cgutils.get_or_insert_function(
                builder.module, function_type, "llvm.prefetch.p0"
            )
            element_pointer = get_element_pointer(context, builder, array, *args)
            pointer = builder.bitcast(element_pointer, cgutils.voidptr_t)
            read_access, data_cache = INT32(0), INT32(1)
            builder.call(function, [pointer, read_access, INT32(locality), data_cache])

        return types.void(array, types.int64), codegen

    return intrinsic(prefetch_element)


#: Prefetch `array[index]` into the L1 cache. `index` may be out of bounds.
prefetch = _make_prefetch(3)
#: Prefetch `array[index]` into the L2 cache.
prefetch_to_l2 = _make_prefetch(2)


def _make_word_load(word_type: Any) -> Any:
    def load_word(typing_context: Any, array: Any, start: Any) -> Any:
        def codegen(
            context: BaseContext, builder: IRBuilder, sig: Signature, args: Values
        ) -> Value:
            vector_type = ir.VectorType(ir.IntType(8), word_type.bitwidth // 8)
            pointer = get_vector_pointer(context, builder, array, args[0], args[1], vector_type)
            word_pointer = builder.bitcast(pointer, ir.IntType(word_type.bitwidth).as_pointer())
            return builder.load(word_pointer, align=1)

        return word_type(array, types.int64), codegen

    return intrinsic(load_word)


#: Load `array[start : start + 4]` of a byte array as a little-endian uint32.
load_uint32 = _make_word_load(types.uint32)
#: Load `array[start : start + 8]` of a byte array as a little-endian uint64.
load_uint64 = _make_word_load(types.uint64)


@intrinsic
def load_channels(typing_context: Any, array: Any, bin_index: Any, channels: Any) -> Any:
    """Load a bin of a flat int64 histogram as a tuple. `channels` supplies only the tuple type."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        vector_type = ir.VectorType(INT64, len(channels))
        pointer = get_nth_vector_pointer(context, builder, array, args, vector_type)
        vector = builder.load(pointer, align=8)
        lanes = [builder.extract_element(vector, INT32(lane)) for lane in range(len(channels))]
        return context.make_tuple(builder, channels, lanes)

    return channels(array, bin_index, channels), codegen


@intrinsic
def add_channels(typing_context: Any, array: Any, bin_index: Any, channels: Any) -> Any:
    """Add the int64 tuple `channels` to a bin of a flat histogram, in one vector operation."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        _add_to_bin(context, builder, array, args, _pack_channels(builder, args[2]))

    return types.void(array, bin_index, channels), codegen


@intrinsic
def add_channels_by_byte(
    typing_context: Any, array: Any, words: Any, n_bytes: Any, channels: Any
) -> Any:
    """Add `channels` to bin `256 * i + byte i` of a flat histogram, for each i below `n_bytes`.

    `words` is a tuple of little-endian uint64. One jump enters the unrolled updates at the last
    byte, which is faster than a loop or a comparison for each byte.
    """

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        word_values = cgutils.unpack_tuple(builder, args[1])
        addend = _pack_channels(builder, args[3])
        blocks = [builder.append_basic_block() for _ in range(8 * len(words) + 1)]
        switch = builder.switch(args[2], blocks[0])
        for index, (next_block, block) in enumerate(pairwise(blocks)):
            switch.add_case(INT64(index + 1), block)
            builder.position_at_end(block)
            shifted_word = builder.lshr(word_values[index // 8], INT64(index % 8 * 8))
            bin_index = builder.add(builder.and_(shifted_word, INT64(255)), INT64(256 * index))
            _add_to_bin(context, builder, array, (args[0], bin_index), addend)
            builder.branch(next_block)
        builder.position_at_end(blocks[0])

    return types.void(array, words, types.int64, channels), codegen


def _pack_channels(builder: IRBuilder, channels: Value) -> Value:
    values = cgutils.unpack_tuple(builder, channels)
    vector = ir.Constant(ir.VectorType(INT64, len(values)), ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, INT32(lane))
    return vector


def _add_to_bin(
    context: BaseContext, builder: IRBuilder, array_type: types.Array, args: Values, addend: Value
) -> None:
    """Add the vector `addend` to the vector with index `args[1]` in the flat array `args[0]`."""
    pointer = get_nth_vector_pointer(context, builder, array_type, args, addend.type)
    builder.store(builder.add(builder.load(pointer, align=8), addend), pointer, align=8)


@intrinsic
def prevent_vectorization(typing_context: Any) -> Any:
    """Prevent LLVM from vectorizing the enclosing loop. No instruction is emitted."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), codegen


@intrinsic
def force_evaluation(typing_context: Any, integer: Any) -> Any:
    """Return `integer`, preventing LLVM from sinking its computation to the point of use."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        function_type = ir.FunctionType(args[0].type, [args[0].type])
        return builder.asm(function_type, "", "=r,0", args, side_effect=True)

    return integer(integer), codegen


@intrinsic
def select_branchless(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false` without a branch that could be mispredicted."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        select_instruction = builder.select(*args)
        select_instruction.set_metadata("unpredictable", builder.module.add_metadata([]))
        return select_instruction

    return if_true(types.boolean, if_true, if_true), codegen


@intrinsic(prefer_literal=True)
def allocate_on_stack(typing_context: Any, length: Any, dtype: Any) -> Any:
    """Return a pointer to `length` uninitialized elements on the stack. `length` is a literal."""
    if not isinstance(length, types.IntegerLiteral):
        return None

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        element_type = context.get_data_type(dtype.dtype)
        buffer = cgutils.alloca_once(builder, element_type, size=length.literal_value)
        buffer.align = 64
        return buffer

    return types.CPointer(dtype.dtype)(length, dtype), codegen


@intrinsic
def view_pointer(typing_context: Any, pointer: Any, length: Any) -> Any:
    """Return the array of `length` elements at a pointer from `allocate_on_stack`."""
    array_type = types.Array(pointer.dtype, 1, "C")

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return build_array(context, builder, array_type, args[0], [args[1]])

    return array_type(pointer, types.int64), codegen


@intrinsic
def pause(typing_context: Any) -> Any:
    """Emit the CPU's hint for a spin loop, which yields the core to its other hardware thread."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> None:
        emit_pause(builder)

    return types.void(), codegen


@intrinsic
def load_atomically(typing_context: Any, words: Any, index: Any) -> Any:
    """Load the int64 `words[index]`. All atomic operations are sequentially consistent."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        pointer = get_element_pointer(context, builder, words, *args)
        return builder.load_atomic(pointer, "seq_cst", 8)

    return types.int64(words, types.int64), codegen


def _make_atomic_update(operation: str) -> Any:
    def update_word(typing_context: Any, words: Any, index: Any, value: Any) -> Any:
        def codegen(
            context: BaseContext, builder: IRBuilder, sig: Signature, args: Values
        ) -> Value:
            pointer = get_element_pointer(context, builder, words, args[0], args[1])
            return builder.atomic_rmw(operation, pointer, args[2], "seq_cst")

        return types.int64(words, types.int64, types.int64), codegen

    return intrinsic(update_word)


#: Store `value` in the int64 `words[index]`, and return the previous value.
store_atomically = _make_atomic_update("xchg")
#: Add `value` to the int64 `words[index]`, and return the previous value.
add_atomically = _make_atomic_update("add")
