"""SIMD vectors of float32 as numba values, and the linear algebra primitives built on them.

Explicit vectors let one compiled kernel run at full speed for every rank. LLVM maps them to the
processor's instructions. A vector has `LANES` lanes, or `MAX_LANES` for the `wide` operations.

Offsets count elements from the start of a C-contiguous array, and are not bounds-checked. A `width`
is a multiple of `LANES`.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, codegen
from numba.extending import models, register_model
from numpy import int64

from spark_cf.kernels.jit import LANES, jit_inline

# Without AVX-512, a tile of 16-lane vectors would not fit in the registers.
MAX_LANES = 2 * LANES if "+avx512f" in codegen.get_host_cpu_features() else LANES

_INT32 = ir.IntType(32)
_SHUFFLE_MASK_TYPE = ir.VectorType(_INT32, LANES)
_FLOAT_ALIGNMENT = 4
# The arguments of llvm.prefetch.
_PREFETCH_FOR_READ = _INT32(0)
_PREFETCH_MAX_LOCALITY = _INT32(3)
_PREFETCH_DATA_CACHE = _INT32(1)

# An intrinsic takes numba's typing context and its argument types, and returns its signature and a
# code generator. Callers omit the first parameter, which mypy cannot know.
intrinsic: Any = extending.intrinsic


class _VectorType(types.Type):
    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(name=f"float32x{lane_count}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, model_manager: Any, vector_type: Any) -> None:
        llvm_type = ir.VectorType(ir.FloatType(), vector_type.lane_count)
        super().__init__(model_manager, vector_type, llvm_type)


_DEFAULT_VECTOR_TYPE = _VectorType(LANES)


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of element args[1] of the array args[0]."""
    data_pointer = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data_pointer, [args[1]])


