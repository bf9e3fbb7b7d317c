"""The range and null space of a covariance, in the units given.

A rank is decided with every column on its own scale, but a pseudo-inverse, an
orthonormal basis and a pseudo-determinant depend on the units. The danger in going back
is that rounding in a column of large units outweighs a whole column of small ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from .arithmetic import diagonal, indices, keep_leading, or_one, product, transpose
from .batching import where_needed
from .factor import (
    complete_qr,
    first_largest,
    invert_order,
    loop,
    pick_column,
    place,
    place_the_rest,
    project_out,
    set_row,
    solve_leading,
    take_rows,
    unplaced,
)
from .rank import Pivoted
from .tangents import with_rule, zero_tangent

# Columns whose floors lie within this factor need no second pivoting.
_SIMILAR_UNITS = 16


class Span(eqx.Module):
    """What densities and minimum norms need of a singular covariance `Σ`.

    Attributes
    ----------
    whitener
        `H` with `H H' = Σ⁺`. Columns past `rank` are zero.
    support, relations
        Orthonormal columns spanning the range; orthonormal rows spanning the null space.
    """

    rank: Array
    logpdet: Array
    whitener: Array
    support: Array
    relations: Array


def span_of(pivoted: Pivoted, floor: Array, rounding: Array | float) -> Span:
    """The span of `T'T` for `T = pivoted.rows * floor`. In lanes.

    `rounding` is the error of a column in units of its floor.
    """
    return span_of_triangle(in_units(pivoted, floor, rounding, pivoted.rows[:, :0])[0])


def in_units(
    pivoted: Pivoted, floor: Array, rounding: Array | float, right: Array
) -> tuple[Pivoted, Array]:
    """`pivoted.rows * floor` with the largest columns as pivots, and `right` rotated alike."""
    rows, position, rank = pivoted
    rows, right, position = where_needed(
        units_differ(rows, floor),
        lambda: _pivot_by_units(pivoted, floor, rounding, right),
        (rows, right, position),
    )
    return Pivoted(rows * floor[None], position, rank), right


def units_differ(rows: Array, floor: Array) -> Array:
    present = (rows != 0).any(0)
    largest = jnp.where(present, floor, 0).max(0, initial=0)
    return largest > _SIMILAR_UNITS * jnp.where(present, floor, jnp.inf).min(0, initial=jnp.inf)


def span_of_triangle(pivoted: Pivoted, thin: bool = False) -> Span:
    """The span of `rows' rows`, for rows that lead with about their largest entry.

    A `thin` one has no relations, and no more columns of support than there are rows.
    """
    # Dividing by that entry leaves a well conditioned matrix, and reflecting onto the
    # pivots keeps small entries accurate.
    rows, position, rank = pivoted
    peak = or_one(jnp.abs(rows).max(1, initial=0))[:, None]
    basis, upper = complete_qr(take_rows(transpose(rows / peak), invert_order(position)), thin)
    basis = take_rows(basis, position)
    steps, columns = rows.shape[:2]
    whitener = transpose(solve_leading(upper, transpose(basis)[:steps], rank) / peak)
    sizes = or_one(keep_leading(jnp.abs(diagonal(upper)) * peak[:, 0], rank))
    return Span(
        rank=rank,
        logpdet=2 * jnp.log(sizes).sum(0),
        whitener=whitener,
        support=keep_leading(basis, rank, axis=1),
        relations=keep_leading(transpose(basis)[::-1], columns - rank)[: 0 if thin else columns],
    )


def _pivot_by_units(
    pivoted: Pivoted, floor: Array, rounding: Array | float, right: Array
) -> tuple[Array, Array, Array]:
    """Triangularise again, taking the largest column in its own units first.

    Once the earlier pivots explain a column to rounding, its later entries are exactly
    zero, so it cannot leak into the directions of smaller columns.
    """
    rows, _, rank = pivoted
    columns = rows.shape[1]

    def step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        a, result, combination, unexplained, position = state
        size = jnp.sqrt(jnp.square(a[:, :columns]).sum(0))
        # Rounding adds up over the pivots that were combined to cancel a column.
        cancelled = jnp.sqrt(1 + jnp.square(combination).sum(0))
        free = position < 0
        unexplained &= free & (size > rounding * cancelled)
        by_units = jnp.where(unexplained, size * floor, -1)
        by_size = jnp.where(free, size, -1)
        column = first_largest(jnp.where(unexplained.any(0)[None], by_units, by_size))

        a, row = project_out(a, column)
        active = (index < rank)[None]
        counts = unexplained | (indices(columns, 2) == column[None])
        own = jnp.where(counts & active, row[:columns], 0)
        ratio = own / or_one(pick_column(own[None], column))
        combination -= pick_column(combination, column)[:, None] * ratio[None]
        return (
            a,
            set_row(
                result, index, jnp.concatenate([own, row[columns:] * active.astype(row.dtype)])
            ),
            set_row(combination, index, ratio),
            unexplained,
            jnp.where(active, place(position, column, index), position),
        )

    a = jnp.concatenate([rows, right], axis=1)
    everyone = jnp.ones_like(rows[0], bool)
    start = (a, jnp.zeros_like(a), jnp.zeros_like(rows), everyone, unplaced(rows[0]))
    _, result, _, _, position = loop(rank.max(), step, start)
    return result[:, :columns], result[:, columns:], place_the_rest(position)


def differentiable_span(span: Span, cov: Array, scale: Array) -> Span:
    """`span` as a function of the carrier `cov = Σ / outer(scale, scale)`."""

    def tangent(span: Span, d_cov: Array, scale: Array) -> Span:
        pushed = product(d_cov, scale[:, None] * span.whitener)
        motion = span_motion(span.whitener, span.relations, pushed, scale)
        return Span(
            rank=zero_tangent(span.rank),
            logpdet=jnp.trace(motion.stretch),
            whitener=motion.d_whitener,
            support=motion.tilt(span.support),
            relations=motion.d_relations,
        )

    return with_rule(tangent, span, cov, scale)


class Motion(NamedTuple):
    stretch: Array
    tilt: Callable[[Array], Array]
    d_whitener: Array
    d_relations: Array


def span_motion(
    whitener: Array, relations: Array, pushed: Array, scale: Array, support: Array | None = None
) -> Motion:
    """How a span moves at fixed rank, for `pushed = dΣ @ whitener / scale[:, None]`.

    A thin span has no relations, and gives its `support` instead.
    """
    # dΣ splits into a stretch inside the support, H' dΣ H, and a tilt towards the null
    # space, N'N dΣ Σ⁺. Bases are carried along without rotating in place.
    pushed = scale[:, None] * pushed
    stretch, across = product(whitener.T, pushed), product(relations, pushed)
    if support is None:
        drift = product(relations.T, across)
    else:
        drift = pushed - product(support, product(support.T, pushed))

    def tilt(vectors: Array) -> Array:
        # Moving the whitener's size to the other factor keeps the inner product in range.
        size = or_one(jnp.abs(whitener).max(0, keepdims=True, initial=0))
        return product(drift * size, product((whitener / size).T, vectors))

    d_whitener = tilt(whitener) - product(whitener, stretch) / 2
    return Motion(stretch, tilt, d_whitener, -product(across, whitener.T))


class Cholesky(NamedTuple):
    """A pivoted Cholesky factor `F`, and the triangular `W` with `W'F = I`."""

    factor: Array
    inverse: Array


def cholesky_of(pivoted: Pivoted, floor: Array) -> Cholesky:
    """The factor of `T'T` for `T = pivoted.rows * floor`. In lanes."""
    floor = floor[:, None]
    return Cholesky(transpose(pivoted.rows) * floor, pivoted.inverse() / floor)


def differentiable_cholesky(cholesky: Cholesky, cov: Array, scale: Array) -> Cholesky:
    """`cholesky` as a function of the carrier `cov = Σ / outer(scale, scale)`."""

    def tangent(value: Cholesky, d_cov: Array, scale: Array) -> Cholesky:
        # W' dΣ W = Φ + Φ' for the upper triangular Φ = (W' dF)'.
        factor, inverse = value
        scaled = scale[:, None] * inverse
        pushed = product(d_cov, scaled)
        stretch = product(scaled.T, pushed)
        upper = jnp.triu(stretch, 1) + jnp.tril(jnp.triu(stretch)) / 2
        d_factor = scale[:, None] * pushed - product(factor, upper)
        return Cholesky(d_factor, -product(inverse, upper))

    return with_rule(tangent, cholesky, cov, scale)


def excess_off_support(span: Span, deviations: Array, slack: Array) -> Array:
    """By how much each row breaks each relation, beyond a `slack` in every entry."""
    broken = jnp.abs(product(deviations, span.relations.T))
    return jnp.maximum(broken - product(slack, jnp.abs(span.relations.T)), 0)
