"""Sixteen float32 lanes as one value in Numba, which has no such type. LLVM maps it to the processor's registers.

Arrays are contiguous, and an index counts their values from the first, whatever their shape. Bounds are not checked.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_MAY_FUSE = ("contract",)  # a product and a sum, into one instruction
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float32's lowest bits


class _VectorType(types.Type):
    pass


_vector = _VectorType("float32x16")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


def _in_every_lane(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=_MAY_FUSE), total, flags=_MAY_FUSE)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(_address(context, builder, signature, args), _FLOATS.as_pointer()), align=4)

    return _vector(array, index), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], builder.bitcast(_address(context, builder, signature, args), _FLOATS.as_pointer()), 4)

    return types.void(array, index, value), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask the processor to bring a vector into its nearest cache, without waiting for it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), ir.IntType(8).as_pointer())
        for_reading, nearest_cache, is_data = (ir.IntType(32)(n) for n in (0, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[ir.IntType(32)] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, for_reading, nearest_cache, is_data])

    return types.void(array, index), emit


@intrinsic
def broadcast(_: Any, array: Any, index: Any) -> Any:
    """One value of the array, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _in_every_lane(builder, builder.load(_address(context, builder, signature, args)))

    return _vector(array, index), emit


@intrinsic
def full(_: Any, value: Any) -> Any:
    return _vector(types.float32), lambda context, builder, signature, args: _in_every_lane(builder, args[0])


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    return _vector(left, right), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, total: Any) -> Any:
    return _vector(left, right, total), lambda context, builder, signature, args: _multiply_add(builder, *args)


@intrinsic
def multiply(_: Any, left: Any, right: Any) -> Any:
    return _vector(left, right), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def divide(_: Any, left: Any, right: Any) -> Any:
    return _vector(left, right), lambda context, builder, signature, args: builder.fdiv(*args)


@intrinsic(prefer_literal=True)
def fold(_: Any, left: Any, right: Any, width: Any) -> Any:
    """In each run of `width` lanes, the sum of its two halves: eight lanes from `left`, then eight from `right`."""
    half = width.literal_value // 2
    lower = [lane for lane in range(2 * LANES) if lane % (2 * half) < half]
    upper = [lane + half for lane in lower]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*(builder.shuffle_vector(args[0], args[1], _INTS(lanes)) for lanes in (lower, upper)))

    return _vector(left, right, width), emit


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """To float32's precision. It is 0 below -127, and infinite from 128."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        power = args[0]
        for beyond, bound in (("<", _FLOATS(-127.0)), (">", _FLOATS(128.0))):
            power = builder.select(builder.fcmp_ordered(beyond, power, bound), bound, power)
        rounded = builder.fadd(power, _FLOATS(_ROUNDER + 127))  # 127 is the bias of an exponent
        fraction = builder.fsub(power, builder.fsub(rounded, _FLOATS(_ROUNDER + 127)))
        series = _FLOATS(math.log(2) ** 6 / math.factorial(6))
        for n in reversed(range(6)):
            series = _multiply_add(builder, series, fraction, _FLOATS(math.log(2) ** n / math.factorial(n)))
        whole_power = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _INTS(23)), _FLOATS)
        return builder.fmul(series, whole_power)

    return _vector(x), emit