def _emit_shuffle(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    mask = ir.VectorType(_INT32, len(lane_indices))(lane_indices)
    return builder.shuffle_vector(vector, vector, mask)


def create_vector_constructors(lane_count: int) -> tuple[Any, Any, Any]:
    """Return `load`, `load_splat` and `splat` for vectors of `lane_count` lanes.

    All other operations infer the lane count from their operands.
    """
    vector_type = _VectorType(lane_count)
    llvm_type = ir.VectorType(ir.FloatType(), lane_count)

    def emit_splat(builder: Any, scalar: Any) -> Any:
        vector = builder.insert_element(llvm_type(None), scalar, _INT32(0))
        return _emit_shuffle(builder, vector, [0] * lane_count)

    @intrinsic
    def load(_: Any, array: Any, offset: Any) -> Any:
        """Load consecutive elements from `offset`."""

        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _emit_address(context, builder, signature, args)
            pointer = builder.bitcast(address, llvm_type.as_pointer())
            return builder.load(pointer, align=_FLOAT_ALIGNMENT)

        return vector_type(array, types.intp), emit_code

    @intrinsic
    def load_splat(_: Any, array: Any, offset: Any) -> Any:
        """Load the element at `offset` into every lane."""

        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _emit_address(context, builder, signature, args)
            return emit_splat(builder, builder.load(address))

        return vector_type(array, types.intp), emit_code

    @intrinsic
    def splat(_: Any, scalar: Any) -> Any:
        """Copy `scalar` to every lane."""

        def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return emit_splat(builder, args[0])

        return vector_type(types.float32), emit_code

    return load, load_splat, splat


load, load_splat, splat = create_vector_constructors(LANES)
load_wide, _, splat_wide = create_vector_constructors(MAX_LANES)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` in consecutive elements from `offset`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args)
        pointer = builder.bitcast(address, args[2].type.as_pointer())
        builder.store(args[2], pointer, align=_FLOAT_ALIGNMENT)

    return types.void(array, types.intp, vector), emit_code


@intrinsic
def load_tuple(_: Any, array: Any, offset: Any) -> Any:
    """Load `LANES` consecutive elements of any dtype as a tuple."""
    tuple_type = types.UniTuple(array.dtype, LANES)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_address(context, builder, signature, args)
        pointer_type = context.get_value_type(tuple_type).as_pointer()
        return builder.load(builder.bitcast(address, pointer_type))

    return tuple_type(array, types.intp), emit_code


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line at `offset`, which may be out of bounds."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args)
        pointer = builder.bitcast(address, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        hints = [_PREFETCH_FOR_READ, _PREFETCH_MAX_LOCALITY, _PREFETCH_DATA_CACHE]
        builder.call(function, [pointer, *hints])

    return types.void(array, types.intp), emit_code


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    """Return a + b in each lane."""
    return a(a, b), lambda _context, builder, _signature, args: builder.fadd(*args)


@intrinsic
def mul(_: Any, a: Any, b: Any) -> Any:
    """Return a × b in each lane."""
    return a(a, b), lambda _context, builder, _signature, args: builder.fmul(*args)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a × b + c in each lane."""

    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(args[0].type, [args[0].type] * 3)
        name = f"llvm.fmuladd.v{a.lane_count}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, args)

    return a(a, b, c), emit_code


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the `LANES` lanes of `vector`."""

    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        partial_sums = args[0]
        for distance in (4, 2, 1):
            partner_lanes = [lane ^ distance for lane in range(LANES)]
            partners = _emit_shuffle(builder, partial_sums, partner_lanes)
            partial_sums = builder.fadd(partial_sums, partners)
        return builder.extract_element(partial_sums, _INT32(0))

    return types.float32(vector), emit_code


@intrinsic
def reduce_lanes(_: Any, vector: Any) -> Any:
    """Add the halves of a wide `vector`, giving `LANES` lanes with the same sum."""

    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        subvectors = (
            _emit_shuffle(builder, args[0], list(range(start, start + LANES)))
            for start in range(0, vector.lane_count, LANES)
        )
        return reduce(builder.fadd, subvectors)

    return _DEFAULT_VECTOR_TYPE(vector), emit_code


@intrinsic
def reduce_sums(_: Any, vectors: Any) -> Any:
    """Return a vector whose lane j is `reduce_sum(vectors[j])`, for a tuple of eight vectors."""

    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        def add_lane_pairs(left: Any, right: Any, lanes: list[int], distance: int) -> Any:
            """Add `lanes` of the concatenated vectors to the lanes at `distance` from them."""
            first_mask = ir.Constant(_SHUFFLE_MASK_TYPE, lanes)
            second_mask = ir.Constant(_SHUFFLE_MASK_TYPE, [lane + distance for lane in lanes])
            return builder.fadd(
                builder.shuffle_vector(left, right, first_mask),
                builder.shuffle_vector(left, right, second_mask),
            )

        # Two rounds of horizontal addition within 128-bit halves, then one across the halves.
        partial_sums = cgutils.unpack_tuple(builder, args[0])
        for _ in range(2):
            partial_sums = [
                add_lane_pairs(left, right, [0, 2, 8, 10, 4, 6, 12, 14], 1)
                for left, right in zip(partial_sums[::2], partial_sums[1::2], strict=True)
            ]
        return add_lane_pairs(partial_sums[0], partial_sums[1], [0, 1, 2, 3, 8, 9, 10, 11], 4)

    return _DEFAULT_VECTOR_TYPE(vectors), emit_code


@intrinsic
def compare_greater_equal(_: Any, a: Any, b: Any) -> Any:
    """Return a bit mask of the lanes where a ≥ b."""

    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered(">=", *args), ir.IntType(a.lane_count))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(a, b), emit_code


@jit_inline
def dot(a: Any, a_offset: int, b: Any, b_offset: int, width: int) -> Any:
    """Return a·b over `width` elements from each array's offset."""
    wide_sums = splat_wide(0)
    remainder = width % MAX_LANES
    for lane in range(remainder, width, MAX_LANES):
        wide_sums = fma(load_wide(a, a_offset + lane), load_wide(b, b_offset + lane), wide_sums)
    sums = reduce_lanes(wide_sums)
    return reduce_sum(fma(load(a, a_offset), load(b, b_offset), sums) if remainder else sums)


@jit_inline
def add_scaled(y: Any, y_offset: int, scale: float, x: Any, x_offset: int, width: int) -> None:
    """Compute y += `scale` × x over `width` elements from each array's offset."""
    wide_scale = splat_wide(scale)
    remainder = width % MAX_LANES
    if remainder:
        store(y, y_offset, fma(splat(scale), load(x, x_offset), load(y, y_offset)))
    for lane in range(remainder, width, MAX_LANES):
        sums = fma(wide_scale, load_wide(x, x_offset + lane), load_wide(y, y_offset + lane))
        store(y, y_offset + lane, sums)


def _create_tile_functions(lane_count: int) -> tuple[Any, Any]:
    """Return `multiply_tile` and `add_tile` for tiles of eight rows and `lane_count` columns."""
    load, load_splat, splat = create_vector_constructors(lane_count)

    @jit_inline
    def multiply_tile(
        a: Any,
        a_offset: int,
        a_stride: int,
        a_row_stride: int,
        b: Any,
        b_offset: int,
        b_stride: int,
        depth: int,
    ) -> Any:
        """Return one tile of a matrix product as eight vectors, accumulated in registers.

        Vector j is the sum over d < `depth` of the scalar a[a_offset + d·a_stride + j·a_row_stride]
        times the vector at b[b_offset + d·b_stride].
        """
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = sum7 = splat(0)
        for _ in range(depth):
            b_row = load(b, b_offset)
            sum0 = fma(load_splat(a, a_offset), b_row, sum0)
            sum1 = fma(load_splat(a, a_offset + a_row_stride), b_row, sum1)
            sum2 = fma(load_splat(a, a_offset + 2 * a_row_stride), b_row, sum2)
            sum3 = fma(load_splat(a, a_offset + 3 * a_row_stride), b_row, sum3)
            sum4 = fma(load_splat(a, a_offset + 4 * a_row_stride), b_row, sum4)
            sum5 = fma(load_splat(a, a_offset + 5 * a_row_stride), b_row, sum5)
            sum6 = fma(load_splat(a, a_offset + 6 * a_row_stride), b_row, sum6)
            sum7 = fma(load_splat(a, a_offset + 7 * a_row_stride), b_row, sum7)
            a_offset += a_stride
            b_offset += b_stride
        return sum0, sum1, sum2, sum3, sum4, sum5, sum6, sum7

    @jit_inline
    def add_tile(
        matrix: Any, width: int, offset: int, sign: float, a_offset: int, b_offset: int, depth: int
    ) -> None:
        """Add one tile of `sign` × AᵀB at `offset`. See `add_matrix_product`."""
        tile = multiply_tile(matrix, a_offset, width, int64(1), matrix, b_offset, width, depth)
        for tile_row in tile:
            store(matrix, offset, fma(splat(sign), tile_row, load(matrix, offset)))
            offset += width

    return multiply_tile, add_tile


multiply_tile, _add_tile = _create_tile_functions(LANES)
_, _add_wide_tile = _create_tile_functions(MAX_LANES)


@jit_inline
def add_matrix_product(
    matrix: Any, width: int, first_row: int, sign: float, a_offset: int, b_offset: int, depth: int
) -> None:
    """Add `sign` × AᵀB to the eight rows of `matrix` from `first_row`, from the diagonal onwards.

    A and B each have `depth` rows, and are stored in the same array at `a_offset` and `b_offset`.
    """
    row_offset = first_row * width
    a_offset += first_row
    column = first_row
    if (width - first_row) % MAX_LANES:
        _add_tile(matrix, width, row_offset + column, sign, a_offset, b_offset + column, depth)
        column += LANES
    while column < width:
        _add_wide_tile(matrix, width, row_offset + column, sign, a_offset, b_offset + column, depth)
        column += MAX_LANES
