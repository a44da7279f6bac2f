"""Upper bounds on the split scores of dense ordered columns, computed in float32.

Each SIMD lane scans one column, so cumulative sums need no operation across lanes. The exact search
then starts with the column whose bound is largest, and skips nearly all others. A skipped column
cannot have the best split, so the bounds do not affect the model.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dtrees.numerics.intrinsics import (
    INT32,
    INT64,
    allocate_on_stack,
    broadcast_scalar,
    get_vector_pointer,
    intrinsic,
)
from dtrees.numerics.simd import LANES
from dtrees.tree.gradient_gain import NewtonObjective, compute_min_child_hessian
from dtrees_storage.jit import kernel

#: Exceeds the relative rounding error of a float32 score.
_ROUNDING_FACTOR = 1 + 2.0**-18
#: These limits on the halved `reg_lambda`, in quantized units, keep float32 scores finite. The
#: lower one only affects a hessian sum of 1, which is halved to 0.
_MIN_PENALTY, _MAX_PENALTY = 2.0**-30, 2.0**40
_INTEGERS, _FLOATS = ir.VectorType(INT32, LANES), ir.VectorType(ir.FloatType(), LANES)
_TWO_BINS = ir.VectorType(INT64, 2)


@kernel
def bound_dense_columns(
    bins: np.ndarray,
    node_sums: int,
    locations: np.ndarray,
    objective: NewtonObjective,
    columns: np.ndarray,
    column_starts: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Write to `bounds` an upper bound on the unconstrained scores of each ordered column.

    The bins of `columns[i]` start at `bins[column_starts[i]]`. They and `node_sums` are in the
    packed format. A column without a valid cut of positive score has the bound -inf.
    """
    starts, cut_counts = allocate_on_stack(LANES, np.int64), allocate_on_stack(LANES, np.int32)
    left_sums, scores = allocate_on_stack(LANES, np.int64), allocate_on_stack(LANES, np.float32)
    penalty = objective.regularization.reg_lambda / objective.hessian_unit / 2
    penalty = min(max(penalty, _MIN_PENALTY), _MAX_PENALTY)
    min_hessian = compute_min_child_hessian(objective)
    unit = objective.gradient_unit / objective.hessian_unit * objective.gradient_unit / 2
    for first in range(0, len(columns), LANES):
        n_lanes, n_pairs, n_directions = min(LANES, len(columns) - first), 0, 1
        for lane in range(LANES):
            position = first + min(lane, n_lanes - 1)
            location = locations[columns[position]]
            starts[lane], cut_counts[lane] = column_starts[position], location.radix - 1
            n_pairs, left_sums[lane], scores[lane] = max(n_pairs, location.radix // 2), 0, 0
        for lane in range(LANES):
            if starts[lane] + 2 * n_pairs > len(bins):  # A longer column is in another lane.
                starts[lane], scores[lane] = 0, np.inf
        for direction in range(2):  # Missing values go right, and then left.
            if direction == n_directions:
                break
            lanes = starts, cut_counts, left_sums, scores
            _update_max_scores(bins, n_pairs, lanes, node_sums, min_hessian, penalty)
            for lane in range(n_lanes):
                location = locations[columns[first + lane]]
                if location.radix > location.n_bins:
                    left_sums[lane] = bins[column_starts[first + lane] + location.n_bins]
                    n_directions = 2 if left_sums[lane] else n_directions
        for lane in range(n_lanes):
            bounds[first + lane] = (
                scores[lane] * _ROUNDING_FACTOR * unit if scores[lane] else -np.inf
            )


@intrinsic
def _update_max_scores(
    typing_context: Any,
    histogram: Any,
    n_pairs: Any,
    lanes: Any,
    node_sums: Any,
    min_hessian: Any,
    penalty: Any,
) -> Any:
    """Scan `n_pairs` pairs of packed bins per lane, and raise each lane's score to its maximum.

    `lanes` has four pointers to (LANES,) values: the index of the first bin, the number of cuts,
    the packed sums to add to each left child, and the scores.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        def load_lanes(pointer: ir.Value, vector_type: ir.VectorType) -> ir.Value:
            return builder.load(builder.bitcast(pointer, vector_type.as_pointer()))

        def broadcast_low_half(value: ir.Value) -> ir.Value:
            return broadcast_scalar(builder, builder.trunc(value, INT32), LANES)

        array, count, pointers, sums, min_sum, float_penalty = arguments
        starts, cut_counts, left_sums, scores = cgutils.unpack_tuple(builder, pointers)
        first_bins = [builder.load(builder.gep(starts, [INT32(lane)])) for lane in range(LANES)]
        totals = broadcast_low_half(sums), broadcast_low_half(builder.lshr(sums, INT64(32)))
        limits = broadcast_low_half(min_sum), broadcast_scalar(builder, float_penalty, LANES)
        halves = load_lanes(left_sums, ir.VectorType(INT32, 2 * LANES))
        initial_values = (
            *(_shuffle(builder, halves, halves, range(half, 2 * LANES, 2)) for half in range(2)),
            load_lanes(cut_counts, _INTEGERS),
            load_lanes(scores, _FLOATS),
        )
        variables = [cgutils.alloca_once_value(builder, value) for value in initial_values]
        with cgutils.for_range(builder, count) as loop:
            hessians, gradients, n_remaining, maxima = map(builder.load, variables)
            indices = [
                builder.add(start, builder.shl(loop.index, INT64(1))) for start in first_bins
            ]
            pairs = [
                builder.load(
                    get_vector_pointer(context, builder, histogram, array, index, _TWO_BINS),
                    align=8,
                )
                for index in indices
            ]
            for bin_hessians, bin_gradients in _transpose_pairs(builder, pairs):
                hessians = builder.add(hessians, bin_hessians)
                gradients = builder.add(gradients, bin_gradients)
                cut_scores = _score_cuts(builder, (hessians, gradients), totals, *limits)
                is_cut = builder.icmp_signed(">", n_remaining, _INTEGERS(0))
                cut_scores = builder.select(is_cut, cut_scores, _FLOATS(0.0))
                is_larger = builder.fcmp_ordered(">", cut_scores, maxima)
                maxima = builder.select(is_larger, cut_scores, maxima)
                n_remaining = builder.sub(n_remaining, _INTEGERS(1))
            values = hessians, gradients, n_remaining, maxima
            for value, variable in zip(values, variables, strict=True):
                builder.store(value, variable)
        builder.store(builder.load(variables[-1]), builder.bitcast(scores, _FLOATS.as_pointer()))

    int64 = types.int64
    return types.void(histogram, int64, lanes, int64, int64, types.float32), codegen


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Any) -> ir.Value:
    return builder.shuffle_vector(first, second, _INTEGERS(list(lanes)))


def _transpose_pairs(builder: ir.IRBuilder, pairs: list[ir.Value]) -> list[tuple[ir.Value, ...]]:
    """Convert each lane's two packed bins to a (hessians, gradients) pair of vectors per bin."""
    quads = [builder.bitcast(pair, ir.VectorType(INT32, 4)) for pair in pairs]
    rows = [_shuffle(builder, quads[row], quads[row + 4], range(LANES)) for row in range(4)]
    bins: list[tuple[ir.Value, ...]] = []
    for order in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]):
        merged = [_shuffle(builder, rows[row], rows[row + 1], order) for row in (0, 2)]
        hessians = _shuffle(builder, merged[0], merged[1], [0, 1, 8, 9, 4, 5, 12, 13])
        gradients = _shuffle(builder, merged[0], merged[1], [2, 3, 10, 11, 6, 7, 14, 15])
        bins.append((hessians, gradients))
    return bins


