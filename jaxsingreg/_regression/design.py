"""Least squares on a triangle, for regressors that may be collinear. In lanes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.arithmetic import finite_or_zero, indices, keep_leading, pad_to, power_of_two, product
from .._core.batching import run_kernel, where_needed
from .._core.factor import identity, in_lanes, invert_order, solve_upper, take_columns, triangle
from .._core.inputs import blank_where
from .._core.rank import DOUBTFUL, Pivoted, as_floor, near_cutoff, prefer_earlier, reveal
from .._core.span import in_units, span_of_triangle, units_differ
from .._core.tangents import with_rule

_CPU_CHUNK_ELEMENTS = 2**14


class Solution(NamedTuple):
    """Coefficients `(n, p)`, a factor of the inverse that gave them, and null rows.

    With fewer rows than regressors the null rows would dwarf the data. There are then
    none, and `row_space` has orthonormal columns instead.
    """

    coef: Array
    whitener: Array
    null_space: Array
    row_space: Array | None = None


class LeastSquares(NamedTuple):
    """The regression of the last columns of a triangle on its first.

    Attributes
    ----------
    shortest
        The minimum-norm solution.
    basic
        The solution on the pivot columns alone, which does not depend on units.
    residuals
        A triangle of the residuals, each column relative to its scale.
    x_rows
        With fewer rows than regressors, the triangle that `null_rows` needs.
    """

    shortest: Solution
    basic: Solution
    residuals: Array
    rank: Array
    near_cutoff: Array
    x_rows: Pivoted | None = None


def least_squares(
    x: Array, y: Array, floor: Array, y_scale: Array, rounding: Array, most: Array
) -> LeastSquares:
    """Regress `y` on `x`, two blocks of one triangle. The rank is at most `most`."""
    rows, regressors = x.shape[:2]
    y = y / y_scale[None]

    def careful() -> LeastSquares:
        return _with_pivoting(x, y, floor, rounding, most)

    if rows < regressors:
        result, safe = _by_interpolation(x, y, floor)
        result = where_needed(~safe | (most < rows), careful, result)
    else:
        result, safe = _by_back_substitution(x, y, floor)
        if regressors:
            result = where_needed(~safe | (most < regressors), careful, result)
    shortest, basic = (
        solution._replace(coef=solution.coef * y_scale[None]) for solution in result[:2]
    )
    return result._replace(shortest=shortest, basic=basic)


def _by_back_substitution(x: Array, y: Array, floor: Array) -> tuple[LeastSquares, Array]:
    regressors, responses = x.shape[1], y.shape[1]
    right = jnp.concatenate([y[:regressors], identity(y, regressors)], axis=1)
    floor = 2 * power_of_two(floor)
    solved = solve_upper(x[:regressors] / floor[None], right)
    # No pivot can be smaller than the reciprocal of the inverse's Frobenius norm.
    safe = jnp.square(solved[:, responses:]).sum(0).sum(0) < (2 * DOUBTFUL[1]) ** -2
    coef, whitener = jnp.split(solved / floor[:, None], [responses], axis=1)
    solution = Solution(coef, whitener, jnp.zeros_like(whitener))
    result = LeastSquares(
        shortest=solution,
        basic=solution._replace(null_space=whitener[:0]),
        residuals=pad_to(y[regressors:], min(len(y), responses)),
        rank=jnp.full_like(safe, regressors, jnp.int32),
        near_cutoff=jnp.zeros_like(safe),
    )
    return result, safe


def _by_interpolation(x: Array, y: Array, floor: Array) -> tuple[LeastSquares, Array]:
    """For independent rows that are fewer than the regressors, which leave no residual."""
    rows, regressors = x.shape[:2]
    position = jnp.zeros_like(x[0], jnp.int32) + indices(regressors, 2)
    x_rows = Pivoted(x, position, jnp.full_like(position[0], rows))
    span = span_of_triangle(x_rows, thin=True)
    # The best square of columns is within about sqrt(size) of the smallest singular value.
    inverse_square = jnp.square(span.whitener * floor.max(0)[None, None]).sum(0).sum(0)
    safe = inverse_square * (rows * regressors) < DOUBTFUL[1] ** -2
    solution = Solution(product(span.whitener, y), span.whitener, span.relations)
    result = LeastSquares(
        shortest=solution._replace(row_space=span.support),
        basic=solution,
        residuals=jnp.zeros_like(y[: y.shape[1]]),
        rank=x_rows.rank,
        near_cutoff=jnp.zeros_like(safe),
        x_rows=x_rows,
    )
    return result, safe & ~units_differ(x, floor)


def _with_pivoting(x: Array, y: Array, floor: Array, rounding: Array, most: Array) -> LeastSquares:
    regressors = x.shape[1]
    floor = as_floor(floor / prefer_earlier(regressors, x.dtype))
    x = x / floor[None]
    (revealed, position, rank), spectrum = reveal(x[:regressors], most)

    whole = triangle(jnp.concatenate([take_columns(x, invert_order(position)), y], axis=1))
    rows, right = jnp.split(keep_leading(whole[:regressors], rank), [regressors], axis=1)
    rows = jnp.where((revealed != 0).any(0, keepdims=True), take_columns(rows, position), 0)
    pivoted = Pivoted(rows, position, rank)
    by_units, rotated = in_units(pivoted, floor, rounding, right)
    is_wide = len(x) < regressors
    span = span_of_triangle(by_units, thin=is_wide)
    coef, row_space = product(span.whitener, rotated), span.support if is_wide else None
    inverse = pivoted.inverse() / floor[:, None]
    unexplained = indices(len(whole), 3) >= rank[None, None]
    return LeastSquares(
        shortest=Solution(coef, span.whitener, span.relations, row_space),
        basic=Solution(product(inverse, right), inverse, span.relations[:0]),
        residuals=triangle(jnp.where(unexplained, whole[:, regressors:], 0)),
        rank=rank,
        near_cutoff=near_cutoff(spectrum, most),
        x_rows=by_units if is_wide else None,
    )


def null_rows(x_rows: Pivoted, row_space: Array) -> Array:
    """The null space of one wide design, as a function of its `row_space`."""

    def kernel(x_rows: Pivoted) -> Array:
        return span_of_triangle(jax.tree.map(in_lanes, x_rows)).relations

    def tangent(null: Array, d_space: Array, space: Array) -> Array:
        return -product(product(null, d_space), space.T)

    chunk = max(_CPU_CHUNK_ELEMENTS // len(row_space) ** 2, 1)
    null = run_kernel(kernel, finite_or_zero(x_rows), cpu_chunk=chunk)
    null = with_rule(tangent, null, row_space, finite_or_zero(row_space))
    return blank_where(jnp.isnan(row_space).any(), null)
