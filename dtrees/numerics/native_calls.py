"""Intrinsics that store a kernel call in memory, and make it later without the GIL.

A call record is an int64 array: the addresses of a trampoline and of the kernel, a word for the
caller, and then the arguments in their native layout. The trampoline is generated for the types of
those arguments. It replaces each table with one item's array, and calls the kernel.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from dtrees.numerics.intrinsics import INT64, Values, build_array, get_element_pointer, intrinsic

TRAMPOLINE, KERNEL, CALLBACK, _ARGUMENTS = range(4)
RECORD_WORDS = 512
#: The results of a trampoline. A kernel that returns None counts as returning False.
RETURNED_FALSE, RETURNED_TRUE, RAISED = range(3)

_TRAMPOLINE_TYPE = ir.FunctionType(INT64, [INT64] * 3)


class ArrayTable(NamedTuple):
    """Describes a C-contiguous array for each item. They differ only in their last dimension."""

    #: An array with the same dtype and leading dimensions.
    template: np.ndarray
    #: The int64 base addresses, by thread if `is_per_thread` and otherwise by item.
    addresses: np.ndarray
    #: The int64 last dimensions: one for each item, or one for all.
    lengths: np.ndarray
    #: The array starts this many times its last dimension after the base address.
    row_offset: int
    is_per_thread: bool


class RowTable(NamedTuple):
    """Describes `array[index]` of a C-contiguous array, for a thread's or an item's index."""

    array: np.ndarray
    is_per_thread: bool


def resolve_types(argument_types: Any) -> tuple[Any, ...]:
    """Return the Numba types with which a trampoline calls its kernel."""
    return tuple(map(_resolve_type, argument_types))


def _resolve_type(numba_type: Any) -> Any:
    table_class = getattr(numba_type, "instance_class", None)
    if table_class is RowTable:
        return numba_type[0].copy(ndim=numba_type[0].ndim - 1)
    return numba_type[0] if table_class is ArrayTable else numba_type


@intrinsic
def store_arguments(typing_context: Any, record: Any, arguments: Any) -> Any:
    """Store the tuple `arguments` in `record`, and return the address of their trampoline."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        assert context.get_abi_sizeof(args[1].type) <= 8 * (RECORD_WORDS - _ARGUMENTS)
        pointer = get_element_pointer(context, builder, record, args[0], INT64(_ARGUMENTS))
        builder.store(args[1], builder.bitcast(pointer, args[1].type.as_pointer()), align=8)
        return builder.ptrtoint(_define_trampoline(context, builder.module, arguments), INT64)

    return types.int64(record, arguments), codegen


def _define_trampoline(context: Any, module: ir.Module, tuple_type: Any) -> ir.Function:
    """Define `trampoline(record address, item index, thread index)`."""
    function = ir.Function(module, _TRAMPOLINE_TYPE, module.get_unique_name("trampoline"))
    function.linkage = "internal"
    builder = IRBuilder(function.append_basic_block())
    record, item_index, thread_index = function.args

    def load_word(index: int, value_type: ir.Type) -> Value:
        address = builder.add(record, INT64(8 * index))
        return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=8)

    stored = load_word(_ARGUMENTS, context.get_value_type(tuple_type))
    arguments = cgutils.unpack_tuple(builder, stored)
    for index, value_type in enumerate(tuple_type):
        if select := _SELECTORS.get(getattr(value_type, "instance_class", None)):
            indices = item_index, thread_index
            arguments[index] = select(context, builder, value_type, arguments[index], *indices)
    # The result is zeroed first, so a None or a boolean can be read as an int64.
    convention, argument_types = context.call_conv, resolve_types(tuple_type)
    kernel_type = convention.get_function_type(types.int64, argument_types)
    kernel = load_word(KERNEL, kernel_type.as_pointer())
    status, result = convention.call_function(
        builder, kernel, types.int64, argument_types, arguments
    )
    is_true = builder.zext(cgutils.is_not_null(builder, result), INT64)
    builder.ret(builder.select(status.is_error, INT64(RAISED), is_true))
    return function


def _select_array(
    context: BaseContext,
    builder: IRBuilder,
    table_type: Any,
    table: Value,
    item_index: Value,
    thread_index: Value,
) -> Value:
    template, addresses, lengths, row_offset, is_per_thread = cgutils.unpack_tuple(builder, table)
    array_type, vector_type = table_type[0], table_type[1]

    def load_element(vector: Value, index: Value) -> Value:
        return builder.load(get_element_pointer(context, builder, vector_type, vector, index))

    n_lengths = context.make_array(vector_type)(context, builder, lengths).nitems
    is_constant = builder.icmp_signed("==", n_lengths, INT64(1))
    length = load_element(lengths, builder.select(is_constant, INT64(0), item_index))
    address = load_element(addresses, builder.select(is_per_thread, thread_index, item_index))
    source = context.make_array(array_type)(context, builder, template)
    address = builder.add(address, builder.mul(builder.mul(row_offset, length), source.itemsize))
    shape = [*cgutils.unpack_tuple(builder, source.shape)[:-1], length]
    return build_array(context, builder, array_type, address, shape)


def _select_row(
    context: BaseContext,
    builder: IRBuilder,
    table_type: Any,
    table: Value,
    item_index: Value,
    thread_index: Value,
) -> Value:
    value, is_per_thread = cgutils.unpack_tuple(builder, table)
    array = context.make_array(table_type[0])(context, builder, value)
    index = builder.select(is_per_thread, thread_index, item_index)
    offset = builder.mul(index, builder.extract_value(array.strides, 0))
    address = builder.add(builder.ptrtoint(array.data, INT64), offset)
    shape = cgutils.unpack_tuple(builder, array.shape)[1:]
    return build_array(context, builder, _resolve_type(table_type), address, shape)


_SELECTORS: dict[Any, Any] = {ArrayTable: _select_array, RowTable: _select_row}


@intrinsic
def view_words(typing_context: Any, address: Any, length: Any) -> Any:
    """Return the int64 array of `length` elements at `address`."""
    array_type = types.int64[::1]

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return build_array(context, builder, array_type, args[0], [args[1]])

    return array_type(types.int64, types.int64), codegen


@intrinsic
def call_address(typing_context: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """Call the C function at `address`, which takes three int64 and returns one."""

    def codegen(context: BaseContext, builder: IRBuilder, sig: Signature, args: Values) -> Value:
        return builder.call(builder.inttoptr(args[0], _TRAMPOLINE_TYPE.as_pointer()), args[1:])

    return types.int64(*[types.int64] * 4), codegen