def _score_cuts(
    builder: ir.IRBuilder,
    left_sums: tuple[ir.Value, ir.Value],
    totals: tuple[ir.Value, ir.Value],
    min_hessians: ir.Value,
    penalties: ir.Value,
) -> ir.Value:
    """Return twice the scores of cuts with (hessians, gradients) `left_sums`, or 0 if invalid.

    Hessians are halved and rounded down, so that they fit in int32. That only raises a score.
    """
    squares, curvatures = [], []
    for hessians, gradients in (left_sums, map(builder.sub, totals, left_sums, strict=True)):
        float_gradients = builder.sitofp(gradients, _FLOATS)
        squares.append(builder.fmul(float_gradients, float_gradients))
        halved_hessians = builder.sitofp(builder.lshr(hessians, _INTEGERS(1)), _FLOATS)
        curvatures.append(builder.fadd(halved_hessians, penalties))
    numerators = builder.fadd(*map(builder.fmul, squares, reversed(curvatures), strict=True))
    scores = builder.fdiv(numerators, builder.fmul(*curvatures))
    # One unsigned comparison tests both children, because a negative difference wraps around.
    max_excess = builder.sub(totals[0], builder.add(min_hessians, min_hessians))
    is_valid = builder.icmp_unsigned("<=", builder.sub(left_sums[0], min_hessians), max_excess)
    return builder.select(is_valid, scores, _FLOATS(0.0))
